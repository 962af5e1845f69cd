"""`MPI.Datatype`: the predefined types, and the constructors of derived ones."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np

from shoal.mpi import constants
from shoal.mpi.attributes import AttributeMethods
from shoal.mpi.constants import ERR_ARG, ERR_COUNT, ERR_TRUNCATE, ERR_TYPE, ORDER_C
from shoal.mpi.datatypes.contents import flatten_arguments
from shoal.mpi.datatypes.darray import create_darray_typemap, sort_axes
from shoal.mpi.datatypes.memory import get_bytes_and_type_code
from shoal.mpi.datatypes.region import Region, make_region
from shoal.mpi.datatypes.typemap import TypeMap
from shoal.mpi.errors import MPIError, check_length, make_unsupported_function
from shoal.mpi.handle import MPIHandle, create_predefined_handle

_INT_MAX = 2**31 - 1
_COMBINERS_BY_NAME = {
    name.removeprefix("COMBINER_"): value for name, value in vars(constants).items() if name.startswith("COMBINER_")
}
_PREDEFINED_COMBINERS = {"NAMED", "F90_INTEGER", "F90_REAL", "F90_COMPLEX"}


@dataclass(eq=False, slots=True)
class DatatypeDefinition:
    """The state of an `MPI.Datatype`. `combiner` names the constructor that was called on `base` with `arguments`."""

    typemap: TypeMap
    combiner: str = "NAMED"
    base: "DatatypeDefinition | None" = None
    arguments: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    code: str | None = None
    """NumPy's type character, for a predefined scalar type or a duplicate of one."""
    attributes: dict[int, Any] = field(default_factory=dict)


