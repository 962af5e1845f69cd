"""The Python interface to an event count: a word on which threads of any process sleep until a condition may hold."""

from shoal.kernels import native


class EventCount:
    """To wait, call `prepare_wait`, check the condition, then call `wait_for_event`. No notification is missed.

    `owner` keeps the memory at `address` alive.
    """

    def __init__(self, address: int, owner: object) -> None:
        self.address, self._owner = address, owner
        self._prepare_wait = native.get_function("prepare_wait")
        self._wait_for_event = native.get_function("wait_for_event")
        self._notify_waiters = native.get_function("notify_waiters")

    def prepare_wait(self) -> int:
        """Register a waiter, and return the `last_event_count` to pass to `wait_for_event`."""
        return self._prepare_wait(self.address)

    def wait_for_event(self, last_event_count: int, timeout_seconds: float, yield_seconds: float = 0) -> bool:
        """Return True on a notification since `prepare_wait`, or False on timeout. Spin for `yield_seconds` first."""
        yield_ns, timeout_ns = int(yield_seconds * 1e9), int(timeout_seconds * 1e9)
        return self._wait_for_event(self.address, last_event_count, yield_ns, timeout_ns)

    def notify_waiters(self) -> None:
        self._notify_waiters(self.address)
