"""The Python side of a request. The kernels (compiled functions) create one for every call, blocking or not."""

import ctypes
import time
from collections.abc import Callable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

from shoal.core.call import Call, MessageCall
from shoal.core.failure import CallSite
from shoal.health import call_sites
from shoal.kernels import layout, native

POLL_INTERVAL_SECONDS = 0.0002  # of `wait_any`, which polls if the requests belong to several jobs
_wait_for_any = native.get_function("wait_for_any")


class CommRequest(native.create_python_type(layout.RequestStruct, "request_")):  # type: ignore[misc]
    """A pending call, progressed by the thread that waits for it. Users see only a wrapper, such as `MPI.Request`.

    Its attributes are the fields of `layout.RequestStruct`, and its native methods are in
    `kernels.requests.progress_entries`. The `value` of a receive is the sender's rank. Once a receive or a probe is
    done, `source`, `tag`, `nbytes` and `itemsize` describe its message.
    """

    exception: BaseException | None
    if not TYPE_CHECKING:  # mypy does not know that the base class has slots of its own
        __slots__ = ()

    @property
    def is_done(self) -> bool:
        return self.status != layout.PENDING

    @property
    def error(self) -> BaseException | None:
        """The exception of a request that has failed or been cancelled, and otherwise None."""
        if self.status > layout.SUCCEEDED and self.exception is None:
            self.exception = self.comm.make_request_error(self)
        return self.exception if self.is_done else None

    @property
    def itemsize(self) -> int:
        return self.dtype_code & 0xFFFFFFFF  # the low half of `plans.compute_dtype_code`

    def test(self) -> bool:
        """Progress the request without waiting, and return whether it is done."""
        return self.wait_until_done(0)

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether the request completes within `timeout` seconds. With no timeout, Ctrl-C fails the group."""
        return self.wait_until_done(_convert_timeout(timeout))

    def result(self) -> object:
        return self.wait_for_value()

    def cancel(self) -> bool:
        """Cancel a receive that no message has matched. Return whether the request is cancelled."""
        return self.complete_unmatched(layout.CANCELLED) or self.status == layout.CANCELLED

    def fail_unmatched(self, error: BaseException) -> None:
        """Complete a receive that no message has matched with `error`. Its group stays usable."""
        self.exception = error
        if not self.complete_unmatched(layout.ERRORED):
            self.exception = None

    def add_callback(self, callback: Callable[[], object]) -> None:
        """Run the user's `callback` once the request is done. The group's later collectives wait for `callback`."""
        self.comm.add_ordered_callback(self, callback)

    def add_completion_hook(self, hook: Callable[[], object]) -> None:
        """Run `hook` on the thread that completes the request, or now if done. `hook` must not block or raise."""
        self.get_completion_hooks().append(hook)
        if self.is_done:
            self.run_completion_hooks()

    def run_completion_hooks(self) -> None:
        while True:
            try:
                hook = self.completion_hooks.pop(0)  # atomic, so exactly one of two racing threads runs each hook
            except IndexError:
                return
            hook()

    def raise_error(self) -> NoReturn:
        error = self.error
        assert error is not None
        raise error

    def get_call_site(self) -> CallSite:
        """Return the line of the user's program that submitted the request."""
        if self.call_site_code:
            return call_sites.get_instruction_site(self.call_site_code, self.call_site_instruction)
        return call_sites.find_call_site()

    def get_call(self) -> Call | MessageCall | None:
        """Return the request's message or current collective, or None if a multi-step call has started none."""
        if self.kind < layout.SEND:  # not point-to-point
            return self.plan and self.plan.make_call(self.counts)
        peer = None if self.peer == layout.ANY_SOURCE else self.peer
        tag = None if self.tag == layout.ANY_TAG else self.tag
        element_count = self.capacity_bytes // max(1, self.plan.dtype.itemsize)
        return MessageCall(self.plan.kind, self.plan.dtype, element_count, peer, tag)


def make_handle_factory[H](handle_class: type[H], slot_name: str) -> Callable[[Any], H]:
    """Return a function that wraps a request in a handle: a new `handle_class` whose slot `slot_name` refers to it.

    Raise ImportError unless this interpreter has put that slot at `layout.HandleStruct.target`.
    """
    handle, marker = object.__new__(handle_class), object()
    setattr(handle, slot_name, marker)
    is_large_enough = handle_class.__basicsize__ >= ctypes.sizeof(layout.HandleStruct)
    if not is_large_enough or layout.HandleStruct.from_address(id(handle)).target != id(marker):
        slot, offset = f"{handle_class.__name__}.{slot_name}", layout.get_offset(layout.HandleStruct, "target")
        raise ImportError(f"shoal's kernels need the slot {slot} at offset {offset}, but CPython has put it elsewhere")
    return MethodType(native.get_function("create_handle"), handle_class)


def wait_any(requests: Sequence[CommRequest | None], timeout: float | None = None) -> int | None:
    """Return the index of a completed request, or None after `timeout` seconds. Items that are None are skipped."""
    index = _wait_for_any(CommRequest, _convert_timeout(timeout), *requests)
    if index is not NotImplemented:  # which means that there is no request, or that they belong to several jobs
        return index
    if not any(requests):
        raise ValueError(f"wait_any needs at least one future, but got {list(requests)}")
    # Poll the requests, because each job has its own futex, and a thread can sleep on only one.
    start_time = time.monotonic()
    while True:
        for index, request in enumerate(requests):
            if request and request.wait(POLL_INTERVAL_SECONDS / len(requests)):
                return index
        if timeout is not None and time.monotonic() - start_time >= timeout:
            return None


def raise_if_exception(outcome: Any) -> Any:
    """Return or raise `outcome`. A generator of collectives returns its exception, as raising would fail the group."""
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _convert_timeout(seconds: float | None) -> int:
    """Return `seconds` in nanoseconds, or NO_TIMEOUT_NS for None. Even infinity gives less than NO_TIMEOUT_NS."""
    try:
        return layout.NO_TIMEOUT_NS if seconds is None else int(max(0, min(seconds * 1e9, layout.NO_TIMEOUT_NS // 2)))
    except TypeError:
        raise TypeError(f"timeout must be a number of seconds or None, not {seconds!r}") from None
