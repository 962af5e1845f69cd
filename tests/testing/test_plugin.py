"""The pytest plugin, as a user runs it: each test runs pytest in a subprocess on a file of `suites/`."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil
import pytest

from tests.support.preloading import REPOSITORY_ROOT


class PytestRun(NamedTuple):
    output: str
    test_cases: dict  # the JUnit element of each test, by name

    def get_failure(self, name):
        """Return the summary and the text of the failure or error of the test `name`, or None if it has neither."""
        elements = [element for element in self.test_cases[name] if element.tag in ("failure", "error")]
        return f"{elements[0].get('message')}\n{elements[0].text}" if elements else None


def run_pytest(directory, source, *arguments):
    """Run pytest on the test file `source`, and assert that no process remains afterwards."""
    (directory / "test_user.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=junit.xml", *arguments]
    process = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert not [candidate for candidate in psutil.process_iter(["cwd"]) if candidate.info["cwd"] == str(directory)]
    test_cases = {case.get("name"): case for case in ElementTree.parse(directory / "junit.xml").iter("testcase")}
    return PytestRun(process.stdout, test_cases)


def read_suite(name):
    return (Path(__file__).parent / "suites" / name).read_text()


def test_markers_fixtures_parameters_and_skips_work_on_reused_ranks(tmp_path):
    run = run_pytest(tmp_path, read_suite("passing.py"), "-o", "junit_family=legacy")
    assert "13 passed, 1 skipped, 1 xfailed" in run.output, run.output
    assert run.test_cases["test_skip[ranks=2]"].find("skipped").get("message") == "needs three ranks"
    assert "warning from a rank" in run.output
    jobs = [element.get("value") for case in run.test_cases.values() for element in case.iter("property")]
    assert (len(jobs), len(set(jobs))) == (4, 2)  # the four runs of `test_sum` use one job for each rank count
    teardowns = {path.name for path in tmp_path.glob("teardown_*")}
    assert teardowns == {f"teardown_{size}_{rank}" for size in (2, 3) for rank in range(size)}


# Two tests of `failing.py` last until the controller interrupts their ranks, so shorten the grace period for them.
SHORT_GRACE_CONFTEST = """
from shoal.testing import session_pool

DEFAULT_GRACE_SECONDS = session_pool.GRACE_SECONDS

def pytest_runtest_logstart(nodeid):
    is_interrupted = nodeid.endswith(("[fail_while_peers_sleep-run]", "test_hang_without_signal"))
    session_pool.GRACE_SECONDS = 1 if is_interrupted else DEFAULT_GRACE_SECONDS
"""


@pytest.fixture(scope="module")
def failing_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("failing")
    (directory / "conftest.py").write_text(SHORT_GRACE_CONFTEST)
    return run_pytest(directory, read_suite("failing.py"))


EXPECTED_FAILURES = {
    "test_scenario[fail_assertion-run]": r"rank 2: assert \[1, 3\] == \[1, 2\].*At index 1 diff: 3 != 2",
    "test_scenario[cause_segfault-run]": "rank 1: the process was killed by SIGSEGV",
    "test_scenario[exit_successfully-run]": "rank 1: the process exited with code 0",
    "test_scenario[omit_collective-run]": r"rank 0: shoal.Deadlock: .* already ended the test.*world.all_reduce\(np",
    "test_scenario[fail_while_peers_sleep-run]": r"rank 1: .*assert 1 != 1.*rank 2: the test was still running",
    "test_hang": r"Timeout.*time.sleep\(600 \* \(world.rank == 2",
    "test_hang_without_signal": r"rank 2: the test was still running at test_user.py:\d+, 1 s after",
    "test_skip_on_one_rank": "rank 0: shoal.Deadlock.*rank 1: Skipped: no GPU",
    "test_breakpoint": "ranks have no standard input",
    "test_fixture_error": "rank 1: OSError: no such data set",
    "test_parameter_depends_on_process[1]": "was not collected on this rank",
    "test_counts_on_parameter[several]": r"ranks\(2, 3\) has several counts",
    "test_list_of_counts": r"positive integers.*but got ranks\(\[2, 4\]\)",
    "test_zero_count": r"positive integers.*but got ranks\(0\)",
    "test_missing_marker": "the fixture 'world' needs a test that runs on ranks",
}


@pytest.mark.parametrize("name", EXPECTED_FAILURES)
def test_a_failure_names_its_rank_and_its_cause(failing_run, name):
    assert re.search(EXPECTED_FAILURES[name], failing_run.get_failure(name), re.DOTALL)


def test_the_test_after_a_failure_or_a_leak_has_a_usable_world(failing_run):
    failed_names = {name for name in failing_run.test_cases if failing_run.get_failure(name)}
    assert failed_names == set(EXPECTED_FAILURES), failing_run.output
    assert sum(name.endswith("-check]") for name in failing_run.test_cases) == 9


def test_the_peers_of_a_failed_rank_are_shown_as_waiting_for_it(failing_run):
    expected = r"rank 0: shoal.Deadlock: the call at test_user.py:\d+ waited for rank 2, which had already ended"
    assert re.search(expected, failing_run.get_failure("test_scenario[fail_assertion-run]"))


def test_a_failure_shows_the_output_of_each_rank_even_after_a_crash(failing_run):
    assert re.search("Captured stdout on rank 2 -+\nstdout of rank 2\n", failing_run.output)
    assert re.search("Captured log call on rank 0 -+\nWARNING .* log of rank 0\n", failing_run.output)
    assert re.search("Captured stderr on rank 1 -+\noutput before the crash\nFatal Python error", failing_run.output)


def test_selection_and_exitfirst_work_with_warnings_as_errors(tmp_path):
    run = run_pytest(tmp_path, read_suite("failing.py"), "-x", "-k", "check and segfault or fixture or zero", "-Werror")
    assert list(run.test_cases) == ["test_scenario[cause_segfault-check]", "test_fixture_error"]
    assert re.search("1 passed, .* 1 error", run.output), run.output


def test_last_failed_and_cache_clear_do_not_apply_again_in_replacement_ranks(tmp_path):
    first_source = """
