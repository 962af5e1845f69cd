"""`shoal run --hosts`, `shoal status` and `shoal doctor --hosts`, through real OpenSSH and Slurm servers."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import shoal
from benchmarks.hosts import daemons
from benchmarks.hosts.cluster import Cluster, get_unavailable_reason
from shoal.core.polling import poll_until

SHOAL = [sys.executable, "-m", "shoal"]
TIMEOUT_SECONDS = 120
PRELUDE = """
import json, os, signal, socket, subprocess, sys, time
rank, host = int(os.environ["RANK"]), socket.gethostname()
sys.stdout.reconfigure(line_buffering=True, write_through=False)  # A line is one write, even on a busy host.
"""


def skip_if_programs_missing(programs):
    if missing_programs := daemons.list_missing_programs(programs):
        pytest.skip(
            f"{', '.join(missing_programs)} not found: install Debian's openssh-server, slurmctld, slurmd and munge"
        )


class SshCluster:
    """Five hosts that run sshd. Commands start on host0, in the current directory."""

    def __init__(self, cluster, sshd_directory, variables):
        self.cluster, self.sshd_directory = cluster, sshd_directory
        self.environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        self.environment |= variables | {"OMP_NUM_THREADS": "1"}
        self.processes = []

    def start_command(self, *command, variables=(), **options):
        options = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | options
        command = self.cluster.hosts[0].make_command(*command)
        environment = self.environment | dict(variables)
        self.processes.append(subprocess.Popen(command, env=environment, errors="surrogateescape", **options))
        return self.processes[-1]

    def start_job(self, options, source, *arguments, **popen_options):
        Path("job.py").write_text(PRELUDE + textwrap.dedent(source))
        return self.start_command(*SHOAL, "run", *options.split(), "job.py", *arguments, **popen_options)

    def list_processes(self, *host_indices):
        """Return the processes in the network namespaces of these hosts, except sshd and each namespace's owner."""
        hosts = [self.cluster.hosts[index] for index in host_indices]
        namespaces = {Path(f"/proc/{host.pid}/ns/net").readlink() for host in hosts}
        excluded_pids = {pid for host in hosts for pid in (host.pid, self.get_sshd_pid(host.name))}
        processes = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid not in excluded_pids and Path(f"/proc/{process.pid}/ns/net").readlink() in namespaces:
                    processes.append(process)
        return processes

    def assert_no_process_remains(self):
        indices = range(5)
        assert poll_until(lambda: not self.list_processes(*indices), timeout_seconds=30), self.list_processes(*indices)

    def get_sshd_pid(self, host_name):
        return int((self.sshd_directory / f"{host_name}.pid").read_text())

    @contextmanager
    def replace_path(self, host_name, path, replacement):
        """Mount `replacement` over `path`, for the logins to one host."""
        prefix = ["nsenter", f"--target={self.get_sshd_pid(host_name)}", "--mount"]
        subprocess.run([*prefix, "mount", "--bind", replacement, path], check=True)
        try:
            yield
        finally:
            subprocess.run([*prefix, "umount", "--lazy", path], check=True)


@pytest.fixture(scope="module")
def shared_ssh_cluster(tmp_path_factory):
    skip_if_programs_missing(daemons.SSH_PROGRAMS)
    if reason := get_unavailable_reason():
        pytest.skip(reason)
    directory = tmp_path_factory.mktemp("sshd")
    with closing(Cluster(5)) as cluster, daemons.run_sshd(cluster, directory) as variables:
        # Each host gets an interface with no route to other hosts, which sorts before eth0.
        for index, host in enumerate(cluster.hosts):
            commands = ["link add bmc0 up type veth peer name bmc1", "link set bmc1 up"]
            host.run("ip", "-batch", "-", text="\n".join([*commands, f"addr add 192.168.77.{index + 1}/24 dev bmc0"]))
        yield SshCluster(cluster, directory, variables)


@pytest.fixture
def ssh(shared_ssh_cluster, tmp_path, monkeypatch):
    (directory := tmp_path / "a 'b' $c").mkdir()
    monkeypatch.chdir(directory)
    yield shared_ssh_cluster
    while shared_ssh_cluster.processes:
        with shared_ssh_cluster.processes.pop() as process:
            process.kill()


def wait_for_output(process, stdin=None, expected_code=0):
    stdout, stderr = process.communicate(stdin, timeout=TIMEOUT_SECONDS)
    assert process.returncode == expected_code, stdout + stderr
    return stdout, stderr


