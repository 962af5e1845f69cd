"""The patches that are in effect while a shoal group is open, and their removal."""

import sys

import torch
import torch.distributed as dist
from torch.distributed import batch_isend_irecv, monitored_barrier


def test_functions_that_were_imported_before_the_first_group_accept_shoal_and_gloo_groups(run_on_torch):
    def run_rank(rank):
        for group in (None, dist.new_group(backend="gloo")):
            monitored_barrier(group)
            tensor, received = torch.tensor([float(rank)]), torch.empty(1)
            ops = [dist.P2POp(dist.isend, tensor, 1 - rank, group), dist.P2POp(dist.irecv, received, 1 - rank, group)]
            works = batch_isend_irecv(ops)
            assert [work.wait() for work in works] == [True, True] and received.item() == 1 - rank

    run_on_torch(2, run_rank)


def test_other_backends_run_no_shoal_code_before_its_first_group_or_after_its_last(run_on_torch):
    def list_executed_shoal_files():
        filenames, tensor = set(), torch.ones(1)
        sys.setprofile(lambda frame, *_: filenames.add(frame.f_code.co_filename))
        dist.all_reduce(tensor)
        dist.monitored_barrier()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        with model.join():
            model(tensor).backward()
        op = dist.P2POp(dist.isend if dist.get_rank() else dist.irecv, tensor, 1 - dist.get_rank())
        batch_isend_irecv([op])[0].wait()
        sys.setprofile(None)
        assert dist.distributed_c10d.__file__ in filenames
        return {name for name in filenames if "/shoal/torch/" in name}

    def run_rank(rank):
        for _ in range(2):
            assert not list_executed_shoal_files()
            dist.monitored_barrier(group := dist.new_group(backend="shoal"))
            dist.destroy_process_group(group)
        assert not list_executed_shoal_files()

    run_on_torch(2, run_rank, backend="gloo")
