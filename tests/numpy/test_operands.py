"""Operands that could give a wrong result without an error."""

import math
import operator
from concurrent.futures import Future
from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import shoal
from tests.support.numpy_pool import delay_other_ranks


def test_an_output_that_overlaps_itself_is_rejected_even_after_a_similar_call(run_on_group):
    def run_rank(group):
        memory = np.ones(12)
        group.all_reduce(as_strided(memory, (3, 2), (32, 8)))
        for strides in (8, 8), (16, 32), (12, 8), (0, 8):
            with pytest.raises(ValueError, match="share memory"):
                group.all_reduce(as_strided(memory, (3, 2), strides))
        memory[:] = 1
        group.all_reduce(as_strided(memory, (3, 2), (16, 24)))  # interleaved, but disjoint
        windows = as_strided(np.arange(4.0), (3, 2), (8, 8))
        return memory.tolist(), group.all_reduce(windows, out=np.empty((3, 2))).tolist()

    assert run_on_group(2, run_rank) == [([2, 1, 2, 2, 2, 2, 1, 2, 1, 1, 1, 1], [[0, 2], [2, 4], [4, 6]])] * 2


@pytest.mark.parametrize("values", [[2**62, 2**63 - 1, -5], [-(2**63)] * 3, [2**32 - 1, 1, -1], [0, -1, 0]])
def test_sums_and_products_of_python_integers_are_exact(run_on_group, values):
    wrapped_sum = (sum(values) + 2**63) % 2**64 - 2**63

    def run_rank(group):
        x = values[group.rank]
        assert group.all_reduce(x) == group.submit(group.all_reduce, x).result() == sum(values)
        assert group.all_reduce(x, "prod") == math.prod(values)
        assert group.all_reduce(x, "max") == max(values)
        assert group.scan(x) == sum(values[: group.rank + 1])
        assert group.reduce(x, root=1) == (sum(values) if group.rank == 1 else x)
        assert group.all_reduce(x, out=np.empty(1, np.int64)).tolist() == [wrapped_sum]
        with pytest.raises(ValueError, match="does not fit"):
            group.all_reduce(2**63)
        mixed_sum = group.all_reduce(np.int64(x) if group.rank else x)
        return type(mixed_sum), mixed_sum

    for _ in "slow path", "cached plan":
        assert run_on_group(3, run_rank) == [(int, sum(values)), *[(np.int64, wrapped_sum)] * 2]


@pytest.mark.parametrize("name", ["all_reduce", "reduce", "scan", "broadcast", "scatter", "reduce_scatter"])
def test_rows_of_different_shapes_are_a_mismatch_when_both_plans_are_cached(run_on_group, name):
    def run_rank(group):
        collective = getattr(group, name)
        collective(np.ones((2, 2, 3)))
        collective(np.ones((2, 3, 2)))
        with pytest.raises(shoal.CallMismatch, match=r"rows of shape \(3, 2\)"):
            collective(np.ones((2, 3, 2) if group.rank else (2, 2, 3)))

    run_on_group(2, run_rank, new_group=True)


@pytest.mark.parametrize("first_rank", [0, 1])
@pytest.mark.parametrize("row_prefix", [(), (1,) * 30], ids=["short shapes", "shapes that differ beyond 32 characters"])
def test_a_repeated_scatter_still_compares_row_shapes(run_on_group, row_prefix, first_rank):
    def run_rank(group):
        inputs, out = [np.ones((3, *row_prefix, *shape)) for shape in ((2, 3), (3, 2))], np.empty(6)
        for x in inputs:
            group.scatter(x if group.rank < 2 else None, out)
        out[:] = 0
        with delay_other_ranks(group, first_rank):
            future = group.submit(group.scatter, [*inputs, None][group.rank], out)
        assert isinstance(future.exception(), shoal.CallMismatch) and not out.any()
        return future.exception().ranks

    assert run_on_group(3, run_rank, new_group=True) == [(1,)] * 3


@pytest.mark.parametrize("row_shape", [(2, 3), (1,) * 30 + (6,)])
def test_a_non_root_rank_of_a_scatter_may_pass_only_an_output_of_any_shape(run_on_group, row_shape):
    def run_rank(group):
        x = np.arange(18.0).reshape(3, *row_shape)
        arguments = [(x,), (np.empty_like(x),), (None, np.empty(6))][group.rank]
        with delay_other_ranks(group, 2):
            future = group.submit(group.scatter, *arguments)
        return future.result().ravel().tolist(), group.scatter(*arguments).ravel().tolist()

    assert run_on_group(3, run_rank) == [(list(range(start, start + 6)),) * 2 for start in (0, 6, 12)]


def scale_and_add(scale, left, right):
    return scale * left + right


