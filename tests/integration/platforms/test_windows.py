"""shoal's error on Windows, simulated by setting `sys.platform` and removing some POSIX modules and signals."""

import subprocess
import sys

import pytest

# click is imported first, because it would otherwise use modules that only Windows has.
PRELUDE = """
import runpy, signal, sys, click
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource"]))
del signal.SIGHUP, signal.SIGKILL
"""


@pytest.mark.parametrize(
    "statement",
    ["runpy.run_module('shoal', run_name='__main__')", "import shoal; shoal.init()", "import shoal; shoal.spawn"],
)
def test_the_error_on_windows_recommends_wsl(statement):
    result = subprocess.run([sys.executable, "-c", PRELUDE + statement], capture_output=True, text=True)
    assert result.returncode == 1
    assert "WSL 2" in result.stderr.splitlines()[-1]
