"""A test mode that compares the two implementations of argument parsing on every call.

The decoder is compiled code that parses common arguments. The slow path is the Python code that parses any arguments.
"""

import weakref
from contextlib import contextmanager
from functools import partial

import numpy as np

from shoal.kernels import layout
from shoal.numpy.row_shapes import BROADCAST_DETAIL


@contextmanager
def compare_decoder(comm):
    """Within this context, assert that the decoder and the slow path agree on every call that the decoder accepts.

    Both must derive the same dtype, op, root, counts, peer, tag and buffers. The slow path then makes the call. Only
    one thread may make calls, and the decoder must accept at least one call on `comm`.
    """
    checker = DecoderChecker(comm)
    checks = dict.fromkeys(["run_call", "start_call"], checker.check_collective)
    checks |= dict.fromkeys(["run_steps", "start_steps"], checker.check_steps) | {"post_message": checker.check_message}
    for name, check in checks.items():
        setattr(comm, name, partial(_check_and_call, check, getattr(comm, name)))
    comm.process.decode_hook = checker.record_request
    try:
        yield checker
    finally:
        del comm.process.decode_hook
        for name in checks:
            delattr(comm, name)
    checker.check_nothing_pending()
    assert not checker.differences, checker.differences
    assert checker.compared_count, "the decoder accepted no call"


def _check_and_call(check, method, *arguments, **keywords):
    check(*arguments, **keywords)
    return method(*arguments, **keywords)


class DecoderChecker:
    """`record_request` stores the decoder's call, and a `check_*` method then compares it with the slow path's."""

    def __init__(self, comm):
        self.compared_count, self.differences = 0, []
        self._comm, self._decoded_call, self._decoded_input, self._decoded_output = comm, None, None, None

    def record_request(self, request):
        if request.comm is not self._comm:
            return
        self.check_nothing_pending()
        self._decoded_call = request.get_call()
        self._decoded_input = _DecodedBuffer(request.input_buffer)
        self._decoded_output = _DecodedBuffer(request.output_buffer)
        if request.kind < layout.SEND:  # not a point-to-point call
            self._plan = layout.PlanStruct.from_buffer_copy(request.plan)

    def check_nothing_pending(self):
        self._compare_call("no call")

    def check_steps(self, *_):
        if self._decoded_call and self._decoded_call.kind == "scatter":  # NumPy's scatter first broadcasts the shape
            self._decoded_call = None
        self._compare_call("a generator of steps")

    def check_collective(self, call, x, out, multiplier=1, *_):
        if call.detail == BROADCAST_DETAIL:  # in this mode, the decoder omits the shape broadcast
            return
        send_counts = tuple(count * multiplier for count in call.send_counts)
        recv_counts = tuple(count * multiplier for count in call.recv_counts)
        if not self._compare_call(call._replace(send_counts=send_counts, recv_counts=recv_counts)):
            return
        if call.is_in_place:  # the slow path may pass the single buffer as either argument
            x = out if x is None else x
            out = x if out is None else out
        if self._plan.reads_input and any(send_counts):
            self._compare_buffer(self._decoded_input, x)
        if self._plan.writes_output and any(recv_counts):
            self._compare_buffer(self._decoded_output, out)

    def check_message(self, message, buffer, *_, **__):
        if self._compare_call(message) and message.length:
            self._compare_buffer(self._decoded_input, buffer)

    def _compare_call(self, expected):
        """Consume the decoded call. Return whether the call equals `expected`."""
        actual, self._decoded_call = self._decoded_call, None
        if actual is not None:
            self.compared_count += 1
            if actual != expected:
                self.differences.append(f"the decoder made {actual!r}, but the slow path made {expected!r}")
        return actual == expected

    def _compare_buffer(self, decoded_buffer, expected):
        if not decoded_buffer.is_equivalent(expected):
            self.differences.append(
                f"the decoder used {decoded_buffer.location}, but the slow path {_get_location(expected)}"
            )


class _DecodedBuffer:
    def __init__(self, buffer):
        self.location, self._owned_array = _get_location(buffer), None
        if isinstance(buffer, np.ndarray) and buffer.flags.owndata:
            self._owned_array, self._array_format = weakref.ref(buffer), (buffer.shape, buffer.dtype)

    def is_equivalent(self, buffer):
        if self._owned_array and self._owned_array() is None:  # the decoder's own array has been freed
            return self._array_format == (buffer.shape, buffer.dtype)
        return self.location == _get_location(buffer)


def _get_location(buffer):
    """Return the address of `buffer`, and for a strided array also its item size, axis lengths and strides."""
    if buffer is None or isinstance(buffer, int):
        return buffer
    if isinstance(buffer, list):
        return [*buffer]
    if isinstance(buffer, tuple):  # a Concatenation of buffers. With only one, it is equivalent to that buffer.
        parts, *fields = buffer
        return _get_location(parts[0]) if len(parts) == 1 else ([*map(_get_location, parts)], *fields)
    array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
    if array.flags.c_contiguous:
        return array.ctypes.data
    return (
        array.ctypes.data,
        array.itemsize,
        [(length, stride) for length, stride in zip(array.shape, array.strides, strict=True) if length > 1],
    )
