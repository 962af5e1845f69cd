"""Type checking of kernels, the Python functions that Numba compiles."""

import re
from pathlib import Path

from mypy import api

import shoal

KERNEL_SOURCE = """
from shoal.kernels.cpython.cpython_api import decref, get_bytes_data, incref
from shoal.kernels.layout import Address, Block, ListNode, Nanoseconds, PyObject, SharedMemoryStruct
from shoal.kernels.toolchain.declarations import kernel

@kernel
def wait_for_range(state: SharedMemoryStruct, address: Address, size_bytes: int, timeout_ns: Nanoseconds) -> None:
    pass

@kernel
def make_calls(state: SharedMemoryStruct, block: Block, node: ListNode, value: PyObject, timeout: Nanoseconds) -> None:
    wait_for_range(incref(state), block.send_address + 8, block.send_bytes, timeout + timeout)
    wait_for_range(state, get_bytes_data(value), 8, timeout)
    wait_for_range(state, block.send_bytes, block.send_address, timeout)  # error
    wait_for_range(state, block.send_address, timeout, block.send_bytes)  # error
    wait_for_range(state, value, 8, timeout)  # error
    wait_for_range(value, block.send_address, 8, timeout)  # error
    wait_for_range(state, block.send_address, 8)  # error
    decref(node)  # error
    decref(state.no_such_field)  # error
    state.plan = block.send_address  # error
"""


def test_mypy_rejects_swapped_and_missing_arguments_of_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(Path(shoal.__file__).parents[1]))
    options = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports", "--no-site-packages"]
    output, _, _ = api.run([*options, f"--cache-dir={tmp_path}", "-c", KERNEL_SOURCE])
    expected_lines = {number for number, line in enumerate(KERNEL_SOURCE.splitlines(), 1) if line.endswith("# error")}
    assert set(map(int, re.findall(r"^<string>:(\d+): error", output, re.MULTILINE))) == expected_lines, output
