"""The decoder, which is compiled code that parses buffer specifications, must agree with the parser in Python.

The first call of each format is parsed in Python (the slow path), which caches a plan for the decoder.
"""

import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import MPI
from shoal.mpi.point_to_point.operations import SEND
from tests.mpi.random_programs import STEPS, StepContext, run_on_subgroup
from tests.support.decoder_check import compare_decoder
from tests.support.reference_counts import assert_no_leaks

STRIDED_TYPE = MPI.LONG.Create_vector(2, 1, 2)


def call_with_common_specs(MPI, comm, count, column_type):
    x, y, blocks, counts = np.ones(count), np.ones(count), np.ones(3 * count), [count] * 3
    comm.Barrier()
    comm.Allreduce(MPI.IN_PLACE, [x, MPI.DOUBLE], MPI.MAX)
    comm.Ireduce(x, y if comm.rank == 1 else None, root=1).Wait()
    comm.Bcast([blocks, count, column_type])
    comm.Allgather(MPI.IN_PLACE, blocks)
    comm.Allgatherv(MPI.IN_PLACE, [blocks, counts])
    comm.Alltoall(MPI.IN_PLACE, [blocks, count])
    comm.Gatherv(x, [blocks, counts, [0, count, 2 * count], MPI.DOUBLE])
    comm.Scatterv([blocks, counts], x)
    comm.Alltoallv([blocks, np.array(counts)], (blocks.copy(), (counts, None), "d"))
    comm.Reduce_scatter_block(blocks, x)
    comm.Sendrecv([blocks, count, column_type], (comm.rank + 1) % 3, count, y)
    comm.sendrecv(count, (comm.rank + 1) % 3)
    comm.Allreduce(array.array("i", range(count)), memoryview(x.view("i")[:count]))
    comm.Sendrecv([memoryview(bytes(count)), MPI.BYTE], (comm.rank + 1) % 3, 0, bytearray(count))


def test_common_specs_take_the_slow_path_only_once_regardless_of_length(run_on_shoal):
    def run_rank(MPI):
        comm, column_type = MPI.COMM_WORLD.Dup(), MPI.DOUBLE.Create_resized(0, 16).Commit()
        call_with_common_specs(MPI, comm, 2, column_type)
        communicator = comm._context.get_communicator()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(communicator, "slow_path", lambda _, arguments: pytest.fail(f"not decoded: {arguments}"))
            call_with_common_specs(MPI, comm, 5, column_type)
        with compare_decoder(communicator):
            call_with_common_specs(MPI, comm, 3, column_type)

    run_on_shoal(run_rank)


