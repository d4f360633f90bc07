"""Arithmetic on tensor sizes, written down but not evaluated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

MAX_RANK = 6


class _Arithmetic:
    def __add__(self, other: Any) -> Expr:
        return Expr("add", (self, other))

    def __radd__(self, other: Any) -> Expr:
        return Expr("add", (other, self))

    def __sub__(self, other: Any) -> Expr:
        return Expr("sub", (self, other))

    def __rsub__(self, other: Any) -> Expr:
        return Expr("sub", (other, self))

    def __mul__(self, other: Any) -> Expr:
        return Expr("mul", (self, other))

    def __rmul__(self, other: Any) -> Expr:
        return Expr("mul", (other, self))

    def __floordiv__(self, other: Any) -> Expr:
        return Expr("floordiv", (self, other))

    def __mod__(self, other: Any) -> Expr:
        return Expr("mod", (self, other))


@dataclass(frozen=True)
class Var(_Arithmetic):
    """An unknown integer from `low` to `high`.

    `dim` is an axis of the tensor `owner`, or "rank", "symbol" or "flag". The owner `None`
    stands for the input of the layer under discussion.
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


def size_of(owner: Any, dim: int) -> Var:
    """A tensor's size. An axis that could be the batch may be empty."""
    return Var(owner, dim, low=0 if dim == 0 or dim <= -3 else 1)


def rank_of(owner: Any) -> Var:
    return Var(owner, "rank", high=MAX_RANK)


def flag(name: Any) -> Var:
    """A yes-or-no fact that sizes do not determine."""
    return Var(name, "flag", low=0, high=1)


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Var | Expr)
