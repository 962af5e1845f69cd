import ctypes
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal.kernels.layout import EAGER_LIMIT_BYTES, STREAMING_LOOP, VECTOR_LOOP, Channel
from tests.support.copy_tables import force_copy_loop, get_ring_table


def generate_bytes(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length, np.uint8)


@pytest.mark.parametrize("length", [0, 1, 16, 17, 4096, 40_000, EAGER_LIMIT_BYTES, EAGER_LIMIT_BYTES + 1, 3_000_001])
def test_repeated_messages_of_any_length_arrive_intact_in_both_directions(run_on_group, length):
    def run_rank(group):
        x = np.empty(length, np.uint8)
        for iteration in range(6):
            if group.rank == iteration // 3:
                assert group.send(generate_bytes(length, iteration), 1 - group.rank) is None
            else:
                assert group.recv(x, 1 - group.rank) == 1 - group.rank
                assert np.array_equal(x, generate_bytes(length, iteration))

    run_on_group(2, run_rank)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_receive_that_is_already_waiting_gets_all_of_a_long_eager_message(run_on_group, stride):
    def run_rank(group):
        for length in np.random.default_rng(0).integers(20_000, EAGER_LIMIT_BYTES, 60).tolist():
            expected, x = generate_bytes(length, length), np.zeros(length * stride, np.uint8)[::stride]
            group.barrier()
            if group.rank == 0:
                group.send(expected, 1)
                group.send_object(expected.tobytes(), 1)
            else:
                assert group.recv(x) == 0 and group.recv_object() == expected.tobytes()
                assert np.array_equal(x, expected)

    run_on_group(2, run_rank)


@pytest.mark.parametrize("length", [5, EAGER_LIMIT_BYTES])
@pytest.mark.parametrize("size", [1, 3])
def test_a_strided_message_changes_only_its_view(run_on_group, size, length):
    def run_rank(group):
        source = (group.rank - 1) % size
        sent_array, matrix = np.arange(2 * length) + group.rank, np.zeros((length, 3), ">i8")
        send_future = group.isend(sent_array[::-2], (group.rank + 1) % size)
        assert group.irecv(matrix[:, 1], source).result() == source
        assert send_future.result() is None
        assert np.array_equal(matrix[:, 1], np.arange(2 * length)[::-2] + source)
        assert not matrix[:, ::2].any()

    run_on_group(size, run_rank)


