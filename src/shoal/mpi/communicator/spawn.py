"""`Spawn` and `Get_parent`: starting a second `COMM_WORLD` on this host, with an intercommunicator to it.

The root starts the children as a launcher would. The parents and the children then form an additional job, whose
rendezvous uses a temporary file. In that job the parents keep their global ranks, and the children get higher ones.
"""

__lazy_modules__ = ["shutil", "tempfile"]  # only `Spawn` needs them

import json
import operator
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal.core import environment
from shoal.core.call import RENDEZVOUS_DETAIL
from shoal.core.errors import Error
from shoal.mpi import lifetime
from shoal.mpi.communicator.context import CommContext
from shoal.mpi.communicator.slow_path import validate_or_reject_call
from shoal.mpi.constants import ERR_ARG, ERR_SPAWN
from shoal.mpi.errors import MPIError, check_length, convert_error, make_unsupported_error
from shoal.mpi.info import Info, parse_hints
from shoal.runtime import shutdown, timeouts
from shoal.runtime.bootstrap.connect import Participant, connect_group
from shoal.runtime.job import Job, get_job
from shoal.runtime.launcher_log import LogStore
from shoal.transport.system.topology import count_usable_cores

if TYPE_CHECKING:
    from shoal.launch.child_job import ChildJob
    from shoal.launch.tracker import RankExit


class SpawnCommand(NamedTuple):
    """One program to spawn. `directory` is its working directory, and `variables` are added to its environment."""

    argv: list[str]
    process_count: int
    directory: str | None
    variables: dict[str, str]


class _SpawnPlan(NamedTuple):
    """The job of parents and children. IDs and ranks list the parents first. `process_counts` is per command."""

    store_path: str  # the rendezvous file
    process_ids: list[int]
    global_ranks: list[int]
    parent_count: int
    process_counts: list[int]


def parse_command(command: Any, args: Any, maxprocs: int, info: Info) -> SpawnCommand:
    """Validate the arguments of `Spawn`. `info` may have the keys wdir, path, host and env, as in Open MPI."""
    if operator.index(maxprocs) < 1:
        raise MPIError(ERR_ARG, f"maxprocs={maxprocs} must be at least 1")
    hints = parse_hints(info)
    if hints.get("host", "localhost") not in ("localhost", os.uname().nodename):
        raise make_unsupported_error(f"Spawn on another host, as the info key host={hints['host']} requests")
    args = [] if args is None else args
    arguments = [args] if isinstance(args, str | bytes | os.PathLike) else args
    variables = dict(line.partition("=")[::2] for line in hints.get("env", "").splitlines() if line)
    executable = os.fsdecode(command)
    search_path = os.pathsep.join(filter(None, [hints.get("path"), *os.get_exec_path(), hints.get("wdir", os.curdir)]))
    if path := shutil.which(executable, path=search_path):
        executable = os.path.abspath(path)  # noqa: PTH100 (resolving a symbolic link would leave a virtual environment)
    return SpawnCommand([executable, *map(os.fsdecode, arguments)], int(maxprocs), hints.get("wdir"), variables)


def parse_commands(commands: Any, args: Any, maxprocs: Any, infos: Any) -> list[SpawnCommand]:
    """Validate the arguments of `Spawn_multiple`. One value of `maxprocs` or of `infos` applies to every command."""
    if isinstance(commands, str | bytes | os.PathLike) or not len(commands):
        raise ValueError(f"command must be a non-empty sequence of commands, not {commands!r}")
    count = len(commands)
    maxprocs = 1 if maxprocs is None else maxprocs
    values_by_parameter = {
        "args": [None] * count if args is None else args,
        "maxprocs": maxprocs if hasattr(maxprocs, "__len__") else [maxprocs] * count,
        "info": [infos] * count if isinstance(infos, Info) else infos,
    }
    for name, values in values_by_parameter.items():
        check_length(name, values, count, "command")
    return list(map(parse_command, commands, *values_by_parameter.values()))


def spawn_children(
    parent: CommContext, root: int, get_commands: Callable[[], list[SpawnCommand]]
) -> tuple[CommContext, list[int]]:
    """Start `get_commands()` on rank `root`, and return the intercommunicator and each command's process count."""
    comm = parent.get_communicator()
    if len(comm.list_local_group_ranks()) < comm.size:
        raise make_unsupported_error("Spawn from ranks that do not all share memory", "call it on MPI.COMM_SELF")
    root = validate_or_reject_call(comm, parent.rank_map.resolve_root, root)
    is_root = root == parent.rank
    commands = validate_or_reject_call(comm, get_commands) if is_root else []
    child_job = None
    with ExitStack() as stack:
        try:
            plan: _SpawnPlan | OSError | None = None
            if is_root:
                try:
                    plan = _create_plan(parent, commands, stack)
                    child_job = _start_children(plan, commands)
                except OSError as error:
                    plan = error
            plan = comm.run_object_collective(plan, "broadcast", root, RENDEZVOUS_DETAIL)
            if not isinstance(plan, _SpawnPlan):
                raise MPIError(ERR_SPAWN, f"rank {comm.ranks[root]} could not start the processes: {plan}")
            try:
                context = _connect_groups(plan)
            except Error as error:
                raise MPIError(ERR_SPAWN, str(error)) from None
        except BaseException:
            if child_job:
                child_job.terminate_ranks()
            raise
    if child_job:
        shutdown.add_exit_handler(partial(_handle_exit, child_job, get_job(context.get_communicator())), has_peers=True)
    context.errhandler = parent.errhandler
    return context, plan.process_counts


