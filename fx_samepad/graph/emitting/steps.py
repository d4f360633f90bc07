"""What is to happen at each site. Nothing here changes the graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, fx, nn

from ...core.cost import Workload, choose
from ...core.decision import Planned, on_op, on_pad
from ...core.expr import Var
from ...core.forms import Forms
from ...core.geometry import own_sizes
from ...core.ops import PaddedOp
from ...core.plan import Plan, make_plan, shortest_sizes
from ...core.specialize import RemainderGuard, Residue, guard_for, specialize
from ...core.spell import spell_pads
from ..nodes.dialects import Call, is_aten, site_name
from ..site import CroppedSite, LonePad, PaddedSite, Site
from ..sizes.arithmetic import Sizes
from ..sizes.recorded import RecordedSizes
from ..sizes.shapes import Shapes

# The shape that one run on the declared inputs gave a node.
Example = Callable[[fx.Node], tuple[int, ...]]


@dataclass(frozen=True)
class Context:
    """What the planner is told about a graph."""

    uneven: str = "pad"
    recorded: bool = False  # the sizes recorded on its nodes hold for every input
    examples: Sequence[Example] = ()  # one for each time that `specialize_for` ran it
    name: Callable[[fx.Node], str] = site_name
    mirror: bool = False
    forms: Forms = field(default_factory=Forms)
    converted: Container[fx.Node] = ()  # ops that took in their padding before they were captured
    shared: frozenset[str] = frozenset()  # the modules whose calls would not agree on a padding
    # The tensors behind a program's placeholders. None if stored tensors must stay the user's own.
    lifted: Mapping[fx.Node, Tensor] | None = None


@dataclass(frozen=True)
class Step:
    """A decision with the nodes that it is about. A `settled` site already reads as planned."""

    site: Site
    decision: Planned
    settled: bool = False

    @property
    def plan(self) -> Plan:
        return self.decision.plan

    @property
    def guard(self) -> RemainderGuard | None:
        return self.decision.guard


def plan_step(site: Site, shapes: Shapes, context: Context) -> Step:
    if isinstance(site, PaddedSite):
        return _plan_padded(site, shapes, context)
    if isinstance(site, CroppedSite):
        return _plan_cropped(site, context)
    return _plan_pad(site, context)


def _plan_cropped(site: CroppedSite, context: Context) -> Step:
    op = context.forms.restricted(site.op)
    plan = make_plan(op)
    decision = on_op(context.name(site.node), site.was, op, plan)
    reason = context.forms.objection_to(op)
    settings = site.call.per_axis("padding"), site.call.per_axis("output_padding")
    settled = bool(plan.crops) and settings == (plan.inner, plan.output_padding)
    return Step(site, replace(decision, reason=reason, under_guards=context.recorded), settled)


def _plan_padded(site: PaddedSite, shapes: Shapes, context: Context) -> Step:
    call, name = site.call, context.name(site.node)
    sizes = RecordedSizes(shapes, context.forms.multiples) if context.recorded else Sizes(shapes)
    known = _fixed_sizes(site, sizes) if context.recorded else {}
    lengths = tuple(known.values()) if len(known) == call.rank else None
    if isinstance(sizes, RecordedSizes):
        known = sizes.stride_remainders(site.unpadded, site.op.windows) | known
    if context.examples:
        lengths = context.examples[0](site.unpadded)[-call.rank :]

    op, residues = _specialized(site, context.examples)
    known |= _whole_stride_remainders(residues, op)
    op = context.forms.restricted(op)
    croppable = site.kernel_known and not (site.needs_copy or call.arguments.get("return_indices"))
    # A crop is chosen by the size, which may differ between the calls of a module.
    uneven = context.uneven if croppable and site.node.target not in context.shared else "pad"
    ceil_mode = bool(call.arguments.get("ceil_mode"))
    is_guarded = context.recorded and uneven != "pad" and _guard_against_short_inputs(site, op)
    workload = _workload(call, sizes, lengths)
    chosen = choose(op, uneven, workload, known, ceil_mode=ceil_mode, is_long_enough=is_guarded)
    decision = on_op(name, site.was, op, chosen, guard_for(name, residues))
    decision = replace(
        decision,
        reason=context.forms.objection_to(op) or decision.reason,
        under_guards=context.recorded and bool(site.pads),
        kernel_known=site.kernel_known,
    )
    if site.untabled:
        decision = site.untabled.noted_in(decision)
    return Step(
        site, decision, settled=not residues and _is_written_as_planned(site, call, chosen, shapes)
    )


def _guard_against_short_inputs(site: PaddedSite, op: PaddedOp) -> bool:
    """Have Dynamo compile again for an input that is too short. False for any other graph.

    A program takes no new guard, and lets a size of 1 past those that it has.
    """
    example = site.unpadded.meta.get("example_value")
    if is_aten(site.node.target) or not isinstance(example, Tensor):
        return False
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    sizes = shortest_sizes(op).items()
    return all(guard_or_false(example.shape[int(size.dim)] >= least) for size, least in sizes)


def _plan_pad(site: LonePad, context: Context) -> Step:
    name = context.name(site.node)
    op, residues = _specialized(
        site, context.examples if site.reason or site.needs_respelling else ()
    )
    decision = on_pad(name, site.was, op.table, _why_alone(site), guard_for(name, residues))
    return Step(site, decision, settled=not (residues or site.needs_respelling))


def _why_alone(site: LonePad) -> str:
    if site.reason:
        return site.reason
    if any(user.op == "output" for user in site.node.users):
        return "it is returned; a trace or an export of its caller can fold it into an op there"
    return "no convolution or pool follows it directly"


def _specialized(
    site: PaddedSite | LonePad, examples: Sequence[Example]
) -> tuple[PaddedOp, tuple[Residue, ...]]:
    """The op at the examples' residues, and those. A site that meets two keeps its table."""
    results = {specialize(site.op, _size_reader(example, site.unpadded)) for example in examples}
    return results.pop() if len(results) == 1 else (site.op, ())


