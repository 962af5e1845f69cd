"""The Python side of `--record` and `--check-finite`: the methods that `kernels.calls.input_recording` calls.

That compiled code appends an entry for each call to a mapped file. A descriptor holds the fields that repeated calls
share, and a plan holds the precomputed arguments of a call.
"""

import ctypes
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from xxhash import _xxhash  # type: ignore[attr-defined]

from shoal.comm.request import CommRequest
from shoal.core.call import RENDEZVOUS_DETAIL
from shoal.core.dtypes import BYTE, OBJECT
from shoal.core.failure import Failure, FailureKind
from shoal.kernels import layout, native
from shoal.recording.files import RankFiles
from shoal.recording.finite_check import diagnose_non_finite_input
from shoal.recording.float_formats import FLOAT_FORMATS, get_element_dtype
from shoal.recording.record_format import CallDescriptor, GroupDescriptor
from shoal.recording.value_digests import compute_objects_digest, compute_pickles_digest

_OUT_OF_BAND_BUFFER_DETAIL = "a buffer of an object"


class InputRecorder(native.create_python_type(layout.InputRecorderStruct, "recorder_")):  # type: ignore[misc]
    """The one recorder of a process. It writes to `files`, or only checks the inputs if `files` is None."""

    entry_address: int
    digest_address: int

    def __init__(self, files: RankFiles | None, checks_finite: bool) -> None:
        self._files, self.checks_finite = files, checks_finite
        self.is_writing = files is not None
        self._cache = (layout.CachedDescriptor * layout.DESCRIPTOR_CACHE_LENGTH)()
        self.keepalives: dict[int, object] = {}
        self._lock = threading.RLock()
        self.descriptors = ctypes.addressof(self._cache)
        self.hash_function = _find_hash_function()
        self.epoch_offset_ns = time.time_ns() - time.monotonic_ns()

    def cache_descriptor(self, request: CommRequest, key: int, cache_index: int) -> None:
        """Register the descriptor of `request`, and store it under `key` in the compiled code's cache."""
        mode, descriptor_index = _select_recording_mode(request), 0
        if mode != layout.NOT_RECORDED:
            with self._lock_files(request) as files:
                if files:
                    descriptor_index = files.register_call(_describe_group(request.comm), _describe_call(request, mode))
        dtype = get_element_dtype(request.plan.dtype)
        float_format = FLOAT_FORMATS.get(dtype.name)
        float_fields = (float_format.size_bytes, float_format.non_finite_bits) if float_format else ()
        itemsize = max(1, dtype.itemsize)
        min_block_length = math.ceil(layout.MIN_BLOCK_BYTES / itemsize)
        descriptor = layout.CachedDescriptor(key, descriptor_index, mode, itemsize, min_block_length, *float_fields)
        with self._lock:
            self._cache[cache_index] = descriptor
            self.keepalives[cache_index] = request.plan, request.call_site_code

    def compute_value_digest(self, request: CommRequest, address: int, size_bytes: int) -> int | None:
        """Return the digest of the objects that `request` sends, or None if the caller must hash the input's bytes."""
        if not self.is_writing:
            return None
        if request.object_stage:
            return compute_objects_digest(request.outgoing_objects)
        data = ctypes.string_at(address, size_bytes)
        if request.plan.dtype == OBJECT:
            return compute_objects_digest([data])
        return compute_pickles_digest(data, CommRequest.get_call(request))

    def check_finite(self, request: CommRequest, address: int, size_bytes: int) -> None:
        if failure := diagnose_non_finite_input(request, address, size_bytes):
            request.comm.fail_group(failure)

    def extend_files(self, request: CommRequest) -> None:
        """Map the next range of the entry file and of the digest file. If that fails, fail the group of `request`."""
        with self._lock_files(request) as files:
            if files:
                # While the end addresses are 0, other threads find no space, and so do not append to a stale mapping.
                self.entry_end_address = self.digest_end_address = 0
                files.resume_recording()
                entry_window = files.entries.move_window(self.entry_address)
                self.entry_address = entry_window.start
                digest_window = files.block_digests.move_window(self.digest_address)
                self.digest_address, self.digest_end_address = digest_window.start, digest_window.stop
                self.entry_end_address = entry_window.stop

    def close(self) -> None:
        """Mark the record as complete. A later communication call, such as a destructor's, reopens it."""
        with self._lock, suppress(OSError):  # a record with no "end" line is read as a killed rank's record
            if self._files and self.is_writing:
                self.entry_end_address = self.digest_end_address = 0
                self._files.close(self.entry_address, self.digest_address)

    @contextmanager
    def _lock_files(self, request: CommRequest) -> Iterator[RankFiles | None]:
        """Yield the files under the lock. If they cannot be written, stop recording and fail the request's group."""
        try:
            with self._lock:
                yield self._files if self.is_writing else None
        except OSError as error:
            assert self._files
            self.is_writing = False
            rank = request.comm.ranks[request.comm.rank]
            cause = f"rank {rank} cannot write its record in {self._files.paths.entries.parent}: {error.strerror}"
            advice = "Fix that error, or record to another directory. The calls before this one remain readable."
            request.comm.fail_group(Failure(FailureKind.ERROR, [rank], cause, advice))


def _find_hash_function() -> int | None:
    """Return the address of XXH3 in xxhash's C library, whose Python wrapper is slower than hashing a small input."""
    library = ctypes.CDLL(_xxhash.__file__)
    # Only builds for x86-64 have the variant that selects the CPU's widest vectors.
    function = getattr(library, "XXH3_64bits_withSeed_dispatch", None) or library.XXH3_64bits_withSeed
    return ctypes.cast(function, ctypes.c_void_p).value


def _select_recording_mode(request: CommRequest) -> int:
    if request.comm.is_internal:  # the group carries only shoal's own calls
        return layout.NOT_RECORDED
    # An object collective takes several calls. The first records the objects, and the others only transfer bytes.
    # RENDEZVOUS_DETAIL marks shoal's own broadcast of a server address, which differs between runs.
    plan = request.plan
    if request.object_stage and (plan is not request.object_plan or plan.call.detail == RENDEZVOUS_DETAIL):
        return layout.NOT_RECORDED
    if plan.dtype == OBJECT:
        return layout.OBJECTS
    return layout.MAYBE_PICKLE if get_element_dtype(plan.dtype) == BYTE else layout.RAW_BYTES


def _describe_group(comm: Any) -> GroupDescriptor:
    hosts = [tuple([comm.ranks[index] for index in indices]) for indices in comm.owner.group_by_host(comm.ranks)]
    return GroupDescriptor(comm.context, comm.name, tuple(comm.ranks), tuple(hosts))


def _describe_call(request: CommRequest, mode: int) -> CallDescriptor:
    plan = request.plan
    dtype = OBJECT if mode == layout.OBJECTS else get_element_dtype(plan.dtype)
    if request.kind == layout.COLLECTIVE:
        op, root, detail = plan.program_call.op, plan.program_call.root, plan.program_call.detail
    else:
        op = root = None
        detail = _OUT_OF_BAND_BUFFER_DETAIL if layout.PlanStruct.from_buffer_copy(plan).is_internal else ""
    file, line = (request.call_site_code and CommRequest.get_call_site(request)) or ("", 0)
    kind = plan.kind.removesuffix("_up_to")  # "recv_up_to" is a receive that accepts any length
    return CallDescriptor(request.comm.context, kind, dtype.name, dtype.itemsize, op, root, detail, file, line)
