"""A group that has been garbage-collected is closed later, when its rank creates another group."""

import gc

import shoal


def test_a_collected_group_closes_normally_while_an_unrelated_exception_is_handled(run_on_group):
    """If the group were aborted instead, its other ranks' receives from any source would raise `RankDied`."""

    def run_rank(group):
        subgroup = group.split(0)
        if group.rank == 1:
            del subgroup
            gc.collect()
        try:
            raise shoal.Error("unrelated to the subgroup")
        except shoal.Error:
            new_group = group.split(0)  # on rank 1, this closes `subgroup`
        new_group.close()
        group.barrier()
        if group.rank == 0:
            with subgroup:
                members, peer = subgroup._comm.members, group.ranks[1]
                assert members.has_exited(peer) and not members.has_crashed(peer)

    run_on_group(2, run_rank, new_group=True)