DIFFERENT_OPS = {
    "code": lambda rank: (lambda a, b: a * b) if rank == 2 else (lambda a, b: a + b),
    "closure": lambda rank: lambda a, b: a + b * (rank // 2),
    "partial": lambda rank: partial(scale_and_add, rank // 2),
    "integers with equal hashes": lambda rank: partial(scale_and_add, -1 - rank // 2),
    "set": lambda rank: lambda a, b, scales=frozenset([rank // 2]): a + b * min(scales),
    "end of an array": lambda rank: partial(lambda scales, a, b: a + b * scales[-1], np.array([1] * 999 + [rank // 2])),
    "end of a list": lambda rank: partial(lambda scales, a, b: a + b * scales[-1], [1] * 999 + [rank // 2]),
    "class attribute": lambda rank: partial(
        lambda settings, a, b: a + b * settings.scale, type("Settings", (), {"scale": rank // 2})
    ),
    "keyword names": lambda rank: partial(
        lambda a, b, scale=1, offset=0: scale * a + b + offset, **{"offset" if rank == 2 else "scale": 2}
    ),
}


@pytest.mark.parametrize("make_op", DIFFERENT_OPS.values(), ids=DIFFERENT_OPS)
def test_ops_with_equal_names_and_different_results_are_a_mismatch(run_on_group, make_op):
    def run_rank(group):
        with pytest.raises(shoal.CallMismatch) as caught:
            group.all_reduce(np.full(1, 5.0), make_op(group.rank))
        return caught.value.ranks

    assert run_on_group(3, run_rank, new_group=True) == [(2,)] * 3


def test_ops_with_different_code_and_equal_results_are_accepted(run_on_group):
    def run_rank(group):
        ops = [lambda a, b: a + b, lambda x, y: np.add(x, y, out=x), lambda a, b, rank=group.rank: b + a]
        return group.all_reduce(np.arange(3000.0), ops[group.rank]).tolist() == list(range(0, 9000, 3))

    assert run_on_group(3, run_rank) == [True] * 3


def test_equal_ops_are_not_called_on_a_sample(run_on_group):
    def run_rank(group):
        call_counts = []
        for op in np.add, operator.add, lambda a, b: np.maximum(a, b), partial(scale_and_add, 2):
            start_index = group._comm.call_index
            group.all_reduce(np.ones(2), op)
            call_counts.append(group._comm.call_index - start_index)
        return call_counts

    # The calls exchange the fingerprints, the partitions and the results.
    assert run_on_group(2, run_rank) == [[3] * 4] * 2


def test_an_op_may_capture_an_object_whose_getattr_raises_key_error(run_on_group):
    def run_rank(group):
        class Settings(dict):
            __getattr__ = dict.__getitem__

        settings = Settings(scale=10)
        return group.all_reduce(group.rank + 1, lambda a, b: settings.scale * a + b)

    assert run_on_group(2, run_rank, new_group=True) == [12, 12]


def test_ops_are_compared_on_an_array_with_the_maximum_number_of_axes(run_on_group):
    def run_rank(group):
        return group.all_reduce(np.ones((1,) * 64), lambda a, b, rank=group.rank: a + b).item()

    assert run_on_group(2, run_rank, new_group=True) == [2, 2]


@pytest.mark.parametrize("dtype", ["U4", "S4"])
def test_an_op_may_lengthen_strings_only_up_to_their_dtype(run_on_group, dtype):
    def run_rank(group):
        assert group.all_reduce(np.array(["ab", "c"], dtype), np.add).astype(str).tolist() == ["abab", "cc"]
        with pytest.raises(ValueError, match=f"too long for dtype .{dtype}"):
            group.all_reduce(np.array(["abc", "def"], dtype), np.add)

    run_on_group(2, run_rank, new_group=True)


def test_an_op_that_changes_the_kind_of_the_dtype_is_reported(run_on_group):
    def run_rank(group):
        with pytest.raises(TypeError, match="op must keep the dtype, but returned float64 for inputs of dtype int64"):
            group.all_reduce(np.ones(2, np.int64), np.hypot)

    run_on_group(2, run_rank, new_group=True)


@pytest.mark.parametrize("type_name", ["ndarray", "recarray"])
def test_a_repeated_broadcast_of_a_structured_scalar_does_not_modify_its_base_array(run_on_group, type_name):
    def run_rank(group):
        table = np.full(1, group.rank + 1, "i4,f8").view(getattr(np, type_name))
        return [group.broadcast(table[0]).item() for _ in range(2)], table.item()

    assert run_on_group(2, run_rank) == [([(1, 1)] * 2, (value, value)) for value in (1, 2)]


def test_bytes_outside_overlapping_fields_are_not_modified(run_on_group):
    def run_rank(group):
        memory = np.full(2, group.rank + 1, np.int16)
        group.broadcast(memory.view({"names": ["a", "b"], "formats": ["i2", "u2"], "offsets": [0, 0], "itemsize": 4}))
        return memory.tolist()

    assert run_on_group(2, run_rank) == [[1, 1], [1, 2]]


def test_a_subarray_of_a_record_may_have_either_byte_order(run_on_group):
    def run_rank(group):
        dtype = np.dtype([("nested", [("vector", "<>"[group.rank] + "i4", (2,))])])
        table = np.zeros(1, dtype)
        table["nested"]["vector"] = group.rank + 1
        gathered = [group.all_gather(table)["nested"]["vector"].tolist() for _ in range(2)]
        return gathered, group.broadcast(table)["nested"]["vector"].tolist()

    assert run_on_group(2, run_rank) == [([[[1, 1], [2, 2]]] * 2, [[1, 1]])] * 2


def test_a_future_exposes_no_field_of_its_request(run_on_group):
    def run_rank(group):
        with delay_other_ranks(group):
            future = group.isend(np.ones(1), 0, tag=5) if group.rank else group.irecv(np.empty(1), 1, tag=5)
            public_names = {name for name in dir(future) if not name.startswith("_")}
            future.tag, future.value, future.peer = 1, "label", 7
        assert public_names == {name for name in dir(Future) if not name.startswith("_")}
        return future.result(30), future.tag, future.value

    assert run_on_group(2, run_rank) == [(1, 1, "label"), (None, 1, "label")]
