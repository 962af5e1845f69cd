import copyreg
import dataclasses
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal.comm.plans import get_frame_bytes
from shoal.kernels import layout
from tests.kernels.collectives.placement import get_last_algorithm, split_with_placement
from tests.support.reference_counts import assert_no_leaks

# The lengths of an object's contents. The first is that of a string, which may be shorter or longer than a frame: the
# fixed-size block that a collective of objects exchanges first. The others are those of arrays, which are pickled in
# band or out of band.
LENGTHS = st.lists(st.sampled_from([0, 5, 850, 900, 3000, 20_000, 70_000, 300_000]), max_size=3)


def make_object(sender, receiver, lengths):
    arrays = [np.full(length, 10 * sender + receiver + index, np.uint8) for index, length in enumerate(lengths)]
    return {"from": sender, "to": receiver, "text": "x" * sum(lengths[:1]), "arrays": arrays[1:]}


def make_comparable(obj):
    """Return a result of `make_object` with its arrays converted to bytes, which `==` compares as a whole."""
    return obj and obj | {"arrays": [array.tobytes() for array in obj["arrays"]]}


@settings(max_examples=60)
@given(
    kind=st.sampled_from(["broadcast", "all_gather", "gather", "scatter", "all_to_all"]),
    lengths_by_rank=st.lists(LENGTHS, min_size=1, max_size=4),
    async_rank_mask=st.integers(0, 15),
    root=st.integers(0, 3),
)
def test_every_collective_of_objects_gives_each_rank_the_expected_objects(
    run_on_group, kind, lengths_by_rank, async_rank_mask, root
):
    size = len(lengths_by_rank)
    root %= size
    is_per_rank = kind in ("scatter", "all_to_all")
    root_argument = None if kind in ("all_gather", "all_to_all") else root

    def make_sent_object(sender, receiver):
        receiver = receiver if is_per_rank else 0
        return make_object(sender, receiver, lengths_by_rank[(sender + receiver) % size])

    def run_rank(group):
        sent_objects = [make_sent_object(group.rank, peer) for peer in range(size)]
        argument = sent_objects if is_per_rank else sent_objects[0]
        if async_rank_mask >> group.rank & 1:
            received = group._comm.start_object_collective(argument, kind, root_argument).result()
        else:
            received = group._comm.run_object_collective(argument, kind, root_argument)
        if kind == "gather" and group.rank != root:
            assert received is None
        elif kind in ("broadcast", "scatter"):
            assert make_comparable(received) == make_comparable(make_sent_object(root, group.rank))
        else:
            assert list(map(make_comparable, received)) == [
                make_comparable(make_sent_object(peer, group.rank)) for peer in range(size)
            ]

    run_on_group(size, run_rank)


def test_modifying_a_received_object_does_not_change_the_original(run_on_group):
    def run_rank(group):
        array = np.ones(100_000)
        for copy in (
            group.broadcast_object(array),
            group.all_gather_object(array)[group.rank],
            group.scatter_object([array, array]),
        ):
            copy[:] = 0
        return array.all()

    assert run_on_group(2, run_rank) == [True, True]


def check_broadcast_copies(group, root):
    """Assert that `broadcast_object` returns copies of ordinary and of shared arrays, on the root too."""
    rng = np.random.default_rng(root)
    contents = [rng.integers(0, 256, size_bytes, np.uint8) for size_bytes in (32 << 10, 200_001, 2_500_003)]
    for allocate, text in (np.empty, "short"), (group.empty, "longer than a frame" * 5000):
        originals = [allocate(len(content), np.uint8) for content in contents]
        for original, content in zip(originals, contents, strict=True):
            original[:] = content if group.rank == root else 0
        received_text, *copies = group.broadcast_object([text, *originals], root)
        assert received_text == text
        for original, copy, content in zip(originals, copies, contents, strict=True):
            assert not np.shares_memory(original, copy)
            assert group.rank != root or np.array_equal(original, content)
            original[:] = 0  # also detects a copy that is another mapping of the same shared memory
            assert np.array_equal(copy, content)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_root_of_a_single_host_broadcast_receives_a_copy_of_its_arrays(run_on_group, size):
    run_on_group(size, check_broadcast_copies, size - 1)


def test_the_root_of_a_hierarchical_broadcast_receives_a_copy_of_its_arrays(run_job):
    def run_rank(context):
        group = split_with_placement(context.init(), 1 + context.rank % 2, oversubscribed_core_count=0)
        check_broadcast_copies(group, root=3)
        return get_last_algorithm(group)

    assert set(run_job(layout.MAX_FLAT_GROUP_SIZE + 1, run_rank)) == {layout.HIERARCHICAL}


def test_the_root_of_a_broadcast_between_hosts_receives_a_copy_of_its_arrays(start_cluster_job):
    pool = start_cluster_job((0, 1, 0, 2))
    for root in range(3):  # the first rank of a host, a rank that is alone on its host, and a host's second rank
        pool.run(check_broadcast_copies, root)


