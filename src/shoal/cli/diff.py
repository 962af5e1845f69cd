"""`shoal diff`: find the first difference between two recorded runs."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import click

from shoal.cli import discard_stdout
from shoal.core.text import escape_control_characters


@click.command("diff")
@click.argument("first_path", type=Path, metavar="A")
@click.argument("second_path", type=Path, metavar="B")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one line of JSON.")
def print_difference(first_path: Path, second_path: Path, as_json: bool) -> None:
    """Report the first cause of the differences between two recorded runs.

    A and B are directories that `shoal run --record` has written.
    The exit code is 0 if the runs are equal, 1 if they differ, and 2 if a record cannot be read.
    """
    from shoal.recording.record_format import RecordError
    from shoal.recording.report import compare_records

    try:
        report = compare_records(first_path, second_path)
    except RecordError as error:
        click.echo(f"shoal diff: {escape_control_characters(str(error))}", err=True)
        sys.exit(2)
    try:
        click.echo(json.dumps(asdict(report)) if as_json else escape_control_characters(report.message))
    except BrokenPipeError:  # as under `| head -1`, where the exit code must still be the result
        discard_stdout()
    sys.exit(int(not report.equal))
