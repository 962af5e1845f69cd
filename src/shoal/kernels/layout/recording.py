"""The structures of `--record` and `--check-finite`. `RecordEntry` is a file format (docs/comparing.md)."""

from shoal.kernels.layout.python_objects import PyObject
from shoal.kernels.layout.structures import Owned, Structure, structure
from shoal.kernels.layout.value_types import Address, Int32, Nanoseconds, StructArray, UInt32

MAX_BLOCK_COUNT = 64  # an input is divided into at most this many blocks, each with its own digest (hash)
MIN_BLOCK_BYTES = 2048  # so that a small call needs one digest
CHECKSUM_MULTIPLIER = 0x2545F4914F6CDD1D
DESCRIPTOR_CACHE_LENGTH = 1024
# CachedDescriptor.mode. MAYBE_PICKLE is for a byte tensor, which may be a pickle from torch's object collectives.
NOT_RECORDED, RAW_BYTES, MAYBE_PICKLE, OBJECTS = range(4)


@structure
class RecordEntry(Structure):
    """One call of one rank."""

    descriptor_index: UInt32  # of the description of the call's arguments, in the metadata file
    stored_digest_count: UInt32  # in the file of block digests: 0 if the input has only one block
    peer: Int32  # of a message: the group rank at its other end
    counts_digest: UInt32  # of the per-rank element counts, if each rank is sent different data
    call_index: int  # of a collective in its group, or of a receive among the messages that its process has posted
    time_ns: Nanoseconds  # since the Unix epoch
    tag: int
    element_count: int
    digest: int  # the sum of the blocks' digests
    minimum_bits: int  # of the smallest finite floating-point value
    maximum_bits: int
    non_finite_count: int
    checksum: int  # of the preceding words, and written last


@structure
class CachedDescriptor(Structure):
    """How to record the calls that have the same arguments, group and call site. `key` is a hash of those three."""

    key: int
    descriptor_index: int
    mode: int
    itemsize: int
    min_block_length: int  # the number of elements in MIN_BLOCK_BYTES
    float_bytes: int  # the size of each floating-point value in the input, or 0 if it has none
    non_finite_bits: int  # values whose bits are at least this, without the sign, are not finite


@structure
class InputRecorderStruct(PyObject):
    """The base of `recording.recorder.InputRecorder`. Each pair of addresses bounds the free part of a mapped file."""

    keepalives: Owned[PyObject]  # a dict from an index in `descriptors` to the objects whose addresses form its key
    hash_function: Address  # of `XXH3_64bits_withSeed`
    descriptors: StructArray[CachedDescriptor]  # a direct-mapped cache
    is_writing: bool
    checks_finite: bool
    epoch_offset_ns: Nanoseconds  # from the monotonic clock to the Unix epoch
    entry_address: Address
    entry_end_address: Address
    digest_address: Address
    digest_end_address: Address
