"""The job of `shoal doctor --hosts`, with one rank on each host. Rank 0 prints the timings of every pair as JSON."""

import itertools
import json
import time

import numpy as np

import shoal

TIMEOUT_SECONDS = 120
LATENCY_MESSAGE_BYTES, LATENCY_REPEAT_COUNT = 8, 20
BANDWIDTH_MESSAGE_BYTES, BANDWIDTH_REPEAT_COUNT = 4 << 20, 3


def measure_one_way_seconds(world: shoal.Group, peer: int, size_bytes: int, repeat_count: int) -> float:
    """Return half of the shortest round trip of a message between this rank and `peer`."""
    buffer = np.zeros(size_bytes, np.uint8)
    transfers = (world.send, world.recv) if world.rank < peer else (world.recv, world.send)
    timestamps = [time.perf_counter()]
    for _ in range(repeat_count):
        for transfer in transfers:
            transfer(buffer, peer)
        timestamps.append(time.perf_counter())
    return float(np.diff(timestamps).min() / 2)


def main() -> None:
    with shoal.init(TIMEOUT_SECONDS) as world:
        rows = []
        for pair in itertools.combinations(range(world.size), 2):
            if world.rank in pair:
                peer = sum(pair) - world.rank
                latency_seconds = measure_one_way_seconds(world, peer, LATENCY_MESSAGE_BYTES, LATENCY_REPEAT_COUNT)
                transfer_seconds = measure_one_way_seconds(world, peer, BANDWIDTH_MESSAGE_BYTES, BANDWIDTH_REPEAT_COUNT)
                if world.rank < peer:
                    megabytes_per_second = round(BANDWIDTH_MESSAGE_BYTES / transfer_seconds / 1e6)
                    latency_us = round(latency_seconds * 1e6, 1)
                    rows.append([*pair, latency_us, megabytes_per_second])
            world.barrier()  # one pair at a time, so that no two compete for bandwidth
        all_rows = world.all_gather_object(rows)
        if world.rank == 0:
            print(json.dumps([world.describe(), list(itertools.chain(*all_rows))]))


if __name__ == "__main__":
    main()
