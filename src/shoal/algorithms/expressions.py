"""Symbolic integers, with which a schedule (one rank's steps in a call) takes lengths and addresses as arguments.

Arithmetic on an `Expression` records a graph node, which is evaluated at each call. To branch on an `Expression`, call
`specialize`. It returns the value in the traced call (the call for which the schedule is being built), and makes the
schedule valid only for calls in which the expression has that value.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NoReturn

type Integer = int | Expression
type Operator = Callable[[int, int], int]


class ExpressionGraph:
    """The expressions of one schedule. Equal operations share a node, so `==` holds for identical formulas."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[Operator, Integer, Integer], Expression] = {}
        self.guards: dict[Expression, int] = {}
        """The value that each specialized expression must have."""


class Expression:
    """`function` applied to two `operands`, or a variable if `function` is None. `value` is from the traced call."""

    __slots__ = ("function", "graph", "operands", "value")

    def __init__(
        self, graph: ExpressionGraph, value: int, function: Operator | None = None, operands: tuple[Integer, ...] = ()
    ) -> None:
        self.graph, self.value, self.function, self.operands = graph, value, function, operands

    def __add__(self, other: Integer) -> Integer:
        return self if other == 0 else _apply_operator(operator.add, self, other)

    def __sub__(self, other: Integer) -> Integer:
        return self if other == 0 else _apply_operator(operator.sub, self, other)

    def __rsub__(self, other: int) -> Integer:
        return _apply_operator(operator.sub, other, self)

    def __mul__(self, other: Integer) -> Integer:
        if other == 0:
            return 0
        return self if other == 1 else _apply_operator(operator.mul, self, other)

    def __floordiv__(self, other: Integer) -> Integer:
        return self if other == 1 else _apply_operator(operator.floordiv, self, other)

    def __rfloordiv__(self, other: int) -> Integer:
        return _apply_operator(operator.floordiv, other, self)

    def __bool__(self) -> NoReturn:
        raise TypeError("an Expression has no truth value: call specialize() to branch on it")

    __radd__, __rmul__ = __add__, __mul__


def get_traced_value(integer: Integer) -> int:
    return integer.value if isinstance(integer, Expression) else integer


def specialize(integer: Integer) -> int:
    """Return the value of `integer` in the traced call, and restrict the schedule to calls with that value."""
    if isinstance(integer, Expression):
        integer.graph.guards[integer] = integer.value
    return get_traced_value(integer)


def is_at_most(left: Integer, right: Integer) -> Integer:
    """Return 1 if `left <= right`, and 0 otherwise."""
    return _apply_operator(operator.le, left, right)


def minimum(*integers: Integer) -> Integer:
    return reduce(lambda left, right: _apply_operator(min, left, right), dict.fromkeys(integers))


def maximum(*integers: Integer) -> Integer:
    return reduce(lambda left, right: _apply_operator(max, left, right), dict.fromkeys(integers))


def divide_rounding_up(dividend: Integer, divisor: Integer) -> Integer:
    return (dividend + (divisor - 1)) // divisor


def _apply_operator(function: Operator, left: Integer, right: Integer) -> Integer:
    value = int(function(get_traced_value(left), get_traced_value(right)))
    symbolic = left if isinstance(left, Expression) else right
    if not isinstance(symbolic, Expression):
        return value
    graph = symbolic.graph
    return graph.nodes.setdefault((function, left, right), Expression(graph, value, function, (left, right)))
