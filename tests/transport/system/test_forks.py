"""`ForkTracker` defers a free until the children that inherited the memory exit. `run_job(1, ...)` is a process."""

import importlib.util
import os
import threading

from shoal.transport.system import forks


def fork_blocked_child(run_in_child=lambda: None):
    """Fork a child that calls `run_in_child` and then blocks. Return a function that makes it exit, and reaps it."""
    (ready_reader, ready_writer), (exit_reader, exit_writer) = os.pipe(), os.pipe()
    if not (child_pid := os.fork()):
        try:
            os.close(exit_writer)  # so that the child exits with its parent
            run_in_child()
            os.write(ready_writer, b"x")
            os.read(exit_reader, 1)
        finally:
            os._exit(0)
    os.close(ready_writer)
    assert os.read(ready_reader, 1)

    def terminate_child():
        os.write(exit_writer, b"x")
        os.waitpid(child_pid, 0)
        for descriptor in ready_reader, exit_reader, exit_writer:
            os.close(descriptor)

    return terminate_child


def fork_and_reap_child():
    if not (child_pid := os.fork()):
        os._exit(0)
    os.waitpid(child_pid, 0)


def assert_freed_only_after_child_exits(tracker, fork_child):
    freed_event = threading.Event()
    finalize_allocation = tracker.track_allocation(freed_event.set)
    terminate_child = fork_child()
    finalize_allocation()
    was_freed_early = freed_event.is_set()
    terminate_child()
    tracker.run_deferred_frees()
    assert not was_freed_early
    assert freed_event.is_set()


def test_memory_stays_allocated_for_a_child_whose_own_child_has_exited(run_job):
    def run_rank(_):
        assert_freed_only_after_child_exits(forks.ForkTracker(), lambda: fork_blocked_child(fork_and_reap_child))

    run_job(1, run_rank)


def test_memory_stays_allocated_for_a_child_whose_fork_overlapped_a_fork_in_another_thread(run_job):
    def run_rank(_):
        def fork_in_thread():
            if threading.current_thread() is threading.main_thread():
                thread = threading.Thread(target=fork_and_reap_child)
                thread.start()
                thread.join()

        # Fork hooks run in reverse order of registration. Reload `forks`, so that its hook runs before this one.
        os.register_at_fork(before=fork_in_thread)
        module_copy = importlib.util.module_from_spec(forks.__spec__)
        forks.__spec__.loader.exec_module(module_copy)
        assert_freed_only_after_child_exits(module_copy.ForkTracker(), fork_blocked_child)

    run_job(1, run_rank)
