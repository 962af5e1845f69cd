"""The type map of `Create_darray`: one process's elements of an array that is distributed over a process grid."""

import math

import numpy as np

from shoal.mpi import constants
from shoal.mpi.constants import DISTRIBUTE_DFLT_DARG, ERR_ARG, ORDER_C
from shoal.mpi.datatypes.typemap import TypeMap
from shoal.mpi.errors import MPIError


def create_darray_typemap(
    element_typemap: TypeMap,
    size: int,
    rank: int,
    gsizes: list[int],
    distribs: list[int],
    dargs: list[int],
    psizes: list[int],
    order: int,
) -> TypeMap:
    """Return the type map for the arguments of `Create_darray`. Its extent is that of the complete array."""
    if not len(gsizes) == len(distribs) == len(dargs) == len(psizes):
        raise ValueError(f"gsizes={gsizes}, distribs={distribs}, dargs={dargs} and psizes={psizes} differ in length")
    if not gsizes or min(gsizes) < 0:
        raise MPIError(ERR_ARG, f"gsizes is {gsizes}, expected at least one length, and none negative")
    if min(psizes) < 1 or math.prod(psizes) != size or not 0 <= rank < size:
        raise MPIError(ERR_ARG, f"psizes={psizes} is not a grid of size={size} processes that contains rank={rank}")
    coordinates = np.unravel_index(rank, psizes)  # The process grid is row-major, whatever the `order` of the array.
    axes = list(zip(gsizes, distribs, dargs, psizes, coordinates, strict=True))
    typemap = element_typemap
    for length, distribution, darg, process_count, coordinate in sort_axes(axes, order):
        block_length = _compute_block_length(length, distribution, darg, process_count)
        starts = np.arange(coordinate * block_length, length, process_count * block_length)
        blocks = typemap.repeat(np.minimum(block_length, length - starts).tolist(), starts * typemap.extent)
        typemap = blocks.resize(0, length * typemap.extent)
    return typemap


def sort_axes[T](axes: list[T], order: int) -> list[T]:
    """Return `axes` from the innermost to the outermost, for an array in the memory order `order`."""
    if order not in (ORDER_C, constants.ORDER_FORTRAN):
        raise MPIError(ERR_ARG, f"order is {order}, expected MPI.ORDER_C or MPI.ORDER_FORTRAN")
    return axes[::-1] if order == ORDER_C else axes


def _compute_block_length(length: int, distribution: int, darg: int, process_count: int) -> int:
    """Return the block length of the block-cyclic distribution that is equivalent to `distribution` on one axis."""
    if distribution == constants.DISTRIBUTE_CYCLIC:
        min_length = 1
    elif distribution == constants.DISTRIBUTE_BLOCK:
        min_length = max(1, -(-length // process_count))
    elif distribution == constants.DISTRIBUTE_NONE and process_count == 1:
        return max(1, length)
    else:
        raise MPIError(
            ERR_ARG,
            f"distribs has {distribution} for an axis of {process_count} processes, expected MPI.DISTRIBUTE_BLOCK, "
            "MPI.DISTRIBUTE_CYCLIC, or with one process MPI.DISTRIBUTE_NONE",
        )
    if darg != DISTRIBUTE_DFLT_DARG and darg < min_length:
        raise MPIError(ERR_ARG, f"dargs has {darg} for an axis of {length} elements, expected at least {min_length}")
    return min_length if darg == DISTRIBUTE_DFLT_DARG else darg
