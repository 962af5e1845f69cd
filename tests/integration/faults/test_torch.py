"""Deaths, mismatches, deadlocks and Ctrl-C in torch's process groups."""

import torch

import shoal
from tests.support.assertions import assert_faulty_ranks, catch_exception


def test_a_death_raises_in_ddps_backward_pass_and_survivors_can_reinitialize(run_torch_job):
    def run_rank(context):
        dist = context.init_torch()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        context.synchronize_ranks()
        error = context.kill_process() if context.rank == 2 else catch_exception(loss.backward)
        dist.destroy_process_group()
        context.init_torch(name="again", rank=context.rank, size=2).all_reduce(tensor := torch.ones(1))
        return str(error), tensor.item()

    for message, total in run_torch_job(3, run_rank)[:2]:
        assert "rank 2 died" in message.splitlines()[0]
        assert total == 2


def test_a_death_raises_in_a_subgroup_and_in_a_receive(run_torch_job):
    def run_rank(context):
        dist = context.init_torch()
        pair_group = dist.new_group([1, 2])
        context.synchronize_ranks()
        if context.rank == 2:
            context.kill_process()
        if context.rank == 1:
            return catch_exception(dist.barrier, pair_group)
        return catch_exception(dist.recv, torch.ones(1), 2)

    assert_faulty_ranks(run_torch_job(3, run_rank)[:2], shoal.RankDied, 2)


def broadcast_mismatched_tensor(dist, rank):
    dist.broadcast(torch.ones(3 + (rank == 1)), 0, async_op=rank == 2).wait()


def test_a_mismatch_shows_the_call_site_in_user_code_and_not_in_torch(run_torch_job):
    errors = run_torch_job(
        3, lambda context: catch_exception(broadcast_mismatched_tensor, context.init_torch(), context.rank)
    )
    assert_faulty_ranks(errors, shoal.CallMismatch, 1)
    assert all("dist.broadcast(torch.ones(3" in str(error) for error in errors)


def test_a_deadlock_raises_long_before_the_timeout(run_torch_job):
    def run_rank(context):
        dist = context.init_torch()
        return catch_exception(dist.barrier) if context.rank else catch_exception(dist.recv, torch.ones(1), 1)

    assert_faulty_ranks(run_torch_job(2, run_rank), shoal.Deadlock, 0, 1)


def test_ctrl_c_interrupts_a_wait(run_torch_job):
    def run_rank(context):
        dist = context.init_torch()
        if context.rank:
            context.wait_for_exit()
        else:
            context.interrupt_when_blocked()
        return catch_exception(dist.all_reduce, torch.ones(1))

    interrupt_error, error = run_torch_job(2, run_rank)
    assert isinstance(interrupt_error, KeyboardInterrupt)
    assert_faulty_ranks([error], shoal.Error, 0)
