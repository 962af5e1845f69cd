"""Building shoal, and installing it in an empty virtual environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distributions, version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip")


def run_command(*command, cwd=None, expect_success=True):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    result = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert (result.returncode == 0) == expect_success, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(*PIP, "wheel", "--no-deps", "--wheel-dir", directory, ROOT)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository with one commit of the working tree, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("repository")
    run_command("git", "init", "--bare", directory)
    git = ("git", f"--git-dir={directory}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=test@test")
    run_command(*git, "add", "--all", cwd=ROOT)
    run_command(*git, "commit", "--no-gpg-sign", "--message", "The working tree", cwd=ROOT)
    return directory


@pytest.fixture
def prefix(tmp_path):
    venv.create(tmp_path / "prefix", symlinks=True)
    yield tmp_path / "prefix"
    shutil.rmtree(tmp_path / "prefix")  # pytest would retain this large directory.


def link_large_packages(prefix):
    """Link the largest dependencies of `shoal[mnist]` into `prefix`, because unpacking them takes minutes."""
    [site_packages] = prefix.glob("lib/python*/site-packages")
    for distribution in distributions():
        if re.fullmatch(r"torch|triton|nvidia.*|cuda.*|sympy|networkx|scipy|pandas|scikit-learn", distribution.name):
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (site_packages / name).exists():
                    (site_packages / name).symlink_to(distribution.locate_file(name))


def test_the_wheel_is_pure_python_with_types_the_header_and_the_cmake_package(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    suffixes = {Path(name).suffix for name in names if ".dist-info/" not in name}
    assert suffixes == {".py", ".typed", ".pth", ".hpp", ".cpp", ".cmake"}
    assert "shoal-mpi4py.pth" in names
    assert {"shoal/py.typed", "shoal/cpp/include/shoal/shoal.hpp", "shoal/cpp/target.cmake"} <= set(names)
    assert {"shoal/cpp/launcher/launcher.cpp", "shoal/cpp/launcher/add_executable.cmake"} <= set(names)
    assert any(name.endswith(".data/data/share/cmake/shoal/shoal-config.cmake") for name in names)


def test_a_wheel_or_git_install_works_without_torch_and_the_mnist_extra_can_train(wheel, repository, prefix):
    """This is a single test, because installing the dependencies is slow."""
    python, shoal = prefix / "bin/python", prefix / "bin/shoal"
    run_prefix = (shoal, "run", "-n", 2, "-m")
    cmake_command = ("cmake", "-S", ROOT / "tests/cpp", "-B", prefix / "build", f"-DCMAKE_PREFIX_PATH={prefix}")

    constraints_path = prefix / "constraints.txt"
    constraints_path.write_text(re.sub(r"(?m)^torch==.*\n", "", (ROOT / "constraints.txt").read_text()))

    def install_shoal(requirement):
        run_command(*PIP, "--python", python, "uninstall", "--yes", "shoal")
        options = ("--no-compile", "--only-binary", ":all:", "--constraint", constraints_path)
        return run_command(*PIP, "--python", python, "install", *options, requirement)

    for url in (wheel.as_uri(), f"git+file://localhost{repository}"):  # Older versions of pip require a host.
        install_shoal(f"shoal @ {url}")
        assert "No module named 'torch'" in run_command(python, "-c", "import torch", expect_success=False)
        assert run_command(shoal, "--version") == f"shoal {version('shoal')}\n"
        assert "ranks: 2, with the same answer" in run_command(
            *run_prefix, "shoal.examples.heat", "--side", 20, cwd=prefix
        )
        assert run_command(shoal, "config", "--cmake-prefix") == f"{prefix}\n"
        assert "pip install torch" in " ".join(run_command(*cmake_command, expect_success=False).split())

    link_large_packages(prefix)
    assert re.search(r"already satisfied: torch>=.*from shoal", install_shoal(f"shoal[mnist] @ {wheel.as_uri()}"))
    training_output = run_command(*run_prefix, "shoal.examples.mnist", "--epochs", 2, cwd=prefix)
    assert float(re.search(r"test accuracy: (\S+)", training_output)[1]) > 0.5
    assert f" at {python}" in run_command(*cmake_command)
