"""The standby: the fork server from which `shoal run --respawn` starts the replacements for killed ranks."""

import py_compile
import subprocess
import sys
from pathlib import Path

import pytest

SELF_KILLING_SOURCE = """
import atexit, os, pickle, signal, sys

class State:
    pass

def print_state():
    print(sys.argv, __file__, sys.path[0], pickle.dumps(State()), flush=True)

if not os.path.exists("killed"):
    os.mkdir("killed")
    print_state()
    os.kill(os.getpid(), signal.SIGKILL)
atexit.register(print_state)
"""


@pytest.mark.parametrize("program", ["app/__main__.py", "app.pyc", "app", "-m app"])
def test_a_replacement_has_the_arguments_and_the_main_module_of_the_killed_rank(tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    Path("app").mkdir()
    Path("app/__main__.py").write_text(SELF_KILLING_SOURCE)
    py_compile.compile("app/__main__.py", "app.pyc")
    command = [sys.executable, "-m", "shoal", "run", "-n", "1", "--respawn", "1", *program.split(), "argument"]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = result.stdout.splitlines()
    assert result.returncode == 0 and len(lines) == 2 and lines[0] == lines[1], result.stdout + result.stderr
