"""shoal's implementation of mpi4py 4's `MPI` module. Importing it, or reading a rank or a size, does not communicate.

mpi4py's reference documents the parameters and results of these names. shoal adds the following:

- A dead, stalled or deadlocked rank, or a mismatched collective, raises an `Exception` that is also a `shoal.Error`.
  Its attribute `ranks` is the tuple of the faulty global ranks. SHOAL_TIMEOUT sets the timeout in seconds.
- An unsupported feature raises an `Exception` that is also a `NotImplementedError`, and names the alternative.
- `get_vendor()` returns "shoal" and shoal's version.
"""

import sys
import types
import typing

from shoal.mpi import environment, handle, lifetime, private_api
from shoal.mpi.comm import (
    COMM_NULL,
    COMM_SELF,
    COMM_WORLD,
    ERRHANDLER_NULL,
    ERRORS_ABORT,
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    Cartcomm,
    Comm,
    Distgraphcomm,
    Errhandler,
    Graphcomm,
    Intercomm,
    Intracomm,
    Topocomm,
)
from shoal.mpi.communicator.group import GROUP_EMPTY, GROUP_NULL, Group
from shoal.mpi.communicator.topology import Compute_dims
from shoal.mpi.constants import *
from shoal.mpi.datatypes import datatype, op
from shoal.mpi.datatypes.memory import (
    BOTTOM,
    BUFFER_AUTOMATIC,
    IN_PLACE,
    Aint_add,
    Aint_diff,
    Alloc_mem,
    BottomType,
    BufferAutomaticType,
    Free_mem,
    Get_address,
    InPlaceType,
    buffer,
)
from shoal.mpi.datatypes.op import OP_NULL, Op
from shoal.mpi.datatypes.pickling import Pickle, pickle
from shoal.mpi.environment import (
    SESSION_NULL,
    Attach_buffer,
    Detach_buffer,
    Finalize,
    Flush_buffer,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Iflush_buffer,
    Init_thread,
    Is_thread_main,
    Pcontrol,
    Query_thread,
    Session,
    Wtick,
    Wtime,
    get_vendor,
)
from shoal.mpi.errors import Get_error_class, Get_error_string
from shoal.mpi.errors import MPIError as Exception
from shoal.mpi.info import INFO_ENV, INFO_NULL, Info
from shoal.mpi.io.file import FILE_NULL, File
from shoal.mpi.lifetime import Init, Is_finalized, Is_initialized
from shoal.mpi.point_to_point.message import MESSAGE_NO_PROC, MESSAGE_NULL, Message
from shoal.mpi.request import REQUEST_NULL, Grequest, Prequest, Request
from shoal.mpi.rma.window import WIN_NULL, Win
from shoal.mpi.status import Status

memory = buffer
globals().update(datatype.DATATYPES_BY_NAME | op.OPS_BY_NAME | environment.UNSUPPORTED_FUNCTIONS)

# These names are private in mpi4py, but mpi4py's own modules and many libraries use them.
_typedict = datatype.DATATYPES_BY_CODE
_typecode, _typealign = datatype.get_type_code, datatype.get_alignment
_comm_lock, _comm_lock_table = private_api.get_lock, private_api.get_lock_table
_commctx_intra, _commctx_inter = private_api.get_private_intracomm, private_api.get_private_intercomm
_set_abort_status = lifetime.set_abort_status
_addressof = _handleof = _sizeof = handle.reject_c_handle


def __getattr__(name: str) -> typing.Any:
    """Reject the import of a compiled extension of mpi4py, which would treat these objects as C structures and crash.

    During its import, such an extension looks up mpi4py's C API or classes, starting with `Datatype`. The innermost
    Python frame is then importlib's `_call_with_frames_removed`. `Datatype` is not a global, so that this hook runs.
    """
    if name == "Datatype" and sys._getframe(1).f_code.co_name != "_call_with_frames_removed":
        return datatype.Datatype
    if name in ("Datatype", "__pyx_capi__"):
        handle.reject_c_handle()
    raise AttributeError(f"module 'shoal.MPI' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), "Datatype"]


__all__ = [
    name for name in __dir__() if not name.startswith("_") and not isinstance(globals().get(name), types.ModuleType)
]

if getattr(sys.modules.get("mpi4py.rc"), "initialize", True):
    Init()
