"""`MPI.Request`, `MPI.Prequest` and `MPI.Grequest`: handles of the requests of shoal's communicators."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from types import MethodType
from typing import Any, NoReturn, Self

from shoal.comm.request import CommRequest, make_handle_factory, wait_any
from shoal.core.errors import Error, RankDied
from shoal.core.polling import poll_until
from shoal.kernels import native
from shoal.kernels.layout import CANCELLED, ERRORED, NO_TIMEOUT_NS, RECV, SEND, SUCCEEDED
from shoal.mpi import constants
from shoal.mpi.constants import ANY_TAG, ERR_REQUEST, ERR_TRUNCATE, PROC_NULL, SUCCESS, UNDEFINED
from shoal.mpi.datatypes.pickling import pickle
from shoal.mpi.errors import MPIError, make_unsupported_function
from shoal.mpi.generalized_request import GeneralizedRequest, RequestCallbacks
from shoal.mpi.handle import MPIHandle, create_predefined_handle, release_integer
from shoal.mpi.status import Status, check_status

type Statuses = Sequence[Status] | None
type WaitMethod = Callable[["Request", Status | None], Any]
"""`Request.Wait`, or `Request.wait`."""
MAX_REPORTED_ERRORS = 3  # in the message of ERR_IN_STATUS
POLL_INTERVAL_SECONDS = 0.001  # `Waitany` and `Waitsome` poll a `Grequest`, because `Complete` does not wake them


@cache
def get_request_class(first_peer_rank: int) -> type[CommRequest]:
    """Return the request class of a shoal communicator whose rank `first_peer_rank` is the program's `source=0`."""
    return type("Request", (CommRequest,), {"__slots__": (), "first_peer_rank": first_peer_rank})


class CompletedRequest(CommRequest):
    """A request that is complete from the start and has no communicator. As a receive, its source is `PROC_NULL`."""

    def __init__(self, kind: int = SEND, status: int = SUCCEEDED) -> None:
        self.kind, self.peer, self.tag = kind, PROC_NULL, ANY_TAG
        self.pending_status = self.status = status

    def wait_for_value(self) -> None:
        return None


def fill_status(receive: Any, status: Status) -> None:
    """Fill in the status of a receive or a probe that has succeeded. As MPI specifies, `error` is unchanged."""
    source = receive.peer - getattr(receive, "first_peer_rank", 0)
    status.source, status.tag, status.count = source, receive.tag, receive.nbytes
    status.cancelled = False


def make_truncation_error(receive: Any) -> MPIError:
    reason = f"a message of {receive.nbytes} bytes exceeds the receive buffer of {receive.capacity_bytes} bytes"
    return MPIError(ERR_TRUNCATE, reason)


