"""Plans and their cache. A plan is a validated call without its counts, peer and tag, for kernels (compiled code)."""

import zlib
from array import array
from functools import lru_cache
from itertools import repeat
from typing import Any

from shoal.core import signature
from shoal.core.call import Call, CallBuilder
from shoal.core.dtypes import OBJECT, DType
from shoal.kernels import layout, native

MAX_PLANS = 4096

_MESSAGE_KINDS = {
    "send": layout.SEND,
    "ssend": layout.SSEND,
    "recv": layout.RECV,
    "recv_up_to": layout.RECV_UP_TO,
    "probe": layout.PROBE,
    "mprobe": layout.MPROBE,
}
_OPERATIONS = {"all_reduce": layout.ALL_REDUCE, "reduce": layout.REDUCE, "scan": layout.SCAN}
_PATTERNS = {
    "broadcast": layout.FROM_ROOT,
    "scatter": layout.FROM_ROOT,
    "gather": layout.TO_ROOT,
    "reduce": layout.TO_ROOT,
    "scan": layout.TO_HIGHER_RANKS,
}


class Plan(bytes):
    """The bytes of a `layout.PlanStruct`, followed by any extension that the kernels of one API, such as MPI, need."""

    kind: str  # the name of the program's call, such as "all_reduce" or "send"
    dtype: DType
    call: Call  # the collective from which the plan was made. A message's plan has none.
    program_call: Call  # the call as the program made it. In a gather of objects, `call` is an all-gather instead
    keepalive: object  # the objects whose addresses are in the plan or in its key
    payload_plan: "Plan"  # in a collective of objects, the plan that transfers the bytes beyond `get_frame_bytes`

    def make_call(self, counts: bytes) -> Call:
        """Return this plan's collective with `counts`: the send counts and then the receive counts, as int64."""
        return _replace_counts(self.call, counts)


@lru_cache(1024)  # cached, since the profiler calls this for every request
def _replace_counts(call: Call, counts: bytes) -> Call:
    all_counts, size = tuple(array("q", counts)), len(call.send_counts)
    return call._replace(send_counts=all_counts[:size], recv_counts=all_counts[size:])


class PlanCache(dict[int, Plan]):
    """Plans by a hash of a call's arguments. `index` is the kernels' direct-mapped cache of this dict."""

    def __init__(self) -> None:
        self.index = (layout.PlanTableEntry * layout.PLAN_TABLE_LENGTH)()

    def cache_call_plan(self, key: int, call: Call, rank: int) -> Plan:
        return self.cache_plan(key, make_collective_plan(call, rank))

    def cache_plan(self, key: int, plan: Plan, keepalive: object = None) -> Plan:
        """Store `plan` under `key`, unless `key` is 0, which marks uncacheable arguments. Return `plan`."""
        if key:
            if len(self) >= MAX_PLANS:
                self._evict_plans()
            plan.keepalive = keepalive
            self.setdefault(key, plan)
        return plan

    def _evict_plans(self) -> None:
        """Remove every plan. `index` has borrowed references, so each plan stays alive until `index` is cleared."""
        index_bytes = memoryview(self.index).cast("B")  # `ctypes.memset` would release the GIL, which guards `index`
        zeros = bytes(len(index_bytes))
        evicted_plans: list[Plan | None] = []
        try:  # other threads may add or evict plans meanwhile, and a signal handler may raise
            evicted_plans.extend(map(self.pop, list(self), repeat(None)))
        finally:
            index_bytes[:] = zeros


