"""A plan is the cached result of validating a call's arguments in Python (the slow path).

A call with a plan skips validation, so the plan's key must cover everything that validation depends on.
"""

import gc
import weakref

import numpy as np
import pytest

import shoal
from shoal.comm import plans
from tests.support.assertions import set_attribute

# Each function takes a group of two ranks, and a length that differs at every call.
CALLS = {
    "all_reduce": lambda group, length: group.all_reduce(np.empty(length, int)),
    "all_reduce with out": lambda group, length: group.all_reduce(np.empty(length, int), "max", np.empty(length, int)),
    "strided": lambda group, length: group.broadcast(np.empty((length, 3))[:, 1], 1),
    "all_gather": lambda group, length: group.all_gather(
        np.empty((length + group.rank, 3)), counts=[length, length + 1]
    ),
    "scatter": lambda group, length: (
        group.scatter(None, np.empty(length)) if group.rank else group.scatter(np.empty(2 * length))
    ),
    "all_to_all": lambda group, length: group.all_to_all(
        np.empty(length + 1), None, [length, 1], np.array([[length, length], [1, 1]][group.rank])
    ),
    "scalar": lambda group, length: group.all_reduce(length / 2),
    "barrier": lambda group, length: group.barrier(),
    "submit": lambda group, length: group.submit(group.scan, np.empty(length, int)).result(),
    "messages": lambda group, length: [
        group.isend(np.empty(length), 1 - group.rank, length),
        group.recv(np.empty(length), None, None if length % 2 else length),
    ],
}


@pytest.mark.parametrize("call_name", CALLS)
def test_a_call_takes_the_slow_path_only_once_whatever_its_lengths_counts_and_tags(run_on_group, call_name):
    def run_rank(group):
        CALLS[call_name](group, 2)
        set_attribute(group._comm, "slow_path", lambda *arguments: pytest.fail(f"{arguments} took the slow path"))
        for length in range(3, 9):
            CALLS[call_name](group, length)

    run_on_group(2, run_rank, new_group=True)


def test_inconsistent_lengths_are_rejected_with_a_cached_plan_too(run_on_group):
    def run_rank(group):
        out = np.empty([1, 3][group.rank])
        group.reduce_scatter(np.zeros(4), "sum", out, [1, 3])  # these two calls cache the plans
        group.reduce_scatter(np.zeros(2), "sum", np.empty(1))
        for row_count, output, counts, message in [
            (4, out, [2, 3], "add up"),
            (4, out, [5, -1], "negative"),
            (4, np.empty(2), [1, 3], r"needs \d elements"),
            (3, np.empty(1), None, "evenly"),
        ]:
            with pytest.raises(ValueError, match=message):
                group.reduce_scatter(np.zeros(row_count), "sum", output, counts)

    run_on_group(2, run_rank)


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_counts_are_read_at_every_call(run_on_group, container):
    def run_rank(group):
        for counts in [1, 2], [1, 2], [2, 1], [3, 0]:
            block = group.scatter(np.arange(3), counts=container(counts))
            assert block.tolist() == np.split(np.arange(3), counts[:1])[group.rank].tolist()

    run_on_group(2, run_rank)


def test_a_root_that_is_an_array_is_read_at_every_call(run_on_group):
    def run_rank(group):
        return [int(group.broadcast(np.array([group.rank]), np.array(root))[0]) for root in (0, 0, 1)]

    assert run_on_group(2, run_rank) == [[0, 0, 1]] * 2


def test_an_array_with_another_dtype_layout_or_flags_is_validated_again(run_on_group):
    def run_rank(group):
        x = np.ones(4, np.float32)
        for _ in range(2):
            group.all_reduce(x)
        assert group.all_reduce(np.ones(4, np.int32)).tolist() == [2] * 4
        assert group.all_reduce(np.ones(4, ">f4")).tolist() == [2] * 4
        memory = np.ones(8, np.float32)
        group.all_reduce(memory[::2])
        assert memory.tolist() == [2, 1] * 4
        assert [group.all_gather(x.reshape(shape)).shape for shape in (4, 4, (2, 2))] == [(8,), (8,), (4, 2)]
        x.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            group.all_reduce(x)

    run_on_group(2, run_rank)


def test_results_stay_correct_when_the_cache_overflows(run_on_group):
    def run_rank(group):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(plans, "MAX_PLANS", 16)
            for width in [*range(100), *range(20)]:  # each width needs its own plan
                for iteration in range(2):
                    gathered = group.all_gather(np.full((1, width), group.rank + iteration))
                    assert np.array_equal(gathered, np.repeat([[iteration], [iteration + 1]], width, axis=1))
            assert len(group._comm.process.plans) <= plans.MAX_PLANS

    run_on_group(2, run_rank, new_group=True)


def test_a_repeated_call_keeps_no_array_alive(run_on_group):
    def run_rank(group):
        x = np.ones(3)
        references = [weakref.ref(group.all_gather(group.all_reduce(x))) for _ in range(3)] + [weakref.ref(x)]
        del x
        gc.collect()
        assert [reference() for reference in references] == [None] * 4

    run_on_group(2, run_rank)


def test_a_repeated_call_runs_after_submitted_calls_and_raises_on_a_closed_group(run_on_group):
    def run_rank(group):
        x = np.ones(3)
        for _ in range(3):
            group.submit(group.all_reduce, x)
            group.all_reduce(x, "prod")
        assert x[0] == 16384  # each iteration doubles and then squares: 1, 4, 64, 16384
        group.close()
        with pytest.raises(shoal.Error, match="closed"):
            group.all_reduce(x, "prod")

    run_on_group(2, run_rank, new_group=True)


def test_a_repeated_gather_returns_none_on_a_non_root_rank_that_passes_an_output(run_on_group):
    def run_rank(group):
        out = np.zeros(2, int)
        results = [group.gather(np.array([group.rank + 1]), out) for _ in range(3)]
        return [result is None for result in results], out.tolist()

    assert run_on_group(2, run_rank) == [([False] * 3, [1, 2]), ([True] * 3, [0, 0])]


def test_plan_keys_of_different_operations_dtypes_and_flags_do_not_collide(run_on_group):
    def run_rank(group):
        comm, operations = group._comm, [object() for _ in range(300)]
        arrays = [np.zeros(2, f"S{length}") for length in range(1, 100)]
        arrays += [np.frombuffer(array.tobytes(), array.dtype) for array in arrays]  # read-only
        calls = [(operation, x) for operation in operations for x in arrays]
        keys = [comm.hash_array_message(*call) for call in calls]
        for counts in (None, [1, 1]):
            keys += [comm.hash_array_collective(*call, None, counts, None) for call in calls]
        return len(keys) - len(set(keys))

    assert run_on_group(2, run_rank) == [0, 0]


@pytest.mark.parametrize("scalar", [np.str_("text"), np.bytes_(b"text"), np.timedelta64(1, "s")])
def test_a_scalar_with_a_temporary_dtype_does_not_fill_the_cache(run_on_group, scalar):
    def run_rank(group):
        plan_counts = []
        for _ in range(5):
            assert group.broadcast(scalar) == scalar
            plan_counts.append(len(group._comm.process.plans))
        assert len(set(plan_counts)) == 1

    run_on_group(1, run_rank)
