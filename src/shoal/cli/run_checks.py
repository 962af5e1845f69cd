"""Checking the options of `shoal run`, and converting them to a job's command, hosts, rank count and variables.

Each function exits with a usage error if the options that it reads are invalid.
"""

__lazy_modules__ = ["shoal.launch.cluster.launcher"]  # for `--hosts`

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from shoal.cli.run_messages import read_first_line, reject_usage
from shoal.cli.run_options import RunOptions
from shoal.launch.binding import Binding
from shoal.launch.cluster.hosts import HostError, read_hosts
from shoal.launch.cluster.launcher import ClusterSpec


def check_options(options: RunOptions) -> None:
    """Reject the values that are out of range, and the options that conflict."""
    if options.binding is not Binding.NONE and sys.platform != "linux":
        reject_usage(f"--bind-to {options.binding} needs Linux")
    if not options.grace_seconds >= 0:  # also rejects NaN
        reject_usage(f"--grace must be at least 0 seconds, not {options.grace_seconds:g}")
    if options.failure_step is not None and not options.respawn_limit:
        reject_usage(f"--inject-failure {options.failure_step} needs --respawn 1 or more, to replace the killed rank")
    if options.real_mpi4py and (options.host_list or options.hostfile):
        reject_usage("--real-mpi4py runs on this host only. For several hosts, use the mpirun of that MPI")


def parse_cluster(options: RunOptions) -> ClusterSpec | None:
    """Return the hosts and the number of ranks that the options specify, or None for a job on this host."""
    try:
        hosts = read_hosts(options.host_list, options.hostfile)
    except HostError as error:
        reject_usage(str(error))
    if not hosts:
        return None
    if options.host_rank_count_text is not None:
        slot_count = _parse_count("--nproc-per-node", options.host_rank_count_text)
        hosts = [host._replace(slot_count=slot_count) for host in hosts]
    detects_slot_counts = "auto" in (options.rank_count_text, options.host_rank_count_text)
    return ClusterSpec(hosts, _parse_count("-n", options.rank_count_text), detects_slot_counts)


def parse_local_rank_count(options: RunOptions) -> int | None:
    """Return the number of ranks of a job on this host, or None for `auto`."""
    rank_count_text, host_rank_count_text = options.rank_count_text, options.host_rank_count_text
    if rank_count_text is None and host_rank_count_text is None:
        reject_usage("the number of ranks is missing: pass -n N or --hosts before the program")
    if rank_count_text and host_rank_count_text and rank_count_text != host_rank_count_text:
        reject_usage(f"-n {rank_count_text} and --nproc-per-node {host_rank_count_text} differ, which needs --hosts")
    return _parse_count("-n", rank_count_text) or _parse_count("--nproc-per-node", host_rank_count_text)


def _parse_count(option_name: str, text: str | None) -> int | None:
    """Return the value of the option, or None if it is absent or `auto`."""
    if text is None or text == "auto":
        return None
    if not text.isdecimal() or int(text) < 1:
        reject_usage(f"{option_name} must be at least 1, or auto, not {text}")
    return int(text)


def resolve_program(program: str, *, is_module: bool) -> list[str]:
    """Return the command that runs `program`: a module, an executable, a script or a directory with `__main__.py`."""
    if is_module:
        return [sys.executable, "-m", program]
    path = Path(program)
    if path.suffix != ".py":
        if executable := shutil.which(program):
            return [executable]
        if path.is_file() and os.access(path, os.X_OK):
            return [str(path.absolute())]
        if path.is_file() and re.match(rb"\x7fELF|#!.*sh(\s|$)", read_first_line(program)):  # a binary or shell script
            reject_usage(f"{program} is not executable: run `chmod +x {shlex.quote(program)}`")
    if not (program and (path.is_file() or path.is_dir())):
        reject_usage(f"no such script or command: {shlex.quote(program)}")
    if path.is_dir() and not (path / "__main__.py").is_file():
        reject_usage(f"{program} is a directory with no __main__.py")
    return [sys.executable, "--", program]


def prepare_output_paths(options: RunOptions) -> RunOptions:
    """Return `options` with absolute output paths. Reject an unusable path now, not at the end of a long run."""
    return options._replace(
        trace_path=options.trace_path and _resolve_trace_path(options.trace_path),
        log_directory=options.log_directory and _create_directory("--log-dir", options.log_directory),
        record_directory=options.record_directory and _create_record_directory(options.record_directory),
    )


def _resolve_trace_path(path: Path) -> Path:
    path = _resolve_path(path)
    if path.parent == Path("/dev/fd") and path.name not in ("1", "2"):  # as from a shell's `>(command)`
        reject_usage(f"cannot write a trace to {path}: the ranks do not inherit that descriptor. Use a named pipe")
    existing_path = next(candidate for candidate in (path, *path.parents) if os.access(candidate, os.F_OK))
    is_directory_expected = existing_path != path
    if existing_path.is_dir() != is_directory_expected or not os.access(existing_path, os.W_OK):
        expected_type = "directory" if is_directory_expected else "file"
        reject_usage(f"cannot write a trace to {path}: {existing_path} is not a writable {expected_type}")
    return path


def _create_record_directory(directory: Path) -> Path:
    directory = _create_directory("--record", directory)
    if any(any(directory.glob(f"rank*.{suffix}")) for suffix in ("meta", "calls", "blocks")):
        reject_usage(f"--record {directory}: a record exists there, and is never overwritten. Use another directory")
    return directory


def _create_directory(option_name: str, directory: Path) -> Path:
    directory = _resolve_path(directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reject_usage(f"{option_name} {directory}: cannot create the directory: {error.strerror}")
    return directory


def _resolve_path(path: Path) -> Path:
    """Return the absolute `path`. A shell does not expand the tilde in `--option=~/path`."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)


def create_rank_variables(options: RunOptions) -> dict[str, str]:
    """Return the environment variables that pass `options` to the ranks."""
    option_variables = {
        "SHOAL_REPLACE_GLOO": "1" if options.replace_gloo else None,
        "SHOAL_REPLACE_NCCL": "1" if options.replace_nccl else None,
        "SHOAL_PROFILE": "1" if options.profile else None,
        "SHOAL_TRACE": options.trace_path,
        "SHOAL_RECORD": options.record_directory,
        "SHOAL_RECORD_CHECKED": options.record_directory,  # tells the ranks that the directory held no earlier record
        "SHOAL_CHECK_FINITE": "1" if options.checks_finite else None,
        "SHOAL_RESPAWN": options.respawn_limit,
        "SHOAL_INJECT_FAILURE": options.failure_step,
    }
    variables = _parse_assignments(options.assignments)
    variables |= {name: str(value) for name, value in option_variables.items() if value is not None}
    if options.respawn_limit:
        variables["PYTHONHASHSEED"] = _select_hash_seed(variables)
    return variables


def _parse_assignments(assignments: Sequence[str]) -> dict[str, str]:
    """Parse the values of `-x`. `NAME` without `=VALUE` exports this process's value, if the variable is set."""
    variables = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not name:
            reject_usage(f"-x must be NAME=VALUE or NAME, not {assignment!r}")
        if equals or name in os.environ:
            variables[name] = value if equals else os.environ[name]
    return variables


def _select_hash_seed(variables: dict[str, str]) -> str:
    """Return the user's PYTHONHASHSEED, or a random one. A respawned rank must order sets as the killed one did."""
    seed = variables.get("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED", ""))
    return str(int.from_bytes(os.urandom(4))) if seed in ("", "random") else seed
