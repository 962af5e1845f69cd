import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def run_command():
    """Return a function that runs a command outside any virtual environment, under `shoal run` with `rank_count`."""

    def run_command(*command, rank_count=None, **variables):
        launcher = [sys.executable, "-m", "shoal", "run", "-n", rank_count] if rank_count else []
        directories = [directory for directory in os.get_exec_path() if not Path(directory, "shoal").exists()]
        environment = os.environ | {"PATH": os.pathsep.join(directories), "VIRTUAL_ENV": ""} | variables
        return subprocess.run([*map(str, [*launcher, *command])], env=environment, capture_output=True, text=True)

    return run_command


@pytest.fixture(scope="session")
def configure_project(run_command):
    prefix = run_command(sys.executable, "-m", "shoal", "config", "--cmake-prefix").stdout.strip()

    def configure_project(source, build_directory, *options, **variables):
        return run_command(
            "cmake", "-S", source, "-B", build_directory, f"-DCMAKE_PREFIX_PATH={prefix}", *options, **variables
        )

    return configure_project


@pytest.fixture(scope="session")
def build_project(run_command, configure_project, tmp_path_factory):
    """`build_project(source_directory, *options)` builds a CMake project, and returns its build directory."""

    def build_project(source_directory, *options):
        build_directory = tmp_path_factory.mktemp("build")
        for completed in (
            configure_project(source_directory, build_directory, *options),
            run_command("cmake", "--build", build_directory, "--parallel", 2),
        ):
            assert completed.returncode == 0, completed.stdout + completed.stderr
        return build_directory

    return build_project


@pytest.fixture(scope="session")
def programs_directory(build_project):
    """The build directory of `checks.cpp` and the MNIST trainer."""
    return build_project(Path(__file__).parent)
