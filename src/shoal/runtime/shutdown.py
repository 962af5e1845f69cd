"""Running shoal's exit handlers during interpreter shutdown, with the exception, if any, that caused the shutdown.

After its main thread's code has ended, CPython joins the non-daemon threads, calls the `atexit` handlers, and tears
down the modules. A correct program may communicate in each of these stages, so in an orderly exit shoal's handlers run
after the last `atexit` handler, and `teardown.py` covers the last stage. After an exception the peers must be
notified promptly, so the handlers run among the `atexit` handlers, or from a watchdog thread if a join blocks.
"""

import atexit
import copy
import importlib
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.process import BaseProcess
from types import CodeType

from shoal.core.polling import poll_until
from shoal.core.threads import start_thread
from shoal.health.failures import summarize_exception
from shoal.runtime.teardown import ReleaseHook

type ExitHandler = Callable[[BaseException | None], object]

NOTIFY_DELAY_SECONDS = 2.0
"""How long after the main thread's failure the other threads may still communicate."""
JOIN_TIMEOUT_SECONDS = 10.0
"""How long after the main thread's failure the other threads may keep a rank with peers alive."""

_UNASSIGNED_TOOL_IDS = (4, 3)  # `sys.monitoring` reserves the others. Hypothesis uses 3, so 4 is tried first.
_BOOTSTRAP_CODE: CodeType = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]

log = logging.getLogger("shoal")


def add_exit_handler(handler: ExitHandler, *, has_peers: bool, priority: int = 1) -> None:
    """Call `handler(error)` once when this process exits, but not in a forked child. Higher priorities run first.

    `error` is the exception that ended the main thread, or None after a return or a `SystemExit` with code 0. With
    `has_peers`, the process exits `JOIN_TIMEOUT_SECONDS` after such an exception, even if threads or children remain.
    """
    hooks = _get_hooks(os.getpid())
    hooks.handler_priorities[handler] = priority
    hooks.has_peers |= has_peers


def is_teardown_expected() -> bool:
    """Return whether the interpreter will tear down its modules later. Call this only from an exit handler.

    A program that embeds Python may call the `atexit` handlers without a teardown. The main thread is then still alive.
    """
    return not threading.main_thread().is_alive() and not _is_forked_by_multiprocessing()


