"""The pass on one graph: find, plan, mirror if asked to, and emit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import fx

from .core.decision import Decision
from .graph.emitting.apply import apply
from .graph.emitting.shared import modules_in_conflict
from .graph.emitting.steps import Context, Step, plan_step
from .graph.finding.find import find
from .graph.finding.tidy import tidy
from .graph.nodes.dialects import fetch, graphs_in, is_pinned, module_calls
from .graph.site import Findings, LonePad, PaddedSite
from .graph.sizes import fakes
from .mirror.run import Mirror

_MOST_ROUNDS = 5


def prepare(gm: fx.GraphModule, recorded: bool, only_constant_pads: bool = False) -> None:
    """Tidy a graph and those inside it. This comes before any example is run on them."""

    def record(part: fx.GraphModule) -> None:
        part.recompile()
        fakes.refresh(gm)

    for part in graphs_in(gm):
        on_change = functools.partial(record, part)
        tidy(part, part.graph, recorded, on_change, only_constant_pads=only_constant_pads)


def rewrite(
    gm: fx.GraphModule, context: Context, refresh: Callable[[], None] | None = None
) -> dict[fx.Node, Decision]:
    """Find, plan and apply, in place. `refresh` records the sizes of new nodes."""
    # An edit may free a pad of the user that held it back. Another round needs the sizes of the
    # new nodes, which an example does not have.
    repeatable = not (context.examples or (context.recorded and not refresh))
    stateless = {path for path in module_calls(gm.graph) if not fetch(gm, path).state_dict()}
    decisions: dict[fx.Node, Decision] = {}
    for round_number in range(_MOST_ROUNDS if repeatable else 1):
        if round_number and refresh:
            refresh()
        found, steps, planned_with = _plan(gm, context)
        may_free_more = _may_free_more(found)
        mirror = Mirror(gm, steps, planned_with) if context.mirror and round_number == 0 else None
        if mirror:
            steps = mirror.insert_flips()
        if round_number == 0:
            decisions = _decisions(gm.graph, found, steps) | (
                mirror.flip_decisions() if mirror else {}
            )
        needed = [step for step in steps if not step.settled]
        apply(gm, gm.graph, needed)
        if mirror:
            mirror.mirror_kernels()
        if not (needed and may_free_more):
            break
    _drop_unused_modules(gm, stateless)
    return decisions


def _plan(gm: fx.GraphModule, context: Context) -> tuple[Findings, list[Step], Context]:
    """Where the calls of one module do not agree, plan again with that module as `shared`."""
    found = find(
        gm,
        gm.graph,
        recorded=context.recorded,
        forms=context.forms,
        converted=context.converted,
        shared=context.shared,
    )
    steps = [plan_step(site, found.shapes, context) for site in found.sites]
    if conflicts := modules_in_conflict(gm, gm.graph, steps):
        assert conflicts.isdisjoint(context.shared), "a module's own padding fits all of its calls"
        return _plan(gm, replace(context, shared=context.shared | conflicts))
    return found, steps, context


def _decisions(graph: fx.Graph, found: Findings, steps: Sequence[Step]) -> dict[fx.Node, Decision]:
    decisions = found.as_written | found.unresolved
    for step in steps:
        # A pad that is well spelled and feeds no op is none of this pass's business.
        if not isinstance(step.site, LonePad) or step.site.reason or not step.settled:
            decisions[step.site.node] = step.decision
    return {node: decisions[node] for node in graph.nodes if node in decisions}


def _may_free_more(found: Findings) -> bool:
    for site in found.sites:
        if not isinstance(site, PaddedSite) or any(len(pad.node.users) > 1 for pad in site.pads):
            return True
    return bool(found.unresolved)


def _drop_unused_modules(gm: fx.GraphModule, stateless: set[str]) -> None:
    """Remove the pad modules whose calls were erased."""
    called = module_calls(gm.graph)
    for path in stateless - called.keys():
        if not is_pinned(path, called):
            gm.delete_submodule(path)
