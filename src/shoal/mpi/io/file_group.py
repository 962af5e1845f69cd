"""The collective part of a file's calls: after each one, the ranks agree on whether it has failed on any of them."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from shoal.comm import objects
from shoal.comm.communicator import Communicator
from shoal.comm.request import raise_if_exception
from shoal.core.call import Steps
from shoal.core.dtypes import BYTE
from shoal.core.errors import format_ranks
from shoal.mpi.constants import ERR_ARG
from shoal.mpi.errors import Get_error_string, MPIError
from shoal.mpi.io.aggregation import DeferredWrite, WriteAggregator

_RECORD = struct.Struct("8x4q")  # A word whose first byte is 1 if the rank has failed, then its `WriteSummary`.
_SUCCESS_RECORD, _FAILURE_RECORD = bytes(_RECORD.size), b"\1".ljust(_RECORD.size, b"\0")


class FileGroup:
    """The ranks that have opened a file, on a dedicated communicator.

    Each call has a `name`, on which the ranks must agree. A call's *outcome* is its result or its exception. Steps (a
    generator of collectives) return the outcome, because raising an exception there would fail the communicator.
    """

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        comm.is_internal = True
        self.aggregator: WriteAggregator | None = None
        self._success_records = _SUCCESS_RECORD * comm.size
        all_gather = comm.builder.all_gather(BYTE, _RECORD.size, (_RECORD.size,) * comm.size)
        self._get_record_all_gather = lru_cache(16)(lambda name: all_gather._replace(detail=name))

    def run_steps(self, steps: Steps[Any]) -> Any:
        """Run `steps`, which return an outcome. Return its result, or raise its exception."""
        return raise_if_exception(self.comm.run_steps(steps))

    def call_on_all(self, name: str, function: Callable[[], Any]) -> Any:
        """Return `function()` after every rank has called its `function`. If any raises, every rank raises."""
        try:
            outcome = function()
        except Exception as error:
            outcome = error
        return self.run_steps(self.complete_call(name, outcome))

    def call_on_root(self, name: str, function: Callable[[], Any]) -> None:
        """Call `function()` on rank 0 only, and make every rank wait for it. If it raises, every rank raises."""
        self.call_on_all(name, function if self.comm.rank == 0 else lambda: None)

    def synchronize(self, name: str) -> None:
        """Wait until every rank has entered the call `name`."""
        self.run_steps(self.complete_call(name, outcome=None))

    def complete_call(self, name: str, outcome: Any, deferred_write: DeferredWrite | None = None) -> Steps[Any]:
        """Aggregate and write each rank's `deferred_write`. Return `outcome`, or an exception if any rank failed."""
        if isinstance(outcome, Exception):
            record = _FAILURE_RECORD
        else:
            record = _RECORD.pack(*deferred_write.get_summary()) if deferred_write else _SUCCESS_RECORD
        records = bytearray(self._success_records)
        yield self._get_record_all_gather(name), record, records
        if records == self._success_records:
            return outcome
        if any(records[:: _RECORD.size]):
            return (yield from self._share_errors(name, outcome))
        assert self.aggregator
        summaries = list(_RECORD.iter_unpack(records))
        error = yield from self.aggregator.write(deferred_write or DeferredWrite(), summaries)
        return (yield from self.complete_call(name, outcome if error is None else error))

    def _share_errors(self, name: str, outcome: Any) -> Steps[Exception]:
        """Return this rank's exception, or else one with the error class and message from the lowest failed rank."""
        report = None
        if isinstance(outcome, MPIError):
            report = outcome.Get_error_class(), str(outcome).removeprefix(f"{Get_error_string(outcome.error_code)}: ")
        elif isinstance(outcome, Exception):
            report = ERR_ARG, f"{type(outcome).__name__}: {outcome}"
        reports = yield from objects.make_all_gather_steps(self.comm.builder, report, f"the errors of {name}")
        failed_ranks = tuple(rank for rank, report in zip(self.comm.ranks, reports, strict=True) if report)
        if isinstance(outcome, Exception):
            error = outcome
        else:
            error_class, message = next(filter(None, reports))
            error = MPIError(error_class, f"{name} failed on {format_ranks(failed_ranks)}: {message}")
        if isinstance(error, MPIError):
            error.ranks = failed_ranks
        return error
