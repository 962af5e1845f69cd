"""`MPI.Comm` and its subclasses. Each instance is a handle to a `CommContext`, which holds the ranks and the state.

`CommContext.run_steps(function, *arguments)` runs the collective calls that `function(context, *arguments)` yields.
"""

import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, Self

from shoal.mpi import constants, lifetime
from shoal.mpi.attributes import AttributeMethods
from shoal.mpi.collectives.methods import CollectiveMethods, NeighborCollectiveMethods, ScanMethods
from shoal.mpi.communicator import creation, spawn, topology
from shoal.mpi.communicator.comm_handle import CommHandle
from shoal.mpi.communicator.context import CommContext
from shoal.mpi.communicator.fault_tolerance import FaultToleranceMethods
from shoal.mpi.communicator.group import Group, compare_process_ids
from shoal.mpi.communicator.rank_map import MAX_TAG
from shoal.mpi.communicator.slow_path import validate_or_reject_call
from shoal.mpi.communicator.topology import CartesianTopology, DistributedGraphTopology, GraphTopology
from shoal.mpi.constants import CONGRUENT, ERR_ARG, ERR_COMM, IDENT, PROC_NULL, UNDEFINED
from shoal.mpi.errors import MPIError, make_unsupported_function
from shoal.mpi.handle import MPIHandle, create_predefined_handle
from shoal.mpi.info import INFO_NULL, Info, parse_hints
from shoal.mpi.point_to_point.methods import PointToPointMethods
from shoal.mpi.point_to_point.operations import RECEIVE_PICKLE
from shoal.mpi.request import CompletedRequest, Request, wrap_request

_CONNECT_ADVICE = "start the other processes with the job, or with Spawn"


class Errhandler(MPIHandle):
    """An error handler. It affects only `Call_errhandler`, because shoal raises every error as an exception."""

    _error_class = constants.ERR_ERRHANDLER


ERRHANDLER_NULL = create_predefined_handle("ERRHANDLER_NULL", Errhandler)
ERRORS_RETURN = create_predefined_handle("ERRORS_RETURN", Errhandler, "return")
ERRORS_ABORT = create_predefined_handle("ERRORS_ABORT", Errhandler, "abort")
ERRORS_ARE_FATAL = create_predefined_handle("ERRORS_ARE_FATAL", Errhandler, "fatal")