def test_a_deadlock_in_sending_an_array_inside_an_object_reports_no_internal_tag(run_on_group):
    def run_rank(group):
        with pytest.raises(shoal.Deadlock, match=r"send\(an object with a buffer of 800000 bytes, to=\d\)"):
            group.send_object([np.ones(100_000)], 1 - group.rank, tag=55)

    run_on_group(2, run_rank, new_group=True)


@pytest.mark.parametrize("lengths", [[0], [3000], [400_000], [0, 70_000, 300_000]])
def test_a_wildcard_receive_gets_each_senders_objects_in_order(run_on_group, lengths):
    def run_rank(group):
        if group.rank:
            for index in range(3):
                group.send_object(make_object(group.rank, index, lengths), 0, tag=index)
            return None
        received = [group.recv_object(None, None) for _ in range(6)]
        assert all(
            make_comparable(obj) == make_comparable(make_object(obj["from"], obj["to"], lengths)) for obj in received
        )
        return [[obj["to"] for obj in received if obj["from"] == sender] for sender in (1, 2)]

    assert run_on_group(3, run_rank)[0] == [[0, 1, 2]] * 2


def test_an_array_sent_to_a_receive_of_an_object_is_a_mismatch(run_on_group):
    def run_rank(group):
        if group.rank:
            return group.send(np.ones(3), 0)
        with pytest.raises(shoal.CallMismatch, match=r"sent float64\[3\](.|\n)*recv\(an object"):
            return group.recv_object(1)

    run_on_group(2, run_rank, new_group=True)


def test_a_pickle_of_every_length_near_the_frame_size_arrives_intact(run_on_group):
    def run_rank(group):
        for length in range(get_frame_bytes(2) - 64, get_frame_bytes(2)):
            assert group.all_gather_object(bytes([group.rank + 1]) * length) == [b"\1" * length, b"\2" * length]

    run_on_group(2, run_rank)


def test_a_reducer_that_is_registered_after_the_first_call_is_used(run_on_group):
    def run_rank(group):
        group.broadcast_object(None)
        copyreg.pickle(range, lambda _: (str, ("range",)))
        copyreg.pickle(np.ndarray, lambda _: (str, ("array",)))
        try:
            return group.broadcast_object([range(3), np.ones(3)])
        finally:
            del copyreg.dispatch_table[range], copyreg.dispatch_table[np.ndarray]

    assert run_on_group(2, run_rank) == [["range", "array"]] * 2


def test_a_root_may_be_a_numpy_integer_but_not_a_float_or_a_numpy_bool(run_on_group):
    def run_rank(group):
        received = [group.broadcast_object(group.rank, root) for root in (1, np.int64(1), np.uint8(0), np.int64(1))]
        for root in np.float64(1), 1.0, np.True_:
            with pytest.raises(TypeError, match="root"):
                group.broadcast_object(group.rank, root)
        return received

    assert run_on_group(2, run_rank, new_group=True) == [[1, 1, 0, 1]] * 2


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


def test_an_object_that_cannot_be_unpickled_raises_only_on_its_receiver(run_on_group):
    def run_rank(group):
        if group.rank == 0:
            with pytest.raises(ValueError, match="not a number"):
                group.gather_object(None)
        else:
            group.gather_object(FailsToUnpickle())
        return group.all_reduce(1)

    assert run_on_group(2, run_rank) == [2, 2]


def test_objects_of_a_class_that_has_no_importable_name_arrive_as_that_class(run_on_group):
    @dataclasses.dataclass
    class Score:
        value: int

    assert run_on_group(2, lambda group: group.all_gather_object(Score(group.rank))) == [[Score(0), Score(1)]] * 2


def test_an_object_whose_type_only_cloudpickle_supports_arrives(run_on_group):
    def run_rank(group):
        module, mapping = group.broadcast_object([np, types.MappingProxyType({"rank": group.rank})])
        return module is np, dict(mapping)

    assert run_on_group(2, run_rank, new_group=True) == [(True, {"rank": 0})] * 2


def test_collectives_of_objects_leak_no_references():
    with shoal.init() as world:
        comm, generator = world._comm, (index for index in range(1))
        objects = "short", "long" * 1000, [np.ones(5000), np.ones(6000)]

        def make_valid_calls():
            for obj in objects:
                comm.run_object_collective(obj, "broadcast", 0)
                comm.run_object_collective((obj,), "all_to_all", None)
                comm.start_object_collective(obj, "gather", 0).result()

        assert_no_leaks(make_valid_calls, comm, *objects, *objects[-1])
        assert_no_leaks(lambda: comm.run_object_collective(objects, "scatter", 0), comm, objects, raises=ValueError)
        assert_no_leaks(
            lambda: comm.run_object_collective([generator], "scatter", 0), comm, generator, raises=TypeError
        )
        assert_no_leaks(lambda: comm.run_object_collective(objects, "gather", 1), comm, objects, raises=ValueError)
        assert_no_leaks(lambda: comm.run_object_collective(FailsToUnpickle(), "gather", 0), comm, raises=ValueError)
        assert_no_leaks(
            lambda: comm.start_object_collective(FailsToUnpickle(), "gather", 0).result(), comm, raises=ValueError
        )
