"""The pass on one graph: plan every site, then change the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from ..report import EVERY_SIZE, UNDER_GUARDS, Row
from .dialects import fetch, set_input, site_name
from .emit import emitter_at, erase_orphans, redirect
from .find import find, is_pinned
from .settings import apply_settings
from .steps import Example, PadStep, Step, is_settled, plan_loose, plan_site
from .transposed import Fold

# It may emit a site in its own way, and then returns True.
Claim = Callable[[Step], bool]

_MOST_ROUNDS = 4


def rewrite(
    gm: fx.GraphModule,
    uneven: str,
    *,
    guarded: bool = False,
    example: Example | None = None,
    claim: Claim | None = None,
    refresh: Callable[[], None] | None = None,
) -> list[Row]:
    """Change `gm`'s graph in place. `refresh` records the sizes of new nodes in a guarded graph."""
    rows, again = _rewrite_once(gm, uneven, guarded, example, claim)
    # Another round needs the sizes of the new nodes, which an example does not have.
    for _ in range(0 if example or claim or (guarded and not refresh) else _MOST_ROUNDS):
        if again and refresh:
            refresh()
        again = again and _rewrite_once(gm, uneven, guarded, None, None)[1]
    return rows


def _rewrite_once(
    gm: fx.GraphModule, uneven: str, guarded: bool, example: Example | None, claim: Claim | None
) -> tuple[list[Row], bool]:
    """Also says whether an edit may have freed a pad or a crop of the user that held it back."""
    found = find(gm, gm.graph, guarded=guarded)
    steps = {s.call.node: plan_site(s, found, uneven, guarded, example) for s in found.sites}
    pads = {loose.pad.node: plan_loose(loose, example) for loose in found.loose}
    holds_for = UNDER_GUARDS if guarded else EVERY_SIZE
    rows = found.refusals | {node: step.row for node, step in steps.items()}
    rows |= {f.call.node: f.row(site_name(f.call.node), holds_for) for f in found.folds}
    rows |= {node: pad.row for node, pad in pads.items() if pad.loose.reason or pad.respells}
    report = [rows[node] for node in gm.graph.nodes if node in rows]

    edits: dict[fx.Node, Step | PadStep | Fold] = {fold.crops[-1]: fold for fold in found.folds}
    edits.update((node, pad) for node, pad in pads.items() if pad.respells)
    edits.update((n, step) for n, step in steps.items() if claim or not is_settled(step, found))
    shares_pads = any(len(pad.node.users) > 1 for site in found.sites for pad in site.pads)
    _edit(gm, edits, claim)
    return report, bool(edits and (found.loose or found.folds or found.refusals or shares_pads))


def _edit(
    gm: fx.GraphModule, edits: dict[fx.Node, Step | PadStep | Fold], claim: Claim | None
) -> None:
    called = {node.target for node in gm.graph.find_nodes(op="call_module")}
    settings, orphans = {}, []
    crops: list[fx.Node] = []
    # Last first: an earlier change then redirects the nodes that a later one has added.
    for node in reversed([node for node in gm.graph.nodes if node in edits]):
        edit = edits[node]
        if isinstance(edit, Fold):
            redirect(node, edit.call.node)
            settings[edit.call.node] = edit.settings
            crops += edit.crops
        elif isinstance(edit, PadStep):
            emitter = emitter_at(node, edit.loose.pad.input, node)
            redirect(node, emitter.padded(edit.table, edit.guard))
            orphans.append(node)
        else:
            orphans += node.all_input_nodes
            if not (claim and claim(edit)):
                _emit(edit)
                settings[node] = edit.site.settings(edit.plan)
    apply_settings(gm, settings)
    erase_orphans(gm, orphans + crops, also=crops)
    _drop_unused_modules(gm, called)


def _emit(step: Step) -> None:
    site, node = step.site, step.site.call.node
    emitter = emitter_at(node, site.source, site.pads[0].node if site.pads else None)
    padded = emitter.padded(step.plan.outer, step.guard)
    set_input(node, padded)
    if step.plan.crops:
        emitter.crop_output(step.plan.crops, site.task.windows)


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