class Comm(AttributeMethods, PointToPointMethods, CollectiveMethods, FaultToleranceMethods):
    """A communicator. Its methods have the parameters and the results in mpi4py's API reference.

    See https://mpi4py.readthedocs.io/en/stable/reference/mpi4py.MPI.Comm.html, and `help(MPI)` for shoal's errors.
    """

    def __new__(cls, comm: "Comm | None" = None) -> Self:
        handle = super().__new__(cls, comm)
        if handle and not cls._accepts_context(handle._context):
            raise TypeError(f"comm={comm!r} is not an MPI.{cls.__name__}")
        return handle

    @classmethod
    def _accepts_context(cls, context: CommContext) -> bool:
        return True

    def Get_rank(self) -> int:
        return self._context.rank

    def Get_size(self) -> int:
        return self._context.size

    def Get_group(self) -> Group:
        return Group._from_communicator(self._context.process_ids)

    def Is_inter(self) -> bool:
        return self._context.is_inter

    def Is_intra(self) -> bool:
        return not self._context.is_inter

    def Get_topology(self) -> int:
        return getattr(self._context.topology, "kind", UNDEFINED)

    def Get_name(self) -> str:
        return self._context.name if self else "MPI_COMM_NULL"

    def Get_info(self) -> Info:
        return Info.Create(self._context.hints)

    def Set_info(self, info: Info) -> None:
        self._context.hints.update(parse_hints(info))

    rank, size, group = property(Get_rank), property(Get_size), property(Get_group)
    is_inter, is_intra, info = property(Is_inter), property(Is_intra), property(Get_info, Set_info)
    topology = property(Get_topology)
    is_topo = property(lambda self: self._context.topology is not None)

    def Compare(self, comm: "Comm") -> int:
        context, other_context = self._context, self._unwrap(comm, "comm")
        local_result = compare_process_ids(context.process_ids, other_context.process_ids)
        remote_result = compare_process_ids(context.remote_process_ids, other_context.remote_process_ids)
        result = max(local_result, remote_result)  # IDENT < SIMILAR < UNEQUAL
        return CONGRUENT if result == IDENT and context is not other_context else result

    def Dup(self, info: Info | None = None) -> Self:
        return self._wrap(self._context.run_steps(creation.create_child, self._make_duplicate(info), "Dup"))

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        duplicate = self._make_duplicate(info)
        request = self._context.start_steps(creation.create_child(self._context, duplicate, "Dup"))
        return self._wrap(duplicate), wrap_request(request)

    Clone = Dup_with_info = Dup
    Idup_with_info = Idup

    def Create(self, group: Group) -> "Comm":
        return self._wrap_child(self._context.run_steps(creation.create_from_group, group))

    def Split(self, color: int = 0, key: int = 0) -> "Comm":
        return self._wrap_child(self._context.run_steps(creation.split_by_color, color, key))

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> "Comm":
        return self._wrap_child(self._context.run_steps(creation.split_by_type, split_type, key, info))

    Disconnect = CommHandle.Free

    def Abort(self, errorcode: int = 0) -> NoReturn:
        lifetime.abort_job(errorcode)

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._context.errhandler or ERRORS_RETURN)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._context.errhandler = Errhandler._wrap(Errhandler._unwrap(errhandler, "errhandler"))

    def Call_errhandler(self, errorcode: int) -> None:
        if self.Get_errhandler() != ERRORS_RETURN:
            lifetime.abort_job(errorcode)

    # A buffered send allocates its own copy, so the attached buffer is only stored for `Detach_buffer`.

    def Attach_buffer(self, buf: Any) -> None:
        self._context.attached_buffer = buf

    def Detach_buffer(self) -> Any:
        buf, self._context.attached_buffer = self._context.attached_buffer, None
        return buf

    def Flush_buffer(self) -> None:
        """Do nothing, because no message uses the attached buffer."""

    def Iflush_buffer(self) -> Request:
        return wrap_request(CompletedRequest())

    @classmethod
    def Get_parent(cls) -> "Intercomm":
        return _parent_comm

    Join = make_unsupported_function("Comm.Join", _CONNECT_ADVICE)
    Create_errhandler = make_unsupported_function("user-defined error handlers", "catch MPI.Exception")

    def _make_duplicate(self, info: Info | None) -> CommContext:
        context = self._context
        comm = context.get_communicator()
        duplicate = CommContext(context.process_ids, context.remote_process_ids, context.topology)
        duplicate.hints = dict(context.hints) if info is None else validate_or_reject_call(comm, parse_hints, info)
        duplicate.attributes = validate_or_reject_call(comm, self._copy_attributes)
        return duplicate

    def _wrap_child(self, context: CommContext | None) -> "Comm":
        """Return a handle to `context`. As in mpi4py, its class is never a `Topocomm` or a user's subclass."""
        return next(cls for cls in (Intracomm, Intercomm, Comm) if isinstance(self, cls))._wrap(context)

    def _release_target(self, target: CommContext) -> None:
        if self._find_predefined() is not None:
            raise MPIError(ERR_COMM, f"{target.name} is predefined, and cannot be freed")
        self._delete_attributes()
        target.free_communicator()


CommHandle._handle_class = Comm  # error messages must name `Comm`, not one of its base classes


