"""The pass on one graph: plan every site, then change the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import fx

from ..copies import twin
from ..core.cost import Workload, choose
from ..core.expr import Var
from ..core.geometry import own_sizes
from ..core.guard import Guard, specialize
from ..core.plan import Plan, bare_pad, plan
from ..core.spell import spell_pads
from ..nn.plain import configure
from ..report import (
    EVERY_SIZE,
    UNDER_GUARDS,
    Row,
    describe_residues,
    guard_for,
    pad_row,
    site_row,
)
from .dialects import WINDOW_OPS, Call, fetch, read_call, set_input, site_name, write_call
from .emit import emitter_at, erase_orphans, redirect
from .find import Findings, LoosePad, Site, find, is_pinned
from .guarded import RecordedSizes
from .sizes import Sizes
from .transposed import Fold

# The shape that the declared example gives a node.
Example = Callable[[fx.Node], tuple[int, ...]]

_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Step:
    site: Site
    plan: Plan
    guard: Guard | None
    row: Row


def rewrite(
    gm: fx.GraphModule,
    uneven: str,
    *,
    guarded: bool = False,
    example: Example | None = None,
    claim: Callable[[Step], bool] | None = None,
    refresh: Callable[[], None] | None = None,
) -> list[Row]:
    """Change `gm`'s graph in place. `claim` may emit a site in its own way and return True.

    `refresh` records the sizes of new nodes in a guarded graph.
    """
    rows, again = _rewrite_once(gm, uneven, guarded, example, claim)
    # Another round needs the sizes of the new nodes, which an example does not have.
    for _ in range(0 if example or claim or (guarded and not refresh) else _MOST_ROUNDS):
        if again and refresh:
            refresh()
        again = again and _rewrite_once(gm, uneven, guarded, None, None)[1]
    return rows


def _rewrite_once(
    gm: fx.GraphModule,
    uneven: str,
    guarded: bool,
    example: Example | None,
    claim: Callable[[Step], bool] | None,
) -> tuple[list[Row], bool]:
    """Also says whether an edit may have freed a pad or a crop of the user that held it back."""
    found = find(gm, gm.graph, guarded=guarded)
    steps = [_plan_site(site, found, uneven, guarded, example) for site in found.sites]
    loose = [(pad, *_plan_loose(pad, example)) for pad in found.loose]
    rows = found.refusals | {step.site.call.node: step.row for step in steps}
    rows |= {
        fold.call.node: fold.row(site_name(fold.call.node), UNDER_GUARDS if guarded else EVERY_SIZE)
        for fold in found.folds
    }
    rows |= {
        pad.pad.node: row for pad, _, guard, row in loose if pad.reason or pad.awkward or guard
    }
    report = [rows[node] for node in gm.graph.nodes if node in rows]

    settings = {step.site.call.node: step.site.settings(step.plan) for step in steps}
    settings |= {fold.call.node: fold.settings for fold in found.folds}
    shares_pads = any(len(pad.node.users) > 1 for site in found.sites for pad in site.pads)
    pending = [step for step in steps if claim or not _is_settled(step, found)]
    orphans = [node for step in pending for node in step.site.call.node.all_input_nodes]
    called = {node.target for node in gm.graph.find_nodes(op="call_module")}
    # Last first: an earlier change then redirects the nodes that a later one has added.
    edits: dict[fx.Node, Any] = {step.site.call.node: step for step in pending}
    edits |= {pad.pad.node: (pad, *rest) for pad, *rest, _ in loose if pad.awkward or rest[1]}
    edits |= {fold.crops[-1]: fold for fold in found.folds}
    for node in reversed([node for node in gm.graph.nodes if node in edits]):
        edit = edits[node]
        if isinstance(edit, Fold):
            redirect(node, edit.call.node)
            orphans.append(node)
        elif not isinstance(edit, Step):
            pad, table, guard = edit
            redirect(node, emitter_at(node, pad.pad.input, node).padded(table, guard))
            orphans.append(node)
        elif claim and claim(edit):
            del settings[node]
        else:
            _emit(edit)
    changed = {step.site.call.node for step in pending} | {f.call.node for f in found.folds}
    _apply(gm, settings, changed, called)
    erase_orphans(gm, orphans, also=[node for fold in found.folds for node in fold.crops])
    _drop_unused_modules(gm, called)
    return report, bool(edits and (found.loose or found.folds or found.refusals or shares_pads))


def _plan_site(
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


def _plan_loose(loose: LoosePad, example: Example | None) -> tuple[Any, Guard | None, Row]:
    name, table, guard = site_name(loose.pad.node), loose.table, None
    details = {"reason": loose.reason or "no convolution or pool follows it directly"}
    if example is not None and not table.is_constant and (loose.reason or loose.awkward):
        task, residues = specialize(bare_pad(table), _measurer(example, loose.pad.input))
        table, guard = plan(task).outer, guard_for(name, residues)
        details["holds_for"] = describe_residues(residues)
    was = "computed pad" if loose.awkward or not loose.table.is_constant else "pad"
    return table, guard, pad_row(name, was, table, **details)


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


def _is_settled(step: Step, found: Findings) -> bool:
    """Whether the site already reads as it would be written."""
    site, chosen = step.site, step.plan
    if step.guard or chosen.crops or chosen.outer.is_empty or len(site.pads) != 1:
        return False
    if site.call.per_axis("padding") != chosen.inner or site.call.arguments.get("ceil_mode"):
        return False
    sizes = Sizes(found.shapes, site.source)
    spelled = spell_pads(chosen.outer.axes, lambda var: var)
    return [sizes.value(side) for side in site.pads[0].amounts] == spelled


def _emit(step: Step) -> None:
    site, node = step.site, step.site.call.node
    emitter = emitter_at(node, site.source, site.pads[0].node if site.pads else None)
    padded = emitter.padded(step.plan.outer, step.guard)
    set_input(node, padded)
    if step.plan.crops:
        emitter.crop_output(step.plan.crops, site.task.windows)


def _apply(
    gm: fx.GraphModule,
    settings: dict[fx.Node, dict[str, Any]],
    changed: set[fx.Node],
    called: set[Any],
) -> None:
    calls: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in gm.graph.nodes:
        if node.op == "call_module":
            calls[node.target].append(node)
        elif node in changed and node in settings:
            write_call(node, settings[node])
    for path, nodes in calls.items():
        if changed.isdisjoint(nodes):
            continue
        # One module has one padding. A call that needs another becomes a functional one.
        if changed.issuperset(nodes) and not is_pinned(path, called):
            gm.set_submodule(path, module := twin(fetch(gm, path)))
            configure(module, settings[nodes[0]])
        state = vars(fetch(gm, path))
        for node in (node for node in nodes if node in changed):
            if any(state.get(name) != value for name, value in settings[node].items()):
                _make_functional(gm, node, settings[node])


def _make_functional(gm: fx.GraphModule, node: fx.Node, settings: dict[str, Any]) -> None:
    call = read_call(gm, node)
    assert call is not None and call.module is not None
    arguments = call.arguments | settings
    with gm.graph.inserting_before(node):
        for name in ("weight", "bias") if call.kind.startswith("conv") else ():
            absent = call.module._parameters.get(name, name) is None
            arguments[name] = None if absent else gm.graph.get_attr(f"{node.target}.{name}")
        mode = arguments.get("padding_mode", "zeros")
        if mode != "zeros":
            amounts = [n for n in reversed(arguments["padding"]) for _ in range(2)]
            arguments["input"] = gm.graph.call_function(F.pad, (call.input, amounts, mode))
            arguments["padding"] = 0
        target = getattr(F, call.op)
        values = tuple(arguments[name] for name in WINDOW_OPS[target].parameters)
        functional = gm.graph.call_function(target, values)
    functional.meta.update(node.meta)
    node.replace_all_uses_with(functional)
    gm.graph.erase_node(node)


def _drop_unused_modules(gm: fx.GraphModule, called: set[Any]) -> None:
    """Remove the pad modules whose calls were erased. They hold no state."""
    left = {node.target for node in gm.graph.nodes if node.op == "call_module"}
    for path in called - left:
        module = fetch(gm, path)
        if not is_pinned(path, left) and not module.state_dict():
            gm.delete_submodule(path)


def graphs_in(gm: fx.GraphModule) -> list[fx.GraphModule]:
    """A graph and those that it hands to `cond`, `no_grad`, autocast and the like."""
    values = [fetch(gm, node.target) for node in gm.graph.find_nodes(op="get_attr")]
    nested = [
        part for value in values if isinstance(value, fx.GraphModule) for part in graphs_in(value)
    ]
    return list(dict.fromkeys([gm, *nested]))
