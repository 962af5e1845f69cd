"""GPU collectives through torch's `ProcessGroupNCCL`, here called `backend`. The host never waits for a kernel.

A block is the data that is sent to or received from one rank.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from shoal.core.call import Call, CallBuilder, Counts, MessageCall, Steps
from shoal.torch.gpu.comparison import check_matching_calls
from shoal.torch.gpu.nccl.communicator import NcclCommunicator
from shoal.torch.gpu.operands import GpuOperands, clip_counts, copy_bytes
from shoal.torch.gpu.reducer import ALIGNMENT, Reducer
from shoal.torch.integration import private_api
from shoal.torch.operations.tensor_calls import TensorCall

SCRATCH_BYTES = 60 << 20  # the limit on the temporary GPU memory of one rank-order reduction

_REDUCE_OP_NAMES = {"sum": "SUM", "avg": "AVG", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_NCCL_DTYPES = ("bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")


class NcclPath:
    """Executes calls with NCCL's collectives, in NCCL's reduction order. Data movement treats any dtype as bytes."""

    is_stream_ordered = True

    def __init__(self, communicator: NcclCommunicator, builder: CallBuilder) -> None:
        self._communicator, self._builder = communicator, builder

    def supports_call(self, call: Call) -> bool:
        if call.op is None:
            return True
        if torch.are_deterministic_algorithms_enabled():
            return False
        if call.dtype.family == "complex":
            return call.op != "prod"
        return call.op in _REDUCE_OP_NAMES and call.dtype.name in _NCCL_DTYPES

    def execute_call(self, tensor_call: TensorCall) -> Steps[None]:
        call, *_ = tensor_call
        max_block_length = yield from check_matching_calls(self._builder, call)
        operands = GpuOperands(tensor_call, self._builder.rank)
        with self._communicator.track_launch(call) as backend:
            self._enqueue_call(backend, operands, max_block_length)
        operands.write_outputs()

    def _enqueue_call(self, backend: Any, operands: GpuOperands, max_block_length: int) -> None:
        if operands.call.op:
            _enqueue_reduction(backend, operands, self._builder.rank)
        else:
            _enqueue_copy(backend, operands)


class RankOrderNcclPath(NcclPath):
    """Reductions that are bitwise equal to those of CPU tensors.

    Each rank's `reducer` reduces one slice of the inputs (a partition) in rank order. NCCL only transfers the slices.
    """

    def __init__(self, communicator: NcclCommunicator, builder: CallBuilder, reducer: Reducer) -> None:
        super().__init__(communicator, builder)
        self._reducer = reducer

    def supports_call(self, call: Call) -> bool:
        return call.op is not None and self._reducer.supports_call(call)

    def _enqueue_call(self, backend: Any, operands: GpuOperands, max_block_length: int) -> None:
        call, source, size = operands.call, operands.source, self._builder.size
        if call.has_per_rank_input:
            partition_length = max_block_length
        else:
            partition_length = math.ceil(max_block_length / (size * ALIGNMENT)) * ALIGNMENT
        # There are two scratch buffers, each with a row for every rank.
        max_row_length = SCRATCH_BYTES // (2 * size * source.itemsize) // ALIGNMENT * ALIGNMENT
        if row_length := min(partition_length, max_row_length):
            received, scratch = source.new_empty(2, size * row_length)
            enqueue = self._enqueue_reduce_scatter if call.has_per_rank_input else self._enqueue_all_reduce
            enqueue(backend, operands, max_block_length, received, scratch.view(size, row_length))

    def _enqueue_all_reduce(
        self, backend: Any, operands: GpuOperands, max_block_length: int, received: Tensor, results: Tensor
    ) -> None:
        """For each chunk of the input, reduce this rank's partition into its row of `results`, and gather the rows."""
        rank, length = self._builder.rank, results.shape[1]
        for start in range(0, max_block_length, results.numel()):
            chunk = operands.source[start : start + results.numel()]
            counts = tuple([min(max(len(chunk) - peer * length, 0), length) for peer in range(len(results))])
            self._reduce_partition(backend, operands.call, chunk, counts, received, results[rank, : counts[rank]])
            _enqueue_all_gather(backend, _view_bytes(results), _view_bytes(results[rank]))
            if operands.outputs:
                copy_bytes(operands.target[start : start + len(chunk)], results.view(-1)[: len(chunk)])

    def _enqueue_reduce_scatter(
        self, backend: Any, operands: GpuOperands, max_block_length: int, received: Tensor, scratch: Tensor
    ) -> None:
        call, blocks, length = operands.call, operands.split_source(), scratch.shape[1]
        for start in range(0, max_block_length, length):
            counts = clip_counts(call.send_counts, start, length)
            chunk = scratch.view(-1)[: sum(counts)]
            torch.cat([_view_bytes(block[start : start + length]) for block in blocks], out=_view_bytes(chunk))
            self._reduce_partition(backend, call, chunk, counts, received, operands.target[start : start + length])

    def _reduce_partition(
        self, backend: Any, call: Call, chunk: Tensor, counts: Counts, received: Tensor, target: Tensor
    ) -> None:
        """Send `counts[peer]` elements of `chunk` to each peer, and reduce the `received` elements into `target`."""
        size = len(counts)
        rows = received[: size * len(target)]
        _enqueue_all_to_all(backend, rows, chunk, (len(target),) * size, counts)
        self._reducer.reduce_rows(call, rows.view(size, len(target)), target)


