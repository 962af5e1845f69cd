import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from shoal.cpp import toolchain


@pytest.fixture
def project(tmp_path):
    """A CMake project that enables no language, so that it configures quickly."""
    lines = ["cmake_minimum_required(VERSION 3.18)", "project(app NONE)", "find_package(shoal REQUIRED)"]
    lines += ["find_package(shoal REQUIRED)", "get_target_property(linked shoal::shoal INTERFACE_LINK_LIBRARIES)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join([*lines, 'message(STATUS "${linked}")']))
    return tmp_path


def create_fake_torch(directory, cuda=None, hip=None):
    """Create a fake torch package in `directory`, and return the entry for PYTHONPATH."""
    libraries = ["torch_python", "torch", "torch_cpu", "c10", "torch_cuda", "c10_cuda", "torch_hip", "c10_hip"]
    header = "include/torch/csrc/distributed/c10d/ProcessGroup.hpp"
    for name in ["__init__.py", header, *(f"lib/lib{library}.so" for library in libraries)]:
        (directory / "torch" / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "torch" / name).touch()
    (directory / "torch/version.py").write_text(f"__version__, cuda, hip = '2.13.0', {cuda!r}, {hip!r}")
    return str(directory)


def unwrap_lines(text):
    """Return `text` on one line, because CMake wraps the lines of an error."""
    return " ".join(text.split())


def test_cmake_names_the_python_and_the_torch_that_shoal_is_installed_with(configure_project, project):
    completed = configure_project(project, project / "build")
    assert f"shoal: Python {sys.version.split()[0]} at {Path(sys.executable).parent}" in completed.stdout
    assert f"shoal: torch {torch.__version__} at {Path(torch.__file__).parent}" in completed.stdout


def test_the_rpath_of_torch_is_a_link_option_so_that_cmake_install_does_not_strip_it(configure_project, project):
    with (project / "CMakeLists.txt").open("a") as file:
        file.write('\nget_target_property(options shoal::shoal INTERFACE_LINK_OPTIONS)\nmessage(STATUS "${options}")')
    assert f"-Wl,-rpath,{Path(torch.__file__).parent / 'lib'}" in configure_project(project, project / "build").stdout


@pytest.mark.parametrize(
    ("gpu_version", "summary", "libraries"),
    [
        ({}, "NCCL skipped, this torch has no CUDA support", set()),
        ({"cuda": "13.0"}, "NCCL and CUDA 13.0", {"libtorch_cuda.so"}),
        ({"hip": "7.1"}, "RCCL and ROCm 7.1", {"libtorch_hip.so"}),
    ],
)
def test_cmake_links_the_gpu_libraries_that_torch_has(configure_project, project, gpu_version, summary, libraries):
    completed = configure_project(
        project, project / "build", PYTHONPATH=create_fake_torch(project / "a site", **gpu_version)
    )
    assert f"shoal: {summary}" in completed.stdout
    assert {name for name in ("libtorch_cuda.so", "libtorch_hip.so") if name in completed.stdout} == libraries


def test_cmake_finds_shoal_only_if_its_version_is_compatible(run_command, tmp_path):
    prefix, installed_version = tmp_path / "prefix", version("shoal")
    shutil.copytree(Path(toolchain.__file__).with_name("cmake"), prefix / "share/cmake/shoal")
    (prefix / "bin").symlink_to(toolchain.find_cmake_prefix() / "bin")
    requests = {  # the expected value of shoal_FOUND, by the version arguments of find_package
        "0.1": 1,
        f"{installed_version} EXACT": 1,
        "999": 0,
        "0.0.1 EXACT": 0,
        f"0...{installed_version}": 1,
        f"0...<{installed_version}": 0,
    }
    lines = ["cmake_minimum_required(VERSION 3.19)", "project(app NONE)"]
    for request in requests:
        lines.append(f"find_package(shoal {request} QUIET PATHS {prefix} NO_DEFAULT_PATH)")
        lines.append(f'message(STATUS "{request} gives ${{shoal_FOUND}}")')
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    output_lines = run_command("cmake", "-S", tmp_path, "-B", tmp_path / "build").stdout.splitlines()
    assert output_lines[: len(requests)] == [f"-- {request} gives {is_found}" for request, is_found in requests.items()]


def test_a_missing_library_stops_cmake_and_the_error_names_the_fix(configure_project, project):
    site = create_fake_torch(project / "site")
    Path(site, "torch/lib/libtorch_python.so").unlink()
    completed = configure_project(project, project / "build", PYTHONPATH=site)
    assert completed.returncode
    assert "libtorch_python.so is missing" in unwrap_lines(completed.stderr)
    assert "pip install" in unwrap_lines(completed.stderr)


def test_a_second_torch_stops_cmake_and_the_error_names_the_fix(configure_project, project):
    completed = configure_project(project, project / "build", f"-DTORCH_INSTALL_PREFIX={project}/libtorch")
    assert completed.returncode
    assert "Remove find_package(Torch)" in unwrap_lines(completed.stderr)