def wait_for_lines(process, line_count):
    lines = [process.stdout.readline() for _ in range(line_count)]
    assert all(lines), process.stderr.read()
    return lines


def test_ranks_get_their_arguments_variables_directory_and_input(ssh):
    source = "print(json.dumps([rank, host, sys.argv[1:], os.getcwd(), sys.stdin.read(), dict(os.environ)]))"
    arguments = ["", "a b", "$HOME;`id` \\ '\"*\n", "é", os.fsdecode(b"\xff"), "--hosts", "-n"]
    Path("hosts").write_text("host1 slots=2\nhost0:1\nunknown-spare\n")
    options = "--hostfile hosts -n 3 -x EXPORTED -x ASSIGNED=a=b --tag-output --log-dir logs"
    launcher = ssh.start_job(options, source, *arguments, variables={"EXPORTED": "$x 'y'", "PRIVATE": "1"})
    stdin = "0123456789" * 30_000
    lines = sorted(wait_for_output(launcher, stdin)[0].splitlines())
    for rank, (host, local_rank, local_size) in enumerate([("host1", 0, 2), ("host1", 1, 2), ("host0", 0, 1)]):
        text = lines[rank].removeprefix(f"[rank {rank}] ")
        assert Path(f"logs/rank{rank}.log").read_text() == f"{text}\n"
        *fields, environment = json.loads(text)
        assert fields == [rank, host, arguments, str(Path.cwd()), stdin if rank == 0 else ""]
        expected = {"EXPORTED": "$x 'y'", "ASSIGNED": "a=b", "MASTER_ADDR": "10.77.0.2", "GLOO_SOCKET_IFNAME": "eth0"}
        expected |= {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(local_size), "GROUP_RANK": str(rank // 2)}
        assert expected.items() <= environment.items()
        assert ("PRIVATE" in environment) == (host == "host0")


WAITING_JOB_SOURCE = """
    import numpy as np, shoal
    from mpi4py import MPI
    signal.signal(signal.SIGUSR1, lambda *_: print("signaled"))
    assert MPI.COMM_WORLD.allreduce(rank + 1) == 10 and "torch" not in sys.modules
    subprocess.Popen(["sleep", "200"], start_new_session=True)
    print(os.environ["SHOAL_JOB"])
    def load_batch():
        time.sleep(200)
    load_batch() if rank == 3 else MPI.COMM_WORLD.recv(source=rank + 1)
"""


def test_a_running_job_shows_in_status_listens_on_one_interface_and_ends_with_its_launcher(ssh):
    launcher = ssh.start_job("--hosts host0,host1,host2,host3", WAITING_JOB_SOURCE)
    [job_id] = set(wait_for_lines(launcher, 4))
    processes = ssh.list_processes(0, 1, 2, 3)
    assert not any(job_id.strip() in " ".join(process.cmdline()) for process in processes)
    for host in ssh.cluster.hosts[:4]:
        listeners = {line.split()[3] for line in host.run("ss", "-Htln", "sport != :22").splitlines()}
        assert {listener.partition(":")[0] for listener in listeners} == {host.address, "127.0.0.1"}

    def get_blocked_job():
        jobs = json.loads(wait_for_output(ssh.start_command(*SHOAL, "status", "--json"))[0])
        [job] = [job for job in jobs if job["ranks"][0]["pid"] in {process.pid for process in processes}]
        return job if job["holding_up"] == [3] else None

    job = poll_until(get_blocked_job, timeout_seconds=TIMEOUT_SECONDS)
    assert [rank["host"] for rank in job["ranks"]] == ["host0", "host1", "host2", "host3"]
    assert "load_batch" in job["ranks"][3]["stack"]
    assert re.search(r"3 +host3 .* running", wait_for_output(ssh.start_command(*SHOAL, "status"))[0])

    launcher.send_signal(signal.SIGUSR1)
    assert wait_for_lines(launcher, 4) == ["signaled\n"] * 4
    launcher.kill()
    ssh.assert_no_process_remains()


def test_a_killed_connection_fails_the_job_and_leaves_no_process(ssh):
    launcher = ssh.start_job("--hosts host1,host2 --grace 0", "print(rank); time.sleep(200)")
    wait_for_lines(launcher, 2)
    next(child for child in psutil.Process(launcher.pid).children() if "host2" in child.cmdline()).kill()
    stderr = wait_for_output(launcher, expected_code=128 + signal.SIGKILL)[1]
    assert "lost the connection to host host2" in stderr
    assert re.search(r"rank 1 \(pid \d+ on host2\) was killed by SIGKILL\n$", stderr)
    ssh.assert_no_process_remains()


def test_a_launcher_that_is_killed_during_a_network_partition_leaves_no_process(ssh):
    launcher_host, rank_host = ssh.cluster.hosts[:2]
    launcher = ssh.start_job("--hosts host1", "print(rank); time.sleep(200)")
    wait_for_lines(launcher, 1)
    launcher_host.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/tcp_orphan_retries")
    with ssh.cluster.disconnect_host(rank_host):
        for process in (*psutil.Process(launcher.pid).children(), launcher):
            process.kill()
        # Once the launcher's host has stopped retransmitting its FIN, nothing tells sshd of the exit.
        socket_query = "ss", "--no-header", "--tcp", "dst", rank_host.address
        assert poll_until(lambda: not launcher_host.run(*socket_query), timeout_seconds=TIMEOUT_SECONDS)
    ssh.assert_no_process_remains()


def test_ctrl_c_reaches_the_ranks_while_the_output_is_blocked(ssh):
    source = """
        signal.signal(signal.SIGINT, lambda *_: (open(f"interrupted{rank}", "w"), os._exit(130)))
        while True:
            print(str(rank) * 9999)
    """
    launcher = ssh.start_job("--hosts host1:2", source)
    poll_until(lambda: len(set(wait_for_lines(launcher, 100))) == 2)
    time.sleep(0.5)  # the pipes fill
    launcher.send_signal(signal.SIGINT)
    assert poll_until(lambda: len(list(Path().glob("interrupted*"))) == 2, timeout_seconds=TIMEOUT_SECONDS)
    assert wait_for_output(launcher, expected_code=130)[1] == "shoal run: the job was stopped by SIGINT\n"


def test_the_exit_code_is_that_of_the_root_cause_and_the_profile_covers_every_host(ssh):
    source = """
        import shoal
        with shoal.init() as world:
            world.barrier()
        world = shoal.init()
        sys.exit(7) if rank else world.barrier()
    """
    stderr = wait_for_output(ssh.start_job("--hosts host1,host2 --profile", source), expected_code=7)[1]
    assert re.search(r"rank 1 \(pid \d+ on host2\) exited with code 7; rank 0 failed after it\n$", stderr)
    assert "Mostly for" in stderr
    assert "RankDied: rank 1 exited or closed the group" in stderr
    assert "Deadlock" not in stderr


RESILIENT_JOB_SOURCE = """
    import numpy as np, shoal

    @shoal.resilient
    def train():
        with shoal.init(100) as world:
            state = np.random.default_rng(rank).random(1000, np.float32)
            for step in shoal.steps(30, state):
                state += world.all_reduce(np.sin(state)) / 7
                if step == 20 and host == sys.argv[1]:
                    print("ready")
                    time.sleep(200)
            return state
    print(rank, train().tobytes().hex()[-200:])
"""


def test_a_spare_host_replaces_a_host_that_crashes_and_the_result_is_bitwise_equal(ssh):
    options = "--hosts host1:2,host2:2,host3:2 -n 4 --respawn 2"
    expected, stderr = wait_for_output(ssh.start_job(f"{options} --inject-failure 9", RESILIENT_JOB_SOURCE, "none"))
    assert re.search(r"rank 3 \(pid \d+ on host2\) was killed by SIGKILL, and is replaced", stderr)
    launcher = ssh.start_job(options, RESILIENT_JOB_SOURCE, "host1")
    wait_for_lines(launcher, 2)
    with ssh.cluster.disconnect_host(ssh.cluster.hosts[1]):  # so that no peer receives a FIN or RST
        for process in ssh.list_processes(1):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        # Otherwise ssh would exit after 20 s.
        next(child for child in psutil.Process(launcher.pid).children() if "host1" in child.cmdline()).kill()
        stdout, stderr = wait_for_output(launcher)
    assert "host host3 replaces host host1" in stderr
    assert sorted(stdout.splitlines()) == sorted(expected.splitlines())


def assert_start_fails(ssh, host_list, pattern):
    start_time = time.monotonic()
    stderr = wait_for_output(ssh.start_command(*SHOAL, "run", "--hosts", host_list, "true"), expected_code=1)[1]
    assert re.fullmatch(f"shoal run: {pattern}.*\n(  .*\n)?", stderr), stderr
    assert time.monotonic() - start_time < 30


@pytest.mark.parametrize(
    ("host_list", "pattern"),
    [
        ("host1,nowhere", "cannot start on host nowhere: .*Could not resolve hostname"),
        ("host1,nobody@host2", "cannot start on host nobody@host2: .*Permission denied"),
    ],
)
def test_a_failed_login_names_the_host_and_the_cause(ssh, host_list, pattern):
    assert_start_fails(ssh, host_list, pattern)


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        (Path(sys.executable).parent, "cannot start on host host2: .*python.*No such file"),
        (Path(shoal.__file__).with_name("cpp"), "host host2 has shoal .* but this host has"),
        (
            Path(shoal.__file__).with_name("launch") / "cluster",
            "cannot start on host host2: .*\n  It has another version",
        ),
        (Path(".."), "on host host2, the working directory .* is not available"),
    ],
    ids=["no Python", "other source", "older version", "no directory"],
)
def test_a_host_with_another_environment_is_named(ssh, tmp_path_factory, path, pattern):
    with ssh.replace_path("host2", path.resolve(), tmp_path_factory.mktemp("empty")):
        assert_start_fails(ssh, "host1,host2", pattern)


