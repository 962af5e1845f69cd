"""The mapping of a group's ranks to hosts. All ranks in this module are group ranks."""

from collections.abc import Hashable, Sequence


class Placement:
    """`hosts` lists each host's ranks. Hosts are ordered by their first rank, called the host's leader.

    `host_indices[rank]` is the index of a rank's host, and `local_ranks[rank]` is the rank's index on that host.
    Methods take `host_index` modulo `host_count`.
    """

    def __init__(self, host_names_by_rank: Sequence[Hashable]) -> None:
        ranks_by_name: dict[Hashable, list[int]] = {}
        for rank, name in enumerate(host_names_by_rank):
            ranks_by_name.setdefault(name, []).append(rank)
        self.hosts = list(ranks_by_name.values())
        self.size, self.host_count = len(host_names_by_rank), len(self.hosts)
        self.max_local_size = max(map(len, self.hosts))
        self.host_indices, self.local_ranks = [0] * self.size, [0] * self.size
        for host_index, ranks in enumerate(self.hosts):
            for local_rank, rank in enumerate(ranks):
                self.host_indices[rank], self.local_ranks[rank] = host_index, local_rank

    def get_leader(self, host_index: int) -> int:
        return self.hosts[host_index % self.host_count][0]

    def get_proxy_rank(self, rank: int, host_index: int) -> int:
        """Return the rank on host `host_index` that transfers the data of `rank`. On its own host, that is `rank`."""
        ranks = self.hosts[host_index % self.host_count]
        return ranks[self.local_ranks[rank] % len(ranks)]

    def list_round_distances(self) -> list[int]:
        """Return the powers of two below the number of hosts: one for each round of a logarithmic exchange."""
        return [1 << bit for bit in range((self.host_count - 1).bit_length())]
