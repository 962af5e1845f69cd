"""Running every rank's executor (the interpreter of collectives between hosts) in one process, on fakes.

A transfer copies its bytes only when a rank tests it after both ends have started it, which is the weakest guarantee of
any transport. Until then the receive buffer starts with POISON_BYTE. So an algorithm that reads too early, or that
relies on buffering in the transport, fails in this simulation.
"""

import ctypes
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy as np

from shoal.algorithms.placement import Placement
from shoal.backends.hosts.executor import Executor
from shoal.comm.plans import make_collective_plan
from shoal.core.memory_views import get_address, view_bytes
from shoal.kernels.layout import BLOCKED, DONE, LONG_TRANSFER_THRESHOLD_BYTES, MISMATCHED, PROGRESSED, Block
from tests.support import oracle

TAG, POISON_BYTE = 0, 0xEE
GUARD_BYTES = 256  # the length of the poisoned range after a buffer, which detects an overrun


@dataclass
class FakeTransfer:
    memory: np.ndarray
    is_send: bool
    depth: int  # the length of the longest chain of messages that ends with this transfer
    counterpart: "FakeTransfer | None" = None
    is_copied: bool = False


class FakeTransport:
    def __init__(self, simulation, rank):
        self._simulation, self._rank = simulation, rank
        self._host_index = simulation.placement.host_indices[rank]

    def send(self, peer, tag, address, size_bytes):
        self._simulation.sent_bytes[self._host_index] += size_bytes
        self._simulation.message_counts[self._host_index] += 1
        return self._start_transfer(peer, view_bytes(address, size_bytes), is_send=True)

    def receive(self, peer, tag, address, size_bytes):
        view_bytes(address, size_bytes)[:1024] = POISON_BYTE
        return self._start_transfer(peer, view_bytes(address, size_bytes), is_send=False)

    def test(self, transfer):
        if not transfer.counterpart:
            return False
        send, receive = (transfer, transfer.counterpart) if transfer.is_send else (transfer.counterpart, transfer)
        assert len(receive.memory) == len(send.memory) or len(receive.memory) < LONG_TRANSFER_THRESHOLD_BYTES
        if not send.is_copied:
            receive.memory[: len(send.memory)] = send.memory
            send.is_copied = True
        if transfer is receive:
            self._simulation.depths[self._rank] = max(self._simulation.depths[self._rank], send.depth)
        return True

    def progress(self):
        return 0

    def _start_transfer(self, peer, memory, is_send):
        assert self._simulation.placement.host_indices[peer] != self._host_index
        transfer = FakeTransfer(memory, is_send, self._simulation.depths[self._rank] + 1)
        queue = self._simulation.unmatched_transfers[(self._rank, peer) if is_send else (peer, self._rank)]
        if queue and queue[0].is_send != is_send:
            transfer.counterpart = queue.popleft()
            transfer.counterpart.counterpart = transfer
        else:
            queue.append(transfer)
        return transfer


class FakeLocalBackend:
    """Runs a call with NumPy once the last rank of the host has started it."""

    def __init__(self, simulation, host_ranks):
        self._simulation, self._host_ranks = simulation, host_ranks
        self.call = None  # the call that this rank has started and that has not completed
        self.block_table = (Block * len(host_ranks))()
        self.blocks = ctypes.addressof(self.block_table)

    def start(self, plan, counts):
        self.call = plan.call
        depths = self._simulation.depths
        backends = [self._simulation.executors[rank].local_backend for rank in self._host_ranks]
        if not all(backend.call for backend in backends):
            return
        assert len({backend.call for backend in backends}) == 1
        max_depth = max(depths[rank] for rank in self._host_ranks)
        for target_index, target in enumerate(backends):
            sent_blocks = [source.block_table[target_index] for source in backends]
            inputs = [view_bytes(block.send_address, block.send_bytes) for block in sent_blocks]
            outputs = [view_bytes(block.recv_address, block.recv_bytes) for block in target.block_table]
            assert list(map(len, inputs)) == list(map(len, outputs))
            if plan.call.op:
                arrays = [block.view(oracle.get_dtype(plan.dtype.name)) for block in inputs]
                inputs = [oracle.get_bits(oracle.reduce_arrays(arrays, plan.call.op))]
            for output, block in zip(outputs, inputs, strict=False):
                output[:] = block
            target.call = None
            depths[self._host_ranks[target_index]] = max_depth

    def progress(self):
        return BLOCKED if self.call else DONE


class GuardedExecutor(Executor):
    """An executor whose scratch memory has exactly the requested size plus GUARD_BYTES, filled with POISON_BYTE."""

    def grow_scratch(self, size_bytes):
        self.scratch = np.full(size_bytes + GUARD_BYTES, POISON_BYTE, np.uint8)
        self.scratch_address, self.scratch_bytes = get_address(self.scratch), size_bytes


class Simulation:
    """A group whose rank `i` is on the host `host_names[i]`. Compiled programs are cached between calls."""

    def __init__(self, host_names, limits):
        self.host_names, self.placement = host_names, Placement(host_names)
        self.sent_bytes, self.message_counts = Counter(), Counter()  # by host index
        self.depths = [0] * self.placement.size
        """The length of the longest chain of messages that has reached each rank."""
        self.unmatched_transfers = defaultdict(deque)
        self.executors = []
        ranks = range(self.placement.size)
        for rank, host_index in enumerate(self.placement.host_indices):
            transport = FakeTransport(self, rank)
            local_backend = FakeLocalBackend(self, self.placement.hosts[host_index])
            executor = GuardedExecutor(transport, TAG, local_backend, self.placement, ranks, rank, make_collective_plan)
            executor.limits = limits
            self.executors.append(executor)

    def run_call(self, calls, inputs, outputs):
        """Run `calls[rank]` on the byte arrays `inputs[rank]` and `outputs[rank]`. Return each rank's status."""
        for rank, (executor, call) in enumerate(zip(self.executors, calls, strict=True)):
            send_address, recv_address = get_address(inputs[rank]), get_address(outputs[rank])
            for peer in range(len(calls)):
                send_bytes = call.send_counts[peer] * call.dtype.itemsize
                recv_bytes = call.recv_counts[peer] * call.dtype.itemsize
                executor.block_table[peer] = Block(send_address, send_bytes, recv_address, recv_bytes)
                send_address += send_bytes if call.has_per_rank_input else 0
                recv_address += 0 if call.op else recv_bytes
            executor.start(make_collective_plan(call, rank), np.array(call.send_counts + call.recv_counts).tobytes())
        statuses = [PROGRESSED] * len(calls)
        while running_ranks := [rank for rank, status in enumerate(statuses) if status not in (DONE, MISMATCHED)]:
            for rank in running_ranks:
                statuses[rank] = self.executors[rank].progress()
            assert any(statuses[rank] != BLOCKED for rank in running_ranks), "deadlock"
        assert not any(self.unmatched_transfers.values())
        for executor in self.executors:
            assert not executor.transfers
            assert (executor.scratch[executor.scratch_bytes :] == POISON_BYTE).all()
        return statuses

    def get_max_program_count(self):
        return max(sum(map(len, executor.programs_by_seed.values())) for executor in self.executors)
