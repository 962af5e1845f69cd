"""Reading this process's rank and its job's size from the environment variables that its launcher set.

Launchers nest, as torchrun does under srun or mpirun in a pod, and each passes its own environment on. So a process may
have the variables of several. It belongs to the innermost, which is the one whose variables were set last.
"""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from shoal.runtime import real_mpi4py
from shoal.runtime.bootstrap import mpi

_SINGLE_PROCESS_ADVICE = "To run this process by itself, call shoal.init(rank=0, size=1)."
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")


class AmbiguousLaunchError(RuntimeError):
    """The environment does not determine this process's rank and its job's size."""


class LaunchInfo(NamedTuple):
    """What the `launcher`, such as "torchrun" or "srun", reports about this process."""

    launcher: str
    rank: int
    size: int
    job_name: str = ""
    """Equal on the job's ranks on this host, and unique to the job. Empty if the launcher provides none."""
    is_single_host: bool = False


SINGLE_PROCESS = LaunchInfo("none", 0, 1)


class _Launcher(NamedTuple):
    """The names of a launcher's environment variables. If it has no `size_variable`, only MPI reports the size."""

    name: str
    rank_variable: str
    size_variable: str = ""
    job_id_variables: Sequence[str] = ()
    local_size_variable: str = ""
    host_count_variable: str = ""
    supports_mpi: bool = False

    def is_present(self, environment: Mapping[str, str]) -> bool:
        return all(environment.get(name) for name in (self.rank_variable, self.size_variable) if name)

    def has_current_values(self, environment: Mapping[str, str]) -> bool:
        """Return whether this launcher's variables are the same in `environment` as in this process."""
        names = self.rank_variable, self.size_variable, *self.job_id_variables
        return all(environment.get(name) == os.environ.get(name) for name in names)

    def read_rank_and_size(self) -> tuple[int, int | None]:
        return _read_integer(self.rank_variable), _read_integer(self.size_variable) if self.size_variable else None

    def __str__(self) -> str:
        return " and ".join(f"{name}={os.environ[name]}" for name in (self.rank_variable, self.size_variable) if name)


