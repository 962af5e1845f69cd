"""Whether time and memory grow in proportion to the number of requests, messages or shared arrays that a rank holds."""

import gc
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import psutil
from rich.markup import escape
from rich.table import Table

import shoal
from benchmarks.report import TARGET_STATUSES, create_table

ITEM_COUNTS = 10_000, 100_000
MAX_GROWTH = 2  # The limit on the ratio of the per-item costs at the two counts. A quadratic cost gives 10.
TIMEOUT_SECONDS = 20  # For one round of both counts.
SHARED_BYTES = 8192  # The smallest array that `Group.empty` allocates in shared memory.
MIN_ITEM_BYTES = 32  # The floor on an item's measured memory, since allocator slack hides smaller amounts.

# A generator that creates its items on 2 ranks, yields while all of them exist, and then completes them.
Workload = Callable[[shoal.Group, int], Iterator[None]]


class Cost(NamedTuple):
    """The cost of one item: the slower rank's time, and both ranks' memory."""

    seconds: float
    nbytes: float


def _create_receive_workload(order_tags: Callable[[range], Sequence[int]]) -> Workload:
    def run_workload(world: shoal.Group, count: int) -> Iterator[None]:
        received = np.zeros((count, 1), np.int64)
        futures = [world.irecv(received[tag], 0, tag) for tag in range(count)] if world.rank == 1 else []
        yield
        if world.rank == 0:
            for tag in order_tags(range(count)):
                world.send(np.array([tag]), 1, tag)
        for future in futures:
            future.result()
        assert world.rank == 0 or (received.ravel() == np.arange(count)).all()

    return run_workload


def _create_unmatched_workload(order_tags: Callable[[range], Sequence[int]]) -> Workload:
    def run_workload(world: shoal.Group, count: int) -> Iterator[None]:
        received = np.zeros((count, 1), np.int64)
        # The last message is received first, so the others wait in the receiver's queue.
        if world.rank == 0:
            for tag in range(count + 1):
                world.send(np.array([tag]), 1, tag)
        else:
            world.recv(received[0], 0, count)
        yield
        if world.rank == 1:
            for tag in order_tags(range(count)):
                world.recv(received[tag], 0, tag)
            assert (received.ravel() == np.arange(count)).all()

    return run_workload


def _submit_collectives(world: shoal.Group, count: int) -> Iterator[None]:
    """Submit `count` all-reduces on rank 0, and only then on rank 1."""
    rows = np.arange(count).reshape(count, 1)
    futures = [world.submit(world.all_reduce, row) for row in rows] if world.rank == 0 else []
    yield
    if world.rank == 1:
        futures = [world.submit(world.all_reduce, row) for row in rows]
    for future in futures:
        future.result()
    assert (rows.ravel() == 2 * np.arange(count)).all()


def _allocate_shared_arrays(world: shoal.Group, count: int) -> Iterator[None]:
    """Allocate `count` shared arrays, then replace half with longer ones that fit none of the freed extents."""
    arrays = [world.empty(SHARED_BYTES, np.uint8) for _ in range(count if world.rank == 0 else 1)]
    yield
    del arrays[1::2]
    arrays += [world.empty(2 * SHARED_BYTES, np.uint8) for _ in arrays]
    arrays[-1][:] = world.rank + 1
    assert (world.all_reduce(arrays[-1]) == 3).all()


WORKLOADS: dict[str, Workload] = {
    "receives in order": _create_receive_workload(list),
    "receives in reverse": _create_receive_workload(lambda tags: tags[::-1]),
    "submitted collectives": _submit_collectives,
    "unmatched messages in order": _create_unmatched_workload(list),
    "unmatched messages in reverse": _create_unmatched_workload(lambda tags: tags[::-1]),
    "shared arrays": _allocate_shared_arrays,
}


