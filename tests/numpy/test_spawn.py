import contextlib
import importlib.util
import io
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import ModuleType

import cloudpickle
import numpy as np
import pytest

import shoal
from shoal.core.polling import poll_until
from shoal.launch import output, tracker
from shoal.transport.system.processes import has_exited

# Ranks would otherwise import this file, and pytest with it, to find a function.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def test_a_closure_runs_on_every_rank_of_one_group_and_results_are_in_rank_order():
    scale = 10
    results = shoal.spawn(lambda world, extra: (world.rank * scale + extra, world.all_reduce(1)), 3, args=(1,))
    assert results == [(1, 3), (11, 3), (21, 3)]


def test_large_arguments_and_results_are_transferred_intact():
    large_array = np.arange(2_000_000)
    for rank, result in enumerate(shoal.spawn(lambda world, x: x + world.rank, 2, args=(large_array,))):
        np.testing.assert_array_equal(result, large_array + rank)


def test_ranks_import_from_the_parents_path(tmp_path, monkeypatch):
    (tmp_path / "only_on_parent_path.py").write_text("def get_constant(world): return 42")
    monkeypatch.syspath_prepend(tmp_path)
    assert shoal.spawn(importlib.import_module("only_on_parent_path").get_constant, 1) == [42]


def test_a_script_needs_no_main_guard_and_catches_its_own_exception_class(tmp_path):
    (tmp_path / "script.py").write_text(
        "import shoal\n"
        "class ScriptError(Exception): pass\n"
        "def raise_error(world): raise ScriptError\n"
        "print('once')\n"
        "try: shoal.spawn(raise_error, 1)\n"
        "except ScriptError: print('caught')\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "once\ncaught\n"


def test_a_module_that_spawns_on_import_raises_instead_of_recursing(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text("import shoal\ndef run_rank(world): pass\nshoal.spawn(run_rank, 1)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="as it is imported"):
        importlib.import_module("eager")


def test_output_reaches_a_notebooks_streams_in_complete_lines(monkeypatch):
    monkeypatch.setattr(output, "PARTIAL_LINE_TIMEOUT_SECONDS", 60)

    def print_fragments(world):
        print("rank", world.rank, end=" ")
        world.barrier()
        print("says é")
        print("!", end="", file=sys.stderr)

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        shoal.spawn(print_fragments, 2)
    assert sorted(out.getvalue().splitlines()) == ["rank 0 says é", "rank 1 says é"]
    assert err.getvalue() == "!!"


def test_the_root_cause_is_raised_instead_of_a_peers_earlier_error():
    def run_rank(world):
        pids = world.all_gather_object(os.getpid())
        if world.rank == 1:
            world.close()
            poll_until(lambda: has_exited(pids[0]))  # rank 0 raises `RankDied` first
            raise KeyError("the cause")
        world.barrier()

    with pytest.raises(KeyError, match="the cause") as caught:
        shoal.spawn(run_rank, 2)
    [note] = caught.value.__notes__
    assert note.startswith("Raised on rank 1:")
    assert ", in run_rank" in note


@pytest.mark.parametrize(
    ("terminate", "message"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"), (lambda: sys.exit(0), "exited with code 0")],
)
def test_a_rank_that_exits_without_returning_raises_rank_died(terminate, message):
    with pytest.raises(shoal.RankDied, match=f"rank 1 .*{message}") as caught:
        shoal.spawn(lambda world: terminate() if world.rank else world.barrier(), 2)
    assert caught.value.ranks == (1,)


def test_the_timeout_applies_to_the_group_and_a_stalled_rank_is_terminated(monkeypatch):
    def run_rank(world):
        assert world.timeout == 77
        if world.rank:
            time.sleep(200)
        world._comm.timeout = 0.3  # only now, because a rank that starts late could exceed so short a timeout
        world.barrier()

    monkeypatch.setattr(tracker, "GRACE_SECONDS", 0.1)
    with pytest.raises(shoal.RankStalled) as caught:
        shoal.spawn(run_rank, 2, timeout=77)
    assert caught.value.ranks == (1,)


def test_the_timeout_does_not_limit_the_total_run_time():
    assert shoal.spawn(lambda world: time.sleep(0.5), 1, timeout=0.1) == [None]


def test_a_rank_keeps_running_for_the_grace_period_after_a_peer_raises(tmp_path):
    def run_rank(world):
        pids = world.all_gather_object(os.getpid())
        if world.rank:
            raise ValueError
        poll_until(lambda: has_exited(pids[1]))
        time.sleep(0.2)  # with no grace period, this rank would be terminated in this time
        (tmp_path / "saved").touch()

    with pytest.raises(ValueError):
        shoal.spawn(run_rank, 2)
    assert (tmp_path / "saved").exists()


def test_an_unpicklable_result_names_its_rank():
    with pytest.raises(TypeError, match="result of rank 0 cannot be pickled"):
        shoal.spawn(lambda world: threading.Lock(), 1)


class TwoArgumentError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize(
    "create_error", [lambda: ValueError("the cause", threading.Lock()), lambda: TwoArgumentError("the", "cause")]
)
def test_an_unpicklable_exception_keeps_its_message(create_error):
    def run_rank(world):
        raise create_error()

    with pytest.raises(RuntimeError, match=r"rank 0 raised an exception that cannot be pickled: .*the cause"):
        shoal.spawn(run_rank, 1)


@pytest.mark.parametrize(
    ("fn", "n", "args", "error", "message"),
    [
        (print, 0, (), ValueError, "at least 1"),
        (print, 1.5, (), TypeError, "integer"),
        (2, print, (), TypeError, "callable"),
        (print, 1, (threading.Lock(),), TypeError, "cannot be pickled"),
    ],
)
def test_invalid_arguments_are_rejected(fn, n, args, error, message):
    with pytest.raises(error, match=message):
        shoal.spawn(fn, n, args=args)


def test_ctrl_c_leaks_no_process_thread_or_descriptor(tmp_path):
    def run_rank(world, parent_pid):
        child = subprocess.Popen(["sleep", "200"], start_new_session=True)
        for pid in (os.getpid(), os.getppid(), child.pid):
            (tmp_path / str(pid)).touch()
        os.kill(parent_pid, signal.SIGUSR1)
        time.sleep(200)

    def count_threads_and_descriptors():
        return threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))

    initial_counts = count_threads_and_descriptors()
    # SIGUSR1 replaces SIGINT, which a test run in the background ignores.
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            shoal.spawn(run_rank, 1, args=(os.getpid(),))
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert [Path("/proc", file.name).exists() for file in tmp_path.iterdir()] == [False] * 3
    assert all(
        count <= initial_count
        for count, initial_count in zip(count_threads_and_descriptors(), initial_counts, strict=True)
    )


def test_ranks_find_a_module_that_was_loaded_by_its_path(tmp_path, monkeypatch):
    """`pytest --import-mode=importlib` loads test modules by path."""
    name, path = "suite_without_path.test_ranks", tmp_path / "test_ranks.py"
    path.write_text("class Rank(int): ...\ndef gather_ranks(world): return world.all_gather_object(Rank(world.rank))")
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "suite_without_path", ModuleType("suite_without_path"))
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    results = shoal.spawn(module.gather_ranks, 2)
    assert results == [[0, 1]] * 2
    assert type(results[0][1]) is module.Rank


def test_a_result_that_does_not_fit_its_file_raises_with_advice():
    def return_large_result(world):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        return bytes(22_000)  # short enough to remain in the file's buffer

    with pytest.raises(OSError, match=r"(?s)File too large.*Set TMPDIR"):
        shoal.spawn(return_large_result, 1)
