import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest

import shoal
from shoal.comm.queue import ALL_REQUESTS
from shoal.health import call_sites, stacks
from shoal.kernels import layout

FRAMEWORK_FILE = "/env/lib/python3.12/site-packages/accelerate/accelerator.py"


@pytest.mark.parametrize(
    ("filename", "is_library"),
    [
        (FRAMEWORK_FILE, True),
        ("/usr/lib/python3/dist-packages/six.py", True),
        (json.__file__, True),
        (shoal.__file__, True),
        ("<frozen runpy>", True),
        ("/home/a/train.py", False),
        ("/home/a/concurrent/train.py", False),
        ("<string>", False),
        ("/env/lib/python3.12/site-packages/solver/main.py", False),
    ],
)
def test_only_the_programs_own_files_are_call_sites(monkeypatch, filename, is_library):
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__spec__=ModuleSpec("solver.__main__", None)))
    assert call_sites._is_library(filename) is is_library


def test_a_stack_shows_the_programs_frames_and_only_the_innermost_frame_of_a_framework():
    framework_globals, blocked_event, lock = {}, threading.Event(), threading.Lock()
    source = (
        "def step(depth, event, lock): return step(depth - 1, event, lock) if depth else event.set() or lock.acquire()"
    )
    exec(compile(source, FRAMEWORK_FILE, "exec"), framework_globals)

    def run_training():
        framework_globals["step"](30, blocked_event, lock)

    with lock:
        (thread := threading.Thread(target=run_training, name="trainer")).start()
        blocked_event.wait()
        text = stacks.format_stacks().rpartition("\nThread 'trainer':")[2].partition("\nThread ")[0]
    thread.join()
    assert "in run_training\n" in text and text.count("File ") == 2


def test_the_call_site_of_a_request_skips_internal_frames_and_any_number_of_library_frames(run_on_group):
    """Compiled code finds the site, and caches for CODE_CACHE_LENGTH functions whether they belong to a library."""
    source = """
import numpy
class Receive:
    def __init__(self, world, depth):
        self.future = next(map(WRAPPERS[depth], [world]))
WRAPPERS = [lambda world: world.irecv(numpy.empty(1), 0)]
"""
    source += "WRAPPERS.append(lambda world, inner=WRAPPERS[-1]: inner(world))\n" * 2 * layout.CODE_CACHE_LENGTH
    source += "def receive(world, depth): return Receive(world, depth).future"

    def run_rank(world):
        exec(compile(source, FRAMEWORK_FILE, "exec"), framework_globals := {})
        # Once CPython has specialized the repeated call `Receive(...)`, an internal frame calls `__init__`.
        depths = [0] * 50 + [-1, -1]  # -1 selects the deepest chain of wrappers
        futures = [framework_globals["receive"](world, depth) for depth in depths]
        expected_site = run_rank.__code__.co_filename, sys._getframe().f_lineno - 1
        with ThreadPoolExecutor(1) as executor:  # none of the frames of its thread belongs to the program
            futures.append(executor.submit(framework_globals["receive"], world, depth=0).result())
        requests = world._comm.list_messages(ALL_REQUESTS)
        assert [request.get_call_site() for request in requests[:-1]] == [expected_site] * len(depths)
        assert requests[-1].call_site_code is None
        for future in futures:
            world.send(np.ones(1), 0)
            future.result()

    run_on_group(1, run_rank)
