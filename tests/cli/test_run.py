import json
import os
import pty
import re
import resource
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from shoal.core.polling import poll_until
from shoal.launch.cluster import handshake
from shoal.launch.cluster.connection import HostConnection
from shoal.launch.cluster.hosts import HostSpec
from shoal.launch.output import PARTIAL_LINE_TIMEOUT_SECONDS
from shoal.transport.system.topology import count_usable_cores

SHOAL = [sys.executable, "-m", "shoal"]

PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
rank = int(os.environ["RANK"])
sys.stdout.reconfigure(line_buffering=True, write_through=False)  # A line is one write, even on a busy host.

def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.01)
"""

# Each rank starts a child with a new session and an empty environment. Both ignore SIGTERM.
SIGTERM_IGNORING_SOURCE = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"], start_new_session=True, env={})
print(os.getpid(), child.pid, os.getppid())
"""


@pytest.fixture
def start_job(tmp_path, monkeypatch):
    """Return a function that starts `shoal run` on a script, in a temporary working directory.

    `patches` maps the dotted name of an attribute of the launcher to the source of its new value.
    """
    monkeypatch.chdir(tmp_path)
    launchers = []

    def start_launcher(script, *args, rank_count=2, options=(), wrapper=(), patches=None, **popen_options):
        Path("job.py").write_text(PRELUDE + textwrap.dedent(script))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        shoal_command = create_patched_command(patches) if patches else SHOAL
        command = [*wrapper, *shoal_command, "run", "-n", str(rank_count), *options, "job.py", *args]
        launchers.append(subprocess.Popen(command, text=True, **pipes | popen_options))
        return launchers[-1]

    yield start_launcher
    for launcher in launchers:
        with launcher:
            if launcher.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    for child in psutil.Process(launcher.pid).children():
                        child.resume()  # a stopped process would not notice the launcher's exit
            launcher.kill()


def create_patched_command(patches):
    lines = [f"mock.patch('shoal.launch.{name}', {value}).start()" for name, value in patches.items()]
    source = "\n".join(
        [
            "import os, signal, shoal.cli, shoal.launch.cluster.launcher",
            "from unittest import mock",
            *lines,
            "shoal.cli.app()",
        ]
    )
    return [sys.executable, "-c", source]


def run_shoal(*args):
    return subprocess.run([*SHOAL, *args], capture_output=True, text=True)


def read_sorted_lines(launcher, stdin=None):
    """Return the sorted output lines of a job, which must succeed."""
    stdout, stderr = launcher.communicate(stdin)
    assert launcher.returncode == 0, stderr
    return sorted(stdout.splitlines())


def read_integers(launcher):
    """Wait for a line from each of two ranks, and return the integers on those lines, which are usually pids."""
    return [int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()]


