"""Detecting strided views in which several elements occupy the same memory."""

from collections.abc import Sequence

import numpy as np

from shoal.core import memory_views

_PLACEHOLDER_ADDRESS = 1 << 60  # never dereferenced


def has_internal_overlap(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Return whether two elements of a view share a byte. `strides` are in bytes, and may be negative."""
    if not itemsize or 0 in shape:
        return False
    view = memory_views.view_strided(_PLACEHOLDER_ADDRESS, shape, strides, itemsize)
    # The distance between two elements depends only on the difference of their indices. So for each axis, it is
    # enough to compare its first slice with its other slices, while every preceding axis is fixed at index 0.
    while view.ndim:
        if np.shares_memory(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False
