import dataclasses
import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal.kernels import layout
from tests.numpy import cases
from tests.numpy.cases import Case
from tests.support import oracle
from tests.support.copy_tables import force_copy_loop, get_slot_tables
from tests.support.numpy_pool import SMALL_PEER_BUFFER_BYTES

EXAMPLE_COUNT = settings().max_examples
KINDS = cases.REDUCTIONS + cases.COPIES


def run_with_copy_loops(group, case, loops):
    """Run `case` with the memory copy implementation `loops[0]` on even ranks, and `loops[1]` on odd ranks."""
    loop = loops[group.rank % 2]
    with pytest.MonkeyPatch.context() as patch, force_copy_loop(loop, *get_slot_tables(group)):
        patch.setattr(group._comm.process, "cache_bytes", 0 if loop == layout.STREAMING_LOOP else 2**60)
        return cases.run_case(group, case)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=EXAMPLE_COUNT // 2)
@given(data=st.data())
def test_every_collective_equals_numpy_across_chunk_boundaries(run_on_group, kind, data):
    case = data.draw(cases.generate_cases(kinds=[kind]))
    peer_buffer_bytes = data.draw(st.sampled_from([SMALL_PEER_BUFFER_BYTES, SMALL_PEER_BUFFER_BYTES, None]))
    digests = run_on_group(case.size, cases.run_case, case, peer_buffer_bytes=peer_buffer_bytes)
    cases.assert_digests_agree(case, digests)


@given(cases.generate_cases(sizes=[1]))
def test_a_group_of_one_with_no_launcher_equals_numpy(case):
    with shoal.init() as world:
        cases.run_case(world, case)


@settings(max_examples=EXAMPLE_COUNT // 2)
@given(
    cases.generate_cases(range(2, 6), rows=st.integers(2000, 40_000), dtypes=["float32", "int64", "bfloat16", "uint8"]),
    st.tuples(*[st.integers(0, layout.COPY_LOOP_COUNT - 1)] * 2),
)
def test_long_arrays_equal_numpy_with_every_copy_loop_and_with_zero_copy(run_on_group, case, loops):
    cases.assert_digests_agree(case, run_on_group(case.size, run_with_copy_loops, case, loops))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [2, 3])
def test_results_are_correct_above_the_zero_copy_and_streaming_thresholds(run_on_group, kind, size):
    def run_rank(group):
        op = "sum" if kind in cases.REDUCTIONS else None
        case = Case(kind, size, "int32", op, rows=3 * 33_001 if kind in cases.IN_PLACE else 34_001, root=1)
        for seed, shared in enumerate([(False,), (True,), (True, False), (False, True)]):
            for out in ["provided"] if kind in cases.IN_PLACE else ["provided", "aliased"]:
                variant = dataclasses.replace(case, shared=shared, out=out, uneven=seed == 3, seed=seed)
                run_with_copy_loops(group, variant, loops=(layout.STREAMING_LOOP, seed))

    run_on_group(size, run_rank)


def test_zero_copy_arrays_are_correct_across_chunk_boundaries(run_on_group):
    for kind in KINDS:
        op = "sum" if kind in cases.REDUCTIONS else None
        rows = 3300 if kind in cases.IN_PLACE else 1100
        case = Case(kind, 3, "float64", op, rows, shared=(True, False, True))
        run_rank = functools.partial(cases.run_case, case=case, repeat_count=1)
        run_on_group(3, run_rank, peer_buffer_bytes=SMALL_PEER_BUFFER_BYTES)


def test_low_precision_sums_round_once(run_on_group):
    """In bfloat16, 256 + 1 rounds to 256, so rounding after each addition would give 256."""

    def run_rank(group):
        return float(group.all_reduce(np.array([1 if group.rank else 256], oracle.get_dtype("bfloat16")))[0])

    assert run_on_group(5, run_rank) == [260] * 5


def test_a_sum_of_booleans_is_a_boolean(run_on_group):
    def run_rank(group):
        return group.all_reduce(np.array([True, group.rank == 1, False])).tobytes()

    assert run_on_group(3, run_rank) == [b"\1\1\0"] * 3


@pytest.mark.parametrize("scalar_type", [int, float, complex, np.float32, np.uint8])
def test_a_scalar_gives_a_scalar_of_its_type_and_counts_as_one_row(run_on_group, scalar_type):
    def run_rank(group):
        for iteration in range(2):
            scalar = scalar_type(1 + group.rank + iteration)
            actual = group.all_reduce(scalar), group.submit(group.scan, scalar).result(), group.broadcast(scalar, 1)
            assert actual == (3 + 2 * iteration, (1 + iteration, 3 + 2 * iteration)[group.rank], 2 + iteration)
            assert set(map(type, actual)) == {scalar_type}
            assert group.reduce(scalar, root=1) == (scalar, 3 + 2 * iteration)[group.rank]
            assert group.all_gather(scalar).tolist() == [1 + iteration, 2 + iteration]
            assert group.all_reduce(scalar, out=np.empty_like(scalar)) == 3 + 2 * iteration
        assert group.all_reduce(np.array(2.0)).shape == ()
        assert group.all_reduce(group.rank == 1, "max") is True

    run_on_group(2, run_rank)


