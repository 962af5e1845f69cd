import pytest

from shoal.transport.system import cgroups


@pytest.fixture
def write_files(tmp_path):
    """`write_files(directory, {name: text})` creates fake /proc or /sys files under `tmp_path`."""

    def create_files(directory, files):
        for name, text in files.items():
            path = tmp_path / directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return create_files


@pytest.fixture
def fake_cgroup(write_files, tmp_path, monkeypatch):
    """`fake_cgroup(membership, files)` fakes the text of /proc/self/cgroup and the files of the cgroup file system."""
    monkeypatch.setattr(cgroups, "_PROC_ROOT", tmp_path)

    def enter_cgroup(membership, files, *, filesystem="cgroup2", root="/"):
        mounts = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:26 {root} {tmp_path}/fs rw shared:4 - {filesystem} none rw"
        write_files("self", {"cgroup": membership, "mountinfo": mounts})
        write_files("fs", files)

    return enter_cgroup
