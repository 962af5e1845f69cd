"""`shoal.spawn`: running a function on local ranks, and collecting its results."""

import operator
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from tempfile import TemporaryFile
from typing import IO, Any

import cloudpickle

from shoal.core.errors import RankDied
from shoal.launch.output import OutputSink
from shoal.launch.plans import JobSpec, RankProgram
from shoal.launch.ranks import run_ranks
from shoal.launch.tracker import FailurePolicy, RankExit
from shoal.numpy import module_finder, spawn_worker
from shoal.runtime import descriptors, real_mpi4py

# A worker first copies the parent's `sys.path`, because shoal itself may be importable only through that path.
_WORKER_SOURCE = "import sys; sys.path[:] = {path!r}; from shoal.numpy.spawn_worker import run_task; run_task(*{fds!r})"


def spawn[T](fn: Callable[..., T], n: int, *, args: Iterable[Any] = (), timeout: float | None = None) -> list[T]:
    """Run `fn(world, *args)` on `n` new local processes, and return the results in rank order.

    `world` is the `Group` of those processes. `fn` may be a lambda or come from a notebook, and a script needs no
    `__main__` guard. `timeout` limits each wait for a peer, in seconds. The default is SHOAL_TIMEOUT, or else 1800.

    Raise `ValueError` if `n` is below 1, and `TypeError` if `fn`, `args` or a result cannot be pickled.
    If ranks fail, this raises the root cause: the earliest exception, with the rank and its traceback in a note, or
    `shoal.RankDied` for a rank that exited without returning or raising.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if operator.index(n) < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    if spawn_worker.is_loading_task:
        raise RuntimeError(
            "a module calls shoal.spawn as it is imported, and each rank imports it to find its function.\n"
            "  Move the call into a function, or under `if __name__ == '__main__':`."
        )
    try:
        pickled_task = cloudpickle.dumps((fn, tuple(args), timeout))
    except Exception as error:
        raise TypeError(f"fn and args cannot be pickled for the ranks: {error}") from error

    descriptors.open_standard_descriptors()
    descriptors.raise_descriptor_limit(n)
    with ExitStack() as stack:
        # Unlike a pipe, a file never blocks its writer. These files are unlinked, so nothing remains after SIGKILL.
        task_file, *result_files = files = [stack.enter_context(TemporaryFile()) for _ in range(n + 1)]
        pickle.dump(module_finder.locate_loaded_modules(), task_file)
        task_file.write(pickled_task)
        task_file.flush()
        pass_fds = [file.fileno() for file in files]
        source = _WORKER_SOURCE.format(path=[real_mpi4py.SHIM_DIRECTORY, *map(str, sys.path)], fds=pass_fds)
        sink = OutputSink()
        exits = run_ranks(JobSpec([RankProgram([sys.executable, "-c", source])] * n, pass_fds), sink, FailurePolicy())
        for output_error in sink.list_errors():
            warnings.warn(f"the ranks' {output_error}", RuntimeWarning, stacklevel=2)
        if (root_cause := _find_root_cause(exits, result_files)) is not None:
            raise root_cause
        return [_load_result(rank, file) for rank, file in enumerate(result_files)]


def _find_root_cause(exits: list[RankExit], result_files: Sequence[IO[bytes]]) -> BaseException | None:
    """Return the earliest failure that no other rank caused, or None. Seek each file to its rank's result."""
    # A failure's sort key is (whether the launcher killed its rank, whether another rank may have caused it, its time).
    failures: list[tuple[tuple[bool, bool, float], BaseException]] = []
    for rank_exit in exits:
        file = result_files[rank_exit.rank]  # holds a pickled `RaisedException`, or a pickled None and then the result
        file.seek(0)
        raised, has_returned = None, False
        with suppress(EOFError, pickle.UnpicklingError):
            raised = pickle.load(file)
            has_returned = rank_exit.code == 0
        if raised is not None:
            failures.append(((False, raised.is_secondary, raised.raise_time), _load_exception(rank_exit.rank, raised)))
        elif not has_returned:
            advice = "It raised no exception. Look for a call to exit, a native crash or the out-of-memory killer."
            error = RankDied(f"{rank_exit} during shoal.spawn\n  {advice}", [rank_exit.rank])
            failures.append(((rank_exit.is_forced, False, rank_exit.exit_time), error))
    return min(failures, key=operator.itemgetter(0))[1] if failures else None


def _load_exception(rank: int, raised: spawn_worker.RaisedException) -> BaseException:
    error: BaseException = RuntimeError(f"rank {rank} raised an exception that cannot be pickled: {raised.summary}")
    if raised.pickled_exception is not None:
        with suppress(Exception):
            error = pickle.loads(raised.pickled_exception)
    error.add_note(f"Raised on rank {rank}:\n{raised.traceback}")
    return error


def _load_result(rank: int, file: IO[bytes]) -> Any:
    try:
        return pickle.load(file)
    except Exception as error:
        raise TypeError(f"the result of rank {rank} cannot be unpickled: {error}") from error
