"""The images of each rank's state in `shoal.steps`, stored on that rank and on a second one, its backup rank.

An image is a snapshot (a restorable copy) or a fingerprint (digests to compare), and consists of blobs of bytes.
A collective can complete on some ranks and fail on others, so a snapshot is discarded only once all ranks have the next
snapshot and the fingerprint of the step after that. A recovery returns to the latest step for which both exist for
every rank, so the replay always has a recorded result to reproduce.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shoal.comm.communicator import Communicator
from shoal.core.errors import format_ranks
from shoal.core.failure import Failure, FailureKind
from shoal.recovery.state.nodes import Blobs, Image, Purpose

type RanksByHost = list[list[int]]


class ImageKey(NamedTuple):
    """Identifies an image of a rank's state before `step`."""

    purpose: Purpose
    step: int


type _Holders = defaultdict[ImageKey, defaultdict[int, list[int]]]
"""For each key and each rank whose state was captured, the ranks that store that image."""


class _Inventory(NamedTuple):
    """The state of one rank's `SnapshotStore`, which the ranks exchange in a recovery."""

    keys_by_rank: dict[int, list[ImageKey]]
    hosts: RanksByHost | None
    """The ranks of each host before the failure, or None if the process is the replacement for a dead rank."""
    has_started: bool
    replacement_count: int


class SnapshotStore:
    """The images that this process holds across retries. Each `group` argument is a private group of all ranks."""

    def __init__(self) -> None:
        self._images: defaultdict[int, dict[ImageKey, Image]] = defaultdict(dict)
        self._hosts: RanksByHost | None = None
        self.has_started = False
        """Whether a step may have run, after which restarting without a snapshot would be wrong."""
        self.replacement_count = 0
        """The number of dead ranks that the job has replaced."""

    def recover_images(self, group: Communicator, hosts: RanksByHost) -> int | None:
        """Return the step to resume from, or None if no step has run. Call `commit_step` once all ranks return.

        Each rank and its backup rank get that step's snapshot, and the later fingerprints that exist for every rank.
        """
        keys_by_rank = {rank: list(images) for rank, images in self._images.items()}
        local_inventory = _Inventory(keys_by_rank, self._hosts, self.has_started, self.replacement_count)
        inventories: list[_Inventory] = group.run_object_collective(local_inventory, "all_gather", None)
        survivors = [inventory for inventory in inventories if inventory.hosts]
        new_ranks = [rank for rank, inventory in enumerate(inventories) if not inventory.hosts]
        self.replacement_count = max((peer.replacement_count + len(new_ranks) for peer in survivors), default=0)
        self.has_started = any(inventory.has_started for inventory in inventories)
        self._hosts = self._hosts or hosts

        holders = _find_holders(inventories)
        step, covered_ranks = _select_step(holders)
        if lost_ranks := [group.ranks[rank] for rank in range(group.size) if rank not in covered_ranks]:
            if self.has_started:
                raise _describe_lost_state(lost_ranks).to_error()
            self._images.clear()
            self._hosts = hosts
            return None
        if old_hosts := next((survivor.hosts for survivor in survivors if survivor.hosts != hosts), None):
            raise _describe_host_change(old_hosts, hosts, new_ranks).to_error()
        later_keys = [key for key in holders if key.step > step]
        fingerprint_keys = [
            key for key in later_keys if key.purpose is Purpose.FINGERPRINT and len(holders[key]) == group.size
        ]
        self._discard_images([key for key in later_keys if key not in fingerprint_keys])
        self._replicate_images(group, [ImageKey(Purpose.SNAPSHOT, step), *fingerprint_keys], holders)
        return step

    def get_image(self, rank: int, key: ImageKey) -> Image | None:
        """Return the image `key` of the state of `rank`, or None if this process does not hold that image."""
        return self._images[rank].get(key)

    def get_blobs(self, rank: int) -> Blobs:
        """Return the blobs in all images of `rank`. Outside a recovery, its backup rank has the same blobs."""
        return {digest: blob for image in self._images[rank].values() for digest, blob in image.blobs.items()}

    def store_image(self, group: Communicator, key: ImageKey, image: Image) -> None:
        """Store an `image` of this rank's state, and send its new blobs to the backup rank. This is a collective."""
        assert self._hosts
        known_blobs = self.get_blobs(group.rank)
        self._images[group.rank][key] = image
        new_blobs = {digest: blob for digest, blob in image.blobs.items() if digest not in known_blobs}
        messages: list[tuple[Image, list[int]] | None] = [None] * group.size
        if group.size > 1:
            messages[get_backup_rank(group.rank, self._hosts)] = image._replace(blobs=new_blobs), list(image.blobs)
        for rank, message in enumerate(group.run_object_collective(messages, "all_to_all", None)):
            if message is not None:
                partial_image, digests = message
                blobs = {**self.get_blobs(rank), **partial_image.blobs}
                self._images[rank][key] = partial_image._replace(blobs={digest: blobs[digest] for digest in digests})

    def commit_step(self, step: int) -> None:
        """Discard the images that a replay from `step` does not need."""
        keys = {key for images in self._images.values() for key in images}
        self._discard_images([key for key in keys if key.step < step or key == ImageKey(Purpose.FINGERPRINT, step)])
        self.has_started = True

    def _discard_images(self, keys: Sequence[ImageKey]) -> None:
        for images in self._images.values():
            for key in keys:
                images.pop(key, None)

    def _replicate_images(self, group: Communicator, keys: Sequence[ImageKey], holders: _Holders) -> None:
        """Send each image with one of `keys` to its rank and to its backup rank, unless they are among `holders`."""
        assert self._hosts
        messages: list[list[tuple[int, ImageKey, Image]]] = [[] for _ in range(group.size)]
        for key in keys:
            for rank, holding_ranks in holders[key].items():
                if holding_ranks[0] == group.rank:
                    for destination in {rank, get_backup_rank(rank, self._hosts)}.difference(holding_ranks):
                        messages[destination].append((rank, key, self._images[rank][key]))
        for message in group.run_object_collective(messages, "all_to_all", None):
            for rank, key, image in message:
                self._images[rank][key] = image


