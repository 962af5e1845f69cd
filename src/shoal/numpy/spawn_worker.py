"""The program of each rank of `shoal.spawn`. It loads the function, calls it, and writes the result to a file."""

import mmap
import os
import pickle
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, Any, Self

import cloudpickle

from shoal.core.errors import Error
from shoal.core.threads import start_thread
from shoal.launch.tracker import GRACE_SECONDS
from shoal.numpy.module_finder import ParentModuleFinder

is_loading_task = False
"""True while this rank unpickles its function, which imports the modules that the function refers to."""


@dataclass(frozen=True)
class RaisedException:
    """An exception that a rank raised, in a form that can always be pickled."""

    raise_time: float
    is_secondary: bool
    """Whether the exception's chain has a `shoal.Error`, in which case the root cause may be on another rank."""
    summary: str
    traceback: str
    pickled_exception: bytes | None

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        raise_time = time.monotonic()
        pickled_exception = None
        with suppress(Exception):
            pickled_exception = cloudpickle.dumps(error)
        chain: list[BaseException] = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
            chain.append(cause)
        return cls(
            raise_time=raise_time,
            is_secondary=any(isinstance(exception, Error) for exception in chain),
            summary="".join(traceback.format_exception_only(error)).strip(),
            traceback="".join(traceback.format_exception(error)).rstrip(),
            pickled_exception=pickled_exception,
        )


def run_task(task_descriptor: int, *result_descriptors: int) -> None:
    """Run the task. Pickle None and then the result to this rank's result file, or else only a `RaisedException`."""
    from shoal.numpy.init import init  # this import loads the kernels, which the parent process does not need

    rank = int(os.environ["RANK"])
    with ExitStack() as exit_stack:
        try:
            function, args, timeout = _load_task(task_descriptor)
            world = exit_stack.enter_context(init(timeout=timeout))
            _save_result(function(world, *args), rank, result_descriptors[rank])
            exit_stack.close()
        except SystemExit:  # the parent raises `RankDied` instead, because `SystemExit` would end it silently
            start_thread("exit timer", _exit_after_grace_period)
            raise
        except BaseException as error:
            # Take the timestamp before the group closes, so that it precedes any error that closing causes in a peer.
            raised = RaisedException.from_exception(error)
            start_thread("exit timer", _exit_after_grace_period)
            with _overwrite_file(result_descriptors[rank]) as result_file:
                pickle.dump(raised, result_file)
            exit_stack.close()  # inside the handler, so that the peers' errors quote this exception
            raise SystemExit(1) from None


def _overwrite_file(descriptor: int) -> IO[bytes]:
    """Empty the file, and return a new buffer for it: one whose flush has failed would retry that flush at a seek."""
    os.ftruncate(descriptor, 0)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return os.fdopen(descriptor, "wb", closefd=False)


def _load_task(descriptor: int) -> Any:
    """Return `(function, args, timeout)`, the file's second pickle. The first has the parent's module paths."""
    global is_loading_task
    is_loading_task = True
    try:
        # Every rank has inherited `descriptor`, so `read` would advance the file offset of the others too.
        with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as task_file:
            sys.meta_path.append(ParentModuleFinder(pickle.load(task_file)))
            return pickle.load(task_file)
    finally:
        is_loading_task = False


def _save_result(result: object, rank: int, descriptor: int) -> None:
    try:
        with _overwrite_file(descriptor) as result_file:
            pickle.dump(None, result_file)
            cloudpickle.dump(result, result_file)
    except OSError as error:
        error.add_note("spawn passes results through a temporary file. Set TMPDIR to a directory with enough space.")
        raise
    except Exception as error:
        raise TypeError(f"the result of rank {rank} cannot be pickled: {error}") from error


def _exit_after_grace_period() -> None:
    """Exit even if the program has left a thread running. The parent detects a failure only when the rank exits."""
    time.sleep(GRACE_SECONDS)
    os._exit(1)
