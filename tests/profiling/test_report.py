"""The report and the trace of simulated jobs, in which every duration is known."""

import json
import queue
import random
import re
import tracemalloc

import numpy as np
import pytest

from shoal.profiling.rank_profile import (
    CALL_DTYPE,
    MESSAGE_INDEX,
    NO_PEER,
    ProfileBuilder,
    ProfiledSite,
    RankProfile,
    Stack,
    StackFrame,
    TimedCall,
)
from shoal.profiling.report import format_report
from shoal.profiling.trace import write_trace

MILLISECOND = 1_000_000  # in nanoseconds
CONTEXT = 7  # the ID of the simulated group
SITE = ProfiledSite("all_reduce", "/home/a/train.py", 58)
MAIN_FRAME = "main", "train.py", 50


def simulate_job(get_work_ns, step_count=800, size=4, clock_offsets=None, site=SITE, ring_length=0):
    """Return each rank's profile of a loop that computes for `get_work_ns(rank, step)` and all-reduces for 1 ms."""
    clock_offsets = clock_offsets or [0] * size
    builders = [
        ProfileBuilder(
            RankProfile(rank, f"clock {clock_offsets[rank]}", 0, MILLISECOND + clock_offsets[rank]),
            np.empty(ring_length, CALL_DTYPE),
        )
        for rank in range(size)
    ]
    now_ns = MILLISECOND
    for step in range(step_count):
        arrivals_ns = [now_ns + int(get_work_ns(rank, step)) for rank in range(size)]
        now_ns = max(arrivals_ns) + MILLISECOND
        for builder, arrival_ns, offset_ns in zip(builders, arrivals_ns, clock_offsets, strict=True):
            start_ns, end_ns = arrival_ns + offset_ns, now_ns + offset_ns
            site_index = builder.register_site(site, start_ns)
            builder.add_call(TimedCall(CONTEXT, step + 1, start_ns, start_ns, end_ns, 4000, site_index, NO_PEER))
    return [
        builder.finish_profile(now_ns + offset_ns) for builder, offset_ns in zip(builders, clock_offsets, strict=True)
    ]


def build_stack(*program, library=()):
    return Stack(tuple(StackFrame(*frame) for frame in program), tuple(StackFrame(*frame) for frame in library))


def get_work_ns_with_slow_rank_1(rank, _step):
    return 12 * MILLISECOND if rank == 1 else 9 * MILLISECOND


def get_report_lines(profiles, size=4):
    return format_report(profiles, size).splitlines()


@pytest.mark.parametrize(
    "clock_offsets", [None, [0, 10**15, 10**15, 3 * MILLISECOND]], ids=["one clock", "three clocks"]
)
def test_the_first_line_names_the_rank_its_cost_and_the_call(clock_offsets):
    lines = get_report_lines(simulate_job(get_work_ns_with_slow_rank_1, clock_offsets=clock_offsets))
    assert lines[0] == (
        "rank 1 held up the job for 23% of the run. It was last at all_reduce, train.py:58, in 100% of 800 calls."
    )
    assert re.sub(r"  +", "|", lines[3]) == "all_reduce, train.py:58|800|3.2 MB|800 ms|1.8 s|rank 1 (100%)"


@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_are_late_at_random_are_balanced(seed):
    rng = random.Random(seed)
    profiles = simulate_job(lambda *_: rng.uniform(5, 15) * MILLISECOND)
    assert get_report_lines(profiles)[0].startswith("The job is balanced")


def test_a_few_outliers_are_not_reported_as_a_straggler():
    profiles = simulate_job(
        lambda rank, step: 10 * MILLISECOND + 40 * MILLISECOND * (rank == 1 and step < 3), step_count=100
    )
    assert "balanced" in get_report_lines(profiles)[0]


def test_an_outlier_on_another_rank_does_not_hide_a_persistent_straggler():
    def get_work_ns(rank, step):
        return 10 * MILLISECOND + MILLISECOND * (rank == 1) + 100 * MILLISECOND * (rank == step == 0)

    assert get_report_lines(simulate_job(get_work_ns, step_count=100, size=2), size=2)[0].startswith("rank 1 held up")


