"""Parsing of byte counts such as `4K` and `1.5 MB`."""

import re
from fractions import Fraction

_SIZE_PATTERN = re.compile(r"(?P<number>\d+(\.\d+)?) *((?P<prefix>[kmgt])(?P<suffix>i?b)?|b|bytes?)?")


def parse_size(text: str) -> int:
    """Convert `text` to a byte count. As in dd, `4K` and `4KiB` are 4096 bytes and `4KB` is 4000."""
    if match := _SIZE_PATTERN.fullmatch(text.strip().lower()):
        base = 1000 if match["suffix"] == "b" else 1024
        exponent = " kmgt".index(match["prefix"] or " ")
        if size := int(Fraction(match["number"]) * base**exponent):  # a float would truncate 4.1 MB to 4,099,999
            return size
    raise ValueError(f"{text!r} is not a size. Write one byte or more, like 512, 4K, 4KiB or 1.5 MB.")
