"""Conditions on sizes as one number, which is zero where they all hold.

    h % 2 == 0 and h >= 8    ->    (h - 2 * (h // 2)) + 8 // (h + 1)

The runtimes have only `+`, `-`, `*` and `//` on sizes in common, and they round a negative quotient
in different ways. So a number that may be negative is kept as two that are not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import sympy

from ...errors import SamePadError
from .guards import Condition, as_python

Value = Any  # an int, or whatever stands for a size in the graph that is written


class UncheckableLimit(SamePadError):
    """The error for a limit of a program that its runtime cannot be made to check."""


class _Signed(NamedTuple):
    """The number `plus - minus`, in two parts that are not negative."""

    plus: Value
    minus: Value = 0


def mismatch(conditions: Iterable[Condition], size: Callable[[sympy.Symbol], Value]) -> Value:
    """Compute from `size` a number that is zero if every condition holds, and otherwise one."""
    spelling, total = _Spelling(functools.cache(size)), 0
    for condition in conditions:
        try:
            total = _sum(total, spelling.violation(condition))
        except NotImplementedError:
            raise UncheckableLimit(
                f"the program holds only where {as_python(condition)}, which cannot be checked in "
                "integers. Export at a fixed size, or give each Dim a min and a max that ensure it."
            ) from None
    return 1 - _is_zero(total)


class _Spelling:
    def __init__(self, size: Callable[[sympy.Symbol], Value]) -> None:
        self._size = size

    def violation(self, condition: Condition) -> Value:
        """A number that is zero if the condition holds, and otherwise positive."""
        if isinstance(condition, sympy.And):
            return functools.reduce(_sum, map(self.violation, condition.args))
        if isinstance(condition, sympy.Or):
            return _is_zero(functools.reduce(_sum, map(self._holds, condition.args)))
        if isinstance(condition, sympy.Not):
            return self._holds(condition.args[0])
        if not isinstance(condition, sympy.Rel):
            raise NotImplementedError
        left, right = self.number(condition.lhs - condition.rhs)
        if condition.rel_op in (">", ">="):
            left, right = right, left
        if condition.rel_op in ("<", ">"):
            return _exceeds(left + 1, right)
        if condition.rel_op in ("<=", ">="):
            return _exceeds(left, right)
        differs = _sum(_exceeds(left, right), _exceeds(right, left))
        return differs if condition.rel_op == "==" else _is_zero(differs)

    def _holds(self, condition: Condition) -> Value:
        return _is_zero(self.violation(condition))

    def number(self, term: sympy.Expr) -> _Signed:
        if term.is_Number and term == int(term):
            return _Signed(max(int(term), 0), max(-int(term), 0))
        if term.is_Symbol:
            return _Signed(self._size(term))
        # By class name, since torch keeps its sympy functions in a private module.
        name = type(term).__name__
        if name == "Pow" and term.exp.is_Integer and term.exp > 0:
            return functools.reduce(_times, [self.number(term.base)] * int(term.exp))
        if name in _ROUNDINGS and type(term.args[0]).__name__ == "IntTrueDiv":
            return _ROUNDINGS[name](*map(self.number, term.args[0].args))
        if name not in _OPERATIONS:
            raise NotImplementedError
        return functools.reduce(_OPERATIONS[name], map(self.number, term.args))


def _is(value: Value, number: int) -> bool:
    return isinstance(value, int) and value == number


def _sum(a: Value, b: Value) -> Value:
    return b if _is(a, 0) else a if _is(b, 0) else a + b


def _product(a: Value, b: Value) -> Value:
    if _is(a, 0) or _is(b, 0):
        return 0
    return b if _is(a, 1) else a if _is(b, 1) else a * b


def _exceeds(a: Value, b: Value) -> Value:
    """Positive if `a > b`, and otherwise zero."""
    return a if _is(a, 0) or _is(b, 0) else a // (b + 1)


def _is_zero(value: Value) -> Value:
    return 1 // (value + 1)


def _plus(a: _Signed, b: _Signed) -> _Signed:
    return _Signed(_sum(a.plus, b.plus), _sum(a.minus, b.minus))


def _negated(a: _Signed) -> _Signed:
    return _Signed(a.minus, a.plus)


def _times(a: _Signed, b: _Signed) -> _Signed:
    return _Signed(
        _sum(_product(a.plus, b.plus), _product(a.minus, b.minus)),
        _sum(_product(a.plus, b.minus), _product(a.minus, b.plus)),
    )


def _nonnegative(a: _Signed, divisor: _Signed) -> tuple[Value, Value]:
    """Make `a` non-negative by adding `a.minus * divisor`, and return it with the divisor."""
    step = divisor.plus if _is(divisor.minus, 0) else divisor.plus - divisor.minus
    if not isinstance(step, int):
        step = step + _is_zero(step)  # a division by zero would end the runtime's process
    elif step < 1:
        raise NotImplementedError
    return a.plus if _is(a.minus, 0) else _sum(a.plus, _product(a.minus, step - 1)), step


def _quotient(a: _Signed, divisor: _Signed) -> _Signed:
    dividend, step = _nonnegative(a, divisor)
    return _Signed(dividend // step, a.minus)


def _remainder(a: _Signed, divisor: _Signed) -> _Signed:
    dividend, step = _nonnegative(a, divisor)
    return _Signed(dividend - step * (dividend // step))


def _ceiling(a: _Signed, divisor: _Signed) -> _Signed:
    return _negated(_quotient(_negated(a), divisor))


def _least(a: _Signed, b: _Signed) -> _Signed:
    gap = _plus(a, _negated(b))
    return _plus(b, _times(gap, _Signed(_is_zero(_exceeds(*gap)))))


def _greatest(a: _Signed, b: _Signed) -> _Signed:
    return _negated(_least(_negated(a), _negated(b)))


_OPERATIONS: dict[str, Callable[[_Signed, _Signed], _Signed]] = {
    "Add": _plus,
    "Mul": _times,
    "FloorDiv": _quotient,
    "CleanDiv": _quotient,
    "Mod": _remainder,
    "PythonMod": _remainder,
    "Min": _least,
    "Max": _greatest,
}
_ROUNDINGS = {"FloorToInt": _quotient, "CeilToInt": _ceiling}
