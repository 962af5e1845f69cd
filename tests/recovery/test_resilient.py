"""`shoal.resilient` and `shoal.steps` in jobs whose ranks are killed."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import types
from datetime import timedelta
from functools import partial

import numpy as np
import psutil
import pytest

import shoal
from shoal.recovery import quiescence
from shoal.recovery.reachability import can_reach_function
from tests.support.assertions import (
    LONG_TIMEOUT_SECONDS,
    SHORT_TIMEOUT_SECONDS,
    assert_faulty_ranks,
    catch_exception,
    set_attribute,
)

KILLED_EXIT_CODE = -signal.SIGKILL
RANK_COUNT, STEP_COUNT = 3, 12


def assign_rank(context, *killed_ranks, max_replacements=100):
    """Set RANK. Process `RANK_COUNT + index` waits for process `killed_ranks[index]` to exit, and takes its rank."""
    rank = context.rank
    if rank >= RANK_COUNT:
        context.wait_for_exit(killed_ranks[rank - RANK_COUNT])
    while rank >= RANK_COUNT:
        rank = killed_ranks[rank - RANK_COUNT]
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANK_COUNT), SHOAL_RESPAWN=str(max_replacements))


def run_program(on_event=lambda event, world: None, recovery_timeout=LONG_TIMEOUT_SECONDS):
    """Return a result that depends on every step of every rank.

    `on_event(event, world)` is called with "before" ahead of the loop, with each step index, and with "after".
    `recovery_timeout` is the timeout of `shoal.init` after a rank's death.
    """
    timeouts = iter([LONG_TIMEOUT_SECONDS])

    @shoal.resilient
    def run_steps():
        world = shoal.init(next(timeouts, recovery_timeout))
        value, rng = np.zeros(1), np.random.default_rng(world.rank)
        on_event("before", world)
        for step in shoal.steps(STEP_COUNT, value, rng, {"world": world}):
            on_event(step, world)
            value += world.all_reduce(value / 7 + rng.random()) * (1 + world.rank)
        on_event("after", world)
        return value[0], step

    return run_steps()


def compute_expected_results():
    values, rngs = np.zeros(RANK_COUNT), [np.random.default_rng(rank) for rank in range(RANK_COUNT)]
    for _ in range(STEP_COUNT):
        total = sum(value / 7 + rng.random() for value, rng in zip(values, rngs, strict=True))
        values += total * np.arange(1, RANK_COUNT + 1)
    return [(value, STEP_COUNT - 1) for value in values]


def create_kill_hook(context, killed_ranks, kill_event):
    """Return an `on_event` for `run_program` that kills the processes `killed_ranks`, all before any recovery."""
    must_synchronize = len(killed_ranks) > 1 and context.rank < RANK_COUNT

    def on_event(event, world):
        nonlocal must_synchronize
        if event != kill_event:
            return
        if must_synchronize:
            world.agree(True)
        if context.rank in killed_ranks:
            context.kill_process()
        if must_synchronize:
            must_synchronize = False
            context.wait_for_exit(*killed_ranks)

    return on_event


@pytest.mark.parametrize("killed_rank", [0, 2])
@pytest.mark.parametrize("kill_event", ["before", 0, 7, "after"])
def test_a_death_at_any_point_does_not_change_the_result(run_job, killed_rank, kill_event):
    def run_rank(context):
        assign_rank(context, killed_rank)
        return run_program(create_kill_hook(context, [killed_rank], kill_event))

    *results, replacement_result = run_job(RANK_COUNT + 1, run_rank)
    assert results[killed_rank] == KILLED_EXIT_CODE
    results[killed_rank] = replacement_result
    assert results == compute_expected_results()


@pytest.mark.parametrize(("killed_ranks", "lost_ranks"), [((0, 1), (0,)), ((0, 1, 2), (0, 1, 2))])
def test_every_rank_raises_when_a_rank_and_its_backup_rank_both_die(run_job, killed_ranks, lost_ranks):
    def run_rank(context):
        assign_rank(context, *killed_ranks)
        return catch_exception(run_program, create_kill_hook(context, killed_ranks, kill_event=5))

    errors = run_job(RANK_COUNT + len(killed_ranks), run_rank)[len(killed_ranks) :]
    assert_faulty_ranks(errors, shoal.RankDied, *lost_ranks)
    assert all("every copy" in str(error) for error in errors)


def test_every_rank_raises_when_no_replacement_joins(run_job):
    def run_rank(context):
        assign_rank(context)
        return catch_exception(
            run_program, create_kill_hook(context, [0], kill_event=5), recovery_timeout=SHORT_TIMEOUT_SECONDS
        )

    errors = run_job(RANK_COUNT, run_rank)[1:]
    assert_faulty_ranks(errors, shoal.RankDied, 0)
    assert all("no replacement came" in str(error) for error in errors)


def test_recovery_stops_at_the_maximum_number_of_replacements(run_job):
    def run_rank(context):
        assign_rank(context, 0, max_replacements=1)
        killed_rank, kill_step = (0, 3) if context.rank == 0 else (RANK_COUNT, 9)
        return catch_exception(run_program, create_kill_hook(context, [killed_rank], kill_step))

    errors = run_job(RANK_COUNT + 1, run_rank)[1:RANK_COUNT]
    assert_faulty_ranks(errors, shoal.RankDied, 0)
    assert all("no more than 1" in error.__notes__[0] for error in errors)


def test_a_replacement_on_another_host_is_rejected(run_job):
    def run_rank(context):
        assign_rank(context, 0)
        os.environ["SHOAL_SHARED_MEMORY"] = str(int(context.rank < RANK_COUNT))
        return catch_exception(run_program, create_kill_hook(context, [0], kill_event=5))

    errors = run_job(RANK_COUNT + 1, run_rank)[1:]
    assert_faulty_ranks(errors, shoal.Error, 0)
    assert all("another host" in str(error) for error in errors)


@pytest.mark.parametrize("kill_event", [5, "after"])
def test_an_exception_on_one_rank_raises_rank_died_on_the_others(run_job, kill_event):
    def run_rank(context):
        def on_event(event, world):
            if (event, context.rank) == (kill_event, 0):
                with world:
                    raise ZeroDivisionError

        assign_rank(context)
        return catch_exception(run_program, on_event)

    first_error, *other_errors = run_job(RANK_COUNT, run_rank)
    assert isinstance(first_error, ZeroDivisionError)
    assert_faulty_ranks(other_errors, shoal.RankDied, 0)


def test_a_rank_may_exit_normally_before_the_others_return(run_job):
    def run_rank(context):
        assign_rank(context)
        return run_program(lambda event, _: sys.exit() if (event, context.rank) == ("after", 0) else None)

    assert run_job(RANK_COUNT, run_rank) == [0, *compute_expected_results()[1:]]


def test_a_group_from_outside_the_function_is_rejected(run_job):
    def run_rank(context):
        assign_rank(context)
        context.world = shoal.init(LONG_TIMEOUT_SECONDS, rank=context.rank, size=RANK_COUNT)
        return catch_exception(run_program)

    assert all("outside the resilient function" in str(error) for error in run_job(RANK_COUNT, run_rank))


def test_a_second_resilient_call_returns_the_same_result(run_job):
    def run_rank(context):
        assign_rank(context)
        return run_program(), run_program()

    assert run_job(RANK_COUNT, run_rank) == [(result, result) for result in compute_expected_results()]


@pytest.mark.parametrize("pending_call", ["send", "receive"])
def test_a_message_that_spans_a_step_is_rejected(run_job, pending_call):
    def run_rank(context):
        def on_event(event, world):
            if event == 0 and pending_call == "send" and context.rank == 0:
                world.send(np.ones(1), 1)
            elif event == 0 and pending_call == "receive":
                context.pending_request = world.irecv(np.ones(1), 0)

        assign_rank(context)
        set_attribute(quiescence, "MAX_POLL_COUNT", 2)
        return catch_exception(run_program, on_event)

    assert all("at the start of step 1" in str(error) for error in run_job(RANK_COUNT, run_rank))


def test_state_that_cannot_be_saved_or_a_second_loop_is_rejected_immediately(run_job):
    def run_rank(context):
        @shoal.resilient
        def run_steps(*loops):
            with shoal.init(LONG_TIMEOUT_SECONDS):
                for state in loops:
                    for _ in shoal.steps(1, state):
                        executed_states.append(state)

        executed_states = []
        os.environ["SHOAL_RESPAWN"] = "1"
        errors = (
            catch_exception(run_steps, {"items": (item for item in "ab")}),
            catch_exception(run_steps, {}, []),
            catch_exception(shoal.steps, 1),
        )
        return [str(error) for error in errors], executed_states

    [(errors, executed_states)] = run_job(1, run_rank)
    assert executed_states == [{}]
    assert errors[0].startswith('shoal.steps cannot capture state["items"], an object of class generator')
    assert "only one shoal.steps" in errors[1] and "@shoal.resilient" in errors[2]


def test_without_respawn_resilient_and_steps_have_no_effect(monkeypatch):
    monkeypatch.delenv("SHOAL_RESPAWN", raising=False)
    assert shoal.resilient(lambda step_count: shoal.steps(step_count, {"lock": threading.Lock()}))(3) == range(3)


@pytest.mark.parametrize("state", [1, 0.5, iter([]), frozenset(), "text", timedelta(1), assign_rank])
def test_immutable_values_iterators_and_functions_are_rejected_as_state(state):
    with pytest.raises(TypeError, match=type(state).__name__):
        shoal.steps(1, state)


def test_recoveries_leak_no_descriptor_thread_or_mapping(run_job):
    replacement_count = 8

    def run_rank(context):
        def on_event(event, world):
            if event == 6 and world.rank == 0 and context.rank < RANK_COUNT + replacement_count - 1:
                context.kill_process()
            if event == "before":
                time.sleep(0.02)  # Let the threads of the closed job exit.
                process = psutil.Process()
                job_mappings = [
                    mapping for mapping in process.memory_maps(grouped=False) if "shoal-job" in mapping.path
                ]
                resource_counts.append((process.num_fds(), process.num_threads(), len(job_mappings)))

        resource_counts = []
        assign_rank(context, 0, *range(RANK_COUNT, RANK_COUNT + replacement_count - 1))
        return run_program(on_event), resource_counts

    result, resource_counts = run_job(RANK_COUNT + replacement_count, run_rank)[1]
    assert result == compute_expected_results()[1] and len(resource_counts) == replacement_count + 1
    assert (np.min(resource_counts[-3:], axis=0) <= np.max(resource_counts[:3], axis=0)).all(), resource_counts


def run_script(directory, source, *options):
    (script := directory / "program.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "shoal", "run", "-n", "2", "--respawn", "2", *options, script]
    return subprocess.run(command, capture_output=True, text=True, timeout=LONG_TIMEOUT_SECONDS)


def test_a_replacement_exits_with_no_frozen_objects(tmp_path):
    """Objects frozen by `gc.freeze` are never collected, so extensions report them as leaks."""
    source = """
        import gc, os, time, shoal

        class Reporter:
            def __del__(self, write=os.write, get_frozen_count=gc.get_freeze_count):
                write(1, b"%d " % (get_frozen_count() > 10_000))

        @shoal.resilient
        def run_steps():
            with shoal.init():
                for step in shoal.steps(3):
                    time.sleep(0.2)  # The idle replacement process imports the ranks' modules and calls gc.freeze.

        run_steps()
        shoal.reporter = Reporter()
    """
    result = run_script(tmp_path, source, "--inject-failure", "2")
    assert (result.returncode, result.stdout.split()) == (0, ["0", "0"]), result.stderr
    assert "rank 1 is killed at step 2" in result.stderr and result.stderr.count("is replaced") == 1


def test_a_replacement_iterates_over_a_set_of_strings_in_the_same_order(tmp_path, monkeypatch):
    source = """
        import shoal

        @shoal.resilient
        def run_steps():
            words, history = set("abcdefghijklmnop"), []
            with shoal.init():
                for step in shoal.steps(8, words, history):
                    words.add(f"word {step}")
                    history.append((words.pop(), *words))

        run_steps()
    """
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    result = run_script(tmp_path, source, "--inject-failure", "6")
    assert result.returncode == 0 and "is replaced" in result.stderr, result.stderr


def test_a_function_without_steps_is_not_called_again_after_a_death(tmp_path):
    source = """
        import os, shoal

        @shoal.resilient
        def train():
            with shoal.init() as world:
                print("started", flush=True)
                world.barrier()
                if world.rank == 1:
                    os.kill(os.getpid(), 9)
                world.barrier()

        train()
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout.split()) == (1, ["started"] * 2)
    assert result.stderr.count("RankDied: rank 1 died, and train has not called shoal.steps") == 2, result.stderr


