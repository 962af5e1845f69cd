"""Pending calls whose storages are reallocated or freed, and calls whose tensors overlap."""

import pickle
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.torch_pool import all_gather_single, assert_equal_tensors, call_in_rank_order

ELEMENT_COUNT = 100_000  # too large for an eager send, so a message stays pending until it is received


def clone_and_write(tensor):
    clone = tensor._lazy_clone()
    tensor.data_ptr()  # a mutable access, which reallocates `tensor` and leaves the old allocation to the clone
    del clone


def share_by_file_name(tensor):
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        tensor.share_memory_()
    finally:
        torch.multiprocessing.set_sharing_strategy("file_descriptor")


REALLOCATIONS = {
    "share": torch.Tensor.share_memory_,
    "share by file name": share_by_file_name,
    "grow the storage": lambda tensor: tensor.untyped_storage().resize_(3 * tensor.untyped_storage().nbytes()),
    "grow an alias": lambda tensor: tensor.detach().data.resize_(8 * ELEMENT_COUNT),
    "resize in place": lambda tensor: tensor.data.resize_(1),
    "grow and share": lambda tensor: tensor.data.resize_as_(torch.empty(8 * ELEMENT_COUNT)).share_memory_(),
    "copy on write": clone_and_write,
}
# Each function takes the rank, an input, and an output of twice that length. It returns the works and the result.
CALLS = {
    "broadcast from 0": lambda rank, tensor, output: ([dist.broadcast(tensor, 0, async_op=True)], tensor),
    "broadcast from 1": lambda rank, tensor, output: ([dist.broadcast(tensor, 1, async_op=True)], tensor),
    "two reductions": lambda rank, tensor, output: ([dist.all_reduce(tensor, async_op=True) for _ in range(2)], tensor),
    "strided": lambda rank, tensor, output: ([dist.all_reduce(tensor[::2], async_op=True)], tensor),
    "all_gather": lambda rank, tensor, output: ([all_gather_single(output, tensor, async_op=True)], output),
    "list": lambda rank, tensor, output: ([dist.all_gather(list(output.chunk(2)), tensor, async_op=True)], output),
    "send": lambda rank, tensor, output: ([dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)], tensor),
    "receive": lambda rank, tensor, output: ([dist.isend(tensor, 0) if rank else dist.irecv(tensor, 1)], tensor),
}


def create_input(rank):
    return torch.arange(ELEMENT_COUNT, dtype=torch.float32) + 0.5 * rank


@pytest.mark.parametrize("reallocation_name", REALLOCATIONS)
def test_a_pending_call_gives_the_same_result_after_a_reallocation(run_on_torch, reallocation_name):
    def run_rank(rank):
        def run_with_reallocation(call, reallocate):
            def start_call():
                tensor, output = create_input(rank), torch.zeros(2 * ELEMENT_COUNT)
                works, result = call(rank, tensor, output)
                if rank == 0:
                    reallocate(tensor), reallocate(output)
                # These tensors reuse any allocation that has just been freed, and so detect a write to it.
                sentinel_tensors = [torch.full_like(operand, -1) for operand in (tensor, output)]
                return works, result, sentinel_tensors

            works, result, sentinel_tensors = call_in_rank_order(rank, start_call)
            for work in works:
                work.wait()
            assert all(tensor.eq(-1).all() for tensor in sentinel_tensors)
            return result

        for call in CALLS.values():
            expected = run_with_reallocation(call, lambda _: None)
            assert_equal_tensors(run_with_reallocation(call, REALLOCATIONS[reallocation_name]), expected)

    run_on_torch(2, run_rank)


def test_a_call_after_a_reallocation_reads_the_output_of_the_previous_call(run_on_torch):
    def run_rank(rank):
        def start_call():
            dist.all_reduce(tensor, async_op=True)
            tensor.share_memory_()
            return dist.all_reduce(tensor, async_op=True)

        tensor = create_input(rank)
        call_in_rank_order(rank, start_call).wait()
        assert_equal_tensors(tensor, 2 * (create_input(0) + create_input(1)))

    run_on_torch(2, run_rank)


@pytest.mark.parametrize("kind", ["coalesced", "NumPy's memory"])
def test_a_reallocation_waits_for_a_call_that_cannot_use_the_old_allocation(run_on_torch, kind):
    def run_rank(rank):
        tensor = create_input(rank) if kind == "coalesced" else torch.from_numpy(create_input(rank).numpy().copy())
        tensors = [tensor, torch.ones(ELEMENT_COUNT)] if kind == "coalesced" else [tensor]
        if rank:
            time.sleep(0.05)  # so that rank 0's call is usually pending. The assertions hold in any order.
        work = dist.group.WORLD.allreduce_coalesced(tensors)
        tensor.share_memory_()
        assert work.is_completed()
        assert_equal_tensors(tensor, create_input(0) + create_input(1))

    run_on_torch(2, run_rank)