def measure_costs(word_filters: Sequence[Sequence[str]], round_count: int) -> dict[str, list[Cost] | str]:
    """Return each workload's cost at each count, or its error text. `word_filters` selects workloads by name."""
    costs: dict[str, list[Cost] | str] = {}
    for name in WORKLOADS:
        if any(set(words) <= set(name.split()) for words in word_filters or [[]]):
            try:
                rank_costs = shoal.spawn(_measure_on_rank, 2, args=(name, round_count), timeout=TIMEOUT_SECONDS)
            except Exception as error:
                costs[name] = f"{type(error).__name__}: {error}"
            else:
                costs[name] = [
                    Cost(max(first.seconds, second.seconds), first.nbytes + second.nbytes)
                    for first, second in zip(*rank_costs, strict=True)
                ]
    return costs


def _measure_on_rank(world: shoal.Group, name: str, round_count: int) -> list[Cost]:
    def raise_timeout(*_: object) -> None:
        raise TimeoutError(f"a round took over {TIMEOUT_SECONDS} s")

    signal.signal(signal.SIGALRM, raise_timeout)
    with world.split(0) as control_group:  # Its barrier does not queue behind the workload's calls.
        _measure_workload(world, control_group, WORKLOADS[name], count=100)  # a warm-up
        rounds = []
        for _ in range(round_count):
            signal.alarm(TIMEOUT_SECONDS)
            rounds.append([_measure_workload(world, control_group, WORKLOADS[name], count) for count in ITEM_COUNTS])
        signal.alarm(0)
    # Only the first round shows the memory cost, because later rounds reuse its memory.
    return [Cost(median(cost.seconds for cost in costs), costs[0].nbytes) for costs in zip(*rounds, strict=True)]


def _measure_workload(world: shoal.Group, control_group: shoal.Group, run_workload: Workload, count: int) -> Cost:
    process, stages = psutil.Process(), run_workload(world, count)

    def time_stage() -> float:
        control_group.barrier()
        start_time = time.perf_counter()
        next(stages, None)
        control_group.barrier()
        return time.perf_counter() - start_time

    gc.collect()
    initial_rss = process.memory_info().rss
    seconds = time_stage()
    added_bytes = process.memory_info().rss - initial_rss
    return Cost((seconds + time_stage()) / count, added_bytes / count)


def compute_growth(small: Cost, large: Cost) -> tuple[float, float]:
    """Return the ratios of an item's time and memory at the `large` count to those at the `small` count."""
    return large.seconds / small.seconds, max(large.nbytes, MIN_ITEM_BYTES) / max(small.nbytes, MIN_ITEM_BYTES)


def report_costs(costs: dict[str, list[Cost] | str]) -> Iterator[Table | str]:
    time_headings, size_headings = ([f"{unit} at {count:,}" for count in ITEM_COUNTS] for unit in ("µs", "B"))
    headings = (*time_headings, "growth", *size_headings, "growth", "limit", "")
    table = create_table("The cost of one item among many, 2 ranks", "items", *headings)
    growths = {}
    for name, cost in costs.items():
        if isinstance(cost, str):
            table.add_row(name, *[""] * 7, "[red]failed")
            continue
        small_cost, large_cost = cost
        time_growth, memory_growth = compute_growth(small_cost, large_cost)
        growths[name] = max(time_growth, memory_growth)
        times = f"{small_cost.seconds * 1e6:.2f}", f"{large_cost.seconds * 1e6:.2f}", f"{time_growth:.2f}x"
        memory = f"{small_cost.nbytes:,.0f}", f"{large_cost.nbytes:,.0f}", f"{memory_growth:.2f}x"
        table.add_row(name, *times, *memory, f"{MAX_GROWTH}x", TARGET_STATUSES[growths[name] <= MAX_GROWTH])
    yield table
    if growths:
        worst_name = max(growths, key=growths.__getitem__)
        yield f"Mean growth {geometric_mean(growths.values()):.2f}x, worst {growths[worst_name]:.2f}x ({worst_name})."
    yield from (f"[red]{name} failed[/]: {escape(cost)}" for name, cost in costs.items() if isinstance(cost, str))
