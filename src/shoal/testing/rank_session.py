"""The pytest session of one rank. It runs the tests that the controller, the main pytest process, requests."""

import math
import os
import sys
import traceback
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

import pytest

import shoal
from shoal.health.call_sites import library_file_cache
from shoal.runtime.process import runtime
from shoal.runtime.real_mpi4py import SHIM_DIRECTORY
from shoal.testing import RANK_SESSION_PLUGIN_NAME
from shoal.testing.messages import (
    CompletedTest,
    DeadlockSite,
    Interruption,
    PhaseReport,
    RankWarning,
    SessionOptions,
    Severity,
    TimerUpdate,
    get_test_id,
)
from shoal.testing.worker import Worker

# Only the controller distributes tests, opens the debugger and decides when to stop.
_OPTION_OVERRIDES = {"numprocesses": 0, "dist": "no", "tx": [], "usepdb": False, "trace": False, "maxfail": 0}
# Earlier ranks and tests write to pytest's cache, so a new rank must neither collect by its contents nor clear it.
_OPTION_OVERRIDES |= {"lf": False, "cacheclear": False}


def run_session(worker: Worker, options: SessionOptions) -> NoReturn:
    """Become rank `worker.rank` of a new job, and run a pytest session until the controller disconnects."""
    os.environ.clear()
    os.environ.update(options.environments[worker.rank])
    sys.path.insert(0, SHIM_DIRECTORY)
    for stream, stream_name in (sys.stdout, "stdout"), (sys.stderr, "stderr"):
        # Output goes to a file that the controller reads, so that a crash does not lose it.
        if options.is_capturing:
            with options.get_output_path(worker.rank, stream_name).open("ab") as file:
                os.dup2(file.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True, write_through=True)  # type: ignore[union-attr]
    worker.context = session = RankSession(worker, options)
    worker.fatal_errors += (KeyboardInterrupt, pytest.exit.Exception)
    sys.exit(pytest.main(options.arguments, plugins=[session]))


class RankSession:
    """A pytest plugin that replaces the loop over the tests. `test_directory` is the current test's `tmp_path`."""

    __name__ = RANK_SESSION_PLUGIN_NAME

    def __init__(self, worker: Worker, options: SessionOptions) -> None:
        from shoal.mpi import lifetime  # imported late, because it reads the rank from the environment

        self._worker, self._options = worker, options
        self._stdout = sys.stdout
        self._items: dict[str, pytest.Item] = {}
        self._collection_errors: list[str] = []
        self._warnings: list[RankWarning] = []
        self._error: BaseException | None = None
        self.test_directory = options.directory
        self.world = shoal.init()
        world_comm = self.world._comm
        group_name = "end of the test"  # of the group that runs the barrier after each test, as errors show it
        control_comm = world_comm.create_subgroup(world_comm.ranks, group_name, group_name, world_comm.timeout)
        self._control_group = shoal.Group(control_comm)
        # Initialize MPI now: `join_world` needs every rank, whereas a test may use MPI on only some ranks.
        self._communicators = [world_comm, lifetime.join_world()]

    def run_test(self, test_id: str, next_test_id: str | None, test_directory: Path) -> CompletedTest:
        """Run a test, and keep the fixtures that it shares with the test `next_test_id`."""
        if test_id not in self._items:
            advice = "Test names and parameters must be the same in every process, whatever its rank and world size."
            lines = [f"{test_id} was not collected on this rank.", *self._collection_errors, advice]
            raise LookupError("\n".join(lines))
        item = self._items[test_id]
        self.test_directory, self._warnings = test_directory, []
        item.session._setupstate.teardown_exact(item)  # in case another plugin has changed the order of the tests
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=self._items.get(next_test_id or ""))
        return CompletedTest(self._is_job_reusable(), self._warnings)

    def _is_job_reusable(self) -> bool:
        """Wait for all ranks, and return whether the job has no failure, pending request or unreceived message."""
        try:
            # If a peer is still waiting for this rank, shoal now detects a deadlock and raises on that peer.
            self._control_group.barrier()
        except shoal.Error:
            return False
        if any(comm.is_closed for comm in self._communicators):
            return False
        progress_engine = self._communicators[0].process
        progress_engine.drain_messages()
        has_unusable_group = any(comm.get_failure() or comm.has_requests() for comm in runtime.list_groups())
        return not (has_unusable_group or progress_engine.unexpected_bytes)

    @pytest.fixture
    def tmp_path(self) -> Path:
        """A temporary directory that is unique to the test, and shared by its ranks."""
        self.test_directory.mkdir(exist_ok=True)
        return self.test_directory

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        config.args = self._options.test_files
        vars(config.option).update(_OPTION_OVERRIDES, log_file=os.devnull)
        config.option.basetemp = self._options.directory / f"rank{self._worker.rank}"
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115, silences the terminal reporter, which keeps the file
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        sys.stdout = self._stdout

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[get_test_id(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors.append(f"Collecting {report.nodeid} {report.outcome}:\n{report.longreprtext}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._config = session.config
        self._worker.serve_tasks()
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self._error = call.excinfo.value if call.excinfo else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        report_data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        error, self._error = self._error, None
        deadlock = DeadlockSite(error.ranks, _locate_error(error)) if isinstance(error, shoal.Deadlock) else None
        self._worker.send_outcome(PhaseReport(report_data, _classify_report(report, error), deadlock))

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._worker.send_outcome(Interruption(excinfo.value, _locate_error(excinfo.value)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_enter_pdb(self) -> None:
        pytest.fail("breakpoint() does not work with @pytest.mark.ranks: ranks have no standard input", pytrace=False)

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool:
        """Use the method "signal", which leaves a traceback. The controller stops a rank that misses the signal."""
        import pytest_timeout  # type: ignore[import-untyped]

        if not pytest_timeout.is_debugging():
            self._worker.send_outcome(TimerUpdate(settings.timeout))
        return pytest_timeout.pytest_timeout_set_timer(item, settings._replace(method="signal"))

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self._worker.send_outcome(TimerUpdate(math.inf))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        details = warning_message.category, warning_message.filename, warning_message.lineno
        self._warnings.append(RankWarning(str(warning_message.message), *details))


def _classify_report(report: pytest.TestReport, error: BaseException | None) -> Severity:
    if report.failed:
        if error is None:
            return Severity.UNEXPECTEDLY_PASSED
        return Severity.RAISED_SHOAL_ERROR if isinstance(error, shoal.Error) else Severity.FAILED
    if report.skipped and hasattr(report, "wasxfail"):
        return Severity.XFAILED
    return Severity.PASSED if report.passed and report.when == "call" else Severity.SKIPPED


def _locate_error(error: BaseException) -> str:
    """Return "file:line" for the innermost frame of the user's code in the traceback of `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if not library_file_cache[frame.filename]), frames[-1])
    return f"{Path(frame.filename).name}:{frame.lineno}"
