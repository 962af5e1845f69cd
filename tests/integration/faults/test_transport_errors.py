"""A UCX request that fails while its endpoint stays open, as when UCX cannot register a buffer."""

import ctypes
import os

import numpy as np
import pytest

import shoal
from tests.support.assertions import assert_faulty_ranks, assert_group_works, catch_exception, set_attribute
from tests.support.ucx import UcxFunction, replace_ucx_function

UCS_ERR_IO_ERROR, UCS_ERR_ENDPOINT_TIMEOUT = -3, -80
MESSAGE_BYTES, UNUSED_TAG = 64 << 10, 1 << 40


def init_with_ucx(context):
    os.environ.update(SHOAL_SHARED_MEMORY="0", SHOAL_LINK="ucx")
    return context.init()


def fail_endpoint(transport, peer, status):
    """Call the error handler of the endpoint to `peer`, as UCX does."""
    peer_state_address, endpoint, unused_arguments = ctypes.addressof(transport._peer_table[peer]), 0, (0, 0, 0)
    UcxFunction(transport._error_handler)(peer_state_address, endpoint, status & 0xFF, *unused_arguments)


def fail_first_call(transport, function_name, is_deferred):
    """Fail the first call of a UCX function for MESSAGE_BYTES or more: immediately, or after the second call."""
    unmatched_request, calls = transport.receive(0, UNUSED_TAG, 0, 0), []  # a real request that never completes

    def call_or_fail(original_function, *arguments):
        if arguments[2] >= MESSAGE_BYTES:  # the message length in bytes
            calls.append(arguments)
            if len(calls) == 1:
                return unmatched_request if is_deferred else UCS_ERR_IO_ERROR
        return original_function(*arguments)

    def check_status(original_function, request, *arguments):
        has_failed = request == unmatched_request and len(calls) > 1
        return UCS_ERR_IO_ERROR if has_failed else original_function(request, *arguments)

    replace_ucx_function(transport, function_name, call_or_fail)
    replace_ucx_function(transport, "ucp_request_check_status", check_status)


@pytest.mark.parametrize(
    ("faulty_rank", "function_name", "is_deferred"),
    [(0, "ucp_tag_send_nbx", False), (0, "ucp_tag_send_nbx", True), (1, "ucp_tag_msg_recv_nbx", False)],
)
def test_a_lost_message_raises_and_is_not_replaced_by_a_later_one(run_job, faulty_rank, function_name, is_deferred):
    def run_rank(context):
        world = init_with_ucx(context)
        if context.rank == faulty_rank:
            fail_first_call(world._comm.owner.network.transport, function_name, is_deferred)
        context.synchronize_ranks()
        if context.rank:
            return catch_exception(world.recv, np.empty(MESSAGE_BYTES, np.uint8), 0)

        def send_twice_and_wait():
            for value in 1, 2:
                world.send(np.full(MESSAGE_BYTES, value, np.uint8), 1)
            world.recv(np.empty(1), 1)

        return catch_exception(send_twice_and_wait)

    errors = run_job(2, run_rank)
    assert_faulty_ranks(errors, shoal.Error, faulty_rank)
    assert all("UCX reported: Input/output error" in str(error) for error in errors)


@pytest.mark.parametrize("call_name", ["all_reduce", "send"])
def test_a_failed_transfer_fails_only_its_own_group(run_job, call_name):
    def run_rank(context):
        world = init_with_ucx(context)
        group = world.split(0)
        if context.rank:
            fail_first_call(world._comm.owner.network.transport, "ucp_tag_send_nbx", is_deferred=False)
        if call_name == "all_reduce":
            error = catch_exception(group.all_reduce, np.ones(300_000))
        else:
            error = catch_exception(group.send if context.rank else group.recv, np.ones(300_000), 1 - context.rank)
        assert_group_works(world)
        return error

    errors = run_job(2, run_rank)
    assert_faulty_ranks(errors, shoal.Error, 1)
    assert all("UCX reported: Input/output error" in str(error) for error in errors)


def test_an_endpoint_timeout_is_not_reported_as_a_certain_death(run_job):
    def run_rank(context):
        world = init_with_ucx(context)
        context.synchronize_ranks()
        message = None
        if context.rank == 0:
            set_attribute(world._comm.owner.network.transport, "uses_rdma", True)
            fail_endpoint(world._comm.owner.network.transport, 1, UCS_ERR_ENDPOINT_TIMEOUT)
            message = repr(catch_exception(world.recv, np.empty(1), 1))
        context.synchronize_ranks()
        return message

    message, _ = run_job(2, run_rank)
    assert message.startswith("RankDied")
    assert "rank 1 must be dead or unreachable" in message
