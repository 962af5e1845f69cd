"""Every Python method that kernels call by name. `bind_upcall` turns a declaration here into a function for kernels.

An upcall needs the GIL, and may run signal handlers, finalizers and other threads. A parameter annotated `int` or
`bool` arrives as a Python `int`, and any other as the object that the kernel passed.
"""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from shoal.kernels.cpython.cpython_api import declare_method
from shoal.kernels.layout import PyObject


def bind_upcall(method: Callable[..., object]) -> Callable[..., PyObject]:
    """Return a function for kernels that calls `method` on its first argument, and returns a new reference or NULL."""
    *parameters, _ = inspect.get_annotations(method).values()
    return declare_method(method.__name__, "".join("L" if kind in (int, bool) else "O" for kind in parameters))


class RequestUpcalls(Protocol):
    """Implemented by `comm.request.CommRequest`."""

    def raise_error(self) -> NoReturn: ...
    def run_completion_hooks(self) -> None: ...


class QueueUpcalls(Protocol):
    """Implemented by `comm.queue.Queue`."""

    def check_usable(self) -> None: ...
    def raise_invalid_envelope(self, plan: Any, peer: Any, tag: Any) -> NoReturn: ...
    def raise_reentry(self) -> NoReturn: ...
    def reject_call(self, error: Exception) -> None: ...
    def reject_message(self, request: Any) -> None: ...
    def handle_step_error(self, request: Any, error: BaseException) -> None: ...
    def abort_backend(self) -> None: ...
    def cache_object_plan(self, key: int, kind: str, root: Any, description: str | None) -> Any: ...


class ProcessUpcalls(Protocol):
    """Implemented by `comm.progress.Progress`."""

    def report_wait(self, requests: list[Any], is_unbounded: bool) -> None: ...
    def end_wait(self) -> None: ...
    def start_thread(self) -> None: ...
    def open_incoming_rings(self) -> None: ...
    def open_outgoing_ring(self, channel_address: int) -> None: ...


class PlanCacheUpcalls(Protocol):
    """Implemented by `comm.plans.PlanCache`."""

    def cache_call_plan(self, key: int, call: Any, rank: int) -> Any: ...


class SharedMemoryUpcalls(Protocol):
    """Implemented by `backends.shared_memory.SharedMemory`."""

    def report_mismatch(self) -> None: ...
    def grow_window(self) -> None: ...


class HandleUpcalls(Protocol):
    """Implemented by a frontend's class of request handles, whose public names its API fixes."""

    @staticmethod
    def _raise_wrong_type(item: object) -> NoReturn: ...
    @staticmethod
    def _raise_truncated(request: Any) -> NoReturn: ...
