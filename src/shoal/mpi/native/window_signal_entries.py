"""`Win.Post`, `Start`, `Complete`, `Wait` and `Test`, as methods of `rma.state.Window`. Every kernel needs the GIL.

A signal tells a rank that this rank has called `Post` or `Complete`. It is a counter in shared memory, or a message if
the window `has_remote_targets`. The kernels call the methods of `rma.active_target.ActiveTargetWindow` to translate a
new group, send a message, block or raise. Other threads can run during such a call, so a loop holds a reference to
its tuple of ranks.
"""

from typing import cast

from shoal.kernels.cpython.cpython_api import (
    PyDict_GetItem,
    PyLong_AsLong,
    PyTuple_GetItem,
    PyType_IsSubtype,
    declare_method,
    decref,
    discard_result,
    get_none,
    get_size,
    get_true,
    incref,
    set_reference,
)
from shoal.kernels.cpython.entry_points import PyBool_FromLong, return_none
from shoal.kernels.layout import NULL, OK, RAISED, HandleStruct, PyObject, StatusCode, WordArray
from shoal.kernels.primitives.events import notify_without_fence
from shoal.kernels.toolchain.declarations import entry, get_address, kernel
from shoal.kernels.toolchain.intrinsics import fetch_add, load_acquire, pause
from shoal.mpi.native.window_layout import ACTIVE, COMPLETE_SIGNAL, NO_EPOCH, POST_SIGNAL, WindowStruct
from shoal.mpi.native.window_lock_entries import get_pair_word, order_lock_accesses

SIGNAL_SPIN_ATTEMPTS = 1024  # takes several times as long as the overhead of blocking in Python

call_translate_group = declare_method("translate_group", "O")
call_send_signal_message = declare_method("send_signal_message", "LL")
call_receive_signal = declare_method("receive_signal", "LLO")
raise_repeated_post, raise_missing_post = declare_method("raise_repeated_post"), declare_method("raise_missing_post")
raise_repeated_start = declare_method("raise_repeated_start")
raise_missing_start = declare_method("raise_missing_start")
raise_epoch_conflict = declare_method("raise_epoch_conflict", "L")


@kernel
def get_group_ranks(window: WindowStruct, group: PyObject) -> PyObject:
    """Return a new reference to the tuple of the window ranks of `group`, or NULL with an exception set."""
    if PyType_IsSubtype(group.type, window.group_type):
        ranks = PyDict_GetItem(window.ranks_by_group, cast(HandleStruct, group).target)
        if ranks:
            return incref(ranks)
    return call_translate_group(window, group)


@kernel
def get_rank_item(ranks: PyObject, index: int) -> int:
    return PyLong_AsLong(PyTuple_GetItem(ranks, index))


@kernel
def send_signals(window: WindowStruct, ranks: PyObject, signal: int) -> StatusCode:
    """Send `signal` to each of `ranks`, which publishes this rank's stores."""
    for index in range(get_size(ranks)):
        rank = get_rank_item(ranks, index)
        if window.has_remote_targets:
            if discard_result(call_send_signal_message(window, rank, signal)) == RAISED:
                return RAISED
        else:
            fetch_add(get_pair_word(window, window.target_table[rank], window.comm.rank, signal), 1)
            order_lock_accesses()
            if not window.comm.is_closed:
                notify_without_fence(window.comm.local_backend.event_addresses[rank])
    return OK


@kernel
def try_consume_signal(window: WindowStruct, rank: int, signal: int) -> bool:
    """Consume a signal from `rank` in shared memory, spinning briefly. Return whether there was one."""
    sent_count_address = get_pair_word(window, window.target_table[window.comm.rank], rank, signal)
    sender = window.target_table[rank]
    consumed_count = sender.consumed_post_count if signal == POST_SIGNAL else sender.consumed_complete_count
    for _ in range(SIGNAL_SPIN_ATTEMPTS if window.comm.process.spin_ns else 1):
        if load_acquire(sent_count_address) > consumed_count:
            if signal == POST_SIGNAL:
                sender.consumed_post_count += 1
            else:
                sender.consumed_complete_count += 1
            return True
        pause()
    return False


@kernel
def consume_signal(window: WindowStruct, rank: int, signal: int, is_blocking: PyObject) -> PyObject:
    """Return a new reference to a bool, whether a signal from `rank` was consumed, or NULL with an exception set."""
    if not window.has_remote_targets and try_consume_signal(window, rank, signal):
        return incref(get_true())
    return call_receive_signal(window, rank, signal, is_blocking)


@kernel
def open_target_epochs(window: WindowStruct, ranks: PyObject) -> StatusCode:
    """Wait until each of `ranks` has called `Post`, and open an access epoch on it. Raise if one has an open epoch."""
    for index in range(get_size(ranks)):
        if window.target_table[get_rank_item(ranks, index)].epoch != NO_EPOCH:
            raise_epoch_conflict(window, get_rank_item(ranks, index))
            return RAISED
    for index in range(get_size(ranks)):
        rank = get_rank_item(ranks, index)
        if discard_result(consume_signal(window, rank, POST_SIGNAL, get_true())) == RAISED:
            return RAISED
        window.target_table[rank].epoch = ACTIVE
    return OK


@entry
def window_open_exposure_epoch(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(group, assertion): do `Win.Post`."""
    if self.post_ranks:
        return raise_repeated_post(self)
    ranks = get_group_ranks(self, args[0])
    if not ranks:
        return NULL
    set_reference(get_address(self.post_ranks), incref(ranks))
    self.pending_origin_count = get_size(ranks)
    status = send_signals(self, ranks, POST_SIGNAL)
    decref(ranks)
    return return_none(status)


@entry
def window_close_exposure_epoch(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(is_blocking): do `Win.Wait`, or `Win.Test` if `is_blocking` is False."""
    if not self.post_ranks:
        return raise_missing_post(self)
    ranks = incref(self.post_ranks)
    for index in range(self.pending_origin_count - 1, -1, -1):
        is_consumed = consume_signal(self, get_rank_item(ranks, index), COMPLETE_SIGNAL, args[0])
        if is_consumed != get_true():
            decref(ranks)
            return is_consumed
        decref(is_consumed)
        self.pending_origin_count = min(index, self.pending_origin_count)
    decref(ranks)
    set_reference(get_address(self.post_ranks), NULL)
    return incref(get_true())


@entry
def window_open_active_epoch(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(group, assertion): do `Win.Start`."""
    if self.start_ranks:
        return raise_repeated_start(self)
    ranks = get_group_ranks(self, args[0])
    if not ranks or open_target_epochs(self, ranks) == RAISED:
        decref(ranks)
        return NULL
    set_reference(get_address(self.start_ranks), ranks)
    self.is_fence_open = False
    return incref(get_none())


@entry
def window_close_active_epoch(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): do `Win.Complete`. The caller must have flushed the accesses to remote targets."""
    if not self.start_ranks:
        return raise_missing_start(self)
    ranks = incref(self.start_ranks)
    set_reference(get_address(self.start_ranks), NULL)
    for index in range(get_size(ranks)):
        self.target_table[get_rank_item(ranks, index)].epoch = NO_EPOCH
    status = send_signals(self, ranks, COMPLETE_SIGNAL)
    decref(ranks)
    return return_none(status)


@entry
def window_try_consume_signal(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(rank, signal): return the result of `try_consume_signal`."""
    return PyBool_FromLong(try_consume_signal(self, PyLong_AsLong(args[0]), PyLong_AsLong(args[1])))
