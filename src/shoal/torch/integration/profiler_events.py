"""The events that show shoal's calls in `torch.profiler`."""

import threading
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.futures import Future

from shoal.comm.request import CommRequest
from shoal.torch.integration import patches, private_api
from shoal.torch.integration.backend_name import BACKEND_NAME


class _OpenEvents:
    """The events of pending calls, each ended by a future. Stopping the profiler frees events, so all end first."""

    def __init__(self) -> None:
        self._futures: set[Future[None]] = set()
        self._lock = threading.RLock()
        self._has_stop_callback = False

    def start_event(self, name: str, inputs: list[Tensor]) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            if not self._has_stop_callback:
                patches.call_before_profiler_stops(self._end_all_events)
                self._has_stop_callback = True
            private_api.start_profiler_event(future, name, inputs)
            self._futures.add(future)
        return future

    def end_event(self, future: Future[None]) -> None:
        with self._lock:
            if future in self._futures:
                self._futures.remove(future)
                future.set_result(None)

    def _end_all_events(self) -> None:
        with self._lock:
            self._has_stop_callback = False
            for future in list(self._futures):
                self.end_event(future)


_open_events = _OpenEvents()


def run_with_profiler_event[T](call_name: str, inputs: list[Tensor], function: Callable[[], T]) -> T:
    """Return `function()`, under an event that ends on return, or on completion if the result is a `CommRequest`."""
    if not private_api.is_profiling():
        return function()
    event_name = private_api.get_event_name() or f"{BACKEND_NAME}:{call_name}"
    end_event = partial(_open_events.end_event, _open_events.start_event(event_name, inputs))
    try:
        result = function()
    except BaseException:
        end_event()
        raise
    if isinstance(result, CommRequest):
        result.add_completion_hook(end_event)
    else:
        end_event()
    return result
