"""The options and arguments of `shoal run`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import click
from click import option

from shoal.cli import mpirun_options
from shoal.cli.host_options import hostfile_option, hosts_option
from shoal.cli.run_messages import reject_usage
from shoal.launch.binding import Binding
from shoal.launch.tracker import GRACE_SECONDS

_PARAMETER_DECORATORS = [
    click.argument("program"),
    click.argument("args", nargs=-1, type=click.UNPROCESSED),
    option("-n", "rank_count_text", metavar="N", help="The number of ranks. `auto` is one per GPU, or else per core."),
    option(
        "--nproc-per-node",
        "--nproc_per_node",
        "host_rank_count_text",
        metavar="N",
        help="The number of ranks on each host, or auto.",
    ),
    hosts_option,
    hostfile_option,
    option("-m", "--module", "is_module", is_flag=True, help="The program is a module, as in python -m."),
    option("--replace-gloo", is_flag=True, help="Use shoal in a program that requests Gloo or no backend."),
    option(
        "--replace-nccl", is_flag=True, help="Use shoal in a program that requests NCCL. Ranks may then share a GPU."
    ),
    option("--real-mpi4py", is_flag=True, help="Use the real mpi4py and its mpiexec instead of shoal.MPI."),
    option("-x", "assignments", multiple=True, metavar="NAME[=VALUE]", help="Set or export a variable for the ranks."),
    option(
        "--bind-to",
        "binding",
        type=click.Choice(Binding, case_sensitive=False),
        default="none",
        help="Pin each rank to a core, a hardware thread or its share of a NUMA node.",
    ),
    option(
        "--wdir",
        "working_directory",
        type=click.Path(exists=True, file_okay=False),
        metavar="DIR",
        help="Set the working directory.",
    ),
    option("--tag-output", is_flag=True, help="Start each line of output with its rank."),
    option(
        "--log-dir", "log_directory", type=Path, metavar="DIR", help="Also write each rank's output to DIR/rankN.log."
    ),
    option(
        "--grace",
        "grace_seconds",
        type=float,
        default=GRACE_SECONDS,
        metavar="SECONDS",
        help="The time for the other ranks to exit or shrink after one fails.",
    ),
    option("--profile", is_flag=True, help="At the end, report which rank delayed the job, where and why."),
    option("--trace", "trace_path", type=Path, metavar="FILE", help="Write every rank's calls to FILE, for Perfetto."),
    option(
        "--record",
        "record_directory",
        type=Path,
        metavar="DIR",
        envvar="SHOAL_RECORD",
        show_envvar=True,
        help="Write a digest of every call to DIR, for shoal diff.",
    ),
    option(
        "--check-finite",
        "checks_finite",
        is_flag=True,
        help="Raise an error at the first call whose input contains a NaN or an infinity.",
    ),
    option(
        "--respawn",
        "respawn_limit",
        type=click.IntRange(min=0),
        default=0,
        metavar="N",
        envvar="SHOAL_RESPAWN",
        show_envvar=True,
        help="Replace up to N ranks that are killed.",
    ),
    option(
        "--inject-failure",
        "failure_step",
        type=click.IntRange(min=0),
        metavar="STEP",
        help="Kill one rank at STEP of shoal.steps, to test recovery.",
    ),
]


class RunOptions(NamedTuple):
    """The parsed value of each parameter."""

    program: str
    args: Sequence[str]
    rank_count_text: str | None
    host_rank_count_text: str | None
    host_list: str | None
    hostfile: Path | None
    is_module: bool
    replace_gloo: bool
    replace_nccl: bool
    real_mpi4py: bool
    assignments: Sequence[str]
    binding: Binding
    working_directory: str | None
    tag_output: bool
    log_directory: Path | None
    grace_seconds: float
    profile: bool
    trace_path: Path | None
    record_directory: Path | None
    checks_finite: bool
    respawn_limit: int
    failure_step: int | None


class RunCommand(click.Command):
    """Translates mpirun's option names, such as `-np`, before parsing the arguments."""

    allow_interspersed_args = False  # every argument after the program belongs to the program

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options_with_value = {
            name for parameter in self.params if not getattr(parameter, "is_flag", False) for name in parameter.opts
        }
        try:
            args = mpirun_options.translate_arguments(args, options_with_value)
        except ValueError as error:
            reject_usage(str(error))
        return super().parse_args(ctx, args)


def add_parameters(function: Callable[..., None]) -> Callable[..., None]:
    """Declare the parameters on a command's `function`, which then receives the fields of `RunOptions`."""
    for decorator in reversed(_PARAMETER_DECORATORS):
        function = decorator(function)
    return function
