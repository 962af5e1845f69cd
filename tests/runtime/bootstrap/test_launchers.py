"""Detecting the launcher, the rank and the size from environment variables."""

import itertools
import os
from types import SimpleNamespace

import pytest

import shoal
from shoal.launch import shim_environment
from shoal.runtime.bootstrap import launchers

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "gpu1", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "a"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4"}
FLUX = {"FLUX_TASK_RANK": "4", "FLUX_JOB_SIZE": "9", "FLUX_JOB_ID": "f1", "FLUX_JOB_NNODES": "3"}
POD = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "pod", "MASTER_PORT": "23456"}  # of a Kubernetes pod
BATCH = {"SLURM_JOB_ID": "71", "SLURM_PROCID": "0", "SLURM_NTASKS": "10"}
SRUN = BATCH | {
    "SLURM_PROCID": "5",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "10",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[1-2]",
}


def make_process(command, environment):
    return SimpleNamespace(cmdline=lambda: command, environ=lambda: environment)


@pytest.fixture
def detect_launch(monkeypatch):
    """Return a function that calls `detect_launch` in the environment `variables`, below the `ancestors` environments.

    The result starts with the launcher's name, the rank and the size.
    """

    def set_environment_and_detect(variables, ancestors=()):
        monkeypatch.setattr(launchers, "_read_inherited_environments", lambda: iter(ancestors))
        monkeypatch.setattr(os, "environ", variables)
        return launchers.detect_launch()

    return set_environment_and_detect


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("none", 0, 1)),
        (BATCH, ("none", 0, 1)),
        (SRUN, ("srun", 5, 10)),
        (SRUN | {"PMI_RANK": "5", "PMI_SIZE": "10"}, ("srun", 5, 10)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, ("pmi", 1, 2)),
        (FLUX | {"PMI_RANK": "4", "PMI_SIZE": "9"}, ("flux", 4, 9)),
        (SRUN | OPEN_MPI, ("mpirun", 2, 6)),
        (SRUN | HYDRA, ("mpirun", 3, 8)),
        (SRUN | OPEN_MPI | TORCHRUN, ("torchrun", 1, 4)),
    ],
)
def test_the_innermost_launcher_determines_the_rank(detect_launch, variables, expected):
    assert detect_launch(variables)[:3] == expected


@pytest.mark.parametrize(
    ("variables", "other_job_ids"),
    [
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, {"TORCHELASTIC_RESTART_COUNT": "1"}),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, {"MASTER_PORT": "29501"}),
        (FLUX | {"FLUX_JOB_NNODES": "1"}, {"FLUX_JOB_ID": "f2"}),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "6", "PMIX_NAMESPACE": "a"}, {"PMIX_NAMESPACE": "b"}),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, {"SLURM_STEP_ID": "1"}),
    ],
)
def test_a_job_on_one_host_has_a_unique_name(detect_launch, variables, other_job_ids):
    assert detect_launch(variables).is_single_host
    assert "" != detect_launch(variables).job_name != detect_launch(variables | other_job_ids).job_name != ""


def test_a_loopback_master_does_not_prove_that_the_job_is_on_one_host(detect_launch):
    assert not detect_launch(TORCHRUN | {"MASTER_ADDR": "localhost"}).is_single_host


@pytest.mark.parametrize(
    ("inner", "outer"),
    list(itertools.permutations([TORCHRUN, POD, OPEN_MPI, HYDRA, FLUX, SRUN], 2)),
    ids=min,  # the name of one variable
)
def test_of_nested_launchers_the_last_to_set_its_variables_takes_precedence(detect_launch, inner, outer):
    expected = detect_launch(inner)[:3]
    if inner is POD and outer is not TORCHRUN:
        with pytest.raises(RuntimeError, match="WORLD_SIZE=1 specify a job of one rank, but its launcher has"):
            detect_launch(outer | inner, ancestors=[outer | inner, outer, {}])
    else:
        assert detect_launch(outer | inner, ancestors=[outer | inner, outer, {}])[:3] == expected


@pytest.mark.parametrize("variable", ["PMIX_RANK", "PMI_ID", "PALS_RANKID"])
@pytest.mark.parametrize("extra_variables", [{}, POD])
def test_a_rank_whose_launcher_reports_no_size_queries_mpi_or_raises(
    detect_launch, monkeypatch, variable, extra_variables
):
    monkeypatch.setattr(launchers.mpi, "get_world", lambda: None)
    with pytest.raises(RuntimeError, match=f"{variable}=0"):
        detect_launch({variable: "0"} | extra_variables, ancestors=[extra_variables])
    with shoal.init(rank=0, size=1) as world:  # as the error advises
        assert world.size == 1
    monkeypatch.setattr(launchers.mpi, "get_world", lambda: SimpleNamespace(rank=0, size=7))
    assert detect_launch({variable: "0"} | extra_variables, ancestors=[extra_variables])[1:3] == (0, 7)