def test_a_firewall_between_two_hosts_is_named(ssh):
    rule = (
        "chain input { type filter hook input priority 0; ip saddr 10.77.0.2 tcp flags == syn reject with tcp reset; }"
    )
    ssh.cluster.hosts[2].run("nft", f"table inet firewall {{ {rule}; }}")
    try:
        assert_start_fails(ssh, "host1,host2,host3", "host host1 cannot connect to host host2 at 10.77.0.3:")
    finally:
        ssh.cluster.hosts[2].run("nft", "delete table inet firewall")


def test_doctor_times_each_pair_of_hosts(ssh):
    report = json.loads(
        wait_for_output(ssh.start_command(*SHOAL, "doctor", "--json", "--hosts", "host0,host1:8,host2"))[0]
    )
    assert report["passed"] and "1+1+1 ranks on 3 hosts" in report["detail"]
    assert [pair["hosts"] for pair in report["pairs"]] == [["host0", "host1"], ["host0", "host2"], ["host1", "host2"]]
    assert all(pair["latency_us"] > 0 and pair["megabytes_per_second"] > 0 for pair in report["pairs"])
    stdout = wait_for_output(ssh.start_command(*SHOAL, "doctor", "--hosts", "nowhere"), expected_code=1)[0]
    assert stdout.startswith("hosts: FAILED, cannot start on host nowhere")


