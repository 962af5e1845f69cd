"""Sends and receives of GPU tensors. Only two ranks take part, so each pair selects its own channel.

A one-byte header with the program's tag precedes each message, so that a peer's CPU tensor raises a mismatch error.
The pair's `GpuChannel` then transfers the payload, through NCCL or through host memory.
"""

from itertools import groupby

import numpy as np
from torch import Tensor

from shoal.comm.communicator import Communicator
from shoal.comm.request import CommRequest
from shoal.core.call import MAX_TAG, MessageCall
from shoal.core.dtypes import BYTE, GPU_MESSAGE_HEADER
from shoal.torch.gpu.channels import GpuChannel, GpuTransfer, NcclChannel, StagedChannel, pad_text, post_buffer
from shoal.torch.gpu.device import Device
from shoal.torch.gpu.device_info import DeviceInfo, get_staging_reason
from shoal.torch.gpu.nccl.watchdog import Watchdog
from shoal.torch.gpu.work import GpuWork

_INFO_BYTES = 512  # an encoded `DeviceInfo` is padded to this size, and sent with the tag MAX_TAG


class GpuMessages:
    """A group's GPU messages. `infos` caches each `DeviceInfo` by group rank, and is shared with the collectives."""

    def __init__(self, comm: Communicator, device: Device, watchdog: Watchdog, infos: dict[int, DeviceInfo]) -> None:
        self._comm, self._device, self._watchdog, self._device_infos = comm, device, watchdog, infos
        self._info_receives_by_peer: dict[int, tuple[CommRequest, np.ndarray]] = {}
        self._channels: dict[int, GpuChannel] = {}
        self._pending_transfers: list[GpuTransfer] = []
        self._copy_stream = device.create_stream()  # shared by the channels, because torch has only 32 streams

    def add_message(self, message: MessageCall, peer: int, tensor: Tensor) -> GpuWork:
        """Post the header of `message`. The next `launch_transfers` starts the transfer of `tensor`."""
        comm, kind, tag = self._comm, message.kind, message.tag or 0
        work = GpuWork(self._device, self._watchdog, [tensor], sender=peer if kind == "recv" else None)
        header = post_buffer(comm, kind, peer, tag, np.zeros(1, np.uint8), GPU_MESSAGE_HEADER)
        if peer != comm.rank and peer not in self._info_receives_by_peer:
            # Exchange `DeviceInfo` even if this rank knows the peer's, because the peer may not know this rank's.
            local_info = pad_text(self._device_infos[comm.rank].encode(), _INFO_BYTES)
            post_buffer(comm, "send", peer, MAX_TAG, local_info, BYTE)
            peer_info = np.empty(_INFO_BYTES, np.uint8)
            self._info_receives_by_peer[peer] = post_buffer(comm, "recv", peer, MAX_TAG, peer_info, BYTE), peer_info
        alias = tensor.detach()  # the program may assign to `tensor.data` before the transfer
        self._pending_transfers.append(GpuTransfer(message, peer, tag, alias, work, header))
        work.launch = self.launch_transfers
        return work

    def launch_transfers(self) -> None:
        """Start the pending transfers, in ascending order of peer so that waits for new channels form no cycle."""
        pending = sorted(self._pending_transfers, key=lambda transfer: transfer.peer)
        self._pending_transfers = []
        for transfer in pending:
            transfer.work.launch = None
        for peer, peer_transfers in groupby(pending, lambda transfer: transfer.peer):
            transfers = list(peer_transfers)
            with self._watchdog.fail_group_on_error(transfers[0].message):
                if peer not in self._channels:
                    self._channels[peer] = self._create_channel(peer)
                self._channels[peer].start_transfers(transfers)

    def wait_for_peers(self) -> None:
        """Wait until the peers have posted the matching send or receive of every launched NCCL kernel."""
        for channel in self._channels.values():
            channel.wait_for_peer()

    def close(self) -> None:
        """Release the channels' memory."""
        self._channels.clear()

    def _create_channel(self, peer: int) -> GpuChannel:
        comm = self._comm
        if peer == comm.rank:
            return StagedChannel(comm, self._device, self._copy_stream)
        info_receive, peer_info = self._info_receives_by_peer[peer]
        if peer not in self._device_infos:
            info_receive.result()
            self._device_infos[peer] = DeviceInfo.decode(peer_info.tobytes())
        infos = {comm.ranks[group_rank]: self._device_infos[group_rank] for group_rank in sorted((comm.rank, peer))}
        if get_staging_reason(infos):
            return StagedChannel(comm, self._device, self._copy_stream)
        # NCCL's initialization cannot be aborted, so first wait until the peer has posted its first message.
        info_receive.result()
        higher_rank = comm.ranks[max(comm.rank, peer)]
        communicator = self._watchdog.create_nccl_communicator(self._device, infos, purpose=f"to {higher_rank}")
        return NcclChannel(comm, self._device, communicator, peer)
