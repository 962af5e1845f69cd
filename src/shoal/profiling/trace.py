"""Writing the ranks' recent calls in Chrome's trace format, which Perfetto opens. Each rank has its own pid."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shoal.profiling.rank_profile import MESSAGE_INDEX, RankProfile
from shoal.profiling.timeline import CallInterval, compute_intervals


def write_trace(profiles: Sequence[RankProfile], path: Path) -> None:
    """Write the trace to `path`. A regular file is replaced atomically, so a kill leaves no partial trace there."""
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        _write_json(profiles, path)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        _write_json(profiles, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _write_json(profiles: Sequence[RankProfile], path: Path) -> None:
    with path.open("w", encoding="ascii") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
        for index, event in enumerate(_generate_events(profiles)):
            file.write((",\n" if index else "") + json.dumps(event))
        file.write("\n]}\n")


def _generate_events(profiles: Sequence[RankProfile]) -> Iterator[dict[str, Any]]:
    rank_intervals = compute_intervals(profiles, {profile.rank: profile.recent_calls for profile in profiles})
    origin_ns = min((interval.start_ns for intervals in rank_intervals.values() for interval in intervals), default=0)
    for profile in profiles:
        rank = profile.rank
        yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        yield {"ph": "M", "name": "process_sort_index", "pid": rank, "args": {"sort_index": rank}}
        track_ends_ns: dict[int, int] = {}  # by track (`tid`), whose events may nest but must not partly overlap
        for interval in sorted(rank_intervals[rank], key=lambda interval: interval.start_ns):
            free_track_ids = (track_id for track_id, end_ns in track_ends_ns.items() if end_ns <= interval.start_ns)
            track_id = next(free_track_ids, len(track_ends_ns) + 1)
            if track_id not in track_ends_ns:
                yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": track_id, "args": {"name": "calls"}}
            track_ends_ns[track_id] = interval.end_ns
            for name, start_ns, end_ns, arguments in _generate_slices(profile, interval):
                times = {"ts": (start_ns - origin_ns) / 1000, "dur": (end_ns - start_ns) / 1000}
                yield {"ph": "X", "name": name, "pid": rank, "tid": track_id, **times, "args": arguments}


def _generate_slices(profile: RankProfile, interval: CallInterval) -> Iterator[tuple[str, int, int, dict[str, Any]]]:
    """Yield the name, start, end and arguments of the call's event, and of its nested wait and transfer events."""
    call, start_ns, transfer_start_ns, end_ns, awaited_rank = interval
    site = profile.sites[call.site_index]
    is_message = call.call_index == MESSAGE_INDEX
    details = {"peer": awaited_rank} if is_message else {"call": call.call_index, "last rank": awaited_rank}
    yield site.kind, start_ns, end_ns, {"site": f"{site.file}:{site.line}", "bytes": call.nbytes, **details}
    if transfer_start_ns > start_ns:
        yield "waiting", start_ns, transfer_start_ns, {"for rank": awaited_rank}
    if end_ns > transfer_start_ns:
        yield "moving", transfer_start_ns, end_ns, {}
