"""The thread that publishes this rank's Python stack at the request of another process, such as `shoal status`."""

import time
from contextlib import suppress

from shoal.core.threads import join_thread, start_thread
from shoal.health.stacks import format_stacks
from shoal.transport.shm.job_header import JobHeader

_WAIT_TIMEOUT_SECONDS = 1e6  # `wait_for_event` requires a finite timeout


class StackServer:
    """Sleeps on a futex in the job's shared `header` until another process calls `JobHeader.request_stacks`."""

    def __init__(self, header: JobHeader) -> None:
        self._header = header
        self._request_event = header.get_event_count("stack_requests", header.rank)
        self._seen_request_count = self._request_event.prepare_wait()
        self._is_stopping = False
        self._thread = start_thread("stack server", self._serve_requests)

    def stop_thread(self) -> None:
        self._is_stopping = True
        self._request_event.notify_waiters()
        join_thread(self._thread)

    def _serve_requests(self) -> None:
        while not self._is_stopping:
            if self._request_event.wait_for_event(self._seen_request_count, _WAIT_TIMEOUT_SECONDS):
                self._seen_request_count = self._request_event.prepare_wait()
                if not self._is_stopping:
                    with suppress(Exception):  # the thread must survive to serve the next request
                        self._header.publish_topic("stack", {"time": time.monotonic(), "text": format_stacks()})
