"""Capturing the signals that the launcher forwards to the ranks, and recording whether one has requested a stop."""

import signal
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
FORWARDED_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)

_received_signals: set[int] = set()


def is_stop_requested() -> bool:
    """Return whether this process has ever captured one of `STOP_SIGNALS`. A wait with no timeout must poll this."""
    return not _received_signals.isdisjoint(STOP_SIGNALS)


@contextmanager
def capture_signals(signums: Sequence[int]) -> Iterator[deque[int]]:
    """Yield a queue to which a handler appends each of `signums` that this process receives."""
    pending_signals: deque[int] = deque()

    def handle_signal(signum: int, _frame: object) -> None:
        pending_signals.append(signum)
        _received_signals.add(signum)

    previous_handlers = {
        signum: signal.signal(signum, handle_signal)
        for signum in signums
        if (signum, signal.getsignal(signum)) != (signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    }
    try:
        yield pending_signals
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
