"""The hash functions of `core.signature`, compiled for unsigned words, since signed overflow is undefined in Numba."""

from types import FunctionType

import numpy as np
from numba import types

from shoal.core import signature
from shoal.kernels.layout import WordArray
from shoal.kernels.toolchain.declarations import declare_kernel, get_address, kernel
from shoal.kernels.toolchain.intrinsics import I64, declare_intrinsic

_UNSIGNED, _UNSIGNED_ARRAY = types.uint64, types.CPointer(types.uint64)
_mix_hash = declare_kernel(signature.mix_hash, _UNSIGNED(_UNSIGNED, _UNSIGNED))
_sum_block_hashes = declare_kernel(
    FunctionType(signature.sum_block_hashes.__code__, vars(signature) | {"mix_hash": _mix_hash}),
    _UNSIGNED(_UNSIGNED, _UNSIGNED, _UNSIGNED, _UNSIGNED_ARRAY, _UNSIGNED_ARRAY),
)
_cast_to_unsigned_array = declare_intrinsic(
    1, _UNSIGNED_ARRAY, lambda builder, base: builder.inttoptr(base, I64.as_pointer())
)


@kernel
def mix_words(digest: int, value: int) -> int:
    """Return the hash `digest`, updated with `value`."""
    return _mix_hash(np.uint64(digest), np.uint64(value))


@kernel
def start_digest(value: int) -> int:
    """Return a hash of `value`, to pass unmodified as the `digest` of `mix_words`.

    `mix_words` starts with `digest ^ value`, so if neither were a hash, all pairs with the same XOR would collide.
    """
    return mix_words(1, value)


@kernel
def compute_signature(seed: int, rank: int, size: int, counts: WordArray[int]) -> int:
    """Return the checksum by which `size` ranks compare their calls.

    `seed` hashes the arguments that must be equal on every rank. `counts` has `size` send, then `size` receive counts.
    """
    send_counts, recv_counts = _cast_to_unsigned_array(counts), _cast_to_unsigned_array(get_address(counts[size]))
    return _sum_block_hashes(np.uint64(seed), np.uint64(rank), np.uint64(size), send_counts, recv_counts)
