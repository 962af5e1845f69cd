"""The collective methods of `MPI.Comm`, `MPI.Intracomm` and `MPI.Topocomm`. Lower-case methods take objects.

`native_method` replaces a method with a compiled equivalent. A `prepare_*` function validates the arguments after it,
which start with the send buffer and the receive buffer. So a barrier passes None twice, and a broadcast `buf` twice.
"""

from collections.abc import Iterable
from typing import Any

from shoal.mpi.collectives import objects
from shoal.mpi.collectives.data_movement import (
    prepare_allgather,
    prepare_alltoall,
    prepare_barrier,
    prepare_bcast,
    prepare_gather,
    prepare_neighbor_allgather,
    prepare_neighbor_alltoall,
    prepare_scatter,
)
from shoal.mpi.collectives.objects import ReduceFunction
from shoal.mpi.collectives.reductions import (
    prepare_allreduce,
    prepare_exscan,
    prepare_reduce,
    prepare_reduce_scatter,
    prepare_reduce_scatter_block,
    prepare_scan,
)
from shoal.mpi.communicator.comm_handle import CommHandle, native_method
from shoal.mpi.communicator.persistent import make_persistent_collective
from shoal.mpi.datatypes.buffer_spec import parse_equal_blocks, parse_typed_blocks, parse_vector_blocks
from shoal.mpi.datatypes.op import SUM, Op
from shoal.mpi.request import Request, wrap_request

# The parsers of a buffer with a block for each rank, as in Alltoall, Alltoallv and Alltoallw respectively.
EQUAL, VECTOR, TYPED = parse_equal_blocks, parse_vector_blocks, parse_typed_blocks


class CollectiveMethods(CommHandle):
    @native_method
    def Barrier(self) -> None:
        self._context.run_collective(prepare_barrier, None, None)

    @native_method
    def Ibarrier(self) -> Request:
        return wrap_request(self._context.start_collective(prepare_barrier, None, None))

    @native_method
    def Bcast(self, buf: Any, root: int = 0) -> None:
        self._context.run_collective(prepare_bcast, buf, buf, root)

    @native_method
    def Ibcast(self, buf: Any, root: int = 0) -> Request:
        return wrap_request(self._context.start_collective(prepare_bcast, buf, buf, root))

    @native_method
    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._context.run_collective(prepare_gather, sendbuf, recvbuf, root, EQUAL)

    @native_method
    def Igather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return wrap_request(self._context.start_collective(prepare_gather, sendbuf, recvbuf, root, EQUAL))

    @native_method
    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._context.run_collective(prepare_gather, sendbuf, recvbuf, root, VECTOR)

    @native_method
    def Igatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return wrap_request(self._context.start_collective(prepare_gather, sendbuf, recvbuf, root, VECTOR))

    @native_method
    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._context.run_collective(prepare_scatter, sendbuf, recvbuf, root, EQUAL)

    @native_method
    def Iscatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return wrap_request(self._context.start_collective(prepare_scatter, sendbuf, recvbuf, root, EQUAL))

    @native_method
    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._context.run_collective(prepare_scatter, sendbuf, recvbuf, root, VECTOR)

    @native_method
    def Iscatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return wrap_request(self._context.start_collective(prepare_scatter, sendbuf, recvbuf, root, VECTOR))

    @native_method
    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_allgather, sendbuf, recvbuf, EQUAL)

    @native_method
    def Iallgather(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_allgather, sendbuf, recvbuf, EQUAL))

    @native_method
    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_allgather, sendbuf, recvbuf, VECTOR)

    @native_method
    def Iallgatherv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_allgather, sendbuf, recvbuf, VECTOR))

    @native_method
    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_alltoall, sendbuf, recvbuf, EQUAL)

    @native_method
    def Ialltoall(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_alltoall, sendbuf, recvbuf, EQUAL))

    @native_method
    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_alltoall, sendbuf, recvbuf, VECTOR)

    @native_method
    def Ialltoallv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_alltoall, sendbuf, recvbuf, VECTOR))

    @native_method
    def Alltoallw(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_alltoall, sendbuf, recvbuf, TYPED)

    @native_method
    def Ialltoallw(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_alltoall, sendbuf, recvbuf, TYPED))

    @native_method
    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        self._context.run_collective(prepare_reduce, sendbuf, recvbuf, op, root)

    @native_method
    def Ireduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Request:
        return wrap_request(self._context.start_collective(prepare_reduce, sendbuf, recvbuf, op, root))

    @native_method
    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        self._context.run_collective(prepare_allreduce, sendbuf, recvbuf, op)

    @native_method
    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return wrap_request(self._context.start_collective(prepare_allreduce, sendbuf, recvbuf, op))

    @native_method
    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        self._context.run_collective(prepare_reduce_scatter_block, sendbuf, recvbuf, op)

    @native_method
    def Ireduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return wrap_request(self._context.start_collective(prepare_reduce_scatter_block, sendbuf, recvbuf, op))

    @native_method
    def Reduce_scatter(self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM) -> None:
        self._context.run_collective(prepare_reduce_scatter, sendbuf, recvbuf, recvcounts, op)

    @native_method
    def Ireduce_scatter(self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM) -> Request:
        return wrap_request(self._context.start_collective(prepare_reduce_scatter, sendbuf, recvbuf, recvcounts, op))

    Barrier_init = make_persistent_collective(Ibarrier, prepare_barrier, None, None)
    Bcast_init = make_persistent_collective(Ibcast, prepare_bcast)
    Gather_init = make_persistent_collective(Igather, prepare_gather, EQUAL)
    Gatherv_init = make_persistent_collective(Igatherv, prepare_gather, VECTOR)
    Scatter_init = make_persistent_collective(Iscatter, prepare_scatter, EQUAL)
    Scatterv_init = make_persistent_collective(Iscatterv, prepare_scatter, VECTOR)
    Allgather_init = make_persistent_collective(Iallgather, prepare_allgather, EQUAL)
    Allgatherv_init = make_persistent_collective(Iallgatherv, prepare_allgather, VECTOR)
    Alltoall_init = make_persistent_collective(Ialltoall, prepare_alltoall, EQUAL)
    Alltoallv_init = make_persistent_collective(Ialltoallv, prepare_alltoall, VECTOR)
    Alltoallw_init = make_persistent_collective(Ialltoallw, prepare_alltoall, TYPED)
    Reduce_init = make_persistent_collective(Ireduce, prepare_reduce)
    Allreduce_init = make_persistent_collective(Iallreduce, prepare_allreduce)
    Reduce_scatter_block_init = make_persistent_collective(Ireduce_scatter_block, prepare_reduce_scatter_block)
    Reduce_scatter_init = make_persistent_collective(Ireduce_scatter, prepare_reduce_scatter)

    barrier = Barrier

    def bcast(self, obj: Any, root: int = 0) -> Any:
        return objects.broadcast_object(self._context, obj, root)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        return objects.gather_objects(self._context, sendobj, root)

    def scatter(self, sendobj: Iterable[Any] | None, root: int = 0) -> Any:
        return objects.scatter_objects(self._context, sendobj, root)

    def allgather(self, sendobj: Any) -> list[Any]:
        return objects.all_gather_objects(self._context, sendobj)

    def alltoall(self, sendobj: Iterable[Any] | None) -> list[Any]:
        return objects.all_to_all_objects(self._context, sendobj)

    def reduce(self, sendobj: Any, op: ReduceFunction = SUM, root: int = 0) -> Any:
        return objects.reduce_objects(self._context, sendobj, op, root)

    def allreduce(self, sendobj: Any, op: ReduceFunction = SUM) -> Any:
        return objects.all_reduce_objects(self._context, sendobj, op)