def get_backup_rank(rank: int, hosts: RanksByHost) -> int:
    """Return the rank that also stores the images of `rank`: one on the next host, or on one host the next rank."""
    host_index = next(index for index, ranks in enumerate(hosts) if rank in ranks)
    next_host_ranks = hosts[(host_index + 1) % len(hosts)]
    local_rank = hosts[host_index].index(rank) + (1 if len(hosts) == 1 else 0)
    return next_host_ranks[local_rank % len(next_host_ranks)]


def _find_holders(inventories: Sequence[_Inventory]) -> _Holders:
    holders: _Holders = defaultdict(lambda: defaultdict(list))
    for holder, inventory in enumerate(inventories):
        for rank, keys in inventory.keys_by_rank.items():
            for key in keys:
                holders[key][rank].append(holder)
    return holders


def _select_step(holders: _Holders) -> tuple[int, set[int]]:
    """Return `(step, ranks)` for the snapshot that the most `ranks` can replay from. The latest step wins a tie.

    A rank also needs its fingerprint of `step + 1`, except at step 0, which has no earlier snapshot.
    """
    covered_ranks: dict[int, set[int]] = {0: set()}
    for key, ranks in holders.items():
        if key.purpose is Purpose.SNAPSHOT:
            verifiable_ranks = holders.get(ImageKey(Purpose.FINGERPRINT, key.step + 1), ()) if key.step else ranks
            covered_ranks[key.step] = set(ranks).intersection(verifiable_ranks)
    step = max(covered_ranks, key=lambda step: (len(covered_ranks[step]), step))
    return step, covered_ranks[step]


def _describe_lost_state(ranks: Sequence[int]) -> Failure:
    cause = f"{format_ranks(ranks)} died, and every copy of that state was lost, so the job cannot recover"
    advice = "Start the job again, from a checkpoint if it has saved one."
    detail = "A rank's state is lost when its backup rank dies too, before the recovery is complete."
    return Failure(FailureKind.RANK_DIED, ranks, cause, advice, [detail])


def _describe_host_change(old_hosts: RanksByHost, new_hosts: RanksByHost, ranks: Sequence[int]) -> Failure:
    cause = f"{format_ranks(ranks)} restarted on another host, which would change the rounding of sums"
    advice = "Start each replacement on the host of the rank that it replaces."
    detail = f"The ranks that share hosts were {old_hosts}, and now are {new_hosts}."
    return Failure(FailureKind.ERROR, ranks, cause, advice, [detail])
