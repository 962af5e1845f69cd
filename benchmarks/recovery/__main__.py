"""Timing the recovery from a killed rank: `python -m benchmarks.recovery [shrink] [restart] [footprint] [gpt2]`."""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from benchmarks import peers

SCRIPT_DIRECTORY = Path(__file__).parent
SHOAL_RUN = [sys.executable, "-m", "shoal", "run"]
SHRINK_RANK_COUNT, TRAINING_RANK_COUNT = 4, 2
GPT2_STEP_COUNT = 400
WARM_UP_SECONDS, KILL_INTERVAL_SECONDS = 10.0, 4.0


class Step(NamedTuple):
    """One training step of one rank. The times are those of `time.monotonic()`."""

    rank: int
    pid: int
    number: int
    start_time: float
    end_time: float


class TrainingJob:
    """A job of `training.py` or `gpt2.py`, observed through the steps that it prints."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self.pids: dict[int, int] = {}

    def read_step(self) -> Step:
        return self._parse_step(next(self._lines))

    def read_remaining_steps(self) -> list[Step]:
        return [self._parse_step(line) for line in self._lines]

    def _parse_step(self, line: str) -> Step:
        rank, pid, number, start_time, end_time = line.split()
        self.pids[int(rank)] = int(pid)
        return Step(int(rank), int(pid), int(number), float(start_time), float(end_time))

    def read_steps_until(self, deadline: float) -> list[Step]:
        steps = [self.read_step()]
        while steps[-1].end_time < deadline:
            steps.append(self.read_step())
        return steps

    def recover_from_kill(self, rank: int) -> float:
        """Kill `rank`, and return the seconds until its replacement has finished a step."""
        killed_pid, kill_time = self.pids[rank], time.monotonic()
        os.kill(killed_pid, signal.SIGKILL)
        step = self.read_step()
        while step.rank != rank or step.pid == killed_pid:
            step = self.read_step()
        return step.end_time - kill_time


@contextmanager
def start_training(launcher: Sequence[str], *arguments: str, script: str = "training.py") -> Iterator[TrainingJob]:
    command = [*launcher, str(SCRIPT_DIRECTORY / script), *arguments]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout
        try:
            yield TrainingJob(process.stdout)
        finally:
            process.terminate()
            process.communicate()


def measure_shrink(round_count: int) -> None:
    bin_directory = peers.install_peer("openmpi")
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--with-ft", "ulfm"]
    launchers = {
        "shoal": [*SHOAL_RUN, "-n", SHRINK_RANK_COUNT],
        "Open MPI's ULFM": [bin_directory / "mpiexec", *flags, "-n", SHRINK_RANK_COUNT, bin_directory / "python"],
    }
    env = os.environ | {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
    times: dict[str, list[float]] = {name: [] for name in launchers}
    for _ in range(round_count):
        for name, launcher in launchers.items():
            command = ["timeout", "60", *map(str, launcher), str(SCRIPT_DIRECTORY / "shrink.py")]
            times[name] += map(float, subprocess.run(command, env=env, capture_output=True).stdout.split())
    print(f"From a kill to the survivors' next all-reduce, {SHRINK_RANK_COUNT} ranks (target: 100 ms, and ULFM's)")
    for name, seconds in times.items():
        print(f"  {name}: {_format_times(seconds)}, {round_count - len(seconds)} of {round_count} runs failed")


def measure_restart(round_count: int) -> None:
    print(f"From a kill to the next finished step, {TRAINING_RANK_COUNT} ranks (target: 1 s)")
    with start_training([*SHOAL_RUN, "-n", str(TRAINING_RANK_COUNT), "--respawn", str(round_count)]) as job:
        job.read_steps_until(job.read_step().end_time + WARM_UP_SECONDS)
        overhead = _compute_overhead_fraction(job.read_steps_until(time.monotonic() + KILL_INTERVAL_SECONDS))
        print(f"  shoal: {_format_times(_time_recoveries(job, round_count))}")
        print(f"    between steps, snapshots included: {overhead:.1%} (target: 5%)")
    # Without this variable, torchrun reuses its store, where restarted ranks find the Gloo addresses of dead ranks.
    torchrun = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable]
    torchrun += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun += [f"--nproc-per-node={TRAINING_RANK_COUNT}", f"--max-restarts={round_count}"]
    with TemporaryDirectory() as directory, start_training(torchrun, f"{directory}/checkpoint") as job:
        job.read_steps_until(job.read_step().end_time + KILL_INTERVAL_SECONDS)
        print(f"  torchrun, Gloo and a checkpoint: {_format_times(_time_recoveries(job, round_count))}")


def measure_footprint(round_count: int) -> None:
    recovery_count = 20 * round_count
    print(f"The resources of a surviving rank over {recovery_count} recoveries (target: flat)")
    with start_training([*SHOAL_RUN, "-n", str(TRAINING_RANK_COUNT), "--respawn", str(recovery_count)]) as job:
        for recovery_index in range(recovery_count + 1):
            job.read_steps_until(job.read_step().end_time + 0.1)
            if recovery_index % (recovery_count // 4) == 0:
                process = psutil.Process(job.pids[0])
                megabytes = process.memory_info().rss / 1e6
                counts_text = f"{process.num_fds()} open files, {process.num_threads()} threads"
                print(f"  {recovery_index}: {megabytes:.0f} MB, {counts_text}")
            if recovery_index < recovery_count:
                job.recover_from_kill(rank=1)


def measure_gpt2(round_count: int) -> None:
    kill_count = 4 * round_count
    print(f"A small GPT-2 on {TRAINING_RANK_COUNT} ranks (target: equal bits after {kill_count} kills, and 5%)")
    for wrapper in ("ddp", "fsdp2"):
        expected, overhead = _run_gpt2(wrapper, kill_steps=[])
        kill_steps = sorted(random.Random(0).sample(range(1, GPT2_STEP_COUNT - 20), kill_count))
        actual, _ = _run_gpt2(wrapper, kill_steps)
        outcome = "equal bits" if actual == expected else f"WRONG: {actual}, expected {expected}"
        print(f"  {wrapper}: {outcome}. Between the steps of a run without kills: {overhead:.1%}", flush=True)


def _run_gpt2(wrapper: str, kill_steps: Sequence[int]) -> tuple[list[str], float]:
    """Kill a rank after each of `kill_steps`. Return each rank's digest, and the overhead since the last kill."""
    launcher = [*SHOAL_RUN, "-n", str(TRAINING_RANK_COUNT), "--respawn", str(len(kill_steps) or 1)]
    with TemporaryDirectory() as directory:
        arguments = wrapper, f"--steps={GPT2_STEP_COUNT}", f"--output={directory}"
        with start_training(launcher, *arguments, script="gpt2.py") as job:
            for kill_index, kill_step in enumerate(kill_steps):
                rank = kill_index % TRAINING_RANK_COUNT
                step = job.read_step()
                while step.rank != rank or step.number < kill_step:
                    step = job.read_step()
                job.recover_from_kill(rank)
            steps = job.read_remaining_steps()
        digests = [Path(directory, str(rank)).read_text() for rank in range(TRAINING_RANK_COUNT)]
    return digests, _compute_overhead_fraction(steps)


