"""The check that all ranks make the same GPU call. It makes a CPU call, whose `detail` string the ranks compare."""

import numpy as np

from shoal.core.call import Call, CallBuilder, Steps
from shoal.core.dtypes import INT64, DType
from shoal.core.signature import compute_signature

GPU_DETAIL = "on a GPU"


class _ProxyCall(Call):
    """A CPU call that is made on behalf of a GPU call. Error messages show its `detail`, which describes that call."""

    def __str__(self) -> str:
        return self.detail


def _create_proxy_call(call: Call, gpu_call: Call) -> Call:
    """Return `call` with a `detail` that holds everything about `gpu_call` on which the ranks must agree."""
    gpu_call = gpu_call._replace(detail=_join_details(gpu_call.detail, GPU_DETAIL))
    if gpu_call.is_in_place:
        detail = str(gpu_call)
    else:  # without the length, which may differ between ranks
        root = None if gpu_call.root is None else f"root={gpu_call.root}"
        detail = f"{gpu_call.kind}({_join_details(gpu_call.dtype.name, gpu_call.op, root, gpu_call.detail)})"
    return _ProxyCall(*call._replace(detail=detail))


def check_matching_calls(builder: CallBuilder, call: Call) -> Steps[int]:
    """Fail the group unless every rank makes `call`. Return the maximum element count sent between two ranks."""
    max_block_length = max(*call.send_counts, *call.recv_counts)
    if call.is_in_place:  # all ranks have the same length, so `detail` describes the call completely
        yield _create_proxy_call(builder.barrier(), call), None, None
        return max_block_length
    local_summary = np.array([compute_signature(call, builder.rank), max_block_length], np.uint64)
    summaries = np.empty((builder.size, 2), np.uint64)
    gather_call = builder.all_gather(INT64, local_summary.size, (local_summary.size,) * builder.size)
    yield _create_proxy_call(gather_call, call), local_summary, summaries
    signatures, max_block_lengths = summaries.T
    if signatures.sum():  # The signatures (checksums) of matching calls sum to zero.
        # A CPU call with the real counts, but one-byte elements, raises an error that names the mismatched ranks.
        detail = _join_details(call.op, call.detail, GPU_DETAIL)
        diagnostic_call = call._replace(dtype=DType(call.dtype.name, itemsize=1), op=None, detail=detail)
        yield diagnostic_call, np.empty(sum(call.send_counts), np.uint8), np.empty(sum(call.recv_counts), np.uint8)
    return int(max_block_lengths.max())


def _join_details(*details: str | None) -> str:
    return ", ".join(filter(None, details))
