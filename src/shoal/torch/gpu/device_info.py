"""The description of a rank's GPU. The ranks exchange these to agree on using NCCL or staging through host memory."""

import json
import secrets
from collections.abc import Mapping
from typing import NamedTuple, Self

from shoal.core.errors import format_ranks
from shoal.torch.gpu.device import Device, get_library_name


class DeviceInfo(NamedTuple):
    """A rank's GPU. `library` is NCCL or RCCL, and `unavailable_reason` is None if the rank can use that library.

    `token` is a random prefix for keys in torch's `Store`. Each group has a new one, since keys outlive their group.
    """

    uuid: str
    library: str
    unavailable_reason: str | None
    token: str

    @classmethod
    def from_device(cls, device: Device) -> Self:
        return cls(device.get_uuid(), get_library_name(), device.get_library_unavailable_reason(), secrets.token_hex(8))

    @classmethod
    def decode(cls, encoded: bytes | memoryview) -> Self:
        return cls(*json.loads(bytes(encoded)))

    def encode(self) -> bytes:
        return json.dumps(self).encode()


def get_staging_reason(infos: Mapping[int, DeviceInfo]) -> str | None:
    """Return why the ranks in `infos`, keyed by global rank, cannot form an NCCL communicator, or None if they can."""
    ranks_by_uuid: dict[str, list[int]] = {}
    for rank, info in sorted(infos.items()):
        if info.unavailable_reason:
            return f"on rank {rank}, {info.unavailable_reason}"
        ranks_by_uuid.setdefault(info.uuid, []).append(rank)
    for ranks in ranks_by_uuid.values():
        if len(ranks) > 1:
            return f"{format_ranks(ranks)} share a GPU"
    if len({info.library for info in infos.values()}) > 1:
        return "some ranks have NCCL and others RCCL"
    return None
