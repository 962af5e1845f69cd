"""Starting a fork server, a process that imports modules once and then forks the ranks of tests."""

import os
from importlib import import_module
from pathlib import Path

from shoal.testing.process_starters import ForkServer

REPOSITORY_ROOT = Path(__file__).parents[2]


def start_fork_server(preload, **variables):
    """Return a `ForkServer` that has called `preload()`, with `variables` added to its environment."""
    return ForkServer(preload, os.environ | {"OMP_NUM_THREADS": "1"} | variables, REPOSITORY_ROOT)


def preload_shoal():
    import shoal
    from shoal.core.dtypes import NUMERIC_DTYPES
    from shoal.kernels import native

    import_modules("pytest", "shoal.runtime.bootstrap.rendezvous", "tests.support.jobs")
    shoal.init(rank=0, size=1).close()
    for dtype_name in "float32", "float64", "int64":
        native.get_reduction_address(NUMERIC_DTYPES[dtype_name], NUMERIC_DTYPES[dtype_name], "sum")


def preload_torch():
    # DDP and the optimizers import `torch._dynamo`.
    import_modules("torch._dynamo", "torch.distributed", "torch.nn.parallel", "shoal.torch.groups")
    preload_shoal()


def import_modules(*names):
    for name in names:
        import_module(name)
