"""Running a C++ program's `main`, from the shared module that CMake's `shoal_add_executable` built.

This file must not import torch: the program may never call `shoal::init`, and the module must be the first to load
torch's libraries, so that they resolve symbols in the same order as in an executable.
"""

import ctypes
import io
import locale
import os
import signal
import sys

is_launched = False
"""Whether `run_program` started the program, in which case `<shoal/shoal.hpp>` must run Python's exit handlers."""


def run_program(module_path: str, arguments: list[str]) -> None:
    """Load `module_path` and call its `main` with `arguments` as `argv`. The process exits with `main`'s result."""
    global is_launched
    is_launched = True
    _restore_process_state()
    try:
        module = ctypes.CDLL(module_path, mode=os.RTLD_GLOBAL)
    except OSError as error:
        print(f"{arguments[0]}: cannot load the program's module: {error}", file=sys.stderr)
        sys.exit(127)
    argv = (ctypes.c_char_p * (len(arguments) + 1))(*map(os.fsencode, arguments))
    module.shoal_run_main(len(arguments), argv)  # ctypes releases the GIL for the call.


def configure_signals() -> None:
    """Give SIGINT its default action and ignore SIGPIPE, unless the program has chosen another action."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # Python's handler would defer Ctrl-C until the program next called into Python.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if signal.getsignal(signal.SIGPIPE) is signal.SIG_DFL:
        # Writing to a dead peer must raise an error that names the peer, not kill this process.
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)


def _restore_process_state() -> None:
    """Undo the changes that the `python` executable makes at start-up and an embedded interpreter does not."""
    configure_signals()
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    locale.setlocale(locale.LC_CTYPE, "C")
    if "shoal_unbuffered" in sys._xoptions:  # the launcher unsets the variable, or Python would unbuffer C streams
        os.environ["PYTHONUNBUFFERED"] = sys._xoptions["shoal_unbuffered"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Python is never finalized, so nothing flushes at exit.
