"""Checking that the ranks pass the same function as the op of a reduction.

A name does not identify a function: all lambdas have the same name. Nor do different code or captured values prove that
two functions differ. So the ranks first compare a fingerprint (a hash) of the code and the captured values. If the
fingerprints differ or cannot be computed, they compare their functions' results for the same sample of the inputs.
"""

import zlib
from contextlib import suppress
from functools import partial, reduce
from itertools import islice
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from shoal.comm.user_reductions import ReductionFunction, get_function_name
from shoal.core.call import Call, CallBuilder, Steps
from shoal.core.dtypes import INT64

MAX_SAMPLE_LENGTH = 1024  # in elements of each rank's input
_MAX_VALUE_COUNT = 256  # the most values in a fingerprint. The limit also ends the traversal of a reference cycle
_NO_FINGERPRINT = -1  # marks a function that refers to too many values, or to a value of an unsupported type


def compare_functions(builder: CallBuilder, call: Call, function: ReductionFunction, x: np.ndarray) -> Steps[None]:
    """Fail the group with `CallMismatch` if the ranks' functions disagree on a sample of `x`, the input of `call`."""
    size = builder.size
    detail = f"{call.kind} of {call.dtype.name}[{x.size}] by {get_function_name(function)}"
    fingerprint = _compute_fingerprint(function)
    fingerprints = np.empty(size, np.int64)
    yield builder.all_gather(INT64, 1, (1,) * size)._replace(detail=detail), np.array(fingerprint), fingerprints
    if not x.size or (fingerprint != _NO_FINGERPRINT and set(fingerprints.tolist()) == {fingerprint}):
        return

    sample_indices = np.linspace(0, x.size - 1, min(x.size, MAX_SAMPLE_LENGTH), dtype=np.intp)
    sample = x.squeeze().flat[sample_indices]  # `flat` supports only 32 axes
    samples = np.empty((size, sample.size), x.dtype)
    yield builder.all_gather(call.dtype, sample.size, (sample.size,) * size)._replace(detail=detail), sample, samples
    result = np.asarray(reduce(lambda left, right: np.asarray(function(left, right), x.dtype), samples))
    # The ranks compare the `detail` of every call, so this barrier fails if their results differ.
    yield builder.barrier(f"{detail}, whose result for a sample has CRC {_hash_repr(result.tolist()):08x}"), None, None


def _hash_repr(value: object) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))


def _compute_fingerprint(function: ReductionFunction) -> int:
    """Return a process-independent hash of `function` and all the values that it refers to, or _NO_FINGERPRINT."""
    values: list[Any] = [function]
    descriptions: list[object] = []
    for value in values:  # a breadth-first traversal, which appends to `values`
        if isinstance(value, int):
            descriptions.append(hex(value))  # `repr` raises for an integer with too many digits
        elif isinstance(value, float | complex | str | bytes | np.generic | None):
            descriptions.append(value)
        else:
            references = _list_references(value)
            if references is None or len(values) + len(references) > _MAX_VALUE_COUNT:
                return _NO_FINGERPRINT
            descriptions.append(len(references))
            values += references
    return _hash_repr(descriptions)


def _list_references(value: Any) -> list[Any] | None:
    """Return the objects that determine the behavior of `value`, or None if its type does not expose them all."""
    match value:
        case FunctionType(__code__=code):
            references = [code.co_code, code.co_names, code.co_consts, value.__defaults__, value.__kwdefaults__]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # the cell is empty
                    references.append(cell.cell_contents)
            return references + [value.__globals__.get(name) for name in code.co_names]
        case BuiltinFunctionType():
            return [value.__name__, value.__self__]
        case ModuleType() | np.ufunc():
            return [value.__name__]
        case partial():
            return [value.func, value.args, value.keywords]
        case tuple() | list():
            return list(islice(value, _MAX_VALUE_COUNT))
        case dict():
            return list(islice(value.items(), _MAX_VALUE_COUNT))
    return None
