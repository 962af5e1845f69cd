"""The GPU reduction kernel and deterministic reductions, whose results must be bitwise equal to the CPU's.

A machine has a letter for each rank's GPU, so "aab" has a shared GPU. `to_gpu` moves a tensor to the real or fake GPU.
"""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import shoal
from shoal.core.call import CallBuilder
from shoal.core.dtypes import NUMERIC_DTYPES, OPS, check_op
from shoal.torch.gpu import reducer
from shoal.torch.gpu.nccl import collectives
from shoal.torch.gpu.reducer import Reducer
from tests.support.torch_pool import reduce_scatter_single
from tests.torch.gpu import fake_gpu
from tests.torch.gpu.machines import Machine, parametrize_machines, set_deterministic

TORCH_OPS = dict(zip(OPS, ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"), strict=True))
SPECIAL_VALUES = [0.0, -0.0, 1.0, torch.inf, -torch.inf, torch.nan, 6e-8, 1e-40, 6e4, 3e38]


def list_supported_calls():
    calls = []
    for dtype in NUMERIC_DTYPES.values():
        for op in OPS:
            try:
                check_op(op, dtype)
            except TypeError:
                continue
            calls.append(CallBuilder(rank=0, size=1).all_reduce(dtype, 0, op))
    return list(filter(Reducer.supports_call, calls))


def generate_rows(dtype, row_count):
    """Return columns of random bits, and for floats also normal samples and every combination of SPECIAL_VALUES."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(256, (row_count, 496 * dtype.itemsize), dtype=torch.uint8, generator=generator)
    if dtype == torch.bool:
        return (bits % 3).view(dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        return bits.view(dtype)
    normal_columns = torch.randn(row_count, 552, dtype=torch.float64, generator=generator)
    special_columns = torch.cartesian_prod(*[torch.tensor(SPECIAL_VALUES, dtype=torch.float64)] * row_count).T
    real_dtype = dtype.to_real()
    columns = [bits.view(real_dtype), normal_columns.to(real_dtype), special_columns.to(real_dtype)]
    return torch.cat(columns, dim=1).view(dtype)


def assert_bitwise_equal(actual, expected, description):
    actual, expected = (tensor.data.cpu().contiguous().view(torch.uint8) for tensor in (actual, expected))
    assert torch.equal(actual, expected), (
        f"{description}: bytes {(actual != expected).nonzero()[:8, 0].tolist()} differ"
    )


@parametrize_machines("abc", "abc")
def test_the_kernel_is_bitwise_equal_to_the_cpu_for_every_dtype_and_op(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        gpu_reducer = Reducer(to_gpu(torch.empty(0)).device, hosts=[[0, 1, 2]])
        cases = []
        for call in list_supported_calls():
            rows = generate_rows(getattr(torch, call.dtype.name), row_count=3)
            dist.group.WORLD.allreduce([expected := rows[rank].clone()], getattr(ReduceOp, TORCH_OPS[call.op])).wait()
            cases.append((call, rows, expected))
        for call, rows, expected in cases[rank::3]:
            gpu_reducer.reduce_rows(call, to_gpu(rows).data, actual := to_gpu(torch.empty_like(expected)).data)
            assert_bitwise_equal(actual, expected, call)
        return len(cases)

    assert machine.run(run_on_torch, run_rank) == [89] * 3  # the number of supported pairs of a dtype and an op


@parametrize_machines("a", "a")
def test_the_kernel_reduces_each_host_in_float32_and_then_the_hosts(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        rows = torch.randn(6, 1500, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 4, 6)[:, None]
        for dtype in (torch.float32, torch.bfloat16):
            inputs, call = rows.to(dtype), CallBuilder(rank=0, size=6).all_reduce(NUMERIC_DTYPES["float32"], 0, "avg")
            actual, terms = to_gpu(torch.empty(1500, dtype=dtype)).data, inputs.float()
            Reducer(actual.device, hosts=[[0, 3, 5], [1], [2, 4]]).reduce_rows(call, to_gpu(inputs).data, actual)
            total = terms[0] + terms[3] + terms[5] + terms[1] + (terms[2] + terms[4])
            assert_bitwise_equal(actual, (total / 6).to(dtype), dtype)

    machine.run(run_on_torch, run_rank)


@pytest.mark.parametrize("target", [("cuda", 90, 32), ("hip", "gfx942", 64)], ids=["sm_90", "gfx942"])
def test_the_kernel_compiles_for_nvidia_and_amd_with_no_approximate_ptx_instruction(target):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from shoal.torch.gpu.reduction_kernel import reduce_rows

    variants = [(call.dtype.name, call.op) for call in list_supported_calls()]
    if os.environ.get("HYPOTHESIS_PROFILE") != "thorough":  # these reach every branch of the kernel
        variants = [("bfloat16", "avg"), ("float16", "prod"), ("float64", "avg"), ("float32", "max"), ("bool", "prod")]
        variants += [("int8", "band"), ("uint16", "bor"), ("int64", "bxor")]
    for index, (name, op) in enumerate(variants):
        storage_dtype, constants = reducer.get_kernel_variant(getattr(torch, name), op)
        if index == 0:  # at a launch, Triton specializes each integer argument that equals 1
            constants = constants | dict.fromkeys(["row_stride", "count", "row_count"], 1)
        types = [mangle_type(torch.empty(0, dtype=storage_dtype))] * 2 + ["*i64", "*i64", "i32", "i32", "i32"]
        signature = dict(zip(reduce_rows.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(reduce_rows, signature, constants)
        assembly = triton.compile(source, target=GPUTarget(*target)).asm
        assert not re.search(r"\.(ftz|approx|full)\.", assembly.get("ptx", "")) and assembly.keys() & {"cubin", "hsaco"}


@parametrize_machines("abc aab", "abc aab aaa")
def test_a_deterministic_reduction_is_bitwise_equal_to_the_cpu_at_every_size(run_on_torch, machine):
    def run_reductions(rank, to_gpu, dtype, count):
        def generate_tensor(length, seed=0):
            return to_gpu(torch.randn(length, generator=torch.Generator().manual_seed(rank + seed)).to(dtype))

        dist.all_reduce(total := generate_tensor(count))
        dist.reduce(average := generate_tensor(count), 1, ReduceOp.AVG, async_op=True).wait()
        reduce_scatter_single(even_block := generate_tensor(count), generate_tensor(3 * count))
        blocks = [generate_tensor(peer * count // 2, seed=10 * peer) for peer in range(3)]
        dist.reduce_scatter(uneven_block := generate_tensor(rank * count // 2), blocks)
        return total, average, even_block, uneven_block

    def run_rank(rank, to_gpu):
        set_deterministic(True)
        for dtype, count in ((torch.float32, 0), (torch.float16, 1), (torch.float32, 17), (torch.bfloat16, 501)):
            results = [run_reductions(rank, to_device, dtype, count) for to_device in (to_gpu, lambda tensor: tensor)]
            for index, (actual, expected) in enumerate(zip(*results, strict=True)):
                assert_bitwise_equal(actual, expected, f"call {index} of {dtype}[{count}]")
        if machine == Machine("abc"):
            assert not fake_gpu.Device.pinned_sizes
            assert all(
                kernel_name.startswith("all_") for kernel_name in fake_gpu.Device.communicators[0].launched_kernels
            )

    machine.run(run_on_torch, run_rank)


@parametrize_machines("", "ab")
def test_a_deterministic_reduction_needs_at_most_64_mb_of_scratch_memory(run_on_torch, machine):
    default_scratch_bytes = collectives.SCRATCH_BYTES

    def run_rank(rank, to_gpu):
        collectives.SCRATCH_BYTES = default_scratch_bytes
        set_deterministic(True)
        tensor = torch.randn(30_000_001, generator=torch.Generator().manual_seed(rank))
        gpu_tensor = to_gpu(tensor)
        torch.cuda.reset_peak_memory_stats()
        allocated_bytes = torch.cuda.memory_allocated()
        dist.all_reduce(gpu_tensor)
        assert torch.cuda.max_memory_allocated() - allocated_bytes <= 64_000_000
        dist.all_reduce(tensor)
        assert_bitwise_equal(gpu_tensor, tensor, "all_reduce")

    machine.run(run_on_torch, run_rank)


def test_ranks_with_different_determinism_settings_raise_call_mismatch(run_on_torch):
    def run_rank(rank, to_gpu):
        set_deterministic(rank == 1)
        with pytest.raises(shoal.CallMismatch, match=r"rank 1 called .*use_deterministic_algorithms\(True\)"):
            dist.all_reduce(to_gpu(torch.ones(1)))

    Machine("abc").run(run_on_torch, run_rank)
