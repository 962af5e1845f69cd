"""`python -m benchmarks.hosts.model`: a cost model of an all-reduce between hosts.

It counts the steps in each rank's schedule, the list of sends, waits and local calls that implements the all-reduce.
With `--check`, as root, it also times real runs on up to 16 hosts on this machine, and compares them with the model.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.filesize import decimal
from typer import Option

from benchmarks.hosts.cluster import Cluster, get_unavailable_reason
from benchmarks.hosts.mpi_launchers import make_mpiexec_command
from benchmarks.report import create_table
from shoal.algorithms import schedule
from shoal.algorithms.expressions import get_traced_value
from shoal.algorithms.operands import CallBlocks
from shoal.algorithms.placement import Placement
from shoal.algorithms.selection import build_schedule
from shoal.bench.case import BenchmarkCase
from shoal.bench.job import FRONTENDS, BenchmarkJob
from shoal.core.call import CallBuilder
from shoal.core.dtypes import NUMERIC_DTYPES
from shoal.transport.system.topology import get_allowed_cpus

MODELLED_SIZES, MEASURED_SIZES = (8, 100_000, 100_000_000), (8, 3_000_000)
WAIT_SECONDS, MESSAGE_SECONDS, LOCAL_CALL_SECONDS = 10e-6, 10e-6, 3e-6  # assumed, not measured
BYTES_PER_SECOND = 10e9  # the assumed bandwidth of a host


class AllReduceCost(NamedTuple):
    """The network waits, messages and intra-host calls of a host's first rank, and the bytes that the host sends."""

    wait_count: int
    message_count: int
    local_call_count: int
    sent_bytes: int

    def estimate_seconds(self) -> float:
        network_seconds = self.wait_count * WAIT_SECONDS + self.message_count * MESSAGE_SECONDS
        return network_seconds + self.local_call_count * LOCAL_CALL_SECONDS + self.sent_bytes / BYTES_PER_SECOND


def unroll_steps(steps: Sequence[schedule.Step]) -> Iterator[schedule.Step]:
    """Repeat the stages of each pipeline with the sizes of its first chunk, which approximate the other chunks."""
    for step in steps:
        if isinstance(step, schedule.PipelineStep):
            for stage in step.stages * get_traced_value(step.chunk_count):
                yield from stage
        else:
            yield step


def list_steps(placement: Placement, rank: int, array_bytes: int) -> list[schedule.Step]:
    call = CallBuilder(rank, placement.size).all_reduce(NUMERIC_DTYPES["float32"], array_bytes // 4, "sum")
    builder = schedule.ScheduleBuilder(placement, rank, schedule.AlgorithmLimits())
    array = schedule.BufferSlice(0, array_bytes)
    build_schedule(builder, CallBlocks(call, rank, lambda _: array, lambda _: array, array.resize(8)))
    return list(unroll_steps(builder.steps))


def count_cost(host_count: int, local_size: int, array_bytes: int) -> AllReduceCost:
    placement = Placement([host_index for host_index in range(host_count) for _ in range(local_size)])
    schedules = [list_steps(placement, rank, array_bytes) for rank in range(local_size)]
    send_sizes = [
        [get_traced_value(step.source.size_bytes) for step in steps if isinstance(step, schedule.SendStep)]
        for steps in schedules
    ]
    wait_count = sum(isinstance(step, schedule.WaitStep) for step in schedules[0]) - 1  # the last wait never blocks
    local_calls = [step for step in schedules[0] if isinstance(step, schedule.LocalCallStep)]
    local_call_count = sum(get_traced_value(step.condition) != 0 for step in local_calls)
    return AllReduceCost(wait_count, sum(map(bool, send_sizes[0])), local_call_count, sum(map(sum, send_sizes)))


def measure_seconds(host_count: int) -> list[float]:
    """Return the time of an all-reduce of each of the MEASURED_SIZES, with one rank on each host."""
    with closing(Cluster(host_count)) as cluster:
        command = make_mpiexec_command("openmpi", cluster, range(host_count), link="ucx")
        with closing(BenchmarkJob(command, FRONTENDS["numpy"], host_count)) as job:
            timings = [
                job.measure_case(BenchmarkCase("all_reduce", size), budget_seconds=0.3) for size in MEASURED_SIZES
            ]
    assert all(timing and not timing.mismatch_count for timing in timings)
    return [timing.seconds for timing in timings if timing]


def main(check: Annotated[bool, Option(help="Compare with real runs.")] = False) -> None:
    console = Console(width=160, highlight=False)
    table = create_table("The model, for hosts of 8 ranks", "hosts", "array", *AllReduceCost._fields, "ms")
    for host_count in (2, 10, 100, 1000):
        for size in MODELLED_SIZES:
            cost = count_cost(host_count, local_size=8, array_bytes=size)
            table.add_row(str(host_count), decimal(size), *map(str, cost), f"{1e3 * cost.estimate_seconds():.3g}")
    console.print(table)
    if not check:
        return
    if reason := get_unavailable_reason():
        raise SystemExit(reason)
    # One machine has no network latency, so only messages and bytes cost time. The run on 2 hosts gives both costs.
    measurements = {host_count: measure_seconds(host_count) for host_count in (2, 4, 8, 16)}
    message_seconds, large_seconds = measurements[2]
    large_cost = count_cost(host_count=2, local_size=1, array_bytes=max(MEASURED_SIZES))
    byte_seconds = (large_seconds - large_cost.message_count * message_seconds) / large_cost.sent_bytes
    table = create_table("Hosts of 1 rank on this machine", "hosts", "array", "model, µs", "measured, µs")
    for host_count, times in measurements.items():
        ranks_per_core = max(1, host_count / len(get_allowed_cpus()))
        for size, seconds in zip(MEASURED_SIZES, times, strict=True):
            cost = count_cost(host_count, local_size=1, array_bytes=size)
            estimate = ranks_per_core * (cost.message_count * message_seconds + cost.sent_bytes * byte_seconds)
            table.add_row(str(host_count), decimal(size), f"{1e6 * estimate:,.0f}", f"{1e6 * seconds:,.0f}")
    console.print(table)


if __name__ == "__main__":
    typer.run(main)
