"""Numba support for pointers in kernels (compiled functions): an int64 whose attributes and items access memory.

Numba converts freely between pointers and integers. Only mypy rejects a value of the wrong type.
"""

import ctypes
import inspect
import operator
from functools import cache
from typing import Annotated, Any, ForwardRef, NamedTuple, TypeVar, cast, get_args, get_origin

from llvmlite import ir
from numba import types
from numba.core import ir as numba_ir
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.datamodel.models import PrimitiveModel
from numba.core.typeconv import Conversion
from numba.core.typing import templates
from numba.extending import (
    lower_builtin,
    lower_cast,
    lower_getattr_generic,
    lower_setattr_generic,
    register_model,
    type_callable,
    typeof_impl,
)

from shoal.kernels.layout import Address, Embedded, Nanoseconds, Owned, StatusCode, StructArray, Structure, WordArray
from shoal.kernels.layout.structures import STRUCTURES, get_c_type, get_offset

I8, I64 = ir.IntType(8), ir.IntType(64)


class Pointer(types.Type):
    """A pointer to the structure class `target`, or to an array of class `container` with items of type `target`."""

    def __init__(self, target: Any, container: type | None = None) -> None:
        self.target, self.container = target, container
        super().__init__(f"{container.__name__}[{target}]" if container else target.__name__)

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.promote if other == types.int64 or isinstance(other, Pointer) else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Integer | types.Boolean) else None

    def unify(self, context: Any, other: Any) -> Any:
        """Return the type of a variable that holds both types: `self` if `other` is an integer, such as NULL."""
        if not isinstance(other, Pointer):
            return self
        if self.container and self.container is other.container:
            return Pointer(context.unify_pairs(self.target, other.target), self.container)
        if self.container or other.container:
            return Pointer(Structure)
        return Pointer(next(base for base in self.target.__mro__ if issubclass(other.target, base)))


@register_model(Pointer)
class _PointerModel(PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, I64)


@lower_cast(Pointer, Pointer)
@lower_cast(Pointer, types.Integer)
@lower_cast(types.Integer, Pointer)
@lower_cast(types.Boolean, Pointer)
def _convert_word(context: Any, builder: ir.IRBuilder, source_type: Any, target_type: Any, value: ir.Value) -> ir.Value:
    return value if isinstance(source_type, Pointer) else context.cast(builder, value, source_type, types.int64)


type_callable(bool)(lambda _: lambda value: types.boolean(types.int64) if isinstance(value, Pointer) else None)


def get_numba_type(annotation: Any) -> Any:
    """Return the Numba type for the annotation of a parameter, a result or a field."""
    origin = get_origin(annotation)
    if origin in (Owned, Embedded, Annotated):
        return get_numba_type(get_args(annotation)[0])
    if origin in (WordArray, StructArray):
        return Pointer(get_numba_type(get_args(annotation)[0]), origin)
    if isinstance(annotation, TypeVar):
        return get_numba_type(annotation.__bound__)
    if isinstance(annotation, ForwardRef):
        return get_numba_type(annotation.__forward_arg__)
    if isinstance(annotation, str):
        return Pointer(STRUCTURES[annotation])
    if isinstance(annotation, type) and issubclass(annotation, Structure):
        return Pointer(annotation)
    return types.void if annotation is None else types.int64


# Fields. The attribute "&name" is the address of the field "name".


class _Field(NamedTuple):
    offset: int
    c_type: Any
    numba_type: Any


@cache
def _get_fields(structure: type[Structure]) -> dict[str, _Field]:
    fields = {}
    for cls in structure.__mro__:
        for name, annotation in inspect.get_annotations(cls).items():
            c_type = get_c_type(annotation)
            fields[name] = _Field(get_offset(cls, name), c_type, get_numba_type(annotation))
            # An array field evaluates to its address, so "&name" is declared as an array of one item.
            fields[f"&{name}"] = fields[name]._replace(c_type=c_type * 1, numba_type=types.int64)
    return fields


def _emit_field_pointer(builder: ir.IRBuilder, base: ir.Value, field: _Field) -> ir.Value:
    address = builder.gep(builder.inttoptr(base, I8.as_pointer()), [I64(field.offset)])
    return builder.bitcast(address, ir.IntType(min(64, 8 * ctypes.sizeof(field.c_type))).as_pointer())


@templates.infer_getattr
class _FieldTemplate(templates.AttributeTemplate):
    key = Pointer

    def generic_resolve(self, pointer: Pointer, name: str) -> Any:
        field = None if pointer.container else _get_fields(pointer.target).get(name)
        return field and field.numba_type