def test_torch_joins_across_hosts_and_serves_its_store_on_one_interface(ssh):
    source = """
        import psutil, torch, torch.distributed as dist
        dist.init_process_group("shoal")
        dist.all_reduce(total := torch.ones(1))
        dist.all_reduce(total, group=dist.new_group(backend="gloo"))
        connections = psutil.Process().net_connections()
        print(total.item(), *{entry.laddr.ip for entry in connections if entry.status == psutil.CONN_LISTEN})
        dist.destroy_process_group()
    """
    stdout = wait_for_output(ssh.start_job("--hosts host1,host2", source))[0]
    assert sorted(stdout.splitlines()) == ["4.0 10.77.0.2", "4.0 10.77.0.3"]


def test_a_slurm_batch_job_runs_on_its_allocation(ssh, tmp_path_factory):
    skip_if_programs_missing(daemons.SLURM_PROGRAMS)
    Path("job.py").write_text(
        PRELUDE
        + "import shoal; print(rank, host, sys.stdin.read(), shoal.init().all_gather_object(rank), *sys.argv[1:])"
    )
    Path("batch.sh").write_text(f"#!/bin/sh -e\necho -n input | {shlex.join(SHOAL)} run --hosts slurm job.py '$x y'\n")
    with daemons.run_slurm(ssh.cluster.hosts[:2], tmp_path_factory.mktemp("slurm")) as variables:
        options = ["--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=1", "--output=output"]
        wait_for_output(ssh.start_command("sbatch", *options, "batch.sh", variables=variables))

        def is_queue_empty():  # a step whose daemons exit first would never finish
            return not wait_for_output(ssh.start_command("squeue", "--noheader", variables=variables))[0]

        assert poll_until(is_queue_empty, timeout_seconds=TIMEOUT_SECONDS, max_interval_seconds=0.5)
    ssh.assert_no_process_remains()
    expected = [f"{rank} host{rank // 2} {'' if rank else 'input'} [0, 1, 2, 3] $x y" for rank in range(4)]
    assert sorted(Path("output").read_text().splitlines()) == expected
