"""Loading UCX's libucp, and ctypes declarations of the functions that shoal calls. Names follow `ucp/api/ucp.h`."""

import ctypes
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_int8, c_size_t, c_ssize_t, c_uint, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from shoal.core.os_errors import suppress_system_errors
from shoal.transport.shm import job_file

SONAME = "libucp.so.0"
MIN_VERSION = (1, 13)

CONNECTION_ERRORS = frozenset({-6, -16, -24, -25, *range(-89, -39)})
"""UCS_ERR_UNREACHABLE, CANCELED, NOT_CONNECTED and CONNECTION_RESET, and the ranges of link and endpoint failures."""
TIMEOUT_ERRORS = frozenset({-20, -80})
"""UCS_ERR_TIMED_OUT and UCS_ERR_ENDPOINT_TIMEOUT."""
FEATURE_TAG, FEATURE_WAKEUP = 1, 16
THREAD_MODE_SERIALIZED = 1
ERR_HANDLING_MODE_PEER = 1
ADDRESS_FLAG_NET_ONLY = 1
EP_CLOSE_FLAG_FORCE = 1
OP_ATTR_FIELD_FLAGS = 16
# The `field_mask` of each structure below, which selects the fields that shoal sets or queries.
PARAMS_MASK = WORKER_PARAMS_MASK = 0b1
WORKER_ATTR_MASK, EP_PARAMS_MASK = 0b110, 0b111

_INSTALL_ADVICE = "pip install libucx-cu12, or for InfiniBand and RoCE your system's UCX"
# By default, loading UCX installs handlers for SIGSEGV and SIGHUP. It also logs each broken connection to stdout.
# Its CUDA modules call cuInit, which fixes CUDA_VISIBLE_DEVICES and breaks fork. shoal passes UCX only host memory.
_LOAD_OPTIONS = {"UCX_HANDLE_ERRORS": "none", "UCX_DEBUG_SIGNO": "0", "UCX_LOG_LEVEL": "fatal", "UCX_MODULES": "^cuda"}
_environment_lock = threading.RLock()


def _define_structure(**fields: Any) -> Any:
    """Define the leading `fields` of a structure. UCX reads only the fields that the first field, a mask, selects."""
    return type("Structure", (ctypes.Structure,), {"_fields_": [*fields.items(), ("padding", c_uint64 * 64)]})


Params = _define_structure(field_mask=c_uint64, features=c_uint64)
WorkerParams = _define_structure(field_mask=c_uint64, thread_mode=c_int)
WorkerAttr = _define_structure(
    field_mask=c_uint64, thread_mode=c_int, address_flags=c_uint32, address=c_void_p, address_length=c_size_t
)
EpParams = _define_structure(field_mask=c_uint64, address=c_char_p, err_mode=c_int, handler=c_void_p, argument=c_size_t)
RequestParam = _define_structure(op_attr_mask=c_uint32, flags=c_uint32)

_POINTER, _STATUS, _STATUS_POINTER = c_void_p, c_int8, c_ssize_t
_PROTOTYPES = {
    "ucs_status_string": (c_char_p, c_int),
    "ucm_vm_munmap": (None, _POINTER, c_size_t),
    "ucp_get_version": (None, _POINTER, _POINTER, _POINTER),
    "ucp_config_read": (_STATUS, c_char_p, c_char_p, _POINTER),
    "ucp_config_modify": (_STATUS, _POINTER, c_char_p, c_char_p),
    "ucp_config_release": (None, _POINTER),
    "ucp_init_version": (_STATUS, c_uint, c_uint, _POINTER, _POINTER, _POINTER),
    "ucp_cleanup": (None, _POINTER),
    "ucp_worker_create": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_worker_destroy": (None, _POINTER),
    "ucp_worker_query": (_STATUS, _POINTER, _POINTER),
    "ucp_worker_release_address": (None, _POINTER, _POINTER),
    "ucp_worker_get_efd": (_STATUS, _POINTER, _POINTER),
    "ucp_worker_arm": (_STATUS, _POINTER),
    "ucp_worker_signal": (_STATUS, _POINTER),
    "ucp_ep_create": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_ep_close_nbx": (_STATUS_POINTER, _POINTER, _POINTER),
    "ucp_tag_send_nbx": (_STATUS_POINTER, _POINTER, _POINTER, c_size_t, c_uint64, _POINTER),
    "ucp_ep_flush_nbx": (_STATUS_POINTER, _POINTER, _POINTER),
    "ucp_request_check_status": (_STATUS, _POINTER),
    "ucp_request_cancel": (None, _POINTER, _POINTER),
    "ucp_request_free": (None, _POINTER),
}


class UcxUnavailableError(RuntimeError):
    """UCX is not installed, or cannot start here."""


@cache
def load() -> ctypes.PyDLL:
    """Load libucp. Its functions keep the GIL: none blocks, and reacquiring it from a busy thread takes 5 ms."""
    for path, mode in _list_library_paths():
        with suppress_system_errors(), suppress(AttributeError), set_default_environment(_LOAD_OPTIONS):
            library = ctypes.PyDLL(path, mode)
            for name, (result_type, *argument_types) in _PROTOTYPES.items():
                function = getattr(library, name)
                function.restype, function.argtypes = result_type, argument_types
            if get_version(library) >= MIN_VERSION:
                # UCX must deregister unmapped memory, but in its `reloc` hook mode it misses munmap calls by ctypes.
                job_file.unmap_listeners.append(library.ucm_vm_munmap)
                return library
    raise UcxUnavailableError(f"UCX {MIN_VERSION[0]}.{MIN_VERSION[1]} or later is not installed: {_INSTALL_ADVICE}")


def get_version(library: ctypes.PyDLL) -> tuple[int, ...]:
    version_fields = c_uint(), c_uint(), c_uint()
    library.ucp_get_version(*map(ctypes.byref, version_fields))
    return tuple(field.value for field in version_fields)


@contextmanager
def set_default_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment `variables` inside this context, except those that the user has set."""
    with _environment_lock:  # ranks may be threads of one process
        added_names = [name for name in variables if name not in os.environ]
        os.environ.update({name: variables[name] for name in added_names})
        try:
            yield
        finally:
            for name in added_names:
                os.environ.pop(name, None)


def _list_library_paths() -> Iterator[tuple[str, int]]:
    """Yield (path, dlopen mode) by priority. A process loads only one UCX, and the libucx wheel lacks InfiniBand."""
    if sys.platform != "linux":
        return
    yield SONAME, os.RTLD_NOLOAD
    yield str(Path(sys.prefix, "lib", SONAME)), os.RTLD_LOCAL  # a conda environment
    yield SONAME, os.RTLD_LOCAL
    wheel_spec = importlib.util.find_spec("libucx")
    for directory in (wheel_spec and wheel_spec.submodule_search_locations) or ():
        yield str(Path(directory, "lib", SONAME)), os.RTLD_LOCAL
