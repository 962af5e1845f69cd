"""A seeded job that makes random calls over random groups until a fault is injected into one rank."""

import itertools
import random
import signal
import sys
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

import shoal
from tests.support.assertions import LONG_TIMEOUT_SECONDS, set_timeout
from tests.support.jobs import SimulatedCrash

STALL_TIMEOUT_SECONDS = 2.5
CALLS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "barrier", "ring", "object", "split")
BLOCK_LENGTHS = (0, 1, 7, 300, 1000, 9000)  # on both sides of the chunk size and of the eager message limit
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "interrupt": signal.SIGINT}
# A rank outside the failed group may detect only that the faulty rank has exited, so RankDied is often allowed.
ALLOWED_ERRORS = {
    "kill": {shoal.RankDied},
    "stop": {shoal.RankStalled},
    "interrupt": {shoal.Error, shoal.RankDied},
    "raise": {shoal.RankDied},
    "mismatch": {shoal.CallMismatch, shoal.RankDied},
    "invalid argument": {shoal.CallMismatch, shoal.RankDied},
}


class Scenario(NamedTuple):
    seed: int
    size: int
    colorings: list  # each is a partition into groups, as the color that each rank passes to `split`
    fault: str
    faulty_rank: int
    fault_iteration: int
    fault_coloring_index: int  # selects the group in which an incorrect call is made

    def list_acceptable_root_causes(self):
        """Return the ranks that an error may name. A mismatch in a group of two ranks may name either."""
        colors = self.colorings[self.fault_coloring_index]
        group_ranks = [rank for rank in range(self.size) if colors[rank] == colors[self.faulty_rank]]
        return group_ranks if self.fault == "mismatch" and len(group_ranks) == 2 else [self.faulty_rank]


def generate_scenario(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 5)
    colorings = [[0] * size, *([rng.randrange(2) for _ in range(size)] for _ in range(2))]
    faulty_rank = rng.randrange(size)
    eligible_indices = [index for index, colors in enumerate(colorings) if colors.count(colors[faulty_rank]) > 1]
    coloring_index, fault = rng.choice(eligible_indices), list(ALLOWED_ERRORS)[seed % len(ALLOWED_ERRORS)]
    return Scenario(seed, size, colorings, fault, faulty_rank, rng.randrange(20), coloring_index)


def check_errors(scenario, errors):
    """Assert that `errors`, the ranks' results of `run_scenario`, have the expected types and name the faulty rank."""
    for rank, error in enumerate(errors):
        description = f"rank {rank} ended with {error!r}"
        if rank == scenario.faulty_rank and scenario.fault in ("kill", "stop"):
            assert error == -SIGNALS[scenario.fault], description
        elif rank != scenario.faulty_rank or isinstance(error, shoal.Error):
            assert type(error) in ALLOWED_ERRORS[scenario.fault], description
            assert error.ranks in [(cause,) for cause in scenario.list_acceptable_root_causes()], description


def run_scenario(context, scenario):
    """Make and verify calls until one raises, and return the exception."""
    rng, unverified_calls = random.Random(scenario.seed), deque()
    world = context.init()
    groups = [world, *(world.split(colors[context.rank]) for colors in scenario.colorings[1:])]
    context.synchronize_ranks()
    for group in groups:
        set_timeout(group, STALL_TIMEOUT_SECONDS if scenario.fault == "stop" else LONG_TIMEOUT_SECONDS)
    try:
        with ExitStack() as stack:
            for group in groups:
                stack.enter_context(group)
            for iteration in itertools.count():
                if iteration == scenario.fault_iteration:
                    _inject_fault(context, scenario, groups[scenario.fault_coloring_index])
                group, call_name, block_length = rng.choice(groups), rng.choice(CALLS), rng.choice(BLOCK_LENGTHS)
                unverified_calls.append(
                    _start_call(group, call_name, block_length, iteration, is_async=rng.random() < 0.3)
                )
                for _ in range(len(unverified_calls) - rng.randrange(3)):
                    get_result, expected = unverified_calls.popleft()
                    assert np.array_equal(get_result(), expected), "a call returned an incorrect result"
    except (shoal.Error, KeyboardInterrupt, SimulatedCrash, ValueError) as error:
        assert isinstance(error, shoal.Error) or context.rank == scenario.faulty_rank, repr(error)
        return error


def _inject_fault(context, scenario, group):
    is_faulty = context.rank == scenario.faulty_rank
    if scenario.fault == "mismatch":
        length = 9005 if is_faulty and scenario.fault_iteration % 2 else 5  # the dtype differs in either case
        group.all_reduce(np.zeros(length, np.float32 if is_faulty else np.int64))
    elif scenario.fault == "invalid argument":
        group.all_reduce(np.zeros(5), "invalid_op" if is_faulty else "sum")
    elif is_faulty and scenario.fault == "raise":
        raise SimulatedCrash
    elif is_faulty:
        sys.unraisablehook = _repeat_ignored_interrupt
        context.request_signal(SIGNALS[scenario.fault])


def _repeat_ignored_interrupt(unraisable):
    """Schedule another KeyboardInterrupt if Python has ignored one, as it does inside a finalizer or this hook."""
    if unraisable.exc_type is KeyboardInterrupt:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
    else:
        sys.__unraisablehook__(unraisable)


def _start_call(group, call_name, block_length, iteration, is_async):
    """Start the call `call_name`. Return a function that waits for its result, and the expected result."""
    rank, size, root = group.rank, group.size, iteration % group.size
    inputs = [np.arange(block_length * size) * (source + 1) + iteration for source in range(size)]
    local_block = slice(rank * block_length, (rank + 1) * block_length)
    array = group.empty(block_length * size, np.int64) if iteration % 4 == 0 else np.empty_like(inputs[rank])
    array[:] = inputs[rank]
    if call_name == "ring":
        received = np.empty_like(array)
        send_future = group.isend(array, (rank + 1) % size, iteration)
        receive_future = group.irecv(received, (rank - 1) % size, iteration)
        return lambda: (send_future.result(), receive_future.result(), received)[-1], inputs[rank - 1]
    if call_name == "split":
        with group.split(0) as duplicate_group:
            duplicate_group.all_reduce(array)
        return lambda: array, sum(inputs)
    method, arguments, expected = {
        "all_reduce": lambda: (group.all_reduce, [array], sum(inputs)),
        "broadcast": lambda: (group.broadcast, [array, root], inputs[root]),
        "all_gather": lambda: (group.all_gather, [array], np.concatenate(inputs)),
        "reduce_scatter": lambda: (group.reduce_scatter, [array], sum(inputs)[local_block]),
        "all_to_all": lambda: (group.all_to_all, [array], np.concatenate([data[local_block] for data in inputs])),
        "barrier": lambda: (group.barrier, [], None),
        "object": lambda: (group.broadcast_object, [array, root], inputs[root]),
    }[call_name]()
    if is_async:
        return group.submit(method, *arguments).result, expected
    result = method(*arguments)
    return lambda: result, expected
