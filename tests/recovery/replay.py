"""Simulates a recovery in one process: a second call of a program resumes from a snapshot of the first call.

An image is a snapshot (a restorable copy of the state) or a fingerprint (digests that a replay must reproduce).
"""

import pickle
import random
import sys

import numpy as np

from shoal.recovery.state.graph import StateGraph, check_root
from shoal.recovery.state.process_state import load_process_state, save_process_state
from shoal.recovery.state.traversal import Scope


def create_graph(*state, unverified=()):
    roots = [*state, *unverified]
    for root in roots:
        check_root(root)
    return StateGraph(Scope(state, unverified, [f"state[{index}]" for index in range(len(roots))]))


def copy_through_pickle(image):
    return pickle.loads(pickle.dumps(image))


def seed_generators(seed):
    random.seed(seed), np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def replay_program(program, snapshot_steps=(3,), step_count=7):
    """Return the result of a run without failures, the result of a recovered run, and the replays' differences.

    `program(steps)` loops over `steps(*state)`. One call is aborted two steps after each of `snapshot_steps`.
    """
    images, differences = {}, []

    class SimulatedKill(Exception):
        pass

    def run_program(steps):
        load_process_state(initial_state)
        return program(steps)

    def create_steps(first_step, snapshot_step):
        def iterate_steps(*state, unverified=()):
            graph = create_graph(*state, unverified=unverified)
            if first_step is not None:
                graph.restore_snapshot(images["snapshot"])
            for step in range(first_step or 0, step_count):
                if first_step is not None and step == first_step + 1:
                    differences.extend(graph.iterate_differences(images["fingerprint"]))
                if step == snapshot_step:
                    images["snapshot"] = copy_through_pickle(graph.take_snapshot(known_blobs={}))
                if step - 1 == snapshot_step:
                    images["fingerprint"] = copy_through_pickle(graph.take_fingerprint(known_blobs={}))
                if step - 2 == snapshot_step:
                    raise SimulatedKill
                yield step

        return iterate_steps

    seed_generators(0)
    initial_state = save_process_state()
    expected = run_program(lambda *state, unverified=(): range(step_count))
    for first_step, snapshot_step in zip([None, *snapshot_steps], [*snapshot_steps, None], strict=True):
        try:
            actual = run_program(create_steps(first_step, snapshot_step))
        except SimulatedKill:
            continue
    return expected, actual, differences


def assert_recovers(program, snapshot_steps=(1, 3), step_count=7):
    """Assert that simulated failures change neither the result of `program` nor its state in any replayed step."""
    expected, actual, differences = replay_program(program, snapshot_steps, step_count)
    assert differences == [], differences
    assert actual == expected, (actual, expected)
