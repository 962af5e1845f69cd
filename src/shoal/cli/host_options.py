"""The options that `shoal run` and `shoal doctor` share."""

from pathlib import Path

import click

hosts_option = click.option(
    "--hosts",
    "host_list",
    multiple=True,
    callback=lambda _context, _option, host_lists: ",".join(host_lists) if host_lists else None,
    metavar="NAME[:SLOTS],...",
    help="Run on these hosts through ssh. `slurm` selects the current Slurm allocation.",
)
hostfile_option = click.option(
    "--hostfile", type=Path, metavar="FILE", help="Read the hosts from FILE, in Open MPI's or MPICH's format."
)
