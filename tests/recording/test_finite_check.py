"""`--check-finite`, and the minimum, maximum and non-finite count that `--record` stores for each input."""

import os

import ml_dtypes
import numpy as np
import pytest

import shoal
from shoal.recording.float_formats import FLOAT_FORMATS
from shoal.recording.reader import read_record
from tests.recording.runs import record_run
from tests.support.assertions import assert_faulty_ranks, catch_exception

REAL_DTYPES = [np.dtype(getattr(ml_dtypes, name, name)) for name in FLOAT_FORMATS if "complex" not in name]
CALLS = {
    "all_reduce": lambda world, x: world.all_reduce(x),
    "all_reduce with max": lambda world, x: world.all_reduce(x, "max"),
    "strided": lambda world, x: world.all_reduce(np.repeat(x, 2)[::2]),
    "complex": lambda world, x: world.all_gather(x.astype(np.complex64)),
    "all_to_all": lambda world, x: world.submit(world.all_to_all, x).result(),
    "send": lambda world, x: world.send(x, 0) if world.rank else [world.recv(x, source) for source in (1, 2)],
}


@pytest.mark.parametrize("name", CALLS)
def test_every_rank_raises_before_a_nan_reaches_a_peer(run_job, name):
    def run_rank(context):
        os.environ["SHOAL_CHECK_FINITE"] = "1"
        world, x = context.init(), np.ones(3000, np.float32)
        assert world.all_reduce(np.array([-np.inf, context.rank]), "max").tolist() == [-np.inf, 2]
        context.synchronize_ranks()
        x[2345] = np.nan if context.rank == 1 else 1
        error = catch_exception(lambda: (CALLS[name](world, x), world.barrier()))
        assert context.rank == 1 or np.isfinite(x).all()
        return error

    errors = run_job(3, run_rank)
    assert_faulty_ranks(errors, shoal.Error, 1)
    for error in errors:
        assert str(error).startswith("rank 1 passed NaN in element 2345 to ")
        assert str(error).splitlines()[0].endswith(f":{CALLS[name].__code__.co_firstlineno}")


def test_an_infinity_is_found_through_torch_and_mpi4py(run_torch_job):
    def run_rank(context, frontend):
        import torch

        from shoal import MPI

        os.environ["SHOAL_CHECK_FINITE"] = "1"
        x = torch.tensor([1, -np.inf if context.rank else 1])
        if frontend == "torch":
            return str(catch_exception(context.init_torch().all_reduce, x.bfloat16()))
        return str(catch_exception(MPI.COMM_WORLD.Bcast, x.numpy(), 1))

    for frontend, call in ("torch", "all_reduce(bfloat16[2], sum)"), ("mpi4py", "broadcast(float32[2], root=1)"):
        expected = f"rank 1 passed an infinity (-inf) in element 1 to {call}"
        assert all(expected in text for text in run_torch_job(2, run_rank, frontend))


def test_the_summary_of_every_float_format_agrees_with_numpy(run_job, tmp_path):
    generator = np.random.default_rng(0)
    arrays = [
        generator.integers(256, size=length * dtype.itemsize, dtype=np.uint8).view(dtype)
        for dtype in REAL_DTYPES
        for length in (1, 7, 64, 131, 9001)
    ]

    def run_program(context):
        world = context.init()
        for array in arrays:
            world.broadcast(array, 0)

    record_run(run_job, 1, tmp_path, run_program)
    for array, entry in zip(arrays, read_record(tmp_path)[0].entries, strict=True):
        with np.errstate(invalid="ignore"):
            values = array.astype(np.float64)
        finite_values = values[np.isfinite(values)]
        extremes = [
            FLOAT_FORMATS[array.dtype.name].decode_value(int(entry[name])) for name in ("minimum_bits", "maximum_bits")
        ]
        assert entry["non_finite_count"] == len(values) - len(finite_values)
        assert extremes == ([finite_values.min(), finite_values.max()] if len(finite_values) else [0, 0])
