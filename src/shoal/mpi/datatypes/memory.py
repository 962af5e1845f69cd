"""Byte views of objects that export memory, `MPI.buffer`, and MPI's functions on addresses."""

import ctypes
import enum
import math
import operator
import os
from typing import Any, Self

import numpy as np

from shoal.core.memory_views import ExternalMemory, get_address
from shoal.mpi.errors import PUBLIC_MODULE_NAME, REAL_MPI_ADVICE

BYTE_DTYPE = np.dtype(np.uint8)
EMPTY_BYTES = np.empty(0, BYTE_DTYPE)

_HOST_ONLY_ERROR = f"shoal.MPI supports only host memory: copy the array to the host first, or {REAL_MPI_ADVICE}"
_PICKLE_ADVICE = "to send objects, use a lower-case method, such as send or bcast"
_DLPACK_HOST_DEVICES = (1, 3, 11, 13)  # kDLCPU, kDLCUDAHost, kDLROCMHost, kDLCUDAManaged
# NumPy's `dtype.kind` for each (code, lanes) of a DLDataType.
_DLPACK_KINDS = {(0, 1): "i", (1, 1): "u", (2, 1): "f", (2, 2): "c", (5, 1): "c", (6, 1): "b"}
_DLPACK_READ_ONLY = 1  # DLPACK_FLAG_BITMASK_READ_ONLY
_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


class _TensorMemory(ExternalMemory):
    """The memory of the DLPack exporter `tensor`, from which `get_allocation_bounds` reads a torch tensor's storage."""

    tensor: Any


def get_bytes_and_type_code(value: Any, writable: bool) -> tuple[np.ndarray, str]:
    """Return a flat byte view of the contiguous buffer `value`, in memory order, and its elements' type code."""
    if isinstance(value, np.ndarray):
        array, dtype = value, value.dtype
        if dtype.hasobject:
            raise TypeError(f"an array of dtype={dtype} contains objects, and is not a buffer: {_PICKLE_ADVICE}")
        if not array.flags.c_contiguous:
            if not array.flags.f_contiguous:
                raise ValueError("ndarray is not contiguous: pass a copy, or describe it with a derived datatype")
            array = array.T
        memory = np.ndarray(array.nbytes, BYTE_DTYPE, array)
        code = dtype.char if dtype.isnative else dtype.str
    elif value is None:
        return EMPTY_BYTES, "B"
    else:
        memory, code = _import_buffer(value)
    if writable and not memory.flags.writeable:
        error_type = ValueError if isinstance(value, np.ndarray) else BufferError
        raise error_type(f"this {type(value).__name__} is read-only, but the call writes to it")
    return memory, code


def get_allocation_bounds(memory: np.ndarray) -> tuple[int, int] | None:
    """Return the start and end addresses of the allocation that contains `memory`, or None if they are unknown."""
    owner: Any = memory
    while isinstance(owner, np.ndarray | memoryview):
        parent = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if parent is None:
            break
        owner = parent
    if isinstance(owner, _TensorMemory):
        owner = owner.tensor
    if hasattr(owner, "untyped_storage"):  # a torch tensor
        storage = owner.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    try:
        return np.lib.array_utils.byte_bounds(owner if isinstance(owner, np.ndarray) else np.asarray(memoryview(owner)))
    except (TypeError, ValueError):
        return None


def _import_buffer(value: Any) -> tuple[np.ndarray, str]:
    try:
        view = memoryview(value)
    except TypeError:
        if hasattr(value, "__dlpack__"):
            return _import_dlpack(value)
        if hasattr(value, "__cuda_array_interface__"):
            return _import_cuda_array(value)
        raise TypeError(f"expecting a buffer, such as an array, not {type(value).__name__}: {_PICKLE_ADVICE}") from None
    if not view.contiguous:
        raise BufferError(f"this {type(value).__name__} is not contiguous")
    memory = np.frombuffer(view if view.c_contiguous else np.asarray(view).T, BYTE_DTYPE)
    return memory, view.format.lstrip("@=" + ("<" if np.little_endian else ">"))


def _import_dlpack(value: Any) -> tuple[np.ndarray, str]:
    """Import `value` without NumPy, which rejects long doubles and bfloat16 and makes pre-1.0 tensors read-only."""
    device_type, _ = value.__dlpack_device__()
    if device_type not in _DLPACK_HOST_DEVICES:
        raise BufferError(_HOST_ONLY_ERROR)
    try:
        capsule = value.__dlpack__(max_version=(1, 0))  # an unconsumed capsule owns the tensor
    except TypeError:  # the exporter predates DLPack 1.0
        capsule = value.__dlpack__()
    if _get_capsule_name(capsule) == b"dltensor":
        tensor = _DLTensor.from_address(_get_capsule_pointer(capsule, b"dltensor"))
        is_writable = True
    else:
        managed = _DLManagedTensorVersioned.from_address(_get_capsule_pointer(capsule, b"dltensor_versioned"))
        tensor, is_writable = managed.dl_tensor, not managed.flags & _DLPACK_READ_ONLY
    shape, itemsize = tensor.shape[: tensor.ndim], tensor.bits * tensor.lanes // 8
    if tensor.strides:
        _check_contiguous(value, shape, tensor.strides[: tensor.ndim], itemsize=1)  # DLPack strides count elements
    memory = _TensorMemory((tensor.data or 0) + tensor.byte_offset, math.prod(shape) * itemsize, is_writable, capsule)
    memory.tensor = value
    type_code = f"{_DLPACK_KINDS.get((tensor.code, tensor.lanes), 'V')}{itemsize}"
    return np.asarray(memory) if tensor.data else EMPTY_BYTES, type_code


