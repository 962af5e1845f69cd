"""Groups that are large enough to have an arrival tree (a tree barrier), and so to use every algorithm on one host.

A cache domain is a set of ranks that are bound to one last-level cache or NUMA node.
"""

import itertools
import random

import numpy as np

import shoal
from shoal.kernels import layout
from tests.kernels.collectives.placement import get_last_algorithm, split_with_placement
from tests.numpy import cases
from tests.support import oracle
from tests.support.assertions import assert_faulty_ranks, catch_exception, set_attribute

RANK_COUNT = 16


def generate_inputs(element_count):
    """Return an array for each rank, with magnitudes so different that the sum depends on the addition order."""
    generator, shape = np.random.default_rng(element_count), (RANK_COUNT, element_count)
    return np.ldexp(generator.random(shape, np.float32) - 0.5, generator.integers(-12, 12, shape, np.int8))


def test_floats_are_summed_in_rank_order_on_16_ranks_by_every_algorithm(run_job):
    def run_rank(context):
        world, algorithms = context.init(), []
        dedicated_group = split_with_placement(world, cache_domain=0, oversubscribed_core_count=0)
        oversubscribed_group = split_with_placement(world, cache_domain=0, oversubscribed_core_count=2)
        groups = [dedicated_group] * 3 + [oversubscribed_group]
        for group, element_count in zip(groups, (4, 64, 2000, 2000), strict=True):
            inputs = generate_inputs(element_count)
            prefixes, own_input = np.cumsum(inputs, axis=0), inputs[group.rank]
            assert prefixes[-1].tobytes() != np.cumsum(inputs[::-1], axis=0)[-1].tobytes()
            expected_by_call = {
                lambda x=own_input, group=group: group.all_reduce(x.copy()): prefixes[-1],
                lambda x=own_input, group=group: group.scan(x.copy()): prefixes[group.rank],
                lambda x=own_input, group=group: group.reduce(x.copy(), root=5): (
                    prefixes[-1] if group.rank == 5 else own_input
                ),
                lambda x=own_input, group=group: group.reduce_scatter(np.tile(x, RANK_COUNT)): prefixes[-1],
            }
            for call, expected in expected_by_call.items():
                oracle.assert_same_bits(call(), expected)
                algorithms.append("DCPH"[get_last_algorithm(group)])
        return "".join(algorithms)

    # D is direct, C combined and P partitioned. Each string is one group and length, with a letter for each call.
    assert set(run_job(RANK_COUNT, run_rank)) == {"CCDC" + "CCDD" + "PPPD" + "CCPD"}


def test_every_collective_equals_numpy_with_an_arrival_tree_and_uneven_cache_domains(run_job):
    size, collectives = 11, cases.REDUCTIONS + cases.COPIES

    def run_rank(context):
        cache_domain = 2 if context.rank % 3 == 0 else 1  # domains of 4 and 7 ranks
        group = split_with_placement(context.init(), cache_domain, oversubscribed_core_count=0)
        generator, algorithms = random.Random(0), set()
        size_pairs = [(1, 1 << 18), (3, 1 << 18), (40, 1 << 18), (70, 64), (150, 1024), (9000, 1 << 18), (3000, 8192)]
        for collective, (row_count, max_chunk_bytes) in itertools.product(collectives, size_pairs):
            if row_count > 150 and collective in ("reduce_scatter", "all_to_all", "scatter", "gather"):
                continue  # the direct algorithm, which the tests of small groups cover
            set_attribute(group._comm.process, "max_chunk_bytes", max_chunk_bytes)
            case = cases.Case(
                collective,
                size,
                "float32",
                generator.choice(["sum", "avg"]) if collective in cases.REDUCTIONS else None,
                rows=row_count,
                root=generator.randrange(size),
                uneven=generator.random() < 0.5,
                out=generator.choice(["provided", "aliased"]),
                layouts=(("contiguous", "contiguous"), ("contiguous", "contiguous"), ("strided", "reversed")),
                shared=(False, True),
                seed=generator.randrange(1000),
            )
            cases.run_case(group, case)
            algorithms.add((collective, get_last_algorithm(group)))
        objects = [bytes([rank]) * 40_000 for rank in range(size)]
        assert group.all_gather_object(objects[group.rank]) == objects
        assert group.broadcast_object(objects[group.rank], root=2) == objects[2]
        return algorithms

    for algorithms in run_job(size, run_rank):
        hierarchical_collectives = {name for name, algorithm in algorithms if algorithm == layout.HIERARCHICAL}
        assert hierarchical_collectives == {"broadcast", "all_gather"}
        combined_collectives = {name for name, algorithm in algorithms if algorithm == layout.COMBINED}
        assert combined_collectives == {"all_reduce", "scan", "reduce_scatter", "all_gather"}


def test_a_mismatch_and_a_killed_rank_report_the_faulty_rank_with_an_arrival_tree(run_job):
    faulty_rank = 6

    def run_rank(context):
        world = context.init()
        mismatched_group, stalled_group = world.split(0), world.split(0)
        x = np.full(500 if world.rank == faulty_rank else 2, 7.0)
        mismatch_error = catch_exception(mismatched_group.all_reduce, x)
        assert (x == 7).all()
        if world.rank == faulty_rank:
            context.kill_process()
        return mismatch_error, catch_exception(stalled_group.all_reduce, x)

    results = run_job(layout.MAX_FLAT_GROUP_SIZE + 1, run_rank)
    mismatch_errors, death_errors = zip(*results[:faulty_rank], *results[faulty_rank + 1 :], strict=True)
    assert_faulty_ranks(mismatch_errors, shoal.CallMismatch, faulty_rank)
    assert_faulty_ranks(death_errors, shoal.RankDied, faulty_rank)