class Request(MPIHandle):
    """A handle whose `_target` is a communicator's request while active, and None after a successful wait or test.

    An inactive persistent request is not null, because it keeps `_restart`, the function that `Start` calls.
    """

    _error_class = ERR_REQUEST
    _restart: Callable[[], Any] | None = None
    _keepalive: object  # keeps the communicator of a persistent request open after `Comm.Free`
    _aliases: "weakref.WeakValueDictionary[int, Request] | None" = None
    """All handles of a persistent request that has been copied, by `id`. `Start` activates each of them."""

    def __new__(cls, request: "Request | None" = None) -> Self:
        handle = super().__new__(cls, request)
        for subclass in (Prequest, Grequest):
            if request and issubclass(cls, subclass) and not isinstance(request, subclass):
                raise TypeError(f"expecting an MPI.{subclass.__name__}, not {type(request).__name__}")
        return handle if request is None else request._copy_as(cls)

    def Wait(self, status: Status | None = None) -> bool:
        if status is None:
            _complete_handles(self)
            return True
        if type(status) is not Status:  # the usual type skips the function call
            check_status(status)
        request = self._target
        try:
            _complete_handles(self)
        finally:  # a truncated message also has a status
            _fill_request_status(request, status)
        return True

    def wait(self, status: Status | None = None) -> Any:
        request = self._target
        try:
            Request.Wait(self, status)
        except MPIError as error:
            # Truncation is not an error for `irecv`, because `payload` holds the complete pickle even then.
            if error.error_code != ERR_TRUNCATE or not (request and request.payload):
                raise
        if request and (payload := request.payload):
            return pickle.loads(payload)
        return getattr(request, "returned_object", None)  # the argument of `Grequest.complete`

    def Test(self, status: Status | None = None) -> bool:
        return self._is_done() and Request.Wait(self, status)

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, Request.wait(self, status)) if self._is_done() else (False, None)

    def Get_status(self, status: Status | None = None) -> bool:
        return _copy_for_query(self).Test(status)

    def Cancel(self) -> None:
        """Cancel a receive that has not been matched. This has no effect on any other request."""
        self._checked_target  # noqa: B018 (a null handle raises)
        if (request := self._target) and not request.cancel() and is_orphaned_receive(request):
            self._target = CompletedRequest(RECV, CANCELLED)

    get_status, cancel = Get_status, Cancel

    @classmethod
    def Waitall(cls, requests: Sequence["Request"], statuses: Statuses = None) -> bool:
        if statuses is None:
            _complete_handles(*requests)
        else:
            _complete_requests(Request.Wait, requests, statuses)
        return True

    @classmethod
    def waitall(cls, requests: Sequence["Request"], statuses: Statuses = None) -> list[Any]:
        return _complete_requests(Request.wait, requests, statuses)

    @classmethod
    def Testall(cls, requests: Sequence["Request"], statuses: Statuses = None) -> bool:
        return _are_all_done(requests, statuses) and cls.Waitall(requests, statuses)

    @classmethod
    def testall(cls, requests: Sequence["Request"], statuses: Statuses = None) -> tuple[bool, list[Any] | None]:
        return (True, cls.waitall(requests, statuses)) if _are_all_done(requests, statuses) else (False, None)

    @classmethod
    def Waitany(cls, requests: Sequence["Request"], status: Status | None = None) -> int:
        return _complete_any(Request.Wait, requests, status, NO_TIMEOUT_NS)[0]

    @classmethod
    def waitany(cls, requests: Sequence["Request"], status: Status | None = None) -> tuple[int, Any]:
        index, _, received = _complete_any(Request.wait, requests, status, NO_TIMEOUT_NS)
        return index, received

    @classmethod
    def Testany(cls, requests: Sequence["Request"], status: Status | None = None) -> tuple[int, bool]:
        return _complete_any(Request.Wait, requests, status, timeout_ns=0)[:2]

    @classmethod
    def testany(cls, requests: Sequence["Request"], status: Status | None = None) -> tuple[int, bool, Any]:
        return _complete_any(Request.wait, requests, status, timeout_ns=0)

    @classmethod
    def Waitsome(cls, requests: Sequence["Request"], statuses: Statuses = None) -> list[int] | None:
        return _complete_some(Request.Wait, requests, statuses, NO_TIMEOUT_NS)[0]

    @classmethod
    def waitsome(cls, requests: Sequence["Request"], statuses: Statuses = None) -> tuple[Any, Any]:
        return _complete_some(Request.wait, requests, statuses, NO_TIMEOUT_NS)

    @classmethod
    def Testsome(cls, requests: Sequence["Request"], statuses: Statuses = None) -> list[int] | None:
        return _complete_some(Request.Wait, requests, statuses, timeout_ns=0)[0]

    @classmethod
    def testsome(cls, requests: Sequence["Request"], statuses: Statuses = None) -> tuple[Any, Any]:
        return _complete_some(Request.wait, requests, statuses, timeout_ns=0)

    # The `Get_status_*` methods test copies of the handles, so the program's handles stay active.

    @classmethod
    def Get_status_all(cls, requests: Sequence["Request"], statuses: Statuses = None) -> bool:
        return cls.Testall(list(map(_copy_for_query, requests)), statuses)

    @classmethod
    def Get_status_any(cls, requests: Sequence["Request"], status: Status | None = None) -> tuple[int, bool]:
        return cls.Testany(list(map(_copy_for_query, requests)), status)

    @classmethod
    def Get_status_some(cls, requests: Sequence["Request"], statuses: Statuses = None) -> list[int] | None:
        return cls.Testsome(list(map(_copy_for_query, requests)), statuses)

    get_status_all, get_status_any, get_status_some = Get_status_all, Get_status_any, Get_status_some

    def _is_done(self) -> bool:
        """Progress the request, and return whether it is inactive or complete."""
        request = self._target
        return request is None or (bool(request.status or request.test()) and not _is_completion_deferred(request))

    @property
    def _checked_target(self) -> Any:
        return self._restart or super()._checked_target

    def _release_target(self, target: Any) -> None:
        if self._aliases is not None:
            del self._aliases[id(self)]
        self._restart = self._keepalive = self._aliases = None
        if isinstance(target, GeneralizedRequest):
            target.mark_freed()

    def _copy_as[H: MPIHandle](self, handle_class: type[H]) -> H:
        if self._restart and self._aliases is None:
            self._aliases = weakref.WeakValueDictionary({id(self): self})
        copy: Any = super()._copy_as(handle_class)
        if self._aliases is not None:
            self._aliases[id(copy)] = copy
        return copy

    def _find_predefined(self) -> MPIHandle | None:
        return None if self else super()._find_predefined()

    def _get_identity(self) -> object:
        return self._restart or self._target

    def _retain_for_integer(self) -> Self:
        """Return the copy that `fromint` finds. Few requests get a `Free`, so collecting `self` releases the copy."""
        copy = super()._retain_for_integer()
        if self:
            weakref.finalize(self, lambda: release_integer(copy._get_integer_key())).atexit = False
        return copy

    def __bool__(self) -> bool:
        return (self._restart or self._target) is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Request):
            return NotImplemented
        return (self._restart or self._target) is (other._restart or other._target)

    # Compiled code calls these two methods by name (`kernels.upcalls.HandleUpcalls`).

    @staticmethod
    def _raise_wrong_type(item: object) -> NoReturn:
        raise TypeError(f"expecting an MPI.Request, not {type(item).__name__}")

    @staticmethod
    def _raise_truncated(receive: Any) -> NoReturn:
        raise make_truncation_error(receive)


