"""A program that `shoal_add_executable` built behaves as an executable, although Python loads it.

The program is `launcher/process.cpp`. Its first argument selects what it does, and by default it prints `argv`.
"""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def build_directory(build_project):
    return build_project(Path(__file__).with_name("launcher"))


@pytest.fixture
def program(build_directory):
    return build_directory / "output directory/app"


def execute_program(*command, **options):
    completed = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape", **options)
    return completed.returncode, completed.stdout.splitlines(), completed.stderr


def test_main_gets_its_arguments_unchanged_and_its_result_is_the_exit_status(program):
    arguments = ["-m", "--help", "", "two words", "é", os.fsdecode(b"\xff")]
    expected_lines = ["constructed", *(f"[{argument}]" for argument in [program, *arguments]), "destroyed"]
    assert execute_program(program, *arguments, env={}) == (3, expected_lines, "")


def test_exit_flushes_stdout_and_destroys_static_objects(program):
    assert execute_program(program, "exit") == (4, ["constructed", "destroyed"], "")


def test_an_uncaught_exception_aborts_with_its_message(program):
    status, _, stderr = execute_program(program, "throw")
    assert status == -signal.SIGABRT
    assert "the program's own exception" in stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGXFSZ])
def test_a_signal_that_python_handles_has_its_default_action(program, signal_number):
    # This test may run in a shell's background job, where SIGINT is ignored.
    status, _, stderr = execute_program("env", "--default-signal", program, "raise", str(signal_number))
    assert (status, stderr) == (-signal_number, "")


def test_the_program_keeps_its_global_variables_its_locale_and_its_stream_buffering(program):
    _, lines, _ = execute_program(program, "state", input="x", env={"LC_ALL": "C.UTF-8", "PYTHONUNBUFFERED": "yes"})
    expected_state = ["counter=42", "locale=C", "stdin=x", "is_buffered=1", "PYTHONUNBUFFERED=yes"]
    assert lines == ["constructed", *expected_state, "destroyed"]


def test_an_installed_program_runs_through_a_symlink_and_imports_nothing_from_the_working_directory(
    build_directory, tmp_path
):
    subprocess.run(["cmake", "--install", build_directory, "--prefix", tmp_path], check=True)
    (tmp_path / "alias").symlink_to(tmp_path / "bin/app")
    (tmp_path / "ctypes.py").write_text("raise SystemExit('imported from the working directory')")
    assert execute_program("./alias", cwd=tmp_path) == (3, ["constructed", "[./alias]", "destroyed"], "")


def test_a_launcher_without_its_module_names_the_module(program, tmp_path):
    status, _, stderr = execute_program(shutil.copy(program, tmp_path))
    assert status == 127
    assert f"{tmp_path}/app.so: cannot open shared object file" in stderr


def test_an_undefined_symbol_is_named_before_main_runs(program):
    status, _, stderr = execute_program(program.with_name("incomplete"))
    assert status == 127
    assert "undefined symbol: undefined_function" in stderr
