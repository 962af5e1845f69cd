"""`shoal doctor --hosts`: run the start-up checks of `shoal run --hosts`, and benchmark each pair of hosts."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from shoal.launch.cluster.hosts import HostError, read_hosts
from shoal.launch.cluster.launcher import ClusterSpec, run_cluster_ranks
from shoal.launch.output import OutputSink
from shoal.launch.plans import RankProgram
from shoal.launch.tracker import FailurePolicy


def create_report(host_list: str | None, hostfile: Path | None) -> dict[str, Any]:
    """Return "passed", a "detail" text, and the latency and bandwidth of the "pairs" of hosts."""
    program = RankProgram([sys.executable, "-P", "-m", "shoal.cli.host_benchmark"])
    try:
        hosts = [host._replace(slot_count=1) for host in read_hosts(host_list, hostfile)]
        cluster = ClusterSpec(hosts)
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            print_error = partial(print, file=stderr)
            exits = run_cluster_ranks(cluster, program, OutputSink(), FailurePolicy(), print_message=print_error)
    except HostError as error:
        return {"passed": False, "detail": str(error), "pairs": []}
    if failure := next((rank_exit for rank_exit in exits if rank_exit.code), None):
        return {"passed": False, "detail": f"{failure}\n{stderr.getvalue()}".rstrip(), "pairs": []}
    description, rows = json.loads(stdout.getvalue().splitlines()[-1])
    pairs = [
        {"hosts": [hosts[first].name, hosts[second].name], "latency_us": latency, "megabytes_per_second": bandwidth}
        for first, second, latency, bandwidth in rows
    ]
    return {"passed": True, "detail": description, "pairs": pairs}