def test_a_late_start_is_not_a_straggler_but_one_long_computation_is():
    def get_first_line_with_startup(get_startup_ns):
        profiles = simulate_job(lambda *_: 10 * MILLISECOND, step_count=100)
        for profile, startup_profile in zip(
            profiles, simulate_job(get_startup_ns, step_count=1, site=ProfiledSite("barrier", "a.py", 1)), strict=True
        ):
            startup_profile.sampled_calls["site_index"], startup_profile.sampled_calls["context"] = 1, 8
            profile.sites = profile.sites + startup_profile.sites
            profile.site_totals = profile.site_totals + startup_profile.site_totals
            profile.sampled_calls = np.concatenate([profile.sampled_calls, startup_profile.sampled_calls])
            profile.start_ns = -startup_profile.end_ns
        return get_report_lines(profiles)[0]

    assert "balanced" in get_first_line_with_startup(lambda rank, _: 100 * MILLISECOND * (rank == 2))
    assert re.match(
        "rank 2 .* barrier, a.py:1, in 100% of 1 call",
        get_first_line_with_startup(lambda rank, _: 900 * MILLISECOND * (rank == 2)),
    )


@pytest.mark.parametrize(
    ("cause", "expected_text"),
    [
        (None, "It spent 2.4 s more than the other ranks in augment (data.py:12), calling spin."),
        ("garbage collection", "It spent 2.4 s more than the other ranks in the garbage collector, mostly in augment"),
        ("CPU starvation", "It was starved of CPU: it waited 2.4 s longer"),
    ],
)
def test_the_second_line_distinguishes_extra_work_from_garbage_collection_and_cpu_starvation(cause, expected_text):
    profiles, spin_frame = simulate_job(get_work_ns_with_slow_rank_1), ("spin", "data.py", 3)
    for profile in profiles:
        extra_ns = 2400 * MILLISECOND * (profile.rank == 1)
        profile.duration_ns_by_stack = {
            build_stack(MAIN_FRAME, ("augment", "data.py", 12), spin_frame): 1000 * MILLISECOND + extra_ns,
            build_stack(MAIN_FRAME, ("forward", "model.py", 7), spin_frame): 6000 * MILLISECOND,
            build_stack(("main", SITE.file, SITE.line)): 3200 * MILLISECOND - extra_ns,
        }
        # Waiting ranks yield their CPU, and on a busy machine all work is slowed.
        profile.starved_ns_by_stack = {
            stack: duration_ns // 2 if stack.program[1:] else duration_ns
            for stack, duration_ns in profile.duration_ns_by_stack.items()
        }
        profile.starved_ns_by_stack[next(iter(profile.duration_ns_by_stack))] += (
            extra_ns // 2 * (cause == "CPU starvation")
        )
        profile.garbage_collection_ns = extra_ns * (cause == "garbage collection")
    assert get_report_lines(profiles)[1].startswith(expected_text)


@pytest.mark.parametrize("is_starved", [False, True])
def test_a_cause_is_found_inside_a_framework_whose_entire_loop_is_one_line_of_the_program(is_starved):
    def build_framework_stack(*functions):
        frames = [(function, "/env/site-packages/trainer.py", 7) for function in ("Trainer.train", *functions)]
        return build_stack(("main", SITE.file, SITE.line), library=[*frames, ("Queue.get", queue.__file__, 1)])

    profiles = simulate_job(get_work_ns_with_slow_rank_1)
    loader_stack = build_framework_stack("Loader.fetch", "timed.<locals>.wrapper")
    for profile in profiles:
        extra_ns = 2400 * MILLISECOND * (profile.rank == 1)
        profile.duration_ns_by_stack = {
            loader_stack: 7200 * MILLISECOND + extra_ns,
            build_framework_stack("Trainer.backward"): 3200 * MILLISECOND - extra_ns,
        }
        profile.starved_ns_by_stack = {loader_stack: extra_ns * is_starved}
    expected = "It spent 2.4 s more than the other ranks in main (train.py:58), inside Loader.fetch (trainer.py:7)."
    assert get_report_lines(profiles)[1].startswith(
        "It was starved of CPU: it waited 2.4 s longer" if is_starved else expected
    )


def test_a_function_is_compared_across_ranks_that_reach_it_through_different_callers():
    profiles = simulate_job(get_work_ns_with_slow_rank_1)
    for profile in profiles:
        outer_frames = [("restart", "train.py", 90)] * (profile.rank == 1)
        profile.duration_ns_by_stack = {
            build_stack(*outer_frames, MAIN_FRAME, ("compute", "train.py", 5)): 7200 * MILLISECOND,
            build_stack(*outer_frames, MAIN_FRAME, ("load", "train.py", 9)): 2400 * MILLISECOND * (profile.rank == 1),
        }
    assert (
        get_report_lines(profiles)[1]
        == "It spent 2.4 s more than the other ranks in load (train.py:9), called from main."
    )