def test_steps_is_found_through_the_functions_and_classes_of_the_program():
    class Trainer:
        def fit(self):
            return run_program()

    def import_locally():
        from shoal import steps

        return steps

    for call in (
        partial(lambda: Trainer().fit()),
        partial(Trainer().fit),
        partial(import_locally),
        partial(id, run_program),
    ):
        assert can_reach_function(call, shoal.steps)
    assert not can_reach_function(partial(lambda options: shoal.init() and np.ones(options.count)), shoal.steps)


@pytest.mark.parametrize("expression", ["program.train.run()", "Trainer.fit()", "Trainer().batches"])
def test_steps_is_found_through_submodules_aliases_and_descriptors(monkeypatch, expression):
    package, module = types.ModuleType("program"), types.ModuleType("program.train")
    package.train = module
    monkeypatch.setitem(sys.modules, module.__name__, module)
    source = """
        import shoal as alias
        def run(): return alias.steps(1)
        class Trainer:
            {}
    """
    member = "fit = staticmethod(run)" if "fit" in expression else "batches = property(run)"
    exec(textwrap.dedent(source.format(member)), vars(module))
    main_function = eval(f"lambda: {expression}", {"__name__": "main", "program": package, "Trainer": module.Trainer})
    assert can_reach_function(partial(main_function), shoal.steps)


def test_an_injected_failure_past_the_last_step_is_rejected(run_job):
    def run_rank(context):
        assign_rank(context)
        os.environ["SHOAL_INJECT_FAILURE"] = str(STEP_COUNT)
        return catch_exception(run_program)

    assert all(f"expected less than the {STEP_COUNT} steps" in str(error) for error in run_job(RANK_COUNT, run_rank))