def get_universe_size() -> int:
    """Return `MPI.UNIVERSE_SIZE`, the expected process count, which sets the default size of `MPIPoolExecutor`."""
    return environment.get_count("MPIEXEC_UNIVERSE_SIZE") or max(lifetime.WORLD_SIZE, count_usable_cores())


def connect_to_parents(world: CommContext) -> CommContext | None:
    """Return the intercommunicator to the processes that spawned this one, or None if it was not spawned."""
    if not lifetime.SPAWN_INFO:
        return None
    # Join COMM_WORLD now. An idle rank normally joins at exit, but skips that once it belongs to another job.
    world.get_communicator()
    try:
        context = _connect_groups(_SpawnPlan(*lifetime.SPAWN_INFO["plan"]))
    except Error as error:
        raise convert_error(error) from None
    context.name = "MPI_COMM_PARENT"
    return context


def _create_plan(parent: CommContext, commands: Sequence[SpawnCommand], stack: ExitStack) -> _SpawnPlan:
    """Assign the children's process IDs and global ranks. The rendezvous file is deleted when `stack` exits."""
    store_path = stack.enter_context(NamedTemporaryFile(prefix="shoal-spawn-")).name  # noqa: SIM115
    process_counts = [command.process_count for command in commands]
    parent_ranks = parent.get_communicator().ranks
    # Other processes may spawn at the same time, so a random gap keeps the process IDs of all worlds distinct.
    first_id = max(parent.process_ids) + ((1 + secrets.randbits(64)) << 32)
    first_rank = max(lifetime.WORLD_SIZE, max(parent_ranks) + 1)
    process_ids = [*parent.process_ids, *range(first_id, first_id + sum(process_counts))]
    global_ranks = [*parent_ranks, *range(first_rank, first_rank + sum(process_counts))]
    return _SpawnPlan(store_path, process_ids, global_ranks, parent.size, process_counts)


def _start_children(plan: _SpawnPlan, commands: Sequence[SpawnCommand]) -> "ChildJob":
    from shoal.launch.child_job import ChildJob  # most programs never need the launcher's modules
    from shoal.launch.plans import JobSpec, RankProgram

    def record_exit(rank_exit: "RankExit") -> None:
        """Fail a rendezvous that is waiting for this child. After the rendezvous, its file no longer exists."""
        with suppress(FileNotFoundError), _open_store(plan) as store:
            store.post_exit(plan.global_ranks[plan.parent_count + rank_exit.rank], _describe_exit(rank_exit))

    programs = []
    for index, command in enumerate(commands):
        spawn_info = {"first_process_id": plan.process_ids[plan.parent_count], "appnum": index, "plan": plan}
        # Disable tracing, which would overwrite the parents' trace file, and respawning, which children never use.
        variables = {lifetime.SPAWN_VARIABLE: json.dumps(spawn_info), "SHOAL_TRACE": "", "SHOAL_RESPAWN": ""}
        program = RankProgram(command.argv, command.variables | variables, command.directory)
        programs += [program] * command.process_count
    return ChildJob(JobSpec(programs, inherits_stdin=False), record_exit, _abort_after_child_failure)


@contextmanager
def _open_store(plan: _SpawnPlan) -> Iterator[LogStore]:
    descriptor = os.open(plan.store_path, os.O_RDWR | os.O_APPEND)
    try:
        yield LogStore(descriptor)
    finally:
        os.close(descriptor)


def _connect_groups(plan: _SpawnPlan) -> CommContext:
    """Join the job of the parents and the children, and return this side's context of their intercommunicator."""
    index = plan.process_ids.index(lifetime.PROCESS_ID)
    participant = Participant(plan.global_ranks[index], plan.global_ranks, "mpi")
    with _open_store(plan) as store:
        comm = connect_group(participant, store, "spawn", timeouts.resolve_timeout())
    parent_ids = tuple(plan.process_ids[: plan.parent_count])
    child_ids = tuple(plan.process_ids[plan.parent_count :])
    context = CommContext(parent_ids, child_ids) if index < plan.parent_count else CommContext(child_ids, parent_ids)
    context.attach(comm)
    return context


def _describe_exit(rank_exit: "RankExit") -> str:
    return str(replace(rank_exit, process_name=f"spawned process {rank_exit.rank}"))


def _abort_after_child_failure(root_cause: "RankExit") -> None:
    """End the job, as a launcher does when a rank fails. `MPIPoolExecutor` would otherwise wait forever."""
    exit_code = root_cause.code if root_cause.code > 0 else 128 - root_cause.code  # as a shell reports a signal
    lifetime.exit_job(exit_code, f"rank {lifetime.WORLD_RANK} ends the job, because its {_describe_exit(root_cause)}")


def _handle_exit(child_job: "ChildJob", shared_job: Job, error: BaseException | None) -> None:
    """Wait for the children, as a launcher does. Close their groups first, so that no child waits for this process."""
    if error:
        child_job.terminate_ranks()
        return
    for group in list(shared_job.groups.values()):
        group.close()
    child_job.wait_for_exit()
