"""What `explain` adds to the pass's decisions: the options that would help, and measured bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from torch import fx, nn
from torch.export import ExportedProgram

from .. import pipeline
from ..copying.copies import lenient_copy
from ..core.decision import BeforeAfter, Decision, NoTable, Subject, refused_model
from ..core.geometry import NO_PAD, own_sizes
from ..core.kinds import Kind, OpType
from ..core.mirror import mirrored
from ..core.plan import Outcome, make_plan
from ..core.refusal import Refusal
from ..errors import Untraced
from ..integrations.export.driver import transform_program
from ..options import Options
from ..report import Report
from ..verification.inputs import Inputs
from .watch import Copy, watch

Model = nn.Module | ExportedProgram

_BY_MIRRORING = "mirror=True removes it, unless the flips cost more"
_ONLY_EAGERLY = "only an eager call still pads; a trace, an export or a compile does not"


class NamedSite(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def kernel(self) -> tuple[int, ...] | None: ...


def report_on(model: Model, options: Options, inputs: Inputs | None) -> Report:
    """Convert a copy and report on it. A model that cannot be traced is explained unmirrored."""
    try:
        converted, decisions = convert_copy(model, options, lenient_copy)
    except Untraced as error:
        if not _needs_trace(model, options):
            raise
        cause = f"mirror=True needs a graph, and {error.cause}"
        refusal = refused_model(model, Refusal(cause, "Explain an exported program instead"))
        converted, decisions = convert_copy(model, replace(options, mirror=False), lenient_copy)
        decisions.append(refusal)
    return report_of(model, converted, decisions, options, inputs)


def convert_copy(
    model: Model, options: Options, copy: Callable[[nn.Module], nn.Module]
) -> tuple[Model, list[Decision]]:
    """Convert as `transform` does, or as `symbolic_trace` does where the mirror needs a graph."""
    if isinstance(model, ExportedProgram):
        exported = transform_program(model, options)
        return exported.program, exported.decisions
    module = copy(model)
    if _needs_trace(model, options):
        return pipeline.trace(module, options, None)
    return module, pipeline.convert(module, options)


def _needs_trace(model: Model, options: Options) -> bool:
    return options.mirror and not isinstance(model, fx.GraphModule | ExportedProgram)


def report_of(
    original: Model,
    converted: Model,
    decisions: Sequence[Decision],
    options: Options,
    inputs: Inputs | None,
) -> Report:
    """The report on a conversion, with advice, and with the bytes that it copies on `inputs`."""
    advised = [_with_advice(decision, options) for decision in decisions]
    return Report.of(advised) if inputs is None else _measured(advised, original, converted, inputs)


def _with_advice(decision: Decision, options: Options) -> Decision:
    """Add the options that would help. Whether flips are worth it would take a trace to tell."""
    if advice := _by_specializing(decision):
        decision = decision.advised(advice)
    if not options.mirror and _is_even_in_a_mirror(decision):
        decision = decision.advised(_BY_MIRRORING)
    return decision


def _by_specializing(decision: Decision) -> str:
    """Advice on what `specialize_for` would do to a size-dependent pad, if anything."""
    op = decision.padded_op
    if op is None or decision.outcome is not Outcome.VARYING_PAD:
        return ""
    if decision.pads is NoTable.COMPUTED:
        return ""
    period = math.lcm(*(cycle for _, cycle in op.table.cycles))
    sizes = [*own_sizes(len(op.windows)), *(size for size, _ in op.table.cycles)]
    even = []
    for remainder in range(period):
        known = dict.fromkeys(sizes, remainder)
        if make_plan(replace(op, table=op.table.at(known)), known).outer.is_empty:
            even.append(str(remainder))
    if not even:
        return "specialize_for makes it constant"
    return f"specialize_for removes it at n%{period}={','.join(even)}"


def _is_even_in_a_mirror(decision: Decision) -> bool:
    op = decision.padded_op
    if op is None or not decision.has_pad:
        return False
    axes = make_plan(op).outer.axes
    image = mirrored(op, [dim for dim in range(-len(axes), 0) if axes[dim] != NO_PAD], {})
    return image is not None and make_plan(image).outer.is_empty


def _measured(
    decisions: Sequence[Decision], original: Model, converted: Model, inputs: Inputs
) -> Report:
    """Report the bytes that each site copies. A copy of no known site becomes a site itself."""
    before, after = watch(original, *inputs), watch(converted, *inputs)
    root = type(original).__name__
    sites = [decision for decision in decisions if not decision.is_flip]
    flips = [decision for decision in decisions if decision.is_flip]

    def by_site(copies: Sequence[Copy]) -> dict[int, list[Copy]]:
        owned = defaultdict(list)
        for copy in copies:
            index = site_of(copy, sites, root)
            if index is None:
                index = len(sites)
                sites.append(_on_unexplained(copy, root))
            owned[index].append(copy)
        return owned

    old, new = by_site(before.copies), by_site(after.copies)
    sites = [_with_bytes(site, old[index], new[index]) for index, site in enumerate(sites)]
    return Report.of(sites + flips, max(0, after.flipped - before.flipped) if flips else 0)


def _with_bytes(site: Decision, before: Sequence[Copy], after: Sequence[Copy]) -> Decision:
    copied = BeforeAfter(_size(before), _size(after))
    site = replace(site, copied_bytes=copied)
    is_folded = site.outcome is Outcome.SYMMETRIC and not site.reason
    return site.advised(_ONLY_EAGERLY) if is_folded and copied.after > 0 else site


def site_of(copy: Copy, sites: Sequence[NamedSite], root: str) -> int | None:
    """The index of the site at the copy's op, at its maker, or else at a module around the op."""
    names = ["" if site.name == root else site.name for site in sites]
    for path in (copy.op, copy.maker, *_ancestors(copy.op)):
        found = [index for index, name in enumerate(names) if name == path]
        if path not in (copy.op, copy.maker):  # the site of an op there is that op's own
            found = [index for index in found if sites[index].kernel is None]
        if found:
            return next((i for i in found if sites[i].kernel == copy.kernel), found[0])
    # A proved graph may run a child's op itself.
    inside = [i for i, name in enumerate(names) if copy.op in _ancestors(name)[:2]]
    return next((i for i in inside if sites[i].kernel == copy.kernel), None)


def _ancestors(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:end]) for end in reversed(range(len(parts)))]


def _on_unexplained(copy: Copy, root: str) -> Decision:
    subject = OpType(Kind.CONV, len(copy.kernel)) if copy.kernel else Subject.POOL
    was, outcome = ("output crop", Outcome.CROP) if copy.is_crop else ("pad", Outcome.CONSTANT_PAD)
    return Decision(copy.op or root, subject, was, outcome, "only the example's run shows it")


def _size(copies: Sequence[Copy]) -> int:
    return sum(copy.size for copy in copies)
