"""What is to happen at each finding. Nothing here changes the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from ..core.cost import Workload, choose
from ..core.expr import Var
from ..core.geometry import PadTable, own_sizes
from ..core.guard import Guard, specialize
from ..core.plan import Plan, bare_pad, plan
from ..core.spell import spell_pads
from ..report import EVERY_SIZE, UNDER_GUARDS, Row, describe_residues, guard_for, pad_row, site_row
from .dialects import Call, site_name
from .find import Findings, LoosePad, Site
from .guarded import RecordedSizes
from .sizes import Sizes

# The shape that the declared example gives a node.
Example = Callable[[fx.Node], tuple[int, ...]]


@dataclass(frozen=True)
class Step:
    site: Site
    plan: Plan
    guard: Guard | None
    row: Row


@dataclass(frozen=True)
class PadStep:
    loose: LoosePad
    table: PadTable
    guard: Guard | None
    row: Row

    @property
    def respells(self) -> bool:
        return self.loose.awkward or self.guard is not None


def plan_site(
    site: Site, found: Findings, uneven: str, guarded: bool, example: Example | None
) -> Step:
    name, task, call = site_name(site.call.node), site.task, site.call
    sizes = RecordedSizes(found.shapes) if guarded else Sizes(found.shapes)
    own = {var: sizes.of(site.source, int(var.dim)) for var in own_sizes(call.rank)}
    known = {var: size for var, size in own.items() if guarded and isinstance(size, int)}
    lengths = tuple(known.values()) if len(known) == call.rank else None
    guard, holds_for = None, UNDER_GUARDS if guarded and site.pads else EVERY_SIZE
    if example is not None:
        task, residues = specialize(task, _measurer(example, site.source))
        lengths = example(site.source)[-call.rank :]
        if residues:
            guard, holds_for = guard_for(name, residues), describe_residues(residues)
            # Only a residue of the whole stride pins the number of windows.
            strides = {var: w.stride for var, w in zip(own, task.windows, strict=True)}
            known |= {v: r for v, p, r in residues if v in strides and p % strides[v] == 0}
    croppable = site.kernel_known and not call.arguments.get("return_indices")
    workload = _workload(call, sizes, lengths)
    ceil_mode = bool(call.arguments.get("ceil_mode"))
    chosen = choose(task, uneven if croppable else "pad", workload, known, ceil_mode=ceil_mode)
    row = site_row(name, site.was, task, chosen, holds_for)
    if not site.kernel_known:
        row = replace(row, kernel=None, stride=None, dilation=None)
    return Step(site, chosen, guard, row)


def plan_loose(loose: LoosePad, example: Example | None) -> PadStep:
    name, table, guard = site_name(loose.pad.node), loose.table, None
    details = {"reason": loose.reason or "no convolution or pool follows it directly"}
    if example is not None and not table.is_constant and (loose.reason or loose.awkward):
        task, residues = specialize(bare_pad(table), _measurer(example, loose.pad.input))
        table, guard = plan(task).outer, guard_for(name, residues)
        details["holds_for"] = describe_residues(residues)
    was = "computed pad" if loose.awkward or not loose.table.is_constant else "pad"
    return PadStep(loose, table, guard, pad_row(name, was, table, **details))


def _measurer(example: Example, source: fx.Node) -> Callable[[Var], int]:
    def size(var: Var) -> int:
        shape = example(var.owner or source)
        return len(shape) if var.dim == "rank" else shape[int(var.dim)]

    return size


def _workload(call: Call, sizes: Sizes, lengths: tuple[int, ...] | None) -> Workload:
    weight, groups = call.arguments.get("weight"), call.arguments.get("groups")
    outputs: Any = getattr(call.module, "out_channels", None)
    per_group: Any = outputs and vars(call.module)["in_channels"] // groups
    if weight is not None:
        outputs, per_group = (sizes.of(weight, dim - call.rank) for dim in (-2, -1))
    if all(isinstance(count, int) for count in (outputs, per_group, groups)):
        return Workload(per_group * groups, outputs, per_group, lengths)
    return Workload(sizes=lengths)


def is_settled(step: Step, found: Findings) -> bool:
    """Whether the site already reads as it would be written."""
    site, chosen = step.site, step.plan
    if step.guard or chosen.crops or chosen.outer.is_empty or len(site.pads) != 1:
        return False
    if site.call.per_axis("padding") != chosen.inner or site.call.arguments.get("ceil_mode"):
        return False
    sizes = Sizes(found.shapes, site.source)
    spelled = spell_pads(chosen.outer.axes, lambda var: var)
    return [sizes.value(side) for side in site.pads[0].amounts] == spelled
