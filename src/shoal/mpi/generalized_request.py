"""The state of an `MPI.Grequest`: an operation that the program itself performs and marks as complete."""

import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal.comm.request import CommRequest
from shoal.kernels.layout import ERRORED, SEND
from shoal.mpi.constants import ERR_OTHER, ERR_REQUEST
from shoal.mpi.errors import MPIError
from shoal.mpi.status import Status


class RequestCallbacks(NamedTuple):
    """The arguments of `Grequest.Start`. Each function gets `args` and `kwargs` after its own arguments."""

    query_fn: Callable[..., None] | None
    free_fn: Callable[..., None] | None
    cancel_fn: Callable[..., None] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class GeneralizedRequest(CommRequest):
    """A request without a communicator, for which the compiled wait functions cannot wait.

    `status` is always ERRORED, so that those functions call `raise_error`, which waits in Python. `raise_error` raises
    only if a callback raises, or if its wait is interrupted, which leaves `pending_status` at PENDING.
    """

    def __init__(self, callbacks: RequestCallbacks, completion_event: threading.Event | None = None) -> None:
        self.kind = SEND  # so that no code treats this request as a receive
        self.status = ERRORED
        self._callbacks = callbacks
        self.completion_event = completion_event or threading.Event()
        self.value = Status()  # the status that `query_fn` fills in
        self.returned_object: Any = None  # the argument of `Grequest.complete`, which `Request.wait` returns
        self._is_freed = False
        self._lock = threading.Lock()

    def copy_for_query(self) -> "GeneralizedRequest":
        """Return a request that completes with `self`, and does not call `free_fn`."""
        return GeneralizedRequest(self._callbacks._replace(free_fn=None), self.completion_event)

    def mark_completed(self, returned_object: Any) -> None:
        with self._lock:
            if self.completion_event.is_set():
                raise MPIError(ERR_REQUEST, "this generalized request has already been completed")
            self.returned_object = returned_object
            self.completion_event.set()
            should_call_free = self._is_freed
        if should_call_free:
            self._run_callback(self._callbacks.free_fn)

    def mark_freed(self) -> None:
        """Mark the request as freed. `free_fn` is called once, when the request is both freed and complete."""
        with self._lock:
            should_call_free = self.completion_event.is_set() and not self._is_freed
            self._is_freed = True
        if should_call_free:
            self._run_callback(self._callbacks.free_fn)

    def cancel(self) -> bool:
        self._run_callback(self._callbacks.cancel_fn, self.completion_event.is_set())
        return True

    def raise_error(self) -> None:  # type: ignore[override]
        self.completion_event.wait()
        self.pending_status = ERRORED
        try:
            self._run_callback(self._callbacks.query_fn, self.value)
        finally:
            self.mark_freed()

    def _run_callback(self, function: Callable[..., None] | None, *arguments: Any) -> None:
        """Call `function` unless it is None. As in mpi4py, an exception is printed and raised as `MPI.Exception`."""
        try:
            if function:
                function(*arguments, *self._callbacks.args, **self._callbacks.kwargs)
        except Exception as error:
            traceback.print_exc()
            error_code = error.error_code if isinstance(error, MPIError) else ERR_OTHER
            raise MPIError(error_code, f"a callback of a generalized request raised {error!r}") from None