@lower_getattr_generic(Pointer)
def _load_field(context: Any, builder: ir.IRBuilder, pointer: Pointer, base: ir.Value, name: str) -> ir.Value:
    field = _get_fields(pointer.target)[name]
    address = _emit_field_pointer(builder, base, field)
    if issubclass(field.c_type, Structure | ctypes.Array):
        return builder.ptrtoint(address, I64)
    is_signed = field.c_type(-1).value < 0
    return (builder.sext if is_signed else builder.zext)(builder.load(address), I64)


@lower_setattr_generic(Pointer)
def _store_field(context: Any, builder: ir.IRBuilder, signature: Any, args: Any, name: str) -> None:
    address = _emit_field_pointer(builder, args[0], _get_fields(signature.args[0].target)[name])
    value = context.cast(builder, args[1], signature.args[1], types.int64)
    builder.store(builder.trunc(value, address.type.pointee), address)


# Items. Indexing an array class itself, as in `cast(WordArray[int], address)`, returns the type of such an array.

_ARRAY_CLASSES = {types.Opaque(cls.__name__): cls for cls in (WordArray, StructArray)}


def _emit_item_pointer(builder: ir.IRBuilder, array: Pointer, base: ir.Value, index: ir.Value) -> ir.Value:
    item_type = I64 if array.container is WordArray else ir.ArrayType(I8, ctypes.sizeof(array.target.target))
    return builder.gep(builder.inttoptr(base, item_type.as_pointer()), [index])


@type_callable(operator.getitem)
def _type_item(context: Any) -> Any:
    def get_type(array: Any, index: Any) -> Any:
        if array in _ARRAY_CLASSES:
            return types.TypeRef(Pointer(getattr(index, "instance_type", types.int64), _ARRAY_CLASSES[array]))
        return array.target(array, types.int64) if isinstance(array, Pointer) and array.container else None

    return get_type


@type_callable(operator.setitem)
def _type_item_assignment(context: Any) -> Any:
    def get_type(array: Any, index: Any, value: Any) -> Any:
        is_word_array = isinstance(array, Pointer) and array.container is WordArray
        return types.void(array, types.int64, types.int64) if is_word_array else None

    return get_type


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _load_item(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    address = _emit_item_pointer(builder, signature.args[0], *args)
    return builder.load(address) if signature.args[0].container is WordArray else builder.ptrtoint(address, I64)


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Integer)
def _store_item(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    builder.store(args[2], _emit_item_pointer(builder, signature.args[0], args[0], args[1]))


lower_builtin(operator.getitem, types.Opaque, types.Any)(lambda context, *_: context.get_dummy_value())

# Casts.

for _numba_type, _cls in _ARRAY_CLASSES.items():
    templates.infer_global(_cls, _numba_type)
for _word_class in (Address, Nanoseconds, StatusCode):
    templates.infer_global(_word_class, types.NumberClass(types.int64))
typeof_impl.register(type(Structure))(lambda cls, _: types.TypeRef(Pointer(cls)))
type_callable(cast)(lambda _: lambda cls, value: getattr(cls, "instance_type", types.int64)(cls, types.int64))
lower_builtin(cast, types.Any, types.Integer)(lambda _context, _builder, _signature, args: args[1])

# Addresses of fields and items.


def get_address(field_or_item: object) -> Address:
    """In a kernel, return the address of `pointer.field` or of `array[index]`, as C's `&` does."""
    raise TypeError("get_address can be called only in a kernel")


type_callable(get_address)(lambda _: lambda array, index: types.int64(array, types.int64))


@lower_builtin(get_address, Pointer, types.Integer)
def _compute_item_address(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return builder.ptrtoint(_emit_item_pointer(builder, signature.args[0], *args), I64)


@register_pass(mutates_CFG=False, analysis_only=False)
class ResolveAddresses(FunctionPass):
    """Rewrite `get_address(p.field)` as `Address(p.&field)`, and `get_address(a[i])` as `get_address(a, i)`."""

    _name = "shoal_resolve_addresses"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            definitions = {assignment.target.name: assignment.value for assignment in block.find_insts(numba_ir.Assign)}
            for call in block.find_exprs("call"):
                callee = definitions.get(call.func.name)
                if isinstance(callee, numba_ir.Global) and callee.value is get_address:
                    operand = definitions[call.args[0].name]
                    if operand.op == "getattr":
                        callee.value, operand.attr = Address, f"&{operand.attr}"
                    else:
                        call.args = [operand.value, operand.index]
        return True
