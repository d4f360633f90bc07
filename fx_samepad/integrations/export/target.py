"""What a target consists of, and the job that its stages work on. `targets` lists the targets."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from torch import fx
from torch.export import ExportedProgram

from ...core.decision import Decision
from ...core.forms import Forms
from ...core.plan import Outcome
from ...core.wording import by_cause
from ...graph.nodes.dialects import graphs_in
from ...graph.sizes.fakes import refresh
from ...options import Options
from ...report import pads_in_words
from ..sizes.declared import Origin

if TYPE_CHECKING:
    from ..sizes.limits import Limits


@dataclass
class Job:
    """One program on its way through the stages."""

    target: Target
    options: Options
    program: ExportedProgram
    origin: Origin | None  # None for a program that the user captured
    of_module: Sequence[Decision]  # on the module's sites, before it was captured
    gm: fx.GraphModule = field(init=False)  # the copy of the program's graph that is edited
    decisions: dict[fx.Node, Decision] = field(default_factory=dict)
    inexpressible: list[str] = field(default_factory=list)  # sites that the converter will reject
    limits: Limits | None = None  # those that the last stage has the runtime check
    translated: object = None  # the program in the target's own format, if it is made here

    def edit(self, step: Callable[[fx.GraphModule], int]) -> None:
        """Run `step`, which counts its changes, on each graph. New nodes then get their sizes."""
        if sum(step(part) for part in graphs_in(self.gm)):
            refresh(self.gm)


Stage = Callable[[Job], None]


class FixedSizes(enum.Enum):
    """Whether a runtime rejects an input that differs on an axis which was not left open."""

    CHECKED = enum.auto()
    CHECKED_IF_ALL_ARE = enum.auto()  # of an input with an open axis, it only bounds the cells
    UNCHECKED = enum.auto()


@dataclass(frozen=True)
class Checks:
    """What a runtime does about an input of a size that its program does not hold for."""

    keeps_guards: bool = False  # it rejects a size that export ruled out
    ranges: bool = False  # it rejects a size outside the program's `range_constraints`
    fixed_sizes: FixedSizes = FixedSizes.CHECKED
    takes_view: bool = True  # it converts the view that `size_check` adds
    infers_one_size: bool = True  # it drops or corrects a view that has a single wrong size


@dataclass(frozen=True)
class Target:
    """A runtime: what its converter takes, and how it is made to check sizes."""

    title: str
    forms: Forms  # for the planner
    spell: Stage  # writes the planned graph in the ops that its converter takes
    enforce_limits: Stage  # makes the runtime fail at the sizes that the program does not hold for
    checks: Checks = field(default_factory=Checks)
    mirror: bool = False
    decomposed: bool = False  # it takes only what `run_decompositions` returns
    takes_varying_pads: bool = True
    has_divisor: bool = True  # it heeds an average's `divisor_override`
    has_dim_order: bool = False  # its inputs keep the example's memory format
    loops_over_sequences: bool = False  # else its converter unrolls an LSTM at one length

    def with_mirror(self, mirror: bool) -> Target:
        """The target with the user's choice of `mirror`, which then replaces constant pads too."""
        prices = self.forms.prices
        if prices.constant_pad is None:
            prices = prices._replace(constant_pad=prices.flip)
        return replace(self, mirror=mirror, forms=replace(self.forms, prices=prices))

    def cannot_express(self, decisions: Iterable[Decision]) -> list[str]:
        """A sentence for each kind of pad that its converter will reject."""
        if self.takes_varying_pads:
            return []
        remedy = "Export at a fixed size"
        if self.forms.multiples:
            remedy += ", or at multiples of the total stride, as in 32 * Dim('blocks')"
        if not self.mirror:
            remedy += ", or try mirror=True"
        varying = [each for each in decisions if each.outcome is Outcome.VARYING_PAD]
        return [
            f"{self.title} takes no size-dependent pad, and {names} "
            f"{'keep' if ', ' in names else 'keeps'} one: {pads}. {remedy}."
            for names, pads in by_cause((each.name, pads_in_words(each)) for each in varying)
        ]

    def will_reject(self, limits: Sequence[str]) -> list[str]:
        """A sentence on the sizes that were left open, and that the program does not cover."""
        if not limits:
            return []
        listing = "".join(f"\n  {limit}" for limit in limits)
        return [
            f"export narrowed the sizes that were left open. In {self.title} the result fails "
            f"unless{listing}\nGive each Dim limits that say so, export once for each kind of "
            "size, or take the branch on the size out of the model."
        ]
