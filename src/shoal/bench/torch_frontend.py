"""The benchmarked calls, written for `torch.distributed` on any backend."""

from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist

from shoal.bench.case import BenchmarkCase
from shoal.bench.frontend import BenchmarkFrontend
from shoal.bench.operands import CallBuffers

SPARSE_ROW_LENGTH = 10  # The sparse tensor imitates the gradient of an embedding.
SPARSE_ROW_STRIDE = 100  # One row in this many is stored.


class TorchFrontend(BenchmarkFrontend):
    # Source text by call, or by (call, layout). `{next}` is the rank after `{root}`. The base class lists the globals.
    STATEMENTS: ClassVar = {
        "all_reduce": "dist.all_reduce(x, op)",
        "reduce_scatter": "reduce_scatter_single(out, x, op)",
        "broadcast": "dist.broadcast(x, {root})",
        "all_gather": "all_gather_single(out, x)",
        "all_to_all": "dist.all_to_all_single(out, x)",
        "reduce": "dist.reduce(x, {root}, op)",
        "gather": "dist.gather(x, blocks if rank == {root} else None, {root})",
        "scatter": "dist.scatter(out, blocks if rank == {root} else None, {root})",
        "barrier": "dist.barrier()",
        ("reduce_scatter", "uneven"): "dist.reduce_scatter(out, blocks, op)",
        ("all_gather", "uneven"): "dist.all_gather(blocks, x)",
        ("all_to_all", "uneven"): "dist.all_to_all_single(out, x, out_counts, counts)",
        ("all_reduce", "sparse"): "received = create_sparse(); dist.all_reduce(received)",
        "broadcast_object": "received = [item]; dist.broadcast_object_list(received, {root})",
        "all_gather_object": "received = [None] * len(counts); dist.all_gather_object(received, item)",
        "send_recv": "if rank == {root}: dist.send(x, {next})\nelif rank == {next}: dist.recv(x, {root})",
        "isend_irecv": "a = dist.irecv(out, left); b = dist.isend(x, right); a.wait(); b.wait()",
        "split": "group = dist.new_group(); dist.barrier(group); dist.destroy_process_group(group)",
    }
    backend = "shoal"

    def __init__(self) -> None:
        dist.init_process_group(self.backend)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def barrier(self) -> None:
        dist.barrier()

    def reduce_max(self, seconds: float) -> float:
        value = torch.tensor([seconds], dtype=torch.float64)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return value.item()

    def close(self) -> None:
        dist.destroy_process_group()

    def supports_case(self, case: BenchmarkCase) -> bool:
        is_rejected = case.dtype.startswith("complex") and case.op == "prod"  # torch rejects it on every backend.
        return super().supports_case(case) and hasattr(torch, case.dtype) and not is_rejected

    def allocate_array(self, count: int, dtype: np.dtype) -> np.ndarray:
        """Use torch's allocator, as a program's tensors do. Unlike NumPy's allocator, it requests no huge pages."""
        return torch.empty(count * dtype.itemsize, dtype=torch.uint8).numpy().view(dtype)

    def get_constants(self, case: BenchmarkCase) -> dict[str, Any]:
        return {
            "dist": dist,
            "op": getattr(dist.ReduceOp, "PRODUCT" if case.op == "prod" else case.op.upper()),
            # Older torch has only the `*_tensor` functions, which newer torch deprecates.
            "all_gather_single": getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor,
            "reduce_scatter_single": getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor,
        }

    def convert_buffers(self, case: BenchmarkCase, buffers: CallBuffers) -> dict[str, Any]:
        source, target = _view_as_tensor(buffers.x), _view_as_tensor(buffers.out)
        blocks = list((target if "gather" in case.call else source).split(buffers.counts))
        namespace: dict[str, Any] = {"x": source, "out": target, "blocks": blocks}
        if case.layout == "sparse":
            rows = source[: len(source) // SPARSE_ROW_LENGTH * SPARSE_ROW_LENGTH].view(-1, SPARSE_ROW_LENGTH)
            indices = torch.arange(len(rows))[None] * SPARSE_ROW_STRIDE
            shape = len(rows) * SPARSE_ROW_STRIDE, SPARSE_ROW_LENGTH
            namespace["create_sparse"] = lambda: torch.sparse_coo_tensor(
                indices, rows.clone(), shape, check_invariants=False
            )
        return namespace

    def get_result(self, case: BenchmarkCase, namespace: dict[str, Any], out: np.ndarray) -> np.ndarray:
        if case.layout == "sparse":
            return namespace["received"].coalesce().values().numpy().ravel()
        return super().get_result(case, namespace, out)

    def format_async_statement(self, function: str, arguments: str) -> str:
        return f"{function}({arguments}, async_op=True).wait()"


class GlooFrontend(TorchFrontend):
    backend = "gloo"
    supports_strides = False

    def supports_case(self, case: BenchmarkCase) -> bool:
        if case.dtype in ("int16", "uint16", "uint32", "uint64", "complex32") or case.dtype.startswith("float8"):
            return False
        return super().supports_case(case) and (case.call, case.layout) != ("all_gather", "uneven")


def _view_as_tensor(array: np.ndarray) -> torch.Tensor:
    """Return a tensor on the memory of `array`. `from_numpy` rejects ml_dtypes, so they are viewed as integers."""
    builtin_view = array if array.dtype.isbuiltin == 1 else array.view(f"i{array.itemsize}")
    return torch.from_numpy(builtin_view).view(getattr(torch, array.dtype.name))
