"""Starting the agent, which runs one host's ranks, through ssh or srun, and diagnosing a failed connection."""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from shoal.core.text import escape_control_characters
from shoal.launch.cluster.channel import KEEPALIVE_INTERVAL_SECONDS, MessageChannel
from shoal.launch.cluster.hosts import HostError, HostSpec
from shoal.launch.tracker import describe_exit_code

SSH_CONNECT_TIMEOUT_SECONDS = 15
_INTERPRETER_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH")  # Python needs them to start
# srun reads these as options, which would confine the agent, and so all of its ranks, to the resources of one task.
_SRUN_TASK_VARIABLES = re.compile(r"(SLURM|SRUN)_(\w+_PER_TASK|NTASKS_PER_\w+|CPU_BIND\w*|GPU_BIND|DISTRIBUTION)")
_ADVICE_BY_ERROR_PATTERN = {
    "Could not resolve hostname": "The host is unknown. Check its name.",
    "Permission denied \\(|authentication failures": "The login was refused. `ssh {name}` must need no password.",
    "Host key verification failed": "Run `ssh {name}` once to verify its key.",
    "connect to host": "Check that the host is running sshd, and that no firewall blocks it.",
    "No module named '?shoal\\.": "It has another version of shoal. Install the same version on every host.",
    "No module named": "Install shoal and its dependencies for {python} on that host.",
    "No such file or directory": "Python is missing. Every host needs this environment at the same path, {python}.",
    "exited with code": "Check that `ssh {name} echo ok` prints ok. The login shell or its profile may exit early.",
}


class HostConnection:
    """The process that runs the agent of `host`, and the channel to that agent.

    ssh disconnects from a host that has been unresponsive for `keepalive_timeout_seconds`.
    """

    def __init__(self, host: HostSpec, keepalive_timeout_seconds: float) -> None:
        self.host, self.name = host, host.name
        command, environment = _create_agent_command(host, keepalive_timeout_seconds)
        self._stderr = TemporaryFile(buffering=0)  # noqa: SIM115
        read_descriptor, agent_stdout = os.pipe()
        agent_stdin, write_descriptor = os.pipe()
        self.channel = MessageChannel(read_descriptor, write_descriptor)
        try:
            # A new session receives no terminal signals. The launcher forwards those to the ranks.
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=agent_stdin,
                stdout=agent_stdout,
                stderr=self._stderr,
                start_new_session=True,
            )
        except OSError as error:
            raise HostError(f"cannot run {command[0]} to reach host {host.name}: {error.strerror}") from None
        finally:
            os.close(agent_stdin)
            os.close(agent_stdout)

    def discard_stderr(self) -> None:
        """Discard what the login has printed, which is not the reason for a later disconnection."""
        self._stderr.seek(0)  # the process shares this file offset
        self._stderr.truncate()

    def get_disconnection_reason(self) -> str:
        """Return the last line of the process's stderr, or else its exit code. Call this after end of file."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=1)
        self._stderr.seek(0)
        lines = [line.strip() for line in self._stderr.read().decode(errors="replace").splitlines()]
        # srun and ssh print these lines after the cause.
        lines = [line for line in lines if line and not re.search(r"task \d+: Exited with|^Disconnected from", line)]
        if lines:
            return escape_control_characters(lines[-1])
        code = self._process.returncode
        return f"its connection process {'closed its stdout' if code is None else describe_exit_code(code)}"

    def create_start_error(self) -> HostError:
        reason = self.get_disconnection_reason()
        advice = next((text for pattern, text in _ADVICE_BY_ERROR_PATTERN.items() if re.search(pattern, reason)), "")
        advice = advice.format(name=self.name, python=sys.executable)
        return HostError(f"cannot start on host {self.name}: {reason}\n  {advice}".strip())

    def close(self, timeout_seconds: float = 0) -> None:
        """Wait `timeout_seconds` for the process to exit, and then kill it. An agent exits at end of file."""
        self.channel.close_output()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_seconds)
        self._process.kill()
        self._process.wait()
        if not self._stderr.closed:
            self._stderr.close()
            os.close(self.channel.fileno())


def _create_agent_command(host: HostSpec, keepalive_timeout_seconds: float) -> tuple[list[str], dict[str, str] | None]:
    """Return the command and its environment. User arguments and secrets are sent over the channel instead."""
    # Lazy imports save a fifth of the agent's CPU time at start-up. Python ignores the option before 3.15.
    agent_command = [sys.executable, "-P", "-X", "lazy_imports=all", "-m", "shoal.launch.cluster.agent"]
    if host.uses_srun:
        placement = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={host.name}"]
        resources = ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--quiet"]
        environment = {name: value for name, value in os.environ.items() if not _SRUN_TASK_VARIABLES.fullmatch(name)}
        return ["srun", *placement, *resources, *agent_command], environment
    if host.name in ("localhost", "127.0.0.1", socket.gethostname()):
        return agent_command, None
    assignments = [
        f"{name}={os.pathsep.join(str(Path(entry).absolute()) for entry in os.environ[name].split(os.pathsep))}"
        for name in _INTERPRETER_VARIABLES
        if os.environ.get(name)
    ]
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": SSH_CONNECT_TIMEOUT_SECONDS,
        "ServerAliveInterval": KEEPALIVE_INTERVAL_SECONDS,
        "ServerAliveCountMax": int(keepalive_timeout_seconds // KEEPALIVE_INTERVAL_SECONDS),
    }
    flags = ["-T", "-x", *(f"-o{name}={value}" for name, value in options.items())]
    return ["ssh", *flags, host.name, shlex.join(["exec", "env", *assignments, *agent_command])], None