@pytest.mark.parametrize(
    ("command", "size"), [(["/bin/bash"], 1), (["zsh", "-l"], 1), (["bash", "train.sh"], 10), (["python", "a.py"], 10)]
)
def test_a_command_in_an_srun_pty_shell_has_world_size_1(detect_launch, monkeypatch, command, size):
    step = SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "1", "PMIX_RANK": "0"}
    monkeypatch.setattr(launchers, "_list_ancestors", lambda: [make_process(command, step)])
    assert detect_launch(step).size == size


@pytest.mark.parametrize("submitter", [{}, {"PMIX_RANK": "2"}, TORCHRUN, OPEN_MPI, HYDRA], ids=str)
@pytest.mark.parametrize("script", ["/var/spool/slurmd/job00072/slurm_script", "exec-replaced"])
def test_a_batch_script_is_not_a_rank_of_the_job_that_submitted_it(detect_launch, monkeypatch, submitter, script):
    batch = SRUN | submitter | {"SLURM_JOB_ID": "72", "SLURM_PROCID": "0"}
    ancestors = [make_process(["bash", script], batch), make_process(["slurmstepd: [72.batch]"], {})]
    monkeypatch.setattr(launchers, "_list_ancestors", lambda: ancestors)
    assert detect_launch(batch)[:3] == ("none", 0, 1)
    assert detect_launch(batch | POD | {"WORLD_SIZE": "3", "TORCHELASTIC_RUN_ID": "b"})[:3] == ("torchrun", 0, 3)
    ancestors.insert(0, make_process(["slurmstepd: [72.0]"], {}))
    assert detect_launch(SRUN)[:3] == ("srun", 5, 10)


def test_a_batch_script_keeps_a_rank_that_was_exported_manually(detect_launch, monkeypatch):
    batch = BATCH | POD | {"RANK": "1", "WORLD_SIZE": "2"}
    monkeypatch.setattr(launchers, "_list_ancestors", lambda: [make_process(["sh", "slurm_script"], batch)])
    assert detect_launch(batch)[1:3] == (1, 2)


def test_the_pmi_variables_that_shoal_sets_for_its_mpi4py_shim_are_not_a_launcher(detect_launch):
    shim_variables = shim_environment.get_pmi_variables(3, 8)
    assert detect_launch(shim_variables)[:3] == ("none", 0, 1)
    assert detect_launch(shim_variables | OPEN_MPI)[:3] == ("mpirun", 2, 6)
    assert detect_launch(shim_variables | HYDRA | {"PMI_FD": "6"})[:3] == ("mpirun", 3, 8)


@pytest.mark.parametrize(
    ("node_list", "expected_host"),
    [("a", "a"), ("gpu[03-05,09],cpu1", "gpu03"), ("cpu1,gpu[3-5]", "cpu1"), ("r[1-2]n[07,09]-ib", "r1n07-ib")],
)
def test_under_srun_the_first_node_serves_the_store(detect_launch, node_list, expected_host):
    detect_launch(SRUN | {"SLURM_STEP_NODELIST": node_list})
    assert launchers.get_master_address()[0] == expected_host


def test_slurm_steps_use_different_ports_unless_one_is_given(detect_launch):
    steps = [SRUN, SRUN | {"SLURM_STEP_ID": "1"}, SRUN | {"SLURM_JOB_ID": "72"}]
    assert len({detect_launch(step) and launchers.get_master_address() for step in steps}) == 3
    detect_launch(SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": "7"})
    assert launchers.get_master_address() == ("head", 7)


@pytest.mark.parametrize(
    ("variables", "rank", "size", "expected"),
    [
        (OPEN_MPI, 2, 6, True),
        (HYDRA, 3, 8, True),
        (SRUN | {"PMIX_RANK": "5"}, 5, 10, True),
        (SRUN, 5, 10, False),
        (OPEN_MPI, 1, 6, False),
        (OPEN_MPI, 2, 5, False),
        (OPEN_MPI | TORCHRUN, 2, 6, False),
    ],
)
def test_mpi_is_used_only_for_the_ranks_that_it_started(detect_launch, monkeypatch, variables, rank, size, expected):
    detect_launch(variables)
    monkeypatch.setattr(launchers.real_mpi4py, "is_installed", lambda: True)
    assert launchers.is_mpi_world(rank, size) is expected


def test_a_variable_that_is_not_an_integer_is_named(detect_launch):
    with pytest.raises(ValueError, match="WORLD_SIZE must be an integer, not 'four'"):
        detect_launch(TORCHRUN | {"WORLD_SIZE": "four"})


def test_the_error_for_ranks_with_no_rendezvous_method_lists_the_options(detect_launch):
    detect_launch({"RANK": "0", "WORLD_SIZE": "2"})
    with pytest.raises(RuntimeError, match="set MASTER_ADDR and MASTER_PORT, or pass store="):
        shoal.init()
