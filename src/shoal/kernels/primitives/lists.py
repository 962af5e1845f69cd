"""Operations on intrusive doubly linked lists and hash tables. The caller provides the mutual exclusion.

A table's key is a message envelope: the group's context ID, the source rank and the tag.
"""

import ctypes
from typing import cast

from shoal.kernels.layout import NULL, Address, HashEntry, HashTable, LinkedList, ListNode, StructArray, Structure
from shoal.kernels.primitives.hashing import mix_words
from shoal.kernels.toolchain.declarations import external, kernel

BUCKET_BYTES = ctypes.sizeof(LinkedList)
INITIAL_BUCKET_COUNT = 256


@external
def calloc(count: int, size_bytes: int) -> Address: ...
@external
def free(address: Address) -> None: ...


@kernel
def get_first_owner(items: LinkedList) -> Address:
    """Return the address of the structure that contains the first node of `items`, or NULL if the list is empty."""
    return items.first.owner if items.first else NULL


@kernel
def insert_node(items: LinkedList, node: ListNode, owner: Structure, successor: ListNode) -> None:
    """Insert `node`, which is a field of `owner`, before `successor` in `items`. A NULL `successor` appends."""
    previous = successor.previous if successor else items.last
    node.next, node.previous, node.list, node.owner = successor, previous, items, cast(Address, owner)
    if previous:
        previous.next = node
    else:
        items.first = node
    if successor:
        successor.previous = node
    else:
        items.last = node


@kernel
def remove_node(node: ListNode) -> None:
    """Remove `node` from its list, if it is in one."""
    if not node.list:
        return
    if node.previous:
        node.previous.next = node.next
    else:
        node.list.first = node.next
    if node.next:
        node.next.previous = node.previous
    else:
        node.list.last = node.previous
    node.list = NULL


@kernel
def find_bucket(table: HashTable, context: int, source: int, tag: int) -> LinkedList:
    return table.buckets[mix_words(mix_words(context, source), tag) & table.mask]


@kernel
def try_grow_table(table: HashTable) -> bool:
    """Allocate the buckets of `table`, or double their count. Return False, with no exception, if out of memory."""
    old_buckets = table.buckets
    old_count = table.mask + 1 if old_buckets else 0
    new_count = max(INITIAL_BUCKET_COUNT, 2 * old_count)
    new_buckets = calloc(new_count, BUCKET_BYTES)
    if not new_buckets:
        return False
    table.buckets, table.mask = cast(StructArray[LinkedList], new_buckets), new_count - 1
    for index in range(old_count):
        node = old_buckets[index].first
        while node:
            entry, next_node = cast(HashEntry, node), node.next
            bucket = find_bucket(table, entry.context, entry.source, entry.tag)
            insert_node(bucket, node, cast(Structure, node.owner), NULL)
            node = next_node
    free(cast(Address, old_buckets))
    return True


@kernel
def insert_entry(table: HashTable, entry: HashEntry, owner: Structure, context: int, source: int, tag: int) -> None:
    """Insert `entry`, a field of `owner`, with the key `(context, source, tag)`. `table` must have buckets."""
    if table.count == table.mask + 1:
        try_grow_table(table)  # a failure only makes the table slower
    table.count += 1
    entry.context, entry.source, entry.tag = context, source, tag
    insert_node(find_bucket(table, context, source, tag), entry.node, owner, NULL)


@kernel
def remove_entry(table: HashTable, entry: HashEntry) -> None:
    table.count -= 1
    remove_node(entry.node)


@kernel
def find_entry_owner(table: HashTable, context: int, source: int, tag: int) -> Address:
    """Return the address of the owner of the oldest entry with the key `(context, source, tag)`, or NULL."""
    if not table.count:
        return NULL
    node = find_bucket(table, context, source, tag).first
    while node:
        entry = cast(HashEntry, node)
        if entry.tag == tag and entry.source == source and entry.context == context:
            return node.owner
        node = node.next
    return NULL
