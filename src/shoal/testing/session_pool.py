"""A pool of ranks that each run a pytest session, as seen from the controller, which is pytest's own process."""

import itertools
import math
import os
import re
import signal
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pytest

from shoal.testing.messages import (
    CompletedTest,
    Interruption,
    PhaseReport,
    RankWarning,
    SessionOptions,
    Severity,
    TimerUpdate,
    get_test_id,
)
from shoal.testing.process_starters import ForkServer
from shoal.testing.rank_pool import RankPool, WorkerExit
from shoal.testing.reports import RankResult, describe_interruptions, merge_results
from shoal.testing.worker import TaskFailure, Worker

GRACE_SECONDS = 5.0
"""How long a rank may continue a test that has failed or timed out, and how long it may take to end its session."""
_INTERRUPTION_TIMEOUT_SECONDS = 1.0  # for a rank to report where SIGINT has interrupted it


class SessionPool:
    """One rank per element of `environments`. Each collects `test_files`, and then runs the tests it is sent."""

    def __init__(
        self, config: pytest.Config, fork_server: ForkServer, test_files: list[str], environments: list[dict[str, str]]
    ) -> None:
        self._config = config
        self._ranks = range(len(environments))
        self._test_counter = itertools.count()
        directory = config._tmp_path_factory.mktemp("ranks")  # type: ignore[attr-defined]
        arguments = [*map(str, config.invocation_params.args)]
        arguments.insert(arguments.index("--") if "--" in arguments else len(arguments), "--capture=no")
        is_capturing = config.getoption("capture", "no") != "no"
        if "coverage" in sys.modules and (coverage := sys.modules["coverage"].Coverage.current()):
            # The controller's coverage.py combines the files whose names start with the name of its own data file.
            prefix = f"{Path(coverage.get_option('run:data_file')).absolute()}.{os.getpid()}.{directory.name}"
            for rank, environment in enumerate(environments):
                environment["COVERAGE_FILE"] = f"{prefix}.{rank}.data"
        self._options = SessionOptions(arguments, test_files, environments, directory, is_capturing)
        self._output_files = {
            (rank, name): self._options.get_output_path(rank, name).open("w+", errors="replace")
            for rank in self._ranks
            for name in ("stdout", "stderr")
        }
        self._busy_ranks: set[int] = set()  # the ranks that have not sent their last message about the current test
        self.is_reusable = False  # whether the last test has left every rank able to run another
        self._pool = RankPool(len(environments), fork_server)
        self._pool.submit(_run_session, self._options, ranks=self._ranks)

    def run_test(self, item: pytest.Item, next_item: pytest.Item | None) -> list[pytest.TestReport]:
        """Run `item` on every rank, and return the merged reports. `next_item` is the next test of this pool."""
        self.is_reusable = False
        self._busy_ranks = set(self._ranks)
        directory_prefix = re.sub(r"\W", "_", item.name)[:30]  # as in the name of pytest's own `tmp_path`
        test_directory = self._options.directory / f"{directory_prefix}_{next(self._test_counter)}"
        test_id, next_test_id = get_test_id(item), next_item and get_test_id(next_item)
        self._pool.submit(lambda session: session.run_test(test_id, next_test_id, test_directory), ranks=self._ranks)
        results = [RankResult(rank) for rank in self._ranks]
        try:
            self._receive_results(item, results)
        except (KeyboardInterrupt, pytest.exit.Exception) as error:
            # Wait before sending SIGINT: Ctrl-C also signals the ranks, and a second signal would abort their teardown.
            self._receive_interruptions(results)
            self._interrupt_busy_ranks(results)
            error.args = error.args or (describe_interruptions(results),)
            raise
        unfinished_results = [results[rank] for rank in self._busy_ranks if not results[rank].has_ended_test]
        self._interrupt_busy_ranks(results)
        for result in unfinished_results:
            if result.severity < Severity.INTERRUPTED:
                location = f" at {result.interrupted_location}" if result.interrupted_location else ""
                message = f"the test was still running{location}, {GRACE_SECONDS:g} s after a failure or a timeout"
                result.add_failure(item, message, Severity.INTERRUPTED)
        completions = [result.completion for result in results if result.completion]
        self.is_reusable = sum(completion.is_reusable for completion in completions) == len(self._ranks)
        for (rank, stream_name), file in self._output_files.items():
            if text := file.read():
                results[rank].output.append((f"Captured {stream_name}", text))
        for warning in dict.fromkeys(warning for completion in completions for warning in completion.warnings):
            self._record_warning(item, warning)
        return merge_results(item, results)

    def close(self) -> None:
        """End the ranks' sessions, which tears down their fixtures. Kill the ranks that have not exited in time."""
        self._pool.close(GRACE_SECONDS)
        for file in self._output_files.values():
            file.close()

    def _receive_results(self, item: pytest.Item, results: list[RankResult]) -> None:
        """Update `results` until no rank is busy, or until `GRACE_SECONDS` after a failure or a rank's timeout."""
        failure_deadline = math.inf
        timer_deadlines = [math.inf for _ in self._ranks]
        while reply := self._receive_outcome(deadline=min(failure_deadline, *timer_deadlines)):
            rank, outcome = reply
            if isinstance(outcome, TimerUpdate):
                timer_deadlines[rank] = time.monotonic() + outcome.timeout_seconds + GRACE_SECONDS
                continue
            if isinstance(outcome, PhaseReport):
                data = outcome.data | {"nodeid": item.nodeid}  # The rank's session may have another node ID.
                report = self._config.hook.pytest_report_from_serializable(config=self._config, data=data)
                results[rank].add_report(report, outcome.severity)
                results[rank].deadlock = results[rank].deadlock or outcome.deadlock
                if type(report) is not pytest.TestReport:  # a subtest's failure does not end the test
                    continue
            else:
                self._busy_ranks.remove(rank)
                if isinstance(outcome, CompletedTest):
                    results[rank].completion = outcome
                elif isinstance(outcome, Interruption):
                    results[rank].interrupted_location = outcome.location
                    raise outcome.error
                else:
                    results[rank].add_failure(item, _describe_abnormal_end(outcome), Severity.FAILED)
            if results[rank].severity >= Severity.RAISED_SHOAL_ERROR:
                failure_deadline = min(failure_deadline, time.monotonic() + GRACE_SECONDS)

    def _interrupt_busy_ranks(self, results: list[RankResult]) -> None:
        for rank in self._busy_ranks:
            with suppress(psutil.NoSuchProcess):
                self._pool.processes[rank].send_signal(signal.SIGINT)
        self._receive_interruptions(results)

    def _receive_interruptions(self, results: list[RankResult]) -> None:
        """Wait briefly for each busy rank to be interrupted or to exit, and discard its other messages."""
        deadline = time.monotonic() + _INTERRUPTION_TIMEOUT_SECONDS
        while reply := self._receive_outcome(deadline):
            rank, outcome = reply
            if isinstance(outcome, Interruption):
                results[rank].interrupted_location = outcome.location
            if isinstance(outcome, Interruption | WorkerExit):
                self._busy_ranks.remove(rank)

    def _receive_outcome(self, deadline: float) -> tuple[int, Any] | None:
        return self._pool.receive_outcome(self._busy_ranks, deadline - time.monotonic())

    def _record_warning(self, item: pytest.Item, warning: RankWarning) -> None:
        arguments = {"warning_message": warnings.WarningMessage(*warning), "when": "runtest", "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments | {"nodeid": item.nodeid})


def _run_session(worker: Worker, options: SessionOptions) -> None:
    from shoal.testing.rank_session import run_session  # a slow import, needed only in the ranks

    run_session(worker, options)


def _describe_abnormal_end(outcome: WorkerExit | TaskFailure) -> str:
    if isinstance(outcome, TaskFailure):
        return f"the test could not be run\n{outcome.traceback}"
    return f"the process {outcome}"