# These are compiled. `_complete_handles(*handles)` waits for all the handles and makes them inactive.
wrap_request = make_handle_factory(Request, "_target")
_complete_handles = MethodType(native.get_function("complete_handles"), Request)
_wait_for_any_handle = MethodType(native.get_function("wait_for_any_handle"), Request)


class Prequest(Request):
    @classmethod
    def _from_starter(cls, start: Callable[[], Any], keepalive: object) -> Self:
        """Return a request that calls `start` at each `Start`. Referring to `keepalive` keeps its communicator open."""
        request = cls._wrap(None)
        request._restart, request._keepalive = start, keepalive
        request._aliases = None  # `Start` reads an instance attribute faster than a class attribute
        return request

    def Start(self) -> None:
        Prequest.Startall((self,))

    @staticmethod
    def Startall(requests: Sequence["Prequest"]) -> None:
        for request in requests:
            try:
                restart = request._restart
            except AttributeError:
                Request._raise_wrong_type(request)
            # A wait makes only its own handle inactive, so an alias may still refer to the completed request.
            if restart is None or (request._target is not None and not (request._aliases and request._target.status)):
                raise MPIError(ERR_REQUEST, f"Start needs an inactive persistent request, not {request!r}")
            request._target = restart()
            if request._aliases is not None:
                for alias in request._aliases.values():
                    alias._target = request._target

    Pready = make_unsupported_function("partitioned messages", "use Send_init and Recv_init")
    Pready_range = Pready_list = Parrived = Pready


class Grequest(Request):
    _operation: GeneralizedRequest | None = None
    """A second reference to `_target`, which `Complete` needs after a wait or `Free` has cleared `_target`."""

    @classmethod
    def Start(
        cls, query_fn: Any = None, free_fn: Any = None, cancel_fn: Any = None, args: Any = None, kwargs: Any = None
    ) -> Self:
        callbacks = RequestCallbacks(query_fn, free_fn, cancel_fn, tuple(args or ()), dict(kwargs or {}))
        request = cls._wrap(GeneralizedRequest(callbacks))
        request._operation = request._target
        return request

    def Complete(self) -> None:
        Grequest.complete(self)

    def complete(self, obj: Any = None) -> None:
        """Complete the request. `wait` and `test` return `obj`."""
        (self._operation or self._checked_target).mark_completed(obj)


def is_orphaned_receive(request: Any) -> bool:
    """Return whether `request` is a receive whose possible senders have all exited normally.

    Waiting for it is an error, but a correct program may keep testing it, or cancel it.
    """
    is_failed_receive = request is not None and request.status == ERRORED and request.kind >= RECV
    return is_failed_receive and isinstance(request.exception, RankDied)


def _is_completion_deferred(request: Any) -> bool:
    """Return whether `request` has the status ERRORED, although `Test` must report it as incomplete.

    A `GeneralizedRequest` always has that status, so that the compiled wait functions call its Python code.
    """
    if request is None or request.status != ERRORED:
        return False
    if isinstance(request, GeneralizedRequest):
        return not request.completion_event.is_set()
    return is_orphaned_receive(request)


def _copy_for_query(request: Request) -> Request:
    """Return a handle whose completion leaves `request` active."""
    if not isinstance(request, Request):
        Request._raise_wrong_type(request)
    if isinstance(request._target, GeneralizedRequest):
        return Request._wrap(request._target.copy_for_query())
    return MPIHandle.__new__(Request, request)  # not an alias, which `Start` would have to update


def _fill_request_status(request: Any, status: Status) -> None:
    """Fill in `status` for `request`, which may be None, a send, or a receive that did not succeed."""
    if request is not None and request.kind >= RECV and request.status == SUCCEEDED:  # a receive or a probe
        fill_status(request, status)
    elif request is not None and isinstance(request.value, Status):  # a generalized request, or a file access
        vars(status).update(vars(request.value))
    else:
        status._reset_fields()
        status.cancelled = request is not None and request.status == CANCELLED


