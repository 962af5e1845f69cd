"""The benchmarked calls, written for `shoal.Group`."""

from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any, ClassVar

import numpy as np

import shoal
from shoal.bench.case import BenchmarkCase
from shoal.bench.frontend import BenchmarkFrontend
from shoal.bench.operands import CallBuffers


class NumPyFrontend(BenchmarkFrontend):
    # Source text by call, or by (call, layout). `{next}` is the rank after `{root}`. The base class lists the globals.
    STATEMENTS: ClassVar = {
        "all_reduce": "world.all_reduce(x, op)",
        "reduce_scatter": "world.reduce_scatter(x, op, out)",
        "broadcast": "world.broadcast(x, {root})",
        "all_gather": "world.all_gather(x, out)",
        "all_to_all": "world.all_to_all(x, out)",
        "reduce": "world.reduce(x, op, {root})",
        "gather": "world.gather(x, out, {root})",
        "scatter": "world.scatter(x, out, {root})",
        "scan": "world.scan(x, op)",
        "barrier": "world.barrier()",
        ("reduce_scatter", "uneven"): "world.reduce_scatter(x, op, out, counts=counts)",
        ("all_gather", "uneven"): "world.all_gather(x, out, counts=counts)",
        ("all_to_all", "uneven"): "world.all_to_all(x, out, counts=counts, out_counts=out_counts)",
        ("gather", "uneven"): "world.gather(x, out, {root}, counts=counts)",
        ("scatter", "uneven"): "world.scatter(x, out, {root}, counts=counts)",
        "broadcast_object": "received = [world.broadcast_object(item, {root})]",
        "all_gather_object": "received = world.all_gather_object(item)",
        "gather_object": "received = world.gather_object(item, {root})",
        "scatter_object": "received = [world.scatter_object(items if rank == {root} else None, {root})]",
        "send_object": "if rank == {root}: world.send_object(item, {next}, tag)\n"
        "elif rank == {next}: received = [world.recv_object({root}, tag)]",
        "send_recv": "if rank == {root}: world.send(x, {next}, tag)\nelif rank == {next}: world.recv(x, {root}, tag)",
        "any_source": "if rank == {root}: world.send(x, {next}, tag)\nelif rank == {next}: world.recv(x, None, tag)",
        "isend_irecv": "a = world.irecv(out, left, tag); b = world.isend(x, right, tag); a.result(); b.result()",
        "halo": "a = world.irecv(from_left, left, tag); b = world.irecv(from_right, right, tag)\n"
        "c = world.isend(x, right, tag); d = world.isend(x, left, tag)\n"
        "a.result(); b.result(); c.result(); d.result()",
        "wait_any": "pending[-1] = world.irecv(out, left, tag); sent = world.isend(x, right, tag)\n"
        "pending[shoal.wait_any(pending)].result(); sent.result()",
        "futures_wait": "pending[-1] = world.irecv(out, left, tag); sent = world.isend(x, right, tag)\n"
        "wait(pending, None, FIRST_COMPLETED).done.pop().result(); sent.result()",
        "split": "with world.split(0) as group: group.barrier()",
    }
    # `pending` holds three receives that never match, and a last element that each call replaces.
    SETUP_AND_TEARDOWN: ClassVar = dict.fromkeys(
        ["wait_any", "futures_wait"],
        (
            "pending = [world.irecv(bytearray(1), left, 0) for _ in range(3)] + [None]",
            "for future in pending[:-1]: future.cancel()",
        ),
    )

    def __init__(self) -> None:
        self.world = shoal.init()
        self.rank, self.size = self.world.rank, self.world.size

    def barrier(self) -> None:
        self.world.barrier()

    def reduce_max(self, seconds: float) -> float:
        return float(self.world.all_reduce(np.array([seconds]), "max")[0])

    def close(self) -> None:
        self.world.close()

    def get_constants(self, case: BenchmarkCase) -> dict[str, Any]:
        return {"shoal": shoal, "world": self.world, "op": case.op, "wait": wait, "FIRST_COMPLETED": FIRST_COMPLETED}

    def convert_buffers(self, case: BenchmarkCase, buffers: CallBuffers) -> dict[str, Any]:
        return buffers.get_named_arrays(case)

    def format_async_statement(self, function: str, arguments: str) -> str:
        return f"world.submit({function}, {arguments}).result()"


class SharedArrayFrontend(NumPyFrontend):
    """The same calls on arrays in shared memory, which peers on the host read without a copy."""

    def allocate_array(self, count: int, dtype: np.dtype) -> np.ndarray:
        return self.world.empty((count,), dtype)
