"""`shoal.resilient`, which retries a function after a rank's death, and `shoal.steps`, which resumes its loop."""

import functools
import gc
import logging
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shoal.core import environment
from shoal.core.errors import format_ranks
from shoal.core.failure import Failure, FailureKind
from shoal.health import interruption
from shoal.launch import standby
from shoal.recovery.attempt import Attempt, RunProgress
from shoal.recovery.batches import get_loader_ids
from shoal.recovery.reachability import can_reach_function
from shoal.recovery.snapshots import SnapshotStore
from shoal.recovery.state.graph import check_root
from shoal.recovery.state.process_state import load_process_state, save_process_state
from shoal.recovery.state.traversal import Scope
from shoal.runtime.launcher_log import get_launcher_rank, open_launcher_log
from shoal.runtime.process import runtime
from shoal.runtime.stores import Store

log = logging.getLogger("shoal")
_active_attempts: list[Attempt | None] = []
"""The running attempt (call of a resilient function), if any. The item is None if recovery is disabled for the call."""
_returned_function_names: list[str] = []
"""The names of the resilient functions that have returned."""


def resilient[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Return a wrapper with which every rank calls `function` again if a rank is killed, until all return.

    `function` must create its groups and its state, and loop over `shoal.steps`. Unless `shoal run --respawn` or
    SHOAL_RESPAWN enables replacement processes, `function` is called once, with no recovery.

    The wrapper passes on the arguments, the result and the exceptions of `function`. It raises `RuntimeError` if a
    group was created before the call, and `RankDied` if a death cannot be recovered: the rank raised or exited by
    itself, its snapshot was lost, no replacement joined, or `function` does not use `shoal.steps`.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # Ray and `shoal.spawn` pickle `wrapper` by value, so `wrapper` must not refer to this module's variables.
        return _call_resilient(functools.partial(function, *args, **kwargs))

    return wrapper


def steps(n: int, *state: object, unverified: Sequence[object] = ()) -> Iterable[int]:
    """Iterate like `range(n)`. After a rank's death, restore `state` in place from a snapshot, and resume there.

    `state` must reach every object that the steps modify. A snapshot has all reachable objects, and the global random
    generators of Python, NumPy and torch. If replayed steps produce a different state, every rank raises
    `ReplayMismatch`. The objects in the list `unverified`, such as timings, are restored but not compared.
    Every rank must run the same steps.

    Raise `TypeError` for state that cannot be captured, such as a bare number or an iterator, and `RuntimeError` if
    recovery is enabled but the caller is not inside a `shoal.resilient` function.
    """
    n = operator.index(n)
    if not isinstance(unverified, list | tuple):
        raise TypeError(f"unverified is an object of class {type(unverified).__qualname__}, expected a list of objects")
    for root in (*state, *unverified):
        check_root(root)
    if _active_attempts and (attempt := _active_attempts[0]):
        return attempt.create_step_iterator(n, _create_scope(state, unverified, sys._getframe(1).f_locals))
    if not _active_attempts and environment.get_count("SHOAL_RESPAWN"):
        raise RuntimeError("shoal.steps can recover only inside a function that is decorated with @shoal.resilient")
    return range(n)


def _create_scope(state: Sequence[object], unverified: Sequence[object], variables: Mapping[str, object]) -> Scope:
    """Return the objects to capture for `steps`. Errors name each after its entry in the caller's `variables`."""
    variable_names = {id(value): name for name, value in reversed(list(variables.items()))}
    root_names = [
        variable_names.get(id(root), f"{parameter}[{index}]")
        for parameter, roots in (("state", state), ("unverified", unverified))
        for index, root in enumerate(roots)
    ]
    loader_ids, local_ids = get_loader_ids(), variable_names.keys()
    return Scope(state, unverified, root_names, local_ids, is_excluded=lambda value: id(value) in loader_ids)


def _call_resilient[T](call: functools.partial[T]) -> T:
    max_replacements = environment.get_count("SHOAL_RESPAWN")
    if _active_attempts or not max_replacements:
        return call()
    has_groups = any(group.size > 1 for group in runtime.list_groups())
    if _returned_function_names and (has_groups or get_launcher_rank() is not None):
        return _call_without_recovery(call)
    if has_groups:
        raise RuntimeError("a group was created outside the resilient function, so a replacement could not join it")
    result = _retry_until_done(call, max_replacements)
    _returned_function_names.append(_get_function_name(call))
    return result


def _retry_until_done[T](call: functools.partial[T], max_replacements: int) -> T:
    standby.post_imports(stage="called")  # The process that forks replacements preloads this rank's modules.
    snapshots = SnapshotStore()
    initial_process_state, initial_excepthook = save_process_state(), sys.excepthook
    death: Failure | None = None
    progress = RunProgress(open_launcher_log() or Store())
    uses_steps = progress.has_started() or can_reach_function(call, steps)
    rank = get_launcher_rank()
    # A replacement process reports the missing loop itself, because possibly no other rank has survived to do so.
    if not uses_steps and rank is not None and progress.has_predecessor(rank):
        raise _describe_missing_steps(call, [rank]).to_error()
    while True:
        with interruption.enable_recovery(), Attempt(snapshots) as attempt:
            _active_attempts.append(attempt)
            try:
                with interruption.allow_interruption():
                    result = call()
                    attempt.wait_for_all_ranks()
                return result
            except Exception as error:
                previous_death, death = death, attempt.find_rank_death(error)
                if not death:
                    if previous_death and not attempt.has_joined:
                        _check_replacement_joined(previous_death, error)
                    raise
                if snapshots.replacement_count >= max_replacements:
                    error.add_note(f"--respawn or SHOAL_RESPAWN allows no more than {max_replacements} replacements.")
                    raise
                uses_steps |= attempt.has_reached_steps
                if not uses_steps and attempt.has_joined:
                    failure = _describe_missing_steps(call, death.ranks)
                    raise failure.add_details(f"First {death.cause}.").to_error() from error
                if not snapshots.has_started and attempt.has_joined:
                    log.warning("%s starts again, as %s before the first step", _get_function_name(call), death.cause)
                attempt.abort_groups(death)
            finally:
                _active_attempts.clear()
        log.info("recovering, as %s", death.cause)
        gc.collect()  # Free the previous attempt's model before the next attempt creates one.
        load_process_state(initial_process_state)  # The random generators must match those of the replacement process.
        sys.excepthook = initial_excepthook  # Each init_process_group wraps the hook, so wrappers would accumulate.


def _call_without_recovery[T](call: Callable[[], T]) -> T:
    function_name = _returned_function_names[0]
    log.warning("recovery is disabled, because a replacement would call %s, which has returned", function_name)
    _active_attempts.append(None)
    try:
        return call()
    finally:
        _active_attempts.clear()


def _check_replacement_joined(death: Failure, error: Exception) -> None:
    """Raise `RankDied` if the rendezvous error `error` names one of `death.ranks`, so no replacement has joined."""
    failure = Failure.from_error(error)
    if not failure or not (ranks := sorted(set(failure.ranks) & set(death.ranks))):
        return
    cause = f"{format_ranks(ranks)} died, and no replacement came"
    advice = "Raise --respawn, or have another process join with that rank before the timeout."
    details = [f"First {death.cause}.", f"Then {failure.cause}."]
    raise Failure(FailureKind.RANK_DIED, ranks, cause, advice, details).to_error() from None


def _describe_missing_steps(call: functools.partial[Any], ranks: Sequence[int]) -> Failure:
    name = _get_function_name(call)
    cause = f"{format_ranks(ranks)} died, and {name} has not called shoal.steps, so there is no snapshot"
    advice = "Write the training loop over shoal.steps, or start the job again from a checkpoint."
    return Failure(FailureKind.RANK_DIED, ranks, cause, advice, ["Calling it again would discard its progress."])


def _get_function_name(call: functools.partial[Any]) -> str:
    return getattr(call.func, "__name__", "a resilient function")