_TORCHRUN = _Launcher(
    "torchrun",
    "RANK",
    "WORLD_SIZE",
    ("SHOAL_JOB", "MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    local_size_variable="LOCAL_WORLD_SIZE",
)
# Hydra is MPICH's launcher.
_HYDRA = _Launcher("mpirun", "PMI_RANK", "PMI_SIZE", local_size_variable="MPI_LOCALNRANKS", supports_mpi=True)
# A batch script has SLURM_PROCID too, but it has no SLURM_STEP_NUM_TASKS, and is not a rank.
_SRUN = _Launcher(
    "srun",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    host_count_variable="SLURM_STEP_NUM_NODES",
)
# Innermost first, as they usually nest. The "pmi" entries are protocols, which the other launchers may also implement.
_LAUNCHERS = (
    _TORCHRUN,
    _Launcher(
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
        local_size_variable="OMPI_COMM_WORLD_LOCAL_SIZE",
        supports_mpi=True,
    ),
    _HYDRA,
    _Launcher(
        "flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", ("FLUX_JOB_ID", "FLUX_URI"), host_count_variable="FLUX_JOB_NNODES"
    ),
    _SRUN,
    _Launcher("mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", supports_mpi=True),
    _Launcher("pmi", "PMI_RANK", "PMI_SIZE", supports_mpi=True),
    *(
        _Launcher("pmi", rank, supports_mpi=True)
        for rank in ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
    ),
)


def detect_launch() -> LaunchInfo:
    """Return this process's launch. Raise `AmbiguousLaunchError` if it may have peers but no known rank or size."""
    launchers = _find_launchers()
    if not launchers:
        return SINGLE_PROCESS
    _check_world_size_of_one(launchers)
    rank, size = launchers[0].read_rank_and_size()
    if size is None:
        return LaunchInfo(launchers[0].name, rank, _get_size_from_mpi(launchers[0]))
    # A wrapper script may have copied RANK and WORLD_SIZE from a launcher that also reports a job name and the hosts.
    candidates = [launcher for launcher in launchers if launcher.read_rank_and_size() == (rank, size)]
    candidates = [launcher for launcher in candidates if _is_single_host(launcher, size) and _get_job_name(launcher)]
    launcher = (candidates or launchers)[0]
    job_name = _get_job_name(launcher)
    return LaunchInfo(launcher.name, rank, size, job_name, bool(job_name) and _is_single_host(launcher, size))


def is_mpi_world(rank: int, size: int) -> bool:
    """Return whether mpi4py is installed, and this process is `rank` in an `MPI_COMM_WORLD` of `size`."""
    launchers = _find_launchers()
    if launchers[:1] == [_TORCHRUN] and "TORCHELASTIC_RUN_ID" in os.environ:
        return False  # the MPI launcher started torchrun, not this process
    mpi_launcher = next((launcher for launcher in launchers if launcher.supports_mpi), None)
    if not mpi_launcher or _read_integer(mpi_launcher.rank_variable) != rank or not real_mpi4py.is_installed():
        return False
    for launcher in mpi_launcher, *launchers:
        if launcher is not _TORCHRUN and launcher.size_variable:
            return size == _read_integer(launcher.size_variable)
    return mpi.get_world(size) is not None


def has_mpi_launcher() -> bool:
    """Return whether a launcher that can bootstrap an MPI library started this process."""
    return any(launcher.supports_mpi for launcher in _find_launchers())


def terminate_python_ancestors() -> None:
    """Send SIGTERM to each ancestor, from the parent up, until one has another executable or rank than this process."""
    launchers = _find_launchers()

    def is_same_rank(process: Any) -> bool:
        is_same_python = _query_process(process, "exe", "") == os.path.realpath(sys.executable)
        return is_same_python and launchers[0].has_current_values(_query_process(process, "environ", {}))

    for process in list(takewhile(is_same_rank, _list_ancestors())) if launchers else []:
        _query_process(process, "terminate", None)


def get_master_address() -> tuple[str, int] | None:
    """Return the host and the port at which rank 0 can serve a `TCPStore`, or None if they are unknown."""
    address = os.environ.get("MASTER_ADDR")
    port = _read_integer("MASTER_PORT") if os.environ.get("MASTER_PORT") else None
    if _find_launchers()[:1] == [_SRUN]:
        # The address is the first host of a list such as gpu[03-05,09],cpu1.
        address = address or re.sub(r"\[(\w+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "")).split(",")[0]
        # The port is a hash of the job step, below Linux's ephemeral range.
        port = port or 20_000 + (_read_integer("SLURM_JOB_ID") * 97 + _read_integer("SLURM_STEP_ID")) % 12_000
    return (address, port) if address and port else None


def _find_launchers() -> list[_Launcher]:
    """Return the launchers whose variables this process has, starting with the one that started it."""
    launchers = [launcher for launcher in _LAUNCHERS if launcher.is_present(os.environ)]
    if _HYDRA in launchers and _HYDRA.local_size_variable not in os.environ:  # another launcher that implements PMI
        launchers.remove(_HYDRA)
    if os.environ.get("PMIX_NAMESPACE", "").startswith("singleton"):  # a parent started MPI with no launcher
        launchers = [launcher for launcher in launchers if launcher.rank_variable != "PMIX_RANK"]
    if real_mpi4py.has_shim_pmi_variables(os.environ):
        launchers = [launcher for launcher in launchers if launcher.rank_variable != "PMI_RANK"]
    if launchers and "SLURM_JOB_ID" in os.environ and (batch_environment := _get_batch_script_environment()):
        launchers = [launcher for launcher in launchers if not _is_exported_by_sbatch(launcher, batch_environment)]
    if _SRUN in launchers and _is_in_interactive_step():
        step = _SRUN.read_rank_and_size()
        launchers.remove(_SRUN)
        launchers = [launcher for launcher in launchers if launcher.name != "pmi" or not _is_consistent(launcher, step)]
    if not all(_is_consistent(launcher, launchers[0].read_rank_and_size()) for launcher in launchers):
        newest_launchers = _find_newest_launchers(launchers)
        launchers = newest_launchers + [launcher for launcher in launchers if launcher not in newest_launchers]
    return launchers


def _find_newest_launchers(launchers: list[_Launcher]) -> list[_Launcher]:
    """Return the `launchers` whose variables were set last: the first to differ in an ancestor, from the parent up."""
    for environment in _read_inherited_environments():
        if newer_launchers := [launcher for launcher in launchers if not launcher.has_current_values(environment)]:
            return newer_launchers
    return []


def _is_consistent(launcher: _Launcher, expected: tuple[int, int | None]) -> bool:
    """Return whether `launcher` reports the `expected` rank and size. An unknown size matches any size but 1."""
    actual, (rank, size) = launcher.read_rank_and_size(), expected
    return actual == expected or (actual == (rank, None) and size != 1)


def _check_world_size_of_one(launchers: list[_Launcher]) -> None:
    """Raise if a pod or a script has set WORLD_SIZE=1, which would make each of a launcher's ranks a separate job."""
    if launchers[:1] != [_TORCHRUN] or _read_integer("WORLD_SIZE") > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        return
    outer_launchers = [launcher for launcher in launchers[1:] if launcher.size_variable][:1] or launchers[1:2]
    if outer_launchers and outer_launchers[0].read_rank_and_size()[1] != 1:
        raise AmbiguousLaunchError(
            f"{_TORCHRUN} specify a job of one rank, but its launcher has set {outer_launchers[0]}.\n"
            f"  To join that launcher's job, unset RANK and WORLD_SIZE. {_SINGLE_PROCESS_ADVICE}"
        )


def _get_size_from_mpi(launcher: _Launcher) -> int:
    world = mpi.get_world()
    if world is None or world.rank != _read_integer(launcher.rank_variable):
        raise AmbiguousLaunchError(
            f"the launcher has set {launcher}, but reports the number of ranks only to MPI.\n"
            f"  Install an mpi4py that is built for its MPI, or set RANK and WORLD_SIZE. {_SINGLE_PROCESS_ADVICE}"
        )
    return world.size


def _is_single_host(launcher: _Launcher, size: int) -> bool:
    if launcher.local_size_variable and os.environ.get(launcher.local_size_variable):
        return _read_integer(launcher.local_size_variable) >= size
    if launcher is _TORCHRUN:
        return bool(os.environ.get("SHOAL_JOB"))
    return bool(launcher.host_count_variable) and os.environ.get(launcher.host_count_variable) == "1"


def _get_job_name(launcher: _Launcher) -> str:
    if launcher is _HYDRA:  # Hydra has no job ID, but one proxy process is the ancestor of a host's ranks
        proxy_pids = (parent.pid for parent in _list_ancestors() if "pmi_proxy" in _query_process(parent, "name", ""))
        return f"the mpirun of process {next(proxy_pids, os.getppid())}"
    if launcher is _TORCHRUN and not (os.environ.get("SHOAL_JOB") or os.environ.get("MASTER_PORT")):
        return ""
    return " ".join(f"{name}={os.environ[name]}" for name in launcher.job_id_variables if name in os.environ)


def _is_in_interactive_step() -> bool:
    """Return whether this process runs in `srun -n 4 --pty bash`, where only task 0 has the terminal."""
    if "SLURM_PTY_PORT" not in os.environ or _read_integer(_SRUN.rank_variable) != 0:
        return False
    command: list[str] = []  # of the task, which is the outermost ancestor that has this step's variables
    for parent in _list_ancestors():
        if not _SRUN.has_current_values(_query_process(parent, "environ", {})):
            break
        command = _query_process(parent, "cmdline", [])
    if not command or Path(command[0]).name.lstrip("-") not in _SHELLS:
        return False
    if "-c" in command:
        _warn_once("srun --pty attaches the terminal only to task 0, so this process runs as a job of one rank")
        return True
    return all(word.startswith("-") for word in command[1:])  # otherwise it is a script, which every task runs


def _get_batch_script_environment() -> Mapping[str, str]:
    """Return the initial environment of the Slurm batch script that runs this process, or an empty one if none does."""
    import psutil

    child = psutil.Process()
    for process in (child, *_list_ancestors()):
        command = _query_process(process, "cmdline", [])
        title = " ".join(command)
        if any(Path(word).name == "slurm_script" for word in command[:2]):  # slurmd's copy of the script
            return _query_process(process, "environ", {})
        if title.startswith("slurmstepd"):
            return _query_process(child, "environ", {}) if ".batch]" in title else {}
        if "pmi_proxy" in title:  # a rank of Hydra, whose variables have no job ID and may equal the script's by chance
            break
        child = process
    return {}


def _is_exported_by_sbatch(launcher: _Launcher, batch_environment: Mapping[str, str]) -> bool:
    """Return whether `launcher`'s variables belong to a rank that ran sbatch, which exports its environment."""
    if launcher is _TORCHRUN and "TORCHELASTIC_RUN_ID" not in batch_environment:
        return False  # RANK and WORLD_SIZE were set by hand, perhaps for this job
    return launcher.has_current_values(batch_environment)


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("shoal").warning(message)


def _read_inherited_environments() -> Iterator[Mapping[str, str]]:
    """Yield the initial environment of this process, and then of each ancestor. An unreadable one is empty."""
    import psutil

    with suppress(psutil.Error):
        for process in (psutil.Process(), *_list_ancestors()):
            yield _query_process(process, "environ", {})


def _list_ancestors() -> list[Any]:
    import psutil

    with suppress(psutil.Error):
        return psutil.Process().parents()
    return []


def _query_process(process: Any, method_name: str, default: Any) -> Any:
    """Call a method of a `psutil.Process`. Return `default` if the process has exited or access is denied."""
    import psutil

    with suppress(psutil.Error):
        return getattr(process, method_name)()
    return default


def _read_integer(name: str) -> int:
    try:
        return int(os.environ.get(name, ""))
    except ValueError:
        raise ValueError(f"the environment variable {name} must be an integer, not {os.environ.get(name)!r}") from None