def _import_cuda_array(value: Any) -> tuple[np.ndarray, str]:
    """Import managed or pinned memory. The interface omits the memory type, so test whether the host can read it."""
    interface = value.__cuda_array_interface__
    address, is_readonly = interface["data"]
    dtype, shape = np.dtype(interface["typestr"]), interface["shape"]
    if interface.get("strides"):
        _check_contiguous(value, shape, interface["strides"], dtype.itemsize)
    memory = create_byte_view(address, math.prod(shape) * dtype.itemsize, not is_readonly, value)
    read_descriptor, write_descriptor = os.pipe()
    try:
        os.write(write_descriptor, memory[:1].data)  # fails with EFAULT where a load would crash the process
    except OSError:
        raise BufferError(_HOST_ONLY_ERROR) from None
    finally:
        os.close(read_descriptor)
        os.close(write_descriptor)
    return memory, dtype.char if dtype.isnative else dtype.str


def _check_contiguous(value: Any, shape: Any, strides: Any, itemsize: int) -> None:
    expected_stride = itemsize
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected_stride and 0 not in shape:
            raise BufferError(f"this {type(value).__name__} is not contiguous")
        expected_stride *= length


def create_byte_view(address: int, nbytes: int, writable: bool, owner: object = None) -> np.ndarray:
    return np.asarray(ExternalMemory(address, nbytes, writable, owner)) if address or nbytes else EMPTY_BYTES


class buffer(np.ndarray):
    """A byte view of the exporter `self.obj`. It is an ndarray, so compiled code reads it without calling Python."""

    __module__ = PUBLIC_MODULE_NAME
    format = "B"
    obj: Any = None

    def __new__(cls, buf: Any = None, /) -> Self:
        view = get_bytes_and_type_code(buf, writable=False)[0].view(cls)
        view.obj = buf
        return view

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        return cls((np.zeros if clear else np.empty)(nbytes, BYTE_DTYPE))

    @classmethod
    def frombuffer(cls, obj: Any, readonly: bool = False) -> Self:
        get_bytes_and_type_code(obj, writable=not readonly)  # raises if `obj` is read-only
        return cls(obj).toreadonly() if readonly else cls(obj)

    @classmethod
    def fromaddress(cls, address: int, nbytes: int, readonly: bool = False) -> Self:
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"address={address} and nbytes={nbytes} do not describe a valid buffer")
        return create_byte_view(operator.index(address), nbytes, writable=not readonly).view(cls)

    @property
    def address(self) -> int:
        return get_address(self) if self.size else 0

    @property
    def readonly(self) -> bool:
        return not self.flags.writeable

    def cast(self, format: str, shape: Any = None) -> memoryview:
        view: Any = self.data
        return view.cast(format) if shape is None else view.cast(format, shape)

    def toreadonly(self) -> Self:
        view = self.view()
        view.obj, view.flags.writeable = self.obj, False
        return view

    def release(self) -> None:
        """Drop the reference to `obj`. The memory is freed with its last view."""
        self.obj = None

    def __getitem__(self, item: Any) -> Any:
        result = super().__getitem__(item)
        return int(result) if isinstance(result, np.uint8) else result

    def __setitem__(self, item: Any, value: Any) -> None:
        if isinstance(value, int | np.integer):
            self.view(np.ndarray)[item] = value
        else:  # unlike NumPy, a memoryview does not broadcast a single byte
            self.data[item] = get_bytes_and_type_code(value, writable=False)[0].data

    def __bool__(self) -> bool:
        return self.size > 0

    __eq__, __ne__ = object.__eq__, object.__ne__  # by identity, as in mpi4py


class BottomType(enum.IntEnum):
    BOTTOM = 0


class InPlaceType(enum.IntEnum):
    IN_PLACE = 1


class BufferAutomaticType(enum.IntEnum):
    BUFFER_AUTOMATIC = 2


BOTTOM, IN_PLACE, BUFFER_AUTOMATIC = BottomType.BOTTOM, InPlaceType.IN_PLACE, BufferAutomaticType.BUFFER_AUTOMATIC


def Get_address(location: Any) -> int:
    if location is None or location is BOTTOM:
        return 0
    return get_address(get_bytes_and_type_code(location, writable=False)[0])


def Aint_add(base: int, disp: int) -> int:
    return base + disp


def Aint_diff(addr1: int, addr2: int) -> int:
    return addr1 - addr2


def Alloc_mem(size: int, info: Any = None) -> buffer:
    return buffer.allocate(size)


def Free_mem(mem: buffer) -> None:
    mem.release()
