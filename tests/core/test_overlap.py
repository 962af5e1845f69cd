import itertools

from hypothesis import given
from hypothesis import strategies as st

from shoal.core.overlap import has_internal_overlap

AXES = st.lists(st.tuples(st.integers(0, 4), st.integers(-20, 20)), max_size=3)  # (length, stride) pairs


@given(AXES, st.sampled_from([1, 2, 4]))
def test_overlap_is_found_exactly_when_two_elements_share_a_byte(axes, itemsize):
    offsets = itertools.product(*([index * stride for index in range(length)] for length, stride in axes))
    addresses = [sum(terms) + byte for terms in offsets for byte in range(itemsize)]
    shape, strides = [length for length, _ in axes], [stride for _, stride in axes]
    assert has_internal_overlap(shape, strides, itemsize) == (len(set(addresses)) < len(addresses))
