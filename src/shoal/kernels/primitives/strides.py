"""Copying a NumPy array with any strides to and from contiguous memory, in C order. A run is a contiguous range."""

import ctypes
from collections.abc import Callable
from typing import cast

from shoal.kernels.cpython.cpython_api import PyBytes_FromStringAndSize, get_bytes_data, is_array
from shoal.kernels.layout import (
    C_CONTIGUOUS,
    NULL,
    Address,
    PyArrayObject,
    PyObject,
    StridedAxis,
    StridedView,
    StructArray,
)
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, copy_fixed

VIEW_BYTES, AXIS_BYTES = ctypes.sizeof(StridedView), ctypes.sizeof(StridedAxis)
PACK, UNPACK = False, True  # values of `is_unpacking`: copy from the array, or into it


@kernel
def is_strided(buffer: PyObject) -> bool:
    """Return whether `buffer`, which may be NULL, is an array that is not C-contiguous. It needs the GIL."""
    return buffer != NULL and is_array(buffer) and not cast(PyArrayObject, buffer).flags & C_CONTIGUOUS


@kernel
def count_elements(array: PyArrayObject, first_axis: int) -> int:
    """Return the product of `array.shape[first_axis:]`."""
    element_count = 1
    for axis in range(first_axis, array.ndim):
        element_count *= array.shape[axis]
    return element_count


@kernel
def count_array_bytes(array: PyArrayObject) -> int:
    return count_elements(array, 0) * array.dtype.itemsize


def _declare_run_copier(run_bytes: int) -> Callable[[Address, int, Address, int, int], None]:
    """Return `copy_runs` for a constant `run_bytes`, with one load and one store per run, unrolled four times."""

    def copy_sized_runs(target: Address, target_stride: int, source: Address, source_stride: int, count: int) -> None:
        for _ in range(count >> 2):
            copy_fixed(target, source, run_bytes)
            copy_fixed(target + target_stride, source + source_stride, run_bytes)
            copy_fixed(target + 2 * target_stride, source + 2 * source_stride, run_bytes)
            copy_fixed(target + 3 * target_stride, source + 3 * source_stride, run_bytes)
            target, source = target + 4 * target_stride, source + 4 * source_stride
        for index in range(count & 3):
            copy_fixed(target + index * target_stride, source + index * source_stride, run_bytes)

    copy_sized_runs.__name__ = f"copy_runs_of_{run_bytes}"
    return kernel(copy_sized_runs)


copy_runs_of_1, copy_runs_of_2, copy_runs_of_4, copy_runs_of_8 = map(_declare_run_copier, (1, 2, 4, 8))


@kernel
def copy_runs(target: Address, target_stride: int, source: Address, source_stride: int, count: int, size: int) -> None:
    """Copy `count` runs of `size` contiguous bytes. The strides are the distances in bytes between runs."""
    if size == 8:
        copy_runs_of_8(target, target_stride, source, source_stride, count)
    elif size == 4:
        copy_runs_of_4(target, target_stride, source, source_stride, count)
    elif size == 2:
        copy_runs_of_2(target, target_stride, source, source_stride, count)
    elif size == 1:
        copy_runs_of_1(target, target_stride, source, source_stride, count)
    else:
        for index in range(count):
            copy_bytes(target + index * target_stride, source + index * source_stride, size)


@kernel
def get_view_axes(view: StridedView) -> StructArray[StridedAxis]:
    return cast(StructArray[StridedAxis], cast(Address, view) + VIEW_BYTES)


@kernel
def create_strided_view(array: PyArrayObject) -> PyObject:
    """Return a new reference to bytes that hold a StridedView of `array`, or NULL. It needs the GIL."""
    view_object = PyBytes_FromStringAndSize(NULL, VIEW_BYTES + (array.ndim + 1) * AXIS_BYTES)
    if not view_object:
        return NULL
    view = cast(StridedView, get_bytes_data(view_object))
    view.data, view.run_bytes, view.axis_count = array.data, array.dtype.itemsize, 0
    axes = get_view_axes(view)
    for axis in range(array.ndim - 1, -1, -1):
        length, stride_bytes = array.shape[axis], array.strides[axis]
        if view.axis_count == 0 and stride_bytes == view.run_bytes:
            view.run_bytes *= length
        elif length != 1:
            axes[view.axis_count].length, axes[view.axis_count].stride_bytes = length, stride_bytes
            view.axis_count += 1
    if view.axis_count == 0:  # the array is a single run, and `copy_view_range` needs an axis
        axes[0].length, axes[0].stride_bytes, view.axis_count = 1, 0, 1
    return view_object


@kernel
def copy_view_range(view_object: PyObject, offset: int, packed: Address, size_bytes: int, is_unpacking: bool) -> None:
    """Copy between `size_bytes` at `packed` and the view's bytes from `offset` on. It does not need the GIL.

    `offset` counts the view's bytes in C order. The range may start or end inside a run.
    """
    if size_bytes <= 0:
        return
    view = cast(StridedView, get_bytes_data(view_object))
    axes = get_view_axes(view)  # the innermost axis is first
    indices = allocate_stack_words()
    run_bytes, run_address = view.run_bytes, view.data
    packed_end = packed + size_bytes
    # The conditions avoid divisions in the usual case of a range that starts at 0.
    run_index = offset // run_bytes if offset else 0
    offset_in_run = offset - run_index * run_bytes
    for axis in range(view.axis_count):
        indices[axis] = run_index % axes[axis].length if run_index else 0
        run_index = run_index // axes[axis].length if run_index else 0
        run_address += indices[axis] * axes[axis].stride_bytes
    while packed < packed_end:
        run_count, bytes_per_run = axes[0].length - indices[0], run_bytes
        if offset_in_run or packed_end - packed < run_bytes:
            run_count, bytes_per_run = 1, min(run_bytes - offset_in_run, packed_end - packed)
        elif run_count * run_bytes > packed_end - packed:
            run_count = (packed_end - packed) // run_bytes
        if is_unpacking:
            copy_runs(run_address + offset_in_run, axes[0].stride_bytes, packed, run_bytes, run_count, bytes_per_run)
        else:
            copy_runs(packed, run_bytes, run_address + offset_in_run, axes[0].stride_bytes, run_count, bytes_per_run)
        packed += run_count * bytes_per_run
        offset_in_run = 0
        indices[0] += run_count
        run_address += run_count * axes[0].stride_bytes
        for axis in range(view.axis_count):  # carry each index that has reached its length into the next axis
            if indices[axis] < axes[axis].length:
                break
            run_address += -axes[axis].length * axes[axis].stride_bytes
            indices[axis] = 0
            if axis + 1 < view.axis_count:
                indices[axis + 1] += 1
                run_address += axes[axis + 1].stride_bytes
