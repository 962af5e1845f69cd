"""Profiles and traces of real jobs. PROFILE_RUNS=20 repeats the seeded runs 20 times for each frontend."""

import io
import json
import os
import random
import re
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from shoal.health.stragglers import STRAGGLER_THRESHOLD
from shoal.profiling.rank_profile import RankProfile
from shoal.profiling.sampler import Sampler
from tests.support.assertions import catch_exception
from tests.support.jobs import SimulatedCrash

RUN_COUNT = int(os.environ.get("PROFILE_RUNS", 1))
MIN_DELAY_FRACTION = 0.1 if RUN_COUNT >= 20 else 0.3  # as a fraction of STEP_SECONDS
STEP_COUNT, STEP_SECONDS = 20, 0.021
FUNCTION_NAMES = ["load", "augment", "forward"]
# Ranks sleep rather than compute, so that they do not compete for the CPUs.
PROGRAM = """
import time

def load(seconds):
    time.sleep(seconds)

def augment(seconds):
    time.sleep(seconds)

def forward(seconds):
    time.sleep(seconds)

def train(communicate, step_count, delays):
    for _ in range(step_count):
        for function in load, augment, forward:
            function(0.007 + delays.get(function.__name__, 0))
        communicate()
"""


def init_numpy(context):
    world, data = context.init(), np.ones(1000)
    return lambda: world.all_reduce(data), world.close


def init_ddp(context):
    import torch

    dist, data = context.init_torch(), torch.ones(4, 8)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    return lambda: model(data).sum().backward(), dist.destroy_process_group


def init_mpi(context):
    from shoal import MPI

    data = np.ones(1000)
    return lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, data), MPI.Finalize


def capture_report(run_rank):
    """Wrap `run_rank` so that it runs with SHOAL_PROFILE=1 and returns the text that it writes to stderr."""

    def run_profiled(context, *args):
        os.environ["SHOAL_PROFILE"], sys.stderr = "1", io.StringIO()
        run_rank(context, *args)
        return sys.stderr.getvalue()

    return run_profiled


def get_report_lines(rank_outputs):
    [text] = filter(None, rank_outputs)
    return text.splitlines()


def read_run_queue_seconds():
    """Return the total time for which this thread has been runnable without a CPU, or 0 if Linux does not report it."""
    path = Path("/proc/thread-self/schedstat")
    return int(path.read_text().split()[1]) / 1e9 if path.exists() else 0


@pytest.mark.parametrize("init_frontend", [init_numpy, init_ddp, init_mpi])
def test_an_injected_straggler_is_reported_with_its_function_and_a_balanced_job_reports_no_rank(
    run_torch_job, tmp_path, init_frontend
):
    """On an overloaded machine a step waits milliseconds for a CPU, so the delay is scaled to the measured wait."""
    (program := tmp_path / "program.py").write_text(PROGRAM)

    def run_rank(context, slow_rank, function_name, delay_seconds):
        train = runpy.run_path(str(program))["train"]
        communicate, close = init_frontend(context)
        initial_seconds = read_run_queue_seconds()
        train(communicate, STEP_COUNT, {function_name: delay_seconds} if context.rank == slow_rank else {})
        (tmp_path / f"run_queue_{context.rank}").write_text(str(read_run_queue_seconds() - initial_seconds))
        close()

    false_negatives, false_positives = [], []
    for seed in range(RUN_COUNT):
        rng = random.Random(f"{init_frontend.__name__} {seed}")
        size, function_name = rng.choice([2, 3]), rng.choice(FUNCTION_NAMES)
        slow_rank, delay_fraction = rng.randrange(size), rng.uniform(MIN_DELAY_FRACTION, 0.5)
        lines = get_report_lines(run_torch_job(size, capture_report(run_rank), None, None, 0))
        noise_seconds = max(float((tmp_path / f"run_queue_{rank}").read_text()) for rank in range(size)) / STEP_COUNT
        is_overloaded = noise_seconds > STRAGGLER_THRESHOLD * STEP_SECONDS  # so a reported delay may be real
        if "balanced" not in lines[0] and not is_overloaded:
            false_positives.append(lines)
        delay_seconds = max(delay_fraction * STEP_SECONDS, 6 * noise_seconds)
        lines = get_report_lines(run_torch_job(size, capture_report(run_rank), slow_rank, function_name, delay_seconds))
        if not (lines[0].startswith(f"rank {slow_rank} held up") and f" in {function_name} (program.py:" in lines[1]):
            false_negatives.append((slow_rank, function_name, delay_seconds, lines))
    print(f"{len(false_negatives)} false negatives and {len(false_positives)} false positives in {RUN_COUNT} runs each")
    assert max(len(false_negatives), len(false_positives)) <= RUN_COUNT // 20, (false_negatives, false_positives)


def test_profiling_interrupts_no_system_call_and_runs_no_python_between_the_programs_calls(run_job):
    @capture_report
    def run_rank(context):
        import ctypes
        import gc
        import signal

        handlers = {signal_number: signal.getsignal(signal_number) for signal_number in signal.valid_signals()}
        poll, function_names = ctypes.CDLL(None).poll, []
        with context.init() as world:
            world.barrier()
            sys.setprofile(lambda frame, event, _: event == "call" and function_names.append(frame.f_code.co_name))
            result = poll(None, 0, 50)
            deadline = time.monotonic() + 0.05
            while time.monotonic() < deadline:
                gc.collect(0)
            sys.setprofile(None)
            assert {signal_number: signal.getsignal(signal_number) for signal_number in handlers} == handlers
        assert (result, function_names) == (0, [])

    assert get_report_lines(run_job(1, run_rank))[0].startswith("The job has one rank")


