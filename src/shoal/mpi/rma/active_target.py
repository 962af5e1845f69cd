"""The methods that the compiled `Post`, `Start`, `Complete` and `Wait` call to send messages, block or raise.

A signal tells a rank that this rank has called `Post` or `Complete`. It is a counter in shared memory, or a message
with the tag `signal` if any rank cannot access another's memory. See `mpi.native.window_signal_entries`.
"""

from typing import NoReturn

from shoal.kernels import native
from shoal.mpi.communicator.group import Group
from shoal.mpi.constants import ERR_GROUP, ERR_RMA_SYNC
from shoal.mpi.errors import MPIError
from shoal.mpi.native.window_layout import POST_SIGNAL, WindowStruct
from shoal.mpi.point_to_point.message import run_probe
from shoal.mpi.point_to_point.operations import PROBE, RECEIVE_PICKLE, SEND
from shoal.runtime.job import wait_for_ranks

MAX_CACHED_GROUPS = 64


class ActiveTargetWindow(native.create_python_type(WindowStruct, "window_")):  # type: ignore[misc]
    """The base of `rma.state.Window`, with the fields of `WindowStruct` and the compiled `window_*` methods."""

    def __init__(self) -> None:
        self.group_type = Group
        self.ranks_by_group: dict[tuple[int, ...], tuple[int, ...]] = {}

    def translate_group(self, group: Group) -> tuple[int, ...]:
        """Return the window ranks of `group`, and cache them."""
        if not isinstance(group, Group):
            raise TypeError(f"group must be an MPI.Group, not {type(group).__name__}")
        process_ids = group._checked_target
        if outside_ids := set(process_ids) - set(self.context.process_ids):
            group_rank = min(map(process_ids.index, outside_ids))
            raise MPIError(ERR_GROUP, f"rank {group_rank} of the argument group is not in the window's group")
        if len(self.ranks_by_group) >= MAX_CACHED_GROUPS:
            self.ranks_by_group.clear()
        ranks = self.ranks_by_group[process_ids] = tuple(map(self.context.process_ids.index, process_ids))
        return ranks

    def send_signal_message(self, rank: int, signal: int) -> None:
        self.context.run_message(SEND, b"\0", rank, signal)  # an empty buffer would take the slow path

    def receive_signal(self, rank: int, signal: int, is_blocking: bool) -> bool:
        """Consume a `signal` from `rank` and return True. Unless `is_blocking`, return False if none has arrived."""
        if self.has_remote_targets:
            if not (is_blocking or run_probe(self.context, PROBE, rank, signal, None, is_blocking=False)):
                return False
            self.context.run_message(RECEIVE_PICKLE, None, rank, signal)
            return True
        self.comm.check_usable()
        if is_blocking:
            description = self.describe_call("Win.Start" if signal == POST_SIGNAL else "Win.Wait")
            peer_ranks = [self.comm.ranks[rank]]
            wait_for_ranks(self.comm, description, lambda: [] if self.try_consume_signal(rank, signal) else peer_ranks)
        return is_blocking

    def raise_repeated_post(self) -> NoReturn:
        raise MPIError(ERR_RMA_SYNC, "an exposure epoch is already open: call Wait before the next Post")

    def raise_missing_post(self) -> NoReturn:
        raise MPIError(ERR_RMA_SYNC, "no exposure epoch is open: call Post before Wait or Test")

    def raise_repeated_start(self) -> NoReturn:
        raise MPIError(ERR_RMA_SYNC, "an access epoch is already open: call Complete before the next Start")

    def raise_missing_start(self) -> NoReturn:
        raise MPIError(ERR_RMA_SYNC, "no access epoch is open: call Start before Complete")

    def raise_epoch_conflict(self, rank: int) -> NoReturn:
        advice = "call Unlock or Complete first"
        raise MPIError(ERR_RMA_SYNC, f"this rank already has an access epoch on rank {rank}: {advice}")
