"""The memory of NumPy arrays. `assert_recovers` compares a program's result with and without simulated failures."""

import array
import os

import numpy as np
import pytest

from tests.recovery.replay import assert_recovers, create_graph

PADDED_DTYPES = [
    np.longdouble,
    np.clongdouble,
    np.dtype("i1,f8", align=True),
    np.dtype([("row", "g", 2), ("id", "i1")]),
]


def create_zeros_with_random_padding(dtype):
    """Return an array of zeros. A byte is padding if changing it leaves the element equal to zero."""
    values = np.zeros(100, dtype)
    data = values.view(np.uint8).reshape(100, -1)
    for offset in range(values.itemsize):
        data[:, offset] = 1
        is_padding = (values == np.zeros(100, dtype)).all()
        data[:, offset] = np.frombuffer(os.urandom(100), np.uint8) if is_padding else 0
    return values


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", PADDED_DTYPES, ids=str)
def test_a_replay_compares_the_values_of_arrays_and_scalars_but_not_their_padding(dtype):
    def create_state():
        values = create_zeros_with_random_padding(dtype)
        return {"array": values, "scalar": values[0], "scalars": list(values)}

    graph = create_graph(state := create_state())
    fingerprint = graph.take_fingerprint(known_blobs={})
    state.update(create_state())
    assert list(graph.iterate_differences(fingerprint)) == []
    state["array"][-1] = 1
    assert 'state[0]["array"] has other values' in graph.iterate_differences(fingerprint)


@pytest.mark.parametrize("creation_step", [None, 0])
@pytest.mark.parametrize(
    ("create_base", "create_view"),
    [
        (lambda: np.zeros((3, 4), object, "F"), lambda base: base[::-1, 1:].T),
        (lambda: np.zeros(4, "O,f8"), lambda base: base["f0"]),
        (lambda: np.zeros(4, "O,f8"), lambda base: base["f1"]),
        (lambda: bytearray(8), lambda base: np.frombuffer(base, np.uint8, offset=2)),
        (lambda: array.array("d", range(4)), np.asarray),
    ],
    ids=["objects", "object field", "float field", "bytearray", "array"],
)
def test_a_view_that_a_step_creates_still_shares_the_memory_of_its_base(create_base, create_view, creation_step):
    def run_program(steps):
        state = {"view": None, "base": create_base()}
        for step in steps(state):
            if step == creation_step:
                state["base"] = create_base()
            if step == 0:
                state["view"] = create_view(state["base"])
            state["view"] += step
        return repr(state)

    assert_recovers(run_program)


@pytest.mark.parametrize("dtype", [float, object])
def test_arrays_can_be_resized_before_and_after_a_restore(dtype):
    def run_program(steps):
        initial_array, state = np.zeros(1, dtype), {}
        for step in steps(initial_array, state):
            state.setdefault("created", np.zeros(1, dtype))
            state["created"].resize(step + 2, refcheck=False)
            initial_array.resize(step + 2, refcheck=False)
            initial_array[-1] = state["created"][-1] = step
        return initial_array.tolist(), state["created"].tolist()

    assert_recovers(run_program)


@pytest.mark.parametrize("dtype", [float, object])
def test_arrays_that_steps_make_writable_and_read_only_are_restored(dtype):
    def run_program(steps):
        base = np.zeros(4, dtype)
        arrays = [base, base[1:], np.zeros(2, dtype)]
        for item in arrays:
            item.flags.writeable = False
        flags = []
        for step in steps(base, arrays, flags):
            flags += [item.flags.writeable for item in arrays]
            arrays += [np.ones(2, dtype), np.ones(2, dtype)[1:]]
            for item in arrays:
                item.flags.writeable = True
                item += step
            for index, item in reversed(list(enumerate(arrays))):
                item.flags.writeable = index in (1, 2)
        return repr(arrays), flags

    assert_recovers(run_program)
