"""Random programs give the same results on shoal as on mpi4py with Open MPI."""

import inspect

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.mpi.random_programs import STEPS, run_program

PROGRAMS = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2**32)), min_size=1, max_size=12)


def test_each_fixture_has_the_expected_vendor_and_hosts(run_on_shoal, run_on_two_hosts, run_on_open_mpi):
    def run_rank(MPI):
        return MPI.get_vendor()[0], MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size

    assert run_on_open_mpi(run_rank) == [("Open MPI", 3)] * 3
    assert run_on_shoal(run_rank) == [("shoal", 3)] * 3
    assert run_on_two_hosts(run_rank) == [("shoal", 2), ("shoal", 2), ("shoal", 1)]


def test_a_star_import_exports_no_module(run_on_shoal):
    def run_rank(MPI):
        assert {"COMM_WORLD", "Datatype"} <= set(MPI.__all__)
        return [name for name in MPI.__all__ if inspect.ismodule(getattr(MPI, name))]

    assert run_on_shoal(run_rank) == [[]] * 3


@settings(max_examples=settings.default.max_examples // 2)
@given(program=PROGRAMS)
def test_results_match_on_one_host(run_on_shoal, run_on_open_mpi, program):
    """The program runs twice: Python parses the arguments of the first run, and compiled code those of the second."""
    np.testing.assert_equal(run_on_shoal(run_program, program * 2), run_on_open_mpi(run_program, program * 2))


@settings(max_examples=settings.default.max_examples // 3)
@given(program=PROGRAMS)
def test_results_match_on_two_hosts(run_on_two_hosts, run_on_open_mpi, program):
    np.testing.assert_equal(run_on_two_hosts(run_program, program), run_on_open_mpi(run_program, program))
