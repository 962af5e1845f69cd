import array
import copy

import numpy as np
import pytest
import torch

import shoal


def view_read_only(x):
    view = x.view()
    view.flags.writeable = False
    return view


def view_with_zero_stride(x):
    return np.lib.stride_tricks.as_strided(x, (4,), (0,))


# Keyed by the expected error message. Each call takes a group of two ranks, `x`: float64[4] and `out`: float64[8].
INVALID_CALLS = {
    "x is read-only": lambda group, x, out: group.all_reduce(view_read_only(x)),
    "out is read-only": lambda group, x, out: group.all_gather(x, view_read_only(out)),
    "x is read-only, but": lambda group, x, out: group.recv(bytes(4)),
    "share memory": lambda group, x, out: group.all_reduce(view_with_zero_stride(x)),
    r"shape \(7,\), but needs 8": lambda group, x, out: group.all_gather(x, out[:7]),
    "out has dtype int64, but x has dtype float64": lambda group, x, out: group.all_gather(x, out.view(np.int64)),
    "3 rows, which 2 ranks cannot share": lambda group, x, out: group.reduce_scatter(x[:3]),
    "no axis to split": lambda group, x, out: group.all_to_all(x[0]),
    "add up to 3": lambda group, x, out: group.scatter(x, counts=[1, 2]),
    "3 entries": lambda group, x, out: group.all_gather(x, counts=[4, 4, 4]),
    "must not be negative": lambda group, x, out: group.scatter(x, counts=[5, -1]),
    "sequence of integers": lambda group, x, out: group.scatter(x, counts=[2.0, 2.0]),
    "needs out_counts": lambda group, x, out: group.all_to_all(x, counts=[1, 3]),
    "scatter needs x": lambda group, x, out: group.scatter(None),
    "unknown op 'mean'": lambda group, x, out: group.all_reduce(x, "mean"),
    "unknown op 3": lambda group, x, out: group.submit(group.scan, x, 3),
    "it is a dict.*broadcast_object": lambda group, x, out: group.all_gather({"loss": 1}),
    "is a scalar, but this call writes": lambda group, x, out: group.recv(1.0),
    "does not fit in 64 bits: use": lambda group, x, out: group.all_reduce(2**70),
    "out has dtype float32": lambda group, x, out: group.all_reduce(x, out=out.view("f4")[:4]),
    "tag must be an integer": lambda group, x, out: group.send(x, 0, None),
    "source=-1 is out of range": lambda group, x, out: group.probe(-1),
    "to must be an integer": lambda group, x, out: group.send_object(1, None),
    "objs has 3 objects": lambda group, x, out: group.scatter_object([1, 2, 3], group.rank),
    "list of shoal's futures": lambda group, x, out: shoal.wait_any([x]),
    "'bxor' is not defined for dtype float64": lambda group, x, out: group.all_reduce(x, "bxor"),
    "'avg' is not defined for dtype int64": lambda group, x, out: group.reduce(x.view(np.int64), "avg"),
    "'max' is not defined for dtype complex128": lambda group, x, out: group.all_reduce(x.view(complex), "max"),
    "cannot reduce dtype datetime64": lambda group, x, out: group.all_reduce(x.view("M8[s]")),
    "root=2 is out of range": lambda group, x, out: group.broadcast(x, 2),
    "root=-1 is out of range": lambda group, x, out: group.broadcast_object(1, -1),
    "root must be an integer": lambda group, x, out: group.gather(x, out, 0.0),
    "to=2 is out of range": lambda group, x, out: group.isend(x, 2),
    "does not fit in 64 bits": lambda group, x, out: group.send(x, 0, 2**63),
    "hold objects": lambda group, x, out: group.broadcast(x.astype(object)),
    "object hold objects": lambda group, x, out: group.empty(3, object),
    "StringDType": lambda group, x, out: group.all_gather(x.astype("T")),
    "masked array": lambda group, x, out: group.all_reduce(np.ma.array(x)),
    "must be a NumPy array.*list": lambda group, x, out: group.all_reduce([1.0]),
    "key must be an integer": lambda group, x, out: group.split(0, "a"),
    "submit takes a collective": lambda group, x, out: group.submit(group.send, x, 0),
    "cannot be pickled": lambda group, x, out: group.all_gather_object(group),
    "or copied": lambda group, x, out: copy.copy(group),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_an_invalid_argument_is_reported_changes_no_buffer_and_leaves_the_group_usable(run_on_group, message):
    def run_rank(group):
        x, out = np.arange(4.0), np.zeros(8)
        for _ in range(2):
            with pytest.raises((TypeError, ValueError), match=message):
                INVALID_CALLS[message](group, x, out)
        assert x.tolist() == [0, 1, 2, 3]
        assert not out.any()
        assert group.all_reduce(x).tolist() == [0, 2, 4, 6]

    run_on_group(2, run_rank)


def test_a_call_that_one_rank_rejected_is_not_matched_with_its_next_call(run_on_group):
    def run_rank(group):
        x = np.ones(4)
        if group.rank:
            with pytest.raises(ValueError, match="read-only"):
                group.all_reduce(view_read_only(x))
        with pytest.raises(shoal.CallMismatch, match="read-only"):
            group.all_reduce(x)
        assert (x == 1).all()

    run_on_group(2, run_rank, new_group=True)


@pytest.mark.parametrize("size", [1, 2])
def test_a_closed_group_rejects_every_call(run_on_group, size):
    def run_rank(group):
        x = np.ones(size)
        calls = [group.barrier, lambda: group.all_reduce(x), lambda: group.submit(group.scan, x)]
        calls += [lambda: group.send(x, 0), lambda: group.irecv(x), lambda: group.split(0), lambda: group.empty(1)]
        group.close()
        group.close()
        for call in calls:
            with pytest.raises(shoal.Error, match="closed"):
                call()
        assert (x == 1).all()

    run_on_group(size, run_rank, new_group=True)


class DLPackExporter:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def test_buffers_dlpack_and_subclasses_are_used_in_place(run_on_group):
    def run_rank(group):
        for _ in range(2):
            doubles, byte_buffer, matrix = array.array("d", [1, 2]), bytearray([1, 2, 3]), np.ones((2, 2))
            records = np.rec.fromrecords([(group.rank,)], names="mask")
            for x in doubles, memoryview(byte_buffer)[::2], DLPackExporter(matrix[:, 0]):
                assert group.all_reduce(x) is x
            assert (doubles.tolist(), list(byte_buffer), matrix.tolist()) == ([2, 4], [2, 2, 6], [[2, 1], [2, 1]])
            assert group.all_gather(b"ab"[group.rank :][:1], bytearray(2)) == b"ab"
            assert group.broadcast(records, 1).mask[0] == 1

    run_on_group(2, run_rank)


def test_an_input_that_the_call_does_not_write_may_be_read_only(run_on_group):
    def run_rank(group):
        x = np.full(2, group.rank + 1)
        group.reduce(view_read_only(x) if group.rank else x)
        group.broadcast(x if group.rank else view_read_only(x))
        return group.all_gather(view_read_only(x)).tolist()

    assert run_on_group(2, run_rank) == [[3] * 4] * 2


def test_a_lazily_negated_tensor_is_rejected():
    with shoal.init() as world, pytest.raises(ValueError, match="lazily"):
        world.all_gather(torch.tensor([1 + 2j]).conj().imag)
