"""The pad table of one pad node, or of an op's own padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from torch import fx

from ...core.expr import Expr, is_symbolic, terms_in
from ...core.geometry import AxisPad, PadTable, Window, table_for
from ...core.periodic import cells, fit
from ...core.sizes import Unprovable
from ...core.spell import both_sides
from ..nodes.dialects import Call, PadCall
from ..nodes.leaves import stored_pads
from ..sizes.arithmetic import PORTABLE, Sizes
from ..sizes.recorded import RecordedSizes
from ..sizes.shapes import Shapes

Windows = Sequence[Window] | None


class CannotFold(Exception):
    """The op cannot take this pad in. The message says why."""


class TableReader:
    """Reads tables whose own sizes are those of `unpadded`."""

    def __init__(self, shapes: Shapes, recorded: RecordedSizes | None, unpadded: fx.Node) -> None:
        self._sizes, self._recorded, self._unpadded = Sizes(shapes, unpadded), recorded, unpadded

    def of_pad(self, pad: PadCall, windows: Windows = None) -> PadTable:
        _check_plain(pad)
        fill = pad.fill if pad.mode == "constant" else 0.0
        return PadTable(self._axes(pad.amounts, windows), pad.mode, fill)

    def by_axis(self, pad: PadCall, windows: Windows) -> list[AxisPad | None]:
        """The table of each axis of a pad, or None for one that has none."""
        _check_plain(pad)
        axes: list[AxisPad | None] = []
        for dim in range(-len(pad.amounts) // 2, 0):
            try:
                axes.append(self._axis(pad.amounts, dim, windows))
            except Unprovable:
                axes.append(None)
        return axes

    def of_op(self, call: Call, windows: Windows) -> PadTable:
        """What the op pads by itself."""
        padding = call.arguments["padding"]
        if call.module is not None and call.arguments.get("padding_mode", "zeros") != "zeros":
            return stored_pads(call.module)
        if padding == "valid":
            table = PadTable.of_pairs([(0, 0)] * call.rank)
        elif not isinstance(padding, str):
            table = PadTable(self._axes(both_sides(call.per_axis("padding") or [None]), windows))
        elif windows is None:
            raise CannotFold("the size of its kernel is not known")
        elif padding != "same" or any(window.stride > 1 for window in windows):
            raise CannotFold(f"torch itself rejects padding={padding!r} here")
        else:
            table = table_for("same_fixed", windows)
        counted = call.arguments.get("count_include_pad", True) is True
        if not (counted or call.arguments.get("divisor_override") or table.is_empty):
            raise CannotFold("the average leaves the op's own padding out")
        return PadTable(table.axes, fill=call.kind.fill)

    def is_portable(self, pad: PadCall) -> bool:
        """Whether the amounts are spelled with arithmetic that every exporter gets right."""
        return not any(
            isinstance(term, float) or (isinstance(term, Expr) and term.op not in PORTABLE)
            for side in pad.amounts
            for term in terms_in(self._sizes.value(side))
        )

    def _axes(self, amounts: Sequence[object], windows: Windows) -> tuple[AxisPad, ...]:
        return tuple(self._axis(amounts, dim, windows) for dim in range(-len(amounts) // 2, 0))

    def _axis(self, amounts: Sequence[object], dim: int, windows: Windows) -> AxisPad:
        """One axis's table, from the graph's arithmetic or else from its recorded sizes."""
        pair = amounts[-2 * dim - 2 : -2 * dim]
        stride = windows[dim].stride if windows and -dim <= len(windows) else 1
        try:
            proved = cast(AxisPad, fit(cells([self._sizes.value(side) for side in pair])))
            if self._recorded is None:
                return proved
            if all(size.owner is None for size in proved.variables):
                return self._recorded.narrowed(proved, self._unpadded)
        except Unprovable:
            if self._recorded is None:
                raise
        sides = [self._recorded.value(side) for side in pair]
        return self._recorded.by_own_size(sides, self._unpadded, dim, stride)


def _check_plain(pad: PadCall) -> None:
    if not isinstance(pad.amounts, tuple | list) or len(pad.amounts) % 2:
        raise Unprovable("its amounts are not a list of numbers")
    if not isinstance(pad.mode, str) or not isinstance(pad.fill, int | float):
        raise CannotFold("its fill is computed")


def is_computed(amounts: Sequence[object]) -> bool:
    return any(isinstance(side, fx.Node) or is_symbolic(side) for side in amounts)
