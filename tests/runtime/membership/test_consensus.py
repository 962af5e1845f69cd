"""Consensus under arbitrary schedules and crashes, with no processes, threads or sleeps."""

import random

from shoal.runtime.membership.consensus import run_consensus

MAX_STEP_COUNT = 5  # two publications and three collections


class Preempted(Exception):
    pass


class Simulation:
    """Runs each rank one step at a time, by replaying the results of its earlier steps.

    A rank's vote is its own number. Its proposal is that number and the set of the collected votes.
    """

    def __init__(self, ranks, generator):
        self.ranks, self.crashed_ranks, self.decisions, self._generator = ranks, set(), {}, generator
        self._published_values = {rank: [] for rank in ranks}
        self._step_results = {rank: [] for rank in ranks}

    def run_step(self, rank):
        """Let `rank` publish or collect once, unless it has crashed, has decided or is blocked."""
        results = self._step_results[rank]
        step_indices, next_index = iter(range(MAX_STEP_COUNT)), len(results)

        def make_step(function):
            def run_or_replay(*arguments):
                step_index = next(step_indices)
                if step_index > next_index:
                    raise Preempted
                if step_index == next_index:
                    results.append(function(rank, *arguments))
                return results[step_index]

            return run_or_replay

        if rank not in self.crashed_ranks:
            steps = make_step(self._publish_values), make_step(self._collect_values)
            try:
                self.decisions[rank] = run_consensus(
                    rank, self.ranks, rank, lambda votes: (rank, frozenset(votes.values())), *steps
                )
            except Preempted:
                return

    def _publish_values(self, rank, values):
        self._published_values[rank] = values

    def _collect_values(self, _rank, index, peers):
        published_values = {peer: self._published_values[peer] for peer in peers}
        values = {peer: values[index] for peer, values in published_values.items() if len(values) > index}
        if set(peers) - values.keys() - self.crashed_ranks:
            raise Preempted
        # A remote rank's last publication may reach some peers and not others before it crashes.
        lost_ranks = {peer for peer in self.crashed_ranks if self._generator.random() < 0.5}
        return {peer: value for peer, value in values.items() if peer not in lost_ranks}


def test_the_survivors_decide_on_one_proposal_that_has_all_of_their_votes():
    for seed in range(500):
        generator = random.Random(seed)
        ranks = generator.sample(range(4), 4)
        simulation = Simulation(ranks, generator)
        while (survivors := set(ranks) - simulation.crashed_ranks) - simulation.decisions.keys():
            simulation.run_step(rank := generator.choice(ranks))
            if generator.random() < 0.05:
                simulation.crashed_ranks.add(rank)
        decisions = {simulation.decisions[rank] for rank in survivors}
        assert len(decisions) <= 1 and all(survivors <= voters for _, voters in decisions), seed


def test_no_rank_decides_before_every_live_rank_has_voted():
    simulation = Simulation([0, 1, 2], random.Random(0))
    for rank in [0, 1] * 2 * MAX_STEP_COUNT:
        simulation.run_step(rank)
    assert not simulation.decisions
    simulation.crashed_ranks.add(2)
    for rank in [0, 1] * 2 * MAX_STEP_COUNT:
        simulation.run_step(rank)
    assert simulation.decisions == dict.fromkeys([0, 1], (0, {0, 1}))
