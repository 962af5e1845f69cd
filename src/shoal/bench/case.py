"""A benchmark case: one call, with its size and arguments."""

from dataclasses import dataclass
from typing import Literal

from shoal.core.dtypes import NUMERIC_DTYPES

CollectiveName = Literal[
    "all_reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all", "reduce", "gather", "scatter"
]
REDUCTION_CALLS = {"all_reduce", "all_reduce_out_of_place", "reduce_scatter", "reduce", "scan"}
ONE_WAY_CALLS = {"send_recv", "any_source", "send_object"}  # The root sends to the next rank.
ROOTED_CALLS = {"broadcast", "broadcast_object", "reduce", "gather", "gather_object", "scatter", "scatter_object"}
ROOTED_CALLS |= ONE_WAY_CALLS
EXCHANGE_CALLS = {"isend_irecv", "wait_any", "futures_wait"}  # Every rank sends to the next rank.
# These calls have a separate block of data for each rank.
PER_RANK_ARRAY_CALLS = {"reduce_scatter", "scatter", "all_to_all", "all_gather", "gather"}
PER_RANK_DATA_CALLS = {*PER_RANK_ARRAY_CALLS, "all_gather_object", "gather_object", "scatter_object"}
LARGE_THRESHOLD_BYTES = 1_000_000


@dataclass(frozen=True)
class BenchmarkCase:
    call: str
    nbytes: int = 0  # The size of the complete array, as in nccl-tests: a gather's output, a scatter's input.
    dtype: str = "float32"
    op: str = "sum"
    # "strided" is every second element, "sparse" is a sparse tensor, and "uneven" has a different count for each rank.
    layout: Literal["contiguous", "strided", "sparse", "uneven"] = "contiguous"
    is_async: bool = False
    is_varying: bool = False  # Each call has a new tag, and a new length of at most `nbytes`.
    page_offset: int | None = None  # Each buffer's byte offset in its memory page. With None, the allocator chooses.

    @property
    def is_large(self) -> bool:
        """Whether the case is timed one call at a time, after rewriting the input, instead of in batches."""
        return self.nbytes >= LARGE_THRESHOLD_BYTES

    @property
    def name(self) -> str:
        """The call, followed by those of its dtype, op, layout and "async" that are not the default."""
        words = [self.call, self.dtype, self.op, self.layout, "async" if self.is_async else ""]
        return " ".join(word for word in words if word not in ("float32", "sum", "contiguous", ""))

    @property
    def baseline(self) -> "BenchmarkCase":
        """The case with the same `call` and `nbytes`, and the default dtype, op and layout."""
        return BenchmarkCase(self.call, self.nbytes, is_async=self.is_async, is_varying=self.is_varying)

    def compute_counts(self, rank_count: int) -> list[int]:
        """Return the element count of each rank's block, or a single count if the call has no blocks."""
        block_count = rank_count if self.call in PER_RANK_DATA_CALLS else 1
        weights = range(1, block_count + 1) if self.layout == "uneven" else [1] * block_count
        unit_count = max(1, self.nbytes // NUMERIC_DTYPES[self.dtype].itemsize // sum(weights))
        return [unit_count * weight for weight in weights]

    def compute_bus_factor(self, rank_count: int) -> float:
        """Return the ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it."""
        if self.call in ("all_reduce", "all_reduce_out_of_place"):
            return 2 * (rank_count - 1) / rank_count
        return (rank_count - 1) / rank_count if self.call in PER_RANK_DATA_CALLS else 1
