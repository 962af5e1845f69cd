"""The warm standby of `shoal run --respawn`: a process that imports the ranks' libraries and forks each replacement.

Imports take most of a rank's start-up time. The supervisor, the ranks' parent process, sends (the `Popen` arguments
of each rank, the rank to replace), and receives the replacement's pid.
"""

__lazy_modules__ = ["pkgutil", "runpy"]  # ranks import this module too, but only a replacement needs them

import atexit
import gc
import importlib
import io
import json
import os
import pkgutil
import runpy
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from shoal.core.polling import poll_until
from shoal.launch.supervisor import IS_LINUX, ProcessPlan, list_output_descriptors, set_parent_death_signal
from shoal.runtime.launcher_log import open_launcher_log

# On import, any other package may read its rank, or start a thread that would not exist after a fork.
PRELOADED_PACKAGES = ("numpy", "numba", "scipy", "sympy", "torch", "shoal")
EXCLUDED_MODULE_PREFIXES = ("shoal.mpi", "shoal.examples", "shoal.__main__")
# The environment variables that those packages read on import, and that can change floating-point results.
NUMERIC_VARIABLE_PREFIXES = ("OMP_", "MKL_", "OPENBLAS_", "ATEN_", "DNNL_", "ONEDNN_", "NPY_")
IMPORT_STAGES = ("called", "stepped")
"""A rank reports its imports when it calls a `shoal.resilient` function, and again after its first training step."""
POLL_INTERVAL_SECONDS = 0.1


def get_standby_command(rank_command: Sequence[str]) -> list[str] | None:
    """Return the standby's command, or None if the ranks cannot have one. A standby needs Linux's child subreaper."""
    is_python = rank_command[0] == sys.executable and rank_command[1:2] in (["-m"], ["--"])
    source = f"from {__name__} import serve_supervisor; serve_supervisor()"
    return [sys.executable, "-P", "-c", source] if is_python and IS_LINUX else None


def post_imports(stage: str) -> None:
    """Tell the standby which modules this rank has imported at `stage`, one of `IMPORT_STAGES`."""
    if (log := open_launcher_log()) and not log.get(f"imports/{stage}"):
        module_names = [name for name in list(sys.modules) if name.partition(".")[0] in PRELOADED_PACKAGES]
        log.append(f"imports/{stage}", json.dumps([_get_numeric_variables(), module_names]))


def serve_supervisor() -> None:
    """Run the standby's main loop. Each forked replacement leaves the loop, and runs the rank's program."""
    log = open_launcher_log()
    assert log
    pending_stages = list(IMPORT_STAGES)
    with Connection(int(sys.argv[1])) as supervisor:
        while True:
            if supervisor.poll(POLL_INTERVAL_SECONDS if pending_stages else None):
                try:
                    plans, rank = supervisor.recv()
                except EOFError:
                    return
                if _fork_replacement(supervisor):
                    break
            elif imports := log.get(f"imports/{pending_stages[0]}"):
                del pending_stages[0]
                _import_modules(*json.loads(imports))
    _run_rank(plans, rank)


def _get_numeric_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(NUMERIC_VARIABLE_PREFIXES)}


def _import_modules(rank_variables: dict[str, str], module_names: list[str]) -> None:
    """Import `module_names`, unless `rank_variables`, a rank's numeric variables, differ from this process's."""
    if rank_variables != _get_numeric_variables():
        return
    for name in module_names:
        if not name.startswith(EXCLUDED_MODULE_PREFIXES):
            with suppress(Exception):  # some modules are created dynamically, and cannot be imported
                importlib.import_module(name)
    gc.freeze()  # otherwise each replacement's garbage collector would copy every page of the imported modules


def _fork_replacement(supervisor: Connection) -> bool:
    """Fork twice, so that the supervisor adopts the new process. Return True in that process, and False in this one."""
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # OpenBLAS restarts its threads after a fork
    if intermediate_pid := os.fork():
        if os.waitpid(intermediate_pid, 0)[1]:
            sys.exit("shoal run: the standby cannot fork a replacement rank")
        return False
    intermediate_pid = os.getpid()
    try:
        if replacement_pid := os.fork():
            os.setpgid(replacement_pid, replacement_pid)
            supervisor.send(replacement_pid)
            os._exit(0)
    except BaseException:
        os._exit(1)
    poll_until(lambda: os.getppid() != intermediate_pid)
    set_parent_death_signal()
    return True


def _run_rank(plans: dict[int, ProcessPlan], rank: int) -> None:
    """Run the program of `plans[rank]` as a new Python process would."""
    # Frozen objects would survive the final collection, and an extension such as nanobind reports those as leaks.
    atexit.register(gc.unfreeze)
    plan = plans[rank]
    os.environ.update(plan["env"])
    if plan["stdin"] is not None:
        with Path(os.devnull).open("rb") as null_device:
            os.dup2(null_device.fileno(), 0)
    for standard_descriptor, stream in enumerate(("stdout", "stderr"), 1):
        if plan[stream] is not None:
            os.dup2(plan[stream], standard_descriptor)
    for descriptor in list_output_descriptors(plans):
        os.close(descriptor)

    sys.orig_argv = plan["args"]
    _, python_option, *sys.argv = plan["args"]
    _run_as_main(sys.argv[0], is_module=python_option == "-m")


def _run_as_main(program: str, *, is_module: bool) -> None:
    """Run `program` in the module `__main__`, as the interpreter does.

    runpy's public functions use a temporary module, after which `atexit` handlers cannot pickle the program's objects.
    """
    path = Path(program).absolute()
    if is_module:
        sys.path.insert(0, str(Path.cwd()))
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(program):  # a directory or a zip file
        sys.path.insert(0, str(path))
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path.insert(0, str(path.resolve().parent))
        contents = path.read_bytes()
        code = pkgutil.read_code(io.BytesIO(contents)) or compile(contents, path, "exec")  # bytecode, or else source
        main_globals = vars(sys.modules["__main__"])
        main_globals["__file__"] = str(path)
        exec(code, main_globals)
