"""Every benchmark case has a target speed-up, and the suites detect incorrect results."""

import mmap
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import comparison, scaling
from benchmarks.peers import Implementation
from benchmarks.programs import PROGRAMS, time_program
from benchmarks.results import DIFFERENT_CACHE, compare_samples
from benchmarks.suites import SUITES
from shoal.bench.case import BenchmarkCase
from shoal.bench.numpy_frontend import NumPyFrontend
from shoal.bench.operands import BenchmarkOperands
from shoal.bench.timing import Timing


class RecordingFrontend(NumPyFrontend):
    """Rank 0 of 2, whose calls are recorded and transfer nothing."""

    rank, size = 0, 2

    def __init__(self):
        self.sent_messages = []
        self.world = SimpleNamespace(
            send=lambda x, to, tag: self.sent_messages.append((len(x), tag)),
            recv=lambda x, source, tag: None,
            all_gather_object=lambda item: [item],
        )

    def barrier(self):
        pass

    def reduce_max(self, seconds):
        return 1e-3


def test_a_case_with_varying_lengths_and_tags_repeats_neither():
    frontend = RecordingFrontend()
    frontend.measure_case(BenchmarkCase("send_recv", 87_000, is_varying=True), budget_seconds=0.02)
    lengths, tags = zip(*frontend.sent_messages[:-1], strict=True)  # The last call is not timed.
    assert len(set(lengths)) == len(set(tags)) == len(lengths) > 20
    itemsize = np.float32().itemsize
    assert 87_000 / 2 <= itemsize * min(lengths) < itemsize * max(lengths) <= 87_000


@pytest.mark.parametrize("page_offset", [0, 4, 4_080])
def test_both_buffers_of_a_case_start_at_its_page_offset(page_offset):
    operands = BenchmarkOperands(BenchmarkCase("all_gather", 40_000, page_offset=page_offset), 0, 2, np.empty)
    assert [array.ctypes.data % mmap.PAGESIZE for array in (operands.x, operands.out)] == [page_offset] * 2
    assert operands.out.nbytes == 40_000


def test_a_missing_object_counts_as_mismatched_elements():
    timing = RecordingFrontend().measure_case(BenchmarkCase("all_gather_object", nbytes=800), budget_seconds=0.001)
    assert timing.mismatch_count == 100  # the float32 elements of rank 1's half


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_modified_program_result_counts_as_mismatched_elements(name):
    def count_mismatched_elements(modify_result):
        result = modify_result(PROGRAMS[name].compute_expected(0, 2))
        return time_program(RecordingFrontend(), BenchmarkCase(name), 0, lambda program: result).mismatch_count

    assert count_mismatched_elements(lambda result: result) == 0
    assert count_mismatched_elements(lambda result: np.append(result[:-1], np.nextafter(result[-1], np.inf))) == 1
    assert count_mismatched_elements(lambda result: result[:-1]) > 0


@pytest.mark.parametrize("name", SUITES)
def test_every_case_of_a_suite_has_a_target(name):
    for suite in SUITES[name], SUITES[name].make_quick_variant():
        cases = suite.select_cases(suite.frontends[0], suite.sizes, [])
        assert cases
        assert all(any(target.covers_case(case) for target in suite.targets) for case in cases)


def test_cases_are_selected_by_the_words_of_their_names():
    cases = SUITES["calls"].select_cases("numpy", [24], [["strided", "broadcast"], ["barrier"]])
    assert [(case.name, case.nbytes) for case in cases] == [("barrier", 0), ("broadcast strided", 24)]


def test_a_case_is_timed_again_until_the_core_distance_is_stable(monkeypatch):
    # The distance is whether two cores share a cache: a latency of 55 ns between them means yes, and 280 ns no.
    # Each attempt probes before, between and after its two samples. Only the third attempt has a stable distance.
    probes_ns = iter([55, 280, 55, 55, 280, 280, 280, 280, 280])
    job = SimpleNamespace(
        connect=lambda: None, close=lambda: None, measure_case=lambda case, budget_seconds: Timing(1, 0)
    )
    monkeypatch.setattr(comparison, "measure_core_latency_ns", lambda: next(probes_ns))
    monkeypatch.setattr(Implementation, "start_job", lambda self, rank_count: job)
    implementations, cases = [Implementation("shoal"), Implementation("mpich")], [BenchmarkCase("barrier")]
    samples = comparison.compare_implementations("numpy", 2, implementations, cases, round_count=1, budget_seconds=0)
    assert [sample.distance for sample in samples] == [None] * 3 + [DIFFERENT_CACHE] * 3
    assert [result.distance for result in compare_samples(samples)] == [DIFFERENT_CACHE]


def test_growth_is_the_ratio_of_the_per_item_costs_at_the_two_counts():
    assert scaling.compute_growth(scaling.Cost(1, 200), scaling.Cost(10, 300)) == (10, 1.5)
    assert scaling.compute_growth(scaling.Cost(1, 0), scaling.Cost(1, 8)) == (1, 1)  # both under MIN_ITEM_BYTES
