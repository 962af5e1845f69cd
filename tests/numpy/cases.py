"""Collective calls as data. Draw a `Case` from `generate_cases`, and call `run_case` on every rank of a group."""

import hashlib
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from shoal.core.dtypes import NUMERIC_DTYPES, OPS
from tests.support import oracle

REDUCTIONS = ("all_reduce", "reduce", "scan", "reduce_scatter")
COPIES = ("broadcast", "all_gather", "gather", "scatter", "all_to_all")
IN_PLACE = ("all_reduce", "reduce", "scan", "broadcast")
LAYOUTS = ("contiguous", "unaligned", "strided", "reversed", "fortran", "swapped")
GUARD_BYTES = 64

NUMERIC_DTYPE_NAMES = [name for name in NUMERIC_DTYPES if hasattr(ml_dtypes, name) or name in np.sctypeDict]
OPAQUE_DTYPES = {
    "record": [("a", "i2"), ("b", "f8", 2), ("c", "S3")],
    "S5": "S5",
    "U3": "U3",
    "M8[s]": "M8[s]",
    "V7": "V7",
}


def list_supported_ops(dtype_name):
    family = NUMERIC_DTYPES[dtype_name].family
    if family == "float":
        return "sum", "avg", "prod", "min", "max"
    if family == "complex":
        return "sum", "avg", "prod"
    return tuple(op for op in OPS if op != "avg")


@dataclass(frozen=True)
class Case:
    """One collective on `size` ranks. `layouts`, `shared` and `submit` are cycled over the ranks."""

    kind: str
    size: int
    dtype: str = "float32"
    op: str | None = None
    rows: int = 1
    """The row count of the array in an in-place call, and otherwise of each block. With `uneven`, the maximum."""
    row_shape: tuple[int, ...] = ()
    root: int = 0
    uneven: bool = False
    out: str = "provided"
    """The output is "provided", "allocated" by the call, "aliased" with the local block, or "overlapping" the input."""
    layouts: tuple[tuple[str, str], ...] = (("contiguous", "contiguous"),)
    """The layouts of the input and of the output."""
    shared: tuple[bool, ...] = (False,)
    """Whether the buffers are allocated with `Group.empty`."""
    submit: tuple[bool, ...] = (False,)
    """Whether the call is made through `Group.submit`."""
    seed: int = 0


@st.composite
def generate_cases(draw, sizes=range(1, 6), kinds=REDUCTIONS + COPIES, rows=None, dtypes=None):
    """`rows` is a strategy for `Case.rows`. Its default spans many 64-byte chunks and the zero-copy threshold."""

    def draw_per_rank(strategy):
        return tuple(draw(st.lists(strategy, min_size=1, max_size=size)))

    kind, size = draw(st.sampled_from(kinds)), draw(st.sampled_from(sizes))
    default_dtypes = NUMERIC_DTYPE_NAMES if kind in REDUCTIONS else [*OPAQUE_DTYPES, *NUMERIC_DTYPE_NAMES]
    dtype = draw(st.sampled_from(dtypes or default_dtypes))
    layout = st.just("contiguous") | st.sampled_from(LAYOUTS)
    return Case(
        kind,
        size,
        dtype,
        op=draw(st.sampled_from(list_supported_ops(dtype))) if kind in REDUCTIONS else None,
        rows=draw(st.integers(0, 9) | st.integers(0, 150) if rows is None else rows),
        row_shape=draw(st.sampled_from([(), (), (), (1,), (3,), (2, 2), (0,)])),
        root=draw(st.integers(0, size - 1)),
        uneven=draw(st.booleans()),
        out=draw(st.sampled_from(["provided", "allocated", "aliased", "overlapping"])),
        layouts=draw(
            st.just((("contiguous", "contiguous"),)) | st.lists(st.tuples(layout, layout), min_size=1).map(tuple)
        )[:size],
        shared=draw_per_rank(st.booleans()),
        submit=draw_per_rank(st.booleans()),
        seed=draw(st.integers(0, 2**32)),
    )


def generate_values(rng, dtype_name, shape, op=None):
    """Return values whose reduction depends on its order, mixed with NaNs, infinities and denormals."""
    dtype = np.dtype(OPAQUE_DTYPES[dtype_name]) if dtype_name in OPAQUE_DTYPES else oracle.get_dtype(dtype_name)
    array = rng.integers(0, 256, math.prod(shape) * dtype.itemsize, np.uint8).view(dtype)
    family, components = oracle.get_dtype_family(dtype), oracle.view_as_real(array)
    if dtype.kind == "U":
        array.view(np.uint32)[:] %= 128
    elif family == "bool":
        array.view(np.uint8)[rng.random(array.size) < 0.5] = 0
    elif family == "complex" and op == "prod":  # exact products, as NumPy fuses them only on some paths
        components[:] = rng.integers(-8, 9, components.size) / 4
    elif family in ("float", "complex"):
        is_moderate = rng.random(components.size) < 0.9
        moderate_values = rng.standard_normal(components.size) * 2.0 ** rng.integers(-3, 3, components.size)
        components[is_moderate] = moderate_values[is_moderate]
    return array.reshape(shape)


