"""The structures that the NumPy frontend shares with its kernels."""

from shoal.kernels.layout import PyObject, Structure, structure


@structure
class ArrayPlanExtension(Structure):
    """The bytes appended to a plan (a cached, validated collective). The plan's `keepalive` owns the references."""

    finish_hook: PyObject  # converts the result to a scalar if the input is one, or NULL
    is_integer_sum: bool  # whether the input is an integer scalar, whose high and low 32 bits are summed separately
    # Only a scatter has these: see `numpy.row_shapes`.
    row_shape: PyObject  # the encoded `shape[1:]` of this rank's input
    row_shape_plan: PyObject  # the plan and the counts of the broadcast of the root's row shape
    row_shape_counts: PyObject
