"""Rotating-coordinator consensus (Chandra and Toueg, 1996), which tolerates the crash of any number of ranks.

Each rank publishes a vote, and builds a proposal from the votes that it collects. The ranks then publish proposals in
rank order, and each adopts the last proposal of an earlier rank. From the first surviving rank on, all proposals are
therefore equal, and every rank decides on the last proposal.
"""

from collections.abc import Callable, Sequence
from typing import Any

VOTE_INDEX, PROPOSAL_INDEX = 0, 1


def run_consensus(
    rank: int,
    ranks: Sequence[int],
    vote: Any,
    make_proposal: Callable[[dict[int, Any]], Any],
    publish_values: Callable[[list[Any]], None],
    collect_values: Callable[[int, Sequence[int]], dict[int, Any]],
) -> Any:
    """Return the result of `make_proposal(votes_by_rank)` on one of `ranks`, the same on every rank that survives.

    `publish_values(values)` replaces this rank's list of values. `collect_values(index, peers)` waits until each of the
    `peers` has published a value at `index` or has crashed, and returns those values by rank.
    """
    position = ranks.index(rank)
    earlier_ranks, later_ranks = ranks[:position], ranks[position + 1 :]
    publish_values([vote])
    proposal = make_proposal(collect_values(VOTE_INDEX, [*earlier_ranks, *later_ranks]) | {rank: vote})
    proposal = _select_last_proposal(collect_values(PROPOSAL_INDEX, earlier_ranks), ranks, proposal)
    publish_values([vote, proposal])
    return _select_last_proposal(collect_values(PROPOSAL_INDEX, later_ranks), ranks, proposal)


def _select_last_proposal(proposals: dict[int, Any], ranks: Sequence[int], default: Any) -> Any:
    return next((proposals[rank] for rank in reversed(ranks) if rank in proposals), default)
