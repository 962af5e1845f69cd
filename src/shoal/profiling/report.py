"""The report of `shoal run --profile`: the straggler (the rank that delayed the job), and a table of call sites."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from statistics import fmean, median_high

from rich.filesize import decimal as format_bytes

from shoal.core.errors import format_ranks
from shoal.core.text import escape_control_characters
from shoal.health.stragglers import STRAGGLER_THRESHOLD, compute_delay, compute_excess, find_straggler
from shoal.profiling import attribution
from shoal.profiling.rank_profile import NO_PEER, ProfiledSite, RankProfile, SiteTotals, filter_by_hash
from shoal.profiling.timeline import CallInterval, compute_intervals

MAX_ROW_COUNT = 10
LOOP_CALL_COUNT = 10  # a call site with this many calls belongs to the program's main loop
REPEATED_CALL_COUNT = 3  # a site with this many calls is repeated. Initialization makes some calls twice.
ONE_TIME_DELAY_THRESHOLD = 0.2  # as a fraction of the run. It is high because startup times vary widely.
SIGNIFICANT_Z_SCORE = 2.5  # a random delay exceeds this in about 1% of jobs
MIN_CAUSED_WAIT_FRACTION = 0.8  # the fraction of its peers' wait that a rank must cause, if the z-score is inconclusive
SIMILAR_WAIT_FRACTION = 0.25  # of the delay. A rank whose wait is this close to the straggler's is slow too.
MIN_DELAY_NS = 5_000_000  # a shorter total delay is never reported


@dataclass
class _SiteWaits:
    """The waits of one rank at one site: a kind of call and the source line that makes it."""

    totals: SiteTotals
    wait_ns: Counter[int]  # by awaited rank
    squared_wait_sum: float  # in ns squared, for the variance
    last_arrival_counts: Counter[int] = field(default_factory=Counter)  # by rank, in the sampled collectives


type _WaitTable = dict[ProfiledSite, dict[int, _SiteWaits]]
"""By site, and then by rank."""


def format_report(profiles: Sequence[RankProfile], job_size: int) -> str:
    """Return the report on `profiles`, which may cover fewer than `job_size` ranks."""
    profiles = [profile for profile in profiles if profile.end_ns]
    table = _build_wait_table(profiles) if profiles else {}
    if not table:
        return "shoal's profile has no calls to report.\n"
    run_ns = max(profile.end_ns - profile.start_ns for profile in profiles)
    lines = list(_describe_straggler(profiles, table, run_ns)) if len(profiles) > 1 else []
    if len(profiles) < job_size:
        covered_ranks = format_ranks(profile.rank for profile in profiles)
        lines.append(f"This profile covers only {covered_ranks} of the job's {job_size}.")
    elif job_size == 1:
        lines.append("The job has one rank, which waits for nobody.")
    return "".join(escape_control_characters(line) + "\n" for line in [*lines, "", *_format_table(table, run_ns)])


def _build_wait_table(profiles: Sequence[RankProfile], *, clip_outliers: bool = False) -> _WaitTable:
    """Extrapolate the sampled collectives' waits to all calls. `clip_outliers` caps them at the 80th percentile."""
    table: _WaitTable = defaultdict(dict)
    hash_cutoff = min(profile.hash_cutoff for profile in profiles)
    common_calls = {profile.rank: filter_by_hash(profile.sampled_calls, hash_cutoff) for profile in profiles}
    intervals = compute_intervals(profiles, common_calls)
    limits_ns = _compute_wait_limits(profiles, intervals) if clip_outliers else {}
    for profile in profiles:
        for site, totals in zip(profile.sites, profile.site_totals, strict=True):
            table[site][profile.rank] = _SiteWaits(totals, Counter(totals.wait_ns_by_peer), totals.squared_wait_sum)
        sampled_ns: Counter[ProfiledSite] = Counter()
        for interval in intervals[profile.rank]:
            sampled_ns[profile.sites[interval.call.site_index]] += interval.end_ns - interval.start_ns
        for interval in intervals[profile.rank]:
            site = profile.sites[interval.call.site_index]
            wait_ns = interval.transfer_start_ns - interval.start_ns
            waits = table[site][profile.rank]
            wait_ns = min(wait_ns, limits_ns.get(site, wait_ns)) * waits.totals.duration_ns // max(1, sampled_ns[site])
            waits.last_arrival_counts[interval.awaited_rank] += 1
            waits.wait_ns[interval.awaited_rank] += wait_ns
            waits.squared_wait_sum += wait_ns**2
    for by_rank in table.values():
        # A long job's sample may miss a rare collective. The rank that spent the least time in it arrived last.
        min_duration_ns, last_rank = min((waits.totals.duration_ns, rank) for rank, waits in by_rank.items())
        for waits in by_rank.values():
            if not waits.wait_ns:
                waits.wait_ns[last_rank] = waits.totals.duration_ns - min_duration_ns
    return table


