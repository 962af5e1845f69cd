"""`shoal run`: start a program on several ranks."""

__lazy_modules__ = ["shoal.launch.cluster.launcher", "shoal.launch.mpiexec", "tempfile"]  # only some options need them

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from shoal.cli import run_checks
from shoal.cli.run_messages import describe_start_error, print_message, reject_usage, report_exits
from shoal.cli.run_options import RunCommand, RunOptions, add_parameters
from shoal.launch.cluster.hosts import HostError
from shoal.launch.cluster.launcher import run_cluster_ranks
from shoal.launch.environment import detect_rank_count
from shoal.launch.mpiexec import Mpiexec, MpiexecNotFoundError, find_mpiexec
from shoal.launch.output import OutputSink
from shoal.launch.plans import JobSpec, RankProgram
from shoal.launch.ranks import run_ranks
from shoal.launch.shim_environment import DISABLE_SHIM_VARIABLES
from shoal.launch.singleton_guard import REAL_MPI_ADVICE, SingletonError, SingletonGuard
from shoal.launch.tracker import GRACE_SECONDS, FailurePolicy, RankExit

# Advice for a rank whose MPI library would initialize as a singleton, a world of one process.
_WRONG_MPIEXEC_ADVICE = (
    "The ranks were started by {}, which belongs to another MPI. Use the mpirun of the library's MPI."
)
_NO_MPIEXEC_ADVICE = (
    "--real-mpi4py found neither mpi4py nor an mpiexec. Add the directory of that MPI's mpiexec to PATH."
)
_NO_CALLS_REASON = "no rank communicated through shoal. If the program requests Gloo, add --replace-gloo"


@click.command("run", cls=RunCommand)
@add_parameters
def run_job(**parameters: Any) -> None:
    """Run a program on N ranks, on this host or on several, with the variables that torchrun sets.

    PROGRAM is a Python script, a module (with -m) or any executable. It receives ARGS unchanged.
    """
    options = RunOptions(**parameters)
    run_checks.check_options(options)
    cluster = run_checks.parse_cluster(options)
    if options.working_directory:
        os.chdir(options.working_directory)
        os.environ["PWD"] = str(Path.cwd())
    command = [*run_checks.resolve_program(options.program, is_module=options.is_module), *options.args]
    options = run_checks.prepare_output_paths(options)
    variables = run_checks.create_rank_variables(options)
    marker_path = None if cluster else _create_unused_marker(options)
    program = RankProgram(command, variables | ({"SHOAL_UNUSED_MARKER": str(marker_path)} if marker_path else {}))
    trace_path = None if cluster else options.trace_path  # a cluster's rank 0 may write the trace on another host
    old_inode_and_mtime = _get_inode_and_mtime(trace_path) if trace_path else None
    sink = OutputSink(tag_lines=options.tag_output, log_directory=options.log_directory)
    policy = FailurePolicy(
        options.grace_seconds,
        options.respawn_limit,
        on_replace=lambda rank_exit: print_message(f"{rank_exit}, and is replaced"),
    )
    try:
        if cluster:
            exits = run_cluster_ranks(
                cluster, program, sink, policy, binding=options.binding, print_message=print_message
            )
        else:
            exits = _run_on_this_host(options, program, sink, policy)
    except (SingletonError, HostError) as error:
        print_message(str(error))
        sys.exit(1)
    except OSError as error:
        print_message(f"cannot start {options.program}: {describe_start_error(error, command[0])}")
        sys.exit(126)
    if marker_path and marker_path.exists():
        print_message(f"{' and '.join(_list_inspection_options(options))} had no effect: {_NO_CALLS_REASON}")
    if trace_path and _is_trace_missing(trace_path, old_inode_and_mtime):
        print_message(f"no trace was written to {trace_path}: no rank used shoal, or all were killed before writing it")
    for message in sink.list_errors():
        print_message(message)
    sys.exit(report_exits(exits) or int(bool(sink.list_errors())))


def _run_on_this_host(
    options: RunOptions, program: RankProgram, sink: OutputSink, policy: FailurePolicy
) -> list[RankExit]:
    rank_count = run_checks.parse_local_rank_count(options) or detect_rank_count(program.variables)
    mpiexec, advice = None, REAL_MPI_ADVICE
    if options.real_mpi4py:
        command = list(program.command)
        variables = {**program.variables, **DISABLE_SHIM_VARIABLES}
        mpiexec = _select_mpiexec(command, variables, policy)
        program = RankProgram(mpiexec.adapt_command(command) if mpiexec else command, variables)
        advice = _WRONG_MPIEXEC_ADVICE.format(mpiexec.path) if mpiexec else _NO_MPIEXEC_ADVICE
    spec = JobSpec([program] * rank_count, binding=options.binding, uses_mpi4py_shim=not options.real_mpi4py)
    with SingletonGuard(advice) as guard:
        active_guard = guard if rank_count > 1 else None
        return run_ranks(spec, sink, policy, forward_signals=True, mpiexec=mpiexec, guard=active_guard)


def _select_mpiexec(command: list[str], variables: dict[str, str], policy: FailurePolicy) -> Mpiexec | None:
    try:
        mpiexec = find_mpiexec(command, os.environ | variables)
    except MpiexecNotFoundError as error:
        reject_usage(str(error))
    if mpiexec and (limit := policy.respawn_limit):
        reject_usage(f"--respawn {limit} conflicts with --real-mpi4py: {mpiexec.path} cannot replace a rank")
    if mpiexec and (seconds := policy.grace_seconds) != GRACE_SECONDS:
        print_message(f"--grace {seconds:g} has no effect with --real-mpi4py: {mpiexec.path} stops the ranks itself")
    return mpiexec


def _list_inspection_options(options: RunOptions) -> list[str]:
    """Return the names of the given options that have an effect only if a rank communicates through shoal."""
    values = {
        "--profile": options.profile,
        "--record": options.record_directory,
        "--check-finite": options.checks_finite,
    }
    return [name for name, value in values.items() if value]


def _create_unused_marker(options: RunOptions) -> Path | None:
    """Create a file that the first rank to join a job deletes. Return None if no option needs it, or on an error."""
    if not _list_inspection_options(options):
        return None
    try:
        descriptor, name = tempfile.mkstemp(prefix="shoal-unused-")
    except OSError:
        return None
    os.close(descriptor)
    click.get_current_context().call_on_close(lambda: Path(name).unlink(missing_ok=True))
    return Path(name)


def _get_inode_and_mtime(path: Path) -> tuple[int, int] | None:
    """Return the inode number and the modification time of `path`, or None if the file does not exist."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def _is_trace_missing(path: Path, old_inode_and_mtime: tuple[int, int] | None) -> bool:
    return not (path.is_char_device() or path.is_fifo()) and _get_inode_and_mtime(path) == old_inode_and_mtime
