import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from shoal.kernels.toolchain import cache, machine, sources

FIRST_UID, SECOND_UID = 60001, 60002


@pytest.fixture(autouse=True)
def cache_root(monkeypatch):
    """Return a cache root in a world-writable directory, since other users cannot access `tmp_path`."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o1777)
        monkeypatch.setenv("SHOAL_CACHE_DIR", f"{directory}/cache")
        monkeypatch.setattr(cache, "SYSTEM_CACHE_ROOT", Path(directory, "system"))
        cache.get_cache_directory()  # hashes the sources, which other users may be unable to read
        yield Path(directory, "cache")


@pytest.fixture
def switch_user():
    """`with switch_user(uid):` makes Linux check file permissions for the user `uid`."""
    if os.geteuid():
        pytest.skip("only root can act as other users")

    @contextmanager
    def use_uid(uid):
        os.setresuid(uid, uid, 0)
        try:
            yield
        finally:
            os.setresuid(0, 0, 0)

    return use_uid


def load_code(code, name="entry"):
    """Return the bytes cached as `name`. After a cache miss, `code` is the compiler's output."""
    return cache.load_or_compile(name, lambda: code, timeout_seconds=0)


def test_code_is_compiled_once():
    assert [load_code(b"first"), load_code(b"second")] == [b"first"] * 2


def test_processes_that_start_together_compile_once(run_on_group, cache_root, tmp_path):
    def run_rank(group):
        def compile_code():
            (tmp_path / f"compiled by {group.rank}").touch()
            time.sleep(0.2)  # so that the other ranks find the cache cold too
            return b"code"

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHOAL_CACHE_DIR", str(cache_root))
            group.barrier()
            return cache.load_or_compile("entry", compile_code, timeout_seconds=60)

    assert run_on_group(5, run_rank) == [b"code"] * 5
    assert len(list(tmp_path.glob("compiled by *"))) == 1


@pytest.mark.parametrize("corrupt_contents", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_corrupt_file_is_replaced(cache_root, corrupt_contents):
    load_code(b"first")
    [path] = cache_root.rglob("*.o")
    path.write_bytes(corrupt_contents(path.read_bytes()))
    assert [load_code(b"second"), load_code(b"third")] == [b"second"] * 2


def test_a_read_only_cache_directory_is_read_and_a_miss_is_not_an_error():
    load_code(b"first")
    cache.get_cache_directory().chmod(0o500)
    try:
        assert load_code(b"second") == b"first"
        assert cache.load_or_compile("other", lambda: b"other", timeout_seconds=60) == b"other"
    finally:
        cache.get_cache_directory().chmod(0o700)


def test_a_directory_that_cannot_be_created_is_not_an_error(cache_root):
    cache_root.touch()
    assert [load_code(b"first"), load_code(b"second")] == [b"first", b"second"]


def test_code_is_compiled_without_a_cache_if_the_home_directory_is_unknown(monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", "~no-such-user/cache")
    assert load_code(b"code") == b"code"


def test_only_one_waiter_compiles_after_a_lock_times_out(monkeypatch):
    waiter_count, compiler_ids = 4, []
    all_waiting, clock = threading.Barrier(waiter_count), threading.local()

    def read_clock():  # each waiter finds the first lock taken once, and is then just past its timeout
        clock.read_count = getattr(clock, "read_count", 0) + 1
        if clock.read_count == 3:
            all_waiting.wait()
        return 0 if clock.read_count < 3 else 61

    def compile_code():
        compiler_ids.append(threading.get_ident())
        time.sleep(0.05)
        return b"code"

    monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=read_clock))
    with FileLock(cache.create_cache_directory() / "entry.0.lock"), ThreadPoolExecutor(waiter_count) as executor:
        futures = [executor.submit(cache.load_or_compile, "entry", compile_code, 60) for _ in range(waiter_count)]
        assert [future.result() for future in futures] == [b"code"] * waiter_count
    assert len(compiler_ids) == 1


def test_a_failed_build_is_not_cached():
    with pytest.raises(ZeroDivisionError):
        cache.load_or_compile("entry", lambda: 1 / 0, timeout_seconds=0)
    assert load_code(b"code") == b"code"


@pytest.mark.parametrize(
    "path", ["kernels/native.py", "kernels/layout/lists.py", "mpi/native/new.py", "core/dtypes.py", "core/signature.py"]
)
def test_an_edit_of_a_kernel_source_changes_the_cache_key(tmp_path, monkeypatch, path):
    source_file = tmp_path / path
    source_file.parent.mkdir(parents=True)
    monkeypatch.setattr(sources, "PACKAGE_ROOT", tmp_path)
    monkeypatch.setattr(cache, "compute_source_hash", cache.compute_source_hash.__wrapped__)
    for text in "before", "after":
        source_file.write_text(text)
        assert load_code(text.encode()) == text.encode()


def test_another_cpu_changes_the_cache_key(monkeypatch):
    load_code(b"first")
    monkeypatch.setattr(machine, "describe_target", lambda: "another CPU")
    assert load_code(b"second") == b"second"


def test_code_that_root_has_compiled_is_loaded_by_other_users(switch_user):
    load_code(b"root's")
    with switch_user(FIRST_UID):
        assert load_code(b"user's") == b"root's"


def test_both_the_system_cache_and_the_user_cache_are_searched(switch_user, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SHOAL_CACHE_DIR", str(cache.SYSTEM_CACHE_ROOT))
        load_code(b"root's")
    with switch_user(FIRST_UID):
        assert load_code(b"user's") == b"root's"
        assert [load_code(b"first", "other"), load_code(b"second", "other")] == [b"first"] * 2


def test_users_who_share_a_cache_root_have_separate_entries(switch_user, cache_root):
    cache_root.mkdir()
    cache_root.chmod(0o1777)
    for attempt in "first", "second":
        for uid in FIRST_UID, SECOND_UID, 0:
            with switch_user(uid):
                assert load_code(f"{attempt} of {uid}".encode()) == f"first of {uid}".encode()


@pytest.mark.parametrize("relative_path", ["entry.o", "."])
def test_code_owned_by_another_user_is_not_loaded(switch_user, relative_path):
    load_code(b"first")
    os.chown(cache.get_cache_directory() / relative_path, SECOND_UID, -1)
    with switch_user(FIRST_UID):
        assert load_code(b"second") == b"second"
    assert load_code(b"third") == b"third"


@pytest.mark.parametrize("relative_path", ["entry.o", "."])
@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_code_that_others_may_write_is_not_loaded(relative_path, mode):
    load_code(b"first")
    (cache.get_cache_directory() / relative_path).chmod(mode)
    assert load_code(b"second") == b"second"


def test_a_permissive_umask_does_not_disable_the_cache():
    old_umask = os.umask(0)
    try:
        assert [load_code(b"first"), load_code(b"second")] == [b"first"] * 2
    finally:
        os.umask(old_umask)


def test_a_renamed_file_is_not_loaded():
    load_code(b"other", "other")
    (cache.get_cache_directory() / "other.o").rename(cache.get_cache_directory() / "entry.o")
    assert load_code(b"entry") == b"entry"
