"""Upcalls are the Python methods that kernels call by name, so a rename would fail only at run time."""

import inspect
import pkgutil
import re

import pytest

from shoal.kernels import upcalls

PROTOCOLS = {name: value for name, value in vars(upcalls).items() if name.endswith("Upcalls")}
# A protocol's docstring names its implementation, except for these two: the kernels must not name a frontend (an API).
FRONTEND_PATHS = {
    upcalls.HandleUpcalls: "mpi.MPI.Request",
    upcalls.MessageUpcalls: "mpi.point_to_point.operations.MessageOperation",
}


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_every_upcall_has_an_implementation_that_accepts_its_arguments(protocol):
    path = FRONTEND_PATHS.get(protocol) or re.search("`(.+?)`", protocol.__doc__)[1]
    implementation = pkgutil.resolve_name(f"shoal.{path}")
    names = [name for name, _ in inspect.getmembers(protocol, inspect.isfunction) if not name.startswith("__")]
    assert names
    for name in names:
        parameters = list(inspect.signature(getattr(protocol, name)).parameters)
        inspect.signature(getattr(implementation, name)).bind(*parameters)
