"""One rank's buffers for a benchmark case, and their expected contents after a call with root 0."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from mmap import PAGESIZE
from typing import NamedTuple

import numpy as np

from shoal.bench.case import EXCHANGE_CALLS, ONE_WAY_CALLS, REDUCTION_CALLS, BenchmarkCase

with suppress(ImportError):
    import ml_dtypes  # noqa: F401  Registers bfloat16 and float8 with NumPy.

# Each input repeats a random pattern, so a large buffer is checked without a full-size expected array.
# The period is prime, so a chunk at the wrong offset does not match.
PATTERN_LENGTH = 4099
IN_PLACE_CALLS = {"all_reduce", "reduce", "scan", "broadcast", "send_recv", "any_source"}
SOLE_RECEIVER_RANKS = {"reduce": 0, "gather": 0, "gather_object": 0} | dict.fromkeys(ONE_WAY_CALLS, 1)  # with root 0
# The maximum number of buffer lengths that a small or a large case cycles through: more than one timed batch uses.
SMALL_LENGTH_COUNT, LARGE_LENGTH_COUNT = 4096, 64
UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}

type Allocator = Callable[[int, np.dtype], np.ndarray]


class CallBuffers(NamedTuple):
    """The arguments of one call. `out` is `x` itself if the call works in place."""

    x: np.ndarray
    out: np.ndarray
    counts: list[int]  # the element count of each rank's block, or a single count if the call has no blocks

    def get_named_arrays(self, case: BenchmarkCase) -> dict[str, np.ndarray]:
        """Return the arrays by their variable names in the timed statement. A halo exchange splits `out` in two."""
        if case.call == "halo":
            return {"x": self.x, "from_left": self.out[: len(self.x)], "from_right": self.out[len(self.x) :]}
        return {"x": self.x, "out": self.out}


class BenchmarkOperands:
    """The input `x` and the output `out` of `rank`, which `allocate(element_count, dtype)` creates."""

    def __init__(self, case: BenchmarkCase, rank: int, rank_count: int, allocate: Allocator) -> None:
        self.case, self.rank, self.counts = case, rank, case.compute_counts(rank_count)
        # Small integers reduce exactly in any order, so one expected result serves every implementation.
        max_value = 2 if case.op == "prod" or "float8" in case.dtype else 4
        low, high = (0, 1) if case.dtype == "bool" else (1, max_value)
        self._patterns = np.random.default_rng(0).integers(low, high + 1, (rank_count, PATTERN_LENGTH))
        self._expected_blocks = self._compute_expected_blocks()

        dtype = np.dtype(case.dtype)
        stride = 2 if case.layout == "strided" else 1
        length = self.counts[rank] if "gather" in case.call else sum(self.counts)
        if case.page_offset is not None:
            allocate = partial(_allocate_at_page_offset, allocate, case.page_offset)
        self.x = allocate(length * stride, dtype)[::stride]
        out_length = sum(count for *_, count in self._expected_blocks)
        self.out = self.x if case.call in IN_PLACE_CALLS else allocate(out_length, dtype)
        self.reset_buffers()

    def _compute_expected_blocks(self) -> list[tuple[np.ndarray, int, int]]:
        """Return the expected output as blocks of (pattern, start index in the pattern, element count)."""
        patterns, counts, rank, call = self._patterns, self.counts, self.rank, self.case.call
        if "gather" in call:
            return [(pattern, 0, count) for pattern, count in zip(patterns, counts, strict=True)]
        start, count = (sum(counts[:rank]), counts[rank]) if len(counts) > 1 else (0, counts[0])
        if call in REDUCTION_CALLS:
            reduced = UFUNCS[self.case.op].reduce(patterns[: rank + 1] if call == "scan" else patterns)
            return [(reduced / len(patterns) if self.case.op == "avg" else reduced, start, count)]
        if call == "all_to_all":
            return [(pattern, start, count) for pattern in patterns]
        if call == "halo":
            return [(patterns[neighbor_rank % len(patterns)], start, count) for neighbor_rank in (rank - 1, rank + 1)]
        return [(patterns[rank - 1 if call in EXCHANGE_CALLS else 0], start, count)]

    def create_shortened_buffers(self) -> list[CallBuffers]:
        """Return views of the buffers with lengths from full down to half, in the same random order on every rank."""
        unit_length = self.counts[0]  # Every length and count is a multiple of `unit_length`.
        length_count = min(unit_length // 2 + 1, LARGE_LENGTH_COUNT if self.case.is_large else SMALL_LENGTH_COUNT)
        views = []
        for new_length in (unit_length - np.random.default_rng(0).permutation(length_count)).tolist():
            x = self.x[: len(self.x) // unit_length * new_length]
            out = x if self.out is self.x else self.out[: len(self.out) // unit_length * new_length]
            views.append(CallBuffers(x, out, [count // unit_length * new_length for count in self.counts]))
        return views

    def reset_buffers(self) -> None:
        """Write the input and zero the output, so that a call that does nothing is detected."""
        self.out.fill(0)
        self._write_input()

    def rewrite_input(self) -> None:
        """Write the input again, so that it is in this core's cache, like a gradient after a backward pass."""
        if self.rank == 0 or self.case.call not in ("broadcast", "scatter", *ONE_WAY_CALLS):
            self._write_input()

    def fill_with_identity(self) -> None:
        """Fill an in-place input with the op's identity, so that repeated calls do not overflow."""
        if self.out is self.x and self.case.call in REDUCTION_CALLS and self.case.op in ("sum", "prod"):
            self.x.fill(UFUNCS[self.case.op].identity)

    def count_wrong_elements(self, result: np.ndarray) -> int:
        """Return the number of elements of `result` that differ from the expected output."""
        if self.rank != SOLE_RECEIVER_RANKS.get(self.case.call, self.rank) or self.case.call in ("barrier", "split"):
            return 0
        mismatch_count = 0
        for pattern, start, count in self._expected_blocks:
            expected = np.roll(pattern, -start).astype(result.dtype)
            for rows in _split_periods(result[:count]):
                expected_row = expected[: rows.shape[-1]]
                is_number = expected_row == expected_row  # A float8 may overflow to NaN.
                mismatch_count += int(np.count_nonzero((rows != expected_row) & is_number))
            result = result[count:]
        return mismatch_count

    def _write_input(self) -> None:
        pattern = self._patterns[self.rank].astype(self.x.dtype)
        rows, tail = _split_periods(self.x)
        rows[:], tail[:] = pattern, pattern[: len(tail)]


def _allocate_at_page_offset(allocate: Allocator, page_offset: int, count: int, dtype: np.dtype) -> np.ndarray:
    """Return `count` elements from `allocate` that start `page_offset` bytes into a page."""
    memory = allocate(count * dtype.itemsize + PAGESIZE, np.dtype(np.uint8))
    start = (page_offset - memory.ctypes.data) % PAGESIZE
    return memory[start : start + count * dtype.itemsize].view(dtype)


def _split_periods(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a view of `array` with one row for each complete pattern, and a view of the remainder."""
    end = len(array) - len(array) % PATTERN_LENGTH
    return array[:end].reshape(-1, PATTERN_LENGTH), array[end:]
