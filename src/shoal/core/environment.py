"""Reading flags and counts from environment variables. `import torch` loads this module, so keep imports minimal."""

import os

_FALSE_VALUES = ("0", "false", "off", "no")


def get_flag(variable: str, *, default: bool) -> bool:
    """Return `default` if `variable` is unset or empty, False if it is `0`, `false`, `off` or `no`, and else True."""
    value = os.environ.get(variable, "").strip().lower()
    return value not in _FALSE_VALUES if value else default


def get_count(variable: str) -> int:
    """Return the non-negative integer in `variable`, or 0 if it is unset or empty."""
    text = os.environ.get(variable, "").strip() or "0"
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a non-negative integer, not {text!r}")
    return int(text)
