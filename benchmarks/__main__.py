"""`python -m benchmarks [SUITE...]`: run the suites and print their results."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer import BadParameter, Option

from benchmarks import scaling, startup
from benchmarks.comparison import compare_implementations, confine_to_cores
from benchmarks.offsets import report_offsets
from benchmarks.peers import DEEPSPEED_REQUIREMENT, MPI4PY_REQUIREMENT, MPI_REQUIREMENTS
from benchmarks.report import plot_speedups, report_suite, tabulate_targets
from benchmarks.results import SUBJECTS, Sample, compare_samples
from benchmarks.suites import SUITES, Suite
from shoal.bench.job import BenchmarkJobError
from shoal.bench.load import LoadMeter
from shoal.bench.sizes import parse_size
from shoal.transport.system.topology import get_allowed_cpus

SUITE_NAMES = [*SUITES, "scaling", "startup"]
QUICK_MPI = "intel"  # The fastest of `MPI_REQUIREMENTS` in most cases.


def main(
    suites: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(SUITE_NAMES)}.", show_default="all")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Use one MPI, and fewer sizes and rounds.")] = False,
    only: Annotated[str, Option(help="Cases whose name has these words: all_reduce, or 'uneven,bfloat16 max'.")] = "",
    sizes: Annotated[str, Option(help="Replaces the suite's sizes: 8,4K,1.5mb.")] = "",
    ranks: Annotated[str, Option(help="Replaces the suite's rank counts: 2,4.")] = "",
    frontends: Annotated[str, Option(help="numpy or torch, for a suite that has both.")] = "",
    mpis: Annotated[
        str, Option(help=f"Some of {','.join(MPI_REQUIREMENTS)}.", show_default=f"all; {QUICK_MPI} if quick")
    ] = "",
    includes_shim: Annotated[bool, Option("--stand-in", help="Also run mpi4py's source on shoal.MPI.")] = False,
    rounds: Annotated[int | None, Option(min=1, help="Samples of each implementation in each case.")] = None,
    json_file: Annotated[Path | None, Option("--json", dir_okay=False, help="Write every sample and result.")] = None,
    plot: Annotated[Path | None, Option(dir_okay=False, help="Draw the first suite's speed-up by size.")] = None,
) -> None:
    """Compare shoal with MPI, Gloo and DeepSpeed. Exits with 1 if shoal fails or gives a wrong result."""
    names = suites or SUITE_NAMES
    rank_counts = _parse_list(ranks, int)
    word_filters = _parse_list(only, str.split)
    selected_frontends = _parse_list(frontends, str)
    selected_mpis = _parse_list(mpis, str) or ([QUICK_MPI] if quick else [*MPI_REQUIREMENTS])
    _check_choices("suite", names, SUITE_NAMES)
    _check_choices("MPI", selected_mpis, [*MPI_REQUIREMENTS])
    _check_choices("frontend of the wide suite", selected_frontends, SUITES["wide"].frontends)
    if min(rank_counts, default=2) < 2:
        raise BadParameter(f"a comparison needs 2 ranks or more, not {min(rank_counts)}.", param_hint="--ranks")
    if plot and not (names[0] in SUITES and SUITES[names[0]].sizes and not SUITES[names[0]].compares_baselines):
        raise BadParameter(f"{names[0]} has no curves by size.", param_hint="--plot")
    for path in filter(None, (json_file, plot)):
        path.parent.mkdir(parents=True, exist_ok=True)

    console = Console(width=160, highlight=False)
    has_errors = False
    runs: dict[str, tuple[Suite, list[Sample]]] = {}
    installed_versions = [f"{name}=={version(name)}" for name in ("shoal", "numpy", "numba", "torch")]
    json_results: dict[str, Any] = {
        "versions": [*installed_versions, MPI4PY_REQUIREMENT, *MPI_REQUIREMENTS.values(), DEEPSPEED_REQUIREMENT],
        "cores": len(get_allowed_cpus()),
    }
    for name in names:
        load_meter, start_time = LoadMeter(), time.monotonic()
        load_meter.sample_load(0.2)
        if name == "startup":
            round_count = rounds or 1
            json_results[name] = {
                rank_count: startup.measure_startup(rank_count, round_count) for rank_count in rank_counts or [2]
            }
            console.print(
                *(startup.report_startup(rank_count, times) for rank_count, times in json_results[name].items())
            )
        elif name == "scaling":
            json_results[name] = costs = scaling.measure_costs(word_filters, rounds or (1 if quick else 2))
            console.print(*scaling.report_costs(costs), sep="\n")
            has_errors |= any(isinstance(cost, str) for cost in costs.values())
        else:
            suite = SUITES[name].make_quick_variant() if quick else SUITES[name]
            matching_frontends = tuple(item for item in SUITES[name].frontends if item in selected_frontends)
            suite = replace(
                suite,
                frontends=matching_frontends or suite.frontends,
                sizes=_parse_list(sizes, parse_size) or suite.sizes,
                rank_counts=rank_counts or suite.rank_counts,
                round_count=rounds or suite.round_count,
            )
            samples = _run_suite(suite, word_filters, selected_mpis, includes_shim)
            if suite.compares_offsets:
                console.print(*report_offsets(suite.title, samples), sep="\n")
            else:
                runs[name] = suite, samples
                console.print(*report_suite(suite, samples), sep="\n")
            has_errors |= any(
                sample.mismatch_count or sample.has_failed for sample in samples if sample.implementation in SUBJECTS
            )
            json_results[name] = {
                "results": [*map(asdict, compare_samples(samples))],
                "samples": [*map(asdict, samples)],
            }
            if plot and name == names[0]:
                plot_speedups(plot, suite, samples)
        load_meter.sample_load(0.2)
        if warning := load_meter.get_warning(max(rank_counts, default=2)):
            console.print(f"[red]{name}: {warning}")
        console.print(f"{name} took {time.monotonic() - start_time:.0f} s.\n")
        if json_file:
            json_file.write_text(json.dumps(json_results))
    if len(runs) > 1:
        console.print(tabulate_targets(runs))
    raise typer.Exit(has_errors)


def _run_suite(suite: Suite, word_filters: list[list[str]], mpis: Sequence[str], includes_shim: bool) -> list[Sample]:
    samples: list[Sample] = []
    with confine_to_cores(suite.core_count) as core_count:
        for frontend, rank_count in product(suite.frontends, suite.rank_counts):
            # With more ranks than cores only Open MPI yields the CPU. The others spin for milliseconds per call.
            implementations = suite.select_implementations(
                frontend, mpis if rank_count <= core_count else ["openmpi"], includes_shim
            )
            if cases := suite.select_cases(frontend, suite.sizes, word_filters, rank_count):
                samples += compare_implementations(
                    frontend, rank_count, implementations, cases, suite.round_count, suite.budget_seconds
                )
    return samples


def _check_choices(kind: str, provided: Sequence[str], choices: Sequence[str]) -> None:
    if unknown_names := [name for name in provided if name not in choices]:
        raise BadParameter(f"unknown {kind}: {', '.join(unknown_names)}. Choose from {', '.join(choices)}.")


def _parse_list(text: str, parse: Callable[[str], Any]) -> list[Any]:
    try:
        return [parse(item) for item in text.split(",") if item]
    except ValueError as error:
        raise BadParameter(str(error)) from None


if __name__ == "__main__":
    try:
        typer.run(main)
    except BenchmarkJobError as error:
        raise SystemExit(f"An implementation did not start:\n{error}") from None
