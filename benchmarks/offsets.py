"""The report of the `offsets` suite: whether a call's time depends on where its buffers start in their pages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.table import Table

from benchmarks.report import TARGET_STATUSES, create_table
from benchmarks.results import Sample, Scenario
from benchmarks.suites import PAGE_OFFSETS

MAX_SLOWDOWN = 1.4  # the limit on the ratio of any offset's time to the fastest offset's


def group_samples_by_offset(samples: Sequence[Sample]) -> dict[tuple[Scenario, str], dict[int | None, float]]:
    """Return the shortest time at each page offset, keyed by the scenario (without offset) and `Sample.distance`.

    A slow offset slows every sample, so the minimum shows it. A median would also reflect the machine's speed, which
    varies by 50% between samples.
    """
    groups: dict[tuple[Scenario, str], dict[int | None, float]] = defaultdict(dict)
    for sample in samples:
        if sample.distance:
            case = sample.scenario.case
            seconds = groups[replace(sample.scenario, case=replace(case, page_offset=None)), sample.distance]
            seconds[case.page_offset] = min(sample.seconds, seconds.get(case.page_offset, sample.seconds))
    return groups


def report_offsets(title: str, samples: Sequence[Sample]) -> Iterator[Table | str]:
    offset_headings = ("empty" if offset is None else str(offset) for offset in PAGE_OFFSETS)  # as in `np.empty`
    table = create_table(f"{title}, in µs", "case", "through", "cores", *offset_headings, "slowest / fastest", "")
    slowdowns = []
    for (scenario, distance), seconds in group_samples_by_offset(samples).items():
        slowdowns.append(slowdown := max(seconds.values()) / min(seconds.values()))
        times = (f"{seconds[offset] * 1e6:,.2f}" if offset in seconds else "" for offset in PAGE_OFFSETS)
        status = TARGET_STATUSES[slowdown <= MAX_SLOWDOWN]
        table.add_row(scenario.label, scenario.frontend, distance, *times, f"{slowdown:.2f}x", status)
    yield table
    yield f"The largest ratio is {max(slowdowns, default=1):.2f}x, and the limit is {MAX_SLOWDOWN}x."
    for scenario in dict.fromkeys(sample.scenario for sample in samples if sample.mismatch_count or sample.has_failed):
        yield f"[red]shoal failed or gave wrong results in {scenario}"
