"""Computation of speed-ups from timing samples.

The core distance is whether the two cores shared a cache during a sample, and only samples with equal distances are
compared. A peer is a library that shoal is compared with. A case's baseline is the same call on contiguous float32.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from statistics import geometric_mean, median

from rich.filesize import decimal

from shoal.bench.case import BenchmarkCase

DISTANCES = SAME_CACHE, DIFFERENT_CACHE = "same cache", "different cache"
# The implementations under test: shoal's own API, and mpi4py source on shoal. Every other one is a peer.
SUBJECTS = SHOAL, SHIM = "shoal", "shoal.MPI"


@dataclass(frozen=True)
class Scenario:
    """A benchmark case, with the frontend and the rank count on which it runs."""

    frontend: str
    rank_count: int
    case: BenchmarkCase

    @property
    def label(self) -> str:
        return f"{self.case.name} {decimal(self.case.nbytes)}" if self.case.nbytes else self.case.name

    @property
    def baseline(self) -> "Scenario":
        return replace(self, case=self.case.baseline)

    def __str__(self) -> str:
        return f"{self.label} ({self.frontend}, {self.rank_count} ranks)"


@dataclass(frozen=True)
class Sample:
    scenario: Scenario
    implementation: str
    distance: str | None  # None if the core distance changed during the sample.
    seconds: float = 0
    mismatch_count: int = 0
    probes_ns: tuple[float, ...] = ()  # `measure_core_latency_ns` before and after the sample.
    has_failed: bool = False


@dataclass(frozen=True)
class Result:
    scenario: Scenario
    distance: str
    seconds: float
    peer: str | None  # The fastest peer, or None if no peer supports the case.
    speedup: float | None
    over_baseline: float | None  # `seconds` divided by the time of the baseline case.
    subject: str  # One of `SUBJECTS`.

    @property
    def slowdown_score(self) -> float:
        """A ratio that exceeds 1 if shoal is slower than its peer, or takes over twice the time of its baseline."""
        return max(1 / (self.speedup or 1), (self.over_baseline or 0) / 2)


def compare_samples(samples: Iterable[Sample]) -> list[Result]:
    """Return a result for each scenario and core distance at which every peer was timed."""
    implementations: dict[Scenario, set[str]] = defaultdict(set)
    times = defaultdict(list)
    for sample in samples:
        if not sample.has_failed:
            implementations[sample.scenario].add(sample.implementation)
            times[sample.scenario, sample.distance, sample.implementation].append(sample.seconds)
    medians = {key: median(values) for key, values in times.items()}

    results = []
    for (scenario, names), distance, subject in product(implementations.items(), DISTANCES, SUBJECTS):
        peers = names.difference(SUBJECTS)
        if all((scenario, distance, name) in medians for name in {subject, *peers}):
            seconds = medians[scenario, distance, subject]
            baseline_seconds = medians.get((scenario.baseline, distance, subject))
            peer_seconds, peer = min(
                ((medians[scenario, distance, name], name) for name in peers), default=(None, None)
            )
            speedup = peer_seconds / seconds if peer_seconds else None
            over_baseline = seconds / baseline_seconds if baseline_seconds else None
            results.append(Result(scenario, distance, seconds, peer, speedup, over_baseline, subject))
    return results


def summarize_speedups(results: Iterable[Result]) -> tuple[float, float, Scenario]:
    """Return the geometric mean of the speed-ups, their minimum, and the scenario of the minimum."""
    speedups = {result.scenario: result.speedup for result in results if result.speedup}
    worst_scenario = min(speedups, key=speedups.__getitem__)
    return geometric_mean(speedups.values()), speedups[worst_scenario], worst_scenario
