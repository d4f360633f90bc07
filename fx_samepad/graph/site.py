"""What the finder finds: ops that are padded, ops that are cropped, and pads that stand alone."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from torch import fx

from ..core.decision import Decision, NoTable
from ..core.ops import CroppedOp, PaddedOp
from ..core.plan import Outcome, Plan
from ..core.refusal import Refusal
from .analysis import Analysis
from .nodes.dialects import Call, PadCall
from .nodes.leaves import Settings
from .sizes.shapes import Shapes

AnyDecision = TypeVar("AnyDecision", bound=Decision)


class Untabled(NamedTuple):
    """Why a pad stays as its code computes it. It is a `Refusal` unless that is to be expected."""

    reason: str | Refusal

    @property
    def is_expected(self) -> bool:
        return not isinstance(self.reason, Refusal)

    @property
    def outcome(self) -> Outcome:
        return Outcome.VARYING_PAD if self.is_expected else Outcome.UNCHANGED

    def noted_in(self, decision: AnyDecision) -> AnyDecision:
        noted = replace(decision, was="computed pad", pads=NoTable.COMPUTED)
        return replace(noted, outcome=self.outcome, reason=self.reason)


@dataclass(frozen=True)
class PaddedSite:
    """A convolution or pool with the pads of its input.

    unpadded -> pads -> call
    """

    call: Call
    unpadded: fx.Node
    op: PaddedOp
    was: str
    pads: tuple[PadCall, ...] = ()  # from the op back to the unpadded tensor
    kernel_known: bool = True
    needs_copy: bool = False  # `unpadded` is overwritten while autograd needs the op's input
    untabled: Untabled | None = None  # `unpadded` is a pad too, of the axes that have no table

    @property
    def node(self) -> fx.Node:
        return self.call.node

    @property
    def is_self_contained(self) -> bool:
        """Whether a layer could work the pads out from its own input, and return one tensor."""
        is_plain = self.kernel_known and not self.call.arguments.get("return_indices")
        return is_plain and self.op.table.follows_own_input

    def settings(self, plan: Plan) -> Settings:
        """The op's arguments under a plan."""
        arguments = self.call.arguments
        settings: Settings = {"padding": plan.inner}
        if "ceil_mode" in arguments:
            settings["ceil_mode"] = plan.ceil_mode
        if "count_include_pad" in arguments and (self.pads or any(plan.inner)):
            settings["count_include_pad"] = True  # as the cells of an explicit pad were
        if "padding_mode" in arguments and (self.pads or not plan.outer.is_empty):
            settings["padding_mode"] = "zeros"
        return settings


@dataclass(frozen=True)
class CroppedSite:
    """A transposed convolution with the crops of its output.

    unpadded -> call -> crops
    """

    call: Call
    unpadded: fx.Node
    op: CroppedOp
    crops: tuple[fx.Node, ...] = ()
    was: str = "output crop"

    @property
    def node(self) -> fx.Node:
        return self.call.node

    @property
    def result(self) -> fx.Node:
        return self.crops[-1] if self.crops else self.node

    def settings(self, plan: Plan) -> Settings:
        """The op's arguments under a plan."""
        return {"padding": plan.inner, "output_padding": plan.output_padding}


@dataclass(frozen=True)
class LonePad:
    """A pad that no op takes in.

    unpadded -> pad
    """

    pad: PadCall
    unpadded: fx.Node
    op: PaddedOp  # a `bare_pad`
    was: str
    reason: str  # why the op that it reaches does not; empty if it reaches none
    needs_respelling: bool  # its amounts are spelled in a way that exporters get wrong

    @property
    def node(self) -> fx.Node:
        return self.pad.node


OpSite = PaddedSite | CroppedSite
Site = PaddedSite | CroppedSite | LonePad


def pads_of(site: Site) -> tuple[PadCall, ...]:
    if isinstance(site, PaddedSite):
        return site.pads
    return (site.pad,) if isinstance(site, LonePad) else ()


def crops_of(site: Site) -> tuple[fx.Node, ...]:
    return site.crops if isinstance(site, CroppedSite) else ()


@dataclass
class Findings:
    """All that `find` has found in one graph."""

    analysis: Analysis
    sites: list[Site] = field(default_factory=list)
    # On what is no site, and stays: ops and pads that could not be read, then cats and chomps.
    unresolved: dict[fx.Node, Decision] = field(default_factory=dict)
    as_written: dict[fx.Node, Decision] = field(default_factory=dict)
    # The pads with no table that are a site's `unpadded`, or that are expected to have none.
    untabled: set[fx.Node] = field(default_factory=set)

    @property
    def shapes(self) -> Shapes:
        return self.analysis.shapes