@settings(max_examples=settings.default.max_examples // 4)
@given(seed=st.integers(0, 2**32))
def test_the_decoder_and_the_parser_agree_on_random_calls(run_on_shoal, seed):
    def run_rank(MPI):
        comm = MPI.COMM_WORLD
        comm.Barrier()
        with compare_decoder(comm._context.get_communicator()):
            for run_step in [step for step in STEPS if step is not run_on_subgroup] * 2:
                run_step(StepContext(MPI, comm, seed))

    run_on_shoal(run_rank)


def test_a_temporary_type_code_never_gets_the_plan_of_another_type(run_on_shoal):
    def run_rank(MPI):
        comm, totals = MPI.COMM_WORLD, []
        for index in range(8):
            code = np.array(list("dqfi"))[index % 4]  # each np.str_ is freed, and the next may reuse its address
            x = np.full(2, comm.rank - 2, str(code))
            comm.Allreduce(MPI.IN_PLACE, [x.view(np.uint8), code])
            totals.append(x.tolist())
            del code
        return totals

    assert run_on_shoal(run_rank) == [[[-3, -3]] * 8] * 3


@pytest.mark.parametrize(
    ("make_valid_spec", "make_invalid_spec", "error_type"),
    [
        (lambda x: [x, 4, MPI.LONG], lambda x: [x, 5, MPI.LONG], MPI.Exception),
        (lambda x: [x, 4, MPI.LONG], lambda x: [x, -1, MPI.LONG], ValueError),
        (lambda x: [x, 4, MPI.LONG], lambda x: [x, 1.5, MPI.LONG], TypeError),
        (lambda x: [x, 4, MPI.LONG], lambda x: [x, [4], MPI.LONG], ValueError),
        (lambda x: [x, 1, STRIDED_TYPE], lambda x: [x, 2, STRIDED_TYPE], MPI.Exception),
        (lambda x: [x, MPI.C_DOUBLE_COMPLEX], lambda x: [x[:3], MPI.C_DOUBLE_COMPLEX], ValueError),
        (lambda x: x, lambda x: x[::2], ValueError),
    ],
)
@pytest.mark.parametrize("call", [MPI.COMM_SELF.Bcast, lambda spec: MPI.COMM_SELF.Sendrecv(spec, 0, 0, bytearray(99))])
def test_an_invalid_buffer_raises_when_a_plan_is_cached(call, make_valid_spec, make_invalid_spec, error_type):
    call(make_valid_spec(np.zeros(4, "l")))
    with pytest.raises(error_type):
        call(make_invalid_spec(np.zeros(4, "l")))


def test_exporters_of_different_formats_and_writability_never_share_a_plan(run_on_shoal):
    def run_rank(MPI):
        comm, totals = MPI.COMM_WORLD, []
        for code in "dqfi" * 2:
            comm.Allreduce(MPI.IN_PLACE, x := array.array(code, [comm.rank - 2] * 2))
            totals.append(x.tolist())
        with pytest.raises(BufferError, match="read-only"):
            comm.Allreduce(MPI.IN_PLACE, memoryview(x).toreadonly())
        return totals

    assert run_on_shoal(run_rank) == [[[-3, -3]] * 8] * 3


def test_a_bytearray_is_exported_until_a_receive_into_it_completes():
    for _ in range(2):
        request = MPI.COMM_SELF.Irecv(buffer := bytearray(2))
        with pytest.raises(BufferError):
            buffer.clear()
        MPI.COMM_SELF.Send(b"ab", 0)
        request.Wait()
        buffer += b"c"
        assert buffer == b"abc"


def test_counts_that_exceed_the_buffer_raise_when_a_plan_is_cached():
    x, out = np.zeros(8), np.zeros(4)
    MPI.COMM_SELF.Alltoallv([x, [4]], [out, [4]])
    with pytest.raises(MPI.Exception, match="bytes 0 to 40 of a buffer that has 32"):
        MPI.COMM_SELF.Alltoallv([x, [5]], [out, [5]])


@pytest.mark.parametrize("count", [np.int64(1), (1, 2), [1, 2]])
def test_a_count_or_a_displacement_is_not_parsed_as_a_datatype(count):
    """`count` is 1, or the pair (count, displacement)."""
    x, status = np.arange(4), MPI.Status()
    for _ in range(2):
        MPI.COMM_SELF.Sendrecv([x, count], 0, 0, out := np.full(4, -1), status=status)
        assert (out[0], status.Get_count(MPI.LONG)) == (2 if np.ndim(count) else 0, 1)


def test_the_entry_points_leak_no_references():
    comm, x, out, counts, tag = MPI.COMM_SELF.Dup(), np.zeros(4, "l"), np.zeros(4, "l"), [4], 1000
    communicator = comm._context.get_communicator()
    objects = x, out, x.dtype, counts, tag, STRIDED_TYPE, MPI.Request, communicator

    def make_valid_calls():
        comm.Allreduce(x, out)
        comm.Bcast([x, 1, STRIDED_TYPE])
        comm.Allgatherv(x, [out, counts, [0], MPI.LONG])
        MPI.Request.Waitall([comm.Isend([x, 1, STRIDED_TYPE], 0, tag), comm.Irecv(out), comm.Ibarrier()])
        comm.Send(x, 0, tag)
        MPI.Request.Waitany([MPI.REQUEST_NULL, comm.Irecv(out, 0, tag)])
        comm.sendrecv(counts, 0)
        comm.Sendrecv(x, 0, tag, out)
        comm.Isendrecv(x[:1], 0, tag, [out, 1, STRIDED_TYPE]).Wait()

    assert_no_leaks(make_valid_calls, *objects)
    for call, error_type in [
        (lambda: comm.Send([x, 1, STRIDED_TYPE], 1, tag), MPI.Exception),
        (lambda: comm.Irecv([out, 5, MPI.LONG], 0, tag), MPI.Exception),
        (lambda: comm.Sendrecv(x, 0, tag, out[:1]), MPI.Exception),
        (lambda: comm.Sendrecv(x, 1, tag, [out, 1, STRIDED_TYPE]), MPI.Exception),
        (lambda: comm.Sendrecv(x, 0, tag, out, 1), MPI.Exception),
        (lambda: MPI.Request.Waitall([comm.Isend(x, 0), comm.Irecv(out[:1])]), MPI.Exception),
        (lambda: MPI.Request.Waitall([counts]), TypeError),
        (lambda: MPI.Request.Waitany([counts]), TypeError),
    ]:
        assert_no_leaks(call, *objects, raises=error_type)
    comm.Free()  # so that creating a decoded request raises
    assert_no_leaks(
        lambda: communicator.run_spec_message(SEND, [x, 1, STRIDED_TYPE], 0, tag), *objects, raises=MPI.Exception
    )


def test_an_all_gather_in_place_leaks_no_references(run_on_shoal):
    def run_rank(MPI):
        blocks = np.zeros(3)
        assert_no_leaks(lambda: MPI.COMM_WORLD.Allgather(MPI.IN_PLACE, blocks), blocks)

    run_on_shoal(run_rank)
