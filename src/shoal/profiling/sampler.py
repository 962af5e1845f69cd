"""Sampling where a rank's thread spends time: in which functions, in the garbage collector, or waiting for a CPU.

A background thread takes the samples. It sends no signal and runs no Python code on the program's threads, so it
interrupts no system call, and is invisible to debuggers and tracers.
"""

import ctypes
import gc
import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType

import numpy as np

from shoal.core.threads import join_thread, start_thread
from shoal.health import call_sites
from shoal.kernels import native
from shoal.profiling.rank_profile import RankProfile, Stack, StackFrame

INITIAL_INTERVAL_NS, INTERVAL_NS = 2_300_000, 9_700_000  # not round, to avoid aliasing with a periodic program
INITIAL_SAMPLE_COUNT = 500  # samples at the initial interval, so that a short job has enough
MAX_STACK_COUNT = 4096
MAX_PROGRAM_DEPTH, MAX_LIBRARY_DEPTH = 16, 48  # frames per sample in the user's program, and in libraries
type _Frames = tuple[tuple[CodeType, int], ...]
"""Code objects and line numbers, outermost first."""
type _Sample = tuple[_Frames, _Frames]
"""The program's frames and the library frames."""

# Whether the sampler waits for the GIL, and whether `Py_AddPendingCall` has queued `yield_gil_to_sampler`.
_gil_handoff_flags = (ctypes.c_int64 * 2)()


class Sampler:
    """Sample the thread that constructs this object, until `stop_sampling` is called."""

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()
        self._duration_ns: Counter[_Sample] = Counter()
        self._starved_ns: Counter[_Sample] = Counter()  # the time spent runnable but waiting for a CPU
        self._run_queue_clock = _RunQueueClock()
        self._gc_time_ns = np.zeros(1, np.int64)
        self._gc_callback = partial(native.get_function("time_garbage_collection"), self._gc_time_ns)
        gc.callbacks.append(self._gc_callback)
        self._is_stopping = False
        self._thread: threading.Thread | None = None
        with suppress(RuntimeError):  # if no thread can start, profile without stack samples
            self._thread = start_thread("sampler", self._collect_samples)

    def stop_sampling(self, profile: RankProfile) -> None:
        """Stop sampling, and add the results to `profile`."""
        self._is_stopping = True
        join_thread(self._thread)
        self._run_queue_clock.close()
        with suppress(ValueError):  # the program may have cleared the list
            gc.callbacks.remove(self._gc_callback)
        profile.garbage_collection_ns = max(0, int(self._gc_time_ns[0]))
        for sample, duration_ns in self._duration_ns.items():
            stack = _build_stack(sample)
            profile.duration_ns_by_stack[stack] = profile.duration_ns_by_stack.get(stack, 0) + duration_ns
            profile.starved_ns_by_stack[stack] = profile.starved_ns_by_stack.get(stack, 0) + self._starved_ns[sample]

    def _collect_samples(self) -> None:
        """Weight each sample by the time since the previous one, as native code that holds the GIL delays samples."""
        callback_address = native.load_entry_points()["yield_gil_to_sampler"]
        flags_address = ctypes.addressof(_gil_handoff_flags)
        wait_for_sample = partial(native.get_function("wait_for_sample"), flags_address, callback_address)
        sample_count = 0
        previous_ns, previous_queued_ns = time.monotonic_ns(), self._run_queue_clock.read_ns()
        while not self._is_stopping:
            wait_for_sample(INITIAL_INTERVAL_NS if sample_count < INITIAL_SAMPLE_COUNT else INTERVAL_NS)
            sample = _sample_frames(sys._current_frames().get(self._thread_id))
            now_ns, queued_ns = time.monotonic_ns(), self._run_queue_clock.read_ns()
            self._add_sample(sample, now_ns - previous_ns, queued_ns - previous_queued_ns)
            previous_ns, previous_queued_ns = now_ns, queued_ns
            sample_count += 1

    def _add_sample(self, sample: _Sample, duration_ns: int, starved_ns: int) -> None:
        """Add `sample`. After MAX_STACK_COUNT stacks, omit library frames. After twice as many, drop new stacks."""
        if sample not in self._duration_ns and len(self._duration_ns) >= MAX_STACK_COUNT:
            program_frames, _ = sample
            sample = program_frames, ()
        if sample in self._duration_ns or len(self._duration_ns) < 2 * MAX_STACK_COUNT:
            self._duration_ns[sample] += duration_ns
            self._starved_ns[sample] += max(0, min(duration_ns, starved_ns))


def _sample_frames(frame: FrameType | None) -> _Sample:
    """Return the program's frames from `frame` outward, and the library frames that the innermost of them has called.

    The frames that started `__main__` are omitted, since they differ in a process that replaces a failed rank.
    """
    program_frames: list[tuple[CodeType, int]] = []
    library_frames: list[tuple[CodeType, int]] = []
    while frame and len(program_frames) < MAX_PROGRAM_DEPTH:
        code = frame.f_code
        if not call_sites.library_file_cache[code.co_filename]:
            program_frames.append((code, frame.f_lineno or 0))
        elif not program_frames:
            library_frames.append((code, frame.f_lineno or 0))
        if code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            break
        frame = frame.f_back
    return tuple(reversed(program_frames)), tuple(reversed(library_frames[-MAX_LIBRARY_DEPTH:]))


def _build_stack(sample: _Sample) -> Stack:
    program, library = sample
    return Stack(
        tuple(StackFrame(code.co_name, code.co_filename, line) for code, line in program),
        tuple(StackFrame(code.co_qualname, code.co_filename, line) for code, line in library),
    )


class _RunQueueClock:
    """The time for which the constructing thread has been runnable without a CPU, where Linux reports it."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        with suppress(OSError):
            self._descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            # `os.pread` would release the GIL, and the sampler would have to reacquire it.
            prototype = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int, ctypes.c_char_p, *[ctypes.c_ssize_t] * 2)
            self._pread = prototype(("pread", ctypes.CDLL(None)))

    def read_ns(self) -> int:
        """Return the thread's total time in the run queue, or 0 if it is not reported."""
        buffer = ctypes.create_string_buffer(128)
        if self._descriptor is None or self._pread(self._descriptor, buffer, len(buffer) - 1, 0) <= 0:
            return 0
        _running_ns, queued_ns, *_ = buffer.value.split()
        return int(queued_ns)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
