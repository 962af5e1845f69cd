import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal.comm.plans import get_frame_bytes


@pytest.mark.parametrize("size", [1, 3])
def test_objects_of_any_size_are_copied_to_every_rank(run_on_group, size):
    def run_rank(group):
        frame_bytes = get_frame_bytes(size)  # a pickle that exceeds the frame needs a second call
        for length in [0, *range(frame_bytes - 64, frame_bytes), 1_000_000]:
            expected = [{rank: b"x" * (length * (rank != 1))} for rank in range(size)]
            assert group.all_gather_object(expected[group.rank]) == expected
            assert group.submit(group.broadcast_object, expected[group.rank], size - 1).result() == expected[-1]

    run_on_group(size, run_rank)


def test_a_submitted_object_is_pickled_before_submit_returns(run_on_group):
    def run_rank(group):
        items = [group.rank]
        future = group.submit(group.all_gather_object, items)
        items.clear()
        return future.result()

    assert run_on_group(2, run_rank) == [[[0], [1]]] * 2


def test_split_groups_by_color_and_orders_by_key_then_rank(run_on_group):
    def run_rank(group):
        subgroup = group.split(["a", (1, 2), "a", None, "a"][group.rank], key=-(group.rank > 0))
        if subgroup is None:
            return None
        with subgroup:
            return subgroup.rank, subgroup.all_gather(np.array(group.rank)).tolist(), subgroup.timeout == group.timeout

    assert run_on_group(5, run_rank) == [
        (2, [2, 4, 0], True),
        (0, [1], True),
        (0, [2, 4, 0], True),
        None,
        (1, [2, 4, 0], True),
    ]


def test_a_subgroup_outlives_its_parent(run_on_group):
    def run_rank(group):
        with group.submit(group.split, 0).result() as child:
            group.close()
            return child.all_reduce(np.ones(1))[0]

    assert run_on_group(3, run_rank, new_group=True) == [3] * 3


def test_garbage_collected_groups_release_their_mappings(run_on_group):
    def run_rank(group):
        def count_mappings():
            gc.collect()
            group.split(0).close()  # creating a group closes those that have been collected
            gc.collect()
            return Path("/proc/self/maps").read_text().count("memfd:shoal")

        baseline = count_mappings()
        for _ in range(40):
            group.split(0).barrier()
        assert count_mappings() <= baseline + 2

    run_on_group(2, run_rank)


def test_a_large_all_reduce_uses_under_8_mib_of_extra_memory():
    def run_rank(group):
        def read_status_kilobytes(field):
            return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

        group.all_reduce(np.ones(1, np.float32))
        x = np.ones(50_000_000, np.float32)
        baseline = read_status_kilobytes("VmRSS")
        group.all_reduce(x)
        return read_status_kilobytes("VmHWM") - baseline, x.min(), x.max()

    for extra_kilobytes, minimum, maximum in shoal.spawn(run_rank, 2):
        assert extra_kilobytes < 8 << 10
        assert minimum == maximum == 2


def test_using_shoal_imports_neither_torch_nor_numba(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, numpy, shoal\n"
        "shoal.init().all_reduce(numpy.ones(1))\n"
        "assert not {'torch', 'numba'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-m", "shoal", "run", "-n", "2", script], check=True)


def test_init_joins_a_job_that_torchrun_started(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import numpy, shoal\nassert shoal.init().all_reduce(numpy.ones(1)) == 2\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=2", script], check=True)


def test_ranks_that_move_between_cpus_keep_their_affinity(run_on_group):
    def run_rank(group):
        allowed_cpus = os.sched_getaffinity(0)
        for _ in range(20):
            os.sched_setaffinity(0, {min(allowed_cpus)})
            group.barrier()
            os.sched_setaffinity(0, allowed_cpus)
            for _ in range(100):
                group.barrier()
            if os.sched_getaffinity(0) != allowed_cpus:
                return False
        return True

    assert run_on_group(2, run_rank) == [True, True]


def test_a_groups_context_id_is_not_reused_by_later_groups_with_the_same_ranks_and_key(run_on_group):
    def run_rank(group):
        first_group = group._comm.create_subgroup([0], "same", "first", 10)
        for _ in range(1 << 14):
            group._comm.create_subgroup([0], "same", "later", 10).close()
        assert first_group.process.groups[first_group.context] is first_group
        first_group.close()

    run_on_group(1, run_rank)
