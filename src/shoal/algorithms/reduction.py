"""The order of every reduction: first each host's ranks in order, giving a partial result, then the hosts in order.

All algorithms reduce through this module, so the bits of a result do not depend on the algorithm.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence

from shoal.algorithms.expressions import Integer
from shoal.algorithms.schedule import EMPTY, BufferSlice, ReduceStep, ScheduleBuilder
from shoal.core.call import Call
from shoal.core.dtypes import NUMERIC_DTYPES, DType


class Reduction:
    """Adds the reduce steps of `call` to a schedule.

    Partial results have `partial_dtype`, which is `width_ratio` times as wide as `call.dtype`, and are reduced with
    `partial_op`. Only the final step divides (for "avg") and rounds to `call.dtype`. If the length of an input depends
    on a pipeline's chunk index, `max_input_bytes` must bound that length.
    """

    def __init__(self, builder: ScheduleBuilder, call: Call, max_input_bytes: Integer | None = None) -> None:
        assert call.op
        self._builder, self._dtype, self._op, self._max_input_bytes = builder, call.dtype, call.op, max_input_bytes
        self.partial_dtype = _get_accumulator_dtype(call.dtype) if builder.placement.max_local_size > 1 else call.dtype
        self.partial_op = "sum" if call.op == "avg" else call.op
        self.width_ratio = self.partial_dtype.itemsize // call.dtype.itemsize

    def allocate_partial(self, input_bytes: Integer) -> BufferSlice:
        """Allocate scratch memory for the partial result of inputs of `input_bytes`."""
        if input_bytes == 0:
            return EMPTY
        capacity_bytes = input_bytes if self._max_input_bytes is None else self._max_input_bytes
        return self._builder.allocate_scratch(capacity_bytes * self.width_ratio).resize(input_bytes * self.width_ratio)

    def allocate_widening_buffer(self) -> BufferSlice:
        """Allocate scratch memory in which `reduce_host` can convert any one input to `partial_dtype`."""
        assert self._max_input_bytes is not None
        return self.allocate_partial(self._max_input_bytes if self.width_ratio > 1 else 0)

    def reduce_host(self, inputs: Sequence[BufferSlice], scratch: BufferSlice | None = None) -> BufferSlice:
        """Return the reduction of one host's `inputs`, which is written to `scratch` or else to new scratch memory.

        A single input that needs no widening is returned unchanged.
        """
        if inputs[0].is_always_empty or (len(inputs) == 1 and self.width_ratio == 1):
            return inputs[0]
        input_bytes = inputs[0].size_bytes
        partial = scratch.resize(input_bytes * self.width_ratio) if scratch else self.allocate_partial(input_bytes)
        self._builder.steps.append(ReduceStep(self._dtype, self.partial_dtype, self.partial_op, [partial], inputs))
        return partial

    def reduce_partials(self, target: BufferSlice, partials: Sequence[BufferSlice], rank_count: int = 0) -> None:
        """Reduce `partials`, which cover the first `rank_count` ranks (0 means all ranks), into `target`."""
        if not target.is_always_empty:
            divisor = rank_count or self._builder.placement.size
            step = ReduceStep(self.partial_dtype, self._dtype, self._op, [target], partials, divisor)
            self._builder.steps.append(step)

    def scan_host(self, inputs: Mapping[int, BufferSlice]) -> dict[int, BufferSlice]:
        """Return the inclusive prefix reductions of one host's `inputs`, keyed by rank as `inputs` is."""
        sources = list(inputs.values())
        if len(sources) == 1 or sources[0].is_always_empty:
            return dict.fromkeys(inputs, self.reduce_host(sources))
        prefixes = [self.allocate_partial(source.size_bytes) for source in sources]
        self._builder.steps.append(ReduceStep(self._dtype, self.partial_dtype, self.partial_op, prefixes, sources))
        return dict(zip(inputs, prefixes, strict=True))

    def scan_partials(self, target: BufferSlice, rank: int, prefixes: Mapping[int, BufferSlice]) -> None:
        """Write the scan result of `rank` to `target`. `prefixes` merges the `scan_host` results of all hosts."""
        hosts = [ranks for ranks in self._builder.placement.hosts if ranks[0] <= rank]
        last_included_ranks = [ranks[bisect_right(ranks, rank) - 1] for ranks in hosts]
        self.reduce_partials(target, [prefixes[last_rank] for last_rank in last_included_ranks], rank + 1)


def _get_accumulator_dtype(dtype: DType) -> DType:
    if dtype.family == "float" and dtype.itemsize < 4:
        return NUMERIC_DTYPES["float32"]
    return NUMERIC_DTYPES["complex64"] if dtype.name == "complex32" else dtype
