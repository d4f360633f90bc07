"""Arithmetic on tensor sizes, written down but not evaluated."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_RANK = 6
ENDLESS = 2**40  # no input is this long, so it stands for no upper bound or no known end

# Whatever has a size's arithmetic: an int, a SymInt, an fx Proxy or an `Expr`.
Size = Any


class _Arithmetic:
    def __add__(self, other: object) -> Expr:
        return Expr("add", (self, other))

    def __radd__(self, other: object) -> Expr:
        return Expr("add", (other, self))

    def __sub__(self, other: object) -> Expr:
        return Expr("sub", (self, other))

    def __rsub__(self, other: object) -> Expr:
        return Expr("sub", (other, self))

    def __mul__(self, other: object) -> Expr:
        return Expr("mul", (self, other))

    def __rmul__(self, other: object) -> Expr:
        return Expr("mul", (other, self))

    def __floordiv__(self, other: object) -> Expr:
        return Expr("floordiv", (self, other))

    def __mod__(self, other: object) -> Expr:
        return Expr("mod", (self, other))


@dataclass(frozen=True)
class Var(_Arithmetic):
    """An unknown integer from `low` to `high`.

    `dim` is an axis of the tensor `owner`, or else says what this is: its "rank", a "symbol" of
    an exported program, a "flag", or the "value" of a numeric argument. The owner `None` stands
    for the input of the layer under discussion.
    """

    owner: Any
    dim: int | str
    low: int = 1
    high: int | None = None


@dataclass(frozen=True)
class Expr(_Arithmetic):
    """An operation, by name, on numbers, variables and other expressions."""

    op: str
    args: tuple[Any, ...]


def size_of(owner: Hashable, dim: int) -> Var:
    """A tensor's size. An axis that could be the batch may be empty."""
    return Var(owner, dim, low=0 if dim == 0 or dim <= -3 else 1)


def rank_of(owner: Hashable) -> Var:
    return Var(owner, "rank", high=MAX_RANK)


def flag(name: Hashable) -> Var:
    """A yes-or-no fact that sizes do not determine."""
    return Var(name, "flag", low=0, high=1)


def value_of(argument: Hashable) -> Var:
    """A number that the caller passes. It may be computed with, but nothing is known of it."""
    return Var(argument, "value")


def is_symbolic(value: object) -> bool:
    return isinstance(value, Var | Expr)


def terms_in(value: object) -> Iterator[object]:
    """A value and all that it is computed from. A subexpression that is shared comes once."""
    pending, seen = [value], set()
    while pending:
        term = pending.pop()
        if id(term) not in seen:
            seen.add(id(term))
            yield term
            pending += term.args if isinstance(term, Expr) else ()


def variables_in(value: object) -> set[Var]:
    return {term for term in terms_in(value) if isinstance(term, Var)}
