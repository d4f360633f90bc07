"""Sizes as torch.export and Dynamo record them: true for every input that their guards admit."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...core.expr import Expr, Size, Var, size_of
from ...core.geometry import AxisPad, Pair, Window
from ...core.periodic import Periodic
from ...core.sizes import Undecidable, explore, only_value
from ..nodes.dialects import recorded
from .arithmetic import UNKNOWN, Sizes
from .shapes import Shapes

# By class name, since torch keeps its sympy functions in a private module.
_SYMPY = {
    name: op
    for op, names in {
        "add": "Add",
        "mul": "Mul",
        "floordiv": "FloorDiv CleanDiv",
        "mod": "Mod PythonMod",
        "truediv": "IntTrueDiv FloatTrueDiv",
        "pow": "Pow PowByNatural",
        "max": "Max",
        "min": "Min",
        "abs": "Abs",
        "ceil": "CeilToInt ceiling",
        "floor": "FloorToInt floor",
        "int": "TruncToInt",
        "round": "RoundToInt",
        "float": "ToFloat Identity",
    }.items()
    for name in names.split()
}
_PERIODS_TRIED = (2, 3, 4, 5, 6, 7, 8, 16, 32)


class RecordedSizes(Sizes):
    """Names each size by the symbols of the program's inputs.

    `multiples` says that an input which was declared as `32 * Dim("blocks")` will be one.
    """

    def __init__(self, shapes: Shapes, multiples: bool = True) -> None:
        super().__init__(shapes)
        self._multiples = multiples
        self._translated: dict[object, Size] = {}

    def of(self, tensor: fx.Node, dim: int) -> Size:
        value = recorded(tensor)
        if not isinstance(value, torch.Tensor) or not -value.dim() <= dim < value.dim():
            return UNKNOWN
        return self._number(value.shape[dim])

    def _read(self, node: fx.Node) -> Size:
        value = super()._read(node)
        return self._number(recorded(node)) if value is UNKNOWN else value

    def _number(self, value: object) -> Size:
        if isinstance(value, torch.SymInt):
            return self._translate(value.node.expr)
        return value if isinstance(value, int) else UNKNOWN

    def _translate(self, term: Any) -> Size:
        """A sympy expression as an `Expr`."""
        if term.is_Integer:
            return int(term)
        if term.is_Number:
            return float(term) if term.is_Float else Expr("truediv", (term.p, term.q))
        if term.is_Symbol:
            # A symbol that comes from data, and not from a size, may be negative.
            return Var(term.name, "symbol") if term.is_positive else UNKNOWN
        if term not in self._translated:
            op = _SYMPY.get(type(term).__name__, "unknown")
            first, *rest = [self._translate(part) for part in term.args] or [UNKNOWN]
            joined = functools.reduce(lambda a, b: Expr(op, (a, b)), rest, first)
            self._translated[term] = joined if rest else Expr(op, (first,))
        return self._translated[term]

    def remainder(self, tensor: fx.Node, dim: int, period: int) -> int | None:
        """A size modulo `period`, if that is fixed, as for `32 * Dim("blocks")` modulo 2."""
        size = self.of(tensor, dim)
        remainder = only_value(size % period) if self._multiples or isinstance(size, int) else None
        return None if remainder is None else int(remainder)

    def stride_remainders(self, tensor: fx.Node, windows: Sequence[Window]) -> dict[Var, int]:
        """The sizes of an op's input modulo its strides, where the program's guards fix those."""
        remainders = {
            size_of(None, dim): self.remainder(tensor, dim, window.stride)
            for dim, window in enumerate(windows, -len(windows))
            if window.stride > 1
        }
        return {size: left for size, left in remainders.items() if left is not None}

    def narrowed(self, axis: AxisPad, unpadded: fx.Node) -> AxisPad:
        """One pair in place of the table, if the program admits no size that takes another."""
        remainders = {}
        for size, period in axis.cycles:
            remainder = (
                None if size.dim == "rank" else self.remainder(unpadded, int(size.dim), period)
            )
            if remainder is None:
                return axis
            remainders[size] = remainder
        return Periodic.constant(axis.at(remainders))

    def by_own_size(self, pair: Sequence[Size], unpadded: fx.Node, dim: int, hint: int) -> AxisPad:
        """Key one axis's pads by a size of the padded tensor, and not by the program's input."""
        rank = recorded(unpadded).dim()
        dims = [dim, *(other for other in range(-1, -rank - 1, -1) if other != dim)]
        for axis in dims:
            size = self.of(unpadded, axis)
            periods = [1] if isinstance(size, int) else dict.fromkeys((hint, *_PERIODS_TRIED))
            for period in periods:
                if table := _by_residue(pair, size, period):
                    return _filled(table, size_of(None, axis), period)
        raise Undecidable("it does not repeat with the size of its input")


def _by_residue(pair: Sequence[Size], size: Size, period: int) -> dict[int, Pair] | None:
    table: dict[int, Pair] = {}
    for case in explore():
        if case.truth(Expr("gt", (size, 0))):
            pads = int(case.constant(pair[0])), int(case.constant(pair[1]))
            if table.setdefault(int(case.constant(size % period)), pads) != pads:
                return None
    return table


def _filled(table: dict[int, Pair], size: Var, period: int) -> AxisPad:
    """The table as an `AxisPad`. The guards exclude missing residues, so any pads serve there."""
    spare = next(iter(table.values()))
    return Periodic.build([(size, period)], lambda sizes: table.get(sizes[size], spare))
