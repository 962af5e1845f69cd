"""The loop that builds the runs (ranges of consecutive bytes) of a derived datatype: see `mpi.datatypes.typemap`."""

from typing import cast

from shoal.kernels.cpython.cpython_api import PyLong_AsLong, PyLong_FromLong, create_triple
from shoal.kernels.layout import PyArrayObject, PyObject, StructArray, WordArray
from shoal.kernels.toolchain.declarations import entry, kernel
from shoal.mpi.native.layout import ByteRun


@kernel
def append_run(runs: StructArray[ByteRun], run_count: int, offset: int, length: int) -> int:
    """Add a run to `runs`, or extend the last one if it ends at `offset`. Return the new `run_count`."""
    if run_count and runs[run_count - 1].offset + runs[run_count - 1].length == offset:
        runs[run_count - 1].length += length
        return run_count
    runs[run_count].offset, runs[run_count].length = offset, length
    return run_count + 1


@entry
def function_repeat_runs(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(runs, extent, counts, offsets, output): write the runs of blocks of `counts` elements at `offsets` to `output`.

    `runs` and `extent` describe one element. The arrays are contiguous and of int64. `counts` has an item for each
    block, or one for all. `output` needs `count * len(runs)` rows for each block, or one row if `runs` is a single run
    of `extent` bytes. Return the lowest and the highest offset of an element, which are meaningless if every count is
    0, and the number of runs written. This needs the GIL. Python calls it as `native.get_function("repeat_runs")`.
    """
    source = cast(PyArrayObject, args[0])
    extent = PyLong_AsLong(args[1])
    counts, offsets = cast(PyArrayObject, args[2]), cast(PyArrayObject, args[3])
    runs = cast(StructArray[ByteRun], source.data)
    output = cast(StructArray[ByteRun], cast(PyArrayObject, args[4]).data)
    output_count = 0
    min_offset, max_offset = (1 << 63) - 1, 1 - (1 << 63)
    for block_index in range(offsets.shape[0]):
        count = cast(WordArray[int], counts.data)[min(block_index, counts.shape[0] - 1)]
        if not count:
            continue
        first_offset = cast(WordArray[int], offsets.data)[block_index]
        last_offset = first_offset + (count - 1) * extent
        min_offset, max_offset = min(min_offset, first_offset, last_offset), max(max_offset, first_offset, last_offset)
        if source.shape[0] == 1 and runs[0].length == extent:
            output_count = append_run(output, output_count, first_offset + runs[0].offset, count * extent)
            continue
        for index in range(count if source.shape[0] else 0):
            for run_index in range(source.shape[0]):
                offset = first_offset + index * extent + runs[run_index].offset
                output_count = append_run(output, output_count, offset, runs[run_index].length)
    return create_triple(min_offset, max_offset, PyLong_FromLong(output_count))
