"""The locks of a window, as methods of `rma.state.Window`. No kernel here blocks or raises.

A lock records the ranks that hold it, so that a waiter can report them. A shared holder sets its own flag and then
reads `exclusive_holder`. An exclusive holder sets that field and then reads the flags, so at least one of them detects
a conflict. A target is one rank's window memory, and is direct if this process can access it.
"""

from shoal.kernels.cpython.cpython_api import PyErr_Clear, PyLong_AsLong, get_none, incref
from shoal.kernels.cpython.entry_points import PyBool_FromLong
from shoal.kernels.layout import IS_X86, NULL, WORD_BYTES, Address, PyObject, WordArray
from shoal.kernels.primitives.events import notify_waiters
from shoal.kernels.toolchain.declarations import entry, get_address, kernel
from shoal.kernels.toolchain.intrinsics import (
    compare_and_swap,
    fetch_or,
    full_fence,
    load_acquire,
    pause,
    store_release,
)
from shoal.mpi.native.window_layout import (
    ATOMIC,
    EXCLUSIVE,
    FIRST_ATTEMPT,
    NO_EPOCH,
    OVERTAKING,
    SHARED,
    SHARED_FLAG,
    UNCHECKED,
    LockWords,
    WindowStruct,
    WindowTarget,
)

SPIN_ATTEMPTS = 128  # a few microseconds, which is several times as long as a short epoch


@kernel
def order_lock_accesses() -> None:
    """Order an atomic update before the following loads, which x86-64 does without a fence."""
    if not IS_X86:
        full_fence()


@kernel
def get_pair_word(window: WindowStruct, target: WindowTarget, rank: int, word_index: int) -> Address:
    """Return the address of a shared-memory word of the pair (`rank`, `target`), such as its SHARED_FLAG."""
    return target.pair_words + rank * window.pair_stride_bytes + word_index * WORD_BYTES


@kernel
def has_shared_holder(window: WindowStruct, target: WindowTarget) -> bool:
    for rank in range(window.comm.size):  # noqa: SIM110 (kernels have no generators)
        if load_acquire(get_pair_word(window, target, rank, SHARED_FLAG)):
            return True
    return False


@kernel
def try_set_holder(window: WindowStruct, target: WindowTarget, lock: LockWords, origin_rank: int, mode: int) -> bool:
    holder_address = get_address(lock.exclusive_holder)
    if load_acquire(holder_address):
        return False
    if mode == SHARED:
        flag_address = get_pair_word(window, target, origin_rank, SHARED_FLAG)
        fetch_or(flag_address, 1)
        order_lock_accesses()
        if not load_acquire(holder_address):
            return True
        store_release(flag_address, 0)
    elif not compare_and_swap(holder_address, 0, 1 + origin_rank):  # the previous value was 0, so the swap succeeded
        order_lock_accesses()
        if mode == ATOMIC or not has_shared_holder(window, target):
            return True
        store_release(holder_address, 0)
    return False


@kernel
def try_lock_target(window: WindowStruct, target: WindowTarget, origin_rank: int, mode: int, priority: int) -> bool:
    """Acquire a lock of `target` in `mode` for `origin_rank`, spinning briefly. Return whether it was acquired.

    After the FIRST_ATTEMPT `priority`, a waiter reserves the lock. OVERTAKING ignores another rank's reservation.
    """
    lock = target.atomic_lock if mode == ATOMIC else target.epoch_lock
    reservation_address = get_address(lock.reserved_for)
    for _ in range(SPIN_ATTEMPTS):
        reservation = load_acquire(reservation_address)
        may_acquire = reservation == 0 or reservation == 1 + origin_rank or priority == OVERTAKING
        if may_acquire and try_set_holder(window, target, lock, origin_rank, mode):
            if reservation:  # clear another rank's reservation too, because that rank may have stopped waiting
                compare_and_swap(reservation_address, reservation, 0)
            return True
        if priority != FIRST_ATTEMPT and not reservation:
            compare_and_swap(reservation_address, 0, 1 + origin_rank)
        pause()
    return False


@kernel
def unlock_target(window: WindowStruct, target: WindowTarget, origin_rank: int, mode: int) -> None:
    """Release a lock, which publishes the stores of its holder. A waiter that misses the notification also polls."""
    lock = target.atomic_lock if mode == ATOMIC else target.epoch_lock
    if mode == SHARED:
        store_release(get_pair_word(window, target, origin_rank, SHARED_FLAG), 0)
    else:
        store_release(get_address(lock.exclusive_holder), 0)
    if load_acquire(get_address(lock.reserved_for)) and not window.comm.is_closed:
        for local_rank in range(window.comm.local_backend.size):
            notify_waiters(window.comm.local_backend.event_addresses[local_rank])


@kernel
def find_direct_target(window: WindowStruct, rank_object: PyObject) -> WindowTarget:
    """Return the target of a rank that the program has passed, or NULL unless it is valid and direct."""
    rank = PyLong_AsLong(rank_object)
    if not 0 <= rank < window.comm.size:
        PyErr_Clear()
        return NULL
    target = window.target_table[rank]
    return target if target.is_direct and not window.comm.is_closed else NULL


@entry
def window_try_open_epoch(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(rank, lock_type, assertion): try `Win.Lock`. Return False if it is invalid, has an assertion, or would block."""
    target, mode = find_direct_target(self, args[0]), PyLong_AsLong(args[1])
    if (mode != EXCLUSIVE and mode != SHARED) or PyLong_AsLong(args[2]):
        PyErr_Clear()
        return PyBool_FromLong(False)
    if not target or target.epoch != NO_EPOCH or not try_lock_target(self, target, self.comm.rank, mode, FIRST_ATTEMPT):
        return PyBool_FromLong(False)
    target.epoch = mode
    self.is_fence_open = False
    return PyBool_FromLong(True)


@entry
def window_try_close_epoch(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(rank): do `Win.Unlock` if it is valid and the target is direct, and return whether it succeeded."""
    target = find_direct_target(self, args[0])
    if not target or not EXCLUSIVE <= target.epoch <= UNCHECKED:  # the range includes SHARED
        return PyBool_FromLong(False)
    if target.epoch == UNCHECKED:
        full_fence()
    else:
        unlock_target(self, target, self.comm.rank, target.epoch)
    target.epoch = NO_EPOCH
    return PyBool_FromLong(True)


@entry
def window_try_flush(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """([rank]): issue a memory fence. Return whether that suffices: `rank` is valid, and no target is remote."""
    full_fence()
    return PyBool_FromLong(
        not self.has_remote_targets and (arg_count == 0 or find_direct_target(self, args[0]) != NULL)
    )


@entry
def window_try_acquire_lock(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(direct target's rank, origin rank, mode, priority): return the result of `try_lock_target`."""
    target, origin_rank = self.target_table[PyLong_AsLong(args[0])], PyLong_AsLong(args[1])
    return PyBool_FromLong(try_lock_target(self, target, origin_rank, PyLong_AsLong(args[2]), PyLong_AsLong(args[3])))


@entry
def window_release_lock(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(direct target's rank, origin rank, mode): call `unlock_target`, and return None."""
    unlock_target(self, self.target_table[PyLong_AsLong(args[0])], PyLong_AsLong(args[1]), PyLong_AsLong(args[2]))
    return incref(get_none())
