"""Reading and restoring the hash table of a CPython set or frozenset.

The table determines the order of iteration, of `pop`, and of later insertions. It depends on the set's history: a
collision displaces a member, a removal leaves a dummy entry, and the table rarely shrinks. No API exposes it, so this
module uses the structures of CPython's `Include/cpython/setobject.h`.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_intdigest

_ENTRY_DTYPE = np.dtype([("key", np.uintp), ("hash", np.intp)])
_DUMMY_HASH = -1
_SMALL_TABLE_SLOT_COUNT = 8  # PySet_MINSIZE

_BytePointer = ctypes.POINTER(ctypes.c_char)
_allocate_memory = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free_memory = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))


class _SetFields(ctypes.Structure):
    """The fields of `PySetObject` between the object header and the list of weak references."""

    _fields_ = (
        ("fill", ctypes.c_ssize_t),
        ("used", ctypes.c_ssize_t),
        ("mask", ctypes.c_ssize_t),
        ("table", _BytePointer),
        ("hash", ctypes.c_ssize_t),
        ("finger", ctypes.c_ssize_t),
        ("smalltable", ctypes.c_uint8 * (_SMALL_TABLE_SLOT_COUNT * _ENTRY_DTYPE.itemsize)),
    )


_HAS_KNOWN_FIELDS = set.__weakrefoffset__ == object.__basicsize__ + ctypes.sizeof(_SetFields)


class TableLayout(NamedTuple):
    """A hash table without its members. It is valid only for members whose hashes have the digest `hashes_digest`."""

    slot_count: int
    member_slots: np.ndarray
    dummy_slots: np.ndarray
    pop_slot: int
    """The slot at which `pop` starts to search, modulo `slot_count`."""
    hashes_digest: int


def read_layout(value: Any, member_order: Sequence[int]) -> TableLayout | None:
    """Return the layout of the set `value`. `member_order` has, for each member, its position in an iteration.

    Return None if another thread has changed the number of members since that iteration, or if this version of
    CPython has other fields.
    """
    if not _HAS_KNOWN_FIELDS:
        return None
    _, table_bytes = _copy_fields_and_table(fields := _view_fields(value))
    table = np.frombuffer(table_bytes, _ENTRY_DTYPE)
    active_slots = _find_active_slots(table)
    if len(active_slots) != len(member_order):
        return None
    member_slots = active_slots[member_order]
    dummy_slots = np.flatnonzero(table["hash"] == _DUMMY_HASH)
    hashes_digest = xxh3_128_intdigest(table["hash"][member_slots].data)
    return TableLayout(len(table), member_slots, dummy_slots, fields.finger, hashes_digest)


def has_same_hashes(members: Sequence[Any], layout: TableLayout) -> bool:
    """Return whether `members` have the hashes for which `layout` was read. Addresses and hash seeds change hashes."""
    return xxh3_128_intdigest(np.fromiter(map(hash, members), np.intp, len(members)).data) == layout.hashes_digest


def apply_layout(value: Any, members: Sequence[Any], layout: TableLayout) -> None:
    """Rearrange the set `value`, if it holds exactly the objects `members`, with the hashes that `layout` needs.

    The new table is a permutation of the old one's entries, and takes over their references. So reference counts stay
    correct whatever the members' `__hash__` and `__eq__` do, and neither is called.
    """
    if not _HAS_KNOWN_FIELDS:
        return
    fields = _view_fields(value)
    old_field_bytes, old_table_bytes = _copy_fields_and_table(fields)
    entries = _select_entries(np.frombuffer(old_table_bytes, _ENTRY_DTYPE), members)
    if entries is None or xxh3_128_intdigest(entries["hash"].tobytes()) != layout.hashes_digest:
        return
    table = np.zeros(layout.slot_count, _ENTRY_DTYPE)
    table[layout.member_slots] = entries
    table[layout.dummy_slots] = ctypes.c_void_p.in_dll(ctypes.pythonapi, "_PySet_Dummy").value, _DUMMY_HASH

    small_table_address = ctypes.addressof(fields.smalltable)
    new_fields = _SetFields.from_buffer_copy(old_field_bytes)
    old_table_address = ctypes.addressof(new_fields.table.contents)
    new_fields.fill = len(members) + len(layout.dummy_slots)
    new_fields.mask = layout.slot_count - 1
    new_fields.finger = layout.pop_slot
    if layout.slot_count == _SMALL_TABLE_SLOT_COUNT:
        new_table_address, destination = small_table_address, ctypes.addressof(new_fields.smalltable)
    else:
        new_table_address = destination = _allocate_memory(table.nbytes)
        if not destination:
            raise MemoryError(f"cannot allocate {table.nbytes} bytes for the hash table of a set")
    new_fields.table = ctypes.cast(new_table_address, _BytePointer)
    ctypes.memmove(destination, table.ctypes.data, table.nbytes)
    is_replaced = _compare_and_swap(fields, old_field_bytes, old_table_bytes, new_fields)
    unused_address = old_table_address if is_replaced else new_table_address
    if unused_address != small_table_address:
        _free_memory(unused_address)


def _select_entries(table: np.ndarray, members: Sequence[Any]) -> np.ndarray | None:
    """Return the entry of each of `members`, or None unless `table` holds exactly those objects."""
    entries = table[_find_active_slots(table)]
    entries = entries[entries["key"].argsort()]
    addresses = np.fromiter(map(id, members), np.uintp, len(members))
    order = addresses.argsort()
    return entries[order.argsort()] if np.array_equal(entries["key"], addresses[order]) else None


def _find_active_slots(table: np.ndarray) -> np.ndarray:
    return np.flatnonzero((table["key"] != 0) & (table["hash"] != _DUMMY_HASH))


# CPython switches threads, collects garbage and runs signal handlers only at calls and loops. The next two functions
# have neither between their first and last access to the set, so those accesses are atomic.


def _copy_fields_and_table(fields: _SetFields) -> tuple[bytes, bytes]:
    field_bytes = (ctypes.c_char * ctypes.sizeof(fields)).from_buffer(fields)
    return field_bytes.raw, fields.table[: (fields.mask + 1) * _ENTRY_DTYPE.itemsize]


def _compare_and_swap(fields: _SetFields, old_fields: bytes, old_table: bytes, new_fields: _SetFields) -> bool:
    """Assign `new_fields` to `fields`, and return True, unless another thread has changed the set since the copy."""
    field_bytes = (ctypes.c_char * len(old_fields)).from_buffer(fields)
    new_bytes, table_size_bytes = bytes(new_fields), len(old_table)
    if field_bytes.raw == old_fields and fields.table[:table_size_bytes] == old_table:
        field_bytes.raw = new_bytes
        return True
    return False


def _view_fields(value: Any) -> _SetFields:
    return _SetFields.from_address(id(value) + object.__basicsize__)
