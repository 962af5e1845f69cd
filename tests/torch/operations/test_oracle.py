"""Every collective, with generated dtypes, ops, layouts and lengths, against an oracle: torch in a single process."""

import functools
import math
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.torch_pool import all_gather_single, reduce_scatter_single

RANK_COUNT = 3
RANKS = range(RANK_COUNT)
INTEGER_DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOAT8_DTYPES = ["float8_e5m2fnuz", "float8_e4m3fnuz", "float8_e5m2", "float8_e4m3fn"]
FLOAT_DTYPES = ["float64", "float32", "float16", "bfloat16", *FLOAT8_DTYPES]
COMPLEX_DTYPES = ["complex32", "complex64", "complex128"]
OPAQUE_DTYPES = ["float4_e2m1fn_x2", "float8_e8m0fnu", "bits16", "uint4"]
LAYOUTS = ["contiguous", "offset", "strided", "transposed", "inference", "parameter"]
ROW_COUNTS = [0, 1, 2, 7, 64, 1001, 70_001]
REDUCTIONS = [
    *("all_reduce", "all_reduce_coalesced", "reduce"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_coalesced"),
]
DATA_MOVEMENTS = [
    *("all_gather", "all_gather_single", "all_gather_coalesced", "all_gather_single_coalesced"),
    *("broadcast", "gather", "scatter", "all_to_all", "all_to_all_single", "ring_exchange"),
]
BINARY_FUNCTIONS = dict.fromkeys(["SUM", "AVG", "PREMUL_SUM"], torch.add) | {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Case(NamedTuple):
    collective: str
    dtype: str
    op: str | None
    layouts: tuple[str, ...]
    row_count: int
    is_uneven: bool
    root: int
    is_async: bool


def list_ops(dtype):
    if dtype in INTEGER_DTYPES:
        return ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]
    return ["SUM", "AVG", "PREMUL_SUM", *(["PRODUCT", "MIN", "MAX"] if dtype in FLOAT_DTYPES else [])]


@st.composite
def draw_case(draw, collective):
    is_reduction = collective in REDUCTIONS
    dtypes = FLOAT_DTYPES + INTEGER_DTYPES + COMPLEX_DTYPES + ([] if is_reduction else OPAQUE_DTYPES)
    dtype = draw(st.sampled_from(dtypes))
    op = draw(st.sampled_from(list_ops(dtype))) if is_reduction else None
    layouts = draw(st.tuples(*[st.sampled_from(LAYOUTS)] * (RANK_COUNT + 1)))
    row_count, root = draw(st.sampled_from(ROW_COUNTS)), draw(st.sampled_from(RANKS))
    return Case(collective, dtype, op, layouts, row_count, draw(st.booleans()), root, draw(st.booleans()))


def view_bits(tensor):
    """Return a view of `tensor` with a dtype that torch can copy and compare exactly."""
    integer_dtypes = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(integer_dtypes.get(tensor.itemsize, tensor.dtype))


def concatenate_blocks(blocks):
    return torch.cat([*map(view_bits, blocks)]).view(blocks[0].dtype)


def reduce_in_rank_order(op, inputs):
    dtype = inputs[0].dtype
    if dtype.is_complex:
        return torch.view_as_complex(reduce_in_rank_order(op, [*map(torch.view_as_real, inputs)]))
    accumulator_dtype = torch.float32 if dtype.is_floating_point else torch.int64
    inputs = [tensor if dtype in (torch.bool, torch.float64) else tensor.to(accumulator_dtype) for tensor in inputs]
    if op == "PREMUL_SUM":
        inputs = [tensor * (rank + 0.5) for rank, tensor in enumerate(inputs)]
    total = functools.reduce(BINARY_FUNCTIONS[op], inputs)
    return (total / RANK_COUNT if op == "AVG" else total).to(dtype)


class CaseRunner:
    """Runs a `Case` on one rank, and records the expected contents of each allocation, even unused elements."""

    def __init__(self, rank, case):
        self.rank, self.case, self.expectations = rank, case, []
        self.options = {"async_op": case.is_async}
        if case.op == "PREMUL_SUM":
            self.options["op"] = getattr(dist, "_make_nccl_premul_sum", dist.ReduceOp.PREMUL_SUM)(rank + 0.5)
        elif case.op:
            self.options["op"] = getattr(dist.ReduceOp, case.op)

    def run_and_check(self):
        work = getattr(self, f"start_{self.case.collective}")()
        assert (work is not None) == self.case.is_async
        if work is not None:
            work.wait()
        for allocation, expected in self.expectations:
            assert torch.equal(view_bits(allocation), expected), (allocation, expected.view(allocation.dtype))

    def count_rows(self, *ranks):
        """Return a row count that depends on `ranks` if the case is uneven."""
        return self.case.row_count + sum(ranks) * self.case.is_uneven

    def generate_values(self, row_count, *seed):
        generator, dtype_name = torch.Generator().manual_seed(hash(seed) % 2**32), self.case.dtype
        dtype, shape = getattr(torch, dtype_name), (row_count, 2)
        if dtype_name == "bool":
            return torch.randint(2, shape, generator=generator).bool()
        if dtype_name in INTEGER_DTYPES:  # The oracle compares as int64, so uint64 values stay below its sign bit.
            return torch.randint(0 if dtype_name == "uint64" else -(2**62), 2**62, shape, generator=generator).to(dtype)
        if dtype_name in OPAQUE_DTYPES:
            return view_bits(torch.empty(shape, dtype=dtype)).random_(generator=generator).view(dtype)
        source_dtype = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, dtype=source_dtype, generator=generator).to(dtype)

    def generate_even_blocks(self, row_count):
        return [self.generate_values(row_count, rank) for rank in RANKS]

    def generate_uneven_blocks(self):
        return [self.generate_values(self.count_rows(rank), rank) for rank in RANKS]

    def create_tensor(self, initial_values, expected_values=None):
        """Return a tensor in the case's next layout. `expected_values` defaults to the unchanged `initial_values`."""
        layout = self.case.layouts[(self.rank + len(self.expectations)) % len(self.case.layouts)]
        row_count = len(initial_values)
        shape, select_view = {
            "offset": ((row_count + 2, 2), lambda allocation: allocation[1:-1]),
            "strided": ((row_count, 5), lambda allocation: allocation[:, 1::2]),
            "transposed": ((2, row_count), lambda allocation: allocation.t()),
        }.get(layout, ((row_count, 2), lambda allocation: allocation))
        with torch.inference_mode(layout == "inference"):
            memory = torch.ones(math.prod(shape) * initial_values.itemsize + 16, dtype=torch.uint8)[16:]
            allocation = memory.view(initial_values.dtype).view(shape)
            view_bits(select_view(allocation)).copy_(view_bits(initial_values))
        expected = view_bits(allocation).clone()
        select_view(expected).copy_(view_bits(initial_values if expected_values is None else expected_values))
        self.expectations.append((allocation, expected))
        is_parameter = layout == "parameter" and self.case.dtype in FLOAT_DTYPES
        return torch.nn.Parameter(allocation) if is_parameter else select_view(allocation)

    def create_output(self, expected_values):
        return self.create_tensor(self.generate_values(len(expected_values), -1), expected_values)

    def create_reduced_tensor(self, inputs):
        return self.create_tensor(inputs[self.rank], reduce_in_rank_order(self.case.op, inputs))

    def start_all_reduce(self):
        inputs = self.generate_even_blocks(self.case.row_count)
        return dist.all_reduce(self.create_reduced_tensor(inputs), **self.options)

    def start_reduce(self):
        inputs, root = self.generate_even_blocks(self.case.row_count), self.case.root
        tensor = self.create_reduced_tensor(inputs) if self.rank == root else self.create_tensor(inputs[self.rank])
        return dist.reduce(tensor, root, **self.options)

    def start_reduce_scatter(self):
        inputs = [self.create_tensor(self.generate_values(self.count_rows(peer), self.rank, peer)) for peer in RANKS]
        received_blocks = [self.generate_values(self.count_rows(self.rank), peer, self.rank) for peer in RANKS]
        output = self.create_output(reduce_in_rank_order(self.case.op, received_blocks))
        return dist.reduce_scatter(output, inputs, **self.options)

    def start_reduce_scatter_single(self, extra_row_count=0):
        row_count = self.case.row_count + extra_row_count
        inputs = self.generate_even_blocks(RANK_COUNT * row_count)
        output = self.create_output(reduce_in_rank_order(self.case.op, inputs)[self.rank * row_count :][:row_count])
        return reduce_scatter_single(output, self.create_tensor(inputs[self.rank]), **self.options)

    def start_all_reduce_coalesced(self):
        batch = [[self.generate_values(self.count_rows(index), rank, index) for rank in RANKS] for index in range(3)]
        return dist.all_reduce_coalesced([*map(self.create_reduced_tensor, batch)], **self.options)

    def start_reduce_scatter_coalesced(self):
        return self.coalesce_calls(self.start_reduce_scatter_single)

    def start_all_gather_single_coalesced(self):
        return self.coalesce_calls(self.start_all_gather_single)

    def coalesce_calls(self, start_call):
        with dist._coalescing_manager(async_ops=self.case.is_async) as manager:
            for extra_row_count in range(3):
                start_call(extra_row_count)
        return manager if self.case.is_async else None

    def start_broadcast(self):
        inputs, root = self.generate_even_blocks(self.case.row_count), self.case.root
        return dist.broadcast(self.create_tensor(inputs[self.rank], inputs[root]), root, **self.options)

    def start_all_gather(self):
        blocks = self.generate_uneven_blocks()
        outputs = [*map(self.create_output, blocks)]
        return dist.all_gather(outputs, self.create_tensor(blocks[self.rank]), **self.options)

    def start_all_gather_single(self, extra_row_count=0):
        blocks = self.generate_even_blocks(self.case.row_count + extra_row_count)
        output = self.create_output(concatenate_blocks(blocks))
        return all_gather_single(output, self.create_tensor(blocks[self.rank]), **self.options)

    def start_all_gather_coalesced(self):
        blocks_by_rank = [
            [self.generate_values(self.count_rows(rank) + index, rank, index) for index in (0, 1)] for rank in RANKS
        ]
        outputs = [[*map(self.create_output, blocks)] for blocks in blocks_by_rank]
        return dist.all_gather_coalesced(outputs, [*map(self.create_tensor, blocks_by_rank[self.rank])], **self.options)

    def start_gather(self):
        blocks, root = self.generate_uneven_blocks(), self.case.root
        outputs = [*map(self.create_output, blocks)] if self.rank == root else None
        return dist.gather(self.create_tensor(blocks[self.rank]), outputs, root, **self.options)

    def start_scatter(self):
        blocks, root = self.generate_uneven_blocks(), self.case.root
        inputs = [*map(self.create_tensor, blocks)] if self.rank == root else None
        return dist.scatter(self.create_output(blocks[self.rank]), inputs, root, **self.options)

    def generate_sent_and_received_blocks(self):
        def generate_block(sender, receiver):
            return self.generate_values(self.count_rows(sender, sender, receiver), sender, receiver)

        return [generate_block(self.rank, peer) for peer in RANKS], [generate_block(peer, self.rank) for peer in RANKS]

    def start_all_to_all(self):
        sent_blocks, received_blocks = self.generate_sent_and_received_blocks()
        return dist.all_to_all(
            [*map(self.create_output, received_blocks)], [*map(self.create_tensor, sent_blocks)], **self.options
        )

    def start_all_to_all_single(self):
        sent_blocks, received_blocks = self.generate_sent_and_received_blocks()
        splits = [[*map(len, blocks)] if self.case.is_uneven else None for blocks in (received_blocks, sent_blocks)]
        output = self.create_output(concatenate_blocks(received_blocks))
        return dist.all_to_all_single(
            output, self.create_tensor(concatenate_blocks(sent_blocks)), *splits, **self.options
        )

    def start_ring_exchange(self):
        blocks, source = self.generate_uneven_blocks(), (self.rank - 1) % RANK_COUNT
        send_work = dist.isend(self.create_tensor(blocks[self.rank]), (self.rank + 1) % RANK_COUNT)
        work = (dist.irecv if self.case.is_async else dist.recv)(self.create_output(blocks[source]), source)
        send_work.wait()
        return work if self.case.is_async else None


def run_rank(rank, case):
    CaseRunner(rank, case).run_and_check()


@pytest.mark.parametrize("spare_core", [True, False])
@pytest.mark.parametrize("collective", REDUCTIONS + DATA_MOVEMENTS)
@settings(max_examples=settings.default.max_examples // 5)
@given(data=st.data())
def test_a_collective_is_bitwise_equal_to_the_oracle_and_writes_only_its_outputs(
    run_on_torch, collective, spare_core, data
):
    run_on_torch(RANK_COUNT, run_rank, data.draw(draw_case(collective)), spare_core=spare_core)
