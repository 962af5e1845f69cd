"""Comparing the ranks' stack samples, to find where a slow rank spends its extra time. Times are in nanoseconds.

Extra time, or an excess, is the slow rank's time minus the other ranks' median. A starved thread is waiting for a CPU.
A `Stack` has the frames of the user's `program`, and then the `library` frames that they called, outermost first.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath

from shoal.health import call_sites, stragglers
from shoal.profiling.rank_profile import Frames, RankProfile, Stack, StackFrame

DOMINANT_FRACTION = 0.75  # a callee with this fraction of a library function's extra time is reported instead
SINGLE_CALLER_FRACTION = 0.98  # a function is a shared utility if no caller accounts for this fraction of its time
MAX_STARVED_FRACTION = 0.99  # prevents a division by zero
_WRAPPER_PATTERN = re.compile(r"<|call_impl$")  # closures, as in decorators, and the dispatch of `torch.nn.Module`
type _Function = tuple[str, str]
"""The name and the file of a function."""


def compute_extra_starvation(profiles: Sequence[RankProfile], slow_rank: int) -> float:
    """Return how much longer `slow_rank` waited for a CPU than the other ranks would have for the same work."""
    waiting_stacks = _find_waiting_stacks(profiles, slow_rank)
    starved_fractions, work_ns = {}, {}
    for profile in profiles:
        stacks = profile.duration_ns_by_stack.keys() - waiting_stacks - {Stack(program=(), library=())}
        work_ns[profile.rank] = sum(profile.duration_ns_by_stack[stack] for stack in stacks)
        starved_ns = sum(profile.starved_ns_by_stack.get(stack, 0) for stack in stacks)
        starved_fractions[profile.rank] = starved_ns / max(1, work_ns[profile.rank])
    peer_fraction = starved_fractions[slow_rank] - stragglers.compute_excess(starved_fractions, slow_rank)
    running_ns = (1 - starved_fractions[slow_rank]) * work_ns[slow_rank]
    work_ns_at_peer_fraction = running_ns / (1 - min(peer_fraction, MAX_STARVED_FRACTION))
    return work_ns[slow_rank] - work_ns_at_peer_fraction


def _find_waiting_stacks(profiles: Sequence[RankProfile], slow_rank: int) -> set[Stack]:
    """Return the stacks in which ranks wait for `slow_rank`, and so yield their CPU.

    A line of the program that communicates may also compute, as a call of a training framework does. So a stack at
    that line counts only if the other ranks spend more time in that stack than `slow_rank` does.
    """
    communicating_lines = {(site.file, site.line) for profile in profiles for site in profile.sites}
    durations = {profile.rank: profile.duration_ns_by_stack for profile in profiles}
    return {
        stack
        for profile in profiles
        for stack in profile.duration_ns_by_stack
        if (not stack.program or (stack.program[-1].file, stack.program[-1].line) in communicating_lines)
        and _compute_excess(durations, stack, slow_rank) < 0
    }


def locate_extra_time(profiles: Sequence[RankProfile], slow_rank: int) -> tuple[float, str]:
    """Return the extra time and a description of the function in which `slow_rank` has the most extra time.

    The description is empty if there is no such function.
    """
    slow_stacks = next(profile.duration_ns_by_stack for profile in profiles if profile.rank == slow_rank)
    utilities = _find_utility_functions(slow_stacks)
    durations = {profile.rank: _sum_by_prefix(profile.duration_ns_by_stack, utilities) for profile in profiles}
    excesses: dict[Frames, dict[Frames, float]] = defaultdict(dict)
    for prefix in durations[slow_rank]:
        excesses[prefix.program][prefix.library] = _compute_excess(durations, prefix, slow_rank)

    # The other ranks may wait inside the same library call, so a line's extra time is the maximum over its callees.
    extra_by_function: dict[_Function | None, Counter[Frames]] = defaultdict(Counter)
    for program_frames, by_library in excesses.items():
        if (extra_ns := max(by_library.values())) > 0:
            function = program_frames[0].function_key if program_frames else None
            extra_by_function[function][program_frames] = int(extra_ns)
    if not extra_by_function:
        return 0, ""
    extra_by_frames = max(extra_by_function.values(), key=Counter.total)
    [(program_frames, _)] = extra_by_frames.most_common(1)
    if library_frame := _select_library_frame(excesses[program_frames]):
        return extra_by_frames.total(), ", inside ".join(map(_describe_frame, [*program_frames[:1], library_frame]))
    return (
        (extra_by_frames.total(), _describe_program_frames(program_frames, slow_stacks)) if program_frames else (0, "")
    )


def _compute_excess(durations: Mapping[int, Mapping[Stack, int]], stack: Stack, slow_rank: int) -> float:
    return stragglers.compute_excess({rank: by_stack.get(stack, 0) for rank, by_stack in durations.items()}, slow_rank)


def _find_utility_functions(stacks: Mapping[Stack, int]) -> set[_Function]:
    """Return the program's functions for which the report names the caller instead.

    Such a function has a name like `<lambda>`, or no caller that accounts for SINGLE_CALLER_FRACTION of its time.
    """
    callers: dict[_Function, Counter[_Function]] = defaultdict(Counter)
    for stack, duration in stacks.items():
        for caller, callee in pairwise(stack.program):
            if caller.function_key != callee.function_key:
                callers[callee.function_key][caller.function_key] += duration
    return {
        (name, file)
        for (name, file), durations in callers.items()
        if not name.isidentifier() or max(durations.values()) < SINGLE_CALLER_FRACTION * durations.total()
    }


def _sum_by_prefix(stacks: Mapping[Stack, int], utilities: set[_Function]) -> Counter[Stack]:
    """Return the total time under each prefix of the library frames of `stacks`.

    The program's frames are cut to start at the innermost function that is not among `utilities`, since ranks may
    reach that function through different callers.
    """
    durations: Counter[Stack] = Counter()
    for (program, library), duration in stacks.items():
        start = max((index for index, frame in enumerate(program) if frame.function_key not in utilities), default=0)
        for depth in range(len(library) + 1):
            durations[Stack(program[start:], library[:depth])] += duration
    return durations


def _select_library_frame(excesses: Mapping[Frames, float]) -> StackFrame | None:
    """Return a frame of the longest stack that has DOMINANT_FRACTION of the maximum in `excesses`, or None.

    That is its innermost frame outside the standard library, or else its outermost frame. Wrappers are skipped.
    """
    threshold = DOMINANT_FRACTION * max(excesses.values())
    frames = max((frames for frames, excess in excesses.items() if excess >= threshold), key=len)
    named_frames = [frame for frame in frames if not _WRAPPER_PATTERN.search(frame.function)]
    package_frames = [frame for frame in named_frames if not call_sites.is_standard_library(frame.file)]
    return next(iter(package_frames[-1:] + named_frames), None)


def _describe_program_frames(frames: Frames, stacks: Mapping[Stack, int]) -> str:
    """Describe the first of `frames`, with its innermost named callee, or else with its caller in `stacks`."""
    description = _describe_frame(frames[0])
    if callees := [frame.function for frame in frames[1:] if frame.function.isidentifier()]:
        return f"{description}, calling {callees[-1]}"
    matching_stacks = (stack for stack in stacks if stack.program[-len(frames) :] == frames)
    callers = max(matching_stacks, key=stacks.__getitem__).program[: -len(frames)]
    if callers and callers[-1].function.isidentifier():
        return f"{description}, called from {callers[-1].function}"
    return description


def _describe_frame(frame: StackFrame) -> str:
    return f"{frame.function} ({PurePath(frame.file).name}:{frame.line})"
