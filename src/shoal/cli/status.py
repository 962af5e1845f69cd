"""`shoal status`: show the state of each rank of this user's running jobs, and which ranks block the others."""

import json
import shlex
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shoal.core.errors import format_ranks
from shoal.core.text import escape_control_characters

if TYPE_CHECKING:
    from rich.console import RenderableType

    from shoal.health.job_status import JobStatus, RankStatus

REFRESH_INTERVAL_SECONDS = 1.0
MIN_TABLE_WIDTH = 56  # in characters, without host names. In a narrower table, rich would truncate pids.
_STATE_DESCRIPTIONS = {
    "silent": "It is unresponsive: it is stopped, or inside a call that holds the GIL.",
    "absent": "It has not joined.",
}


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print a list of jobs, as one line of JSON.")
@click.option("--watch", "is_watching", is_flag=True, help="Refresh every second, until Ctrl-C.")
def show_status(as_json: bool, is_watching: bool) -> None:
    """Show what each rank of your running jobs is doing, and which ranks block the others."""
    if sys.platform != "linux":
        click.echo("shoal status: jobs are found through their shared memory, which needs Linux", err=True)
        sys.exit(1)
    from shoal.cli.cluster_status import list_all_jobs

    with suppress(KeyboardInterrupt):
        while True:
            jobs = list_all_jobs()
            if as_json:
                click.echo(json.dumps([asdict(job) for job in jobs]))
            else:
                _print_jobs(jobs, clears_screen=is_watching)
            if not is_watching:
                return
            time.sleep(REFRESH_INTERVAL_SECONDS)


def _print_jobs(jobs: list["JobStatus"], clears_screen: bool) -> None:
    from rich.console import Console

    console = Console()
    host_width = max((len(rank.host or "") for job in jobs for rank in job.ranks), default=0)
    console.width = max(console.width, MIN_TABLE_WIDTH + host_width)
    with console:  # buffers the output into one write, so that the screen does not flicker
        if clears_screen:
            console.clear()
        for section in [section for job in jobs for section in _render_job(job)] or ["No live jobs."]:
            console.print(section)


def _render_job(job: "JobStatus") -> list["RenderableType"]:
    from rich.table import Column, Table
    from rich.text import Text

    host_titles = ["Host"] if any(rank.host for rank in job.ranks) else []
    columns = [Column(title, justify="right", no_wrap=True) for title in ("Rank", *host_titles, "Pid", "Calls done")]
    state_table = Table(
        *columns, Column("State", no_wrap=True), Column("Where", overflow="fold"), box=None, pad_edge=False
    )
    columns = [Column(title, justify="right") for title in ("Rank", "Waiting", "Moving data", "Others waited for it")]
    time_table = Table(*columns, box=None, pad_edge=False)
    for rank in job.ranks:
        cells = [str(rank.rank), *filter(None, [rank.host]), str(rank.pid or ""), str(rank.calls_done), rank.state]
        state_table.add_row(*cells, Text(_format_calls(rank)))
        durations = rank.seconds_waiting, rank.seconds_moving, rank.seconds_awaited
        time_table.add_row(str(rank.rank), *(f"{seconds:.1f} s" for seconds in durations))
    has_unlisted_ranks = len(job.ranks) < job.size and not host_titles and not _is_initializing(job)
    count_suffix = f", {len(job.ranks)} on this host" if has_unlisted_ranks else ""
    title = escape_control_characters(f"{_format_command(job.command)} ({job.size} ranks{count_suffix})")
    return [
        Text(title, "bold"),
        state_table,
        time_table,
        Text(_format_summary(job) + "\n", "bold red" if job.holding_up else ""),
    ]


def _is_initializing(job: "JobStatus") -> bool:
    return any(rank.state == "joining" for rank in job.ranks)


def _format_command(command: list[str]) -> str:
    """Format `command` without the interpreter's directory, or the `--` that `shoal run` inserts before a script."""
    arguments = command[2 if command[1:2] == ["--"] else 1 :]
    return shlex.join([*(Path(executable).name for executable in command[:1]), *arguments])


def _format_calls(rank: "RankStatus") -> str:
    """Format the pending calls of `rank`, followed by its stack or a description of its state."""
    lines = [
        f"{call.call}{'' if call.blocking else ', in the background'}: "
        f"{call.seconds:.1f} s so far, needs {format_ranks(call.waiting_for) if call.waiting_for else 'no other rank'}"
        for call in rank.calls
    ]
    lines.append(textwrap.dedent(rank.stack or _STATE_DESCRIPTIONS.get(rank.state, "")))
    return escape_control_characters("\n".join(lines).rstrip())


def _format_summary(job: "JobStatus") -> str:
    if not job.holding_up and job.slowest is not None:
        fraction = next(rank.seconds_awaited for rank in job.ranks if rank.rank == job.slowest) / job.seconds
        return f"Slowest: rank {job.slowest}. The others have waited for it for {fraction:.0%} of the run."
    if not job.holding_up:
        return "No rank is holding up the job."
    if job.deadlocked:
        return f"Waiting for each other: {format_ranks(job.holding_up)}"
    summary = f"Holding up the job: {format_ranks(job.holding_up)}"
    remote_ranks = sorted(set(job.holding_up) - {rank.rank for rank in job.ranks})
    if remote_ranks and not _is_initializing(job):
        return f"{summary}. Run this on the host of {format_ranks(remote_ranks)} for more details."
    return summary
