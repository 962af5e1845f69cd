"""The `shoal` command. Each subcommand has a module, which is imported only when the subcommand is needed."""

import errno
import io
import os
import signal
import sys
from collections import UserDict
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from shoal.core.platform_support import check_platform

try:
    check_platform()  # the subcommands import modules and signals that only POSIX has
except NotImplementedError as error:
    sys.exit(str(error))

_FUNCTION_NAMES = {
    "bench": "run_benchmark",
    "config": "print_config",
    "diff": "print_difference",
    "doctor": "run_diagnostics",
    "run": "run_job",
    "status": "show_status",
}


class _LazyCommands(UserDict[str, Any]):
    """Stores the function name of each subcommand, and returns that function from the subcommand's module."""

    def __getitem__(self, name: str) -> click.Command:
        function_name = self.data[name]  # an unknown `name` raises `KeyError` before the import
        return getattr(import_module(f"shoal.cli.{name}"), function_name)


class _RootCommand(click.Group):
    """Avoids click's exit code 1 for an interrupt or an output error, since `diff` and `doctor` use 1 as a result."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack a character of a rank's source
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            discard_stdout()
            with suppress(OSError):
                os.write(2, os.fsencode(f"shoal: cannot write to {error.filename or 'the output'}: {error.strerror}\n"))
            sys.exit(2)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            discard_stdout()
            sys.exit(128 + signal.SIGPIPE)


def discard_stdout() -> None:
    """Redirect stdout to the null device after a write error, so that Python's flush at exit does not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


@click.group(cls=_RootCommand, commands=_LazyCommands(_FUNCTION_NAMES), context_settings={"show_default": True})
@click.version_option(package_name="shoal", message="shoal %(version)s")
def app() -> None:
    """Collective communication for PyTorch and NumPy."""
