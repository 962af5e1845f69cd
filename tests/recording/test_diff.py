"""Recording runs on real ranks, and comparing them as `shoal diff` does. A `Flip` selects one input bit to invert."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from itertools import batched

import numpy as np
import pytest
from click.testing import CliRunner

from shoal.cli import app
from shoal.recording.reader import read_record
from shoal.recording.report import compare_records
from shoal.runtime.bootstrap import torch_store
from tests.recording import runs
from tests.recording.runs import LENGTH, STEP_COUNT, Flip, record_run
from tests.support import jobs
from tests.support.assertions import LONG_TIMEOUT_SECONDS

SEED_BATCHES = list(batched(range(100 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 1), 25))


def run_numpy_solver(context, flip):
    with closing(context.init()) as world:
        return runs.run_numpy_solver(world, flip)


PROGRAMS = {
    "numpy": run_numpy_solver,
    "mpi4py": lambda context, flip: runs.run_mpi_solver(flip),
    "ddp": lambda context, flip: runs.run_ddp_training(context.init_torch(), flip),
}


@pytest.fixture
def record_on_hosts(request):
    """Return a function that records `PROGRAMS[name]` with rank `i` on host `placement[i]`, and returns its result."""

    def record_to_directory(placement, directory, name, flip):
        hosts = request.getfixturevalue("cluster").hosts if any(placement) else None
        if name == "ddp":
            server = request.getfixturevalue("torch_fork_server")
        else:
            server = request.getfixturevalue("cluster_fork_server" if hosts else "fork_server")

        def run_rank(context):
            if hosts:
                hosts[placement[context.rank]].enter_namespaces()
            return PROGRAMS[name](context, flip)

        return record_run(partial(jobs.run_job, server), len(placement), directory, run_rank)[0]

    return record_to_directory


def find_call_number(record, kind, line, step):
    """Return the number that `shoal diff` gives to the call of `kind` that `line` makes in `step`."""
    descriptors = map(record.get_descriptor, range(len(record.entries)))
    is_match = [(descriptor.kind, descriptor.line) == (kind, line) for descriptor in descriptors]
    return step + 1 if kind == "send" else record.entries["call_index"][is_match][step]


@pytest.mark.parametrize("seeds", SEED_BATCHES, ids=lambda seeds: f"seed{seeds[0]}")
@pytest.mark.parametrize("placement", [(0, 0, 0, 0), (0, 0, 1, 1)], ids=["one_host", "two_hosts"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_flipped_bit_is_traced_to_its_rank_and_call_and_equal_runs_are_equal(
    record_on_hosts, tmp_path, name, placement, seeds
):
    record_on_hosts(placement, tmp_path / "expected", name, None)
    records = read_record(tmp_path / "expected")
    assert max(len(group.hosts) for group in records[0].groups.values()) == len(set(placement))
    for seed in seeds:
        generator = random.Random(f"{seed} {name} {placement}")
        flip = Flip(
            generator.randrange(len(placement)), generator.randrange(STEP_COUNT), 2 * generator.randrange(LENGTH // 2)
        )
        record_on_hosts(placement, tmp_path / f"equal{seed}", name, None)
        report = compare_records(tmp_path / "expected", tmp_path / f"equal{seed}")
        assert report.equal, report.message
        line = record_on_hosts(placement, tmp_path / f"flipped{seed}", name, flip)
        report = compare_records(tmp_path / "expected", tmp_path / f"flipped{seed}")
        assert (report.cause, report.ranks, report.line) == ("input", [flip.rank], line), report.message
        assert report.call == find_call_number(records[flip.rank], report.kind, line, flip.step)
        assert f"Everything that rank {flip.rank} had received was equal" in report.message


def test_a_placement_is_the_cause_only_if_it_changes_the_order_of_a_reduction(record_on_hosts, tmp_path):
    for name, placement in {"4": (0, 0, 0, 0), "3+1": (0, 0, 0, 1), "2+2": (0, 0, 1, 1)}.items():
        record_on_hosts(placement, tmp_path / name, "numpy", None)
    assert compare_records(tmp_path / "4", tmp_path / "3+1").equal
    report = compare_records(tmp_path / "4", tmp_path / "2+2")
    assert (report.cause, report.group, report.kind) == ("placement", "world", "all_reduce")
    assert "0 1 2 3 in" in report.message and "0 1 | 2 3 in" in report.message


@pytest.fixture
def compare_variants(run_job, tmp_path):
    """Return a function that compares the runs of `run_program(world, is_changed)` on 3 ranks."""

    def compare_runs(run_program):
        def run_rank(context, is_changed):
            with closing(context.init()) as world:
                run_program(world, is_changed)

        for is_changed in (False, True):
            record_run(run_job, 3, tmp_path / "AB"[is_changed], run_rank, is_changed)
        report = compare_records(tmp_path / "A", tmp_path / "B")
        reverse_report = compare_records(tmp_path / "B", tmp_path / "A")
        assert (report.cause, report.ranks) == (reverse_report.cause, reverse_report.ranks)
        return report

    return compare_runs


def test_the_message_names_the_call_the_elements_and_the_previous_call(compare_variants):
    def run_program(world, is_changed):
        for step in range(3):
            x = np.ones(50_000)
            x[31_500] = np.nan if is_changed and (world.rank, step) == (2, 1) else -2
            world.all_reduce(x)

    report = compare_variants(run_program)
    site = f"<dynamic-code>:{run_program.__code__.co_firstlineno + 4}"
    call_line, input_line, summary_line, _, cause_line = report.message.split("\n  ")
    assert call_line == f'The runs first differ at call 2 of group "world": all_reduce(float64[50000], sum), {site}'
    assert input_line == "Rank 2's input differs, in elements 31,280 to 32,061. The inputs of ranks 0 and 1 are equal."
    assert summary_line.endswith("the minimum is -2 and the maximum 1, and 0 values are not finite.")
    assert (
        cause_line
        == f"Everything that rank 2 had received was equal, so the cause is in its own code after call 1, {site}."
    )


def test_an_input_that_differs_after_an_independent_difference_is_not_reported_as_equal(compare_variants):
    def run_program(world, is_changed):
        with world.split(world.rank) as subgroup:
            if world.rank == 1:
                world.recv_object(2)  # so that rank 2's input differs first
                subgroup.all_reduce(np.array([float(is_changed)]))
            future = world.submit(world.all_reduce, np.array([float(is_changed and world.rank > 0)]))
            if world.rank == 2:
                with pytest.raises(TimeoutError):
                    future.result(0.01)  # The wait starts the collective, which records its input.
                world.send_object(None, 1)
            future.result()

    report = compare_variants(run_program)
    assert report.ranks == [2] and "The input of rank 0 is equal." in report.message, report.message


def test_a_rank_that_only_forwards_a_difference_is_not_the_cause(compare_variants):
    def run_program(world, is_changed):
        if world.rank == 2:
            world.send_object({"weights": np.full(10_000, is_changed + 1.0)}, 1)
        elif world.rank == 1:
            world.send(world.recv_object(2)["weights"], 0)
        else:
            world.recv(np.empty(10_000), 1)

    report = compare_variants(run_program)
    assert (report.cause, report.ranks) == ("input", [2])


def test_an_extra_message_is_a_different_sequence_on_its_sender(compare_variants):
    def run_program(world, is_changed):
        if world.rank == 1:
            for value in [1, 0] if is_changed else [0]:
                world.send_object(value, 0)
        while world.rank == 0 and world.recv_object(1):
            pass
        world.barrier()

    assert compare_variants(run_program).ranks == [1]


def test_a_call_with_another_op_is_reported_as_a_different_sequence(compare_variants):
    report = compare_variants(lambda world, is_changed: world.all_reduce(np.ones(3), "max" if is_changed else "sum"))
    assert (report.cause, report.ranks) == ("sequence", [0, 1, 2])
    assert "calls all_reduce(float64[3], max)" in report.message


def test_a_wildcard_that_matches_another_sender_is_reported_as_the_cause(compare_variants, tmp_path):
    def run_program(world, is_changed):
        # The ranks are ordered through a file, because a barrier in another position would be a different sequence.
        marker_path = tmp_path / str(is_changed)
        if world.rank == 0:
            first = world.recv_object()
            marker_path.touch()
            world.broadcast_object([first, world.recv_object()], 0)
        else:
            while world.rank == 1 + is_changed and not marker_path.exists():
                time.sleep(0.001)
            world.send_object(world.rank, 0)
            world.broadcast_object(None, 0)

    report = compare_variants(run_program)
    assert (report.cause, report.ranks) == ("wildcard", [0])


def test_the_record_of_a_killed_job_is_readable_and_names_the_killed_rank(compare_variants):
    def run_program(world, is_changed):
        for step in range(20_000):  # more entries than one mapping of the file holds
            if is_changed and (world.rank, step) == (1, 15_000):
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                world.all_reduce(np.ones(1))
            except RuntimeError:
                return

    report = compare_variants(run_program)
    assert (report.cause, report.ranks, report.call) == ("ended_early", [1], 15_001)


def test_the_port_of_the_store_that_torch_gets_from_the_job_causes_no_difference(run_torch_job, tmp_path):
    def run_rank(context):
        world, _store = torch_store.join_with_store(LONG_TIMEOUT_SECONDS)
        world.close()

    for name in "AB":
        record_run(run_torch_job, 2, tmp_path / name, run_rank)
    assert compare_records(tmp_path / "A", tmp_path / "B").equal


def test_a_spawn_causes_no_difference_but_a_message_to_a_spawned_process_does(run_job, tmp_path):
    child_program = "from shoal import MPI; parent = MPI.Comm.Get_parent(); parent.recv(); parent.Disconnect()"

    def run_rank(context, value):
        from shoal import MPI

        children = MPI.COMM_WORLD.Spawn(sys.executable, ["-c", child_program])
        children.send(value, 0)
        children.Disconnect()
        MPI.Finalize()

    for name in "AB":
        record_run(run_job, 1, tmp_path / name, run_rank, name)
    report = compare_records(tmp_path / "A", tmp_path / "B")
    assert (report.cause, report.kind, report.ranks) == ("input", "send", [0])


def test_the_commands_record_compare_and_never_overwrite(tmp_path):
    (script := tmp_path / "solver.py").write_text(
        "import sys, shoal\nworld = shoal.init()\nworld.all_reduce(float(sys.argv[1]) * world.rank)\n"
    )

    def record_to_directory(name, value):
        command = [sys.executable, "-m", "shoal", "run", "-n", "2", "--record", name, script, value]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    def run_diff(*names):
        return CliRunner().invoke(app, ["diff", "--json", *(str(tmp_path / name) for name in names)])

    assert record_to_directory("a", "1").returncode == record_to_directory("b", "2").returncode == 0
    rejected_process = record_to_directory("a", "2")
    assert rejected_process.returncode == 2 and "never overwritten" in rejected_process.stderr
    assert [run_diff("a", name).exit_code for name in ("a", "b", "missing")] == [0, 1, 2]
    assert json.loads(run_diff("a", "b").stdout)["ranks"] == [1]


def test_a_closed_pipe_does_not_change_the_exit_code(run_job, tmp_path):
    record_run(run_job, 2, tmp_path, run_numpy_solver, None)
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "shoal", "diff", tmp_path, tmp_path]
    result = subprocess.run(command, stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("value", "summary"), [(np.nan, "no value is finite."), (1 + 2**-52, "the minimum is 1.0000000000000002 ")]
)
def test_the_summary_distinguishes_the_two_inputs(compare_variants, value, summary):
    report = compare_variants(lambda world, is_changed: world.all_reduce(value if is_changed else 1.0))
    assert "input differs, in its only element." in report.message and summary in report.message


def test_a_gather_of_objects_is_reported_as_a_gather(compare_variants):
    report = compare_variants(lambda world, is_changed: world.gather_object(is_changed, root=2))
    assert report.kind == "gather" and ": gather(root=2, objects), " in report.message
