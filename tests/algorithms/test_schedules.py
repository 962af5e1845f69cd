"""The algorithms between hosts, in a simulation. The oracle is a NumPy reference implementation."""

import math
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.algorithms.schedule import AlgorithmLimits
from shoal.core.call import CallBuilder
from shoal.core.dtypes import NUMERIC_DTYPES
from shoal.kernels.layout import DONE, MISMATCHED
from tests.algorithms.simulator import GUARD_BYTES, POISON_BYTE, Simulation
from tests.numpy.cases import COPIES, IN_PLACE, REDUCTIONS, count_input_rows, generate_values
from tests.support import oracle

KINDS = REDUCTIONS + COPIES
# Limits under which short arrays use each of the algorithms.
LIMITS_BY_ALGORITHM = {
    "signature exchange": AlgorithmLimits(),
    "one Bruck exchange": AlgorithmLimits(max_frame_bytes=0, max_padding_bytes=64),
    "two Bruck exchanges": AlgorithmLimits(bruck_message_bytes=0, max_frame_bytes=0),
    "pipeline": AlgorithmLimits(bruck_message_bytes=0, max_forwarded_bytes=0, min_partition_bytes=64, chunk_bytes=128),
}
DTYPES_AND_OPS = [("float32", "sum"), ("bfloat16", "avg"), ("float16", "prod"), ("complex64", "sum"), ("int8", "min")]

placements = st.lists(st.integers(0, 8), min_size=2, max_size=12).filter(lambda hosts: len(set(hosts)) > 1)
placements |= st.integers(2, 9).map(lambda host_count: list(range(host_count)))


def make_call(kind, rank, dtype, op, root, counts):
    """Return the `Call` of `rank`. `counts[source][target]` is the number of elements sent between two ranks."""
    builder, row = CallBuilder(rank, len(counts)), tuple(counts[rank])
    return {
        "all_reduce": lambda: builder.all_reduce(dtype, row[0], op),
        "reduce": lambda: builder.reduce(dtype, row[0], op, root),
        "scan": lambda: builder.scan(dtype, row[0], op),
        "reduce_scatter": lambda: builder.reduce_scatter(dtype, row, row[rank], op),
        "broadcast": lambda: builder.broadcast(dtype, row[0], root),
        "all_gather": lambda: builder.all_gather(dtype, row[rank], row),
        "gather": lambda: builder.gather(dtype, row[rank], row if rank == root else None, root),
        "scatter": lambda: builder.scatter(dtype, row if rank == root else None, row[rank], root),
        "all_to_all": lambda: builder.all_to_all(dtype, row, tuple(source_row[rank] for source_row in counts)),
    }[kind]()


def run_and_verify_call(
    simulation, kind, length, dtype="float32", op="sum", root=0, is_uneven=False, is_aliased=True, seed=0
):
    """Run one call, and compare its outputs with the oracle's. If `is_aliased`, an in-place call has one buffer."""
    size, rng = simulation.placement.size, np.random.default_rng(seed)
    op = op if kind in REDUCTIONS else None
    counts = [[length] * size] * size
    if is_uneven and kind not in IN_PLACE:
        counts = (rng.integers(0, length + 1, (size, size)) * (rng.random((size, size)) < 0.6)).tolist()
        counts = counts if kind == "all_to_all" else [counts[0]] * size
    calls = [make_call(kind, rank, NUMERIC_DTYPES[dtype], op, root, counts) for rank in range(size)]
    arrays, inputs, outputs = [], [], []
    for rank, call in enumerate(calls):
        arrays.append(generate_values(rng, dtype, (count_input_rows(kind, counts, rank),), op))
        inputs.append(np.concatenate([arrays[rank].view(np.uint8), np.full(GUARD_BYTES, POISON_BYTE, np.uint8)]))
        output_bytes = (max(call.recv_counts) if op else sum(call.recv_counts)) * call.dtype.itemsize
        is_in_place = is_aliased and kind in IN_PLACE
        outputs.append(inputs[rank] if is_in_place else np.full(output_bytes + GUARD_BYTES, POISON_BYTE, np.uint8))
    assert simulation.run_call(calls, inputs, outputs) == [DONE] * size
    expected = None
    for rank, output in enumerate(outputs):
        if expected is None or kind not in ("all_reduce", "all_gather"):
            expected = oracle.compute_expected(kind, arrays, rank, op, root, counts, simulation.host_names)
        if rank == root or kind not in ("reduce", "gather"):
            oracle.assert_same_bits(output[:-GUARD_BYTES].view(expected.dtype), expected, any_nan=bool(op))
        assert (output[-GUARD_BYTES:] == POISON_BYTE).all()
        assert output is inputs[rank] or inputs[rank][:-GUARD_BYTES].tobytes() == arrays[rank].tobytes()
    return simulation


