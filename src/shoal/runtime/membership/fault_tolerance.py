"""The `revoke`, `agree` and `shrink` of all of shoal's APIs, modelled on MPI's User-Level Failure Mitigation.

A shrunk group is a new group of the same job, with its own memory and tags, so an excluded rank cannot affect it.
"""

from collections.abc import Collection, Sequence

from shoal.comm.communicator import Communicator
from shoal.core.errors import Error
from shoal.core.failure import Failure
from shoal.health import failures
from shoal.runtime.job import get_job
from shoal.runtime.launcher_log import report_new_group
from shoal.runtime.membership.agreement import AgreementResult, run_agreement
from shoal.runtime.process import runtime


def failure() -> Error | None:
    """Return the error of an open group that has failed, or None if no group has.

    Use this where torch converts the error to a plain `RuntimeError`, as it does in DDP's backward pass.
    """
    first_failure = next(filter(None, (group.get_failure() for group in runtime.list_groups())), None)
    return first_failure.to_error() if first_failure else None


def revoke(group: Communicator) -> None:
    """Fail the pending and future calls of `group` on every rank, so that each can call `shrink`."""
    group.check_open()
    if group.get_failure():
        return
    if crashed_ranks := find_crashed_ranks(group):
        group.fail_group(diagnose_exit(group, crashed_ranks))
    else:
        group.fail_group(failures.make_revocation_failure(group.ranks[group.rank], group.name, group.context))


def find_crashed_ranks(group: Communicator) -> list[int]:
    """Return the global ranks of `group` that this rank knows to have exited abnormally."""
    return [rank for rank in group.ranks if group.members.has_exited(rank) and group.members.has_crashed(rank)]


def diagnose_exit(group: Communicator, ranks: Sequence[int]) -> Failure:
    """Return the failure that describes how the global `ranks` have left `group`."""
    return get_job(group).monitor.diagnose_exit(ranks, f'the calls of group "{group.name}"')


def agree(group: Communicator, flag: int) -> AgreementResult:
    """Return the bitwise AND of `flag` over the surviving ranks. A rank that times out contributes 0."""
    result = run_agreement(group, "agree()", flag, group.timeout)
    return result._replace(flag=0) if result.unresponsive_ranks else result


def wait_for_survivors(group: Communicator) -> Sequence[int]:
    """Wait for every surviving rank, with no timeout. Return the exited global ranks, the same on every rank."""
    return run_agreement(group, "the final agreement", flag=0, timeout=None).exited_ranks


def shrink(group: Communicator, excluded_ranks: Collection[int] = ()) -> Communicator:
    """Return a new group of the survivors, in their old order. The global `excluded_ranks` must not call this.

    Creating a group can succeed on only some ranks. So the ranks agree on whether all have `new_group`, and create
    another one if more ranks have failed meanwhile.
    """
    job = get_job(group)
    attempt_count = 0
    new_group: Communicator | None = None
    attempted_ranks: list[int] = []
    creation_failure: Failure | None = None
    try:
        while True:
            result = run_agreement(group, "shrink()", new_group is not None, group.timeout, excluded_ranks)
            if not result.is_same_call:  # some ranks called `agree` instead, and got a flag of 0
                continue
            survivors = _list_survivors(group, result)
            if survivors == attempted_ranks:
                if new_group and result.flag:
                    report_new_group(job.get_launcher_ranks(survivors), job.get_launcher_ranks(group.ranks))
                    return new_group
                known_failure = creation_failure or (new_group and new_group.get_failure())
                raise group.make_error(known_failure or failures.make_shrink_failure(group.name), request=None)
            if new_group:
                new_group.close(abort=True)
            new_group = creation_failure = None
            attempt_count += 1
            attempted_ranks = survivors
            excluded_ranks = set(group.ranks) - set(survivors)
            try:
                group_ranks = [group.ranks.index(rank) for rank in survivors]
                new_group = group.create_subgroup(group_ranks, f"shrink {attempt_count}", group.name, group.timeout)
            except Error as error:
                creation_failure = error.failure
    except BaseException:
        if new_group:
            new_group.close(abort=True)
        raise


def _list_survivors(group: Communicator, result: AgreementResult) -> list[int]:
    """Return the responsive global ranks. Raise unless they include this rank and outnumber the unresponsive ones.

    Unresponsive ranks may be shrinking too, across a network partition, so only a majority may exclude them.
    """
    global_rank = group.ranks[group.rank]
    absent_ranks = {*result.exited_ranks, *result.unresponsive_ranks}
    survivors = [rank for rank in group.ranks if rank not in absent_ranks]
    if global_rank in absent_ranks:
        raise group.make_error(failures.make_exclusion_failure(global_rank, group.name), request=None)
    if len(survivors) <= len(result.unresponsive_ranks):
        majority_failure = failures.make_no_majority_failure(result.unresponsive_ranks, survivors, group.name)
        raise group.make_error(majority_failure, request=None)
    return survivors
