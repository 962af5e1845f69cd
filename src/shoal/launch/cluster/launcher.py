"""Running a job on several hosts, from connecting to them to the exits of its ranks."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from shoal.launch.binding import Binding
from shoal.launch.cluster.cluster_ranks import ClusterHost, ClusterRanks
from shoal.launch.cluster.connection import HostConnection
from shoal.launch.cluster.handshake import inspect_hosts, select_network
from shoal.launch.cluster.hosts import HostSpec, assign_ranks, resolve_slot_counts
from shoal.launch.local_ranks import create_log
from shoal.launch.output import OutputSink
from shoal.launch.plans import JobSpec, RankProgram
from shoal.launch.signals import FORWARDED_SIGNALS, capture_signals
from shoal.launch.tracker import FailurePolicy, RankExit, RankTracker
from shoal.runtime import descriptors
from shoal.runtime.launcher_log import LogStore

DESCRIPTORS_PER_HOST = 3  # the stdin, stdout and stderr of its ssh or srun process
KEEPALIVE_TIMEOUT_SECONDS = 1800.0  # how long a host may be unreachable: a short outage must not fail a job
FAILOVER_TIMEOUT_SECONDS = 20.0  # replaces KEEPALIVE_TIMEOUT_SECONDS if there is a spare host, one without ranks
_EXPORTED_VARIABLES = re.compile(
    r"PATH|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|(PYTHON|SHOAL_|UCX_|GLOO_|NCCL_)\w+|\w+_NUM_THREADS"
)


class ClusterSpec(NamedTuple):
    """The hosts of a job. If `rank_count` is None, each host runs its maximum number of ranks, its slot count."""

    hosts: Sequence[HostSpec]
    rank_count: int | None = None
    detects_slot_counts: bool = False
    """A host without a slot count gets one slot for each of its GPUs, or else of its cores (`-n auto`)."""


def run_cluster_ranks(
    cluster: ClusterSpec,
    program: RankProgram,
    sink: OutputSink,
    policy: FailurePolicy,
    *,
    binding: Binding = Binding.NONE,
    print_message: Callable[[str], None],
) -> list[RankExit]:
    """Run `program` on `cluster`, and return the exits, root cause first. Raise `HostError` if a host is unusable."""
    can_respawn = policy.respawn_limit > 0
    with ExitStack() as stack:
        log = stack.enter_context(create_log(LogStore))
        hosts = _connect_hosts(cluster, program.variables, stack, uses_spares=can_respawn)
        spec = JobSpec([program] * sum(len(host.ranks) for host in hosts), binding=binding)
        descriptors.raise_descriptor_limit(len(spec.programs))  # for the files of `--log-dir`
        pending_signals = stack.enter_context(capture_signals(FORWARDED_SIGNALS))
        stack.enter_context(sink)
        ranks = stack.enter_context(ClusterRanks(hosts, spec, log, print_message, can_respawn=can_respawn))
        ranks.start_ranks(sink)
        return RankTracker(ranks, log, policy).wait_for_exits(pending_signals)


def _connect_hosts(
    cluster: ClusterSpec, variables: Mapping[str, str], stack: ExitStack, *, uses_spares: bool
) -> list[ClusterHost]:
    """Start and check the agent process, which runs a host's ranks, on each host. `stack` closes the connections."""
    slot_counts = resolve_slot_counts(cluster.hosts, cluster.rank_count)
    active_count = sum(map(bool, assign_ranks(slot_counts, cluster.rank_count)))
    specs = cluster.hosts if uses_spares else cluster.hosts[:active_count]
    keepalive_timeout_seconds = FAILOVER_TIMEOUT_SECONDS if len(specs) > active_count else KEEPALIVE_TIMEOUT_SECONDS
    descriptors.raise_descriptor_limit(DESCRIPTORS_PER_HOST * len(specs))
    connections = []
    for spec in specs:
        connections.append(HostConnection(spec, keepalive_timeout_seconds))
        stack.callback(connections[-1].close)
    exports = {name: value for name, value in os.environ.items() if _EXPORTED_VARIABLES.fullmatch(name)}
    infos = inspect_hosts(connections, {**exports, **variables}, detect_rank_count=cluster.detects_slot_counts)
    for connection in connections:
        connection.discard_stderr()
    endpoints = select_network(connections, infos, variables)
    # An explicit slot count takes precedence over a detected one, and that over an equal share of the ranks.
    slot_counts = [specs[index].slot_count or info.rank_count or slot_counts[index] for index, info in enumerate(infos)]
    rank_ranges = assign_ranks(slot_counts, cluster.rank_count)
    return [
        ClusterHost(connection, *endpoints[index], slot_counts[index], rank_ranges[index], index)
        for index, connection in enumerate(connections)
    ]