@pytest.mark.parametrize("algorithm", LIMITS_BY_ALGORITHM)
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=settings().max_examples // 16)
@given(placements, st.sampled_from(DTYPES_AND_OPS), st.integers(0, 2**32))
def test_every_algorithm_matches_the_oracle_bitwise_for_any_placement_and_length(
    kind, algorithm, hosts, dtype_and_op, seed
):
    simulation, rng = Simulation(hosts, LIMITS_BY_ALGORITHM[algorithm]), np.random.default_rng(seed)
    for length in rng.permutation([*rng.integers(0, 10, 2), *rng.integers(100, 700, 2)]).tolist():
        is_uneven, is_aliased = rng.random(2) < 0.6
        run_and_verify_call(
            simulation, kind, length, *dtype_and_op, seed % len(hosts), is_uneven, is_aliased, seed + length
        )


@pytest.mark.parametrize("kind", KINDS)
def test_calls_of_any_length_share_at_most_four_compiled_programs(kind):
    limits = AlgorithmLimits(bruck_message_bytes=4096, max_frame_bytes=256, min_partition_bytes=4096, chunk_bytes=4096)
    simulation = Simulation((0, 0, 1, 1, 1), limits)
    for length in np.geomspace(1, 20_000, 30, dtype=int).tolist():
        run_and_verify_call(simulation, kind, length, is_uneven=True, seed=length)
    assert simulation.get_max_program_count() <= (1 if kind in ("gather", "scatter", "all_to_all") else 4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("host_count", [2, 5, 16])
def test_a_small_call_takes_a_logarithmic_number_of_rounds_and_messages(kind, host_count):
    hosts = sorted([*range(host_count), 1])  # host 1 has two ranks, and the root is not that host's first
    simulation = run_and_verify_call(Simulation(hosts, AlgorithmLimits()), kind, length=2, root=2)
    round_count = math.ceil(math.log2(host_count))
    assert max(simulation.depths) == round_count
    assert set(simulation.message_counts.values()) == {round_count}


def test_a_small_all_reduce_on_129_hosts_takes_eight_rounds():
    assert max(run_and_verify_call(Simulation(range(129), AlgorithmLimits()), "all_reduce", 2).depths) == 8


@pytest.mark.skipif(os.environ.get("HYPOTHESIS_PROFILE") != "thorough", reason="a case can take minutes")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "hosts", [range(1024), [*range(1000), 3, 3, 999]], ids=["1024 hosts", "1000 hosts with uneven rank counts"]
)
@pytest.mark.parametrize("algorithm", ["signature exchange", "two Bruck exchanges", "pipeline"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_algorithm_matches_the_oracle_bitwise_on_1000_hosts(kind, algorithm, hosts):
    is_short = algorithm == "signature exchange"
    length = 17_000 if kind in IN_PLACE and not is_short else 1
    simulation = run_and_verify_call(Simulation(hosts, LIMITS_BY_ALGORITHM[algorithm]), kind, length, root=7)
    assert not is_short or max(simulation.depths) <= (10 if len(hosts) == 1024 else 11)


def test_a_medium_all_reduce_takes_three_bruck_exchanges():
    simulation = run_and_verify_call(Simulation(range(21), AlgorithmLimits()), "all_reduce", 20_000)
    assert max(simulation.message_counts.values()) == 3 * math.ceil(math.log2(21))


@pytest.mark.parametrize("hosts", [(0, 1), (0, 0, 1, 1), (0, 0, 0, 1, 2), range(11)])
def test_a_large_all_reduce_sends_at_most_twice_its_size_from_a_host(hosts):
    host_count, length = len(set(hosts)), 600_001
    simulation = run_and_verify_call(Simulation(hosts, AlgorithmLimits()), "all_reduce", length)
    array_bytes = length * NUMERIC_DTYPES["float32"].itemsize
    assert max(simulation.sent_bytes.values()) <= 1.01 * 2 * array_bytes * (host_count - 1) / host_count


@given(placements, st.data())
@settings(max_examples=settings().max_examples // 4)
def test_ranks_with_different_calls_all_detect_the_mismatch_and_write_no_output(hosts, data):
    size = len(hosts)
    kinds_and_lengths = st.tuples(st.sampled_from(KINDS), st.sampled_from([1, 300, 40_000]))
    common_call, different_call = data.draw(st.lists(kinds_and_lengths, min_size=2, max_size=2, unique=True))
    faulty_rank, calls = data.draw(st.integers(0, size - 1)), []
    for rank in range(size):
        kind, length = different_call if rank == faulty_rank else common_call
        calls.append(make_call(kind, rank, NUMERIC_DTYPES["int32"], "sum", root=0, counts=[[length] * size] * size))
    source, output = np.ones(4 * 40_000 * size, np.uint8), np.zeros(4 * 40_000 * size, np.uint8)
    assert Simulation(hosts, AlgorithmLimits()).run_call(calls, [source] * size, [output] * size) == [MISMATCHED] * size
    assert not output.any()
