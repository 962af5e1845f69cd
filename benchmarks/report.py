"""Tables and plots of benchmark results.

A peer is a library that shoal is compared with. The core distance is whether the two cores shared a cache.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

from rich import box
from rich.table import Column, Table

from benchmarks.results import DISTANCES, SHOAL, SUBJECTS, Result, Sample, compare_samples, summarize_speedups
from benchmarks.suites import Suite, Target

TARGET_STATUSES = {True: "[green]met", False: "[red]missed"}


def create_table(title: str, first_heading: str, *other_headings: str) -> Table:
    columns = [Column(heading, justify="right") for heading in other_headings]
    return Table(first_heading, *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)


def report_suite(suite: Suite, samples: Sequence[Sample]) -> Iterator[Table | str]:
    if not samples:
        yield f"{suite.title}: no case matches."
        return
    results = compare_samples(samples)
    if suite.compares_baselines:
        yield _tabulate_slow_cases(suite.title, results)
    else:
        for rank_count, subject in dict.fromkeys((result.scenario.rank_count, result.subject) for result in results):
            selected_results = [
                result for result in results if (result.scenario.rank_count, result.subject) == (rank_count, subject)
            ]
            yield _tabulate_times(f"{suite.title}: {subject}, {rank_count} ranks", selected_results)
    yield tabulate_targets({"": (suite, samples)})
    scenarios = {sample.scenario for sample in samples}
    dropped_count = sum(not sample.distance and not sample.has_failed for sample in samples)
    yield f"Compared {len({result.scenario for result in results})} of {len(scenarios)} cases."
    yield f"Dropped {dropped_count} of {len(samples)} samples because the core distance changed."
    faulty_samples = [sample for sample in samples if sample.mismatch_count or sample.has_failed]
    faults = [(sample.implementation, sample.scenario, sample.has_failed) for sample in faulty_samples]
    for name, scenario, has_failed in dict.fromkeys(faults):
        yield f"[red]{name} {'failed' if has_failed else 'gave wrong results'} in {scenario}"


def tabulate_targets(runs: Mapping[str, tuple[Suite, Sequence[Sample]]]) -> Table:
    """Return a table of each target's mean and worst speed-up at each core distance. `runs` is keyed by suite name."""
    headings = ("through", "ranks", "cores", "cases", "mean", "target", "worst", "target", "worst case", "")
    table = create_table("", "calls", *headings)
    for name, (suite, samples) in runs.items():
        configurations = dict.fromkeys((sample.scenario.frontend, sample.scenario.rank_count) for sample in samples)
        for (frontend, rank_count), target in product(configurations, suite.targets):
            matching_samples = [
                sample
                for sample in samples
                if (sample.scenario.frontend, sample.scenario.rank_count) == (frontend, rank_count)
                and target.covers_case(sample.scenario.case)
            ]
            api_name = frontend if target.subject == SHOAL else target.subject
            for row in _format_target_rows(target, matching_samples):
                table.add_row(f"{name}: {target.name}".removeprefix(": "), api_name, str(rank_count), *row)
    return table


def _format_target_rows(target: Target, samples: Sequence[Sample]) -> Iterator[list[str]]:
    subject_samples = [sample for sample in samples if sample.implementation == target.subject]
    peer_scenarios = {sample.scenario for sample in samples if sample.implementation not in SUBJECTS}
    compared_scenarios = {sample.scenario for sample in subject_samples} & peer_scenarios
    if not compared_scenarios:
        return
    has_errors = any(sample.has_failed or sample.mismatch_count for sample in subject_samples)
    results = [result for result in compare_samples(samples) if result.subject == target.subject and result.peer]
    for distance in DISTANCES:
        matching_results = [result for result in results if result.distance == distance]
        row = [distance, f"{len(matching_results)}/{len(compared_scenarios)}"]
        if matching_results:
            mean_speedup, worst_speedup, worst_scenario = summarize_speedups(matching_results)
            row += [f"{mean_speedup:.2f}x", f"{target.mean}x" if target.mean else ""]
            row += [f"{worst_speedup:.2f}x", f"{target.worst}x" if target.worst else "", worst_scenario.label]
            if target.mean or target.worst:
                is_met = mean_speedup >= target.mean and worst_speedup >= target.worst and not has_errors
                status = TARGET_STATUSES[is_met]
                row.append(f"{status} so far" if len(matching_results) < len(compared_scenarios) else status)
        yield row


def _format_result(result: Result | None) -> list[str]:
    """Return the four columns of `result`: shoal's time, the peer's time, the peer's name and the speed-up."""
    if not result:
        return [""] * 4
    time_text = f"{result.seconds * 1e6:,.2f}"
    if not result.speedup:
        return [time_text, "", "", ""]
    return [time_text, f"{result.seconds * result.speedup * 1e6:,.2f}", f"{result.peer}", f"{result.speedup:.2f}x"]


def _tabulate_times(title: str, results: Sequence[Result]) -> Table:
    distances = [distance for distance in DISTANCES if any(result.distance == distance for result in results)]
    headings = [
        heading for distance in distances for heading in (f"{distance}:\nshoal µs", "peer µs", "peer", "speed-up")
    ]
    results_by_key = {(result.scenario, result.distance): result for result in results}
    table = create_table(title, "case", *headings)
    for scenario in dict.fromkeys(result.scenario for result in results):
        table.add_row(
            scenario.label,
            *(text for distance in distances for text in _format_result(results_by_key.get((scenario, distance)))),
        )
    return table


def _tabulate_slow_cases(title: str, results: Sequence[Result]) -> Table:
    headings = ("frontend", "ranks", "cores", "shoal µs", "peer µs", "peer", "speed-up", "over baseline")
    table = create_table(
        f"{title}: slower than the peer, or over twice the float32 contiguous baseline", "case", *headings
    )
    for result in sorted(results, key=lambda result: -result.slowdown_score):
        if result.slowdown_score > 1:
            scenario = result.scenario
            columns = scenario.label, scenario.frontend, str(scenario.rank_count), result.distance
            baseline_text = f"{result.over_baseline:.2f}x" if result.over_baseline else ""
            table.add_row(*columns, *_format_result(result), baseline_text)
    return table


def plot_speedups(path: Path, suite: Suite, samples: Sequence[Sample]) -> None:
    """Plot speed-up against size, with a line for each call and a panel for each core distance."""
    from shoal.bench.plot import plot_panels

    panels: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(compare_samples(samples), key=lambda result: DISTANCES.index(result.distance)):
        if result.speedup and result.subject == SHOAL:
            scenario = result.scenario
            lines = panels[f"{scenario.rank_count} ranks, {result.distance}"]
            lines[scenario.case.name].append((scenario.case.nbytes, result.speedup))
    if panels:
        plot_panels(path, f"{suite.title}: speed-up", panels, is_speedup=True)
