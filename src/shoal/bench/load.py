"""Detection of other programs whose CPU load would invalidate a timing."""

from statistics import fmean

import psutil

from shoal.transport.system.topology import get_allowed_cpus

TOLERATED_LOAD_CORES = 0.25  # Even an idle machine shows some load, because daemons use some of its 10 ms ticks.


class LoadMeter:
    """Measures the load on the cores of the affinity mask. Sample while the ranks sleep, to exclude their load."""

    def __init__(self) -> None:
        self._cores = get_allowed_cpus() or range(psutil.cpu_count())
        self._busy_core_samples: list[float] = []

    def sample_load(self, seconds: float) -> None:
        percents = psutil.cpu_percent(seconds, percpu=True)
        # A container may list only its own cores, numbered from 0.
        allowed_percents = [percents[core] for core in self._cores] if max(self._cores) < len(percents) else percents
        self._busy_core_samples.append(sum(allowed_percents) / 100)

    def get_warning(self, rank_count: int) -> str | None:
        core_count, busy_count = len(self._cores), fmean(self._busy_core_samples or [0])
        if core_count - busy_count >= min(rank_count, core_count) - TOLERATED_LOAD_CORES:
            return None
        return (
            f"the machine is too busy for reliable timings: other programs used {busy_count:.1f} of its "
            f"{core_count} cores. Run the benchmark again when they have finished."
        )
