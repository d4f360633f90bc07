"""The export-friendly spelling of a pad table.

Only `+ - * % //` appear, and `%` and `//` see no negative operand. Exporters agree on those,
while `max`, `ceil` and floats give frozen or wrong sizes in some of them. When the total is
constant the right side is spelled `total - left`, which keeps exported shapes short.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .expr import Size, Var
from .geometry import AxisPad


def spell_pads(axes: Sequence[AxisPad], size: Callable[[Var], Size]) -> list[Size]:
    """The amounts for `F.pad`, last axis first."""
    amounts: list[Size] = []
    for axis in reversed(axes):
        lefts, rights = zip(*axis.values, strict=True)
        sizes = [size(variable) for variable in axis.variables]
        amounts += spell_axis(lefts, rights, axis.periods, sizes)
    return amounts


def spell_axis(
    lefts: Sequence[int], rights: Sequence[int], periods: Sequence[int], sizes: Sequence[Size]
) -> list[Size]:
    """Both sides of one axis, from tables by the remainders of `sizes` modulo `periods`."""
    left = _spell(list(lefts), periods, sizes)
    totals = [before + after for before, after in zip(lefts, rights, strict=True)]
    if min(totals) == max(totals):
        return [left, totals[0] - left]
    return [left, _spell(list(rights), periods, sizes)]


def both_sides(padding: Sequence[Size]) -> list[Size]:
    """An op's own symmetric padding, by axis, as amounts for `F.pad`."""
    return [cells for cells in reversed(padding) for _side in range(2)]


def _spell(values: list[int], periods: Sequence[int], sizes: Sequence[Size]) -> Size:
    low, high = min(values), max(values)
    if low == high:
        return low
    period, size = periods[0], sizes[0]
    if len(periods) == 1:
        if period == 2:
            return _sum(values[0], [(values[1] - values[0], size % 2)])
        # Most tables are in order from a remainder of one, and the others from zero.
        ordered = values[1:] + values[:1]
        if ramp := _ramp_of(ordered):
            return ramp.at((size - 1) % period)
        if ramp := _ramp_of(values):
            return ramp.at(size % period)
        position = (size - 1) % period
        if ordered in (sorted(ordered), sorted(ordered, reverse=True)):
            return _steps(ordered, position, 0)
        # The closing `%` changes no value. It shows range analysis that no amount is negative.
        return _sum(low, [(1, _steps(ordered, position, low) % (high - low + 1))])
    width = len(values) // period
    total: Size = 0
    for residue in range(period):
        row = values[residue * width : (residue + 1) * width]
        chosen = ((size + (2 * period - 1 - residue)) % period + 1) // period
        total = total + chosen * _spell(row, periods[1:], sizes[1:])
    return total


class _Ramp(NamedTuple):
    """A closed form for tables that move by one at even intervals, as most do."""

    start: int
    sign: int
    width: int
    shift: int

    def at(self, position: Size) -> Size:
        term = position + self.shift if self.shift else position
        return _sum(self.start, [(self.sign, term // self.width if self.width > 1 else term)])


def _ramp_of(values: list[int]) -> _Ramp | None:
    for width, shift in ((1, 0), (2, 0), (2, 1)):
        for sign in (-1, 1):
            ramp = _Ramp(values[0], sign, width, shift)
            if all(ramp.at(position) == value for position, value in enumerate(values)):
                return ramp
    return None


def _steps(ordered: list[int], position: Size, floor: int) -> Size:
    period = len(ordered)
    terms = [
        (ordered[i] - ordered[i - 1], (position + (period - i)) // period)
        for i in range(1, period)
        if ordered[i] != ordered[i - 1]
    ]
    return _sum(ordered[0] - floor, terms)


def _sum(offset: int, terms: list[tuple[int, Size]]) -> Size:
    rises = [term if weight == 1 else weight * term for weight, term in terms if weight > 0]
    falls = [term if weight == -1 else -weight * term for weight, term in terms if weight < 0]
    total = _balanced([*rises, offset] if offset or not rises else rises)
    return total - _balanced(falls) if falls else total


def _balanced(terms: list[Size]) -> Size:
    """Add as a tree, so that a long table does not nest past the recursion limit."""
    middle = len(terms) // 2
    return _balanced(terms[:middle]) + _balanced(terms[middle:]) if middle else terms[0]


def spell_convention(name: str, extent: Size, stride: Size, size: Size) -> tuple[Size, Size]:
    """(left, right) when even the kernel's extent is symbolic, so that no table can be built."""
    total = 0 if name == "valid" else extent - 1
    if name in ("same", "same_lower") and not (isinstance(stride, int) and stride == 1):
        short = total - (size - 1) % stride
        total = (short + abs(short)) // 2
    if name == "causal":
        return total, 0
    left = (total + 1) // 2 if name == "same_lower" else total // 2
    return left, total - left
