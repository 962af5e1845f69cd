"""Adding each of a job's requests to the rank's profile when it completes."""

import threading
import time
from collections.abc import Callable
from types import CodeType

from shoal.comm.request import CommRequest
from shoal.core.call import Call, MessageCall
from shoal.health.call_sites import get_instruction_site
from shoal.kernels import layout
from shoal.profiling.rank_profile import MAX_SITE_COUNT, MESSAGE_INDEX, NO_PEER, ProfileBuilder, ProfiledSite, TimedCall

FAILED_SUFFIX = " (failed)"


class RequestRecorder:
    """A callback for each completed request. Calls `on_new_site` for each new site: a call kind and a source line."""

    def __init__(self, builder: ProfileBuilder, on_new_site: Callable[[], None]) -> None:
        self._builder, self._on_new_site = builder, on_new_site
        self._site_index_cache: dict[tuple[object, int, str], int] = {}
        self.lock = threading.RLock()

    def __call__(self, request: CommRequest) -> None:
        end_ns = time.monotonic_ns()
        call, status = CommRequest.get_call(request), request.pending_status
        if not call or status not in (layout.SUCCEEDED, layout.GROUP_FAILED):
            return
        kind = request.plan.kind.removesuffix("_up_to")  # "recv_up_to" is a receive that accepts any length
        call_index, peer = MESSAGE_INDEX, NO_PEER
        if status == layout.GROUP_FAILED:  # never matched, so the entire duration counts as waiting
            kind += FAILED_SUFFIX
            start_ns, ready_ns, nbytes = request.created_ns, end_ns, 0
        elif isinstance(call, MessageCall):
            # A message's duration starts at `wait_start_ns`, not when it was posted. It is 0 if no thread waited.
            start_ns = request.wait_start_ns or end_ns
            ready_ns = max(start_ns, request.ready_ns)
            nbytes, peer = request.nbytes, request.comm.ranks[request.peer]
        elif call_index := request.call_index:
            start_ns, ready_ns, nbytes = request.created_ns, request.ready_ns, _get_larger_buffer_bytes(call)
        else:  # call 0 initializes the group
            return
        with self.lock:
            site_index = self._find_or_register_site(request, kind, start_ns)
            context = request.comm.context
            self._builder.add_call(TimedCall(context, call_index, start_ns, ready_ns, end_ns, nbytes, site_index, peer))

    def _find_or_register_site(self, request: CommRequest, kind: str, now_ns: int) -> int:
        code, instruction = request.call_site_code, request.call_site_instruction
        key = code, instruction, kind
        site_index = self._site_index_cache.get(key)
        if site_index is None:
            previous_site_count = len(self._builder.profile.sites)
            location = get_instruction_site(code, instruction) if isinstance(code, CodeType) else code
            site = ProfiledSite(kind, *(location or ("<unknown call site>", 0)))
            site_index = self._builder.register_site(site, now_ns)
            if len(self._site_index_cache) < 2 * MAX_SITE_COUNT:
                self._site_index_cache[key] = site_index
            if site_index == previous_site_count:
                self._on_new_site()
        return site_index


def _get_larger_buffer_bytes(call: Call) -> int:
    send_count = sum(call.send_counts) if call.has_per_rank_input else max(call.send_counts)
    recv_count = sum(call.recv_counts) if call.kind in ("all_gather", "gather", "all_to_all") else max(call.recv_counts)
    return max(send_count, recv_count) * call.dtype.itemsize
