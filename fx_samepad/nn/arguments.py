"""Checks on the arguments that the layers and the functions share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ..core.geometry import CONVENTIONS, Pair

Ints = int | Sequence[int]
Padding = str | int | Sequence[int] | Sequence[Sequence[int]]
# A padding that torch's own ops do not take: a convention's name, or a pair for each axis.
Extended = str | tuple[Pair, ...]
# The kernel, the stride and the dilation, each by axis.
Geometry = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


def per_axis(value: object, rank: int, name: str) -> tuple[Any, ...]:
    """One value for each axis, from torch's int-or-sequence."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be one number or {rank} of them, not {value!r}")
    return values * (rank // len(values))


def integers(value: object, rank: int, name: str) -> tuple[int, ...]:
    return tuple(operator.index(number) for number in per_axis(value, rank, name))


def positive(value: Ints, rank: int, name: str) -> tuple[int, ...]:
    values = integers(value, rank, name)
    if min(values) < 1:
        raise ValueError(f"{name} must be positive, not {value!r}")
    return values


def geometry_of(kernel: Ints, stride: Ints | None, dilation: Ints, rank: int) -> Geometry:
    """Check the kernel, stride and dilation. A pool with no stride steps by its kernel."""
    if stride is None or (isinstance(stride, (tuple, list)) and not stride):
        stride = kernel
    return (
        positive(kernel, rank, "kernel_size"),
        positive(stride, rank, "stride"),
        positive(dilation, rank, "dilation"),
    )


def extended(padding: object, rank: int) -> Extended | None:
    """A convention's name or per-side pairs; None for the integers that torch takes itself."""
    if isinstance(padding, str):
        if padding.lower() not in CONVENTIONS:
            names = ", ".join(map(repr, CONVENTIONS))
            raise ValueError(f"unknown padding {padding!r}; choose from {names}")
        return padding.lower()
    if not isinstance(padding, (tuple, list)):
        return None
    if len(padding) in (1, rank) and not any(isinstance(p, (tuple, list, str)) for p in padding):
        return None
    if len(padding) != rank or not all(_is_pair(pair) for pair in padding):
        raise ValueError(
            f"padding must hold {rank} (before, after) pair(s) of non-negative integers, "
            f"one for each axis, such as {((0, 1),) * rank}; not {padding!r}"
        )
    return tuple((operator.index(before), operator.index(after)) for before, after in padding)


def _is_pair(pair: object) -> bool:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        return False
    return all(hasattr(side, "__index__") and side >= 0 for side in pair)


def reject_if_given(name: str, given: bool, padding: Extended) -> None:
    if given:
        raise ValueError(
            f"{name} has no meaning with padding={padding!r}, which sets the output size itself"
        )


def counts_pad(count_include_pad: bool | None, padding: Padding) -> bool:
    """Whether an average counts the pad. By default a string's does not, as in TensorFlow."""
    return not isinstance(padding, str) if count_include_pad is None else count_include_pad