def make_collective_plan(call: Call, rank: int, extension: bytes = b"", **field_values: int) -> Plan:
    """Return the plan of `call` on `rank`. `field_values` override fields of the `layout.PlanStruct`."""
    size, dtype, op = len(call.send_counts), call.dtype, call.op
    pattern = _PATTERNS.get(call.kind, layout.ALL_TO_ALL)
    is_root = rank == call.root
    is_receiver = is_root or pattern != layout.TO_ROOT
    needs_prefixes = call.kind == "scan" and size > 2
    fields = layout.PlanStruct(
        kind=layout.COLLECTIVE,
        itemsize=dtype.itemsize,
        rank=rank,
        size=size,
        seed=signature.compute_seed(call),
        operation=_OPERATIONS.get(call.kind, layout.REDUCE_SCATTER) if op else layout.COPY,
        reduction_address=native.get_reduction_address(dtype, dtype, op) if op else 0,
        scan_address=native.get_reduction_address(dtype, dtype, op, is_scan=True) if op and needs_prefixes else 0,
        pattern=pattern,
        root=size - 1 if call.root is None else call.root,  # the last rank gets every input, even in a scan
        has_per_rank_input=call.has_per_rank_input,
        is_in_place=call.is_in_place,
        reads_input=is_root or pattern != layout.FROM_ROOT,
        writes_output=is_receiver and not (call.kind == "broadcast" and is_root),
        returns_value=call.is_in_place or (is_receiver and call.kind != "barrier"),
    )
    for name, value in field_values.items():
        setattr(fields, name, value)
    plan = Plan(bytes(fields) + extension)
    plan.kind, plan.dtype = call.kind, dtype
    plan.call = plan.program_call = call
    return plan


def get_frame_bytes(size: int) -> int:
    """Return the size of a frame: the fixed-size first block of a collective of objects on `size` ranks."""
    return 960 if size <= 8 else 256  # compared with 256 bytes, a short pickle is 4% slower at 960, and 10% at 2048


def make_object_plan(rank: int, size: int, kind: str, root: Any, description: str | None) -> Plan:
    """Return the plan of the first call of a collective of objects, which exchanges frames of a fixed size.

    `kind` is broadcast, scatter, gather, all_gather or all_to_all. The ranks must agree on `description`, which names
    the objects in the error for mismatched calls.
    """
    frame_bytes = get_frame_bytes(size)
    builder = CallBuilder(rank, size)
    counts = (frame_bytes,) * size
    description = description or ("an object" if kind == "broadcast" else "objects")
    root = None if kind in ("all_gather", "all_to_all") else builder.check_rank(root, "root")
    if kind == "broadcast":
        call = builder.broadcast(OBJECT, frame_bytes, root)
    elif kind == "scatter":
        call = builder.scatter(OBJECT, counts if rank == root else None, frame_bytes, root)
    elif kind == "all_to_all":
        call = builder.all_to_all(OBJECT, counts, counts)
    else:  # a gather's frames also go to every rank, which must learn whether more calls follow
        call = builder.all_gather(OBJECT, frame_bytes, counts)
    has_value = kind != "gather" or rank == root
    program_call = call._replace(kind=kind, root=root, detail=description)
    payload_call = program_call._replace(detail=f"the bytes of {description}")
    payload_plan = make_collective_plan(payload_call, rank, writes_output=has_value)  # a broadcast's root gets a copy
    call = call._replace(detail=f"{description} for rank {root}" if kind == "gather" else description)
    plan = make_collective_plan(
        call, rank, frame_bytes=frame_bytes, payload_plan=id(payload_plan), returns_value=has_value
    )
    plan.kind, plan.program_call, plan.payload_plan = kind, program_call, payload_plan
    return plan


def make_message_plan(
    kind: str, dtype: DType, *, is_internal: bool = False, returns_payload: bool = False, extension: bytes = b""
) -> Plan:
    """Return the plan of a message. If `is_internal`, the message cannot match a receive of the user's program.

    A receive returns the sender's rank, or with `returns_payload` and no buffer, the received bytes.
    """
    fields = layout.PlanStruct(
        kind=_MESSAGE_KINDS[kind],
        itemsize=dtype.itemsize,
        dtype_code=compute_dtype_code(dtype),
        is_internal=is_internal,
        returns_value=returns_payload,
    )
    plan = Plan(bytes(fields) + extension)
    plan.kind, plan.dtype = kind, dtype
    return plan


def compute_dtype_code(dtype: DType) -> int:
    """Return the ID of `dtype` in a message header: a hash of its name in the high 32 bits, and its item size."""
    return (zlib.crc32(dtype.name.encode()) & 0x7FFFFFFF) << 32 | dtype.itemsize
