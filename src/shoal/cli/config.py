"""`shoal config`: print the paths and flags that a C++ build needs."""

import shlex
import sys

import click


@click.command("config")
@click.option("--cmake-prefix", is_flag=True, help="The directory for CMAKE_PREFIX_PATH.")
@click.option("--cflags", is_flag=True, help="The compiler's flags, for a Makefile.")
@click.option("--libs", is_flag=True, help="The linker's flags, for a Makefile.")
@click.option("--cmake-variables", is_flag=True, hidden=True)
def print_config(cmake_prefix: bool, cflags: bool, libs: bool, cmake_variables: bool) -> None:
    """Print the paths and flags for building C++ against shoal. With no option, print the Python and torch used."""
    from shoal.cpp.toolchain import MissingDependencyError, find_cmake_prefix, find_toolchain

    if cmake_prefix and (cflags or libs):
        raise click.UsageError("--cmake-prefix cannot be combined with --cflags or --libs.")
    try:
        if cmake_prefix:
            click.echo(find_cmake_prefix())
            return
        toolchain = find_toolchain()
        flags = [*(toolchain.get_compiler_flags() if cflags else []), *(toolchain.get_linker_flags() if libs else [])]
    except MissingDependencyError as error:
        click.echo(f"shoal config: {error}", err=True)
        sys.exit(1)
    text = shlex.join(flags) or "\n".join(toolchain.summary_lines)
    click.echo(toolchain.format_cmake_variables() if cmake_variables else text)
