"""Which cells of its operands a range of an op's result reads along one axis.

`chunks.kernels` has one kernel for each of these. All dims are negative.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from torch import fx

from ..core.geometry import Window


class Reach:
    """How an op reads along one axis. An op that has none needs its operands whole there."""

    @property
    def rate(self) -> Fraction:
        """The cells of the result for each further cell of an operand."""
        return Fraction(1)


@dataclass(frozen=True)
class Blockwise(Reach):
    """Each `inputs` cells give `outputs` cells, which may read `halo` periods to either side."""

    inputs: int = 1
    outputs: int = 1
    halo: int = 0

    @property
    def rate(self) -> Fraction:
        return Fraction(self.outputs, self.inputs)


EACH_CELL = Blockwise()


@dataclass(frozen=True)
class Reshaped(Blockwise):
    """A reshape. Its arguments spell the whole shape, so each chunk gets a shape of its own."""

    dim: int = field(kw_only=True)  # of the result. A flip does not follow it there


class Expanded(Blockwise):
    """An `expand`, whose arguments spell the whole shape too."""


class Uniform(Blockwise):
    """The result has one value all along the axis, and takes only its length from the operand."""


@dataclass(frozen=True)
class Interpolated(Blockwise):
    """Interpolation. With `by_factor` it scales by its factor, and otherwise to its size."""

    by_factor: bool = field(kw_only=True)


@dataclass(frozen=True)
class Sliced(Reach):
    """Cell i is cell `start + i * step` of `operand[others]`, where `others` keeps the axis."""

    start: int
    step: int = 1
    others: Any = ...

    @property
    def rate(self) -> Fraction:
        return Fraction(1, self.step)


class Concatenated(Reach):
    """The operands follow each other, as in `cat`."""


class Border(Reach):
    """The op turns a short slice into a border for `cat`, and is run on all of it at once."""


@dataclass(frozen=True)
class Padded(Reach):
    before: int
    after: int
    mode: str


@dataclass(frozen=True)
class Windowed(Reach):
    """A convolution or a pool."""

    window: Window
    padding: int  # in front

    @property
    def rate(self) -> Fraction:
        return Fraction(1, self.window.stride)


class Batched(Blockwise):
    """The batch of a convolution or a pool."""


class Transposed(Windowed):
    """A transposed convolution."""

    @property
    def rate(self) -> Fraction:
        return Fraction(self.window.stride)


@dataclass(frozen=True)
class Normalized(Reach):
    """Each cell is normalized by statistics over `dims`, which include the axis.

    With `groups`, the statistics also span each group of dim 1, and the parameters follow that dim.
    """

    dims: tuple[int, ...]
    groups: int | None
    weight: fx.Node | None
    bias: fx.Node | None
    eps: float | None
    subtracts_mean: bool = True


class Recurrent(Reach):
    """Each cell follows from a state that the cells in front of it left."""