@pytest.mark.skipif(sys.version_info < (3, 13), reason="a pending call from another thread does not interrupt Python")
def test_python_code_between_blocking_calls_is_sampled_though_it_is_shorter_than_the_switch_interval():
    def busy_wait():
        deadline = time.monotonic() + 0.001
        while time.monotonic() < deadline:
            pass

    sampler, profile, computing_ns = Sampler(), RankProfile(0, "", 0, 0), 0
    for _ in range(200):
        start_ns = time.monotonic_ns()
        busy_wait()
        computing_ns += time.monotonic_ns() - start_ns
        time.sleep(0.001)
    sampler.stop_sampling(profile)
    sampled_ns = [
        duration_ns
        for stack, duration_ns in profile.duration_ns_by_stack.items()
        if stack.program and stack.program[-1].function == "busy_wait"
    ]
    assert sum(sampled_ns) > computing_ns / 10


def test_a_rank_that_collects_garbage_is_reported_with_that_cause(run_job):
    @capture_report
    def run_rank(context):
        import gc

        live_objects = [[] for _ in range(200_000 * context.rank)]
        with context.init() as world:
            for _ in range(20):
                if live_objects:
                    gc.collect()
                world.barrier()

    finding, cause, *_ = get_report_lines(run_job(2, run_rank))
    assert finding.startswith("rank 1 held up")
    assert "garbage collector" in cause


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="this kernel does not count waits for a CPU")
def test_a_rank_that_shares_its_core_is_reported_as_starved(run_job):
    @capture_report
    def run_rank(context):
        import subprocess

        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        busy_processes = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3 * context.rank)]
        try:
            with context.init() as world:
                for _ in range(10):
                    start_seconds = time.thread_time()
                    while context.rank and time.thread_time() - start_seconds < 0.01:
                        pass
                    time.sleep(0.01 * (not context.rank))
                    world.barrier()
        finally:
            for process in busy_processes:
                process.kill()
                process.wait()

    assert "starved of CPU" in get_report_lines(run_job(2, run_rank))[1]


def test_a_blocking_receive_counts_as_waiting_and_a_pending_irecv_does_not(run_job):
    def receive_blocking(world):
        world.recv(np.ones(1), 1)

    @capture_report
    def run_rank(context):
        with context.init() as world:
            pending_receive = world.irecv(np.ones(1), 1, tag=9) if context.rank == 0 else None
            time.sleep(0.05)  # so that the irecv is pending for longer than all blocking receives together
            for _ in range(10):
                time.sleep(0.02 * context.rank)
                world.send(np.ones(1), 0) if context.rank else receive_blocking(world)
            world.send(np.ones(1), 0, tag=9) if context.rank else pending_receive.result()

    finding, *_ = get_report_lines(run_job(2, run_rank))
    line = receive_blocking.__code__.co_firstlineno + 1
    assert re.fullmatch(rf"rank 1 held up the job .* It was awaited longest at recv, .*:{line}\.", finding), finding


def list_traced_calls(path):
    events = json.loads(path.read_text())["traceEvents"]
    return [(event["pid"], event["name"]) for event in events if "site" in event["args"]]


@pytest.mark.parametrize("failure", ["killed", "raises"])
def test_a_job_that_fails_writes_its_trace_including_the_calls_of_dead_ranks(run_job, tmp_path, failure):
    def run_rank(context):
        if context.rank == 1:  # simulates a launcher that passes variables to only some ranks
            os.environ["SHOAL_TRACE"] = str(tmp_path / "trace.json")
        world = context.init()
        world.all_reduce(np.ones(1))
        context.synchronize_ranks()
        if context.rank == 1 and failure == "killed":
            context.kill_process()
        if context.rank == 1:
            raise SimulatedCrash
        catch_exception(world.barrier)
        if context.rank == 0:
            world.close()
        else:  # Rank 2 does not close its group, like a hung process.
            context.wait_for_exit(0)

    run_job(3, run_rank)
    assert {(rank, "all_reduce") for rank in range(3)} <= set(list_traced_calls(tmp_path / "trace.json"))


def test_ranks_that_share_no_memory_write_one_report_and_one_trace(run_torch_job, tmp_path):
    @capture_report
    def run_rank(context):
        os.environ.update(SHOAL_SHARED_MEMORY="0", GLOO_SOCKET_IFNAME="lo", SHOAL_TRACE=str(tmp_path / "trace.json"))
        with context.init() as world:
            for _ in range(10):
                time.sleep(0.03 * (context.rank == 2))
                world.barrier()

    assert get_report_lines(run_torch_job(3, run_rank))[0].startswith("rank 2 held up")
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]
    assert sorted(list_traced_calls(tmp_path / "trace.json")) == [
        (rank, "barrier") for rank in range(3) for _ in range(10)
    ]


def test_a_gather_of_objects_is_listed_as_a_gather(run_job):
    def run_rank(context):
        with context.init() as world:
            world.gather_object(world.rank)

    assert "\ngather, " in "".join(run_job(2, capture_report(run_rank)))
