"""The benchmarks' calls and programs give the expected results on shoal."""

from contextlib import closing

from benchmarks.suites import SUITES


def find_wrong_cases(suite_name, frontend):
    suite = SUITES[suite_name]
    cases = suite.select_cases(frontend, sizes=[24, 6_000], word_filters=[])
    assert cases
    (implementation,) = suite.select_implementations(frontend, [], includes_shim=False)
    with closing(implementation.start_job(3)) as job:
        return [case for case in cases if job.measure_case(case, budget_seconds=0).mismatch_count]


def test_every_call_gives_the_expected_result():
    assert find_wrong_cases("calls", "numpy") == []


def test_every_window_call_gives_the_expected_result():
    assert find_wrong_cases("windows", "windows") == []


def test_every_program_gives_the_result_of_one_process():
    assert find_wrong_cases("programs", "programs") == []
