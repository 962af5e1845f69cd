"""Random programs whose steps nest, alias, view, transpose, rebind and write to their state."""

import os
import random
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal.recovery.snapshot_schedule import FIRST_INTERVAL_STEPS
from tests.recovery.replay import assert_recovers
from tests.support.assertions import LONG_TIMEOUT_SECONDS

RANK_COUNT, STEP_COUNT = 2, 14
JOB_COUNT = max(4, settings.default.max_examples // 25)
SEEDS = st.integers(0, 2**32)


def list_containers(root):
    """Return each mutable container under `root` once, and each array, in a repeatable order."""
    containers, arrays, pending, visited = [], [], [root], set()
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited.add(id(value))
        value = vars(value) if isinstance(value, SimpleNamespace) else value
        if isinstance(value, dict | list | deque):
            containers.append(value)
        if isinstance(value, dict | list | deque | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif hasattr(value, "shape"):
            arrays.append(value)
    return containers, arrays


def create_value(rng, containers, arrays, wrap_array):
    action = rng.choice(["array", "array", "view", "copy", "alias", "container", "scalar"])
    if action == "view" and arrays:
        array = rng.choice(arrays)
        return rng.choice([array[1:], array[:, ::2], array.T, array[:]])
    if action == "copy" and arrays:
        return rng.choice(arrays) / 3
    if action == "alias":
        return rng.choice(containers + arrays)
    if action == "container":
        item = create_value(rng, containers, arrays, wrap_array)
        return rng.choice([{"item": item}, [item], deque([item], 3), SimpleNamespace(item=item), (item, [])])
    if action == "scalar":
        return rng.random()
    values = np.random.default_rng(rng.getrandbits(32)).random((rng.randint(1, 40), rng.randint(1, 40)))
    return wrap_array(rng, values.astype(rng.choice("fd"), order=rng.choice("CF")))


def mutate_state(rng, root, initial_arrays, wrap_array):
    containers, arrays = list_containers(root)
    container, value = rng.choice(containers), create_value(rng, containers, arrays, wrap_array)
    if isinstance(container, dict):
        container[rng.choice("abcd")] = value
    elif container and rng.random() < 0.5:
        container[rng.randrange(len(container))] = value
    else:
        container.append(value)
    if arrays:
        array = rng.choice(arrays + initial_arrays)
        array += rng.random()


def run_program(seed, steps, on_step, has_untracked_state=False, wrap_array=lambda rng, array: array):
    """Return, for each step, the result of `on_step(checksum, step)`, where `checksum` sums the state's arrays."""
    rng, root, checksums, untracked_total = random.Random(seed), {}, [], 0.0
    for _ in range(12):
        mutate_state(rng, root, [], wrap_array)
    initial_arrays = list_containers(root)[1]  # The program's variables still refer to these arrays after a rebinding.
    for step in steps(root, rng, checksums):
        for _ in range(4):
            mutate_state(rng, root, initial_arrays, wrap_array)
        checksum = sum(float(array.sum(0).sum()) for array in list_containers(root)[1] + initial_arrays)
        untracked_total += has_untracked_state
        checksums.append(on_step(checksum + untracked_total, step))
    return checksums


@settings(max_examples=JOB_COUNT * 5)
@given(SEEDS, st.sets(st.integers(0, 8), min_size=1, max_size=3))
def test_random_arrays_and_tensors_are_restored_bitwise(seed, snapshot_steps):
    import torch

    def wrap_array(rng, array):
        return rng.choice([array, torch.from_numpy(array), torch.tensor(array), torch.tensor(array).numpy()])

    def run_with_steps(steps):
        return run_program(seed, steps, lambda checksum, step: checksum, wrap_array=wrap_array)

    assert_recovers(run_with_steps, sorted(snapshot_steps), step_count=11)


def run_rank(context, seed, kill_steps, has_untracked_state=False):
    """Return `(actual, expected)` checksums, or `(ReplayMismatch, None)`. Processes past RANK_COUNT replace rank 0."""
    generation = context.rank - RANK_COUNT + 1 if context.rank >= RANK_COUNT else 0
    if generation:
        context.wait_for_exit(context.rank - 1 if generation > 1 else 0)
    rank = 0 if generation else context.rank
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANK_COUNT), SHOAL_RESPAWN="9")

    def run_in_group(steps, kill_step):
        def on_step(checksum, step):
            if step == kill_step:
                context.kill_process()
            return world.all_reduce(np.array([checksum]))[0]

        with shoal.init(LONG_TIMEOUT_SECONDS) as world:
            return run_program(seed + rank, steps, on_step, has_untracked_state)

    try:
        kill_step = [*kill_steps, None][generation] if rank == 0 else None
        actual = shoal.resilient(run_in_group)(lambda *state: shoal.steps(STEP_COUNT, *state), kill_step)
    except shoal.ReplayMismatch as error:
        return error, None
    return actual, run_in_group(lambda *state: range(STEP_COUNT), None)


@settings(max_examples=JOB_COUNT)
@given(SEEDS, st.lists(st.integers(0, STEP_COUNT - 1).map(lambda step: STEP_COUNT - 1 - step), min_size=1, max_size=3))
def test_kills_at_random_steps_give_bitwise_equal_results(run_job, seed, kill_steps):
    results = run_job(RANK_COUNT + len(kill_steps), run_rank, seed, sorted(kill_steps))
    _, survivor_result, *_, last_replacement_result = results
    for actual, expected in (survivor_result, last_replacement_result):
        assert actual == expected


@settings(max_examples=JOB_COUNT)
@given(SEEDS, st.integers(FIRST_INTERVAL_STEPS + 1, STEP_COUNT - 1))
def test_an_accumulator_outside_the_state_raises_replay_mismatch_on_every_rank(run_job, seed, kill_step):
    for error, _ in run_job(RANK_COUNT + 1, partial(run_rank, has_untracked_state=True), seed, [kill_step])[1:]:
        assert (type(error), error.ranks) == (shoal.ReplayMismatch, (0, 1))
        assert str(error).startswith("ranks 0, 1 replayed step ") and "state[2][" in str(error)
        assert "was not passed to shoal.steps, or is not deterministic" in str(error)
