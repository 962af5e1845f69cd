"""A schedule is one rank's steps in a collective between hosts.

An `Integer` is an int or a formula over the call's buffer addresses and lengths, so one schedule serves many calls.
Send and receive steps only start a transfer. Between two ranks, transfers match in the order in which they start. A
step whose length evaluates to 0 does nothing. All ranks here are group ranks, and a leader is a host's first rank.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shoal.algorithms.expressions import Expression, ExpressionGraph, Integer, divide_rounding_up, maximum, minimum
from shoal.algorithms.placement import Placement
from shoal.core.call import Call
from shoal.core.dtypes import BYTE, DType
from shoal.kernels.layout import CACHE_LINE_BYTES, WORD_BYTES


class BufferSlice(NamedTuple):
    """A range of bytes in an input, an output or scratch memory."""

    address: Integer
    size_bytes: Integer

    @property
    def is_always_empty(self) -> bool:
        return self.size_bytes == 0

    def get_range(self, offset: Integer, max_bytes: Integer) -> "BufferSlice":
        """Return up to `max_bytes` from `offset` on. The result is empty if `offset` is past the end."""
        if self.is_always_empty:
            return self
        return BufferSlice(self.address + offset, maximum(0, minimum(max_bytes, self.size_bytes - offset)))

    def get_chunk(self, index: Integer, chunk_bytes: Integer) -> "BufferSlice":
        return self.get_range(index * chunk_bytes, chunk_bytes)

    def resize(self, size_bytes: Integer) -> "BufferSlice":
        return BufferSlice(self.address, size_bytes)


EMPTY = BufferSlice(0, 0)


class SendStep(NamedTuple):
    peer: int
    source: BufferSlice


class ReceiveStep(NamedTuple):
    peer: int
    target: BufferSlice  # the message may be shorter than this


class MarkStep(NamedTuple):
    """Store the number of transfers started so far in the word `marker`."""

    marker: BufferSlice


class WaitStep(NamedTuple):
    """Wait for the transfers that were started before `marker` was stored."""

    marker: BufferSlice


class CopyStep(NamedTuple):
    target: BufferSlice
    source: BufferSlice


class ReduceStep(NamedTuple):
    """Reduce `sources` in order. With a target for each source, each target gets the inclusive prefix."""

    source_dtype: DType
    target_dtype: DType
    op: str
    targets: Sequence[BufferSlice]
    sources: Sequence[BufferSlice]
    divisor: int = 1  # for the op "avg"


class LocalCallStep(NamedTuple):
    """Unless `condition` is 0, run `call` among this host's ranks. Blocks are indexed by local rank."""

    call: Call
    inputs: Sequence[BufferSlice]
    outputs: Sequence[BufferSlice]
    condition: Integer


class SumSignaturesStep(NamedTuple):
    """Add up the words of `signatures`. A rank's signature is the hashes of its sends minus those of its receives."""

    target: BufferSlice
    signatures: BufferSlice


class CheckSignaturesStep(NamedTuple):
    """End the call as a mismatch unless `total`, the sum of all ranks' signatures, is 0.

    The hashes of a matching send and receive cancel. No earlier step writes an output.
    """

    total: BufferSlice


class PipelineStep(NamedTuple):
    """Run `stages` for each `chunk_index` below `chunk_count`. Iteration i runs stage k on chunk i - k."""

    chunk_index: Expression
    chunk_count: Integer
    stages: list[list["Step"]]


type TransferStep = SendStep | ReceiveStep | MarkStep | WaitStep
type Step = (
    TransferStep | CopyStep | ReduceStep | LocalCallStep | SumSignaturesStep | CheckSignaturesStep | PipelineStep
)


class AlgorithmLimits(NamedTuple):
    """The size thresholds of the algorithms, equal on all ranks.

    The signature exchange, every call's first phase, runs Bruck's algorithm among the leaders and carries short inputs.
    """

    bruck_message_bytes: int = 128 << 10
    """The maximum payload bytes in one message of the signature exchange."""
    max_frame_bytes: int = 4 << 10
    """The maximum input bytes in a frame: the buffer that a rank passes to its leader in the signature exchange."""
    max_padding_bytes: int = 4 << 10
    """The maximum bytes per message of the signature exchange for blocks whose lengths only their two ranks know."""
    max_forwarded_bytes: int = 4 << 10
    """The maximum bytes from one host to another at which Bruck's forwarding is faster than direct messages."""
    min_partition_bytes: int = 128 << 10
    """The minimum bytes per rank when a host's share of a reduction is divided among its ranks."""
    chunk_bytes: int = 1 << 20
    """The maximum bytes in one message of a pipeline."""
    iteration_bytes: int = 8 << 20
    """The maximum bytes that a pipeline iteration sends to all peers, unless chunks would fall below 64 KiB."""


