"""The threads that run users' callbacks, so that a blocking callback delays neither waiters nor other callbacks."""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from shoal.core.threads import join_thread, mark_as_user_thread, start_thread

# A running callback may wait for a later one, so callbacks must be able to run concurrently. To limit the thread count,
# while n are running, the next in order starts n**2 * CONCURRENT_START_DELAY_SECONDS after the previous start.
CONCURRENT_START_DELAY_SECONDS = 0.001
IDLE_TIMEOUT_SECONDS = 0.5  # a thread exits after this long without a callback
JOIN_TIMEOUT_SECONDS = 1

log = logging.getLogger("shoal")


class CallbackThreads:
    def __init__(self) -> None:
        self._pending: deque[Callable[[], object]] = deque()
        self._condition = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._running_count = 0
        self._last_start_time = 0.0
        self._is_stopping = False

    @property
    def is_busy(self) -> bool:
        return bool(self._pending or self._running_count)

    def schedule_callback(self, callback: Callable[[], object]) -> None:
        """Run `callback` on a thread of the pool, or on the calling thread if no thread can be started."""
        with self._condition:
            self._pending.append(callback)
            self._condition.notify()
            if self._ensure_idle_thread():
                return
            self._pending.pop()
        _run_callback(callback)

    def stop_threads(self) -> None:
        """Join the threads, with a timeout, since one that is inside torch at interpreter exit aborts the process."""
        if sys.is_finalizing():  # a thread that interpreter exit has suspended may hold the lock
            return
        with self._condition:
            self._is_stopping = True
            self._condition.notify_all()
            threads = list(self._threads)
        deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        for thread in threads:
            join_thread(thread, max(0, deadline - time.monotonic()))

    def _ensure_idle_thread(self) -> bool:
        """Start a thread if none is idle. Return False if that fails."""
        if len(self._threads) <= self._running_count:
            try:
                self._threads.add(start_thread("callbacks", self._run_callbacks))
            except RuntimeError:
                return False
        return True

    def _run_callbacks(self) -> None:
        while callback := self._wait_for_callback():
            with mark_as_user_thread():
                _run_callback(callback)
            del callback  # releases its future's result while this thread is idle
            with self._condition:
                self._running_count -= 1

    def _wait_for_callback(self) -> Callable[[], object] | None:
        """Return the next callback once it may start, or None if this thread should exit."""
        with self._condition:
            while True:
                start_time = self._last_start_time + CONCURRENT_START_DELAY_SECONDS * self._running_count**2
                if self._pending and start_time <= time.monotonic():
                    self._running_count += 1
                    self._last_start_time = time.monotonic()
                    callback = self._pending.popleft()
                    if self._pending:
                        self._condition.notify()
                        self._ensure_idle_thread()
                    return callback
                if self._pending:
                    self._condition.wait(start_time - time.monotonic())
                    continue
                is_notified = not self._is_stopping and self._condition.wait(IDLE_TIMEOUT_SECONDS)
                if not is_notified and not self._pending:
                    self._threads.discard(threading.current_thread())
                    return None


def _run_callback(callback: Callable[[], object]) -> None:
    try:
        callback()
    except BaseException as error:  # if the thread exited here, it would count as running forever
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        log.exception("the callback %r raised an exception", callback)
