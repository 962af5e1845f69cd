"""Building the failure of `--check-finite`, for an input in which compiled code has found non-finite values."""

import math

import numpy as np

from shoal.comm.request import CommRequest
from shoal.core import memory_views
from shoal.core.call import Call, MessageCall
from shoal.core.dtypes import DType
from shoal.core.failure import Failure, FailureKind
from shoal.recording.float_formats import FLOAT_FORMATS, get_element_dtype

_ADVICE = "The value has not reached any other rank. Without --check-finite, the call would have sent it."


def diagnose_non_finite_input(request: CommRequest, address: int, size_bytes: int) -> Failure | None:
    """Describe the first non-finite value at `address`. Return None if there are only infinities that the op allows."""
    call, comm = CommRequest.get_call(request), request.comm
    assert call
    dtype = get_element_dtype(request.plan.dtype)
    float_format = FLOAT_FORMATS[dtype.name]
    bits = memory_views.view_bytes(address, size_bytes).view(f"i{float_format.size_bytes}")
    allows_infinity = float_format.has_infinity and getattr(call, "op", None) in ("min", "max")
    magnitude_bits = bits & np.iinfo(bits.dtype).max  # NaNs have larger magnitudes than infinity.
    is_rejected = magnitude_bits >= float_format.non_finite_bits + allows_infinity
    if not is_rejected.any():
        return None
    index, rank = int(is_rejected.argmax()), comm.ranks[comm.rank]
    value = float_format.decode_value(int(bits[index]))
    element_index = index * float_format.size_bytes // dtype.itemsize
    cause = (
        f"rank {rank} passed {'NaN' if math.isnan(value) else f'an infinity ({value})'} in element {element_index} "
        f'to {_convert_call_dtype(call, dtype)} in group "{comm.name}"'
    )
    if site := request.call_site_code and CommRequest.get_call_site(request):
        file, line = site
        cause += f", at {file}:{line}"
    details = [f"Non-finite values in that input: {int(is_rejected.sum()):,} of {len(bits):,}."]
    return Failure(FailureKind.ERROR, [rank], cause, _ADVICE, details)


def _convert_call_dtype(call: Call | MessageCall, dtype: DType) -> Call | MessageCall:
    """Return `call` with its counts in elements of `dtype`. MPI transfers the elements of some calls as bytes."""
    divisor = dtype.itemsize // call.dtype.itemsize
    if isinstance(call, MessageCall):
        return call._replace(dtype=dtype, length=call.length // divisor)
    return call._replace(dtype=dtype, send_counts=tuple(count // divisor for count in call.send_counts))
