"""Comparing samples. A peer is another library, and a distance tells whether the two cores shared a cache."""

import re
from dataclasses import replace

import pytest
from rich.console import Console

from benchmarks.distance import classify_distance
from benchmarks.report import report_suite
from benchmarks.results import DIFFERENT_CACHE, SAME_CACHE, Sample, Scenario, compare_samples, summarize_speedups
from benchmarks.suites import SUITES
from shoal.bench.case import BenchmarkCase

SMALL_SCENARIO, LARGE_SCENARIO = (Scenario("numpy", 2, BenchmarkCase("all_reduce", size)) for size in (8, 3_000_000))


def create_samples(scenario, distance, **seconds_by_implementation):
    return [Sample(scenario, name, distance, seconds) for name, seconds in seconds_by_implementation.items()]


def render_report(suite_name, samples):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(*report_suite(SUITES[suite_name], samples))
    return capture.get()


def find_target_statuses(samples):
    """Return which of the words "met" and "missed" the report of the `numpy` suite contains."""
    return {"met", "missed"} & set(render_report("numpy", samples).split())


def test_each_case_is_compared_with_its_fastest_peer():
    samples = create_samples(SMALL_SCENARIO, SAME_CACHE, shoal=1, mpich=2, intel=3)
    samples += create_samples(LARGE_SCENARIO, SAME_CACHE, shoal=1, mpich=9, intel=8)
    results = compare_samples(samples)
    assert [(result.peer, result.speedup) for result in results] == [("mpich", 2), ("intel", 8)]
    assert summarize_speedups(results) == (pytest.approx(4), 2, SMALL_SCENARIO)


def test_the_speedup_uses_the_median_of_the_rounds():
    samples = [
        sample
        for seconds in (1, 2, 100)
        for sample in create_samples(SMALL_SCENARIO, DIFFERENT_CACHE, shoal=seconds, mpich=6)
    ]
    assert [result.speedup for result in compare_samples(samples)] == [3]


def test_only_samples_with_the_same_distance_are_compared():
    samples = create_samples(SMALL_SCENARIO, SAME_CACHE, shoal=1, mpich=2)
    samples += create_samples(SMALL_SCENARIO, DIFFERENT_CACHE, shoal=10, mpich=5)
    samples += create_samples(SMALL_SCENARIO, None, shoal=1000, mpich=1000)
    assert [(result.distance, result.speedup) for result in compare_samples(samples)] == [
        (SAME_CACHE, 2),
        (DIFFERENT_CACHE, 0.5),
    ]


@pytest.mark.parametrize(
    ("before_ns", "after_ns", "expected"),
    [(55, 60, SAME_CACHE), (270, 280, DIFFERENT_CACHE), (55, 280, None), (280, 55, None)],
)
def test_a_sample_has_a_distance_only_if_the_probes_before_and_after_it_agree(before_ns, after_ns, expected):
    assert classify_distance(before_ns, after_ns) == expected


@pytest.mark.parametrize("other_distance", [DIFFERENT_CACHE, None])
def test_a_case_has_no_result_until_every_peer_has_a_sample(other_distance):
    samples = create_samples(SMALL_SCENARIO, SAME_CACHE, shoal=1, mpich=9)
    samples += create_samples(SMALL_SCENARIO, other_distance, intel=1)
    assert compare_samples(samples) == []


@pytest.mark.parametrize(("speedups", "status"), [((3, 4), "met"), ((1.5, 2), "missed"), ((0.9, 50), "missed")])
def test_a_target_is_met_only_if_the_mean_and_worst_speedups_reach_their_thresholds(speedups, status):
    samples = create_samples(SMALL_SCENARIO, SAME_CACHE, shoal=1, mpich=speedups[0])
    samples += create_samples(LARGE_SCENARIO, SAME_CACHE, shoal=1, mpich=speedups[1])
    assert find_target_statuses(samples) == {status}


def test_the_wide_suite_lists_the_cases_that_are_slower_than_their_peer_or_baseline():
    def create_variant_samples(dtype, **seconds):
        scenario = replace(SMALL_SCENARIO, case=BenchmarkCase("all_reduce", 8, dtype))
        return create_samples(scenario, SAME_CACHE, **seconds)

    samples = create_variant_samples("float32", shoal=1, mpich=2) + create_variant_samples("bfloat16", shoal=3)
    samples += create_variant_samples("int8", shoal=1, mpich=0.9) + create_variant_samples("int64", shoal=1.9, mpich=2)
    report = render_report("wide", samples)
    assert report.index("bfloat16") < report.index("int8")
    assert "int64" not in report


def test_the_report_names_each_case_with_wrong_results_or_a_failure():
    wrong_sample = Sample(SMALL_SCENARIO, "shoal", SAME_CACHE, 1, mismatch_count=2)
    failed_sample = Sample(LARGE_SCENARIO, "mpich", None, has_failed=True)
    report = render_report("numpy", [wrong_sample, failed_sample])
    assert "shoal gave wrong results in all_reduce 8 bytes" in report
    assert "mpich failed in all_reduce 3.0 MB" in report


def test_shoal_mpi_is_compared_with_the_peers_and_is_not_itself_a_peer():
    samples = create_samples(SMALL_SCENARIO, SAME_CACHE, shoal=4, mpich=8, **{"shoal.MPI": 2})
    assert [(result.subject, result.peer, result.speedup) for result in compare_samples(samples)] == [
        ("shoal", "mpich", 2),
        ("shoal.MPI", "mpich", 4),
    ]
    assert re.search(r"all five +shoal.MPI +2 +same cache +1/1 +4.00x +1.6x", render_report("numpy", samples))


def test_a_target_is_missed_if_shoal_failed_in_one_of_its_cases():
    samples = create_samples(SMALL_SCENARIO, SAME_CACHE, shoal=1, mpich=9)
    samples += create_samples(LARGE_SCENARIO, SAME_CACHE, mpich=9)
    assert find_target_statuses(samples) == {"met"}
    assert find_target_statuses([*samples, Sample(LARGE_SCENARIO, "shoal", None, has_failed=True)]) == {"missed"}
