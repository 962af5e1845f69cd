"""The structures of the MPI frontend's compiled code. The decoder is the part that parses buffer specifications."""

from shoal.kernels.layout import Address, Embedded, Int32, PyArrayObject, PyObject, Structure, structure

MAX_TAG = 2**31 - 1


@structure
class SpecFields(Structure):
    """The fields of a buffer specification, as borrowed references. An omitted or None field is NULL."""

    memory: PyObject
    counts: PyObject
    displacements: PyObject
    datatype: PyObject  # an MPI.Datatype, a type code, or the specification itself if that is None or MPI.IN_PLACE
    exported_array: PyObject  # owned: the byte array that replaces a `memory` other than ndarray or bytes, or NULL
    view: PyObject  # owned: the decoder's strided view of `memory`, or NULL


@structure
class SpecFormat(Structure):
    """The layout of a buffer specification's datatype. Python computes it, because the decoder reads no datatype."""

    element_bytes: int  # the size of a contiguous datatype, and otherwise 0
    accepts_count_list: bool  # the buffer belongs to a call such as Alltoallv, and has a block for each rank
    # For a strided datatype: an array whose first axis has the extent as its stride and whose other axes span one
    # element, and the start and end offsets of that element. The cached plan keeps the array alive.
    strided_template: PyArrayObject
    strided_start_offset: int
    strided_end_offset: int


@structure
class SpecPlanExtension(Structure):
    """The buffer formats of a plan (a cached, validated call). A point-to-point call's one buffer is `source`."""

    source: Embedded[SpecFormat]
    target: Embedded[SpecFormat]
    status_type: PyObject  # the class MPI.Status in a point-to-point plan, and otherwise NULL
    is_in_place: bool  # the send buffer is MPI.IN_PLACE


@structure
class ByteRun(Structure):
    """A range of consecutive bytes: a row of `TypeMap.runs` or of `ByteRanges.table`."""

    offset: int
    length: int


@structure
class FileTransfer(Structure):
    """A read or a write in progress. A read may fetch several ranges and the gaps between them ("data sieving")."""

    function: Address  # pread or pwrite
    descriptor: int
    sieve: Address  # the sieving buffer: `sieve_bytes`, plus one cache line of padding for alignment
    sieve_bytes: int  # 0 for a write
    max_sieved_distance_bytes: int  # ranges are read together only if their starts are closer than this
    error_number: int


@structure
class ErrorNumber(Structure):
    """C's `errno`."""

    value: Int32
