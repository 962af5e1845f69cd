import ctypes
import sysconfig

import numpy as np
import pytest

import shoal
from shoal.kernels import layout, native
from shoal.kernels.toolchain import abi_checks, machine

ARRAY_FIELDS = [*layout.PyObject._fields_, *layout.PyArrayObject._fields_]


def insert_word_before(structure, field_name):
    fields = [*layout.PyObject._fields_, *structure._fields_]
    fields.insert([name for name, _ in fields].index(field_name), ("inserted", ctypes.c_int64))
    return type(structure.__name__, (ctypes.Structure,), {"_fields_": fields})


def test_a_different_data_offset_in_bytes_objects_is_rejected(monkeypatch):
    monkeypatch.setattr(layout, "BYTES_DATA_OFFSET", layout.BYTES_DATA_OFFSET - layout.WORD_BYTES)
    with pytest.raises(shoal.Error, match="lays out a bytes object"):
        native.load_entry_points.__wrapped__()


@pytest.mark.parametrize(
    ("class_name", "field_name"),
    [*(("PyArrayObject", name) for name, _ in ARRAY_FIELDS), ("PyArrayDescriptor", "itemsize")],
)
def test_a_different_field_offset_is_rejected_before_any_kernel_runs(monkeypatch, class_name, field_name):
    monkeypatch.setattr(layout, class_name, insert_word_before(getattr(layout, class_name), field_name))
    with pytest.raises(shoal.Error, match=f"NumPy {np.__version__} lays out an? "):
        native.load_entry_points.__wrapped__()


def test_a_reordered_numpy_api_table_is_rejected():
    with pytest.raises(shoal.Error, match="the function table of NumPy's C API"):
        abi_checks.check_abi(abi_checks.get_numpy_symbols() | {"PyArray_Type": id(np.dtype)})


@pytest.mark.parametrize("architecture", ["powerpc64le", "riscv64", "s390x", "i686", "aarch64_be"])
def test_an_unsupported_architecture_is_not_assumed_to_be_aarch64(monkeypatch, architecture):
    monkeypatch.setattr(layout, "IS_X86", False)
    monkeypatch.setattr(machine, "get_architecture", lambda: architecture)
    with pytest.raises(shoal.Error, match=f"need x86-64 or AArch64, but this is Python for {architecture}"):
        native.load_entry_points.__wrapped__()


def test_a_python_without_the_gil_is_rejected(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get)
    with pytest.raises(shoal.Error, match="free-threaded"):
        native.load_entry_points.__wrapped__()


def test_a_different_offset_of_the_current_frame_is_rejected(monkeypatch):
    monkeypatch.setattr(layout, "CURRENT_FRAME_OFFSET", 2 * layout.WORD_BYTES)  # the address of the interpreter
    with pytest.raises(shoal.Error, match="lays out a frame"):
        native.load_entry_points.__wrapped__()
