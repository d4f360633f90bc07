"""The export-friendly spelling of a pad table.

Only `+ - * % //` appear, and `%` and `//` see no negative operand. Exporters agree on those,
while `max`, `ceil` and floats give frozen or wrong sizes in some of them. When the total is
constant the right side is spelled `total - left`, which keeps exported shapes short.

A size can be anything with arithmetic: an int, a SymInt, an fx Proxy or an `Expr`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .expr import Var
from .geometry import AxisPad


def spell_pads(axes: Sequence[AxisPad], size: Callable[[Var], Any]) -> list[Any]:
    """The amounts for `F.pad`, last axis first."""
    amounts: list[Any] = []
    for axis in reversed(axes):
        sizes = [size(source) for source in axis.sources]
        left = _spell([pair[0] for pair in axis.values], axis.periods, sizes)
        totals = [pair[0] + pair[1] for pair in axis.values]
        if min(totals) == max(totals):
            amounts += [left, totals[0] - left]
        else:
            amounts += [left, _spell([pair[1] for pair in axis.values], axis.periods, sizes)]
    return amounts


def _spell(values: list[int], periods: Sequence[int], sizes: Sequence[Any]) -> Any:
    low, high = min(values), max(values)
    if low == high:
        return low
    period, size = periods[0], sizes[0]
    if len(periods) == 1:
        if period == 2:
            return _sum(values[0], [(values[1] - values[0], size % 2)])
        ordered = values[1:] + values[:1]
        position = (size - 1) % period
        ramp = _ramp(ordered, position)
        if ramp is not None:
            return ramp
        if ordered in (sorted(ordered), sorted(ordered, reverse=True)):
            return _steps(ordered, position, 0)
        # The closing `%` changes no value. It shows range analysis that no amount is negative.
        return _sum(low, [(1, _steps(ordered, position, low) % (high - low + 1))])
    width = len(values) // period
    total: Any = 0
    for residue in range(period):
        row = values[residue * width : (residue + 1) * width]
        chosen = ((size + (2 * period - 1 - residue)) % period + 1) // period
        total = total + chosen * _spell(row, periods[1:], sizes[1:])
    return total


def _ramp(ordered: list[int], position: Any) -> Any:
    """A closed form for tables that move by one at even intervals, as most do."""
    period = len(ordered)
    for width, shift in ((1, 0), (2, 0), (2, 1)):
        for sign in (-1, 1):
            if ordered == [ordered[0] + sign * ((i + shift) // width) for i in range(period)]:
                term = position + shift if shift else position
                return _sum(ordered[0], [(sign, term // width if width > 1 else term)])
    return None


def _steps(ordered: list[int], position: Any, floor: int) -> Any:
    period = len(ordered)
    terms = [
        (ordered[i] - ordered[i - 1], (position + (period - i)) // period)
        for i in range(1, period)
        if ordered[i] != ordered[i - 1]
    ]
    return _sum(ordered[0] - floor, terms)


def _sum(offset: int, terms: list[tuple[int, Any]]) -> Any:
    rises = [term if weight == 1 else weight * term for weight, term in terms if weight > 0]
    falls = [term if weight == -1 else -weight * term for weight, term in terms if weight < 0]
    total = _balanced([*rises, offset] if offset or not rises else rises)
    return total - _balanced(falls) if falls else total


def _balanced(terms: list[Any]) -> Any:
    """Add as a tree, so that a long table does not nest past the recursion limit."""
    middle = len(terms) // 2
    return _balanced(terms[:middle]) + _balanced(terms[middle:]) if middle else terms[0]


def spell_convention(name: str, extent: Any, stride: Any, size: Any) -> tuple[Any, Any]:
    """(left, right) when even the kernel's extent is symbolic, so that no table can be built."""
    total = 0 if name == "valid" else extent - 1
    if name in ("same", "same_lower") and not (isinstance(stride, int) and stride == 1):
        short = total - (size - 1) % stride
        total = (short + abs(short)) // 2
    left = total if name == "causal" else (total + 1) // 2 if name == "same_lower" else total // 2
    return left, total - left
