"""Starting ranks on a cluster with Open MPI or MPICH. Each MPI is installed in its own venv on first use."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.hosts.cluster import Cluster

SITE_PACKAGES = Path(np.__file__).parents[1]


def link_packages_except(directory: Path, *prefixes: str) -> Path:
    """Create `directory` with a link to each installed package whose name has none of the `prefixes`, and return it."""
    directory.mkdir()
    for package in SITE_PACKAGES.iterdir():
        if not package.name.startswith(prefixes):
            (directory / package.name).symlink_to(package)
    return directory


def make_mpiexec_command(
    name: str,
    cluster: Cluster,
    placement: Sequence[int],
    packages: Path = SITE_PACKAGES,
    mpi4py: bool = True,
    link: str = "",
    yields_when_idle: bool = True,
) -> list[str]:
    """Return the `mpiexec` command of the MPI `name`, ending with the ranks' Python interpreter.

    `placement` has each rank's host index, in ascending order. The ranks can import from `packages`, and can import
    the MPI's own mpi4py if `mpi4py` is set. `link` is the value of SHOAL_LINK, which selects the transport.
    """
    bin_directory = peers.install_peer(name)
    slots = ",".join(f"host{host_index}:{placement.count(host_index)}" for host_index in sorted(set(placement)))
    # The hosts share /dev/shm, so each MPI is restricted to TCP.
    flags = {
        "openmpi": f"--allow-run-as-root --host {slots} --bind-to none --mca plm_ssh_agent {cluster.ssh}"
        f" --mca pml ob1 --mca btl tcp,self --mca mpi_yield_when_idle {int(yields_when_idle)}",
        "mpich": f"-hosts {slots} -launcher ssh -launcher-exec {cluster.ssh}"
        " -genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER tcp -genv MPIR_CVAR_NOLOCAL 1",
    }[name].split()
    python_path = os.pathsep.join(map(str, [peers.REPOSITORY_ROOT, peers.REPOSITORY_ROOT / "src", packages]))
    variables = [f"PYTHONPATH={python_path}", "OMP_NUM_THREADS=1", f"SHOAL_LINK={link}"]
    python = ["env", *variables, bin_directory / "python", *([] if mpi4py else ["-S"])]
    return cluster.hosts[placement[0]].make_command(bin_directory / "mpiexec", *flags, "-n", len(placement), *python)