import pytest

@pytest.mark.ranks(1)
def test_first(world, cache):
    cache.set("user/value", 7)
    world.close()  # The next test then needs a new rank.
    assert False
"""
    second_source = """
import pytest

@pytest.mark.ranks(1)
def test_second(cache):
    assert cache.get("user/value", None) == 7
"""
    (tmp_path / "test_first.py").write_text(first_source)
    run = run_pytest(tmp_path, second_source, "--last-failed", "--cache-clear")
    assert "1 failed, 1 passed" in run.output, run.output


def test_the_timeout_excludes_the_start_of_the_ranks(tmp_path):
    source = """
import os, time, pytest

time.sleep(1.5 * ("WORLD_SIZE" in os.environ))

@pytest.mark.ranks(2)
@pytest.mark.timeout(1)
def test_nothing():
    pass
"""
    run = run_pytest(tmp_path, source)
    assert "1 passed" in run.output, run.output


STOPPING_SUITE = """
import os, pathlib, signal, time, psutil, pytest

@pytest.fixture(scope="session")
def resource(world):
    yield
    time.sleep(0.5)
    pathlib.Path(f"teardown_{world.rank}").touch()

@pytest.mark.ranks(2)
def test_exit(world, resource):
    if world.rank == 1:
        pytest.exit("no data set")

@pytest.mark.ranks(2)
def test_ctrl_c(world, resource):
    world.barrier()
    if world.rank == 1:
        time.sleep(0.2)
        psutil.Process().parent().parent().send_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    time.sleep(600)

def test_never_run():
    pass
"""


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("not ctrl_c", "Exit: no data set"),
        ("not exit", r"KeyboardInterrupt: rank 0 at test_user.py:22; rank 1 at test_user.py:21"),
    ],
)
def test_ctrl_c_and_pytest_exit_end_the_session_and_tear_down_the_fixtures(tmp_path, selection, expected):
    run = run_pytest(tmp_path, STOPPING_SUITE, "-k", selection)
    assert re.search(expected, run.output) and "test_never_run" not in run.test_cases, run.output
    assert {path.name for path in tmp_path.glob("teardown_*")} == {"teardown_0", "teardown_1"}


def test_ranks_find_a_test_whose_node_id_has_a_suffix_only_in_the_main_process(tmp_path):
    """pytest-xdist adds such a suffix to the tests of a group."""
    source = """
import os, pytest

if "WORLD_SIZE" not in os.environ:
    pytest.Function.nodeid = property(lambda item: f"test_user.py::{item.name}@group")

@pytest.mark.ranks(2)
def test_size(world):
    assert world.size == 2
"""
    run = run_pytest(tmp_path, source)
    assert "1 passed" in run.output and list(run.test_cases) == ["test_size@group"], run.output


def test_the_documented_examples_pass_and_torch_is_initialized_for_each_test(tmp_path):
    examples = re.findall(r"^```py\n(.*?)^```", (REPOSITORY_ROOT / "docs" / "testing.md").read_text(), re.M | re.S)
    run = run_pytest(tmp_path, "\n".join([*examples, read_suite("with_torch.py")]))
    assert "1 failed, 7 passed" in run.output, run.output
    assert re.match(r"rank 0: shoal.\S*RankDied: rank 1", run.get_failure("test_early_return"))


def test_a_run_without_the_marker_imports_no_dependency_and_gets_no_mpi4py_shim(tmp_path):
    source = """
import os, sys

def test_imports(pytestconfig):
    "A string that mentions pytest.mark.ranks does not count."
    assert pytestconfig.pluginmanager.has_plugin("shoal") and "SHOAL_MPI4PY" not in os.environ
    assert not {"numpy", "psutil", "cloudpickle", "shoal.kernels"} & set(sys.modules)
"""
    run = run_pytest(tmp_path, source)
    assert "1 passed" in run.output, run.output
