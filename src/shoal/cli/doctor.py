"""`shoal doctor`: print which transports are available on this machine, and the result of a self-test."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from shoal.cli.host_options import hostfile_option, hosts_option


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@hosts_option
@hostfile_option
def run_diagnostics(as_json: bool, host_list: str | None, hostfile: Path | None) -> None:
    """Report which transports are available and why, and test two local ranks. Exits with 1 if that test fails.

    With --hosts or --hostfile, check that a job can run on those hosts instead, and measure the latency and
    bandwidth between each pair of hosts.
    """
    if host_list is not None or hostfile:
        from shoal.cli import host_diagnostics

        report = host_diagnostics.create_report(host_list, hostfile)
        click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_format_host_report(report)))
        sys.exit(int(not report["passed"]))
    from shoal.cli import diagnostics

    report = diagnostics.create_report()
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_format_report(report)))
    sys.exit(int(not report["self_test"]["passed"]))


def _format_host_report(report: dict[str, Any]) -> Iterator[str]:
    yield f"hosts: {'passed' if report['passed'] else 'FAILED'}, {report['detail']}"
    for pair in report["pairs"]:
        yield "{hosts[0]} and {hosts[1]}: {latency_us} µs one way, {megabytes_per_second} MB/s".format(**pair)


def _format_report(report: dict[str, Any]) -> Iterator[str]:
    cores, cache, self_test = report["cores"], report["kernel_cache"], report["self_test"]
    versions = (f"{name} {version or 'not installed'}" for name, version in report["versions"].items())
    yield f"versions: {', '.join(versions)}"
    limits = f"affinity mask: {cores['allowed']}, cgroup CPU quota: {cores['quota'] or 'none'}"
    yield f"cores: {cores['usable']} usable ({limits})"
    if distance := report["core_distance"]:
        yield "barrier latency: {step_ns} ns between cores {cores[0]} and {cores[1]}".format(**distance)
    else:
        yield "barrier latency: not measured, because it requires two ranks on two cores with shared memory"
    if cache["writable"]:
        yield f"kernel cache: {cache['kernels']} kernels in {cache['folder']}"
    else:
        directory = cache["folder"] or "the home directory"
        yield f"kernel cache: cannot write to {directory}, so each process compiles its kernels: set SHOAL_CACHE_DIR"
    yield f"self-test: {'passed' if self_test['passed'] else 'FAILED'}, {self_test['detail']}"
    for name, transport in report["engines"].items():
        yield f"{name}: {'available' if transport['available'] else 'skipped'}, {transport['reason']}"
    yield from (f"note: {note}" for note in report["notes"])
