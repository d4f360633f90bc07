"""An op as the planner sees it: its windows, and all that is padded or cropped around it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from .geometry import PadTable, Window
from .kinds import Kind

# How much of a table the op's own padding can stand for: "part" where the two add up, "whole"
# where they do not, and "none" where the op fills with something else.
Folding = Literal["part", "whole", "none"]


@dataclass(frozen=True)
class PaddedOp:
    """A convolution or pool. `table` has all that is padded in front of it, its own padding too."""

    kind: Kind
    windows: tuple[Window, ...]
    table: PadTable
    fold: Folding = "part"
    clips: bool = False  # padded cells do not count, so `ceil_mode` can stand for a right pad
    # A graph or a program may be moved to any device, under any release of torch.
    may_train_on_gpu: bool = True

    @property
    def risks_wrong_gradient(self) -> bool:
        """Whether the op has to do without padding of its own, to keep its gradient right."""
        return self.kind.has_gradient_fault and self.may_train_on_gpu


@dataclass(frozen=True)
class CroppedOp:
    """A transposed convolution. `table` has what is cut from each end of its full output.

    A negative right side appends cells instead.
    """

    windows: tuple[Window, ...]
    table: PadTable
    fold: Folding = "part"
    kind: ClassVar[Kind] = Kind.CONV_TRANSPOSE


WindowOp = PaddedOp | CroppedOp


def padded_op(
    kind: Kind, windows: tuple[Window, ...], table: PadTable, *, counted: bool = True
) -> PaddedOp:
    """An op that pads in its default way. `counted` is whether a pad enters an average."""
    if not table.is_empty and (table.mode, table.fill) != ("constant", kind.fill):
        return PaddedOp(kind, windows, table, "none")
    return PaddedOp(kind, windows, table, clips=kind.fill == -math.inf or not counted)


def bare_pad(table: PadTable) -> PaddedOp:
    """A lone pad as an op with a window of one cell, so that the planner keeps its amounts."""
    return PaddedOp(Kind.CONV, (Window(1, 1),) * len(table.axes), table, "none")
