"""The shared file pointer: a counter in a window on rank 0, which any rank updates without involving the others."""

import numpy as np

from shoal.mpi.comm import Comm
from shoal.mpi.constants import MODE_NOCHECK
from shoal.mpi.datatypes.op import OPS_BY_NAME, SUM, Op
from shoal.mpi.rma.window import Win


class SharedFilePointer:
    """A position in bytes, undefined until the first `set_position`. Creating and freeing it are collective."""

    def __init__(self, comm: Comm) -> None:
        self._window = Win.Allocate(0 if comm.rank else np.dtype(np.int64).itemsize, comm=comm)
        self._window.Lock_all(MODE_NOCHECK)

    def advance_position(self, size_bytes: int) -> int:
        """Atomically add `size_bytes` to the position, and return its previous value."""
        return self._update_position(size_bytes, SUM)

    def get_position(self) -> int:
        return self.advance_position(0)

    def set_position(self, position: int) -> None:
        self._update_position(position, OPS_BY_NAME["REPLACE"])

    def free(self) -> None:
        self._window.Unlock_all()
        self._window.Free()

    def _update_position(self, operand: int, op: Op) -> int:
        previous = np.empty(1, np.int64)
        self._window.Fetch_and_op(np.array([operand], np.int64), previous, target_rank=0, op=op)
        self._window.Flush(0)
        return int(previous[0])