class ScheduleBuilder:
    """Collects the non-empty `steps` of `rank`, which need `scratch_bytes` of memory at `scratch_address`."""

    def __init__(self, placement: Placement, rank: int, limits: AlgorithmLimits) -> None:
        self.placement, self.rank, self.limits = placement, rank, limits
        self.host_index, self.local_rank = placement.host_indices[rank], placement.local_ranks[rank]
        self.host_ranks = placement.hosts[self.host_index]
        self.local_size = len(self.host_ranks)
        self.is_leader = self.local_rank == 0
        self.graph = ExpressionGraph()
        self.scratch_address = Expression(self.graph, 0)
        self.scratch_bytes: Integer = 0
        self.steps: list[Step] = []
        self._staged_pipeline: PipelineStep | None = None
        self._copy_end_addresses: tuple[Integer, Integer] = (0, 0)  # of the latest copy's target and source

    def allocate_scratch(self, size_bytes: Integer) -> BufferSlice:
        """Allocate scratch memory. `size_bytes` must not depend on a chunk index.

        In a pipeline of several stages, even and odd chunks get different memory, so it survives the next stage.
        """
        stride_bytes = divide_rounding_up(size_bytes, CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        address = self.scratch_address + self.scratch_bytes
        self.scratch_bytes += stride_bytes
        if self._staged_pipeline:
            self.scratch_bytes += stride_bytes
            chunk_index = self._staged_pipeline.chunk_index
            address += (chunk_index - chunk_index // 2 * 2) * stride_bytes  # an Expression has no `%`
        return BufferSlice(address, size_bytes)

    @contextmanager
    def open_pipeline(self, chunk_count: Integer, *, has_one_stage: bool = False) -> Iterator[Expression]:
        """Yield a symbolic chunk index. Steps added in this context run for each chunk, starting in stage 0."""
        outer_steps, self.steps = self.steps, []
        pipeline = PipelineStep(Expression(self.graph, 0), chunk_count, [self.steps])
        self._staged_pipeline = None if has_one_stage else pipeline
        yield pipeline.chunk_index
        self._staged_pipeline, self.steps = None, outer_steps
        self.steps.append(pipeline)

    def start_next_stage(self) -> BufferSlice:
        """Delay the following steps by one iteration. Return a marker of the transfers that were added before them."""
        assert self._staged_pipeline
        marker = self._mark_transfers()
        self.steps = []
        self._staged_pipeline.stages.append(self.steps)
        return marker

    def add_send(self, peer: int, source: BufferSlice) -> None:
        if not source.is_always_empty:
            self.steps.append(SendStep(peer, source))

    def add_receive(self, peer: int, target: BufferSlice) -> None:
        if not target.is_always_empty:
            self.steps.append(ReceiveStep(peer, target))

    def add_wait(self, marker: BufferSlice | None = None) -> None:
        """Wait for the transfers that precede `marker`, or for all of them."""
        self.steps.append(WaitStep(marker or self._mark_transfers()))

    def add_copy(self, target: BufferSlice, source: BufferSlice) -> None:
        """Copy the length of the shorter slice. Merge with the previous step if that copies the adjacent ranges."""
        if target.is_always_empty or source.is_always_empty:
            return
        size_bytes = minimum(target.size_bytes, source.size_bytes)
        is_adjacent = self._copy_end_addresses == (target.address, source.address)
        self._copy_end_addresses = target.address + size_bytes, source.address + size_bytes
        if is_adjacent and self.steps and isinstance(self.steps[-1], CopyStep):
            target, source = self.steps[-1]
            size_bytes = target.size_bytes + size_bytes
            self.steps.pop()
        self.steps.append(CopyStep(target.resize(size_bytes), source.resize(size_bytes)))

    def add_local_call(
        self,
        kind: str,
        inputs: Sequence[BufferSlice],
        outputs: Sequence[BufferSlice],
        condition: Integer,
        *,
        root: int | None = None,
        dtype: DType = BYTE,
        op: str | None = None,
    ) -> None:
        """Add a `LocalCallStep`. All ranks of the host must agree on whether `condition` is 0."""
        if condition != 0:
            placeholder_counts = (0,) * self.local_size  # the executor takes the counts from `inputs` and `outputs`
            call = Call(kind, dtype, placeholder_counts, placeholder_counts, op, root)
            self.steps.append(LocalCallStep(call, inputs, outputs, condition))

    def add_local_broadcast(self, block: BufferSlice, local_root: int) -> None:
        """Broadcast `block` in place to the other ranks of this host, if there are any."""
        if self.local_size > 1:
            inputs = [block if self.local_rank == local_root else block.resize(0)] * self.local_size
            outputs = [block if peer == local_root else block.resize(0) for peer in range(self.local_size)]
            self.add_local_call("broadcast", inputs, outputs, block.size_bytes, root=local_root)

    def _mark_transfers(self) -> BufferSlice:
        marker = self.allocate_scratch(WORD_BYTES)
        self.steps.append(MarkStep(marker))
        return marker