class GuardedArray:
    """An array with a given layout, surrounded by guard bytes that must not change."""

    def __init__(self, allocate, shape, dtype, layout):
        step = 2 if layout == "strided" else 1
        start = GUARD_BYTES + (layout == "unaligned")
        nbytes = step * math.prod(shape) * dtype.itemsize
        self.memory = allocate(start + nbytes + GUARD_BYTES, np.uint8)
        self.memory[:] = 0xA5
        if layout == "swapped" and dtype.isbuiltin != 2:  # ml_dtypes has one byte order
            dtype = dtype.newbyteorder()
        flat = self.memory[start : start + nbytes].view(dtype)[:: -1 if layout == "reversed" else step]
        self.array = flat.reshape(shape, order="F" if layout == "fortran" else "C")


def _generate_counts(case):
    """Return the row count that each rank sends to each rank."""
    if not case.uneven or case.kind in IN_PLACE:
        return [[case.rows] * case.size] * case.size
    rng = np.random.default_rng(case.seed)
    counts = rng.integers(0, case.rows + 1, (case.size,) * 2) * (rng.random((case.size,) * 2) < 0.8)
    return counts.tolist() if case.kind == "all_to_all" else [counts[0].tolist()] * case.size


def count_input_rows(kind, counts, rank):
    """Return the row count of the input of `rank`, which sends `counts[rank][peer]` rows to each peer."""
    sends_one_block = kind in IN_PLACE or "gather" in kind
    return counts[rank][rank] if sends_one_block else sum(counts[rank])


def _make_keywords(case, rank, counts):
    keywords = {"op": case.op} if case.op else {}
    if case.kind in ("reduce", "broadcast", "gather", "scatter"):
        keywords["root"] = case.root
    if case.uneven and case.kind not in IN_PLACE:
        keywords["counts"] = counts[rank]
        if case.kind == "all_to_all":
            keywords["out_counts"] = [row[rank] for row in counts]
    return keywords


def _allocate_buffers(case, group, counts, template, expected):
    """Return the input, the output or None, and the allocations that contain them."""
    rank = group.rank
    allocate = group.empty if case.shared[rank % len(case.shared)] else np.empty
    layout, out_layout = case.layouts[rank % len(case.layouts)]
    has_output = expected is not None and case.kind not in IN_PLACE
    if has_output and case.out in ("aliased", "overlapping"):
        block_start = sum(counts[rank][:rank])
        if case.out == "overlapping":
            x_start, out_start = divmod((case.seed + rank) % 9, 3)
        elif "gather" in case.kind:
            x_start, out_start = block_start, 0
        elif case.kind == "all_to_all":
            x_start, out_start = 0, 0
        else:
            x_start, out_start = 0, block_start
        x_end, out_end = x_start + len(template), out_start + len(expected)
        combined = GuardedArray(allocate, (max(x_end, out_end), *case.row_shape), template.dtype, layout)
        return combined.array[x_start:x_end], combined.array[out_start:out_end], [combined.memory]
    x = GuardedArray(allocate, template.shape, template.dtype, layout)
    if not has_output or case.out == "allocated":
        return x.array, None, [x.memory]
    out = GuardedArray(allocate, expected.shape, template.dtype, out_layout)
    return x.array, out.array, [x.memory, out.memory]


def _view_bytes(array):
    return array.view(f"V{array.itemsize}")


def run_case(group, case, placement=None, repeat_count=2):
    """Make the call `repeat_count` times with new values, and check this rank's result and all the memory around it.

    `placement` gives each rank's host, which determines the order of a reduction. None means a single host.
    Return a digest of the results. Ranks that should have the same bits, NaN payloads included, have the same digest.
    """
    assert group.size == case.size
    rank, counts, digest = group.rank, _generate_counts(case), hashlib.sha1()
    keywords, collective = _make_keywords(case, rank, counts), getattr(group, case.kind)
    lengths = [count_input_rows(case.kind, counts, source) for source in range(case.size)]
    for iteration in range(repeat_count):
        rng = np.random.default_rng([case.seed, iteration])
        inputs = [generate_values(rng, case.dtype, (rows, *case.row_shape), case.op) for rows in lengths]
        expected = oracle.compute_expected(case.kind, inputs, rank, case.op, case.root, counts, placement)
        if iteration == 0:
            x, out, allocations = _allocate_buffers(case, group, counts, inputs[rank], expected)
            if out is not None:
                keywords["out"] = out
        x[...] = inputs[rank]
        written_array = x if case.kind in IN_PLACE else out
        original_allocations = [memory.copy() for memory in allocations]
        original_output = None if written_array is None else _view_bytes(written_array).copy()

        may_omit_input = case.kind == "scatter" and rank != case.root and out is not None
        x_argument = None if may_omit_input and case.seed % 2 else x
        if case.submit[rank % len(case.submit)]:
            result = group.submit(collective, x_argument, **keywords).result()
        else:
            result = collective(x_argument, **keywords)

        if expected is None:
            assert result is None
        else:
            oracle.assert_same_bits(result, expected, any_nan=case.op is not None)
            digest.update(oracle.get_bits(result))
        if written_array is not None:
            assert result is written_array
            _view_bytes(written_array)[...] = original_output
        assert all(map(np.array_equal, allocations, original_allocations)), "memory outside the output changed"
    return digest.hexdigest()


def assert_digests_agree(case, digests):
    """Assert that the ranks' results of `run_case` are equal, if the collective gives all ranks the same output."""
    assert case.kind not in ("all_reduce", "broadcast", "all_gather") or len(set(digests)) == 1
