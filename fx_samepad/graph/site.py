"""What the finder finds."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import fx

from ..core.plan import Plan, Task
from ..report import COMPUTED, REFUSED, SIZE_DEPENDENT, Row
from .dialects import Call, PadCall
from .leaves import Settings
from .shapes import Shapes


class Untabled(NamedTuple):
    """Why a pad stays as its code computes it. One that `is_expected` is no failure of the pass."""

    reason: str
    is_expected: bool

    def noted_in(self, row: Row) -> Row:
        becomes = SIZE_DEPENDENT if self.is_expected else REFUSED
        return replace(row, was="computed pad", becomes=becomes, pads=COMPUTED, reason=self.reason)


@dataclass(frozen=True)
class Site:
    """A convolution or pool with the pads of its input and the crops of its output.

        source -> pads -> call -> crops

    `task` holds all of that, and the op's own padding too. A pad that no op can take in is a site
    with no `call`; its `reason` says why not.
    """

    call: Call | None
    source: fx.Node
    task: Task
    was: str
    pads: tuple[PadCall, ...] = ()  # from the op back to the source
    crops: tuple[fx.Node, ...] = ()
    reason: str = ""
    kernel_known: bool = True
    awkward: bool = False  # its amounts are spelled in a way that exporters get wrong
    needs_copy: bool = False  # `source` is overwritten while autograd needs the op's input
    untabled: Untabled | None = None  # `source` is a pad too, of the axes that have no table

    @property
    def node(self) -> fx.Node:
        return self.call.node if self.call else self.pads[0].node

    @property
    def is_self_contained(self) -> bool:
        """Whether a layer could work the pads out from its own input, and return one tensor."""
        if not self.kernel_known or (self.call and self.call.arguments.get("return_indices")):
            return False
        return all(size.owner is None for size, _period in self.task.table.cycles)

    def settings(self, chosen: Plan) -> Settings:
        """The op's arguments under a plan."""
        assert self.call is not None
        arguments = self.call.arguments
        settings: Settings = {"padding": chosen.inner}
        if self.call.kind == "conv_transpose":
            settings["output_padding"] = chosen.output_padding
        if "ceil_mode" in arguments:
            settings["ceil_mode"] = chosen.ceil_mode
        if "count_include_pad" in arguments and (self.pads or any(chosen.inner)):
            settings["count_include_pad"] = True  # as the cells of an explicit pad were
        if "padding_mode" in arguments and (self.pads or not chosen.outer.is_empty):
            settings["padding_mode"] = "zeros"
        return settings


@dataclass
class Findings:
    shapes: Shapes
    sites: list[Site] = field(default_factory=list)
    refusals: dict[fx.Node, Row] = field(default_factory=dict)  # and other rows of what stays
    as_written: dict[fx.Node, Row] = field(default_factory=dict)  # ops with a `cat` or a chomp
    # The pads with no table that are a site's `source`, or that are expected to have none.
    untabled: set[fx.Node] = field(default_factory=set)
