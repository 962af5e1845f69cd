"""The benchmarked calls, written for mpi4py. The same source runs on each MPI library and on `shoal.MPI`."""

from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from benchmarks.programs import PROGRAMS, time_program
from shoal.bench.case import BenchmarkCase
from shoal.bench.frontend import ARRAY_OBJECT_THRESHOLD_BYTES, BenchmarkFrontend
from shoal.bench.operands import CallBuffers
from shoal.bench.timing import Timing

# MPI defines only the logical ops for booleans.
LOGICAL_OPS = {"sum": "lor", "max": "lor", "bor": "lor", "prod": "land", "min": "land", "band": "land", "bxor": "lxor"}
WAIT_ANY = "pending[-1] = comm.Irecv(out, left, tag); sent = comm.Isend(x, right, tag)\nWaitany(pending); sent.Wait()"


class BaseMpiFrontend(BenchmarkFrontend):
    """The usual way to write each call. The subclasses are alternatives that may be faster."""

    STATEMENTS: ClassVar = {
        "all_reduce": "comm.Allreduce(IN_PLACE, x, op)",
        "all_reduce_out_of_place": "comm.Allreduce(x, out, op)",
        "reduce_scatter": "comm.Reduce_scatter_block(x, out, op)",
        "broadcast": "comm.Bcast(x, {root})",
        "all_gather": "comm.Allgather(x, out)",
        "all_to_all": "comm.Alltoall(x, out)",
        "reduce": "comm.Reduce(IN_PLACE if rank == {root} else x, x, op, {root})",
        "gather": "comm.Gather(x, out, {root})",
        "scatter": "comm.Scatter(x, out, {root})",
        "scan": "comm.Scan(IN_PLACE, x, op)",
        "barrier": "comm.Barrier()",
        ("reduce_scatter", "uneven"): "comm.Reduce_scatter(x, out, counts, op)",
        ("all_gather", "uneven"): "comm.Allgatherv(x, (out[0], counts, out[1]))",
        ("all_to_all", "uneven"): "comm.Alltoallv((x[0], counts, x[1]), (out[0], out_counts, out[1]))",
        ("gather", "uneven"): "comm.Gatherv(x, (out[0], counts, out[1]), {root})",
        ("scatter", "uneven"): "comm.Scatterv((x[0], counts, x[1]), out, {root})",
        "broadcast_object": "received = [comm.bcast(item, {root})]",
        "all_gather_object": "received = comm.allgather(item)",
        "gather_object": "received = comm.gather(item, {root})",
        "scatter_object": "received = [comm.scatter(items if rank == {root} else None, {root})]",
        "send_object": "if rank == {root}: comm.send(item, {next}, tag)\n"
        "elif rank == {next}: received = [comm.recv(None, {root}, tag)]",
        "send_recv": "if rank == {root}: comm.Send(x, {next}, tag)\nelif rank == {next}: comm.Recv(x, {root}, tag)",
        "any_source": "if rank == {root}: comm.Send(x, {next}, tag)\n"
        "elif rank == {next}: comm.Recv(x, ANY_SOURCE, tag, status); status.source",
        "isend_irecv": "a = comm.Irecv(out, left, tag); b = comm.Isend(x, right, tag); a.Wait(); b.Wait()",
        "halo": "a = comm.Irecv(from_left, left, tag); b = comm.Irecv(from_right, right, tag)\n"
        "c = comm.Isend(x, right, tag); d = comm.Isend(x, left, tag)\n"
        "Waitall([a, b, c, d])",
        "wait_any": WAIT_ANY,
        "futures_wait": WAIT_ANY,
        "split": "group = comm.Split(0); group.Barrier(); group.Free()",
    }
    SETUP_AND_TEARDOWN: ClassVar = dict.fromkeys(
        ["wait_any", "futures_wait"],
        (
            "pending = [comm.Irecv(bytearray(1), left, 0) for _ in range(3)] + [None]",
            "for request in pending[:-1]: request.Cancel(); request.Wait()",
        ),
    )
    supports_strides = False

    def __init__(self) -> None:
        self.comm = MPI.COMM_WORLD
        self.rank, self.size = self.comm.rank, self.comm.size
        if self.size == 1:
            raise RuntimeError(f"{MPI.__name__} did not find the other ranks, and started a job of size 1")

    def barrier(self) -> None:
        self.comm.Barrier()

    def reduce_max(self, seconds: float) -> float:
        value = np.array([seconds])
        self.comm.Allreduce(MPI.IN_PLACE, value, MPI.MAX)
        return float(value[0])

    def close(self) -> None:
        """Do nothing, because mpi4py finalizes at exit."""

    def supports_case(self, case: BenchmarkCase) -> bool:
        """Return whether MPI has the call. The standard has no average and no floats under 32 bits."""
        is_narrow = case.dtype.endswith(("float16", "complex32")) or case.dtype.startswith("float8")
        return super().supports_case(case) and case.op != "avg" and not is_narrow

    def get_constants(self, case: BenchmarkCase) -> dict[str, Any]:
        return {
            "comm": self.comm,
            "op": getattr(MPI, (LOGICAL_OPS[case.op] if case.dtype == "bool" else case.op).upper()),
            "status": MPI.Status(),
            "IN_PLACE": MPI.IN_PLACE,
            "ANY_SOURCE": MPI.ANY_SOURCE,
            "Waitall": MPI.Request.Waitall,
            "Waitany": MPI.Request.Waitany,
        }

    def convert_buffers(self, case: BenchmarkCase, buffers: CallBuffers) -> dict[str, Any]:
        """Pair each buffer with its datatype, which saves mpi4py at least 100 ns per buffer."""
        datatype = _get_datatype(buffers.x.dtype)
        return {name: (array, datatype) for name, array in buffers.get_named_arrays(case).items()}

    def format_async_statement(self, function: str, arguments: str) -> str:
        return f"comm.I{function.removeprefix('comm.').lower()}({arguments}).Wait()"