def _size_reader(example: Example, unpadded: fx.Node) -> Callable[[Var], int]:
    def size(var: Var) -> int:
        shape = example(var.owner or unpadded)
        return len(shape) if var.dim == "rank" else shape[int(var.dim)]

    return size


def _fixed_sizes(site: PaddedSite, sizes: Sizes) -> dict[Var, int]:
    known = {}
    for var in own_sizes(len(site.op.windows)):
        size = sizes.of(site.unpadded, int(var.dim))
        if isinstance(size, int):
            known[var] = size
    return known


def _whole_stride_remainders(residues: Sequence[Residue], op: PaddedOp) -> dict[Var, int]:
    """The residues that span a whole stride, and so say where the last window ends."""
    pinned = {}
    for own, window in zip(own_sizes(len(op.windows)), op.windows, strict=True):
        for size, period, remainder in residues:
            if size == own and period % window.stride == 0:
                pinned[own] = remainder
    return pinned


class Channels(NamedTuple):
    inputs: int
    outputs: int


def channels_of(call: Call, sizes: Sizes) -> Channels | None:
    """A conv's channel counts; None for a pool, or if the weight's shape is not known."""
    if not call.kind.has_weight:
        return None
    groups = call.arguments["groups"]
    if call.module is not None:
        stored = call.module._parameters.get("weight")
        if stored is None or nn.parameter.is_lazy(stored):
            return Channels(vars(call.module)["in_channels"], vars(call.module)["out_channels"])
        whole, per_group = stored.shape[:2]
    else:
        weight = call.arguments["weight"]
        whole, per_group = (sizes.of(weight, dim - call.rank) for dim in (-2, -1))
    if not all(isinstance(count, int) for count in (whole, per_group, groups)):
        return None
    if call.kind.is_transposed:
        return Channels(whole, per_group * groups)
    return Channels(per_group * groups, whole)


def _workload(call: Call, sizes: Sizes, lengths: tuple[int, ...] | None) -> Workload:
    channels = channels_of(call, sizes)
    if channels is None:
        return Workload(sizes=lengths)
    return Workload(*channels, channels.inputs // call.arguments["groups"], lengths)


def _is_written_as_planned(site: PaddedSite, call: Call, chosen: Plan, shapes: Shapes) -> bool:
    """Whether the site is already written as the plan would be."""
    if chosen.crops or chosen.outer.is_empty or len(site.pads) != 1:
        return False
    if call.per_axis("padding") != chosen.inner or call.arguments.get("ceil_mode"):
        return False
    sizes = Sizes(shapes, site.unpadded)
    written = [sizes.value(side) for side in site.pads[0].amounts]
    return written == spell_pads(chosen.outer.axes, lambda var: var)
