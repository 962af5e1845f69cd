"""The structures with which Python objects are serialized and transferred. `comm.serialization` defines the format."""

from shoal.kernels.layout.python_objects import PyObject
from shoal.kernels.layout.structures import Owned, Structure, structure


@structure
class BufferTable(Structure):
    """The end of the header of an object with out-of-band buffers. It follows the pickle and the buffers' sizes."""

    pickle_bytes: int
    sender: int  # a group rank
    object_id: int  # unique among the objects of the sender's process
    terminator: int  # 0, which marks the table's presence, since no pickle ends with a zero byte


@structure
class ObjectFrame(Structure):
    """The start of a frame, a sender's fixed-size first block in an object collective. A short header follows."""

    header_bytes: int
    has_long_header: bool  # some header of this sender does not fit in its frame, so none is included
    buffer_count: int  # the maximum number of out-of-band buffers of any object of this sender


@structure
class SerializerStruct(PyObject):
    """The base of `comm.serialization.Serializer`: a reusable `pickle.Pickler`, and the functions that kernels call."""

    dump: Owned[PyObject]  # methods of the pickler
    clear_memo: Owned[PyObject]
    replace_memo: Owned[PyObject]  # assigns an empty memo, and replaces `clear_memo` after a large object
    written_chunks: Owned[PyObject]  # a list of the pickler's output
    buffers: Owned[PyObject]  # a list of the out-of-band buffers of the current object
    next_serializer: Owned["SerializerStruct"]  # serves another thread, or a nested call, while this one `is_busy`
    reduce_array: Owned[PyObject]  # the pickle reducer of NumPy arrays
    loads: Owned[PyObject]  # `pickle.loads`
    loads_keywords: Owned[PyObject]  # the tuple ("buffers",)
    is_busy: bool
    is_snapshot: bool  # whether every buffer of the current object is copied into its pickle, in-band
