"""Registration by `import torch`: its effect on other backends, and on launchers that torch does not recognize."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist

import shoal
from shoal.runtime.bootstrap import launchers
from shoal.torch import plugin

GLOO_PROGRAM = """
import sys, warnings
import torch, torch.distributed as dist

assert {name for name in sys.modules if name.startswith(("shoal.comm", "shoal.kernels", "numba"))} == set()
assert dist.is_backend_available("shoal")
assert "shoal" not in dist.Backend.default_device_backend_map.values()
assert dist.monitored_barrier.__code__.co_filename == dist.distributed_c10d.__file__
warnings.simplefilter("error")
for backend in ("gloo", "cpu:gloo", None):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD.name() == "gloo", backend
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
assert "shoal.torch.dispatcher" not in sys.modules
try:
    dist.init_process_group("gloo", unknown=1)
except TypeError as error:
    assert str(error).startswith("init_process_group() got an unexpected keyword argument")

dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(tensor := torch.ones(2, 2)[:, 0], dist.ReduceOp.AVG, async_op=True).wait()
assert tensor.tolist() == [1, 1] and dist.get_backend() == "shoal"
"""


def run_python(source, **variables):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
    process = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def test_installing_shoal_loads_no_kernels_and_changes_no_other_backend():
    assert run_python(GLOO_PROGRAM).stderr == ""


def test_dynamo_does_not_trace_the_wrapper_of_init_process_group(run_torch_job):
    def run_rank(context):
        def initialize():
            dist.init_process_group("shoal", f"file://{context.directory}/store", rank=0, world_size=1)

        torch.compile(initialize, backend="eager")()
        return {reference().co_filename for reference in torch._dynamo.convert_frame.input_codes.seen}

    (traced_paths,) = run_torch_job(1, run_rank)
    assert traced_paths and not any(path.startswith(shoal.__path__[0]) for path in traced_paths)


def test_every_launcher_that_does_not_set_rank_is_detected_at_registration():
    variables = {"RANK", *plugin._LAUNCHER_VARIABLES}
    for launcher in launchers._LAUNCHERS:
        assert variables & {launcher.rank_variable, launcher.size_variable}, launcher.rank_variable


def test_every_backend_string_that_selects_shoal_takes_the_rank_from_the_launcher():
    program = """
import torch.distributed as dist
for backend in ("shoal", "cpu:shoal", "gloo", "cpu:gloo", None):
    dist.init_process_group(backend)
    print(dist.group.WORLD.name(), dist.get_world_size())
    dist.destroy_process_group()
dist.init_device_mesh("cpu", (1,))
print(dist.group.WORLD.name(), dist.get_world_size())
"""
    process = run_python(program, FLUX_TASK_RANK="0", FLUX_JOB_SIZE="1", SHOAL_REPLACE_GLOO="1")
    assert process.stdout == "shoal 1\n" * 6


def test_init_raises_if_gevent_has_replaced_threads_with_greenlets():
    program = """
import gevent.monkey; gevent.monkey.patch_all()
import shoal
try:
    shoal.init(timeout=5, store=object(), rank=0, size=2)
except RuntimeError as error:
    print(error)
"""
    assert "patch_all(thread=False)" in run_python(program).stdout
