"""The disk cache of object code. A directory's name is a hash of the sources and the CPU, so no entry is stale.

A process executes the cache files that it loads. So each user has a private directory, and loads a file only if no
other user except root can write it. All users read root's directory, so a container image can ship a warm cache.
"""

__lazy_modules__ = ["tempfile"]  # only a cold cache needs it

import hashlib
import os
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from shoal.kernels.toolchain import machine, sources

SYSTEM_CACHE_ROOT = Path("/var/cache/shoal")
_DIGEST_BYTES = 16
_ROOT_UID = 0
_POLL_INTERVAL_SECONDS = 0.1


@cache
def compute_source_hash() -> str:
    """Return a hash of the source files of the compiled code. Ranks that share memory must have the same hash."""
    return _compute_digest(b"".join(path.read_bytes() for path in sources.list_source_files())).hex()


def get_cache_directory() -> Path:
    """Return this user's directory for these sources and this CPU. Raise RuntimeError if `~` cannot be expanded."""
    cache_root = Path(os.environ.get("SHOAL_CACHE_DIR") or user_cache_path("shoal")).expanduser()
    return cache_root / _get_directory_name(os.geteuid())


def create_cache_directory() -> Path | None:
    """Create and return this user's directory. Return None if this user cannot write to it, or if others can."""
    with suppress(OSError, RuntimeError):
        directory = get_cache_directory()
        directory.mkdir(0o755, parents=True, exist_ok=True)
        if _is_trusted(directory.lstat()) and os.access(directory, os.W_OK):
            return directory
    return None


def load_or_compile(name: str, compile_code: Callable[[], bytes], timeout_seconds: float) -> bytes:
    """Return the code cached as `name`, or else the result of `compile_code()`, which is cached if possible.

    Unless `timeout_seconds` is 0, first wait for any process that is compiling `name`. An unwritable cache is ignored.
    """
    if code := _find_code(name):
        return code
    if not (directory := create_cache_directory()):
        return compile_code()
    compiler_lock = _wait_for_compiler(directory, name, timeout_seconds) if timeout_seconds else nullcontext()
    with compiler_lock:
        if code := _find_code(name):
            return code
        code = compile_code()
        with suppress(OSError), tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            temporary_file = Path(temporary_directory, name)
            temporary_file.touch(0o644)
            temporary_file.write_bytes(_compute_checksum(name, code) + code)
            temporary_file.replace(directory / f"{name}.o")
        return code


def _wait_for_compiler(directory: Path, name: str, timeout_seconds: float) -> AbstractContextManager[object]:
    """Wait until `name` is cached, or this process has the lock to compile it. Return a context that unlocks.

    A lock's holder may be stopped, or only slow. So after `timeout_seconds`, and whenever the wait has doubled, the
    waiting processes switch to a new lock file, and only one of them starts another compiler.
    """
    from filelock import FileLock, Timeout  # slow to import, and not needed when the cache is warm

    start_time = time.monotonic()
    while not _find_code(name):
        lock_index = int((time.monotonic() - start_time) / timeout_seconds).bit_length()
        try:
            return FileLock(directory / f"{name}.{lock_index}.lock").acquire(_POLL_INTERVAL_SECONDS)
        except Timeout:
            continue
        except (OSError, NotImplementedError):  # NotImplementedError: the file system has no locks
            break
    return nullcontext()


def _compute_digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()


def _compute_cache_key() -> str:
    inputs = f"{compute_source_hash()} {machine.describe_target()} {sys.implementation.cache_tag}"
    return _compute_digest(inputs.encode()).hex()


def _get_directory_name(uid: int) -> str:
    return f"{_compute_cache_key()}-{uid}"


def _compute_checksum(name: str, code: bytes) -> bytes:
    """Hash the cache key, `name` and `code`, so that a corrupt or renamed cache file is rejected."""
    return _compute_digest(f"{_compute_cache_key()} {name} ".encode() + code)


def _list_search_directories() -> Iterator[Path]:
    with suppress(RuntimeError):
        yield get_cache_directory()
        yield get_cache_directory().with_name(_get_directory_name(_ROOT_UID))
    yield SYSTEM_CACHE_ROOT / _get_directory_name(_ROOT_UID)


def _find_code(name: str) -> bytes | None:
    for directory in _list_search_directories():
        with suppress(OSError):
            if _is_trusted(directory.lstat()) and (code := _read_code(directory, name)):
                return code
    return None


def _read_code(directory: Path, name: str) -> bytes | None:
    with (directory / f"{name}.o").open("rb") as file:
        contents = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    checksum, code = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
    return code if _compute_checksum(name, code) == checksum else None


def _is_trusted(file_stat: os.stat_result) -> bool:
    is_writable_by_others = stat.S_ISLNK(file_stat.st_mode) or file_stat.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return file_stat.st_uid in (_ROOT_UID, os.geteuid()) and not is_writable_by_others
