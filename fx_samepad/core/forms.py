"""What a runtime tells the planner: the forms of padding that it takes, and what each costs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .plan import Kind, Task


class Prices(NamedTuple):
    """What the mirror weighs, beside the cells that each pad and each flip copies."""

    flip: int = 0
    outer_flip: int = 0  # of an input or an output
    constant_pad: int | None = 0  # None if it is free, cells and all
    varying_pad: int = 0  # or a guard


class Objection(NamedTuple):
    """Why an op is to have no padding of its own, so that its pad or crop stays outside."""

    reason: str
    applies: Callable[[Task], bool] = lambda task: True


@dataclass(frozen=True)
class Forms:
    """The defaults are what torch itself wants."""

    objections: Mapping[Kind, Objection] = field(default_factory=dict)
    whole_pads: bool = False  # an op takes in all of its pad or none of it
    only_constant_pads: bool = False  # a `cat` of an edge, a reflection or a wrap stays one
    multiples: bool = True  # pads may rest on a size that was declared as `32 * Dim("blocks")`
    prices: Prices = field(default_factory=Prices)
    in_torch: bool = True  # torch runs the result, so autograd and strides matter

    def objection_to(self, task: Task) -> str:
        """Empty if the op may hold its padding."""
        objection = self.objections.get(task.kind)
        if objection is None or task.table.is_empty or not objection.applies(task):
            return ""
        return objection.reason

    def fitted(self, task: Task) -> Task:
        """The same op, with only so much of its padding foldable as the runtime wants."""
        if self.objection_to(task):
            return replace(task, fold="none")
        if self.whole_pads and task.fold == "part":
            return replace(task, fold="whole")
        return task
