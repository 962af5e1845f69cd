"""Random programs write the same file, and read the same values and positions, on shoal as on Open MPI."""

import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

EXAMPLE_COUNT = settings.default.max_examples // 8
SEEDS = st.lists(st.integers(0, 2**32), min_size=1, max_size=4)


def create_filetype(MPI, shared_rng, rank, size):
    """Return a filetype of MPI.INT that has no byte in common with those of the other ranks."""
    shape = [shared_rng.randint(3, 14) for _ in range(shared_rng.randint(1, 3))]
    order = shared_rng.choice([MPI.ORDER_C, MPI.ORDER_F])
    axis, kind = shared_rng.randrange(len(shape)), shared_rng.choice(["subarray", "darray", "indexed", "strided"])
    if kind == "subarray":
        subsizes, starts = list(shape), [0] * len(shape)
        starts[axis] = shape[axis] * rank // size
        subsizes[axis] = shape[axis] * (rank + 1) // size - starts[axis]
        return MPI.INT.Create_subarray(shape, subsizes, starts, order)
    if kind == "darray":
        shape[axis] += 6
        psizes, dargs = [1] * len(shape), [MPI.DISTRIBUTE_DFLT_DARG] * len(shape)
        distribs = [shared_rng.choice([MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC]) for _ in shape]
        psizes[axis] = size
        if distribs[axis] == MPI.DISTRIBUTE_CYCLIC:
            dargs[axis] = shared_rng.randint(1, 3)
        return MPI.INT.Create_darray(size, rank, shape, distribs, dargs, psizes, order)
    if kind == "indexed":  # No rank owns the elements with the value `size`.
        owners = [*range(size), *shared_rng.choices(range(size + 1), k=60)]
        indices = [index for index, owner in enumerate(owners) if owner == rank]
        return MPI.INT.Create_indexed_block(1, indices).Create_resized(0, 4 * len(owners))
    length = shared_rng.choice([1, 5, 6000])
    return MPI.INT.Create_indexed_block(length, [rank * length]).Create_resized(0, 4 * length * size)


def call_random_method(MPI, shared_rng, file, method_prefix, suffixes, offset, buffer_spec):
    """Read or write with a blocking, nonblocking or split method that has one of `suffixes`. Return the byte count."""
    suffix, status = shared_rng.choice(suffixes), MPI.Status()
    arguments = [offset, buffer_spec] if "_at" in suffix else [buffer_spec]
    call_styles = ["blocking"]
    if suffix.endswith(("all", "ordered")):
        call_styles.append("split")
    if suffix != "_ordered":
        call_styles.append("nonblocking")
    call_style = shared_rng.choice(call_styles)
    if suffix in ("", "_all"):
        file.Seek(offset)
    if call_style == "blocking":
        getattr(file, method_prefix + suffix)(*arguments, status)
    elif call_style == "split":
        getattr(file, f"{method_prefix}{suffix}_begin")(*arguments)
        getattr(file, f"{method_prefix}{suffix}_end")(buffer_spec, status)
    else:
        getattr(file, f"I{method_prefix.lower()}{suffix}")(*arguments).Wait(status)
    return status.Get_count(MPI.BYTE)


def run_program(MPI, path, seeds):
    comm, results = MPI.COMM_WORLD, []
    file = MPI.File.Open(comm, path, MPI.MODE_CREATE | MPI.MODE_RDWR)
    file.Set_size(0)
    file.Sync()
    for seed in seeds:
        shared_rng, value_rng = random.Random(seed), np.random.default_rng([seed, comm.rank])
        is_ordered = shared_rng.random() < 0.2
        filetype = MPI.INT.Dup() if is_ordered else create_filetype(MPI, shared_rng, comm.rank, comm.size)
        displacement = shared_rng.randrange(50)
        suffixes = ["_ordered"] if is_ordered else ["_at", "_at_all", "", "_all"]
        offset = shared_rng.choices([0, 1, 17], k=comm.size)[comm.rank]
        count = shared_rng.choices([1, 9, 700, 9000], k=comm.size)[comm.rank]
        stride = shared_rng.choice([1, 1, 2])
        datatype = MPI.INT.Create_resized(0, 4 * stride).Commit()
        written = value_rng.integers(1 << 30, size=count * stride, dtype="i")
        received = np.zeros_like(written)
        for method_prefix, array in ("Write", written), ("Read", received):
            file.Set_view(displacement, MPI.INT, filetype.Commit())
            results.append(
                call_random_method(MPI, shared_rng, file, method_prefix, suffixes, offset, [array, count, datatype])
            )
            comm.Barrier()
            results += [file.Get_position(), file.Get_position_shared(), file.Get_byte_offset(offset), file.Get_size()]
            comm.Barrier()
        assert (received[::stride] == written[::stride]).all()
        results.append(received)
    file.Close()
    return results


def assert_same_as_open_mpi(run_on_ranks, run_on_open_mpi, directory, seeds):
    actual_path, expected_path = directory / "actual", directory / "expected"
    expected = run_on_open_mpi(run_program, expected_path, seeds)
    np.testing.assert_equal(run_on_ranks(run_program, actual_path, seeds), expected)
    assert actual_path.read_bytes() == expected_path.read_bytes()


@settings(max_examples=EXAMPLE_COUNT)
@given(seeds=SEEDS)
def test_files_match_on_one_host(run_on_shoal, run_on_open_mpi, tmp_path, seeds):
    assert_same_as_open_mpi(run_on_shoal, run_on_open_mpi, tmp_path, seeds)


@settings(max_examples=EXAMPLE_COUNT // 2)
@given(seeds=SEEDS)
def test_files_match_on_two_hosts(run_on_two_hosts, run_on_open_mpi, tmp_path, seeds):
    assert_same_as_open_mpi(run_on_two_hosts, run_on_open_mpi, tmp_path, seeds)
