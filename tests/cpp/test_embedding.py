"""An ordinary executable can embed Python only if that Python has a shared library, such as libpython3.12.so."""

import shlex
import sys
import sysconfig
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).with_name("embedding")
LIBRARY_NAME = f"libpython{sysconfig.get_python_version()}.so"
CONFIG_COMMAND = (sys.executable, "-m", "shoal", "config")


def check_embedding_works(run_command, build_project, tmp_path):
    """Link one object with `shoal config --libs`, `add_executable` and `shoal_add_executable`, and run each."""
    object_file, executable_path = tmp_path / "sum.o", tmp_path / "sum"
    cflags, libs = (shlex.split(run_command(*CONFIG_COMMAND, option).stdout) for option in ("--cflags", "--libs"))
    for arguments in (
        ["-c", PROJECT_DIRECTORY / "sum.cpp", "-o", object_file, "-fPIC", *cflags],
        [object_file, "-o", executable_path, *libs],
    ):
        completed = run_command("c++", *arguments)
        assert completed.returncode == 0, completed.stderr
    build_directory = build_project(PROJECT_DIRECTORY, f"-DPROGRAM={object_file}")

    for program in (executable_path, build_directory / "embedded", build_directory / "launched"):
        completed = run_command(program, rank_count=2)
        assert (completed.returncode, completed.stdout, completed.stderr) == (0, "sum: 3\n" * 2, ""), program
    assert LIBRARY_NAME in run_command("ldd", build_directory / "embedded").stdout
    assert LIBRARY_NAME not in run_command("ldd", build_directory / "launched.so").stdout


def check_embedding_is_rejected(run_command, configure_project, tmp_path):
    for completed in (
        configure_project(PROJECT_DIRECTORY, tmp_path, "-DPROGRAM=sum.cpp"),
        run_command(*CONFIG_COMMAND, "--libs"),
    ):
        assert completed.returncode == 1
        assert f"has no {LIBRARY_NAME}" in completed.stderr
        assert "replace add_executable with shoal_add_executable" in completed.stderr


def test_an_executable_embeds_python_or_the_error_names_shoal_add_executable(
    run_command, configure_project, build_project, tmp_path
):
    if Path(sysconfig.get_config_var("LIBDIR"), LIBRARY_NAME).exists():
        check_embedding_works(run_command, build_project, tmp_path)
    else:
        check_embedding_is_rejected(run_command, configure_project, tmp_path)
