import itertools

from hypothesis import given
from hypothesis import strategies as st

from shoal.core.call import Call, CallBuilder
from shoal.core.dtypes import NUMERIC_DTYPES
from shoal.core.signature import MASK, compute_signature

FLOAT = NUMERIC_DTYPES["float32"]


def is_signature_sum_zero(calls):
    """Return whether the signatures (checksums) of `calls`, indexed by rank, sum to zero, which means a match."""
    return sum(compute_signature(call, rank) for rank, call in enumerate(calls)) & MASK == 0


def make_all_to_all(send_counts, recv_counts):
    return Call("all_to_all", FLOAT, tuple(send_counts), tuple(recv_counts))


def make_count_matrices(size):
    return st.tuples(*[st.tuples(*[st.integers(0, 2**40)] * size)] * size)


@given(st.integers(1, 6).flatmap(make_count_matrices))
def test_signatures_of_matching_calls_with_uneven_counts_sum_to_zero(counts):
    assert is_signature_sum_zero(map(make_all_to_all, counts, zip(*counts, strict=True)))


def test_opposite_count_mismatches_do_not_cancel_in_the_signature_sum():
    for sent_0, sent_1, expected_0, expected_1 in itertools.product(range(7), repeat=4):
        calls = [make_all_to_all((0, sent_0), (0, expected_0)), make_all_to_all((sent_1, 0), (expected_1, 0))]
        assert is_signature_sum_zero(calls) == ((sent_0, sent_1) == (expected_1, expected_0))


def test_every_field_of_a_call_is_compared():
    calls = [CallBuilder(rank, 3).reduce(FLOAT, count=0, op="sum", root=0) for rank in range(3)]
    assert is_signature_sum_zero(calls)
    for changed_fields in (
        {"kind": "scan"},
        {"dtype": NUMERIC_DTYPES["int32"]},
        {"op": "max"},
        {"root": 1},
        {"detail": "rows of 3"},
    ):
        assert not is_signature_sum_zero([*calls[:2], calls[2]._replace(**changed_fields)])


def test_ranks_may_reject_a_call_for_different_reasons():
    assert is_signature_sum_zero(
        Call("rejection", FLOAT, (0, 0), (0, 0), detail=reason) for reason in ("read-only", "no such op")
    )
