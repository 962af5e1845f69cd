"""make stops on an unsupported Python before it creates or installs anything."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("target", "patch", "expected_text"),
    [
        ("demo", "sys.version_info = (3, 11, 9)", "needs CPython 3.12 to 3.15"),
        ("test", "sys.version_info = (3, 16, 0)", "needs CPython 3.12 to 3.15"),
        ("test", "sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", "(free-threaded)"),
        ("demo", "platform.python_implementation = lambda: 'PyPy'", "is PyPy"),
    ],
)
def test_make_names_the_unsupported_python(tmp_path, target, patch, expected_text):
    (tmp_path / "sitecustomize.py").write_text(f"import platform, sys, sysconfig\n{patch}\n")
    completed = subprocess.run(
        ["make", target, f"PYTHON={sys.executable}", f"VENV={tmp_path}/venv"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert completed.returncode != 0
    assert f"Unsupported Python: {sys.executable}" in completed.stderr
    assert expected_text in completed.stderr
    assert not (tmp_path / "venv").exists()
