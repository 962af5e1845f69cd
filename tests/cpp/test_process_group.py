"""The C++ process group. Each scenario is a function in `checks.cpp`."""

import pytest

SCENARIOS = {
    "check_reductions": "every reduction gives the correct result",
    "check_data_movement": "broadcast, gather, scatter and all-to-all give the correct result",
    "check_messages": "messages match by tag and name their sender",
    "check_work_handles": "a Work can be polled, destroyed, or waited for on another thread",
    "check_background_progress": "a future completes while the program is outside shoal",
    "check_invalid_argument": "an invalid argument throws and the group stays usable",
    "check_sigint_action": "SIGINT keeps its default action",
    "check_subgroups": "a subgroup contains only its ranks",
    "check_mismatch": "a mismatch is reported by wait(), exception() and the future",
    "check_restart": "a failed job can start again",
    "leave_call_pending": "exit finishes a call that has no waiter",
}


@pytest.fixture(scope="module")
def program_path(programs_directory):
    return programs_directory / "checks"


@pytest.fixture(scope="module")
def completed_job(run_command, program_path):
    return run_command(program_path, *SCENARIOS, rank_count=3)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=SCENARIOS.values())
def test_the_scenario_passes_on_every_rank(completed_job, scenario):
    assert all(f"passed {scenario} on {rank} of 3" in completed_job.stdout for rank in range(3)), completed_job.stderr


def test_cpp_exceptions_have_the_text_of_the_python_errors(completed_job):
    assert "src=99 is out of range for a group of 3" in completed_job.stdout
    assert "\nrank 2 called all_reduce(float32[5], sum)" in completed_job.stdout


def test_exit_is_clean_with_static_groups_works_and_tensors(completed_job):
    assert (completed_job.returncode, completed_job.stderr) == (0, "")


def test_a_rank_that_dies_is_named(run_command, program_path):
    completed = run_command(program_path, "check_rank_death", rank_count=2)
    assert completed.returncode == 0, completed.stderr
    assert "passed check_rank_death on 0 of 2" in completed.stdout


def test_with_no_launcher_and_no_python_on_the_path_the_world_has_one_rank(run_command, program_path):
    completed = run_command(program_path, "check_reductions", "check_data_movement", "check_messages", PATH="")
    assert completed.returncode == 0, completed.stderr
    assert "passed check_messages on 0 of 1" in completed.stdout
