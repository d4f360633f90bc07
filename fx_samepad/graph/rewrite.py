"""The one place that applies planned steps to a graph.

An op takes in what its own padding can hold, and the rest is respelled in front of it:

    p = pad(x, [2, 3, 2, 3])                p = pad(x, [0, 1, 0, 1])
    y = conv2d(p, w, padding=0)      ->     y = conv2d(p, w, padding=2)

With `uneven="crop"` it pads too far instead, and drops the windows that it gained:

    p = pad(x, [1, 2, 1, 2])                z = conv2d(x, w, padding=2)
    y = conv2d(p, w, padding=0)      ->     y = z[..., 1:, 1:].clone()

A transposed convolution takes in the crop behind it:

    z = conv_transpose2d(x, w, padding=0)
    y = z[..., 1:-1, 1:-1]           ->     y = conv_transpose2d(x, w, padding=1)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import fx, nn

from ..report import Row
from . import fakes
from .dialects import fetch, is_pinned, module_calls, set_input, write_call
from .emit import emitter_at, erase_orphans, redirect
from .find import find
from .leaves import Settings, configure, own_copy
from .mirror.run import Mirror
from .shared import modules_in_conflict
from .site import Findings
from .steps import Context, Step, plan_step
from .tidy import tidy

# A consumer's own way to write a site. It returns False to leave that one to the usual way.
Claim = Callable[[Step], bool]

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
    gm: fx.GraphModule,
    context: Context,
    *,
    claim: Claim | None = None,
    refresh: Callable[[], None] | None = None,
) -> list[Row]:
    """Find, plan and apply, in place. `refresh` records the sizes of new nodes."""
    # An edit may free a pad of the user that held it back. Another round needs the sizes of the
    # new nodes, which an example does not have.
    repeatable = not (context.examples or claim or (context.recorded and not refresh))
    stateless = {path for path in module_calls(gm.graph) if not fetch(gm, path).state_dict()}
    rows: list[Row] = []
    for round_number in range(_MOST_ROUNDS if repeatable else 1):
        if round_number and refresh:
            refresh()
        found, steps, planned_with = _plan(gm, context)
        may_free_more = _may_free_more(found)
        mirror = Mirror(gm, steps, planned_with) if context.mirror and round_number == 0 else None
        if mirror:
            steps = mirror.insert_flips()
        if round_number == 0:
            rows = _rows(gm.graph, found, steps) + (mirror.flip_rows() if mirror else [])
        needed = [step for step in steps if not step.settled or (claim and step.site.call)]
        apply(gm, gm.graph, needed, claim)
        if mirror:
            mirror.mirror_kernels()
        if not (needed and may_free_more):
            break
    _drop_unused_modules(gm, stateless)
    return rows


def _plan(gm: fx.GraphModule, context: Context) -> tuple[Findings, list[Step], Context]:
    """Where the calls of one module do not agree, plan again with that module as `shared`."""
    found = find(
        gm, gm.graph, recorded=context.recorded, multiples=context.multiples, shared=context.shared
    )
    steps = [plan_step(site, found.shapes, context) for site in found.sites]
    if conflicts := modules_in_conflict(gm, gm.graph, steps):
        assert conflicts.isdisjoint(context.shared), "a module's own padding fits all of its calls"
        return _plan(gm, replace(context, shared=context.shared | conflicts))
    return found, steps, context


def apply(root: nn.Module, graph: fx.Graph, steps: Sequence[Step], claim: Claim | None) -> None:
    """Carry the steps out. A step that is claimed changes no module of `root`."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    settings: dict[fx.Node, Settings] = {}
    orphans: list[fx.Node] = []
    crops: list[fx.Node] = []
    # Last first: an earlier change then redirects the nodes that a later one has added.
    for step in sorted(steps, key=lambda step: -position[step.site.node]):
        site = step.site
        orphans += site.node.all_input_nodes if site.call else [site.node]
        crops += site.crops
        if claim and claim(step):
            continue
        _emit(step)
        if site.call:
            settings[site.node] = site.settings(step.plan)
    _apply_settings(root, graph, settings)
    erase_orphans(root, orphans + crops, also=crops)


def _emit(step: Step) -> None:
    site = step.site
    if site.crops:
        redirect(site.crops[-1], site.node)
        return
    emitter = emitter_at(site)
    padded = emitter.padded(step.plan.outer, step.guard)
    if site.call is None:
        redirect(site.node, padded)
        return
    set_input(site.node, padded)
    if step.plan.crops:
        emitter.crop_output(step.plan.crops, site.task.windows)


def _apply_settings(root: nn.Module, graph: fx.Graph, settings: dict[fx.Node, Settings]) -> None:
    """The calls of one module agree on its settings, and a leaf's module needs no new ones."""
    for node in settings:
        if node.op == "call_function":
            write_call(node, settings[node])
    calls = module_calls(graph)
    for path, nodes in calls.items():
        if all(node in settings for node in nodes) and not is_pinned(path, calls):
            root.set_submodule(path, own_copy(fetch(root, path)))
            configure(fetch(root, path), settings[nodes[0]])


def _rows(graph: fx.Graph, found: Findings, steps: Sequence[Step]) -> list[Row]:
    rows = found.as_written | found.refusals
    for step in steps:
        # A pad that is well spelled and feeds no op is none of this pass's business.
        if step.site.call or step.site.reason or not step.settled:
            rows[step.site.node] = step.row
    return [rows[node] for node in graph.nodes if node in rows]


def _may_free_more(found: Findings) -> bool:
    for site in found.sites:
        shares_a_pad = any(len(pad.node.users) > 1 for pad in site.pads)
        if site.call is None or site.crops or shares_a_pad:
            return True
    return bool(found.refusals)


def _drop_unused_modules(gm: fx.GraphModule, stateless: set[str]) -> None:
    """Remove the pad modules whose calls were erased."""
    called = module_calls(gm.graph)
    for path in stateless - called.keys():
        if not is_pinned(path, called):
            gm.delete_submodule(path)


def graphs_in(gm: fx.GraphModule) -> list[fx.GraphModule]:
    """A graph and those that it hands to `cond`, `no_grad`, autocast and the like."""
    graphs = [gm]
    modules = dict(gm.named_modules(remove_duplicate=False))
    for node in gm.graph.find_nodes(op="get_attr"):
        value = modules.get(node.target)  # to fetch a tensor might run its parametrization
        if isinstance(value, fx.GraphModule):
            graphs += graphs_in(value)
    return list(dict.fromkeys(graphs))
