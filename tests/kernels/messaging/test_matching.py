"""Message matching, compared with a list-based model. One rank sends to itself, so no process is started."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.core.call import MessageCall
from shoal.core.dtypes import BYTE, INT64

TAGS = st.integers(0, 2)
OPERATIONS = st.lists(
    st.tuples(st.just("send"), TAGS, st.sampled_from([1, 1, 10, 40_000]))  # with a tag and a length
    | st.tuples(st.just("recv"), st.none() | TAGS, st.sampled_from([0, None]))  # with a tag and a source
    | st.tuples(st.just("cancel"), st.integers(0, 9)),  # with the index of a posted receive
    max_size=40,
)


@dataclass(eq=False)
class ModelRequest:
    request: object
    tag: int | None
    data: np.ndarray | None = None


@pytest.fixture
def world():
    with shoal.init() as world:
        yield world


@given(operations=OPERATIONS)
def test_each_message_is_delivered_to_the_oldest_matching_receive(world, operations):
    with world.split(0) as group:
        comm = group._comm
        unmatched_sends, posted_receives, matches = [], [], []
        for operation_index, operation in enumerate(operations):
            match operation:
                case "send", tag, length:
                    data = np.full(length, operation_index)
                    request = comm.post_message(MessageCall("send", INT64, length, 0, tag), data)
                    unmatched_sends.append(ModelRequest(request, tag, data))
                case "recv", tag, source:
                    request = comm.post_message(MessageCall("recv_up_to", BYTE, 0, source, tag), None)
                    posted_receives.append(ModelRequest(request, tag))
                case "cancel", index if index < len(posted_receives):
                    assert posted_receives.pop(index).request.cancel()
            for receive, send in itertools.product(posted_receives, unmatched_sends):
                if receive.tag in (None, send.tag):
                    posted_receives.remove(receive)
                    unmatched_sends.remove(send)
                    matches.append((receive, send))
                    break
            while comm.process.drain_messages():
                pass
        for receive, send in matches:
            assert receive.request.test() and send.request.test()
            assert (receive.request.tag, receive.request.payload) == (send.tag, send.data.tobytes())
        assert not any(receive.request.test() for receive in posted_receives)
        comm.close(abort=True)


def test_many_unexpected_messages_are_found_by_tag_in_any_order(world):
    message_count, recv_buffer = 5000, np.empty(1, int)
    for tag in range(message_count):
        world.send(np.array([tag]), world.rank, tag)
    for tag in np.random.default_rng(0).permutation(message_count).tolist():
        world.recv(recv_buffer, None if tag % 2 else world.rank, tag)  # None: any source
        assert recv_buffer[0] == tag
    assert world._comm.process.unexpected_bytes == 0


def test_closing_a_group_frees_the_messages_that_it_never_received(world):
    with world.split(0) as group:
        group.send(np.ones(1000), group.rank)
        group._comm.process.drain_messages()
        assert world._comm.process.unexpected_bytes > 8000
    assert world._comm.process.unexpected_bytes == 0