def _compute_overhead_fraction(steps: Sequence[Step]) -> float:
    """Return the fraction of the time spent between `steps`, where `shoal.steps` copies and hashes the state.

    Only the shortest gap before each step counts, since the other ranks' gaps include waiting for the slowest rank.
    """
    gaps: defaultdict[int, list[float]] = defaultdict(list)
    for rank in range(TRAINING_RANK_COUNT):
        for previous_step, next_step in pairwise(step for step in steps if step.rank == rank):
            gaps[next_step.number].append(next_step.start_time - previous_step.end_time)
    return sum(map(min, gaps.values())) / (steps[-1].end_time - steps[0].start_time)


def _time_recoveries(job: TrainingJob, round_count: int) -> list[float]:
    times = []
    for kill_index in range(round_count):
        kill_time = time.monotonic()
        times.append(job.recover_from_kill(kill_index % TRAINING_RANK_COUNT))
        job.read_steps_until(max(kill_time + KILL_INTERVAL_SECONDS, time.monotonic() + 0.5))
    return times


def _format_times(seconds: Sequence[float]) -> str:
    return f"median {1e3 * median(seconds):.0f} ms, slowest {1e3 * max(seconds):.0f} ms" if seconds else "no result"


def main() -> None:
    parts = {"shrink": measure_shrink, "restart": measure_restart, "footprint": measure_footprint, "gpt2": measure_gpt2}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: all)")
    parser.add_argument(
        "--rounds", type=int, default=5, help="kills to time. footprint makes 20 times as many, and gpt2 4 times"
    )
    args = parser.parse_args()
    if unknown_parts := set(args.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown_parts))}")
    for name in args.parts or parts:
        parts[name](args.rounds)


if __name__ == "__main__":
    main()
