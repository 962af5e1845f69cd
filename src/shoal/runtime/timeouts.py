"""Validating a `timeout` argument of shoal's APIs, and converting it to seconds."""

import math
import os
from typing import Any

DEFAULT_TIMEOUT_SECONDS = 1800.0


def resolve_timeout(timeout: Any = None) -> float:
    """Return `timeout`, a number or a `timedelta`, in seconds. None selects SHOAL_TIMEOUT, or else the default."""
    if timeout is None:
        return _read_timeout_variable()
    try:
        seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout + 0.0
    except TypeError:
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}") from None
    if math.isnan(seconds) or seconds <= 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout!r}")
    return seconds


def _read_timeout_variable() -> float:
    text = os.environ.get("SHOAL_TIMEOUT", "").strip()
    try:
        return resolve_timeout(float(text)) if text else DEFAULT_TIMEOUT_SECONDS
    except ValueError:
        raise ValueError(f"SHOAL_TIMEOUT must be a number of seconds above 0, not {text!r}") from None
