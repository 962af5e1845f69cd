"""OpenSSH and Slurm servers on the hosts of a `Cluster`, with new keys and their own configuration files."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.hosts.cluster import Cluster, Host
from shoal.core.polling import poll_until

SSH_PROGRAMS = ("sshd", "ssh", "ssh-keygen")
SLURM_PROGRAMS = ("munged", "slurmctld", "slurmd", "srun")
START_TIMEOUT_SECONDS = 60


def list_missing_programs(names: Sequence[str]) -> list[str]:
    return [name for name in names if not shutil.which(name)]


@contextmanager
def run_sshd(cluster: Cluster, directory: Path) -> Iterator[dict[str, str]]:
    """Run sshd on every host. Yield the variables under which the `ssh` on PATH logs in to them.

    Each sshd has its own mount namespace, and writes its pid to `directory`/HOST.pid.
    """
    for name in ("host_key", "client_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / name], check=True)
    (directory / "known_hosts").write_text(f"* {(directory / 'host_key.pub').read_text()}")
    (directory / "sshd_config").write_text(
        f"HostKey {directory}/host_key\nAuthorizedKeysFile {directory}/client_key.pub\nPasswordAuthentication no\n"
        "AllowUsers root\nStrictModes no\n"
        "SetEnv SHLVL=1\n"  # bash then skips the user's .bashrc, which may take longer than the rest of a job's start
    )
    (directory / "ssh_config").write_text(
        f"IdentityFile {directory}/client_key\nIdentityAgent none\nUserKnownHostsFile {directory}/known_hosts\n"
        "UpdateHostKeys no\nKexAlgorithms curve25519-sha256\n"  # the default key exchange takes 0.2 s of CPU time
    )
    (directory / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {directory}/ssh_config "$@"\n')
    (directory / "ssh").chmod(0o755)
    cluster.switch.run("sh", "-c", "mount -t tmpfs -o mode=755 tmpfs /run && mkdir /run/sshd")  # sshd's chroot
    with ExitStack() as daemons:
        for host in cluster.hosts:
            options = ["-f", directory / "sshd_config", "-o", f"PidFile={directory}/{host.name}.pid"]
            command = ["unshare", "--mount", shutil.which("sshd"), "-D", "-e", *options]
            daemons.enter_context(_run_daemon(host, command, directory))
        for host in cluster.hosts:
            _wait_for_file(directory / f"{host.name}.pid")
        yield {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}"}


@contextmanager
def run_slurm(hosts: Sequence[Host], directory: Path) -> Iterator[dict[str, str]]:
    """Run Slurm on `hosts`, with the controller on `hosts[0]`. Yield the variables that Slurm's commands need."""
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": hosts[0].name,
        "AuthInfo": f"socket={directory}/munge.socket",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SchedulerParameters": "batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",
        "MailProg": "/bin/true",
        "StateSaveLocation": directory / "state",
        "SlurmctldPidFile": directory / "slurmctld.pid",
        "SlurmdPidFile": directory / "%n.pid",
        "SlurmdSpoolDir": directory / "%n",
        "NodeName": f"{','.join(host.name for host in hosts)} CPUs=2",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    (directory / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(os.urandom(128))
    munge_paths = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
    variables = {"SLURM_CONF": f"{directory}/slurm.conf"}
    prefix = ["env", f"SLURM_CONF={directory}/slurm.conf"]
    with ExitStack() as daemons:
        munged = ["munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *munge_paths]
        daemons.enter_context(_run_daemon(hosts[0], munged, directory))
        _wait_for_file(directory / "munge.pid")
        daemons.enter_context(_run_daemon(hosts[0], [*prefix, "slurmctld", "-D"], directory))
        _wait_for_file(directory / "slurmctld.pid")
        for host in hosts:
            daemons.enter_context(_run_daemon(host, [*prefix, "slurmd", "-D"], directory))
        yield variables  # a job waits in the queue until the nodes have registered


@contextmanager
def _run_daemon(host: Host, command: Sequence[object], log_directory: Path) -> Iterator[None]:
    with (log_directory / "daemons.log").open("ab") as log:
        arguments = host.make_command("setpriv", "--pdeathsig", "KILL", *command)
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    with process:
        try:
            yield
        finally:
            process.kill()


def _wait_for_file(path: Path) -> None:
    if not poll_until(path.exists, timeout_seconds=START_TIMEOUT_SECONDS):
        log_text = path.with_name("daemons.log").read_text()
        raise TimeoutError(f"no daemon created {path} in {START_TIMEOUT_SECONDS} s:\n{log_text}")