@pytest.mark.parametrize("kind", ["all_reduce", "reduce", "scan"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_reduction_with_a_separate_output_does_not_modify_its_input(run_on_group, kind, size):
    def run_rank(group):
        for length, allocate, step in itertools.product([5, 100_001], [np.empty, group.empty], [1, 2]):
            inputs = [np.arange(length) * (rank + 1.0) for rank in range(size)]
            x, out = allocate(length), allocate(step * length)[::step]
            x[:], out[:], x.flags.writeable = inputs[group.rank], -1, False
            assert getattr(group, kind)(x, out=out) is out
            expected = sum(inputs[: group.rank + 1] if kind == "scan" else inputs)
            assert np.array_equal(out, np.full(length, -1) if kind == "reduce" and group.rank else expected)
            assert np.array_equal(x, inputs[group.rank])

    run_on_group(size, run_rank)


@pytest.mark.parametrize("size", [2, 3])
def test_the_output_of_a_reduction_may_overlap_its_input(run_on_group, size):
    def run_rank(group):
        memory = np.arange(100_010.0)
        group.all_reduce(memory[:-10], out=memory[10:])
        return np.array_equal(memory[10:], size * np.arange(100_000))

    assert all(run_on_group(size, run_rank))


@pytest.mark.parametrize("kind", cases.REDUCTIONS)
@pytest.mark.parametrize("size", [1, 4])
def test_a_user_defined_op_is_applied_in_rank_order(run_on_group, kind, size):
    def append_digit(left, right):
        left *= 10  # an op may overwrite its arguments
        return left + right

    def run_rank(group):
        for rows in 0, size, 1000 * size:
            inputs = [(np.arange(3 * rows).reshape(rows, 3) + rank) % 10 for rank in range(size)]
            actual = getattr(group, kind)(np.asfortranarray(inputs[group.rank]), append_digit)
            operands = inputs[: group.rank + 1] if kind == "scan" else inputs
            expected = functools.reduce(lambda left, right: 10 * left + right, operands)
            if kind == "reduce_scatter":
                expected = np.split(expected, size)[group.rank]
            assert np.array_equal(actual, inputs[group.rank] if kind == "reduce" and group.rank else expected)
        assert group.all_reduce(0.0, np.logaddexp) == pytest.approx(np.log(size))

    run_on_group(size, run_rank)


def test_a_user_defined_op_that_raises_on_one_rank_fails_the_group_with_its_error(run_on_group):
    def run_rank(group):
        with pytest.raises(ZeroDivisionError if group.rank else shoal.Error, match="by zero"):
            group.all_reduce(np.ones(2), lambda left, _: left + 1 // (1 - group.rank))  # raises on rank 1

    run_on_group(2, run_rank, new_group=True)


@pytest.mark.parametrize("kind", ["all_gather", "gather", "all_to_all", "reduce_scatter"])
def test_rows_of_different_shapes_are_a_mismatch(run_on_group, kind):
    def run_rank(group):
        with pytest.raises(shoal.CallMismatch, match=r"rows of shape \(3, 2\)"):
            getattr(group, kind)(np.ones((2, 3, 2) if group.rank else (2, 2, 3)))

    run_on_group(2, run_rank, new_group=True)


def test_a_recarray_matches_a_structured_array_with_the_same_fields(run_on_group):
    def run_rank(group):
        fields = np.dtype([("x", "f8"), ("inner", [("id", "i8")])])
        table = np.zeros(2, fields) if group.rank else np.rec.array([(0.5, (7,)), (1.5, (8,))], fields)
        return group.broadcast(table)["inner"]["id"].tolist()

    assert run_on_group(2, run_rank) == [[7, 8]] * 2


@pytest.mark.parametrize("size", [1, 2])
def test_a_view_of_some_fields_does_not_modify_the_other_fields(run_on_group, size):
    def run_rank(group):
        table = np.zeros(4, [("a", "i4"), ("b", "i4"), ("c", "i4")])
        table[:] = group.rank + 1
        field_view, source = table[["a", "c"]], np.full_like(table, 9)[["a", "c"]]
        for _ in range(2):
            group.all_to_all(field_view, field_view)
            group.broadcast(field_view)
            group.all_gather(source[: 4 // size], field_view)
            send_future = group.isend(source, (group.rank + 1) % size)
            group.recv(field_view, (group.rank - 1) % size)
            send_future.result()
        assert table.tolist() == [(9, group.rank + 1, 9)] * 4

    run_on_group(size, run_rank)


def test_the_oracle_reduces_within_each_host_first():
    inputs = [np.array([value], np.float32) for value in (2**24, 1, -(2**24), 1)]
    assert oracle.reduce_arrays(inputs, "sum") == 1  # in float32, 2**24 + 1 rounds to 2**24
    assert oracle.reduce_arrays(inputs, "sum", ["a", "b", "a", "b"]) == 2
    assert oracle.compute_expected("scan", inputs, 2, "sum", placement=["a", "b", "a", "b"]) == 1
