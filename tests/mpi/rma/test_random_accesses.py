"""Random accesses to windows give the same results on shoal as on Open MPI.

`step` is a `StepContext`, whose `draw_*` methods make the same random choices on every rank.
"""

from contextlib import contextmanager

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.mpi.random_programs import StepContext

WINDOW_BYTES = 1 << 20


@contextmanager
def open_epoch(step, window, origin_rank, target_rank):
    """Open an epoch of a random type, and yield whether the epoch is passive-target."""
    MPI, group = step.MPI, window.group
    epoch_type = step.draw_choice(["fence", "post", "lock", "lock all"])
    if epoch_type == "fence":
        window.Fence()
        yield False
        window.Fence(MPI.MODE_NOSUCCEED)
    elif epoch_type == "post":
        window.Post(group.Incl([origin_rank]))
        window.Start(group.Incl([target_rank]))
        yield False
        window.Complete()
        window.Wait()
    elif epoch_type == "lock":
        window.Lock(target_rank, step.draw_choice([MPI.LOCK_EXCLUSIVE, MPI.LOCK_SHARED]))
        yield True
        window.Unlock(target_rank)
    else:
        window.Lock_all()
        yield True
        window.Unlock_all()


def run_access(step, window):
    """Make one access from each rank to a different rank, and return all the memory that it could have modified."""
    MPI = step.MPI
    shift = step.draw_integer(step.size)
    displacement = step.draw_integer(5) * step.dtype.itemsize
    name = step.draw_choice(["Put", "Get", "Accumulate", "Get_accumulate", "Fetch_and_op", "Compare_and_swap"])
    op = step.draw_choice(
        [step.draw_op(), step.draw_op(), MPI.REPLACE, MPI.REPLACE if name == "Accumulate" else MPI.NO_OP]
    )
    if step.draw_integer(2):
        datatype, count = step.draw_datatype(), 1 + step.draw_integer(3)
    else:
        datatype, count = step.basic_type, step.count
    if name in ("Fetch_and_op", "Compare_and_swap"):
        datatype, count = step.basic_type, 1
    layouts = [(count, datatype), (count * datatype.size // step.dtype.itemsize, step.basic_type)]

    def draw_buffer_spec():
        buffer_count, buffer_type = step.draw_choice(layouts)
        return [step.make_elements(buffer_type, buffer_count), buffer_count, buffer_type]

    origin, result, compare = draw_buffer_spec(), draw_buffer_spec(), draw_buffer_spec()
    target_rank = (step.rank + shift) % step.size
    target = displacement, *step.draw_choice(layouts)
    if name == "Compare_and_swap" and step.dtype.kind not in "iu":
        name = "Fetch_and_op"
    arguments = {
        "Accumulate": (origin, target_rank, target, op),
        "Get_accumulate": (origin, result, target_rank, target, op),
        "Fetch_and_op": (origin, result, target_rank, displacement, op),
        "Compare_and_swap": (origin, compare, result, target_rank, displacement),
    }.get(name, (origin, target_rank, target))
    memory = np.frombuffer(window.tomemory(), step.dtype)[: displacement + 2 * len(step.make_elements(datatype, count))]
    memory[:] = step.make_data(len(memory))
    step.comm.Barrier()
    with open_epoch(step, window, (step.rank - shift) % step.size, target_rank) as is_passive:
        if is_passive and step.draw_integer(2) and hasattr(window, f"R{name.lower()}"):
            getattr(window, f"R{name.lower()}")(*arguments).Wait()
        else:
            getattr(window, name)(*arguments)
    step.comm.Barrier()
    return name, origin[0], result[0], memory.copy()


def run_accesses(MPI, is_allocated, seeds):
    """Run each seed's access twice: the first run is validated in Python, and the second uses compiled code."""
    comm = MPI.COMM_WORLD
    if is_allocated:
        window = MPI.Win.Allocate(WINDOW_BYTES, comm=comm)
    else:
        window = MPI.Win.Create(bytearray(WINDOW_BYTES), comm=comm)
    results = [run_access(StepContext(MPI, comm, seed), window) for seed in seeds * 2]
    window.Free()
    return results


@settings(max_examples=settings.default.max_examples // 10, phases=[Phase.generate])
@given(is_allocated=st.booleans(), seeds=st.lists(st.integers(0, 2**32), min_size=8, max_size=8, unique=True))
def test_results_match_open_mpi(run_on_each_path, run_on_open_mpi, is_allocated, seeds):
    """Open MPI always uses `Win.Allocate`: on `Win.Create`, its version 5.0 computes 1 | 2 as 1 in `Fetch_and_op`."""
    expected = run_on_open_mpi(run_accesses, True, seeds)  # is_allocated=True
    np.testing.assert_equal(run_on_each_path(run_accesses, is_allocated, seeds), expected)
