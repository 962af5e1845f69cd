"""Timing several implementations, which alternate on each case.

The core distance, which is whether two cores share a cache, is measured before and after each sample.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import product

from rich.console import Console
from rich.progress import track

from benchmarks.distance import classify_distance, measure_core_latency_ns
from benchmarks.peers import Implementation
from benchmarks.results import SUBJECTS, Sample, Scenario, compare_samples
from shoal.bench.case import BenchmarkCase
from shoal.bench.job import BenchmarkJob, BenchmarkJobError
from shoal.transport.system.topology import get_allowed_cpus

MAX_EXTRA_ROUND_COUNT = 3  # For cases that have no comparison yet because the core distance kept changing.


@contextmanager
def confine_to_cores(core_count: int | None) -> Iterator[int]:
    """Restrict this process and its children to the first `core_count` cores, and yield the actual core count."""
    allowed_cores = get_allowed_cpus()
    os.sched_setaffinity(0, allowed_cores[:core_count])
    try:
        yield len(allowed_cores[:core_count])
    finally:
        os.sched_setaffinity(0, allowed_cores)


def compare_implementations(
    frontend: str,
    rank_count: int,
    implementations: Sequence[Implementation],
    cases: Sequence[BenchmarkCase],
    round_count: int,
    budget_seconds: float,
) -> list[Sample]:
    console, samples = Console(stderr=True), list[Sample]()
    jobs: dict[Implementation, BenchmarkJob] = {}
    failed_cases: set[tuple[Implementation, BenchmarkCase]] = set()

    def start_jobs(*new_implementations: Implementation) -> None:
        for implementation in new_implementations:
            jobs[implementation] = stack.enter_context(closing(implementation.start_job(rank_count)))
        for implementation in new_implementations:
            jobs[implementation].connect()

    def run_round(round_index: int, case: BenchmarkCase) -> Iterator[Sample]:
        scenario = Scenario(frontend, rank_count, case)
        first_index = round_index % len(implementations)
        after_ns = measure_core_latency_ns()
        for implementation in (*implementations[first_index:], *implementations[:first_index]):
            if (implementation, case) in failed_cases:
                continue
            try:
                timing = jobs[implementation].measure_case(case, budget_seconds)
            except BenchmarkJobError as error:
                console.out(f"{implementation.name} failed in {scenario}:\n{error}", highlight=False)
                yield Sample(scenario, implementation.name, distance=None, has_failed=True)
                failed_cases.add((implementation, case))
                start_jobs(implementation)
                timing = None
            before_ns, after_ns = after_ns, measure_core_latency_ns()
            if timing:
                distance = classify_distance(before_ns, after_ns)
                yield Sample(scenario, implementation.name, distance, *timing, probes_ns=(before_ns, after_ns))

    with ExitStack() as stack:
        start_jobs(*implementations)
        # With `auto_refresh`, the progress bar's thread would compete with the ranks for a core.
        for round_index, case in track(
            list(product(range(round_count), cases)),
            f"{frontend}, {rank_count} ranks",
            auto_refresh=False,
            transient=True,
            console=console,
            disable=not console.is_terminal,
        ):
            samples += run_round(round_index, case)
        for round_index in range(round_count, round_count + MAX_EXTRA_ROUND_COUNT):
            for case in _find_uncompared_cases(samples):
                samples += run_round(round_index, case)
    return samples


def _find_uncompared_cases(samples: Sequence[Sample]) -> list[BenchmarkCase]:
    compared_keys = {(result.scenario, result.subject) for result in compare_samples(samples)}
    timed_keys = [
        (sample.scenario, sample.implementation)
        for sample in samples
        if sample.implementation in SUBJECTS and not sample.has_failed
    ]
    return list(
        dict.fromkeys(scenario.case for scenario, subject in timed_keys if (scenario, subject) not in compared_keys)
    )
