"""`python -m benchmarks.hosts`, as root: compare shoal with Open MPI and Gloo across two hosts on this machine."""

import json
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

from benchmarks.comparison import compare_implementations
from benchmarks.hosts.cluster import Cluster, get_unavailable_reason
from benchmarks.hosts.implementations import ClusterImplementation
from benchmarks.report import report_suite, tabulate_targets
from benchmarks.results import SAME_CACHE, SHOAL, Sample, compare_samples
from benchmarks.suites import FIVE_COLLECTIVES, SUITES, VARYING_CASES, Suite, Target
from shoal.bench.case import BenchmarkCase
from shoal.bench.sizes import parse_size

COLLECTIVE_SIZES = (8, 72, 600, 4_800, 24_000, 120_000, 720_000, 3_000_000, 20_000_000)


def _make_collective_suite(title: str, frontend: str, rank_count: int, mean: float, worst: float) -> Suite:
    """Return a suite of the five collectives, whose target speed-ups are `mean` and `worst`."""
    targets = [Target("all five", FIVE_COLLECTIVES, mean, worst)]
    budget_seconds = 0.06 if frontend == "torch" else 0.02
    return Suite(title, (frontend,), targets, COLLECTIVE_SIZES, (rank_count,), budget_seconds=budget_seconds)


_CALLS_SUITE = replace(
    SUITES["calls"],
    title="Messages, objects and calls whose lengths change, on UCX against Open MPI",
    targets=[Target("all calls", VARYING_CASES, mean=1, worst=0.6)],
    rank_counts=(2,),
    budget_seconds=0.015,
)
HOST_SUITES = {  # by name, the value of SHOAL_LINK and the suite
    "ucx": ("ucx", _make_collective_suite("UCX against Open MPI", "numpy", 2, mean=1, worst=0.6)),
    "calls": ("ucx", _CALLS_SUITE),
    "mpi": ("mpi", _make_collective_suite("The MPI transport against Open MPI", "numpy", 2, mean=0.7, worst=0.4)),
    "torch": ("ucx", _make_collective_suite("UCX through torch against Gloo", "torch", 4, mean=10, worst=1)),
    "gloo": (
        "gloo",
        _make_collective_suite("The Gloo transport through torch against Gloo", "torch", 2, mean=1.3, worst=0.6),
    ),
}


def _run_suite(cluster: Cluster, link: str, suite: Suite, cases: list[BenchmarkCase], round_count: int) -> list[Sample]:
    (frontend,), (rank_count,) = suite.frontends, suite.rank_counts
    peer = "gloo" if frontend == "torch" else "openmpi"
    implementations = [
        ClusterImplementation(SHOAL, frontend, cluster, link),
        ClusterImplementation(peer, peer, cluster),
    ]
    samples = compare_implementations(frontend, rank_count, implementations, cases, round_count, suite.budget_seconds)
    # TCP takes far longer than a cache miss, so samples are compared whether or not the cores shared a cache.
    return [replace(sample, distance=SAME_CACHE) for sample in samples]


def main(
    names: Annotated[list[str] | None, Argument(help=", ".join(HOST_SUITES), show_default="all")] = None,
    only: Annotated[list[str] | None, Option(help="The name of a call.", show_default="all")] = None,
    size: Annotated[list[str] | None, Option(help="A size such as 4K.", show_default="those of the suite")] = None,
    rounds: Annotated[int, Option(min=1, help="Samples of each implementation for each case.")] = 3,
    json_file: Annotated[Path | None, Option("--json", dir_okay=False, help="Write every result.")] = None,
) -> None:
    """Benchmark shoal across two network namespaces, over TCP. Exit with 1 if shoal fails or gives a wrong result."""
    if unknown_names := set(names or ()) - HOST_SUITES.keys():
        raise typer.BadParameter(f"unknown suite {unknown_names.pop()}: use {', '.join(HOST_SUITES)}")
    if reason := get_unavailable_reason():
        raise SystemExit(reason)
    console, runs = Console(width=160, highlight=False), {}
    sizes = [parse_size(text) for text in size or ()]
    call_filters = [[call] for call in only or ()]
    with closing(Cluster(2)) as cluster:
        for name in names or HOST_SUITES:
            link, suite = HOST_SUITES[name]
            cases = suite.select_cases(suite.frontends[0], sizes or suite.sizes, call_filters)
            runs[name] = suite, _run_suite(cluster, link, suite, cases, rounds)
            console.print(*report_suite(*runs[name]), sep="\n", end="\n\n")
    if len(runs) > 1:
        console.print(tabulate_targets(runs))
    if json_file:
        results = {name: [*map(asdict, compare_samples(samples))] for name, (_, samples) in runs.items()}
        json_file.write_text(json.dumps(results))
    shoal_samples = [sample for _, samples in runs.values() for sample in samples if sample.implementation == SHOAL]
    raise typer.Exit(any(sample.mismatch_count or sample.has_failed for sample in shoal_samples))


if __name__ == "__main__":
    typer.run(main)
