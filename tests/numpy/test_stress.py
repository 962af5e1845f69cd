import os
import random
import time

import numpy as np
import pytest

from tests.numpy import cases
from tests.numpy.cases import Case

ITERATION_COUNT = 3000 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 200


def generate_input(length, iteration, rank):
    """Return integers that differ for every rank, iteration and index."""
    return np.arange(length) + (iteration << 20) + ((rank + 1) ** 2 << 40)


def make_random_calls(world, seed):
    """Make the same random sequence of calls on every rank, with delays, buffers and waits that differ by rank."""
    shared_rng, local_rng = random.Random(seed), random.Random(seed * 100 + world.rank)
    pending_calls = []  # each entry is a future, its output and the expected output
    subgroup = world.split(world.rank % 2, -world.rank)
    for iteration in range(ITERATION_COUNT):
        if local_rng.random() < 0.1:
            time.sleep(local_rng.random() * 0.003)
        action = shared_rng.choice(["blocking", "submit", "messages", "objects"])
        group, length = shared_rng.choice([world, subgroup]), shared_rng.choice([0, 1, 5, 700, 20_000, 70_000])
        inputs = [generate_input(length, iteration, rank) for rank in range(group.size)]
        if action == "blocking":
            kind = shared_rng.choice(cases.REDUCTIONS + cases.COPIES)
            op = "sum" if kind in cases.REDUCTIONS else None
            shared = (local_rng.random() < 0.5,)
            root, uneven = iteration % group.size, shared_rng.random() < 0.5
            rows = length // 3
            case = Case(kind, group.size, op=op, rows=rows, root=root, uneven=uneven, shared=shared, seed=iteration)
            cases.run_case(group, case)
        elif action == "submit":
            x = local_rng.choice([group.empty, np.empty])(length, np.int64)
            x[:] = inputs[group.rank]
            pending_calls.append((group.submit(group.all_reduce, x), x, sum(inputs)))
        elif action == "messages":
            x, distance, tag = np.empty(length, np.int64), shared_rng.randrange(100), iteration % 3
            source, destination = (group.rank - distance) % group.size, (group.rank + distance) % group.size
            pending_calls.append((group.isend(inputs[group.rank], destination, tag), None, None))
            pending_calls.append((group.irecv(x, source, tag), x, inputs[source]))
        else:
            objects = [
                (rank, iteration, random.Random(iteration * 8 + rank).randbytes(length)) for rank in range(group.size)
            ]
            assert group.all_gather_object(objects[group.rank]) == objects
        while pending_calls and (local_rng.random() < 0.3 or iteration == ITERATION_COUNT - 1):
            future, actual, expected = pending_calls.pop(local_rng.randrange(len(pending_calls)))
            future.result()
            assert np.array_equal(actual, expected)
    subgroup.close()


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("spare_core", [True, False])
def test_mixed_calls_with_random_delays_give_correct_results(run_on_group, size, spare_core):
    seed = size
    run_on_group(size, make_random_calls, seed, spare_core=spare_core)
