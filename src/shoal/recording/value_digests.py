"""Digests of recorded inputs that hold pickles, computed from the pickled values instead of from the bytes."""

import io
import itertools
from collections.abc import Sequence
from contextlib import suppress

import xxhash

from shoal.comm.serialization import SerializedObject, get_pickle
from shoal.core.call import Call, MessageCall
from shoal.recording.pickle_digest import compute_pickle_digest


def compute_objects_digest(objects: Sequence[SerializedObject]) -> int:
    """Return the digest of serialized `objects`. Out-of-band buffers that are sent separately count as empty."""
    digest = xxhash.xxh3_64()
    for serialized_object in objects:
        header, *buffers = [serialized_object] if isinstance(serialized_object, bytes) else serialized_object
        data = get_pickle(header)
        try:
            digest.update(compute_pickle_digest(io.BytesIO(data), itertools.chain(buffers, itertools.repeat(b""))))
        except Exception:  # a custom serializer's output, or nesting beyond the recursion limit
            for buffer in (data, *buffers):
                digest.update(buffer)
    return digest.intdigest()


def compute_pickles_digest(data: bytes, call: Call | MessageCall | None) -> int | None:
    """Return the digest of `data`, the input of `call`, or None unless it has a torch object collective's pickles.

    torch pads each rank's pickle with uninitialized bytes, except in a broadcast or a send, which concatenate pickles.
    """
    digest = xxhash.xxh3_64()
    with suppress(Exception):
        file = io.BytesIO(data)
        if isinstance(call, Call) and call.kind in ("all_gather", "gather", "scatter"):
            for offset in [0, *itertools.accumulate(call.send_counts[:-1])] if call.has_per_rank_input else [0]:
                file.seek(offset)
                digest.update(compute_pickle_digest(file))
        else:
            while file.tell() < len(data):
                digest.update(compute_pickle_digest(file))
        return digest.intdigest()
    return None