class Datatype(AttributeMethods, MPIHandle):
    _error_class = ERR_TYPE

    def Get_size(self) -> int:
        return self._typemap.size

    def Get_extent(self) -> tuple[int, int]:
        return self._typemap.lb, self._typemap.extent

    def Get_true_extent(self) -> tuple[int, int]:
        true_lb, true_ub = self._typemap.true_bounds
        return true_lb, true_ub - true_lb

    size = property(Get_size)
    lb = property(lambda self: self._typemap.lb)
    ub = property(lambda self: self._typemap.lb + self._typemap.extent)
    extent = property(lambda self: self._typemap.extent)
    true_lb = property(lambda self: self._typemap.true_bounds[0])
    true_ub = property(lambda self: self._typemap.true_bounds[1])
    true_extent = property(lambda self: self.Get_true_extent()[1])
    combiner = property(lambda self: _COMBINERS_BY_NAME[self._checked_target.combiner])
    is_named = property(lambda self: not self._target or self._target.combiner == "NAMED")
    is_predefined = property(lambda self: not self._target or self._target.combiner in _PREDEFINED_COMBINERS)

    def Dup(self) -> Self:
        base = self._checked_target
        attributes = self._copy_attributes() if base.attributes else {}
        return self._wrap(DatatypeDefinition(base.typemap, "DUP", base, code=base.code, attributes=attributes))

    def Create_contiguous(self, count: int) -> Self:
        if (count := _parse_count("count", count)) <= _INT_MAX:
            return self._derive_type(self._typemap.repeat(count, offsets=[0]), "CONTIGUOUS", count=count)
        # The counts of MPI 3 are C ints, so mpi4py builds this struct for a larger count, and `decode` reveals it.
        block_count, remainder = divmod(count, _INT_MAX)
        members = [self.Create_vector(block_count, _INT_MAX, _INT_MAX), self.Create_contiguous(remainder)]
        return self.Create_struct([1, 1], [0, (count - remainder) * self.extent], members)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._derive_vector("VECTOR", count, blocklength, stride, self.extent)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._derive_vector("HVECTOR", count, blocklength, stride, unit_bytes=1)

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._derive_indexed("INDEXED", blocklengths, displacements, self.extent)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._derive_indexed("HINDEXED", blocklengths, displacements, unit_bytes=1)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._derive_indexed("INDEXED_BLOCK", blocklength, displacements, self.extent)

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._derive_indexed("HINDEXED_BLOCK", blocklength, displacements, unit_bytes=1)

    @classmethod
    def Create_struct(
        cls, blocklengths: Sequence[int], displacements: Sequence[int], datatypes: Sequence["Datatype"]
    ) -> Self:
        counts = _parse_counts("blocklengths", blocklengths, len(displacements), "displacement")
        offsets = convert_to_integers(displacements)
        members = [Datatype._unwrap(datatype, "each of datatypes") for datatype in datatypes]
        check_length("datatypes", members, len(offsets), "displacement")
        blocks = zip(members, counts, offsets, strict=True)
        typemap = TypeMap.from_members([member.typemap.repeat(count, [offset]) for member, count, offset in blocks])
        arguments = {"blocklengths": counts, "displacements": offsets, "datatypes": members}
        return cls._wrap(DatatypeDefinition(typemap, "STRUCT", arguments=arguments))

    def Create_subarray(
        self, sizes: Sequence[int], subsizes: Sequence[int], starts: Sequence[int], order: int = ORDER_C
    ) -> Self:
        sizes = convert_to_integers(sizes)
        subsizes = _parse_counts("subsizes", subsizes, len(sizes), "axis")
        starts = _parse_counts("starts", starts, len(sizes), "axis")
        axes = sort_axes(list(zip(sizes, subsizes, starts, strict=True)), order)
        if not axes or any(start + length > size for size, length, start in axes):
            raise MPIError(ERR_ARG, f"subsizes={subsizes} from starts={starts} is not a subarray of sizes={sizes}")
        typemap = self._typemap
        for size, length, start in axes:
            typemap = typemap.repeat(length, [start * typemap.extent]).resize(0, size * typemap.extent)
        return self._derive_type(typemap, "SUBARRAY", sizes=sizes, subsizes=subsizes, starts=starts, order=order)

    def Create_resized(self, lb: int, extent: int) -> Self:
        lb, extent = convert_to_integer(lb), convert_to_integer(extent)
        return self._derive_type(self._typemap.resize(lb, extent), "RESIZED", lb=lb, extent=extent)

    def Create_darray(
        self,
        size: int,
        rank: int,
        gsizes: Sequence[int],
        distribs: Sequence[int],
        dargs: Sequence[int],
        psizes: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        gsizes, distribs, dargs, psizes = map(convert_to_integers, (gsizes, distribs, dargs, psizes))
        arguments: dict[str, Any] = {"size": size, "rank": rank, "gsizes": gsizes, "distribs": distribs}
        arguments |= {"dargs": dargs, "psizes": psizes, "order": order}
        return self._derive_type(create_darray_typemap(self._typemap, **arguments), "DARRAY", **arguments)

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        return cls._wrap(_define_fortran_type("F90_INTEGER", r=r))

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        return cls._wrap(_define_fortran_type("F90_REAL", p=p, r=r))

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        return cls._wrap(_define_fortran_type("F90_COMPLEX", p=p, r=r))

    @classmethod
    def Get_value_index(cls, value: "Datatype", index: "Datatype") -> Self:
        """Return the predefined type of (`value`, `index`) pairs, or a null handle if there is none."""
        fields = [cls._unwrap(value, "value"), cls._unwrap(index, "index")]
        for name, *_ in map(str.split, _PAIR_TYPES.split(",")):
            if fields == [DATATYPES_BY_NAME[field_name]._target for field_name in name.rsplit("_", 1)]:
                return cls(DATATYPES_BY_NAME[name])
        return cls()

    Create_dup, Resized = Dup, Create_resized
    Pack_external = make_unsupported_function("external packing", "use Pack and Unpack")
    Unpack_external = Pack_external_size = Pack_external

    def Commit(self) -> Self:
        """Return this datatype, which needs no preparation."""
        self._typemap  # noqa: B018 (a null handle raises)
        return self

    def Get_name(self) -> str:
        return self._checked_target.name if self else "MPI_DATATYPE_NULL"

    def decode(self) -> tuple["Datatype", str, dict[str, Any]]:
        definition = self._checked_target
        if definition.combiner == "NAMED":
            return self, "NAMED", {}
        arguments = {name: value[:] if type(value) is list else value for name, value in definition.arguments.items()}
        if "datatypes" in arguments:
            arguments["datatypes"] = [*map(create_independent_handle, arguments["datatypes"])]
        return create_independent_handle(definition.base), definition.combiner, arguments

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list["Datatype"]]:
        """Return the constructor's integers, addresses, large counts (always an empty list) and datatypes."""
        base, combiner, arguments = self.decode()
        if combiner == "NAMED":
            raise MPIError(ERR_TYPE, f"{self!r} is a named datatype, so it has no constructor arguments")
        return *flatten_arguments(combiner, arguments), [], [base] if base else arguments.get("datatypes", [])

    def Get_envelope(self) -> tuple[int, int, int, int, int]:
        if self.combiner == constants.COMBINER_NAMED:
            return 0, 0, 0, 0, self.combiner
        integers, addresses, large_counts, datatypes = self.Get_contents()
        return len(integers), len(addresses), len(large_counts), len(datatypes), self.combiner

    contents, envelope = property(Get_contents), property(Get_envelope)

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        kinds = {constants.TYPECLASS_INTEGER: "i", constants.TYPECLASS_REAL: "f", constants.TYPECLASS_COMPLEX: "c"}
        if typeclass == constants.TYPECLASS_LOGICAL:
            datatype = DATATYPES_BY_NAME.get(f"LOGICAL{size}")
        else:
            datatype = DATATYPES_BY_CODE.get(f"{kinds.get(typeclass)}{size}")
        if not datatype:
            raise MPIError(ERR_ARG, f"no datatype has typeclass={typeclass} and size={size}")
        return cls(datatype)

    @classmethod
    def fromcode(cls, code: str) -> "Datatype":
        if code not in DATATYPES_BY_CODE:
            raise ValueError(f"cannot map code {code!r} to an MPI datatype")
        return DATATYPES_BY_CODE[code]

    def tocode(self) -> str:
        if not (self and self._checked_target.code):
            raise ValueError(f"cannot map {self!r} to a type code")
        return self._checked_target.code

    typechar = property(lambda self: (self._checked_target.code or "V") if self else "")

    @property
    def typestr(self) -> str:
        if not self:
            return ""
        if not self._checked_target.code:
            return f"V{self.extent}"
        dtype, _ = self._typemap.signature[0]
        return dtype.str[1:]  # without the byte order

    def Pack_size(self, count: int, comm: Any) -> int:
        return _parse_count("count", count) * self.size

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any) -> int:
        region = self._make_full_region(inbuf, writable=False)
        _slice_buffer(outbuf, position, region.nbytes, writable=True)[:] = region.pack()
        return position + region.nbytes

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any) -> int:
        region = self._make_full_region(outbuf, writable=True)
        region.unpack(_slice_buffer(inbuf, position, region.nbytes, writable=False))
        return position + region.nbytes

    @property
    def _typemap(self) -> TypeMap:
        return (self._target or self._checked_target).typemap

    def _derive_type(self, typemap: TypeMap, combiner: str, **arguments: Any) -> Self:
        return self._wrap(DatatypeDefinition(typemap, combiner, self._checked_target, arguments))

    def _derive_vector(self, combiner: str, count: int, blocklength: int, stride: int, unit_bytes: int) -> Self:
        count, blocklength = _parse_count("count", count), _parse_count("blocklength", blocklength)
        stride = convert_to_integer(stride)
        typemap = self._typemap.repeat(blocklength, np.arange(count) * (stride * unit_bytes))
        return self._derive_type(typemap, combiner, count=count, blocklength=blocklength, stride=stride)

    def _derive_indexed(self, combiner: str, lengths: Any, displacements: Sequence[int], unit_bytes: int) -> Self:
        if combiner.endswith("_BLOCK"):
            parameter, lengths = "blocklength", _parse_count("blocklength", lengths)
        else:
            parameter = "blocklengths"
            lengths = _parse_counts(parameter, lengths, len(displacements), "displacement")
        displacements = convert_to_integers(displacements)
        typemap = self._typemap.repeat(lengths, np.array(displacements, np.int64) * unit_bytes)
        return self._derive_type(typemap, combiner, **{parameter: lengths}, displacements=displacements)

    def _make_full_region(self, buf: Any, writable: bool) -> Region:
        """Return the region of as many elements as fit in `buf`."""
        memory, _ = get_bytes_and_type_code(buf, writable)
        return make_region(memory, 0, len(memory) // self.extent if self.extent > 0 else 0, self._typemap)

    def _release_target(self, target: DatatypeDefinition) -> None:
        if target.attributes:
            self._delete_attributes()

    def __reduce__(self) -> str | tuple[Any, ...]:
        return super().__reduce__() if self.is_named else (_rebuild_datatype, self.decode())


def create_independent_handle(definition: DatatypeDefinition | None) -> Datatype:
    """Return a datatype like `definition` whose `Free` does not delete the attributes of `definition`."""
    if not definition or definition.combiner in _PREDEFINED_COMBINERS:
        return Datatype._wrap(definition)
    return Datatype._wrap(replace(definition, attributes={}))


def _rebuild_datatype(base: Datatype, combiner: str, arguments: dict[str, Any]) -> Datatype:
    return getattr(base, f"Create_{combiner.lower()}")(**arguments)


@cache
def _define_fortran_type(combiner: str, r: int, p: int | None = None) -> DatatypeDefinition:
    """Define the smallest type with the decimal exponent range `r`, and `p` decimal digits if it is not an integer."""
    for code in {"F90_INTEGER": "bhiq", "F90_REAL": "fdg", "F90_COMPLEX": "FDG"}[combiner]:
        if p is None:
            is_sufficient = r <= np.log10(np.iinfo(code).max)
        else:
            is_sufficient = p <= np.finfo(code).precision and r <= -np.log10(np.finfo(code).smallest_normal)
        if is_sufficient:
            arguments = {"r": r} if p is None else {"p": p, "r": r}
            return DatatypeDefinition(TypeMap.from_dtype(np.dtype(code)), combiner, arguments=arguments, code=code)
    raise MPIError(ERR_ARG, f"no {combiner} datatype has the precision p={p} and the exponent range r={r}")


def convert_to_integer(value: Any) -> int:
    """Return the value of an integer, or of a float without a fraction, which mpi4py accepts for a scalar parameter."""
    return int(value) if isinstance(value, (float, np.floating)) and value.is_integer() else operator.index(value)


def convert_to_sequence(values: Any) -> Any:
    """Return `values`, or `[values[0], values[1], ...]` for a dictionary, because mpi4py indexes such an argument."""
    return [values[index] for index in range(len(values))] if isinstance(values, dict) else values


def convert_to_integers(values: Iterable[Any]) -> list[int]:
    return list(map(operator.index, convert_to_sequence(values)))


def _parse_count(parameter: str, count: int) -> int:
    if (count := convert_to_integer(count)) < 0:
        raise MPIError(ERR_COUNT, f"{parameter} must not be negative, but has the value {count}")
    return count


def _parse_counts(parameter: str, counts: Sequence[int], expected_length: int, item_name: str) -> list[int]:
    check_length(parameter, counts, expected_length, item_name)
    counts = convert_to_integers(counts)
    _parse_count(parameter, min(counts, default=0))
    return counts


def _slice_buffer(buf: Any, position: int, nbytes: int, writable: bool) -> np.ndarray:
    memory, _ = get_bytes_and_type_code(buf, writable)
    if not 0 <= position <= len(memory) - nbytes:
        raise MPIError(ERR_TRUNCATE, f"{nbytes} bytes at position={position} exceed a buffer of {len(memory)} bytes")
    return memory[position : position + nbytes]


# Each entry is a predefined type's name, its NumPy type code and its aliases.
_SCALAR_TYPES = """
    BYTE B, PACKED B, CHAR c, WCHAR U1, AINT p, OFFSET q, COUNT q, C_BOOL ? BOOL, CXX_BOOL ?,
    SIGNED_CHAR b, SHORT h SIGNED_SHORT, INT i SIGNED_INT, LONG l SIGNED_LONG, LONG_LONG q SIGNED_LONG_LONG,
    UNSIGNED_CHAR B, UNSIGNED_SHORT H, UNSIGNED I UNSIGNED_INT, UNSIGNED_LONG L, UNSIGNED_LONG_LONG Q,
    FLOAT16_T e, FLOAT f FLOAT32_T, DOUBLE d FLOAT64_T, LONG_DOUBLE g,
    INT8_T i1 SINT8_T, INT16_T i2 SINT16_T, INT32_T i4 SINT32_T, INT64_T i8 SINT64_T,
    UINT8_T u1, UINT16_T u2, UINT32_T u4, UINT64_T u8,
    C_FLOAT_COMPLEX F C_COMPLEX, C_DOUBLE_COMPLEX D, C_LONG_DOUBLE_COMPLEX G,
    CXX_FLOAT_COMPLEX F, CXX_DOUBLE_COMPLEX D, CXX_LONG_DOUBLE_COMPLEX G,
    CHARACTER c, LOGICAL i F_BOOL, INTEGER i F_INT, REAL f F_FLOAT, DOUBLE_PRECISION d F_DOUBLE,
    COMPLEX F F_COMPLEX F_FLOAT_COMPLEX, DOUBLE_COMPLEX D F_DOUBLE_COMPLEX,
    LOGICAL1 ?, LOGICAL2 i2, LOGICAL4 i4, LOGICAL8 i8, INTEGER1 i1, INTEGER2 i2, INTEGER4 i4, INTEGER8 i8,
    REAL2 f2, REAL4 f4, REAL8 f8, COMPLEX8 c8, COMPLEX16 c16
"""
# The (value, index) pair types of MINLOC and MAXLOC, as in `_SCALAR_TYPES`. The type code is the value's.
_PAIR_TYPES = "SHORT_INT h, INT_INT i TWOINT, LONG_INT l, FLOAT_INT f, DOUBLE_INT d, LONG_DOUBLE_INT g"
# As in mpi4py, a type that the platform lacks is null.
_NULL_TYPES = ("DATATYPE_NULL", "BFLOAT16_T", "LOGICAL16", "INTEGER16", "REAL16", "COMPLEX4", "COMPLEX32")


def _create_predefined_datatypes() -> dict[str, Datatype]:
    datatypes = {name: create_predefined_handle(name, Datatype) for name in _NULL_TYPES}
    for table in (_SCALAR_TYPES, _PAIR_TYPES):
        for name, code, *aliases in map(str.split, table.split(",")):
            dtype = np.dtype([("value", code), ("index", "i")], align=True) if table is _PAIR_TYPES else np.dtype(code)
            type_code = None if dtype.names else dtype.char
            standard_name = "2INT" if name == "INT_INT" else name
            definition = DatatypeDefinition(TypeMap.from_dtype(dtype), name=f"MPI_{standard_name}", code=type_code)
            datatypes |= dict.fromkeys([name, *aliases], create_predefined_handle(name, Datatype, definition))
    return datatypes


DATATYPES_BY_NAME = _create_predefined_datatypes()
BYTE, DATATYPE_NULL = DATATYPES_BY_NAME["BYTE"], DATATYPES_BY_NAME["DATATYPE_NULL"]

# Each entry is a predefined type's name, and the type codes of NumPy, `struct` and `array` that map to it.
_TYPE_CODES = """
    C_BOOL ? b1, SIGNED_CHAR b, SHORT h, INT i, LONG l, LONG_LONG q, COUNT n, AINT p,
    UNSIGNED_CHAR B, UNSIGNED_SHORT H, UNSIGNED I, UNSIGNED_LONG L N P, UNSIGNED_LONG_LONG Q,
    FLOAT16_T e f2, FLOAT f f4, DOUBLE d f8, LONG_DOUBLE g f16,
    C_FLOAT_COMPLEX F Zf c8, C_DOUBLE_COMPLEX D Zd c16, C_LONG_DOUBLE_COMPLEX G Zg c32,
    INT8_T i1, INT16_T i2, INT32_T i4, INT64_T i8 M M8 m m8, UINT8_T u1, UINT16_T u2 u 1u, UINT32_T u4, UINT64_T u8,
    CHAR c a S S1 s 1s, WCHAR U U1 w 1w
"""
DATATYPES_BY_CODE = {
    code: DATATYPES_BY_NAME[name] for name, *codes in map(str.split, _TYPE_CODES.split(",")) for code in codes
}


def get_type_code(datatype: Datatype) -> str | None:
    """Return NumPy's type character for `datatype`, or None. `mpi4py.util.dtlib` imports this as `_typecode`."""
    return datatype._checked_target.code if datatype else None


def get_alignment(datatype: Datatype) -> int | None:
    """Return the alignment of a predefined `datatype`, or None. `mpi4py.util.dtlib` imports this as `_typealign`."""
    return datatype._typemap.alignment if datatype and datatype.is_predefined else None
