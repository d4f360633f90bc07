"""An op as it looks in a mirror.

The last window of the original is the first of the mirrored op. So the new left pad is the number
of cells by which that window passes the end, and the new right pad is the old left one:

    TensorFlow, k=3, s=2     n even (0, 1), n odd (1, 1)
    in the mirror            n even (1, 0), n odd (1, 1), which is torch's padding=1
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from .expr import Var
from .geometry import AxisPad, PadTable, own_sizes
from .ops import CroppedOp, PaddedOp
from .plan import simplified, snug_pads


def mirrored(op: PaddedOp, dims: Collection[int], known: Mapping[Var, int]) -> PaddedOp | None:
    """The op that gives the flipped output, from the input and the kernel flipped along `dims`.

    `known` holds those of the input's own sizes that are known, up to the stride. The result is
    None if the mirrored op would have to drop cells of its input.
    """
    table = _swapped(op.table, snug_pads(op, known), dims)
    if table is None:
        return None
    # What is known goes into the table, since a later plan may not be told of it.
    sizes = own_sizes(len(op.windows))
    return simplified(replace(op, table=table), [dim for dim in dims if sizes[dim] in known], known)


def mirrored_crop(op: CroppedOp, dims: Collection[int]) -> CroppedOp | None:
    """The op in a mirror; None if it would have to put cells in front of its output."""
    table = _swapped(op.table, op.table.axes, dims)
    return None if table is None else replace(op, table=table)


def _swapped(table: PadTable, sides: Sequence[AxisPad], dims: Collection[int]) -> PadTable | None:
    axes = list(table.axes)
    for dim in dims:
        if min(map(min, sides[dim].values)) < 0:
            return None
        axes[dim] = sides[dim].map(lambda pair: (pair[1], pair[0]))
    return table.with_axes(axes)
