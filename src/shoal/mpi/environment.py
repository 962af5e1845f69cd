"""The module-level functions of `MPI` for initialization and inquiry, and the classes that shoal does not support."""

import socket
import threading
import time
from typing import Any

from shoal.mpi import lifetime
from shoal.mpi.comm import COMM_SELF, COMM_WORLD
from shoal.mpi.constants import SUBVERSION, THREAD_MULTIPLE, VERSION
from shoal.mpi.errors import make_unsupported_function
from shoal.mpi.handle import MPIHandle, create_predefined_handle

Wtime = time.perf_counter
Get_processor_name = socket.gethostname
Attach_buffer, Detach_buffer = COMM_SELF.Attach_buffer, COMM_SELF.Detach_buffer
Flush_buffer, Iflush_buffer = COMM_SELF.Flush_buffer, COMM_SELF.Iflush_buffer


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    lifetime.Init()
    return THREAD_MULTIPLE


def Finalize() -> None:
    COMM_SELF._delete_attributes()  # the standard lets a library use delete callbacks as finalization hooks
    COMM_WORLD._delete_attributes()
    lifetime.finalize_rank()


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Is_thread_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Pcontrol(level: int) -> None:
    """Do nothing, because shoal has no MPI profiling interface."""


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def Get_library_version() -> str:
    from importlib.metadata import version  # slow to import

    return f"shoal {version('shoal')}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "shoal", tuple(int(number) for number in Get_library_version().split()[1].split(".")[:3])


class Session(MPIHandle):
    Init = make_unsupported_function("sessions", "use MPI.COMM_WORLD")


SESSION_NULL = create_predefined_handle("SESSION_NULL", Session)

UNSUPPORTED_FUNCTIONS: dict[str, Any] = {
    name: make_unsupported_function(f"MPI.{name}")
    for name in (
        *("Open_port", "Close_port", "Publish_name", "Unpublish_name", "Lookup_name", "Register_datarep"),
        *("Add_error_class", "Add_error_code", "Add_error_string"),
        *("Remove_error_class", "Remove_error_code", "Remove_error_string"),
        *("Get_hw_resource_info", "Get_abi_version", "Get_abi_info", "Get_abi_fortran_info"),
    )
}
