"""Native objects of pandas, SciPy and NumPy whose pickles omit state, or differ between equal runs.

A pandas frame stores its columns in blocks. Blocks that share memory share a `refs` object, for copy-on-write.
"""

import sys
from typing import Any

import numpy as np

from shoal.recovery.state.kinds.handles import is_subclass


def reduce_block(value: Any) -> tuple[Any, ...] | None:
    """Return `(constructor, arguments)` if `value` is a block or its `refs`, and otherwise None."""
    internals: Any = sys.modules.get("pandas._libs.internals")
    if not hasattr(internals, "BlockValuesRefs"):
        return None
    if type(value) is internals.BlockValuesRefs:  # It starts empty, as each new block registers itself.
        return type(value), ()
    if is_subclass(type(value), "pandas.core.internals.blocks", "Block"):
        return _create_block, (type(value), value.values, value.mgr_locs.indexer, value.ndim, value.refs)
    return None


def read_comparable_entries(value: Any) -> dict[str, Any] | None:
    """Return the fields of `value` that replayed steps must reproduce, by path suffix, or None to use its pickle."""
    if is_subclass(type(value), "pandas.core.internals.managers", "BlockManager"):
        # Compare columns, not blocks: a write splits a block only if a view of it exists, even in a local variable.
        return {".axes": value.axes} | {f"[<column {index}>]": value.iget_values(index) for index in range(len(value))}
    if is_subclass(type(value), "scipy.spatial", "cKDTree"):  # Its pickle contains pointers.
        return {".data": value.data, ".indices": value.indices, ".boxsize": value.boxsize}
    if isinstance(value, np.random.BitGenerator):  # After `jumped`, its pickle has an unused random seed.
        return {".state": value.state}
    return None


def _create_block(block_type: type, values: Any, indexer: Any, ndim: int, refs: Any) -> Any:
    return block_type(values, sys.modules["pandas._libs.internals"].BlockPlacement(indexer), ndim, refs)
