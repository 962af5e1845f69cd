"""Describing a job, and deriving each rank's plan: the `subprocess.Popen` arguments and the CPU affinity."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal.launch import shim_environment
from shoal.launch.binding import Binding
from shoal.launch.environment import HostPlacement, create_rank_environments, create_single_host_placement
from shoal.launch.output import OutputForwarder
from shoal.launch.supervisor import ProcessPlan
from shoal.runtime.launcher_log import LogStore, get_log_variables
from shoal.transport.system.topology import count_usable_cores, group_cpus_by_core


class RankProgram(NamedTuple):
    """The command of one rank, the variables to add to its environment, and its working directory."""

    command: Sequence[str]
    variables: Mapping[str, str] = {}
    directory: str | None = None


class JobSpec(NamedTuple):
    """A job to start. `programs` has an entry for each rank, and every rank inherits the descriptors `pass_fds`."""

    programs: Sequence[RankProgram]
    pass_fds: Sequence[int] = ()
    binding: Binding = Binding.NONE
    uses_mpi4py_shim: bool = True
    inherits_stdin: bool = True
    placement: HostPlacement | None = None
    """Set if `programs` are only the ranks of this host, in a job on several hosts."""


def create_rank_plans(
    spec: JobSpec, log: LogStore, output: OutputForwarder, extra_variables: Mapping[str, str]
) -> list[ProcessPlan]:
    """Return the plan of each rank of `spec`, with new pipes from `output`."""
    rank_count = len(spec.programs)
    cpu_sets = spec.binding.assign_cpus(rank_count)
    # Every rank of this host gets the same number of threads, because that number can affect floating-point results.
    core_counts = [len(group_cpus_by_core(cpus)) for cpus in cpu_sets if cpus]
    thread_count = max(1, min([count_usable_cores() // rank_count, *core_counts]))
    placement = spec.placement or create_single_host_placement(rank_count)
    environments = create_rank_environments(placement, rank_count, thread_count)
    plans = []
    for local_rank, (program, environment) in enumerate(zip(spec.programs, environments, strict=True)):
        rank = placement.first_rank + local_rank
        environment |= {**program.variables, **extra_variables, **get_log_variables(log, rank, placement.world_size)}
        if spec.uses_mpi4py_shim:
            environment |= shim_environment.get_pmi_variables(rank, placement.world_size)
            environment |= shim_environment.get_shim_variables(environment)
        stdout, stderr = output.create_pipes(rank)
        if stdout is not None:
            environment.setdefault("PYTHONUNBUFFERED", "1")
        # All ranks share a terminal, so that a debugger works on any of them. Only rank 0 inherits any other stdin.
        inherits_stdin = spec.inherits_stdin and (rank == 0 or os.isatty(0))
        plans.append(
            {
                "args": list(program.command),
                "env": environment,
                "cwd": program.directory,
                "stdin": None if inherits_stdin else subprocess.DEVNULL,
                "stdout": stdout,
                "stderr": stderr,
                "pass_fds": [*spec.pass_fds, log.descriptor],
                "cpus": cpu_sets[local_rank],
            }
        )
    return plans
