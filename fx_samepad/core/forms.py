"""What a runtime tells the planner: the forms of padding that it takes, and what each costs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from .kinds import Kind
from .ops import CroppedOp, PaddedOp, WindowOp

Op = TypeVar("Op", PaddedOp, CroppedOp)


class Prices(NamedTuple):
    """What the mirror weighs, beside the cells that each pad and each flip copies."""

    flip: int = 0
    outer_flip: int = 0  # of an input or an output
    constant_pad: int | None = 0  # None if it is free, cells and all
    varying_pad: int = 0  # or a guard


class Objection(NamedTuple):
    """Why an op is to have no padding of its own, so that its pad or crop stays outside."""

    reason: str
    applies: Callable[[WindowOp], bool] = lambda op: True


@dataclass(frozen=True)
class Forms:
    """The padding that a runtime takes, and its prices. The defaults are torch's own."""

    objections: Mapping[Kind, Objection] = field(default_factory=dict)
    whole_pads: bool = False  # an op takes in all of its pad or none of it
    only_constant_pads: bool = False  # a `cat` of an edge, a reflection or a wrap stays one
    multiples: bool = True  # pads may rest on a size that was declared as `32 * Dim("blocks")`
    prices: Prices = field(default_factory=Prices)
    in_torch: bool = True  # torch runs the result, so autograd and strides matter

    def objection_to(self, op: WindowOp) -> str:
        """Why the op may not hold its padding; empty if it may."""
        objection = self.objections.get(op.kind)
        if objection is None or op.table.is_empty or not objection.applies(op):
            return ""
        return objection.reason

    def restricted(self, op: Op) -> Op:
        """The same op, with only so much of its padding foldable as the runtime wants."""
        if isinstance(op, PaddedOp) and not self.in_torch:
            op = replace(op, may_train_on_gpu=False)  # type: ignore[call-arg]
        if self.objection_to(op):
            return replace(op, fold="none")
        if self.whole_pads and op.fold == "part":
            return replace(op, fold="whole")
        return op
