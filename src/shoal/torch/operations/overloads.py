"""Normalization of the overloads of `ProcessGroup`'s methods, such as `group.broadcast(tensor, root)`."""

from typing import Any

from torch import Tensor

_OPTION_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
"""The parameters that may be passed instead of an options object, in positional order, and their fields in it."""


class MethodSignature:
    """The parameters of a method. Normalized, its arguments are the operands, then an `options_type` instance.

    For a send or a receive, that instance is the `int` tag. `nesting_depths` maps each operand's name, a prefix of its
    keyword in every overload, to the list nesting depth of its tensors.
    """

    def __init__(self, options_type: type, nesting_depths: dict[str, int]) -> None:
        self.options_type = options_type
        self.is_collective = options_type is not int
        self.has_tensors = bool(nesting_depths)  # False only for a barrier
        self.nesting_depths = nesting_depths if self.is_collective else nesting_depths | {"tag": 0}
        self.option_names = [name for name, field in _OPTION_FIELDS.items() if hasattr(options_type, field)]

    def normalize_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if not (args or self.has_tensors) and len(kwargs) == 1 and kwargs.get("opts"):
            return (kwargs["opts"],)  # a shortcut for the call that `dist.barrier` makes
        names = [*self.nesting_depths, *self.option_names]
        if len(args) > len(names):
            raise TypeError(f"got {len(args)} positional arguments, expected at most {len(names)}: {', '.join(names)}")
        arguments = dict(zip(names, args, strict=False))
        if self.is_collective and hasattr(arguments.get(self.option_names[0]), "asyncOp"):
            arguments["opts"] = arguments.pop(self.option_names[0])  # an options object follows the operands
        for keyword, value in kwargs.items():
            # The longest prefix wins: "output_tensors" matches "output", but "output_split_sizes" matches itself.
            name = max((name for name in (*names, "opts") if keyword.startswith(name)), key=len, default=None)
            if name is None or name in arguments:
                raise TypeError(f"unexpected argument {keyword}: this call takes {', '.join(names)}, once each")
            arguments[name] = value
        if missing_names := [name for name in self.nesting_depths if name not in arguments]:
            raise TypeError(f"missing argument {missing_names[0]}")
        operands = tuple(_wrap_in_list(arguments[name], depth) for name, depth in self.nesting_depths.items())
        if not self.is_collective:
            return operands
        options = arguments.get("opts") or self.options_type()
        for name in self.option_names:
            if arguments.get(name) is not None:
                setattr(options, _OPTION_FIELDS[name], arguments[name])
        return *operands, options


def _wrap_in_list(operand: Any, depth: int) -> Any:
    """Add the outer list that an overload omits, so that `depth` lists enclose the tensors of `operand`."""
    if depth == 1 and isinstance(operand, Tensor):
        return [operand]
    if depth == 2 and len(operand) and isinstance(operand[0], Tensor):
        return [operand]
    return operand
