"""Comparing an array's row shape, `shape[1:]`, across ranks, by adding it to the call signature (`Call.detail`).

In a scatter, a rank that passes only an output cannot know the row shape, because an output may have any shape. So the
root first broadcasts its row shape. A rank whose input has a different one changes its signature to cause a mismatch.
"""

import zlib

import numpy as np

from shoal.core.call import Call, CallBuilder
from shoal.core.dtypes import BYTE

BROADCAST_DETAIL = "the row shape of a scatter"
ENCODED_BYTES = 32  # the largest payload that shares a cache line with its header in shared memory


def add_row_shape(call: Call, array: np.ndarray) -> Call:
    """Return `call` with the row shape of `array` in its signature."""
    return call._replace(detail=f"rows of shape {array.shape[1:]}" if array.ndim > 1 else "")


def encode_row_shape(row_shape: tuple[int, ...]) -> bytes:
    """Return ENCODED_BYTES of text that identify `row_shape`."""
    text = str(row_shape).encode()
    if len(text) <= ENCODED_BYTES:
        return text.ljust(ENCODED_BYTES)
    suffix = b"... CRC %08x" % zlib.crc32(text)
    return text[: ENCODED_BYTES - len(suffix)] + suffix


def make_shape_broadcast(builder: CallBuilder, scatter: Call) -> Call:
    """Return the broadcast of the root's encoded row shape, which precedes `scatter`."""
    return builder.broadcast(BYTE, ENCODED_BYTES, scatter.root)._replace(detail=BROADCAST_DETAIL)


def compare_row_shapes(scatter: Call, row_shape: bytes, root_row_shape: bytes | bytearray) -> Call:
    """Return `scatter` if the two encoded shapes are equal, and otherwise a call that does not match the root's."""
    if row_shape == root_row_shape:
        return scatter
    actual, expected = row_shape.decode().strip(), root_row_shape.decode().strip()
    return scatter._replace(detail=f"rows of shape {actual} where the root has {expected}")