@pytest.mark.parametrize(
    ("step_count", "calls_per_step", "delay_ms"), [(1, 1, 300), (3, 1, 300), (6, 1, 300), (6, 20, 300), (6, 1, 10)]
)
def test_a_rank_that_is_late_in_each_of_a_few_steps_is_not_reported_as_balanced(step_count, calls_per_step, delay_ms):
    def get_work_ns(rank, call_index):
        return (100 + delay_ms * rank) * MILLISECOND * (call_index % calls_per_step == 0)

    profiles = simulate_job(get_work_ns, step_count=step_count * calls_per_step, size=2)
    for profile in profiles:
        profile.start_ns -= 10_000 * MILLISECOND  # a long initialization
    assert get_report_lines(profiles, size=2)[0].startswith(
        "There are too few calls to rule out chance, but rank 1 delayed the others"
    )


def test_a_few_steps_in_which_the_ranks_are_late_alternately_are_balanced():
    profiles = simulate_job(lambda rank, step: (100 + 30 * (step % 2 == rank)) * MILLISECOND, step_count=6, size=2)
    assert get_report_lines(profiles, size=2)[0].startswith("The job is balanced")


def test_in_a_ring_of_receives_the_rank_that_never_waits_is_the_straggler():
    profiles = []
    for rank in range(4):  # every rank except rank 2 waits for the previous rank
        builder = ProfileBuilder(RankProfile(rank, "", 0, 0), np.empty(0, CALL_DTYPE))
        for step in range(1, 101):
            start_ns, end_ns = (10 * step - 3 * (rank != 2)) * MILLISECOND, 10 * step * MILLISECOND
            site_index = builder.register_site(ProfiledSite("recv", "halo.py", 9), start_ns)
            builder.add_call(TimedCall(CONTEXT, MESSAGE_INDEX, start_ns, end_ns, end_ns, 8, site_index, (rank - 1) % 4))
        profiles.append(builder.finish_profile(1000 * MILLISECOND))
    assert (
        get_report_lines(profiles)[0]
        == "rank 2 held up the job for 30% of the run. It was awaited longest at recv, halo.py:9."
    )


def test_a_long_job_uses_bounded_memory_and_its_sample_preserves_the_percentages():
    profiles = simulate_job(
        lambda rank, step: 10 * MILLISECOND + 8 * MILLISECOND * (rank == (step % 4 > 0)), step_count=40_000, size=2
    )
    assert len(profiles[0].sampled_calls) < 10_000
    delay_percent, last_arrival_percent = map(int, re.findall(r"(\d+)%", get_report_lines(profiles, size=2)[0]))
    assert abs(delay_percent - 21) <= 1 and abs(last_arrival_percent - 75) <= 2

    builder = ProfileBuilder(RankProfile(0, "", 0, 0), np.empty(100, CALL_DTYPE))
    site_index = builder.register_site(SITE, 0)
    tracemalloc.start()
    for call_index in range(20_000):
        builder.add_call(TimedCall(CONTEXT, call_index, 1, 2, 3, 8, site_index, NO_PEER))
    growth_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert growth_bytes < 10_000


def test_control_characters_in_file_names_are_escaped(tmp_path):
    name = '"\x1b[2J\udcff<b>\\.py'
    profiles = simulate_job(
        get_work_ns_with_slow_rank_1, step_count=20, site=ProfiledSite("all_reduce", name, 1), ring_length=20
    )
    assert format_report(profiles, job_size=4).replace("\n", "").isprintable()
    write_trace(profiles, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["args"]["site"] for event in events if event["name"] == "all_reduce"} == {f"{name}:1"}


def test_the_trace_has_the_latest_calls_on_one_clock_with_separate_events_for_waits_and_transfers(tmp_path):
    write_trace(
        simulate_job(get_work_ns_with_slow_rank_1, step_count=50, size=2, clock_offsets=[0, 10**12], ring_length=10),
        tmp_path / "trace.json",
    )
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]

    def find_events(rank, name):
        return [event for event in events if (event["pid"], event["name"]) == (rank, name)]

    assert [event["args"]["call"] for event in find_events(0, "all_reduce")] == list(range(41, 51))
    assert len(find_events(0, "waiting")) == len(find_events(1, "moving")) == 10 and not find_events(1, "waiting")
    for rank_0_event, rank_1_event in zip(find_events(0, "all_reduce"), find_events(1, "all_reduce"), strict=True):
        assert (rank_1_event["ts"] - rank_0_event["ts"], rank_0_event["dur"], rank_1_event["dur"]) == (3000, 4000, 1000)


def test_a_second_slow_rank_is_named_and_does_not_halve_the_delay():
    profiles = simulate_job(lambda rank, _: [9.0, 12.0, 11.9][rank] * MILLISECOND, size=3)
    lines = get_report_lines(profiles, size=3)
    assert lines[0].startswith("rank 1 held up the job for 23% of the run.")
    assert "Also check rank 2, which waited almost as little." in lines
