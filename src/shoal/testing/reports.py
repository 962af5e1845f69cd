"""Merging the ranks' reports on one test into the reports that pytest shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest

from shoal.core.errors import format_ranks
from shoal.testing.messages import CompletedTest, DeadlockSite, Severity


@dataclass
class RankResult:
    """What one rank has reported on the current test. `output` has `(title, text)` for its stdout and stderr."""

    rank: int
    reports: list[pytest.TestReport] = field(default_factory=list)
    severity: Severity = Severity.SKIPPED
    output: list[tuple[str, str]] = field(default_factory=list)
    completion: CompletedTest | None = None
    deadlock: DeadlockSite | None = None
    interrupted_location: str | None = None

    @property
    def has_ended_test(self) -> bool:
        return any(report.when == "teardown" for report in self.reports)

    def add_report(self, report: pytest.TestReport, severity: Severity) -> None:
        self.reports.append(report)
        self.severity = max(self.severity, severity)

    def add_failure(self, item: pytest.Item, message: str, severity: Severity) -> None:
        """Fail the phase that the rank was in when it stopped reporting."""
        phases = [report.when for report in self.reports]
        if not phases:
            self.reports.append(create_report(item, "setup"))
        is_call_pending = "call" not in phases and self.reports[0].passed
        self.add_report(create_report(item, "call" if is_call_pending else "teardown", message), severity)


def create_report(item: pytest.Item, phase: Literal["setup", "call", "teardown"], error: str = "") -> pytest.TestReport:
    """Return a report of `phase`, which has failed if `error` is not empty."""
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    outcome: Literal["failed", "passed"] = "failed" if error else "passed"
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, error or None, phase)


def merge_results(item: pytest.Item, results: Sequence[RankResult]) -> list[pytest.TestReport]:
    """Return the reports of the rank with the highest `severity`, with every rank's output and other errors."""
    for result in results:
        _explain_deadlock(result, results)
    primary_result = max(results, key=lambda result: result.severity)
    reports = list(primary_result.reports)
    other_results = [result for result in results if result is not primary_result]
    if not primary_result.has_ended_test:
        reports.append(create_report(item, "teardown"))
    sections = []
    for result in primary_result, *other_results:
        report_sections = result.reports[-1].sections if result.reports else []
        sections += [(f"{title} on rank {result.rank}", text) for title, text in [*result.output, *report_sections]]
    for report in reports:
        report.sections = sections
        if report.failed:
            _annotate_failure(report, primary_result.rank, other_results)
    return reports


def describe_interruptions(results: Sequence[RankResult]) -> str:
    """Return where the ranks that had not ended the test were interrupted, as in "ranks 0, 2 at test_a.py:7"."""
    ranks_by_location: dict[str, list[int]] = {}
    for result in results:
        if result.interrupted_location and not result.has_ended_test:
            ranks_by_location.setdefault(result.interrupted_location, []).append(result.rank)
    return "; ".join(f"{format_ranks(ranks)} at {location}" for location, ranks in ranks_by_location.items())


def _explain_deadlock(result: RankResult, results: Sequence[RankResult]) -> None:
    """If `result` has a deadlock with ranks that had ended the test, make that the summary of its failure.

    Those ranks wait in the plugin's barrier after the test, which the original message shows as if the test called it.
    """
    if not result.deadlock:
        return
    ended_ranks = [peer.rank for peer in results if peer.rank in result.deadlock.ranks and not peer.deadlock]
    longrepr: Any = next((report.longrepr for report in result.reports if report.failed), None)
    if ended_ranks and (crash := getattr(longrepr, "reprcrash", None)):
        cause = f"the call at {result.deadlock.location} waited for {format_ranks(ended_ranks)}"
        crash.message = f"shoal.Deadlock: {cause}, which had already ended the test"


def _annotate_failure(report: pytest.TestReport, rank: int, other_results: list[RankResult]) -> None:
    """Add the errors and skips of `other_results` to the failed `report` of `rank`, with each distinct traceback."""
    other_errors = [
        f"rank {result.rank}: {_summarize_report(other_report)}"
        for result in other_results
        for other_report in result.reports
        if not other_report.passed
    ]
    longrepr: Any = report.longrepr
    if not hasattr(longrepr, "addsection"):
        report.longrepr = "\n".join([f"rank {rank}: {longrepr}", *other_errors])
        return
    if longrepr.reprcrash:
        longrepr.reprcrash.message = f"rank {rank}: {longrepr.reprcrash.message}"
    longrepr.addsection(f"Raised on rank {rank}", "\n".join(other_errors) or "No other rank raised an error.")
    # After a timeout, the rank that hangs and the ranks that wait for it have the same error on different lines.
    shown_locations = {None, _get_crash_location(report)}
    for result in other_results:
        for other_report in result.reports:
            if result.severity == Severity.FAILED and _get_crash_location(other_report) not in shown_locations:
                shown_locations.add(_get_crash_location(other_report))
                longrepr.addsection(f"Also raised on rank {result.rank}", other_report.longreprtext)


def _get_crash_location(report: pytest.TestReport) -> tuple[str, int] | None:
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.path, crash.lineno) if crash else None


def _summarize_report(report: pytest.TestReport) -> str:
    """Return the first line of the error of `report`, or of its reason for a skip."""
    if isinstance(report.longrepr, tuple):
        _path, _line_number, message = report.longrepr
    elif crash := getattr(report.longrepr, "reprcrash", None):
        message = crash.message
    else:
        message = str(report.longrepr)
    return message.strip().partition("\n")[0]
