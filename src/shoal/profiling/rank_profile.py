"""The profile of one rank, and its collection in a fixed amount of memory. Times are in nanoseconds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MESSAGE_INDEX = -1  # the `call_index` of a point-to-point message
NO_PEER = -1  # the `peer` of a collective or of a failed call
MAX_SAMPLED_CALL_COUNT = 8192
MAX_SITE_COUNT = 2048
_HASH_LIMIT = 1 << 32
_HASH_MULTIPLIER = 0x45D9F3B  # Its product with a 32-bit value fits in an int64.


class TimedCall(NamedTuple):
    """One completed call. `context` is the group's ID. `call_index` numbers the group's collectives.

    A collective starts when the program calls it, and is ready once the group's earlier calls have completed. A message
    starts when the program begins to wait for it, and is ready once it is matched.
    """

    context: int
    call_index: int
    start_ns: int
    ready_ns: int
    end_ns: int
    nbytes: int
    site_index: int
    peer: int


CALL_DTYPE = np.dtype([(name, "i8") for name in TimedCall._fields])


class StackFrame(NamedTuple):
    function: str
    file: str
    line: int

    @property
    def function_key(self) -> tuple[str, str]:
        return self.function, self.file


type Frames = tuple[StackFrame, ...]


class Stack(NamedTuple):
    """The program's own frames, and the library frames that the innermost of them has called, outermost first."""

    program: Frames
    library: Frames = ()


class ProfiledSite(NamedTuple):
    """A kind of call, such as "all_reduce", and the line of the program that makes it."""

    kind: str
    file: str
    line: int


@dataclass
class SiteTotals:
    """Sums over one rank's calls at one site. The waits omit collectives, which need all ranks' timestamps."""

    first_start_ns: int
    last_end_ns: int = 0
    call_count: int = 0
    nbytes: int = 0
    duration_ns: int = 0
    wait_ns_by_peer: Counter[int] = field(default_factory=Counter)
    squared_wait_sum: float = 0  # for the variance of the waits


@dataclass
class RankProfile:
    """One rank's calls and stack samples. If the rank died, `end_ns` is 0 and only sites and recent calls exist."""

    rank: int
    clock_id: str  # equal on ranks that share a monotonic clock
    epoch_ns: int  # the wall-clock time at which that clock was 0
    start_ns: int
    sites: list[ProfiledSite] = field(default_factory=list)
    site_totals: list[SiteTotals] = field(default_factory=list)
    recent_calls: np.ndarray = field(default_factory=lambda: np.zeros(0, CALL_DTYPE))
    sampled_calls: np.ndarray = field(default_factory=lambda: np.zeros(0, CALL_DTYPE))
    hash_cutoff: int = _HASH_LIMIT  # a collective is sampled if its hash, which is equal on all ranks, is below this
    end_ns: int = 0
    duration_ns_by_stack: dict[Stack, int] = field(default_factory=dict)
    starved_ns_by_stack: dict[Stack, int] = field(default_factory=dict)  # runnable, but waiting for a CPU
    garbage_collection_ns: int = 0


class ProfileBuilder:
    """Adds calls to `profile`. `ring_buffer` stores the latest calls, and may be memory that outlives this process."""

    def __init__(self, profile: RankProfile, ring_buffer: np.ndarray) -> None:
        self.profile, self._ring_buffer = profile, ring_buffer
        self._sampled_calls = np.empty(MAX_SAMPLED_CALL_COUNT, CALL_DTYPE)
        for calls in ring_buffer, self._sampled_calls:  # Commit the pages now, to avoid page faults in timed calls.
            calls.fill(0)
        self._call_count = self._sampled_count = 0
        self._site_indices: dict[ProfiledSite, int] = {}

    def register_site(self, site: ProfiledSite, now_ns: int) -> int:
        """Return the `site_index` of `site`. Beyond MAX_SITE_COUNT, new sites share one index for each kind of call."""
        if site not in self._site_indices and len(self._site_indices) >= MAX_SITE_COUNT:
            site = ProfiledSite(site.kind, "other lines", 0)
        if site not in self._site_indices:
            self._site_indices[site] = len(self.profile.sites)
            self.profile.sites.append(site)
            self.profile.site_totals.append(SiteTotals(now_ns))
        return self._site_indices[site]

    def add_call(self, call: TimedCall) -> None:
        totals = self.profile.site_totals[call.site_index]
        totals.call_count += 1
        totals.nbytes += call.nbytes
        totals.last_end_ns = call.end_ns
        if call.call_index == MESSAGE_INDEX:
            totals.duration_ns += call.end_ns - call.start_ns
            totals.wait_ns_by_peer[call.peer] += call.ready_ns - call.start_ns
            totals.squared_wait_sum += (call.ready_ns - call.start_ns) ** 2
        else:
            totals.duration_ns += call.end_ns - call.ready_ns
            if _hash_call(call.context, call.call_index) < self.profile.hash_cutoff:
                self._add_sampled_call(call)
        if len(self._ring_buffer):
            self._ring_buffer[self._call_count % len(self._ring_buffer)] = call
            self._call_count += 1

    def finish_profile(self, now_ns: int) -> RankProfile:
        self.profile.sampled_calls = self._sampled_calls[: self._sampled_count].copy()
        self.profile.recent_calls = read_ring_buffer(self._ring_buffer)
        self.profile.end_ns = now_ns
        return self.profile

    def _add_sampled_call(self, call: TimedCall) -> None:
        self._sampled_calls[self._sampled_count] = call
        self._sampled_count += 1
        while self._sampled_count == MAX_SAMPLED_CALL_COUNT:
            self.profile.hash_cutoff //= 2
            retained_calls = filter_by_hash(self._sampled_calls, self.profile.hash_cutoff)
            self._sampled_count = len(retained_calls)
            self._sampled_calls[: self._sampled_count] = retained_calls


def filter_by_hash(calls: np.ndarray, hash_cutoff: int) -> np.ndarray:
    """Return those `calls` whose hash is below `hash_cutoff`."""
    return calls[_hash_call(calls["context"], calls["call_index"]) < hash_cutoff]


def read_ring_buffer(ring_buffer: np.ndarray) -> np.ndarray:
    """Return a copy of the calls in `ring_buffer`, oldest first."""
    return np.sort(ring_buffer[ring_buffer["end_ns"] > 0], order="start_ns")


def _hash_call(context: Any, call_index: Any) -> Any:
    """Hash integers or arrays uniformly below `_HASH_LIMIT`, with no period that could alias with a program's loop."""
    bits = ((context % _HASH_LIMIT + call_index) % _HASH_LIMIT * _HASH_MULTIPLIER) % _HASH_LIMIT
    bits = ((bits ^ bits >> 16) * _HASH_MULTIPLIER) % _HASH_LIMIT
    return bits ^ bits >> 16
