"""Intrusive doubly linked lists and hash tables. Zeroed memory is an empty list or table."""

from shoal.kernels.layout.structures import Embedded, Structure, structure
from shoal.kernels.layout.value_types import Address, StructArray


@structure
class ListNode(Structure):
    next: "ListNode"
    previous: "ListNode"
    list: "LinkedList"  # NULL while the node is in no list
    owner: Address  # of the structure that contains the node


@structure
class LinkedList(Structure):
    first: ListNode
    last: ListNode


@structure
class HashEntry(Structure):
    """A node of a HashTable. Its key matches messages, as in MPI: a group's context ID, a source rank and a tag."""

    node: Embedded[ListNode]
    context: int
    source: int
    tag: int


@structure
class HashTable(Structure):
    """Each bucket is a list in insertion order, so a search finds the oldest entry with a key."""

    buckets: StructArray[LinkedList]
    mask: int  # the number of buckets, minus 1
    count: int  # of entries