@pytest.mark.parametrize("loop", [VECTOR_LOOP, STREAMING_LOOP])
def test_a_strided_message_is_packed_in_private_memory_only_for_streaming_stores(run_on_group, loop):
    def run_rank(group):
        peer = 1 - group.rank
        group.send(np.zeros(1), peer)  # creates the ring
        group.recv(np.zeros(1), peer)
        channel_address = ctypes.cast(group._comm.channels, ctypes.POINTER(ctypes.c_int64))[peer]
        cursor = Channel.from_address(channel_address).outgoing
        ctypes.memset(cursor.packing_address, 0, EAGER_LIMIT_BYTES)
        with force_copy_loop(loop, get_ring_table(cursor)):
            for length in (511, 513, 3071, EAGER_LIMIT_BYTES // 8, 100_003):
                received = np.empty(length, np.int64)
                send_future = group.isend((np.arange(3 * length) + group.rank)[::3], peer)
                group.recv(received, peer)
                send_future.result()
                assert np.array_equal(received, np.arange(3 * length)[::3] + peer)
        assert any(ctypes.string_at(cursor.packing_address, EAGER_LIMIT_BYTES)) == (loop == STREAMING_LOOP)

    run_on_group(2, run_rank)


@pytest.mark.parametrize("length", [3, EAGER_LIMIT_BYTES])
def test_tags_match_out_of_order_and_each_keeps_its_own_order(run_on_group, length):
    def run_rank(group):
        tags, x = [7, -1, 2**62, 7, -1], np.empty(length, np.int64)
        if group.rank == 0:
            for future in [group.isend(np.full(length, index), 1, tag) for index, tag in enumerate(tags)]:
                future.result()
        else:
            for expected_index in 2, 1, 4, 0, 3:
                group.recv(x, 0, tags[expected_index])
                assert (x == expected_index).all()

    run_on_group(2, run_rank)


def test_a_receive_from_any_rank_returns_the_sender(run_on_group):
    def run_rank(group):
        if group.rank:
            return group.send(np.array([group.rank]), 0)
        x = np.empty(1, np.int64)
        return sorted((group.recv(x), int(x[0])) for _ in range(4))

    assert run_on_group(5, run_rank)[0] == [(rank, rank) for rank in range(1, 5)]


@pytest.mark.parametrize("length", [10, EAGER_LIMIT_BYTES + 1])
def test_a_rank_can_send_to_itself(run_on_group, length):
    def run_rank(group):
        x = np.empty(length, np.uint8)
        receive_future = group.irecv(x, group.rank)
        group.send(generate_bytes(length), group.rank)
        assert receive_future.result() == group.rank
        assert np.array_equal(x, generate_bytes(length))

    run_on_group(2, run_rank)


@pytest.mark.parametrize("wait_method", ["barrier", "result", "result with a timeout"])
def test_thousands_of_sends_before_a_barrier_do_not_deadlock(run_on_group, wait_method):
    def run_rank(group):
        x = np.empty(100, np.int64)
        for index in range(3000 if group.rank == 0 else 0):
            group.send(np.full(100, index), 1)
        if wait_method == "barrier":
            group.barrier()
        else:
            group.submit(group.barrier).result(None if wait_method == "result" else 1e6)
        for index in range(3000 if group.rank == 1 else 0):
            group.recv(x, 0)
            assert x[0] == x[-1] == index

    run_on_group(2, run_rank)


def test_messages_match_only_within_their_group(run_on_group):
    def run_rank(group):
        x, received = np.empty(1, np.int64), []
        with group.split(0) as subgroup:
            for value, target_group in enumerate([group, subgroup, group, subgroup]):
                target_group.send(np.array([value]), 1 - group.rank)
            for target_group in subgroup, subgroup, group, group:
                target_group.recv(x, 1 - group.rank)
                received.append(int(x[0]))
        return received

    assert run_on_group(2, run_rank) == [[1, 3, 0, 2]] * 2


@pytest.mark.parametrize("sent_array", [np.ones(3, np.int32), np.ones(5, np.int32), np.ones(4, np.float32)])
def test_a_message_of_another_length_or_dtype_than_its_receive_is_a_mismatch(run_on_group, sent_array):
    def run_rank(group):
        if group.rank == 0:
            return group.send(sent_array, 1)
        x = np.zeros(4, np.int32)
        with pytest.raises(shoal.CallMismatch, match="rank 0 sent"):
            group.recv(x, 0)
        assert not x.any()
        return None

    run_on_group(2, run_rank, new_group=True)


def test_receives_match_in_posting_order_for_any_order_of_waits(run_on_group):
    def run_rank(group):
        peer = 1 - group.rank
        for send_order, wait_order in itertools.product(itertools.permutations(range(3)), repeat=2):
            buffers = np.zeros((4, 2), int)
            futures = [group.irecv(buffers[tag], peer, tag) for tag in range(3)]
            for tag in send_order:
                group.isend(np.array([tag, 0]), peer, tag).result()
            group.send(np.array([0, 1]), peer, 0)
            if send_order[0]:
                group.recv(buffers[3], peer, 0)  # must not take the message of the receive that was posted first
            assert [futures[tag].result() for tag in wait_order] == [peer] * 3
            if not send_order[0]:
                group.recv(buffers[3], peer, 0)
            assert buffers.tolist() == [[0, 0], [1, 0], [2, 0], [0, 1]]

    run_on_group(2, run_rank)


@pytest.mark.parametrize("length", [3, EAGER_LIMIT_BYTES])
def test_a_probe_describes_the_message_that_a_wildcard_receive_then_matches(run_on_group, length):
    def run_rank(group):
        if group.rank:
            for future in [group.isend(np.full(length + tag, tag), 0, tag) for tag in (5, 0, 2)]:
                future.result()
            return None
        assert group.probe(1, 2) == (1, 2, length + 2)
        tags = []
        for _ in range(3):
            source, tag, count = group.probe(None, None)
            assert group.recv(x := np.empty(count, int), source, None) == 1
            assert (x == tag).all()
            tags.append(tag)
        return tags

    assert run_on_group(2, run_rank)[0] == [5, 0, 2]


@settings(max_examples=60)
@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    length_factor=st.sampled_from([1, 3001]),
    dtype=st.sampled_from(["u1", "i2", "f4", "i8", "V3", "V24"]),
    seed=st.integers(0, 2**16),
)
def test_messages_and_broadcasts_copy_between_arbitrary_strided_views(run_on_group, shape, length_factor, dtype, seed):
    shape[seed % len(shape)] *= length_factor

    def run_rank(group):
        rng = np.random.default_rng([seed, group.rank])
        order, steps = rng.permutation(len(shape)), rng.choice([1, 1, -1, 2], len(shape))
        lengths = [shape[axis] * abs(steps[axis]) for axis in order]
        memory = np.zeros([*lengths, np.dtype(dtype).itemsize], np.uint8).view(dtype)[..., 0]
        x = memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
        for iteration in range(2):
            expected = (1 + generate_bytes(x.nbytes, iteration) // 2).view(dtype).reshape(shape)
            if group.rank == 0:
                x[...] = expected
            if iteration:
                group.broadcast(x)
            elif group.rank:
                group.recv(x, 0)
            else:
                group.send(x, 1)
            assert x.tobytes() == expected.tobytes()
            assert np.count_nonzero(memory.view(f"V{memory.itemsize}")[..., None].view(np.uint8)) == x.nbytes

    run_on_group(2, run_rank)