def _extend_statuses(statuses: Statuses, length: int) -> None:
    if isinstance(statuses, list):
        statuses += [Status() for _ in range(len(statuses), length)]


def _check_request_types(requests: Sequence[object]) -> None:
    """Raise for an item that is not a `Request`. To save time, callers check only after an AttributeError."""
    for request in requests:
        if not isinstance(request, Request):
            Request._raise_wrong_type(request)


def _are_all_done(requests: Sequence[Request], statuses: Statuses) -> bool:
    """Progress `requests`, and return whether all are done. As in mpi4py, extend `statuses` in either case."""
    _extend_statuses(statuses, len(requests))
    try:
        return all(map(Request._is_done, requests))
    except AttributeError:
        _check_request_types(requests)
        raise


def _complete_requests(wait_method: WaitMethod, requests: Sequence[Request], statuses: Statuses) -> list[Any]:
    try:
        if statuses is None:
            return [wait_method(request, None) for request in requests]
        return _complete_with_statuses(wait_method, requests, statuses)
    except AttributeError:
        _check_request_types(requests)
        if not all(isinstance(status, Status) for status in statuses or ()):
            raise TypeError(f"statuses must contain only MPI.Status objects, not {statuses!r}") from None
        raise


def _complete_with_statuses(
    wait_method: WaitMethod, requests: Sequence[Request], statuses: Sequence[Status]
) -> list[Any]:
    """Call `wait_method` on each of `requests`. Store the errors in `statuses`, and then raise ERR_IN_STATUS.

    A communicator's failure (`Error`) is raised unchanged and immediately, and the later requests get ERR_PENDING.
    """
    _extend_statuses(statuses, len(requests))
    results, reasons = [], []
    for index, request in enumerate(requests):
        status = statuses[index] if index < len(statuses) else Status()
        status.error = SUCCESS
        try:
            results.append(wait_method(request, status))
        except MPIError as error:
            status.error = error.error_code
            if isinstance(error, Error):
                for later_status in statuses[index + 1 : len(requests)]:
                    later_status.error = constants.ERR_PENDING
                raise
            reasons.append(f"the request of statuses[{index}] failed with {error}")
    if reasons:
        raise MPIError(constants.ERR_IN_STATUS, ", and ".join(reasons[:MAX_REPORTED_ERRORS]))
    return results


def _find_done_index(requests: Sequence[Request], timeout_ns: int) -> int | None:
    """Return the index of an active request that is done, None if none is done, or UNDEFINED if none is active.

    `timeout_ns` is NO_TIMEOUT_NS for a wait, and 0 for a test.
    """
    index = _wait_for_any_handle(timeout_ns, *requests)
    if index is NotImplemented:  # none is active, or they belong to several jobs
        targets = [request._target for request in requests]
        if not any(targets):
            return UNDEFINED
        index = wait_any(targets, None if timeout_ns else 0)
    if index is None or not _is_completion_deferred(requests[index]._target):
        return index
    if timeout_ns and any(isinstance(request._target, GeneralizedRequest) for request in requests):
        poll_until(lambda: _find_done_index(requests, 0) is not None, max_interval_seconds=POLL_INTERVAL_SECONDS)
        return _find_done_index(requests, 0)
    # A test never selects an incomplete `Grequest` or an orphaned receive. A wait selects an orphaned receive, whose
    # error it then raises, only if no other request is active.
    other_requests = [REQUEST_NULL if _is_completion_deferred(request._target) else request for request in requests]
    if (other_index := _find_done_index(other_requests, timeout_ns)) != UNDEFINED:
        return other_index
    return index if timeout_ns else None


def _complete_any(wait_method: WaitMethod, requests: Sequence[Request], status: Status | None, timeout_ns: int) -> Any:
    """Return `(index, flag, result of wait_method)`, with the `index` and `flag` of `MPI_Testany`."""
    if (index := _find_done_index(requests, timeout_ns)) is None:
        return UNDEFINED, False, None
    return index, True, wait_method(REQUEST_NULL if index == UNDEFINED else requests[index], status)


def _is_active_and_done(request: Request) -> bool:
    """Return whether `request` is active and done. Skip the test of an unstarted one, such as an unmatched receive."""
    target = request._target
    return target is not None and bool(target.status or target.is_started) and request._is_done()


def _complete_some(wait_method: WaitMethod, requests: Sequence[Request], statuses: Statuses, timeout_ns: int) -> Any:
    """Return the done requests' indices and the results of `wait_method`, or (None, None) if none is active."""
    if (first_index := _find_done_index(requests, timeout_ns)) == UNDEFINED:
        return None, None
    indices = [index for index, request in enumerate(requests) if index == first_index or _is_active_and_done(request)]
    return indices, _complete_requests(wait_method, [requests[index] for index in indices], statuses)


REQUEST_NULL = create_predefined_handle("REQUEST_NULL", Request)