class ScanMethods(CommHandle):
    @native_method
    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        self._context.run_collective(prepare_scan, sendbuf, recvbuf, op)

    @native_method
    def Iscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return wrap_request(self._context.start_collective(prepare_scan, sendbuf, recvbuf, op))

    @native_method
    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        self._context.run_collective(prepare_exscan, sendbuf, recvbuf, op)

    @native_method
    def Iexscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return wrap_request(self._context.start_collective(prepare_exscan, sendbuf, recvbuf, op))

    Scan_init = make_persistent_collective(Iscan, prepare_scan)
    Exscan_init = make_persistent_collective(Iexscan, prepare_exscan)

    def scan(self, sendobj: Any, op: ReduceFunction = SUM) -> Any:
        return objects.reduce_object_prefix(self._context, sendobj, op, "scan", rank_count=self._context.rank + 1)

    def exscan(self, sendobj: Any, op: ReduceFunction = SUM) -> Any:
        return objects.reduce_object_prefix(self._context, sendobj, op, "exscan", rank_count=self._context.rank)


class NeighborCollectiveMethods(CommHandle):
    def Neighbor_allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_neighbor_allgather, sendbuf, recvbuf, EQUAL)

    def Ineighbor_allgather(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_neighbor_allgather, sendbuf, recvbuf, EQUAL))

    def Neighbor_allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_neighbor_allgather, sendbuf, recvbuf, VECTOR)

    def Ineighbor_allgatherv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_neighbor_allgather, sendbuf, recvbuf, VECTOR))

    def Neighbor_alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_neighbor_alltoall, sendbuf, recvbuf, EQUAL)

    def Ineighbor_alltoall(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_neighbor_alltoall, sendbuf, recvbuf, EQUAL))

    def Neighbor_alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_neighbor_alltoall, sendbuf, recvbuf, VECTOR)

    def Ineighbor_alltoallv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_neighbor_alltoall, sendbuf, recvbuf, VECTOR))

    def Neighbor_alltoallw(self, sendbuf: Any, recvbuf: Any) -> None:
        self._context.run_collective(prepare_neighbor_alltoall, sendbuf, recvbuf, TYPED)

    def Ineighbor_alltoallw(self, sendbuf: Any, recvbuf: Any) -> Request:
        return wrap_request(self._context.start_collective(prepare_neighbor_alltoall, sendbuf, recvbuf, TYPED))

    Neighbor_allgather_init = make_persistent_collective(Ineighbor_allgather, prepare_neighbor_allgather, EQUAL)
    Neighbor_allgatherv_init = make_persistent_collective(Ineighbor_allgatherv, prepare_neighbor_allgather, VECTOR)
    Neighbor_alltoall_init = make_persistent_collective(Ineighbor_alltoall, prepare_neighbor_alltoall, EQUAL)
    Neighbor_alltoallv_init = make_persistent_collective(Ineighbor_alltoallv, prepare_neighbor_alltoall, VECTOR)
    Neighbor_alltoallw_init = make_persistent_collective(Ineighbor_alltoallw, prepare_neighbor_alltoall, TYPED)

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        _, destinations = self._context.rank_map.get_neighbors()
        return objects.neighbor_all_to_all_objects(self._context, [sendobj] * len(destinations))

    def neighbor_alltoall(self, sendobj: Iterable[Any] | None) -> list[Any]:
        return objects.neighbor_all_to_all_objects(self._context, sendobj)