class OutOfPlaceFrontend(BaseMpiFrontend):
    """The float32 all-reduce into a second buffer."""

    def measure_case(self, case: BenchmarkCase, budget_seconds: float) -> Timing | None:
        if case.call != "all_reduce" or case != case.baseline:
            return None
        return super().measure_case(replace(case, call="all_reduce_out_of_place"), budget_seconds)


class OutOfBandFrontend(BaseMpiFrontend):
    """Objects through `pkl5`, which sends their arrays without copying them into the pickle."""

    def supports_case(self, case: BenchmarkCase) -> bool:
        return case.call.endswith("_object") and case.nbytes >= ARRAY_OBJECT_THRESHOLD_BYTES

    def get_constants(self, case: BenchmarkCase) -> dict[str, Any]:
        return {"comm": pkl5.Intracomm(self.comm)}


class DerivedDatatypeFrontend(BaseMpiFrontend):
    """A strided array described by a derived datatype instead of packed. MPI's ops reject derived datatypes."""

    supports_strides = True

    def supports_case(self, case: BenchmarkCase) -> bool:
        return super().supports_case(case) and case.layout == "strided" and case.call in ("broadcast", "send_recv")

    def convert_buffers(self, case: BenchmarkCase, buffers: CallBuffers) -> dict[str, Any]:
        x = buffers.x
        return {"x": (x.base, len(x), _create_strided_datatype(x.dtype, x.strides[0]))}


class MpiFrontend(BaseMpiFrontend):
    """The fastest of the ways in which mpi4py can write each call."""

    def measure_case(self, case: BenchmarkCase, budget_seconds: float) -> Timing | None:
        if case.call in PROGRAMS:
            return time_program(self, case, budget_seconds, lambda program: program.run_on_mpi(MPI))
        frontends = BaseMpiFrontend(), OutOfPlaceFrontend(), OutOfBandFrontend(), DerivedDatatypeFrontend()
        timings = [timing for frontend in frontends if (timing := frontend.measure_case(case, budget_seconds))]
        return Timing(min(timings).seconds, sum(timing.mismatch_count for timing in timings)) if timings else None


@cache
def _get_datatype(dtype: np.dtype) -> Any:
    return MPI.Datatype.fromcode(dtype.char)


@cache
def _create_strided_datatype(dtype: np.dtype, stride: int) -> Any:
    """Return `dtype` padded to `stride` bytes. Unlike a vector, one such datatype serves every length."""
    return _get_datatype(dtype).Create_resized(0, stride).Commit()