def enqueue_messages(backend: Any, transfers: Sequence[tuple[MessageCall, Tensor]], peer: int) -> None:
    """Enqueue `transfers` with `peer` on the current stream as one kernel, so that none blocks another.

    A single message is coalesced too, so that it uses the same communicator as a matching batch on the peer.
    """

    def post_messages() -> None:
        for message, tensor in transfers:
            getattr(backend, message.kind)([_view_bytes(tensor)], peer, 0)  # NCCL ignores the tag

    _block_current_stream(private_api.run_coalesced(backend, post_messages))


def _enqueue_copy(backend: Any, operands: GpuOperands) -> None:
    call, source, target = operands.call, operands.source, operands.target
    if call.kind == "broadcast":
        _block_current_stream(backend.broadcast([_view_bytes(source)], _create_options(dist.BroadcastOptions, call)))
    elif call.kind == "all_gather" and len(set(call.recv_counts)) == 1:
        _enqueue_all_gather(backend, _view_bytes(target), _view_bytes(source))
    else:
        # NCCL's gather and scatter take only equal blocks, and only the root knows whether the blocks are equal.
        if call.kind == "all_gather":
            source = _view_bytes(source).repeat(len(call.send_counts)).view(source.dtype)
        _enqueue_all_to_all(backend, target, source, call.recv_counts, call.send_counts)


def _enqueue_all_gather(backend: Any, target: Tensor, source: Tensor) -> None:
    all_gather = private_api.get_single_tensor_method(backend, "all_gather")
    _block_current_stream(all_gather(target, source, _create_options(AllgatherOptions)))


def _enqueue_all_to_all(backend: Any, target: Tensor, source: Tensor, recv_counts: Counts, send_counts: Counts) -> None:
    splits = ([count * source.itemsize for count in counts] for counts in (recv_counts, send_counts))
    options = _create_options(dist.AllToAllOptions)
    _block_current_stream(backend.alltoall_base(_view_bytes(target), _view_bytes(source), *splits, options))


def _view_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _enqueue_reduction(backend: Any, operands: GpuOperands, rank: int) -> None:
    call, source, target = operands.call, _view_as_real(operands.source), _view_as_real(operands.target)
    if call.kind == "all_reduce":
        _block_current_stream(backend.allreduce([source], _create_options(dist.AllreduceOptions, call)))
    elif call.kind == "reduce":
        _block_current_stream(backend.reduce([source], _create_options(dist.ReduceOptions, call)))
    elif len(set(call.send_counts)) == 1:
        reduce_scatter = private_api.get_single_tensor_method(backend, call.kind)
        _block_current_stream(reduce_scatter(target, source, _create_options(dist.ReduceScatterOptions, call)))
    else:  # NCCL's reduce-scatter takes only equal blocks
        total = operands.source.clone()
        _block_current_stream(backend.allreduce([_view_as_real(total)], _create_options(dist.AllreduceOptions, call)))
        operands.target.copy_(total.split(list(call.send_counts))[rank])


def _view_as_real(tensor: Tensor) -> Tensor:
    return tensor.view(tensor.dtype.to_real())


def _create_options(options_class: Any, call: Call | None = None) -> Any:
    options = options_class()
    options.asyncOp = False  # on the current stream, rather than on one of the backend's own
    if call and call.op:
        options.reduceOp = getattr(dist.ReduceOp, _REDUCE_OP_NAMES[call.op])
    if call and call.root is not None:
        options.rootRank = call.root
    return options


def _block_current_stream(work: dist.Work | None) -> None:
    """Make the current stream wait for `work`. `work.wait()` might block the host too."""
    if work is not None:
        work.block_current_stream()
