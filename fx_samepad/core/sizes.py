"""The prover: abstract integers `a*q + b` that split into cases until a question is decided.

A case gives each variable an arithmetic progression. A floor that the case does not decide
splits it by residue, and a comparison splits it at the crossing point. The cases of one
exploration always cover every size, so what holds in all of them is proved.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple, TypeVar

from .expr import Expr, Var

CASE_BUDGET = 4096
_MOST_SPLITS = 64  # of one size in one case

T = TypeVar("T")
Number = int | Fraction


class Unprovable(Exception):
    """The proof cannot go on. The message says why, in words for the user."""


class Undecidable(Unprovable):
    """This one question has no answer in terms of residues and intervals."""


class Progression(NamedTuple):
    """`start + step*q` for `0 <= q < length`; endless when `length` is None."""

    start: int
    step: int
    length: int | None

    def by_residue(self, modulus: int) -> list[Progression]:
        parts = modulus if self.length is None else min(modulus, self.length)
        if parts > CASE_BUDGET:
            raise _over_budget()
        return [
            Progression(
                self.start + self.step * i,
                self.step * modulus,
                None if self.length is None else -((i - self.length) // modulus),
            )
            for i in range(parts)
        ]

    def cut(self, head: int) -> list[Progression]:
        rest = None if self.length is None else self.length - head
        return [
            Progression(self.start + self.step * head, self.step, rest),
            Progression(self.start, self.step, head),
        ]

    def member(self, index: int) -> int:
        """The member at `index`, or the last one."""
        last = index if self.length is None else self.length - 1
        return self.start + self.step * min(index, last)


Region = Mapping[Var, Progression]


def span(region: Region, var: Var) -> Progression:
    """The values that `var` takes in `region`."""
    known = region.get(var)
    if known is not None:
        return known
    return Progression(var.low, 1, None if var.high is None else var.high - var.low + 1)


def at_least(region: Region, least: Mapping[Var, int]) -> Region | None:
    """The part of `region` in which no size is below its least; None if there is none."""
    narrowed = dict(region)
    for var, lowest in least.items():
        values = span(region, var)
        head = max(0, -((values.start - lowest) // values.step))
        if values.length is not None and head >= values.length:
            return None
        narrowed[var] = values.cut(head)[0]
    return narrowed


def explore(region: Region | None = None, budget: int = CASE_BUDGET) -> Iterator[Case]:
    """Yield cases until they cover `region`. Asking a case a question may queue more."""
    cases = [dict(region or {})]
    for ranges in cases:
        yield Case(ranges, cases, budget)


def always_holds(*claims: object) -> bool:
    """Whether the claims are proved true at every size."""
    try:
        return all(case.truth(claim) for claim in claims for case in explore())
    except Unprovable:
        return False


def only_value(value: object, where: object = True) -> Number | None:
    """The number that `value` is at every size for which `where` holds, if it is proved one."""
    found = set()
    try:
        for case in explore():
            if case.truth(where):
                found.add(case.constant(value))
            if len(found) > 1:
                return None
    except Unprovable:
        return None
    return found.pop() if found else None


def _over_budget(budget: int = CASE_BUDGET) -> Unprovable:
    return Unprovable(f"its proof needs more than {budget} cases")


class _Split(Exception):
    def __init__(self, var: Var, parts: list[Progression]) -> None:
        self.var, self.parts = var, parts


class _Affine(NamedTuple):
    offset: Number
    slopes: dict[Var, Number]

    def scaled(self, factor: Number) -> _Affine:
        slopes = {var: slope * factor for var, slope in self.slopes.items()} if factor else {}
        return _Affine(self.offset * factor, slopes)

    def plus(self, other: _Affine, sign: int = 1) -> _Affine:
        slopes = dict(self.slopes)
        for var, slope in other.slopes.items():
            slopes[var] = slopes.get(var, 0) + sign * slope
        return _Affine(self.offset + sign * other.offset, {v: s for v, s in slopes.items() if s})

    def denominator(self) -> int:
        return math.lcm(self.offset.denominator, *(s.denominator for s in self.slopes.values()))

    def exact_as_float(self) -> bool:
        return self.denominator().bit_count() == 1


def _number(value: Number) -> _Affine:
    return _Affine(value, {})


class Case:
    """One region of sizes. It narrows itself, and queues the rest, when a question needs that."""

    def __init__(
        self,
        region: dict[Var, Progression],
        queue: list[dict[Var, Progression]],
        budget: int = CASE_BUDGET,
    ) -> None:
        self.region = region
        self._queue, self._budget = queue, budget
        self._splits: Counter[Var] = Counter()
        self._memo: dict[int, tuple[Expr, _Affine]] = {}

    def truth(self, value: object) -> bool:
        return self._answer(lambda: self._nonzero(self._evaluate(value)))

    def constant(self, value: object) -> Number:
        """The one number that `value` is throughout this case."""
        number = self._answer(lambda: self._pin(self._evaluate(value)))
        return int(number) if number.denominator == 1 else number

    def _answer(self, question: Callable[[], T]) -> T:
        while True:
            try:
                return question()
            except _Split as split:
                first, *others = split.parts
                self._splits[split.var] += 1
                if self._splits[split.var] > _MOST_SPLITS:
                    raise Unprovable("it loops over a size") from None
                if len(self._queue) + len(others) > self._budget:
                    raise _over_budget(self._budget) from None
                self._queue.extend({**self.region, split.var: part} for part in others)
                self.region[split.var] = first
                self._memo.clear()

    def _evaluate(self, value: object) -> _Affine:
        if isinstance(value, int | Fraction):
            return _number(value)
        if isinstance(value, float) and math.isfinite(value):
            return _number(Fraction(value))
        if isinstance(value, Var) and value.dim != "value":
            start, step, length = span(self.region, value)
            return _Affine(start, {} if length == 1 else {value: step})
        if not isinstance(value, Expr) or value.op not in _RULES:
            raise Undecidable("it depends on something other than sizes")
        if id(value) not in self._memo:
            operands = [self._evaluate(arg) for arg in value.args]
            self._memo[id(value)] = value, _RULES[value.op](self, *operands)
        return self._memo[id(value)][1]

    def _bounds(self, x: _Affine) -> tuple[Number | float, Number | float]:
        reaches: list[Number | float] = []
        for var, slope in x.slopes.items():
            length = span(self.region, var).length
            reaches.append(slope * (math.inf if length is None else length - 1))
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return x.offset + low, x.offset + high

    def _pin(self, x: _Affine) -> Number:
        if not x.slopes:
            return x.offset
        if any(span(self.region, var).length is None for var in x.slopes):
            raise Undecidable("it grows with the input size instead of repeating")
        var = next(iter(x.slopes))
        values = span(self.region, var)
        raise _Split(var, values.by_residue(values.length or 1))

    def _positive(self, x: _Affine) -> bool:
        low, high = self._bounds(x)
        if low > 0 or high <= 0:
            return low > 0
        if len(x.slopes) > 1:
            raise Undecidable("it compares one size with another")
        ((var, slope),) = x.slopes.items()
        crossing = Fraction(-x.offset) / slope
        head = math.floor(crossing) + 1 if slope > 0 else math.ceil(crossing)
        raise _Split(var, span(self.region, var).cut(head))

    def _nonzero(self, x: _Affine) -> bool:
        if not x.slopes:
            return x.offset != 0
        return self._positive(x) or self._positive(x.scaled(-1))

    def _floor(self, x: _Affine) -> _Affine:
        for var, slope in x.slopes.items():
            if slope.denominator != 1:
                raise _Split(var, span(self.region, var).by_residue(slope.denominator))
        return _Affine(math.floor(x.offset), {var: int(s) for var, s in x.slopes.items()})

    def _ceil(self, x: _Affine) -> _Affine:
        return self._floor(x.scaled(-1)).scaled(-1)

    def _round(self, x: _Affine) -> _Affine:
        shifted = x.plus(_number(Fraction(1, 2)))
        nearest = self._floor(shifted)
        if self._nonzero(shifted.plus(nearest, -1)):
            return nearest
        return self._floor(nearest.scaled(Fraction(1, 2))).scaled(2)  # ties go to even

    def _add(self, x: _Affine, y: _Affine, sign: int = 1) -> _Affine:
        if x.denominator() != 1 and y.denominator() != 1:
            self._require_exact(x, y)
        return x.plus(y, sign)

    def _multiply(self, x: _Affine, y: _Affine) -> _Affine:
        self._require_exact(x, y)
        if not x.slopes:
            return y.scaled(x.offset)
        return x.scaled(self._pin(y))

    def _divide(self, x: _Affine, y: _Affine) -> _Affine:
        self._require_exact(x, y)
        divisor = self._pin(y)
        if divisor == 0:
            raise Undecidable("it divides by zero")
        return x.scaled(1 / Fraction(divisor))

    def _modulo(self, x: _Affine, y: _Affine) -> _Affine:
        return x.plus(self._floor(self._divide(x, y)).scaled(self._pin(y)), -1)

    def _power(self, x: _Affine, y: _Affine) -> _Affine:
        exponent = self._pin(y)
        if exponent.denominator != 1 or exponent < 0:
            raise Undecidable("it takes a fractional or negative power of a size")
        return _number(self._pin(x) ** int(exponent))

    def _greater(self, x: _Affine, y: _Affine) -> bool:
        return self._positive(self._add(x, y, -1))

    def _whole(self, x: _Affine) -> int:
        return int(self._pin(x))

    def _require_exact(self, *operands: _Affine) -> None:
        """Raise if an operand may be a rounded float, which a fraction does not model."""
        for x in operands:
            if not x.exact_as_float():
                self._floor(x)  # a residue class may make the quotient whole
                raise Undecidable("its result depends on floating-point rounding")


_ZERO = _number(0)
_RULES: dict[str, Callable[..., _Affine]] = {
    "add": Case._add,
    "sub": lambda c, x, y: c._add(x, y, -1),
    "neg": lambda c, x: x.scaled(-1),
    "mul": Case._multiply,
    "truediv": Case._divide,
    "floordiv": lambda c, x, y: c._floor(c._divide(x, y)),
    "mod": Case._modulo,
    "pow": Case._power,
    "floor": Case._floor,
    "ceil": Case._ceil,
    "round": Case._round,
    "int": lambda c, x: c._ceil(x) if c._greater(_ZERO, x) else c._floor(x),
    "float": lambda c, x: x,
    "abs": lambda c, x: x.scaled(-1) if c._greater(_ZERO, x) else x,
    "max": lambda c, x, y: y if c._greater(y, x) else x,
    "min": lambda c, x, y: y if c._greater(x, y) else x,
    "gt": lambda c, x, y: _number(int(c._greater(x, y))),
    "lt": lambda c, x, y: _number(int(c._greater(y, x))),
    "ge": lambda c, x, y: _number(int(not c._greater(y, x))),
    "le": lambda c, x, y: _number(int(not c._greater(x, y))),
    "ne": lambda c, x, y: _number(int(c._nonzero(c._add(x, y, -1)))),
    "eq": lambda c, x, y: _number(int(not c._nonzero(c._add(x, y, -1)))),
    "rshift": lambda c, x, y: c._floor(c._divide(x, c._power(_number(2), y))),
    "lshift": lambda c, x, y: c._multiply(x, c._power(_number(2), y)),
    "or_": lambda c, x, y: _number(c._whole(x) | c._whole(y)),
    "and_": lambda c, x, y: _number(c._whole(_low_bits(c, x, y)) & c._whole(y)),
}


def _low_bits(case: Case, x: _Affine, mask: _Affine) -> _Affine:
    bits = case._whole(mask)
    return x if bits < 0 else case._modulo(x, _number(1 << bits.bit_length()))
