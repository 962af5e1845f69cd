"""A collective's buffers, divided into the block sent to each rank and the block received from each rank."""

from collections.abc import Callable
from functools import cache

from shoal.algorithms.schedule import EMPTY, BufferSlice
from shoal.core.call import Call


class CallBlocks:
    """`inputs` and `outputs` have a block for each group rank, which is EMPTY if the call moves no such block.

    `input` is the complete input of a call that sends the same bytes to every receiver, and `output` is the complete
    output of a reduction or a broadcast. `signature` is a word that holds this rank's checksum of `call`.
    """

    def __init__(
        self,
        call: Call,
        rank: int,
        get_input: Callable[[int], BufferSlice],
        get_output: Callable[[int], BufferSlice],
        signature: BufferSlice,
    ) -> None:
        """`get_input(peer)` and `get_output(peer)` return a peer's blocks. The counts in `call` are ignored."""
        self.call, self.signature = call, signature
        get_input, get_output = cache(get_input), cache(get_output)
        peers = range(len(call.send_counts))
        targets = [peer for peer in peers if has_block(call, rank, peer)]
        sources = [peer for peer in peers if has_block(call, peer, rank)]
        self.input = get_input(targets[0]) if targets else EMPTY
        self.output = get_output(sources[0]) if sources else EMPTY
        self.inputs, self.outputs = [EMPTY] * len(peers), [EMPTY] * len(peers)
        for peer in targets:
            self.inputs[peer] = get_input(peer) if call.has_per_rank_input else self.input
        for peer in sources:
            self.outputs[peer] = self.output if call.op else get_output(peer)


def has_block(call: Call, source: int, target: int) -> bool:
    """Return whether the kind and root of `call` allow data to move from rank `source` to rank `target`."""
    if call.kind in ("broadcast", "scatter"):
        return source == call.root
    if call.kind in ("gather", "reduce"):
        return target == call.root
    if call.kind == "scan":
        return source <= target
    return call.kind in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