def _compute_wait_limits(
    profiles: Sequence[RankProfile], intervals: dict[int, list[CallInterval]]
) -> dict[ProfiledSite, int]:
    """Return the 80th percentile of all ranks' waits at each site."""
    waits_by_site = defaultdict(list)
    for profile in profiles:
        for call, start_ns, transfer_start_ns, *_ in intervals[profile.rank]:
            waits_by_site[profile.sites[call.site_index]].append(transfer_start_ns - start_ns)
    return {site: sorted(waits_ns)[len(waits_ns) * 4 // 5] for site, waits_ns in waits_by_site.items()}


def _generate_straggler_criteria(
    profiles: Sequence[RankProfile], table: _WaitTable, run_ns: int
) -> Iterator[tuple[_WaitTable, float, bool]]:
    """Yield (subset of `table`, minimum delay of a straggler in ns, whether such a delay is significant)."""
    ranks = [profile.rank for profile in profiles]
    clipped_table = _build_wait_table(profiles, clip_outliers=True)  # outliers can hide a small, recurring delay
    for source_table in table, clipped_table:
        loop_table = _select_sites(source_table, LOOP_CALL_COUNT)
        noise_ns = SIGNIFICANT_Z_SCORE * _estimate_standard_deviation(loop_table, ranks)
        yield loop_table, max(STRAGGLER_THRESHOLD * _compute_time_span(loop_table), noise_ns), True
    yield table, ONE_TIME_DELAY_THRESHOLD * run_ns, True
    # A job with few iterations and a long initialization meets none of the criteria above, even with a real straggler.
    for source_table, fraction in (table, ONE_TIME_DELAY_THRESHOLD), (clipped_table, STRAGGLER_THRESHOLD):
        repeated_table = _select_sites(source_table, REPEATED_CALL_COUNT) or source_table
        min_caused_ns = MIN_CAUSED_WAIT_FRACTION * median_high(_sum_waits(repeated_table, ranks).values())
        yield repeated_table, max(fraction * _compute_time_span(repeated_table), min_caused_ns), False


def _select_sites(table: _WaitTable, min_call_count: int) -> _WaitTable:
    """Return the sites of `table` at which some rank made at least `min_call_count` calls."""
    counts = {site: max(waits.totals.call_count for waits in by_rank.values()) for site, by_rank in table.items()}
    return {site: by_rank for site, by_rank in table.items() if counts[site] >= min_call_count}


def _list_waits(table: _WaitTable, rank: int) -> list[_SiteWaits]:
    return [by_rank[rank] for by_rank in table.values() if rank in by_rank]


def _sum_waits(table: _WaitTable, ranks: Sequence[int]) -> dict[int, int]:
    return {rank: sum(waits.wait_ns.total() for waits in _list_waits(table, rank)) for rank in ranks}


def _estimate_standard_deviation(table: _WaitTable, ranks: Sequence[int]) -> float:
    """Return the standard deviation of the difference between two ranks' total waits, if waits were random."""
    variances = [sum(waits.squared_wait_sum for waits in _list_waits(table, rank)) for rank in ranks]
    return math.sqrt(min(variances) + median_high(variances))


def _compute_time_span(table: _WaitTable) -> int:
    """Return the longest time between a rank's first and last call at one site of `table`."""
    all_totals = (waits.totals for by_rank in table.values() for waits in by_rank.values())
    return max((totals.last_end_ns - totals.first_start_ns for totals in all_totals), default=0)


def _describe_straggler(profiles: Sequence[RankProfile], table: _WaitTable, run_ns: int) -> Iterator[str]:
    for subset, min_delay_ns, is_significant in _generate_straggler_criteria(profiles, table, run_ns):
        waits_ns = _sum_waits(subset, [profile.rank for profile in profiles])
        slow_rank = find_straggler(waits_ns, max(min_delay_ns, MIN_DELAY_NS))
        if slow_rank is not None:
            # Other slow ranks would lower the median that `slow_rank` is compared with.
            max_wait_ns = waits_ns[slow_rank] + SIMILAR_WAIT_FRACTION * compute_delay(waits_ns, slow_rank)
            similar_ranks = [rank for rank in waits_ns if rank != slow_rank and waits_ns[rank] < max_wait_ns]
            compared_profiles = [profile for profile in profiles if profile.rank not in similar_ranks]
            delay_ns = compute_delay({profile.rank: waits_ns[profile.rank] for profile in compared_profiles}, slow_rank)
            finding = f"rank {slow_rank} held up the job"
            if not is_significant:
                finding = f"There are too few calls to rule out chance, but rank {slow_rank} delayed the others"
            yield f"{finding} for {delay_ns / run_ns:.0%} of the run.{_describe_costliest_site(subset, slow_rank)}"
            yield from _describe_cause(compared_profiles, slow_rank, delay_ns)
            if similar_ranks:
                yield f"Also check {format_ranks(similar_ranks)}, which waited almost as little."
            return
    yield "The job is balanced: no rank held up the others."


def _describe_costliest_site(table: _WaitTable, slow_rank: int) -> str:
    """Return a sentence on the site at which the others waited longest for `slow_rank`, or "" if they never did."""
    costs_ns = {site: sum(waits.wait_ns[slow_rank] for waits in by_rank.values()) for site, by_rank in table.items()}
    site = max(costs_ns, key=costs_ns.__getitem__)
    if not costs_ns[site]:
        return ""
    waits = max(table[site].values(), key=lambda waits: waits.wait_ns[slow_rank])
    if not waits.last_arrival_counts:
        return f" It was awaited longest at {_format_site(site)}."
    fraction = waits.last_arrival_counts[slow_rank] / waits.last_arrival_counts.total()
    calls_text = "1 call" if waits.totals.call_count == 1 else f"{waits.totals.call_count} calls"
    return f" It was last at {_format_site(site)}, in {fraction:.0%} of {calls_text}."


def _describe_cause(profiles: Sequence[RankProfile], slow_rank: int, delay_ns: float) -> Iterator[str]:
    gc_ns = compute_excess({profile.rank: profile.garbage_collection_ns for profile in profiles}, slow_rank)
    starved_ns = attribution.compute_extra_starvation(profiles, slow_rank)
    extra_ns, location = attribution.locate_extra_time(profiles, slow_rank)
    if gc_ns > delay_ns / 2:
        suffix = f", mostly in {location}" if extra_ns > delay_ns / 4 else ""
        yield f"It spent {_format_time(gc_ns)} more than the other ranks in the garbage collector{suffix}."
    elif starved_ns > delay_ns / 2:
        yield f"It was starved of CPU: it waited {_format_time(starved_ns)} longer than the other ranks for a core."
    elif extra_ns > delay_ns / 4:
        yield f"It spent {_format_time(extra_ns)} more than the other ranks in {location}."
    elif location:
        yield "Its extra time is in no one function."


def _format_table(table: _WaitTable, run_ns: int) -> Iterator[str]:
    """Yield the table's lines. Each number is a mean over the ranks that made the call."""
    means_ns = {site: fmean(waits.totals.duration_ns for waits in table[site].values()) for site in table}
    rows = [["Call", "Calls", "Bytes", "Moving", "Waiting", "Mostly for"]]
    for site in sorted(means_ns, key=means_ns.__getitem__, reverse=True)[:MAX_ROW_COUNT]:
        site_waits = table[site].values()
        awaited_ns = sum((waits.wait_ns for waits in site_waits), Counter[int]())
        wait_ns = awaited_ns.total() / len(site_waits)
        [(rank, rank_ns)] = awaited_ns.most_common(1) or [(NO_PEER, 0)]
        awaited_text = f"rank {rank} ({rank_ns / awaited_ns.total():.0%})" if rank != NO_PEER else ""
        count_text = f"{fmean(waits.totals.call_count for waits in site_waits):.0f}"
        size_text = format_bytes(round(fmean(waits.totals.nbytes for waits in site_waits)))
        times = _format_time(means_ns[site] - wait_ns), _format_time(wait_ns)
        rows.append([_format_site(site), count_text, size_text, *times, awaited_text])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *numbers, awaited_text in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), awaited_text]).rstrip()
    if len(table) > MAX_ROW_COUNT:
        yield f"and {len(table) - MAX_ROW_COUNT} more sites, with less time each"
    rank_count = len({rank for by_rank in table.values() for rank in by_rank})
    fraction = sum(means_ns[site] * len(table[site]) for site in table) / rank_count / run_ns
    yield f"Calls were under way for {fraction:.0%} of the run's {_format_time(run_ns)}. Figures are means over ranks."


def _format_site(site: ProfiledSite) -> str:
    return f"{site.kind}, {PurePath(site.file).name}:{site.line}" if site.line else f"{site.kind}, {site.file}"


def _format_time(duration_ns: float) -> str:
    value, unit = max(0, duration_ns) / 1000, "us"
    for larger_unit in "ms", "s":
        if value >= 1000:
            value, unit = value / 1000, larger_unit
    return f"{value:.1f} {unit}" if value < 10 else f"{value:.0f} {unit}"