class Intracomm(Comm, ScanMethods):
    @classmethod
    def _accepts_context(cls, context: CommContext) -> bool:
        return not context.is_inter

    def Create_group(self, group: Group, tag: int = 0) -> "Comm":
        if child := creation.make_context(self._context, Group._unwrap(group, "group")):
            self._context.open_child(child, f"Create_group {tag}")
        return self._wrap_child(child)

    @classmethod
    def Create_from_group(
        cls, group: Group, stringtag: str = "org.mpi4py", info: Info = INFO_NULL, errhandler: Any = None
    ) -> Self:
        if child := creation.make_context(COMM_WORLD._context, Group._unwrap(group, "group")):
            COMM_WORLD._context.open_child(child, stringtag)
        return cls._wrap(child)

    def Create_intercomm(self, local_leader: int, peer_comm: Comm, remote_leader: int, tag: int = 0) -> "Intercomm":
        def exchange_process_ids() -> tuple[int, ...]:  # not with `sendrecv`, whose pickler the program may replace
            send_request = Comm.Isend(peer_comm, pickle.dumps(self._context.process_ids), remote_leader, tag)
            payload = peer_comm._context.run_message(RECEIVE_PICKLE, None, remote_leader, tag).payload
            send_request.Wait()
            return pickle.loads(payload)

        child, leader_tag = creation.make_intercomm_context(self._context, local_leader, exchange_process_ids, tag)
        COMM_WORLD._context.open_child(child, f"Create_intercomm {leader_tag}")
        return Intercomm._wrap(child)

    def Create_cart(self, dims: Sequence[int], periods: Any = None, reorder: bool = False) -> "Cartcomm":
        make_topology = partial(topology.make_cartesian_topology, dims, periods, self.size)
        return Cartcomm._wrap(self._context.run_steps(creation.create_with_topology, make_topology, "Create_cart"))

    def Create_graph(self, index: Sequence[int], edges: Sequence[int], reorder: bool = False) -> "Graphcomm":
        make_topology = partial(topology.make_graph_topology, index, edges, self.size)
        return Graphcomm._wrap(self._context.run_steps(creation.create_with_topology, make_topology, "Create_graph"))

    def Create_dist_graph_adjacent(
        self,
        sources: Sequence[int] | None,
        destinations: Sequence[int] | None,
        sourceweights: Any = None,
        destweights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> "Distgraphcomm":
        edges = sources, destinations, sourceweights, destweights
        return Distgraphcomm._wrap(self._context.run_steps(creation.create_adjacent_graph, *edges))

    def Create_dist_graph(
        self,
        sources: Sequence[int],
        degrees: Sequence[int],
        destinations: Sequence[int],
        weights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> "Distgraphcomm":
        edges = sources, degrees, destinations, weights
        return Distgraphcomm._wrap(self._context.run_steps(creation.create_distributed_graph, *edges))

    def Cart_map(self, dims: Sequence[int], periods: Any = None) -> int:
        return self.rank if self.rank < topology.make_cartesian_topology(dims, periods, self.size).size else UNDEFINED

    def Graph_map(self, index: Sequence[int], edges: Sequence[int]) -> int:
        return self.rank if self.rank < topology.make_graph_topology(index, edges, self.size).size else UNDEFINED

    def Spawn(
        self,
        command: Any,
        args: Any = None,
        maxprocs: int = 1,
        info: Info = INFO_NULL,
        root: int = 0,
        errcodes: list[int] | None = None,
    ) -> "Intercomm":
        """Start `maxprocs` processes on this host. Only rank `root`'s arguments are used."""
        try:
            parse_command = partial(spawn.parse_command, command, args, maxprocs, info)
            context, (process_count,) = spawn.spawn_children(self._context, root, lambda: [parse_command()])
        except MPIError as error:
            if sys._getframe(1).f_globals.get("__package__") == "mpi4py.futures":
                # MPIPoolExecutor spawns in a thread, whose exception would leave the program's futures pending forever.
                lifetime.exit_job(exit_code=1, cause=f"MPIPoolExecutor could not start its workers: {error}")
            raise
        if errcodes is not None:
            errcodes[:] = [constants.SUCCESS] * process_count
        return Intercomm._wrap(context)

    def Spawn_multiple(
        self,
        command: Any,
        args: Any = None,
        maxprocs: Any = None,
        info: Any = INFO_NULL,
        root: int = 0,
        errcodes: list[list[int]] | None = None,
    ) -> "Intercomm":
        parse_commands = partial(spawn.parse_commands, command, args, maxprocs, info)
        context, process_counts = spawn.spawn_children(self._context, root, parse_commands)
        if errcodes is not None:
            errcodes[:] = [[constants.SUCCESS] * count for count in process_counts]
        return Intercomm._wrap(context)

    Accept = Connect = make_unsupported_function("Accept and Connect", _CONNECT_ADVICE)


class Topocomm(Intracomm, NeighborCollectiveMethods):
    _topology_class: Any = topology.Topology

    @classmethod
    def _accepts_context(cls, context: CommContext) -> bool:
        return isinstance(context.topology, cls._topology_class)

    _topology = property(lambda self: self._context.topology)
    inoutedges = property(lambda self: self._context.rank_map.get_neighbors())
    inedges = property(lambda self: self.inoutedges[0])
    outedges = property(lambda self: self.inoutedges[1])
    indegree = property(lambda self: len(self.inedges))
    outdegree = property(lambda self: len(self.outedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))


class Cartcomm(Topocomm):
    _topology_class = CartesianTopology

    def Get_dim(self) -> int:
        return len(self._topology.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        return self.dims, self.periods, self.coords

    def Get_coords(self, rank: int) -> list[int]:
        return self._topology.get_coords(rank)

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        if (rank := self._topology.get_rank(coords)) == PROC_NULL:
            raise MPIError(ERR_ARG, f"coords={list(coords)} is outside a grid with dims={self.dims}")
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        shift_rank = self._topology.shift_rank
        return shift_rank(self.rank, direction, -disp), shift_rank(self.rank, direction, disp)

    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        return Cartcomm._wrap(self._context.run_steps(creation.split_grid, self._topology, remain_dims))

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: list(self._topology.dims))
    periods = property(lambda self: list(self._topology.periods))
    coords = property(lambda self: self.Get_coords(self.rank))


class Graphcomm(Topocomm):
    _topology_class = GraphTopology

    def Get_dims(self) -> tuple[int, int]:
        return self.nnodes, self.nedges

    def Get_topo(self) -> tuple[list[int], list[int]]:
        return self.index, self.edges

    def Get_neighbors(self, rank: int) -> list[int]:
        sources, _ = self._topology.get_neighbors(rank)
        return sources

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self.Get_neighbors(rank))

    dims, topo = property(Get_dims), property(Get_topo)
    index = property(lambda self: list(self._topology.end_indices))
    edges = property(lambda self: list(self._topology.edges))
    nnodes = property(lambda self: len(self.index))
    nedges = property(lambda self: len(self.edges))
    neighbors, nneighbors = Topocomm.inedges, Topocomm.indegree


class Distgraphcomm(Topocomm):
    _topology_class = DistributedGraphTopology

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        return self.indegree, self.outdegree, self._topology.weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], tuple[list[int], ...] | None]:
        weights = self._topology.weights
        return self.inedges, self.outedges, weights and tuple(map(list, weights))


