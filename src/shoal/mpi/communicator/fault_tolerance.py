"""The methods of `MPI.Comm` that let surviving ranks continue, as in User Level Failure Mitigation (ULFM)."""

import ctypes
import operator
from typing import Self

from shoal.mpi.communicator.comm_handle import CommHandle
from shoal.mpi.communicator.context import CommContext
from shoal.mpi.communicator.group import Group
from shoal.mpi.errors import make_unsupported_error, make_unsupported_function
from shoal.runtime.membership import fault_tolerance

FLAG_BITS = 32  # the flag of `Agree` is a C int


class FaultToleranceMethods(CommHandle):
    def Revoke(self) -> None:
        for context in (self._context, *filter(CommContext.is_attached, self._context.persistent_duplicates)):
            fault_tolerance.revoke(context.get_communicator())

    def Is_revoked(self) -> bool:
        """Return True after any failure, which ends all of the communicator's calls as a revocation does."""
        return self._context.get_communicator().get_failure() is not None

    def Get_failed(self) -> Group:
        """Return the group of crashed ranks. A later call returns the same ranks first, and then any new ones."""
        context = self._context
        context.failed_ranks.update(dict.fromkeys(fault_tolerance.find_crashed_ranks(context.get_communicator())))
        return Group._from_process_ids(context.get_process_ids(context.failed_ranks))

    def Ack_failed(self, num_to_ack: int | None = None) -> int:
        context, failed_count = self._context, self.Get_failed().size
        count = failed_count if num_to_ack is None else min(failed_count, num_to_ack)
        context.acknowledged_count = max(context.acknowledged_count, count)
        return context.acknowledged_count

    def Agree(self, flag: int) -> int:
        """Return the bitwise AND of `flag` over the survivors. An unacknowledged failure raises on all ranks."""
        context = self._get_intracomm_context("Agree")
        comm = context.get_communicator()
        # Set bit FLAG_BITS + r if this rank has acknowledged the failure of rank r. After the AND, those bits give the
        # failures that every rank has acknowledged.
        acknowledged_ranks = list(context.failed_ranks)[: context.acknowledged_count]
        local_mask = sum(1 << rank for rank in acknowledged_ranks)
        outcome = fault_tolerance.agree(comm, (local_mask << FLAG_BITS) | ctypes.c_uint32(operator.index(flag)).value)
        agreed_mask = outcome.flag >> FLAG_BITS
        context.failed_ranks.update(dict.fromkeys(outcome.exited_ranks))
        if unacknowledged_ranks := [rank for rank in outcome.exited_ranks if not agreed_mask & (1 << rank)]:
            raise comm.make_error(fault_tolerance.diagnose_exit(comm, unacknowledged_ranks), None)
        return ctypes.c_int32(outcome.flag).value

    def Shrink(self) -> Self:
        context = self._get_intracomm_context("Shrink")
        comm = fault_tolerance.shrink(context.get_communicator())
        survivor_context = CommContext(context.get_process_ids(comm.ranks))
        survivor_context.errhandler = context.errhandler
        survivor_context.attach(comm)
        return self._wrap_child(survivor_context)  # type: ignore[attr-defined]

    Iagree = Ishrink = make_unsupported_function("Iagree and Ishrink", "call Agree or Shrink")

    def _get_intracomm_context(self, method_name: str) -> CommContext:
        if self._context.is_inter:
            raise make_unsupported_error(f"{method_name} on an intercommunicator", "call Merge before any failure")
        return self._context
