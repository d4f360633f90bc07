"""The one record of what happens at a site, and why. A row of the report only shows it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from .geometry import PadTable
from .kinds import OpType
from .ops import PaddedOp, WindowOp, bare_pad
from .plan import Outcome, Plan, takes_every_input
from .refusal import Refusal
from .specialize import RemainderGuard

COPIES_IN_MODE = "torch pads a copy for a padding_mode"


class Subject(enum.Enum):
    """What a decision is about, if that is not an op of a known type."""

    PAD = "pad"
    POOL = "pool"
    FLIP = "flip"
    MODULE = "module"
    MODEL = "model"


class NoTable(enum.Enum):
    """Pads that no table describes."""

    COMPUTED = "computed"
    TENSOR = "another tensor"


class CatPads(NamedTuple):
    """What a `cat` adds. `table` has the one axis."""

    table: PadTable
    dim: int


class Bound(NamedTuple):
    """`least <= argument.size(dim) <= most`, for an argument of a module's `forward`."""

    argument: str
    dim: int
    least: int
    most: int | None

    def __str__(self) -> str:
        size = f"{self.argument}.size({self.dim})"
        if self.most is None:
            return f"{size} >= {self.least}"
        if self.least <= 1:
            return f"{size} <= {self.most}"
        return f"{self.least} <= {size} <= {self.most}"


class BeforeAfter(NamedTuple):
    before: int
    after: int


@dataclass(frozen=True)
class Decision:
    """What happens at a site: nothing, unless it is `Planned`. `reason` is only ever shown."""

    name: str  # the path of a module, or else the name of a node
    subject: OpType | Subject
    was: str
    outcome: Outcome
    reason: str | Refusal = ""
    pads: PadTable | CatPads | NoTable | None = None  # all that the model's code pads
    bounds: tuple[Bound, ...] = ()  # outside them the proof does not hold
    under_guards: bool = False  # it rests on the sizes that a program's guards admit
    mirrored: tuple[int, ...] = ()  # the dims, counted from the end
    copied_cells: BeforeAfter | None = None  # without and with the mirror
    copied_bytes: BeforeAfter | None = None  # on the example inputs
    advice: tuple[str, ...] = ()  # what an option would do to its pad

    @property
    def is_refusal(self) -> bool:
        return self.outcome is Outcome.UNCHANGED

    @property
    def is_flip(self) -> bool:
        return self.subject is Subject.FLIP

    @property
    def has_pad(self) -> bool:
        return self.outcome in (Outcome.CONSTANT_PAD, Outcome.VARYING_PAD)

    @property
    def kernel(self) -> tuple[int, ...] | None:
        return None

    @property
    def padded_op(self) -> PaddedOp | None:
        """The convolution or pool, if it has a plan for its pad."""
        return None

    def advised(self, advice: str) -> Self:
        return replace(self, advice=(*self.advice, advice))

    def under(self, path: str) -> Self:
        """The same decision, for a site of the module at `path`."""
        return replace(self, name=".".join(filter(None, (path, self.name))))


@dataclass(frozen=True, kw_only=True)
class Planned(Decision):
    op: WindowOp  # as specialized, mirrored and fitted to the target
    plan: Plan
    guard: RemainderGuard | None = None
    kernel_known: bool = True

    @property
    def kernel(self) -> tuple[int, ...] | None:
        is_known = self.kernel_known and isinstance(self.subject, OpType)
        return tuple(window.kernel for window in self.op.windows) if is_known else None

    @property
    def padded_op(self) -> PaddedOp | None:
        is_op = isinstance(self.subject, OpType)
        return self.op if is_op and isinstance(self.op, PaddedOp) else None


def on_op(
    name: str, was: str, op: WindowOp, plan: Plan, guard: RemainderGuard | None = None
) -> Planned:
    subject, reason = OpType(op.kind, len(op.windows)), _why_padded(op, plan)
    return Planned(
        name, subject, was, plan.outcome, reason, op.table, op=op, plan=plan, guard=guard
    )


def on_pad(
    name: str, was: str, table: PadTable, reason: str, guard: RemainderGuard | None = None
) -> Planned:
    """The decision on a pad that no op takes in."""
    op, plan = bare_pad(table), Plan((), table)
    return Planned(
        name, Subject.PAD, was, plan.outcome, reason, table, op=op, plan=plan, guard=guard
    )


def refused(name: str, subject: OpType | Subject, was: str, refusal: Refusal) -> Decision:
    return Decision(name, subject, was, Outcome.UNCHANGED, refusal)


def refused_model(model: object, refusal: Refusal) -> Decision:
    return refused(type(model).__name__, Subject.MODEL, "model", refusal)


def as_run_eagerly(decision: Planned, uneven: str) -> Planned:
    """The decision as it holds for a module, which picks its plan at each size."""
    has_table = decision.pads is not NoTable.COMPUTED
    op = decision.padded_op
    may_be_short = decision.has_pad and op is not None and not takes_every_input(op, {})
    needs_size = decision.outcome is Outcome.VARYING_PAD or may_be_short
    if uneven == "pad" or not needs_size or not has_table:
        return decision
    return replace(decision, reason=f"when traced; an eager call follows uneven={uneven!r}")


def _why_padded(op: WindowOp, plan: Plan) -> str:
    if plan.outer.is_empty:
        return COPIES_IN_MODE if op.fold == "whole" and op.table.mode != "constant" else ""
    if not plan.outer.is_constant:
        return "the pad varies with the size"
    if op.fold == "none":
        return "the op cannot pad this way"
    pairs = [axis.values[0] for axis in plan.outer.axes]
    if min(map(min, pairs)) < 0:
        return "it crops"
    pads_both_sides = max(map(min, pairs)) > 0
    if op.kind.has_weight or not pads_both_sides:
        return "uneven"
    if isinstance(op, PaddedOp) and op.risks_wrong_gradient:
        return "with padding of its own, older torch gets its gradient wrong on CUDA"
    return "past the op's own limit"
