import pytest

from benchmarks.cache_lines import count_transfers
from shoal.kernels.layout import CACHE_LINE_BYTES


@pytest.mark.parametrize("collective", ["barrier", "all_reduce", "reduce", "scan", "broadcast"])
def test_the_cache_line_transfers_of_a_small_call_are_linear_in_the_rank_count(collective):
    for rank_count in 9, 70:  # arrival trees (tree barriers) of two and three levels, with incomplete nodes
        transfer_count, _ = count_transfers(collective, rank_count, block_bytes=8, has_arrival_tree=True)
        assert rank_count <= transfer_count <= 6 * rank_count
    transfer_count, _ = count_transfers(collective, size=9, block_bytes=8, has_arrival_tree=False)
    assert transfer_count == 9 * 9  # every rank polls every peer


@pytest.mark.parametrize(("is_bound", "expected_reads_per_line"), [(False, 8), (True, 2)])
def test_a_large_broadcast_is_read_once_per_cache_domain_only_if_ranks_are_bound(is_bound, expected_reads_per_line):
    """A cache domain is a set of ranks that share a last-level cache. 8 ranks, in 2 domains, are outside the root's."""
    line_count = 512
    _, cross_domain_read_count = count_transfers(
        "broadcast", 12, line_count * CACHE_LINE_BYTES, has_arrival_tree=True, domain_size=4, is_bound=is_bound
    )
    assert cross_domain_read_count // line_count == expected_reads_per_line