class _ShutdownHooks:
    """The exit hooks of the process `pid`. They do nothing in a forked child that inherits them."""

    def __init__(self, pid: int) -> None:
        self.handler_priorities: dict[ExitHandler, int] = {}
        self.has_peers = False
        self._pid = pid
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        # `atexit` releases its handlers' arguments after it has called every handler, whenever they were registered.
        atexit.register(self._run_handlers_if_failed, ReleaseHook(self._run_handlers))
        with suppress(RuntimeError):  # the main thread has ended already
            # These hooks run in reverse order, so this import makes shoal's run before the one that joins executors.
            importlib.import_module("concurrent.futures.thread")
            threading._register_atexit(self._check_uncaught_exception)  # type: ignore[attr-defined]
        self._monitor_main_thread()

    def _monitor_main_thread(self) -> None:
        """Instrument `BaseProcess._bootstrap` and the outermost frame, for exceptions that `sys.last_exc` omits."""
        monitoring, events = sys.monitoring, sys.monitoring.events
        available_ids = [tool_id for tool_id in _UNASSIGNED_TOOL_IDS if monitoring.get_tool(tool_id) in (None, "shoal")]
        if not available_ids:
            return
        tool_id = available_ids[0]
        if monitoring.get_tool(tool_id) is None:
            monitoring.use_tool_id(tool_id, "shoal")
        monitoring.register_callback(tool_id, events.LINE, self._on_bootstrap_line)
        monitoring.register_callback(tool_id, events.PY_RETURN, self._on_bootstrap_return)
        monitoring.register_callback(tool_id, events.PY_UNWIND, self._on_program_unwind)
        monitoring.set_local_events(tool_id, _BOOTSTRAP_CODE, events.LINE | events.PY_RETURN)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_back:
            frame = frame.f_back
        if frame and sys.version_info >= (3, 15):  # in earlier versions, PY_UNWIND is only a global event
            monitoring.set_local_events(tool_id, frame.f_code, events.PY_UNWIND)

    def _on_bootstrap_line(self, _code: CodeType, _line_number: int) -> None:
        """Record a child's exception, which `multiprocessing` discards in `_bootstrap` before any exit hook runs."""
        error = sys.exception()
        if error and error.__traceback__ and error.__traceback__.tb_frame.f_code is _BOOTSTRAP_CODE:
            self._record_failure(error)

    def _on_bootstrap_return(self, *_: object) -> None:
        """Run the handlers in a forked child of `multiprocessing`, which skips `atexit` before Python 3.13."""
        if sys.version_info < (3, 13) and _is_forked_by_multiprocessing():
            self._run_handlers()

    def _on_program_unwind(self, _code: CodeType, _offset: int, error: BaseException) -> None:
        if isinstance(error, SystemExit) and not sys.flags.inspect:
            self._record_failure(error)

    def _check_uncaught_exception(self) -> None:
        error = getattr(sys, "last_exc", None)
        if error and not hasattr(sys, "ps1"):  # an interactive interpreter survives its exceptions
            self._record_failure(error)

    def _record_failure(self, error: BaseException) -> None:
        """Store the first exception that ends the main thread, and start the watchdog. Ignore a successful exit."""
        if self._error or os.getpid() != self._pid:
            return
        if isinstance(error, SystemExit):
            if not error.code:
                return
            error = error.__context__ or error  # `torch.multiprocessing` calls `sys.exit(1)` in an `except` block
        self._error = _copy_without_traceback(error)
        with suppress(RuntimeError):  # no more threads can be started
            start_thread("exit watchdog", self._enforce_join_timeout)

    def _run_handlers_if_failed(self, _: ReleaseHook) -> None:
        self._check_uncaught_exception()
        if self._error and not isinstance(self._error, SystemExit):
            self._run_handlers()

    def _run_handlers(self) -> None:
        """Run each handler once. A handler may add another, as when it joins a job."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            while self.handler_priorities:
                handler = max(self.handler_priorities, key=self.handler_priorities.__getitem__)
                del self.handler_priorities[handler]
                try:
                    handler(self._error)
                except Exception:
                    log.exception("shoal's exit handler raised")

    def _enforce_join_timeout(self) -> None:
        """Notify the peers of the main thread's failure and exit, even if non-daemon threads or children remain."""
        deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        time.sleep(NOTIFY_DELAY_SECONDS)
        if not self.has_peers or not _list_pending_joins():
            return
        self._run_handlers()
        if not poll_until(lambda: not _list_pending_joins(), timeout_seconds=deadline - time.monotonic()):
            self._terminate_process(_list_pending_joins())

    def _terminate_process(self, pending_joins: list[str]) -> None:
        exit_code = 1
        if isinstance(self._error, SystemExit) and isinstance(self._error.code, int):
            exit_code = self._error.code
        try:
            log.error(
                "shoal terminates this rank: %g s after its main thread raised %r, it still waits for %s",
                JOIN_TIMEOUT_SECONDS,
                self._error,
                ", ".join(pending_joins),
            )
            sys.stdout.flush()
        finally:
            os._exit(exit_code)


_get_hooks = cache(_ShutdownHooks)


def _copy_without_traceback(error: BaseException) -> BaseException:
    """Copy `error`, since its traceback would keep the program's objects alive and its buffered files unflushed."""
    try:
        return copy.copy(error)
    except Exception:
        return RuntimeError(summarize_exception(error))


def _is_forked_by_multiprocessing() -> bool:
    """Return whether `multiprocessing` forked this process, and will therefore end it with `os._exit`."""
    return multiprocessing.parent_process() is not None and multiprocessing.get_start_method(allow_none=True) != "spawn"


def _list_pending_joins() -> list[str]:
    """Describe the threads and the child processes that the interpreter joins before it exits."""
    threads = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    return [
        *(f"thread {thread.name!r}" for thread in threads if not thread.daemon),
        *(f"process {child.name!r}" for child in multiprocessing.active_children() if not child.daemon),
    ]
