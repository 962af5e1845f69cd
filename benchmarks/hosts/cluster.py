"""Hosts made of network namespaces, joined by veth to a bridge. They can reach each other, and nothing else.

Each namespace is anonymous, and is owned by a child process that exits when its pipe from this process closes.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple


def get_unavailable_reason() -> str | None:
    """Return why a `Cluster` cannot be created on this machine, or None if it can."""
    if missing_programs := [name for name in ("ip", "nft", "nsenter", "unshare") if not shutil.which(name)]:
        return f"creating hosts needs {', '.join(missing_programs)} (Debian's iproute2, nftables and util-linux)"
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        return "creating hosts needs root, with the permission to create namespaces"
    return None


class Host(NamedTuple):
    name: str
    address: str
    pid: int

    def make_command(self, *arguments: object) -> list[str]:
        """Return a command line that runs the command `arguments` on this host."""
        options = f"--target={self.pid}", "--net", "--uts", "--mount", f"--wd={Path.cwd()}"
        return ["nsenter", *options, *map(str, arguments)]

    def run(self, *arguments: object, text: str | None = None) -> str:
        """Run the command `arguments` on this host with `text` as its standard input, and return its output."""
        return subprocess.run(
            self.make_command(*arguments), input=text, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def enter_namespaces(self) -> None:
        """Move this thread, and the threads that it starts later, to this host."""
        directory = Path.cwd()
        os.unshare(os.CLONE_FS)  # a thread cannot change its mount namespace while it shares its working directory
        for kind in ("net", "uts", "mnt"):
            with Path(f"/proc/{self.pid}/ns/{kind}").open("rb") as namespace:
                os.setns(namespace)
        os.chdir(directory)

    def count_sent_bytes(self) -> int:
        return self._read_transmit_counters()["bytes"]

    def count_sent_packets(self) -> int:
        return self._read_transmit_counters()["packets"]

    def _read_transmit_counters(self) -> dict[str, int]:
        return json.loads(self.run("ip", "-json", "-stats", "link", "show", "eth0"))[0]["stats64"]["tx"]


class Cluster:
    """`host_count` hosts. `switch` is the namespace of their bridge.

    `ssh` is the path of an ssh substitute, with which launchers run a command on a host.
    """

    def __init__(self, host_count: int) -> None:
        self._directory = TemporaryDirectory(prefix="shoal-hosts-")
        self._owner_processes: list[subprocess.Popen[bytes]] = []
        directory = Path(self._directory.name)
        self.switch = self._create_host("switch", "", "--mount")
        self.ssh = directory / "ssh"
        addresses = {f"host{index}": f"10.77.0.{index + 1}" for index in range(host_count)}
        names = {"localhost": "127.0.0.1", **addresses}
        (directory / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        (directory / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        for file_name in ("hosts", "nsswitch.conf"):
            self.switch.run("mount", "--bind", directory / file_name, f"/etc/{file_name}")
        self.switch.run("ip", "link", "add", "br0", "up", "type", "bridge")
        self.hosts = [
            self._create_host(name, address, command_prefix=self.switch.make_command())
            for name, address in addresses.items()
        ]
        for host in self.hosts:
            veth_command = f"link add {host.name} up master br0 type veth peer name eth0 netns {host.pid}"
            self.switch.run("ip", *veth_command.split())
            ip_commands = "link set lo up", "link set eth0 addrgenmode none", f"addr add {host.address}/24 dev eth0"
            host.run("ip", "-batch", "-", text="\n".join([*ip_commands, "link set eth0 up"]))
            host.run("sh", "-c", f"echo {host.name} > /proc/sys/kernel/hostname")
        shell_cases = "".join(
            f'{host.name}) shift; exec {" ".join(host.make_command())} sh -c "$*";;\n' for host in self.hosts
        )
        self.ssh.write_text(
            f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\ncase $1 in\n{shell_cases}esac\nexit 255\n'
        )
        self.ssh.chmod(0o755)

    @contextmanager
    def disconnect_host(self, host: Host) -> Iterator[None]:
        """Silently drop every packet between `host` and the other hosts inside this context."""
        chains = (
            f'chain {hook} {{ type filter hook {hook} priority 0; {selector} "eth0" drop; }};'
            for hook, selector in (("input", "iifname"), ("output", "oifname"))
        )
        host.run("nft", f"table inet disconnect {{ {' '.join(chains)} }}")
        try:
            yield
        finally:
            host.run("nft", "delete table inet disconnect")

    def close(self) -> None:
        for process in self._owner_processes:
            process.kill()
            process.communicate()
        self._directory.cleanup()

    def _create_host(self, name: str, address: str, *flags: str, command_prefix: Sequence[str] = ()) -> Host:
        command = [*command_prefix, "unshare", "--net", "--uts", *flags, "sh", "-c", "echo; exec cat"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._owner_processes.append(process)
        if not (process.stdout and process.stdout.readline()):
            raise OSError(f"cannot create the namespaces of {name}")
        return Host(name, address, process.pid)