def test_freeing_an_input_is_allowed_and_freeing_an_output_fails_the_call(run_on_torch):
    def run_rank(rank):
        def start_and_free_on_rank_0(function, tensor, *args, **kwargs):
            def start_call():
                work = function(tensor, *args, **kwargs)
                if rank == 0:
                    tensor.untyped_storage().resize_(0)
                return work

            return call_in_rank_order(rank, start_call)

        tensor = create_input(rank)
        start_and_free_on_rank_0(dist.broadcast, tensor, src=0, async_op=True).wait()
        assert rank == 0 or tensor.equal(create_input(0))
        work = start_and_free_on_rank_0(dist.all_reduce, create_input(rank), async_op=True)
        if rank == 0:
            with pytest.raises(RuntimeError, match="resized from 400000 to 0 bytes while all_reduce"):
                work.wait()
        else:
            work.wait()
        negative_view = torch.ones(4, dtype=torch.complex64).conj().imag  # received through a staging tensor
        work = start_and_free_on_rank_0(dist.isend if rank else dist.irecv, negative_view, 1 - rank)
        if rank == 0:
            with pytest.raises(ValueError, match="has been freed or shrunk to 0 bytes, expected at least 32"):
                work.wait()

    run_on_torch(2, run_rank)


@pytest.mark.parametrize("element_count", [8, ELEMENT_COUNT])
def test_overlapping_tensors_of_a_coalesced_call_are_reduced_once(run_on_torch, element_count):
    def run_rank(rank):
        tensor, half_count = create_input(rank)[:element_count], element_count // 2
        dist.group.WORLD.allreduce_coalesced(
            [tensor[: half_count + 2], tensor[half_count:], tensor, tensor[::2]]
        ).wait()
        assert_equal_tensors(tensor, (create_input(0) + create_input(1))[:element_count])

    run_on_torch(2, run_rank)


@pytest.mark.parametrize("offset", [0, 3])
def test_overlapping_outputs_of_a_list_are_written_in_rank_order(run_on_torch, offset):
    def run_rank(rank):
        memory = torch.zeros(ELEMENT_COUNT + offset)
        dist.all_gather([memory[:ELEMENT_COUNT], memory[offset:]], create_input(rank))
        assert_equal_tensors(memory, torch.cat([create_input(0)[:offset], create_input(1)]))

    run_on_torch(2, run_rank)


def test_the_intercepted_functions_still_compile_and_are_restored_with_the_last_group(run_on_torch):
    def resize_and_clone(tensor):
        doubled = tensor * 2
        doubled.resize_(4)
        return doubled + torch._lazy_clone(tensor)

    def run_rank(rank):
        group = dist.new_group(backend="shoal")
        assert_equal_tensors(torch.compile(resize_and_clone, backend="eager")(torch.ones(4)), torch.full((4,), 3.0))
        dist.destroy_process_group(group)
        assert torch.Tensor.resize_ is torch._C.TensorBase.resize_
        assert torch.UntypedStorage.resize_ is torch._C.StorageBase.resize_
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_lazy_clone", "BackendSelect")

    run_on_torch(2, run_rank, backend="gloo")


def test_an_intercepted_method_can_be_pickled_and_looked_up_as_the_original(run_on_torch):
    class RecordingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            self.function = function
            return function(*args, **kwargs or {})

    def check_method(handlers):
        tensor = torch.ones(1)
        with RecordingMode() as mode:
            tensor.resize_(2)
        assert torch.overrides.resolve_name(mode.function) == "torch.Tensor.resize_"
        assert mode.function in handlers and torch.overrides.is_tensor_method_or_property(mode.function)
        assert pickle.loads(pickle.dumps(torch.Tensor.resize_))(tensor, 3).shape == (3,)
        assert pickle.loads(pickle.dumps(tensor.resize_))(4).shape == (4,)

    def run_rank(rank):
        handlers = {torch.Tensor.resize_}
        for is_table_built_in_group in (True, False):
            group = dist.new_group(backend="shoal")
            if is_table_built_in_group:
                torch.overrides._get_overridable_functions.cache_clear()
            check_method(handlers)
            dist.destroy_process_group(group)
            check_method(handlers)
            torch.overrides._get_overridable_functions.cache_clear()
            check_method(handlers)

    run_on_torch(2, run_rank, backend="gloo")
