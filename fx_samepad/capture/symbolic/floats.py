"""Up to which size arithmetic in a tensor of floats agrees with the prover's.

The prover computes exactly, and float32 does not. A value that is a multiple of 1/d, and was
rounded k times on the way, is within 1/d of the exact one while it stays below 2**24 / (d * k).
So `ceil` and comparisons agree up to some length, which limits the proof.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.expr import Expr, Size, Var, is_symbolic, variables_in
from ...core.sizes import Undecidable, explore, span

ROUNDINGS = {"ceil": "ceil", "floor": "floor", "round": "round", "trunc": "int"}
COMPARISONS = frozenset("gt lt ge le eq ne".split())
ROUNDS = "its result depends on floating-point rounding"
# Arithmetic that is exact only for sizes below this is taken to depend on rounding.
_USEFUL_LENGTH = 2**16


class Item(NamedTuple):
    """One number. Its exact value is a multiple of 1 / `denominator`."""

    value: Size
    denominator: int = 1
    floats: tuple[Item, ...] = ()  # the values on the way that had to fit a float
    roundings: int = 0


class Floats:
    """`spend` counts the work of one run."""

    def __init__(self, spend: Callable[[int], None]) -> None:
        self.longest: dict[Var, int] = {}  # up to which the arithmetic so far is exact
        self._spend = spend

    def apply(self, op: str, operands: list[Item], worked_in: Tensor, all_tensors: bool) -> Item:
        value = Expr(op, tuple(item.value for item in operands))
        if op in COMPARISONS or op in ROUNDINGS.values():
            self.require_exact(operands, worked_in, ties=op == "round")
            return Item(value)
        denominators = [item.denominator for item in operands]
        denominator = math.prod(denominators) if op == "mul" else math.lcm(*denominators)
        roundings = sum(item.roundings for item in operands)
        if op == "truediv":
            divisor = operands[1].value
            if is_symbolic(divisor) or divisor == 0:
                raise Undecidable("it divides by a size")
            denominator = denominators[0] * abs(Fraction(divisor).numerator)
            # Unless both are tensors, torch may multiply by the reciprocal: 21 / 7 is then above 3.
            if not all_tensors and denominator.bit_count() > 1:
                if not _has_good_reciprocal(divisor, worked_in.dtype):
                    raise Undecidable(ROUNDS)
                roundings += 1
        floats = [part for item in operands for part in (*item.floats, item)]
        return Item(value, denominator, tuple(floats), roundings + (denominator.bit_count() > 1))

    def require_exact(self, items: Sequence[Item], like: Tensor, ties: bool = False) -> None:
        """Limit the sizes so that these floats fall on the right side of every integer."""
        if not like.is_floating_point() or not any(is_symbolic(item.value) for item in items):
            return
        denominator = math.lcm(*(item.denominator for item in items))
        margin = denominator * (1 + ties) * max(1, sum(item.roundings for item in items))
        whole_numbers = int(2 / torch.finfo(like.dtype).eps)
        for item in items:
            for part in (*item.floats, item):
                # Halves and quarters only have to fit. They are never rounded.
                is_binary = part.denominator.bit_count() == 1
                self.limit(part.value, whole_numbers // (part.denominator if is_binary else margin))

    def limit(self, value: Size, largest: int) -> None:
        self._spend(2)
        sizes = variables_in(value)
        if len(sizes) > 1 or not all(isinstance(size.dim, int) for size in sizes):
            raise Undecidable("it computes with several sizes in a tensor that could round them")
        longest = _longest_within(value, largest)
        if longest is not None:
            (size,) = sizes
            self.longest[size] = min(longest, self.longest.get(size, longest))


@functools.lru_cache(maxsize=1024)
def _longest_within(value: Size, largest: int) -> int | None:
    """Up to which size `abs(value) <= largest`; None if it always is."""
    failing = []
    for prover in explore():
        if prover.truth(Expr("gt", (value, largest))) or prover.truth(
            Expr("lt", (value, -largest))
        ):
            failing += [span(prover.region, size).start for size in variables_in(value)] or [0]
    if failing and min(failing) <= _USEFUL_LENGTH:
        raise Undecidable(ROUNDS)
    return min(failing) - 1 if failing else None


def _has_good_reciprocal(divisor: float, dtype: torch.dtype) -> bool:
    """Whether each whole quotient comes out whole: the error is below half a step of any float."""
    reciprocal = Fraction(torch.tensor(divisor, dtype=dtype, device="cpu").reciprocal().item())
    return abs(reciprocal * Fraction(divisor) - 1) <= Fraction(torch.finfo(dtype).eps) / 4
