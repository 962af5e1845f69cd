"""Accessing another process's private memory with Linux's cross-memory attach. Nothing here needs the GIL.

Every access fails on other systems, and where a sandbox or the ptrace rules forbid it.
"""

from typing import cast

from shoal.kernels.layout import IS_LINUX, Address, IoVector, StructArray
from shoal.kernels.toolchain.declarations import external, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words

IOV_MAX = 1024
NO_FLAGS = 0


@external
def process_vm_readv(
    pid: int, local_iovecs: IoVector, local_count: int, remote_iovecs: IoVector, remote_count: int, flags: int
) -> int: ...
@external
def process_vm_writev(
    pid: int, local_iovecs: IoVector, local_count: int, remote_iovecs: IoVector, remote_count: int, flags: int
) -> int: ...


@kernel
def transfer_iovecs(
    is_write: bool, pid: int, local_iovecs: IoVector, local_count: int, remote_iovecs: IoVector, remote_count: int
) -> int:
    """Copy between `local_iovecs` and the `remote_iovecs` of process `pid`. Return the bytes copied, or -1."""
    if not IS_LINUX:  # the optimizer then removes the references to functions that the C library lacks
        return -1
    if is_write:
        return process_vm_writev(pid, local_iovecs, local_count, remote_iovecs, remote_count, NO_FLAGS)
    return process_vm_readv(pid, local_iovecs, local_count, remote_iovecs, remote_count, NO_FLAGS)


@kernel
def transfer_runs(is_write: bool, pid: int, data: Address, runs: StructArray[IoVector], run_count: int) -> bool:
    """Copy between `data` and the `runs` of process `pid`, overwriting `runs`. Return whether every byte was copied."""
    local_run, index = cast(IoVector, allocate_stack_words()), 0
    while index < run_count:
        batch_count = min(IOV_MAX, run_count - index)
        local_run.address, local_run.size_bytes = data, 0
        for offset in range(batch_count):
            local_run.size_bytes += runs[index + offset].size_bytes
        copied_bytes = transfer_iovecs(is_write, pid, local_run, 1, runs[index], batch_count)
        if copied_bytes <= 0:
            return False
        data += copied_bytes
        while index < run_count and copied_bytes >= runs[index].size_bytes:
            copied_bytes -= runs[index].size_bytes
            index += 1
        if copied_bytes:  # one system call copies at most 2 GiB
            runs[index].address += copied_bytes
            runs[index].size_bytes -= copied_bytes
    return True
