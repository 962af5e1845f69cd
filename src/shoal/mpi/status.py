"""`MPI.Status`: the source, tag and length of a received message."""

from typing import Any, Self

from shoal.mpi.constants import ANY_SOURCE, ANY_TAG, SUCCESS, UNDEFINED
from shoal.mpi.datatypes.datatype import BYTE, Datatype
from shoal.mpi.handle import reject_c_handle


class Status:
    """The `source`, `tag`, `error` and `cancelled` fields of an operation, and `count`, its length in bytes."""

    def __new__(cls, status: "Status | None" = None) -> Self:
        instance = super().__new__(cls)
        instance._reset_fields()
        if status is not None:
            check_status(status)
            vars(instance).update(vars(status))
        return instance

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = source

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = error

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        element_bytes = Datatype._unwrap(datatype, "datatype").typemap.size
        count, remainder = divmod(self.count, element_bytes) if element_bytes else (0, 0)
        return UNDEFINED if remainder else count

    def Get_elements(self, datatype: Datatype) -> int:
        count = Datatype._unwrap(datatype, "datatype").typemap.count_basic_elements(self.count)
        return UNDEFINED if count is None else count

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = Datatype._unwrap(datatype, "datatype").typemap.count_prefix_bytes(count)

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)

    def _reset_fields(self) -> None:
        self.source, self.tag, self.count = ANY_SOURCE, ANY_TAG, 0
        self.cancelled, self.error = False, SUCCESS

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Status):
            return NotImplemented
        field_names = "source", "tag", "error", "count", "cancelled"
        return all(getattr(self, name) == getattr(other, name) for name in field_names)

    py2f = tomemory = reject_c_handle
    f2py = staticmethod(reject_c_handle)


def check_status(status: object) -> None:
    """Validate the argument `status`. A call does this first, so that an invalid call transfers no data."""
    if status is not None and not isinstance(status, Status):
        raise TypeError(f"status must be an MPI.Status or None, not {status!r}")
