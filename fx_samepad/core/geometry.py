"""Windows, pad tables and the named padding conventions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .expr import Size, Var, size_of
from .periodic import Periodic

Pair = tuple[int, int]
AxisPad = Periodic[Pair]

NO_PAD: AxisPad = Periodic.constant((0, 0))
CONVENTIONS = ("same", "same_lower", "same_fixed", "valid", "causal")
# The conventions under which a transposed convolution multiplies a size by its stride.
UPSAMPLING = ("same", "same_lower", "same_fixed", "causal")


class Window(NamedTuple):
    """How a convolution or a pool slides along one axis."""

    kernel: int
    stride: int
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def output_size(self, padded: int) -> int:
        """The number of windows in an input of this size, its padding included."""
        return (padded - self.extent) // self.stride + 1

    def spread(self, size: Size) -> Size:
        """The cells that a transposed convolution reaches from an input of `size`."""
        return (size - 1) * self.stride + self.extent


def windows_of(
    kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[Window, ...]:
    return tuple(Window(*axis) for axis in zip(kernel, stride, dilation, strict=True))


def own_sizes(rank: int) -> list[Var]:
    """The spatial sizes of a layer's own input."""
    return [size_of(None, dim) for dim in range(-rank, 0)]


@dataclass(frozen=True)
class PadTable:
    """What is added around the last axes: (left, right) by residue, for each axis in order."""

    axes: tuple[AxisPad, ...]
    mode: str = "constant"
    fill: float = 0.0

    @staticmethod
    def of_pairs(pairs: Sequence[Pair], mode: str = "constant", fill: float = 0.0) -> PadTable:
        return PadTable(tuple(Periodic.constant(pair) for pair in pairs), mode, fill)

    @staticmethod
    def of_amounts(amounts: Sequence[int], mode: str = "constant", fill: float = 0.0) -> PadTable:
        """The table of constant amounts in the order of `F.pad`, last axis first."""
        pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
        return PadTable.of_pairs(pairs[::-1], mode, fill)

    @property
    def is_constant(self) -> bool:
        return all(axis.is_constant for axis in self.axes)

    @property
    def is_empty(self) -> bool:
        return all(axis == NO_PAD for axis in self.axes)

    @property
    def follows_own_input(self) -> bool:
        """Whether it depends on the sizes of no other tensor than the one that it pads."""
        return all(size.owner is None for size, _period in self.cycles)

    @property
    def cycles(self) -> list[tuple[Var, int]]:
        return [cycle for axis in self.axes for cycle in axis.cycles]

    def with_axes(self, axes: Iterable[AxisPad]) -> PadTable:
        return replace(self, axes=tuple(axes))

    def at(self, sizes: Mapping[Var, int]) -> PadTable:
        return PadTable.of_pairs([axis.at(sizes) for axis in self.axes], self.mode, self.fill)

    def on_last(self, rank: int) -> PadTable | None:
        """The same table with exactly `rank` axes, or None if it pads an earlier one."""
        axes = (NO_PAD,) * rank + self.axes
        if any(axis != NO_PAD for axis in axes[:-rank]):
            return None
        return self.with_axes(axes[-rank:])

    def then(self, later: PadTable) -> PadTable | None:
        """One pad that equals this one followed by `later`, if there is one."""
        if self.is_empty or later.is_empty:
            return later if self.is_empty else self
        if self.mode != later.mode or self.fill != later.fill:
            return None
        axes = list(zip(self.axes, later.axes, strict=True))
        for first, second in axes:
            if not all(first.combine(second, lambda a, b: _adds_up(a, b, self.mode)).values):
                return None
        return self.with_axes(first.combine(second, _add) for first, second in axes)


def _add(first: Pair, second: Pair) -> Pair:
    return first[0] + second[0], first[1] + second[1]


def _adds_up(first: Pair, second: Pair, mode: str) -> bool:
    if first == (0, 0) or second == (0, 0):
        return True
    # A crop loses cells that a pad does not bring back, and a reflection would reflect the pad.
    return mode in ("constant", "replicate") and min(*first, *second) >= 0


def convention(name: str, window: Window, size: Var) -> AxisPad:
    """The pads of one of `CONVENTIONS` along the axis whose length is `size`."""
    reach = window.extent - 1
    if name == "valid":
        return NO_PAD
    if name == "causal":
        return Periodic.constant((reach, 0))
    if name == "same_fixed":
        return Periodic.constant((reach // 2, reach - reach // 2))

    def pads(sizes: Mapping[Var, int]) -> Pair:
        total = max(reach - (sizes[size] - 1) % window.stride, 0)
        left = total // 2 if name == "same" else total - total // 2
        return left, total - left

    return Periodic.build([(size, window.stride)], pads)


def table_for(padding: str | Sequence[Pair], windows: Sequence[Window]) -> PadTable:
    """The table of a convention's name, or of one (left, right) for each axis."""
    if not isinstance(padding, str):
        return PadTable.of_pairs(padding)
    sizes = own_sizes(len(windows))
    return PadTable(tuple(convention(padding, w, n) for w, n in zip(windows, sizes, strict=True)))
