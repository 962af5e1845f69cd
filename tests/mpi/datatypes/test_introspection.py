"""`Create_darray`, the Fortran 90 types, and the introspection of datatypes, compared with Open MPI."""

import pickle

import numpy as np
import pytest


def create_datatypes(MPI):
    block, cyclic, none = MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_NONE
    default_darg, vector_type = MPI.DISTRIBUTE_DFLT_DARG, MPI.INT.Create_vector(3, 2, 4)
    yield from (vector_type, vector_type.Dup(), vector_type.Create_contiguous(2), vector_type.Create_resized(0, 64))
    yield MPI.SHORT.Create_hvector(3, 2, 12)
    yield from (MPI.DOUBLE.Create_hvector(2.0, 1, 9.0), MPI.INT.Create_hindexed([1, 1], [0, 5]))  # padded extents
    for constructor in MPI.SHORT.Create_indexed, MPI.SHORT.Create_hindexed:
        yield constructor([1, 3], [8, 20])
    for constructor in MPI.SHORT.Create_indexed_block, MPI.SHORT.Create_hindexed_block:
        yield constructor(2, [8, 20])
    yield MPI.Datatype.Create_struct([1, 2], [0, 8], [MPI.DOUBLE, vector_type])
    yield MPI.INT.Create_subarray([4, 5], [2, 3], [1, 2], MPI.ORDER_F)
    for rank in range(6):
        for order in MPI.ORDER_C, MPI.ORDER_F:
            yield MPI.INT.Create_darray(
                6, rank, [7, 2, 11], [block, none, cyclic], [default_darg, default_darg, 2], [2, 1, 3], order
            )
            yield MPI.SHORT.Create_darray(6, rank, [7, 5], [block, cyclic], [3, default_darg], [3, 2], order)


def describe_datatypes(MPI):
    descriptions, source = [], np.arange(1024).astype(np.uint8)
    for datatype in create_datatypes(MPI):
        integers, addresses, large_counts, members = datatype.Commit().contents
        packed = bytearray(datatype.size)
        if datatype.lb == 0:  # otherwise the element's bytes would exceed a buffer of one extent
            datatype.Pack(source[: datatype.extent], packed, 0, MPI.COMM_SELF)
        *argument_counts, combiner = datatype.envelope
        _, combiner_name, _ = datatype.decode()
        assert combiner == getattr(MPI, f"COMBINER_{combiner_name}")
        member_sizes, bounds = [member.size for member in members], datatype.Get_extent()
        descriptions.append((argument_counts, integers, addresses, large_counts, member_sizes, bounds, packed))
    return descriptions


def test_a_contiguous_type_whose_count_exceeds_a_c_int_is_a_struct(run_on_each_mpi):
    def run_rank(MPI):
        datatype = MPI.SHORT.Create_contiguous(2**32 + 5)
        _, _, arguments = datatype.decode()
        member_sizes = [member.size for member in arguments["datatypes"]]
        return datatype.size, datatype.extent, member_sizes

    assert run_on_each_mpi(run_rank)[0] == (2**33 + 10, 2**33 + 10, [2**33 - 4, 14])


def test_contents_and_layouts_are_those_of_open_mpi(run_on_shoal, run_on_open_mpi):
    assert run_on_shoal(describe_datatypes)[0] == run_on_open_mpi(describe_datatypes)[0]


def test_predefined_types_are_found_by_precision_and_by_fields(run_on_each_mpi):
    def run_rank(MPI):
        Datatype = MPI.Datatype
        assert [Datatype.Create_f90_integer(digits).size for digits in (2, 3, 9, 10)] == [1, 2, 4, 8]
        assert [Datatype.Create_f90_real(*arguments).size for arguments in [(6, 37), (7, 1), (1, 38)]] == [4, 8, 8]
        datatype = pickle.loads(pickle.dumps(Datatype.Create_f90_complex(15, 300)))
        assert (datatype.size, datatype.is_predefined, datatype.is_named) == (16, True, False)
        assert datatype.contents == ([15, 300], [], [], [])
        assert Datatype.Get_value_index(MPI.LONG_DOUBLE, MPI.INT) == MPI.LONG_DOUBLE_INT
        assert Datatype.Get_value_index(MPI.INT, MPI.FLOAT) == MPI.DATATYPE_NULL
        assert MPI.INT.envelope == (0, 0, 0, 0, MPI.COMBINER_NAMED) and MPI.INT.Dup().tocode() == "i"

    run_on_each_mpi(run_rank)


def test_freeing_a_get_contents_datatype_keeps_the_original_attributes():
    from shoal import MPI

    vector_type, keyval = MPI.INT.Create_vector(3, 2, 4), MPI.Datatype.Create_keyval()
    vector_type.Set_attr(keyval, "value")
    *_, (base_type,) = vector_type.Create_contiguous(2).Get_contents()
    base_type.Free()
    assert vector_type.Get_attr(keyval) == "value"


def test_the_error_for_an_invalid_argument_names_the_argument():
    from shoal import MPI

    for call, pattern in [
        (MPI.INT.Get_contents, "named datatype"),
        (lambda: MPI.INT.Create_subarray([4], [2], [0], 7), "order is 7"),
        (lambda: MPI.INT.Create_darray(4, 0, [8], [MPI.DISTRIBUTE_BLOCK], [2], [3]), r"psizes=\[3\]"),
        (lambda: MPI.INT.Create_darray(2, 0, [8], [MPI.DISTRIBUTE_BLOCK], [3], [2]), "dargs has 3.*at least 4"),
        (lambda: MPI.INT.Create_darray(2, 0, [8], [MPI.DISTRIBUTE_NONE], [1], [2]), "axis of 2 processes"),
        (lambda: MPI.Datatype.Create_f90_real(99, 1), "p=99"),
    ]:
        with pytest.raises(MPI.Exception, match=pattern):
            call()


def test_the_pair_of_two_integers_has_its_standard_name(run_on_each_mpi):
    assert run_on_each_mpi(lambda MPI: MPI.TWOINT.name) == ["MPI_2INT"] * 3