class Intercomm(Comm):
    @classmethod
    def _accepts_context(cls, context: CommContext) -> bool:
        return context.is_inter

    def Get_remote_size(self) -> int:
        return len(self._context.remote_process_ids)

    def Get_remote_group(self) -> Group:
        return Group._from_communicator(self._context.remote_process_ids)

    remote_size, remote_group = property(Get_remote_size), property(Get_remote_group)

    def Merge(self, high: bool = False) -> Intracomm:
        return Intracomm._wrap(self._context.run_steps(creation.merge_groups, high))

    Create_from_groups = make_unsupported_function("Intercomm.Create_from_groups", "use Create_intercomm")


def _create_predefined_comm(name: str, process_ids: tuple[int, ...], connect: Callable[[], Any]) -> Intracomm:
    context = CommContext(process_ids, connect=connect)
    context.name = f"MPI_{name}"
    return create_predefined_handle(name, Intracomm, context)


COMM_NULL = create_predefined_handle("COMM_NULL", Comm)
COMM_SELF = _create_predefined_comm("COMM_SELF", (lifetime.PROCESS_ID,), lifetime.join_self)
COMM_WORLD = _create_predefined_comm("COMM_WORLD", tuple(lifetime.WORLD_PROCESS_IDS), lifetime.join_world)
COMM_WORLD._context.attributes = {
    constants.TAG_UB: MAX_TAG,
    constants.IO: constants.ANY_SOURCE,
    constants.WTIME_IS_GLOBAL: 0,
    constants.APPNUM: lifetime.SPAWN_INFO.get("appnum", 0),
    constants.LASTUSEDCODE: constants.ERR_LASTCODE,
    constants.UNIVERSE_SIZE: spawn.get_universe_size(),
}
_parent_comm = Intercomm._wrap(spawn.connect_to_parents(COMM_WORLD._context))