def get_process_state(pid):
    """Return the state letter in /proc, such as "T" (stopped) or "Z" (zombie), or None if `pid` does not exist."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def have_exited(pids):
    return all(get_process_state(pid) in (None, "Z") for pid in pids)


def wait_until(condition):
    assert poll_until(condition, timeout_seconds=60)


def test_version_is_the_package_version():
    assert run_shoal("--version").stdout == f"shoal {version('shoal')}\n"


def test_the_launcher_imports_neither_numpy_nor_numba_nor_torch():
    command = [sys.executable, "-X", "importtime", "-m", "shoal", "run", "-n", "1", "true"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "click" in imported_modules
    assert not imported_modules & {"numpy", "numba", "torch"}


def test_ranks_get_torchruns_variables_and_one_new_job_id(start_job, monkeypatch):
    monkeypatch.setenv("SHOAL_JOB", "stale")
    outer_variables = {"PMI_FD": "6", "PMI_RANK": "7", "OMPI_COMM_WORLD_SIZE": "1", "PMIX_NAMESPACE": "outer"}
    for name, value in outer_variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("SHOAL_REPLACE_GLOO", raising=False)
    environments = [
        json.loads(line)
        for line in read_sorted_lines(start_job("print(json.dumps([rank, dict(os.environ)]))", rank_count=3))
    ]
    assert [rank for rank, _ in environments] == [0, 1, 2]
    for rank, env in environments:
        assert env["LOCAL_RANK"] == env["ROLE_RANK"] == env["PMI_RANK"] == str(rank)
        assert env.keys() & outer_variables.keys() == {"PMI_RANK"}
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == env["ROLE_WORLD_SIZE"] == env["PMI_SIZE"] == "3"
        assert (env["GROUP_RANK"], env["MASTER_ADDR"]) == ("0", "127.0.0.1")
        assert "SHOAL_REPLACE_GLOO" not in env
    [(job_id, port)] = {(env["SHOAL_JOB"], env["MASTER_PORT"]) for _, env in environments}
    assert int(job_id, 16) and int(port)


def test_replace_gloo_sets_its_variable(start_job):
    launcher = start_job("print(os.environ['SHOAL_REPLACE_GLOO'])", options=["--replace-gloo"])
    assert read_sorted_lines(launcher) == ["1", "1"]


def test_the_default_thread_count_divides_the_cores_among_the_ranks(start_job, monkeypatch):
    script = "print(os.environ['OMP_NUM_THREADS'])"
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert read_sorted_lines(start_job(script, rank_count=1)) == [str(count_usable_cores())]
    assert read_sorted_lines(start_job(script, rank_count=3)) == [str(max(1, count_usable_cores() // 3))] * 3
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert read_sorted_lines(start_job(script)) == ["7", "7"]


def test_arguments_after_the_program_are_passed_unchanged(start_job):
    args = ["--", "-n", "5", "--help", "-m", "", "a b", "*", "--", "--version"]
    assert read_sorted_lines(start_job("print(sys.argv[1:])", *args)) == [str(args)] * 2


def test_a_module_runs_as_main(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tool.py").write_text("import sys; print(__name__, *sys.argv[1:])")
    assert run_shoal("run", "-n", "2", "-m", "tool", "-n", "3").stdout == "__main__ -n 3\n" * 2


def test_any_executable_runs():
    assert sorted(run_shoal("run", "-n", "2", "sh", "-c", "echo $RANK").stdout.split()) == ["0", "1"]


def test_a_numpy_job_all_reduces(start_job):
    script = """
        import numpy as np, shoal
        with shoal.init() as world:
            print(world.all_reduce(np.full(1, world.rank + 1, np.float32))[0])
    """
    assert read_sorted_lines(start_job(script)) == ["3.0", "3.0"]


def test_only_rank_0_reads_stdin(start_job):
    assert read_sorted_lines(start_job("print(rank, repr(sys.stdin.read()))"), "hello") == ["0 'hello'", "1 ''"]


def test_output_stays_in_order_when_stdout_and_stderr_are_the_same_file(start_job):
    script = "for i in range(30000): print(i, file=[sys.stdout, sys.stderr][i % 2])"
    launcher = start_job(script, rank_count=1, stderr=subprocess.STDOUT)
    assert launcher.communicate()[0].split() == [str(i) for i in range(30000)]


def test_a_prompt_is_forwarded_without_a_newline(start_job):
    launcher = start_job("print(input('name? '))", rank_count=1)
    assert launcher.stdout.read(6) == "name? "
    assert read_sorted_lines(launcher, "me\n") == ["me"]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_reader_receives_complete_lines(start_job, blocking):
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, blocking)
    script = """
        Path(f"ready{rank}").touch()
        wait_for_file(f"ready{1 - rank}")
        sys.stdout.write((str(rank) * 99 + "\\n") * 3000)
    """
    launcher = start_job(script, stdout=write_descriptor)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb", buffering=0) as pipe:
        data = b""
        for _ in range(3):
            data += pipe.read(1 << 16)
            time.sleep(2 * PARTIAL_LINE_TIMEOUT_SECONDS)
        data += pipe.read()
    assert sorted(data.splitlines()) == [b"0" * 99] * 3000 + [b"1" * 99] * 3000
    assert launcher.wait() == 0


def test_output_that_cannot_be_written_fails_the_run_but_not_the_ranks(start_job):
    with Path("/dev/full").open("w") as full_device:
        launcher = start_job(
            "print('result'); time.sleep(0.1); print('more'); Path(f'done{rank}').touch()", stdout=full_device
        )
    assert "output to stdout was lost: [Errno 28] No space left" in launcher.communicate()[1]
    assert launcher.returncode == 1
    assert Path("done0").exists() and Path("done1").exists()


def test_a_full_temporary_directory_does_not_fail_the_job(start_job):
    launcher = start_job("print(rank)", patches={"local_ranks.TemporaryFile": "lambda: open('/dev/full', 'r+b')"})
    assert read_sorted_lines(launcher) == ["0", "1"]


def test_tagged_lines_start_with_their_rank_and_each_log_has_one_ranks_output(start_job):
    script = """
        print(f"out {rank}\\n\\nagain {rank}")
        print(f"err {rank}", file=sys.stderr)
        print(f"unfinished {rank}", end="")
    """
    stdout, stderr = start_job(script, options=["--tag-output", "--log-dir", "a/b"]).communicate()
    for rank in range(2):
        expected_lines, tag = [f"out {rank}", "", f"again {rank}", f"unfinished {rank}"], f"[rank {rank}] "
        assert [line.removeprefix(tag) for line in stdout.splitlines() if line.startswith(tag)] == expected_lines
        assert f"{tag}err {rank}" in stderr.splitlines()
        assert sorted(Path(f"a/b/rank{rank}.log").read_text().splitlines()) == sorted([*expected_lines, f"err {rank}"])


def test_a_job_runs_with_its_standard_streams_closed(start_job):
    script = "import shoal; print('stray'); shoal.init().barrier()"
    assert start_job(script, wrapper=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]).wait() == 0


def test_a_low_soft_limit_on_descriptors_does_not_limit_the_ranks():
    def lower_descriptor_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    result = subprocess.run(
        [*SHOAL, "run", "-n", "30", "echo", "up"], capture_output=True, text=True, preexec_fn=lower_descriptor_limit
    )
    assert result.stdout == "up\n" * 30, result.stderr


@pytest.mark.parametrize("option", ["-n", "--nproc-per-node", "--nproc_per_node"])
def test_auto_starts_one_rank_per_core_with_each_option_name(option, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run_shoal("run", option, "auto", "echo", "up").stdout == "up\n" * count_usable_cores()


def test_auto_counts_the_gpus_that_are_visible_to_the_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4")
    (tmp_path / "torch.py").write_text(
        "import os\nclass cuda:\n    device_count = lambda: len(os.environ['CUDA_VISIBLE_DEVICES'].split(','))"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    source = "import shoal.cli.run; shoal.launch.environment._GPU_DRIVER_PATHS = [shoal.__file__]; shoal.cli.app()"
    command = [sys.executable, "-c", source, "run", "-n", "auto", "-x", "CUDA_VISIBLE_DEVICES=0,1,2", "echo", "up"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "up\n" * 3


def test_mpiruns_options_take_effect(tmp_path):
    (tmp_path / "job.py").write_text("import os; print(os.environ['A'], os.environ['B'], *os.sched_getaffinity(0))")
    options = "-np 2 --allow-run-as-root --oversubscribe -x A=b=c -genv B 2 -x HOME --bind-to hwthread -wdir"
    result = run_shoal("run", *options.split(), str(tmp_path), "job.py")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert [row[:-1] for row in rows] == [["b=c", "2"]] * 2, result.stderr
    assert len({row[-1] for row in rows}) == min(2, len(os.sched_getaffinity(0)))


def test_wdir_updates_pwd(tmp_path):
    assert run_shoal("run", "-n", "1", "--wdir", str(tmp_path), "printenv", "PWD").stdout == f"{tmp_path}\n"


def test_a_launcher_that_inherits_a_blocked_sigchld_detects_the_exits(start_job):
    launcher = start_job("", preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD]))
    assert launcher.wait(timeout=60) == 0


def test_a_rank_that_exits_while_another_host_is_starting_its_ranks_is_reported():
    result = run_shoal("run", "--hosts", "localhost:1,127.0.0.1:30", "sh", "-c", "exit $((RANK ? 0 : 7))")
    assert re.fullmatch(r"shoal run: rank 0 \(pid \d+ on localhost\) exited with code 7\n", result.stderr)
    assert result.returncode == 7


def test_profile_and_trace_work_after_the_ranks_change_directory(start_job):
    script = "import shoal; os.chdir('/'); shoal.init().barrier()"
    _, stderr = start_job(script, options=["--profile", "--trace", "out/trace.json"]).communicate()
    assert stderr.count("Mostly for") == 1 and "barrier, job.py:" in stderr and "no trace" not in stderr
    assert {event["pid"] for event in json.loads(Path("out/trace.json").read_text())["traceEvents"]} == {0, 1}
    assert "no trace was written" in run_shoal("run", "-n", "1", "--trace", "out/trace.json", "true").stderr


@pytest.mark.parametrize("option", ["--profile", "--check-finite", "--record=record"])
def test_an_option_that_had_no_effect_is_reported(start_job, option):
    assert f"{option.partition('=')[0]} had no effect" in run_shoal("run", "-n", "2", option, "true").stderr
    assert "no effect" not in start_job("import shoal; shoal.init().barrier()", options=[option]).communicate()[1]


def test_help_shows_no_value_for_a_flag():
    text = run_shoal("run", "--help").stdout
    assert "--tag-output" in text and "bool" not in text.lower()


def test_ctrl_c_is_not_reported_as_a_failure_of_any_rank(start_job):
    launcher = start_job(
        "import shoal; world = shoal.init(); print(rank); time.sleep(200) if rank else world.barrier()"
    )
    read_integers(launcher)
    launcher.send_signal(signal.SIGINT)
    messages = [line for line in launcher.communicate()[1].splitlines() if line.startswith("shoal run")]
    assert (launcher.returncode, messages) == (130, ["shoal run: the job was stopped by SIGINT"])


def test_a_rank_that_exits_with_its_own_code_after_a_stop_signal_is_reported(start_job):
    launcher = start_job("rank and signal.signal(signal.SIGTERM, lambda *_: sys.exit(5)); print(rank); time.sleep(200)")
    read_integers(launcher)
    launcher.terminate()
    assert launcher.communicate()[1].startswith("shoal run: rank 1 ")
    assert launcher.returncode == 5


def test_a_job_exits_when_its_stdout_pipe_is_closed(start_job):
    launcher = start_job("while True: print(rank)")
    launcher.stdout.close()
    assert launcher.wait() != 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-n", "2", "absent.py"], "no such script or command: absent.py"),
        (["-n", "2", "absent-command"], "no such script or command: absent-command"),
        (["-n", "2", "."], "is a directory"),
        (["-n", "2", "-m", "absent"], "No module named absent"),
        (["-n", "2", "./garbage"], "cannot start ./garbage: Exec format error"),
        (["-np", "2", "-mca", "btl", "self", "true"], "mpirun's option -mca is not supported"),
        (["-n", "1", "--grace", "nan", "true"], "--grace must be at least 0 seconds, not nan"),
        (["-n", "1", "--grace", "-1", "true"], "--grace must be at least 0 seconds, not -1"),
        (["-n", "0", "true"], "-n must be at least 1"),
        (["-n", "1", "--trace", "garbage/trace.json", "true"], "garbage is not a writable directory"),
        (["-n", "1", "--trace", "/dev/fd/63", "true"], "the ranks do not inherit that descriptor"),
        (["-n", "many", "true"], "or auto, not many"),
        (["-n", "1", "--log-dir", "garbage/logs", "true"], "garbage/logs: cannot create the directory: Not a"),
        (["-n", "1", ""], "no such script or command: ''"),
    ],
)
def test_a_job_that_cannot_start_reports_the_cause(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    Path("garbage").write_text("garbage")
    Path("garbage").chmod(0o755)
    result = run_shoal("run", *args)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("contents", "mode", "message"),
    [
        (b"#!/bin/sh\r\ntrue\r\n", 0o755, "the interpreter '/bin/sh\\r'. Convert its CRLF"),
        (b"#! /absent/python -u\n", 0o755, "the interpreter '/absent/python'"),
        (b"\xef\xbb\xbf#!/bin/sh\ntrue\n", 0o755, "must start with #! and its interpreter, not with b'\\xef"),
        (b"#!/usr/bin/env bash\necho up\n", 0o644, "./job is not executable"),
    ],
    ids=["CRLF", "no interpreter", "BOM", "no permission"],
)
def test_a_script_that_cannot_be_executed_is_reported_with_the_cause(tmp_path, contents, mode, message):
    (tmp_path / "job").write_bytes(contents)
    (tmp_path / "job").chmod(mode)
    assert message in run_shoal("run", "-n", "1", "--wdir", str(tmp_path), "./job").stderr


def test_a_python_script_needs_no_execute_permission_if_a_directory_in_its_shebang_ends_in_sh(tmp_path):
    (tmp_path / "job").write_text("#!/home/josh/bin/python\nprint('up')")
    result = run_shoal("run", "-n", "1", str(tmp_path / "job"))
    assert result.stdout == "up\n", result.stderr


def test_a_tilde_that_the_shell_does_not_expand_is_the_home_directory(start_job, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    options = ["--log-dir=~/logs", "--trace=~/trace.json"]
    launcher = start_job("print(os.environ['SHOAL_TRACE'])", rank_count=1, options=options)
    assert read_sorted_lines(launcher) == [f"{tmp_path}/home/trace.json"]
    assert Path("home/logs/rank0.log").exists()


def test_repeated_hosts_options_are_concatenated():
    assert run_shoal("run", "-H", "localhost:2", "-H", "127.0.0.1", "echo", "up").stdout == "up\n" * 3


@pytest.mark.parametrize(
    ("exit_statement", "code", "message"),
    [("sys.exit(7)", 7, "exited with code 7"), ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL")],
)
def test_the_first_failure_sets_the_exit_code_and_survivors_can_report_errors(start_job, exit_statement, code, message):
    launcher = start_job(f"""
        if rank == 1:
            os.symlink(f"/proc/{{os.getpid()}}", "failed_process")
            Path("linked").touch()
            {exit_statement}
        wait_for_file("linked")
        while Path("failed_process").exists():
            time.sleep(0.01)
        time.sleep(0.2)
        sys.exit("my peer has exited")
    """)
    *earlier_lines, last_line = launcher.communicate()[1].splitlines()
    assert launcher.returncode == code
    assert earlier_lines == ["my peer has exited"]
    assert last_line.startswith("shoal run: rank 1 ")
    assert message in last_line


@pytest.mark.parametrize("is_renumbered", [False, True])
def test_a_rank_that_raises_is_reported_even_if_a_peer_exits_first(start_job, is_renumbered):
    script = """
        import shoal
        os.environ["RANK"] = sys.argv[1 + rank]
        try:
            with shoal.init() as world:
                Path(f"pid{rank}").write_text(str(os.getpid()))
                world.barrier()
                if rank == 1:
                    raise KeyError("no such batch")
                world.barrier()
        except KeyError:
            while Path("/proc", Path("pid0").read_text()).exists():
                time.sleep(0.01)
            sys.exit(3)
    """
    new_ranks = ["1", "0"] if is_renumbered else ["0", "1"]
    launcher = start_job(script, *new_ranks)
    _, stderr = launcher.communicate()
    assert launcher.returncode == 3
    assert f"Rank {new_ranks[1]} raised KeyError: 'no such batch'" in stderr
    assert stderr.splitlines()[-1].endswith("exited with code 3; rank 0 failed after it")


def test_a_rank_that_exits_early_with_code_0_is_reported(start_job):
    _, stderr = start_job("import shoal; world = shoal.init(); rank or world.barrier()").communicate()
    assert stderr.splitlines()[-1].endswith("exited with code 1 after RankDied named rank 1")


def test_a_rank_that_exits_before_joining_is_reported_immediately(start_job):
    _, stderr = start_job("import shoal; rank or shoal.init()").communicate()
    assert re.search(r"RankDied: rank 1 .* exited with code 0 before it joined the job", stderr)


def test_a_renumbered_rank_is_not_confused_with_an_exited_rank(start_job):
    script = """
        if rank == 1:
            sys.exit()
        import shoal
        os.environ.update(RANK=str(rank // 2), WORLD_SIZE="2")
        from shoal.runtime.launcher_log import open_launcher_log
        while not open_launcher_log().get_exited_ranks():
            time.sleep(0.01)
        time.sleep(0.1 * rank)  # rank 0 waits for the new rank 1, after the original rank 1 has exited
        print(shoal.init().all_gather_object(rank))
    """
    assert read_sorted_lines(start_job(script, rank_count=3)) == ["[0, 2]"] * 2


def test_a_survivor_gets_sigterm_and_then_sigkill_after_the_grace_period(start_job):
    script = """
        if rank == 1:
            wait_for_file("ready")
            sys.exit(3)
        signal.signal(signal.SIGTERM, lambda *_: print("term"))
        Path("ready").touch()
        time.sleep(200)
    """
    launcher = start_job(script, options=["--grace", "0.2"])
    stdout, stderr = launcher.communicate()
    assert (launcher.returncode, stdout) == (3, "term\n")
    assert "stopped rank 0" in stderr


SIGNAL_PRINTER_SOURCE = """
    for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda signum, _: os.write(1, b"%d\\n" % signum))
    print(os.getpid())
    wait_for_file("done")
"""


def read_signals(launcher):
    """Return all the signals that the ranks of SIGNAL_PRINTER_SOURCE receive. Each rank must receive at least one."""
    first_lines = [launcher.stdout.readline() for _ in range(2)]
    time.sleep(0.3)  # A duplicate would arrive in this time.
    Path("done").touch()
    return [int(line) for line in first_lines + launcher.stdout.readlines()]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_launchers_process_group_reaches_each_rank_once(start_job, signum):
    launcher = start_job(SIGNAL_PRINTER_SOURCE, process_group=0)
    read_integers(launcher)
    os.killpg(launcher.pid, signum)
    assert read_signals(launcher) == [signum] * 2
    assert launcher.wait() == 0


@pytest.mark.parametrize("reader_rank", [0, 1])
def test_a_terminal_gives_any_rank_its_input_and_each_rank_one_ctrl_c(start_job, reader_rank):
    controller, terminal = pty.openpty()
    acquire_terminal = "from fcntl import ioctl; import os, sys, termios; ioctl(0, termios.TIOCSCTTY); "
    acquire_terminal += "os.execv(sys.argv[1], sys.argv[1:])"
    script = f"\n    assert rank != {reader_rank} or input() == 'typed'" + SIGNAL_PRINTER_SOURCE
    launcher = start_job(
        script, wrapper=[sys.executable, "-c", acquire_terminal], stdin=terminal, start_new_session=True
    )
    os.write(controller, b"typed\n")
    read_integers(launcher)
    os.write(controller, b"\x03")
    assert read_signals(launcher) == [signal.SIGINT] * 2
    assert launcher.wait() == 0
    os.close(controller)
    os.close(terminal)


def test_sighup_is_ignored_under_nohup(start_job):
    launcher = start_job(SIGNAL_PRINTER_SOURCE, wrapper=["nohup"])
    read_integers(launcher)
    launcher.send_signal(signal.SIGHUP)
    launcher.send_signal(signal.SIGUSR1)
    assert read_signals(launcher) == [signal.SIGUSR1] * 2


def test_a_second_ctrl_c_kills_ranks_that_ignore_the_first(start_job):
    launcher = start_job(SIGNAL_PRINTER_SOURCE, patches={"tracker.SIGTERM_GRACE_SECONDS": 0.1})
    read_integers(launcher)
    launcher.send_signal(signal.SIGINT)
    assert read_integers(launcher) == [signal.SIGINT] * 2
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(timeout=25) == 128 + signal.SIGKILL


def test_ctrl_z_stops_the_ranks_until_the_job_continues(start_job):
    launcher = start_job(SIGNAL_PRINTER_SOURCE, process_group=0)
    pids = [launcher.pid, *read_integers(launcher)]
    launcher.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(get_process_state(pid) == "T" for pid in pids))
    Path("done").touch()
    launcher.send_signal(signal.SIGCONT)
    assert launcher.wait() == 0


def test_a_job_that_succeeds_leaves_no_running_process(start_job):
    launcher = start_job(SIGTERM_IGNORING_SOURCE)
    pids = read_integers(launcher)
    assert launcher.wait() == 0
    assert have_exited(pids)


def test_a_killed_launcher_leaves_no_running_process(start_job):
    launcher = start_job(SIGTERM_IGNORING_SOURCE + "time.sleep(200)", process_group=0)
    pids = read_integers(launcher)
    os.killpg(launcher.pid, signal.SIGKILL)
    wait_until(lambda: have_exited(pids))


def test_killing_the_supervisor_terminates_the_job(start_job):
    script = """
        if rank == 1:
            sys.exit()
        from shoal.runtime.launcher_log import open_launcher_log
        while not open_launcher_log().get_exited_ranks():  # until the launcher has seen the ranks start
            time.sleep(0.01)
        print(os.getpid(), os.getppid())
        time.sleep(200)
    """
    launcher = start_job(script)
    rank_pid, supervisor_pid = map(int, launcher.stdout.readline().split())
    os.kill(supervisor_pid, signal.SIGKILL)
    assert launcher.wait() == 128 + signal.SIGKILL
    wait_until(lambda: have_exited([rank_pid]))


REGROUPING_SOURCE = """
import shoal
world = shoal.init()
if rank == 0:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    world.barrier()
except shoal.RankDied:
    if sys.argv[1] == "shrink":
        world = world.shrink()
    elif rank == 1:
        world.close()
        world = shoal.init(rank=0, size=1)
    else:
        time.sleep(200)
time.sleep(3)
print(rank, world.size)
"""


@pytest.mark.parametrize(
    ("method", "expected_lines", "excluded_ranks"),
    [("shrink", ["1 2", "2 2"], "rank 0"), ("init", ["1 1"], "ranks 0, 2")],
)
def test_only_survivors_that_regroup_run_beyond_the_grace_period(start_job, method, expected_lines, excluded_ranks):
    launcher = start_job(REGROUPING_SOURCE, method, rank_count=3, options=["--grace", "2"])
    stdout, stderr = launcher.communicate()
    assert (launcher.returncode, sorted(stdout.splitlines())) == (0, expected_lines), stderr
    assert f"the job went on without {excluded_ranks}: rank 0 (pid" in stderr


# An agent is the launcher's process on each host of `--hosts`. Both of these names are this host, and need no ssh.
TWO_HOSTS = ["--hosts", "localhost,127.0.0.1"]
with_and_without_agents = pytest.mark.parametrize("host_options", [[], TWO_HOSTS], ids=["local", "agents"])
SHORT_OUTPUT_TIMEOUT = {"output.STOP_FLUSH_TIMEOUT_SECONDS": 0.2}


@with_and_without_agents
@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["separate", "merged"])
def test_sigterm_stops_a_job_whose_stdout_pipe_is_full(start_job, host_options, stderr):
    script = "print('x' * 200_000); Path(f'ready{rank}').touch(); time.sleep(200)"
    launcher = start_job(script, rank_count=1, options=host_options, stderr=stderr, patches=SHORT_OUTPUT_TIMEOUT)
    wait_until(Path("ready0").exists)
    launcher.terminate()
    assert launcher.wait(timeout=20) == 128 + signal.SIGTERM
    if launcher.stderr:
        assert "the remaining output was lost" in launcher.stderr.read()


@with_and_without_agents
@pytest.mark.parametrize("is_stopped", [False, True])
def test_output_that_is_unread_when_the_ranks_exit_is_dropped_only_after_a_stop_signal(
    start_job, host_options, is_stopped
):
    script = "print('x' * 100_000); os.symlink(f'/proc/{os.getpid()}', 'process')"
    launcher = start_job(script, rank_count=1, options=host_options, patches=SHORT_OUTPUT_TIMEOUT)
    wait_until(lambda: Path("process").is_symlink() and not Path("process").exists())
    time.sleep(0.6)  # longer than the timeout
    if is_stopped:
        launcher.terminate()
        assert launcher.wait(timeout=20) == 1
        assert "the remaining output was lost" in launcher.stderr.read()
    else:
        assert read_sorted_lines(launcher) == ["x" * 100_000]


def test_sigterm_stops_a_launcher_that_cannot_report_a_replacement_to_a_full_stderr_pipe(start_job):
    script = """
        if not Path("killed").exists():
            print("x" * 100_000, file=sys.stderr)
            time.sleep(0.3)  # the launcher fills its own pipe
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        Path("replaced").touch()
        time.sleep(200)
    """
    launcher = start_job(script, rank_count=1, options=["--respawn", "1"], patches=SHORT_OUTPUT_TIMEOUT)
    wait_until(Path("replaced").exists)
    launcher.terminate()
    assert launcher.wait(timeout=20) in (128 + signal.SIGTERM, 128 + signal.SIGKILL)


def test_a_stop_signal_limits_an_infinite_grace_period(start_job):
    script = """
        if rank == 1:
            sys.exit(3)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        from shoal.runtime.launcher_log import open_launcher_log
        while not open_launcher_log().get_exited_ranks():
            time.sleep(0.01)
        time.sleep(0.3)  # the grace period starts
        print("ready")
        time.sleep(200)
    """
    launcher = start_job(script, options=["--grace", "inf"], patches={"tracker.STOP_GRACE_SECONDS": 0.2})
    launcher.stdout.readline()
    launcher.terminate()
    assert launcher.wait(timeout=20) == 3


# Sends SIGSTOP to the last host's agent after the last step of the handshake.
STOPPED_AGENT = {
    "cluster.launcher.select_network": """
        lambda connections, *arguments, select_network=shoal.launch.cluster.launcher.select_network: (
            select_network(connections, *arguments), connections[-1]._process.send_signal(signal.SIGSTOP)
        )[0]"""
}
SHORT_START_TIMEOUT = {"cluster.cluster_ranks.START_TIMEOUT_SECONDS": 3}
# The round trip through the log ensures that the launcher has seen the rank start.
AGENT_KILLING_SOURCE = """
import psutil
from shoal.runtime.launcher_log import open_launcher_log
open_launcher_log().set_if_absent("key", "value")
psutil.Process().parent().parent().kill()
time.sleep(200)
"""


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_host_that_hangs_after_the_handshake_is_named(start_job, is_interrupted):
    timeout_after_signal = {"cluster.cluster_ranks.START_TIMEOUT_AFTER_SIGNAL_SECONDS": 1}
    patches = STOPPED_AGENT | (timeout_after_signal if is_interrupted else SHORT_START_TIMEOUT)
    launcher = start_job("print('ready'); time.sleep(200)", options=TWO_HOSTS, patches=patches)
    launcher.stdout.readline()
    pids = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
    if is_interrupted:
        launcher.send_signal(signal.SIGINT)
    assert launcher.wait(timeout=20) == 1
    assert "host 127.0.0.1: it did not start its ranks" in launcher.stderr.read()
    assert have_exited(pids)


def test_a_spare_host_that_hangs_is_named(start_job):
    options = [*TWO_HOSTS, "--respawn", "1"]
    patches = STOPPED_AGENT | SHORT_START_TIMEOUT
    launcher = start_job(AGENT_KILLING_SOURCE, rank_count=1, options=options, patches=patches)
    assert launcher.wait(timeout=20) == 128 + signal.SIGKILL
    assert "host 127.0.0.1: it did not start its ranks" in launcher.stderr.read()


def run_shell_script(directory, source, *options):
    (path := directory / "job").write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)
    command = [*SHOAL, "run", *options, path]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=20)


@with_and_without_agents
def test_a_replacement_that_cannot_start_is_reported_and_the_survivors_finish(tmp_path, host_options):
    source = """
        if [ $RANK = 1 ]; then
            until [ -e ready ]; do sleep 0.01; done
            rm job; kill -9 $$
        fi
        touch ready
        while [ -e job ]; do sleep 0.01; done
        sleep 0.5; echo finished
    """
    result = run_shell_script(tmp_path, source, "-n", "2", "--respawn", "2", *host_options)
    assert (result.returncode, result.stdout) == (128 + signal.SIGKILL, "finished\n"), result.stderr
    expected_pattern = r"rank 1 .* was killed by SIGKILL, and its replacement cannot start: No such file .*/job'\n$"
    assert re.search(expected_pattern, result.stderr)


def test_an_agent_reports_a_rank_that_cannot_start_while_earlier_ranks_print(tmp_path):
    source = "trap '' TERM; rm -f job; while echo line; do sleep 0.01; done"
    result = run_shell_script(tmp_path, source, "--hosts", "localhost:50")
    assert result.returncode == 126
    assert "No such file or directory on host localhost" in result.stderr


def test_a_stop_signal_ends_a_local_start_that_hangs(start_job):
    stop_supervisor = """
        lambda *arguments, spawn_supervisor=shoal.launch.local_ranks._spawn_supervisor: (
            result := spawn_supervisor(*arguments), os.kill(result[0], signal.SIGSTOP), print(result[0], flush=True)
        )[0]"""
    patches = {"local_ranks._spawn_supervisor": stop_supervisor, "local_ranks.START_TIMEOUT_AFTER_SIGNAL_SECONDS": 0.2}
    launcher = start_job("", patches=patches)
    supervisor_pid = int(launcher.stdout.readline())
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(timeout=20) == 126
    assert "the ranks did not start in 0.2 s after a stop signal" in launcher.stderr.read()
    assert have_exited([supervisor_pid])


def test_a_supervisor_that_exits_before_the_ranks_start_is_reported(start_job):
    exit_after_request = "lambda self: (self._launcher.recv(), os._exit(1))"
    patches = {
        "supervisor.Supervisor.serve_launcher": exit_after_request,
        "local_ranks._spawn_supervisor": "shoal.launch.local_ranks._fork_supervisor",  # a fork inherits the patch
    }
    stderr = start_job("", patches=patches).communicate()[1]
    assert re.search(r"cannot start job.py: the supervisor process \(pid \d+\) exited unexpectedly", stderr)


@pytest.mark.parametrize("is_rank_failed", [True, False], ids=["failure", "stop signal"])
def test_a_grace_period_pauses_while_the_job_is_suspended(start_job, is_rank_failed):
    script = """
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print(os.getpid())
        if rank == 1 and sys.argv[1] == "True":
            sys.exit(3)
        wait_for_file("resumed")
        time.sleep(0.2)
        print("finished")
    """
    patches = {"tracker.STOP_GRACE_SECONDS": 2}
    launcher = start_job(script, str(is_rank_failed), options=["--grace", "2"], patches=patches, process_group=0)
    read_integers(launcher)
    if not is_rank_failed:
        launcher.send_signal(signal.SIGINT)
    time.sleep(0.3)  # the grace period starts
    launcher.send_signal(signal.SIGTSTP)
    time.sleep(2)
    launcher.send_signal(signal.SIGCONT)
    Path("resumed").touch()
    assert launcher.stdout.readline() == "finished\n"


def install_fake_ssh(monkeypatch, profile_source):
    """Put an `ssh` on PATH that runs `profile_source`, as a login would, and then the command on this host."""
    Path("ssh").write_text(f'#!/bin/sh\n{profile_source}\nfor command; do :; done\neval "$command"\n')
    Path("ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)


def test_the_login_timeout_pauses_while_the_launcher_is_suspended(start_job, monkeypatch):
    install_fake_ssh(monkeypatch, "sleep 0.3; kill -STOP $PPID; sleep 3; kill -CONT $PPID")
    patches = {"cluster.handshake.SSH_REPLY_TIMEOUT_SECONDS": 3}
    assert read_sorted_lines(start_job("print(rank)", options=["--hosts", "remote"], patches=patches)) == ["0", "1"]


def test_a_login_that_prints_forever_times_out(start_job, monkeypatch):
    install_fake_ssh(monkeypatch, "while echo waiting; do sleep 0.01; done")
    launcher = start_job(
        "", options=["--hosts", "remote"], patches={"cluster.handshake.SSH_REPLY_TIMEOUT_SECONDS": 0.3}
    )
    assert "host remote did not reply in 0.3 s" in launcher.communicate(timeout=20)[1]


def test_an_agent_probes_more_hosts_than_its_soft_limit_on_descriptors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install_fake_ssh(monkeypatch, "ulimit -Sn 32")
    with closing(HostConnection(HostSpec("remote"), keepalive_timeout_seconds=60)) as connection:
        infos = handshake.inspect_hosts([connection], {}, detect_rank_count=False)
        endpoints = handshake.select_network([connection], infos, {})
        connection.channel.send("probe", endpoints * 40, 20)
        assert handshake._receive_replies([connection]) == [[None] * 40]


def test_a_login_scripts_warning_is_not_reported_as_the_cause_of_a_lost_host(start_job, monkeypatch):
    install_fake_ssh(monkeypatch, "echo 'cannot change locale' >&2")
    stderr = start_job(AGENT_KILLING_SOURCE, rank_count=1, options=["--hosts", "remote"]).communicate()[1]
    assert "lost the connection to host remote: its connection process was killed by SIGKILL" in stderr


def test_a_login_that_exits_without_a_message_is_reported_with_advice(start_job, monkeypatch):
    install_fake_ssh(monkeypatch, "exit")
    assert "Check that `ssh remote echo ok` prints ok" in start_job("", options=["--hosts", "remote"]).communicate()[1]


def hide_modules_from_agent(monkeypatch, condition_source):
    """Fail the agent's import of each module `name` for which the expression `condition_source` is true."""
    Path("sitecustomize.py").write_text(
        textwrap.dedent(f"""
            import os, sys
            class Finder:
                def find_spec(name, *_):
                    if "shoal.launch.cluster.agent" in sys.orig_argv and {condition_source}:
                        raise ModuleNotFoundError(f"No module named {{name!r}}")
            sys.meta_path.insert(0, Finder)
        """)
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)


@pytest.mark.parametrize("module_name", ["_ctypes", "psutil"])
def test_a_module_that_a_host_lacks_is_reported_with_advice_before_any_rank_starts(start_job, monkeypatch, module_name):
    hide_modules_from_agent(monkeypatch, f"name == {module_name!r}")
    stderr = start_job("print(rank)", options=["--hosts", "localhost"]).communicate(timeout=20)[1]
    assert re.search(f"cannot start on host localhost: .*No module named '{module_name}'.*\n  .*Install", stderr)


@pytest.mark.parametrize("module_name", ["base64", "shoal.launch.plans"], ids=["in a thread", "in the main thread"])
def test_a_module_that_an_agent_fails_to_import_late_fails_the_job(start_job, monkeypatch, module_name):
    hide_modules_from_agent(monkeypatch, f"name == {module_name!r}")
    launcher = start_job("print(rank); time.sleep(60)", options=["--hosts", "localhost"])
    stderr = launcher.communicate(timeout=20)[1]
    assert launcher.returncode and re.search(f"host localhost: .*No module named '{module_name}'", stderr)


def test_the_last_output_of_a_host_arrives_if_shoal_is_uninstalled_during_the_job(start_job, monkeypatch):
    hide_modules_from_agent(monkeypatch, "name.startswith('shoal') and os.path.exists('uninstalled')")
    script = """
        input()  # the agent forwards input only after it has started the ranks
        Path("uninstalled").touch()
        print("x" * 3_000_000, end="")
    """
    launcher = start_job(script, rank_count=1, options=["--hosts", "localhost"])
    assert list(map(len, read_sorted_lines(launcher, "\n"))) == [3_000_000]
