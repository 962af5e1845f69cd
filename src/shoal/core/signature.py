"""The checksum by which ranks verify that they have made the same call, on every transport.

A rank's signature is the sum of a hash of each block that it sends, minus a hash of each block that it receives. The
terms of a sender and a receiver that agree cancel, so the signatures of matching calls add up to zero modulo 2**64,
uneven counts included. Mismatched calls sum to zero with a probability of about 2**-64.

`mix_hash` and `sum_block_hashes` also run as compiled code on unsigned 64-bit integers, so keep them Numba-compatible.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

from shoal.core.call import Call

MASK = 2**64 - 1
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # from SplitMix64


def mix_hash(digest: int, value: int) -> int:
    """Return the hash `digest` combined with the 64-bit `value`."""
    bits = (digest ^ value) * _FIRST_MULTIPLIER & MASK
    bits = (bits ^ bits >> 32) * _SECOND_MULTIPLIER & MASK
    return bits ^ bits >> 29


def sum_block_hashes(seed: int, rank: int, size: int, send_counts: Sequence[int], recv_counts: Sequence[int]) -> int:
    """Return the signature of `rank` in a group of `size`, where `seed` is from `compute_seed`."""
    total = seed ^ seed  # zero, and unsigned when compiled
    for peer in range(size):
        if peer != rank:
            total += mix_hash(mix_hash(seed, rank << 32 | peer), send_counts[peer])
            total -= mix_hash(mix_hash(seed, peer << 32 | rank), recv_counts[peer])
    return total & MASK


def compute_seed(call: Call) -> int:
    """Hash the fields of `call` that must be equal on every rank. A rejected call's error text is excluded."""
    detail = "" if call.kind == "rejection" else call.detail
    text = f"{call.kind} {call.dtype.name} {call.op} {call.root} {detail}"
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


@lru_cache(1024)
def compute_signature(call: Call, rank: int) -> int:
    """Return the signature of `call` on group rank `rank`, from 0 to 2**64 - 1."""
    return sum_block_hashes(compute_seed(call), rank, len(call.send_counts), call.send_counts, call.recv_counts)
