"""The state that an `MPI.Comm` refers to: its ranks, attributes, and the shoal communicator that executes its calls.

A process ID is a rank in COMM_WORLD, plus a per-world offset if the process was spawned. `remote_process_ids` is empty
except in an intercommunicator. `Steps` is a generator that yields the calls of a collective.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from shoal.comm import deferred_close
from shoal.comm.communicator import Communicator
from shoal.comm.native_methods import FrontendBase
from shoal.comm.request import raise_if_exception
from shoal.core.call import Steps
from shoal.core.errors import Error
from shoal.mpi import lifetime
from shoal.mpi.communicator.rank_map import RankMap
from shoal.mpi.communicator.slow_path import run_slow_path, validate_or_reject_call
from shoal.mpi.communicator.topology import Topology
from shoal.mpi.constants import ERR_COMM
from shoal.mpi.errors import MPIError, convert_error, make_unsupported_error
from shoal.mpi.request import get_request_class

MAX_NAME_LENGTH = 100  # a derived communicator's name extends its parent's, and would otherwise grow without limit
ENTRY_NAMES = {
    "run_collective": "run_spec_collective",
    "start_collective": "start_spec_collective",
    "run_message": "run_spec_message",
    "start_message": "start_spec_message",
    "run_exchange": "run_spec_exchange",
    "start_exchange": "start_spec_exchange",
}
"""The methods of `CommContext` that `attach` replaces, and the shoal communicator's compiled method for each."""


class Keepalive:
    """Once this object has been garbage-collected, its communicator closes as soon as no call is pending."""


class CommContext(FrontendBase):
    """The state of an MPI communicator. Its shoal communicator comes from `attach`, or from `connect()` at first use.

    The methods in `ENTRY_NAMES` validate their arguments in Python, with `run_slow_path`. Except in an
    intercommunicator, `attach` replaces these methods with compiled ones that use cached validation results.
    """

    def __init__(
        self,
        process_ids: tuple[int, ...],
        remote_process_ids: tuple[int, ...] = (),
        topology: Topology | None = None,
        connect: Callable[[], Communicator] | None = None,
    ) -> None:
        self.process_ids, self.remote_process_ids, self.topology = process_ids, remote_process_ids, topology
        self.rank_map = RankMap(process_ids, remote_process_ids, topology)
        self.rank, self.size, self.is_inter = self.rank_map.rank, self.rank_map.size, self.rank_map.is_inter
        self.first_peer_rank = self.rank_map.peer_ranks.start
        """The rank in the shoal communicator that `source=0` or `dest=0` refers to."""
        self.name = ""
        self.attributes: dict[int, Any] = {}
        self.hints: dict[str, str] = {}
        self.errhandler: Any = None
        self.attached_buffer: Any = None
        self.failed_ranks: dict[int, None] = {}
        """The global ranks that are known to have crashed, as an ordered set. `Ack_failed` acknowledges a prefix."""
        self.acknowledged_count = 0
        self.locks: dict[Hashable, threading.Lock] = {}
        self.private_state: tuple[Any, ...] = ()
        """The contexts and the tag counter that `private_api` creates for mpi4py's own modules."""
        self.persistent_counter = itertools.count()
        self.persistent_duplicates: weakref.WeakSet[CommContext] = weakref.WeakSet()
        """The contexts that execute this context's persistent collectives."""
        self.keepalive: Keepalive | None = Keepalive()
        """None after `Free`. Persistent requests and matched messages may outlive `Free`, so each holds a reference."""
        self._comm: Communicator | None = None
        self._connect = connect
        self._connect_lock = threading.Lock()

    def get_communicator(self) -> Communicator:
        if self._comm is None:
            with self._connect_lock:
                if self._comm is None and self._connect:
                    self.attach(self._connect())
            if self._comm is None:
                raise MPIError(ERR_COMM, "this communicator is not ready: wait for the request that Idup returned")
        return self._comm

    def attach(self, comm: Communicator) -> None:
        comm.bind_frontend(partial(run_slow_path, comm, self.rank_map), get_request_class(self.first_peer_rank))
        if not self.is_inter:
            vars(self).update({name: getattr(comm, entry_name) for name, entry_name in ENTRY_NAMES.items()})
        deferred_close.close_when_collected(self.keepalive, comm)
        self._comm = comm
        self._is_native_enabled = not self.is_inter  # lets the compiled methods of `MPI.Comm` call `comm` directly
        lifetime.register_communicator(comm)

    def free_communicator(self) -> None:
        """Close the communicator once no pending call, persistent request or matched message needs it."""
        if self._comm:
            self.keepalive = None
            self.private_state = ()
            deferred_close.close_collected_communicators()

    def open_child(self, child: "CommContext", key: str) -> None:
        """Create the communicator of `child`. All ranks of `child`, and no others, call this with the same `key`."""
        parent = self.get_communicator()
        ranks_by_id = {process_id: rank for rank, process_id in enumerate(self.rank_map.all_ids)}
        if not ranks_by_id.keys() >= set(child.rank_map.all_ids):
            raise make_unsupported_error(f"{key} across several worlds", "use Merge, Split and Create")
        group_ranks = [ranks_by_id[process_id] for process_id in child.rank_map.all_ids]
        child.errhandler = self.errhandler
        deferred_close.close_collected_communicators()  # unclosed communicators count against the limit of open groups
        name = f"{parent.name}/{key}"[-MAX_NAME_LENGTH:]
        try:
            child.attach(parent.create_subgroup(group_ranks, key, name, parent.timeout))
        except Error as error:
            raise convert_error(error) from None

    def run_collective(self, *arguments: Any) -> Any:
        return run_slow_path(self.get_communicator(), self.rank_map, is_async=False, arguments=list(arguments))

    def start_collective(self, *arguments: Any) -> Any:
        return run_slow_path(self.get_communicator(), self.rank_map, is_async=True, arguments=list(arguments))

    run_message = run_exchange = run_collective
    start_message = start_exchange = start_collective

    def run_steps(self, make_steps: Callable[..., Steps[Any]], *arguments: Any) -> Any:
        """Run `make_steps(self, *arguments)`. If the steps return an `Error`, raise it without failing the group."""
        comm = self.get_communicator()
        return raise_if_exception(comm.run_steps(validate_or_reject_call(comm, make_steps, self, *arguments)))

    def start_steps(self, steps: Steps[Any]) -> Any:
        """Start `steps` and return their request, which raises an `Error` that they return."""
        return self.get_communicator().start_steps(steps, lambda request: raise_if_exception(request.value))

    def get_process_ids(self, global_ranks: Iterable[int]) -> tuple[int, ...]:
        """Return the process IDs of `global_ranks`, which are ranks in the shoal communicator's job."""
        process_ids = dict(zip(self.get_communicator().ranks, self.rank_map.all_ids, strict=True))
        return tuple(process_ids[rank] for rank in global_ranks)

    def is_attached(self) -> bool:
        return self._comm is not None
