"""Kills the ranks of `training.py` at random times, and compares the final digests with a run without kills.

python -m tests.recovery.chaos heat --kills 500 [--two-hosts]
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.hosts.cluster import Cluster
from shoal.recovery.snapshots import get_backup_rank

PROGRAM = Path(__file__).with_name("training.py")
RANK_COUNT = 4  # of the jobs that `main` runs
LOST_STATE_MESSAGE = "every copy of that state was lost"


class JobResult(NamedTuple):
    digests: dict
    kill_count: int
    exit_code: int
    stderr: str


def run_with_kills(program_name, step_count, rank_count, max_kills=0, seed=0, hosts=(), protect_last_copy=True):
    """Run a job, and kill ranks a random time after a line of output: in a step, a snapshot or a recovery.

    With `protect_last_copy`, a rank is not killed while it holds the only copy of a rank's state.
    """
    generator, digests, pids, killed_pids = random.Random(seed), {}, {}, set()
    launcher_command = [sys.executable, "-m", "shoal", "run", "-n", rank_count, "--respawn", max_kills]
    command = [*map(str, [*launcher_command, PROGRAM, program_name, step_count, *(host.pid for host in hosts)])]
    ranks, host_count = range(rank_count), len(hosts) or 1
    ranks_by_host = [[rank for rank in ranks if rank * host_count // rank_count == host] for host in range(host_count)]
    backup_pairs = [{rank, get_backup_rank(rank, ranks_by_host)} for rank in ranks]
    kill_steps = sorted(generator.randrange(step_count * 3 // 4) for _ in range(max_kills))
    recovering_ranks = set()  # the killed ranks whose replacement processes have not yet reported a step

    def kill_random_ranks():
        for target_rank in generator.sample(ranks, min(generator.choice([1, 1, 2]), max_kills - len(killed_pids))):
            is_last_copy = any(pair <= recovering_ranks | {target_rank} for pair in backup_pairs)
            if target_rank in pids and not (protect_last_copy and is_last_copy):
                killed_pids.add(pid := pids.pop(target_rank))
                recovering_ranks.add(target_rank)
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def handle_event(event, rank, pid, value):
        if event == "result":
            digests[rank] = value
        if event == "step" and int(value) == step_count - 1:
            release_path.touch()  # The ranks wait for this file, so no kill can arrive after a rank has finished.
        if pid in killed_pids or release_path.exists():
            return
        pids[rank] = pid
        if event == "step":
            recovering_ranks.discard(rank)
        is_recovery_kill = event == "called" and recovering_ranks and generator.random() < 0.15
        if len(killed_pids) == max_kills:
            return
        if is_recovery_kill or (
            event == "step" and not recovering_ranks and int(value) >= kill_steps[len(killed_pids)]
        ):
            time.sleep(generator.uniform(0, 0.02 if is_recovery_kill else 0.005))
            kill_random_ranks()

    with tempfile.TemporaryFile("w+") as stderr, tempfile.TemporaryDirectory() as directory:
        release_path = Path(directory, "release")
        environment = os.environ | {"CHAOS_RELEASE_FILE": str(release_path)}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=environment) as launcher:
            try:
                for event, rank, pid, value in map(str.split, launcher.stdout):
                    handle_event(event, int(rank), int(pid), value)
            except BaseException:
                launcher.kill()
                raise
        stderr.seek(0)
        return JobResult(digests, len(killed_pids), launcher.returncode, stderr.read())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("program", choices=["heat", "torch"])
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--kills-per-job", type=int, default=25)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--two-hosts", action="store_true")
    args, totals = parser.parse_args(), Counter()
    with ExitStack() as stack:
        hosts = stack.enter_context(closing(Cluster(2))).hosts if args.two_hosts else ()
        expected = run_with_kills(args.program, args.steps, RANK_COUNT, hosts=hosts)
        assert expected.exit_code == 0, expected.stderr
        while totals["kills"] < args.kills:
            seed = args.seed + totals["jobs"]
            protect_last_copy = seed % 5 != 4  # Every fifth job may lose state, and must then report that.
            actual = run_with_kills(
                args.program, args.steps, RANK_COUNT, args.kills_per_job, seed, hosts, protect_last_copy
            )
            if actual.exit_code == 0 and actual.digests == expected.digests:
                outcome = "bitwise equal"
            elif not protect_last_copy and LOST_STATE_MESSAGE in actual.stderr and not actual.digests:
                outcome = "state lost"
            else:
                outcome = "FAILED"
                print(actual.digests, actual.stderr, sep="\n")
            totals.update({"jobs": 1, "kills": actual.kill_count, outcome: 1})
            print(f"seed {seed}: {dict(totals)}", flush=True)
    sys.exit(totals["FAILED"] > 0)


if __name__ == "__main__":
    main()
