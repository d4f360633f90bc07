"""Choosing what becomes of a proved module: a layer, new children, or a new `forward`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx, nn

from ..copies import plain_class
from ..core.plan import plan
from ..core.sizes import Unprovable
from ..graph.dialects import fetch
from ..graph.find import Findings, Site, find
from ..nn.helpers import Pad
from ..report import pad_row, site_row
from .children import edit_children, editable
from .composite import replace_forward
from .job import Job, is_own, vias
from .merge import Proof
from .reach import is_library
from .whole import become_layer


def apply_proof(job: Job, proof: Proof) -> None:
    proof = replace(proof, variants=tuple(map(_copy, proof.variants)))
    module, graphs = job.module, proof.variants
    found = [find(module, graph, every_op=True) for graph in graphs]
    if len(graphs) == 1 and become_layer(job, graphs[0], found[0]):
        return
    closed = _closed(job, graphs, found)
    found = [find(module, graph, closed=closed) for graph in graphs]
    for row in (row for findings in found for row in findings.refusals.values()):
        raise Unprovable(row.reason)
    # Without padding code of the user's, a pad is that of torch's own `padding_mode`.
    sites = [s for f in found for s in f.sites if job.reach.pads or not s.pads]
    sites = [site for site in sites if site.call.node not in closed]
    loose = [pad for findings in found for pad in findings.loose if job.reach.pads]
    folds = [fold for findings in found for fold in findings.folds]
    pads = [node for graph in graphs for node in graph.nodes if vias(node)]
    opaque = _hides_from_tracing(job, proof, pads)
    idle = [site for site in sites if not opaque and _is_idle(job, site)]
    active = [site for site in sites if site not in idle]
    rows = [site_row(job.name(s.call.node), s.was, s.task, plan(s.task)) for s in idle]
    rows += [fold.row(job.name(fold.call.node)) for fold in folds]
    rows += [
        pad_row(job.name(pad.pad.node), "pad", pad.table, reason=pad.reason)
        for pad in loose
        if pad.table.is_constant or not is_own(pad.table)
    ]
    # Code that reads a child's padding cannot stay once that changes.
    reads = any(job.family.padding_readers(part) for site in active for part in _parts(job, site))
    simple = [] if reads or proof.measures_pads else editable(job, active, pads)
    is_container = is_library(plain_class(module)) and isinstance(module, nn.Sequential)
    if not is_container and (opaque or folds or len(simple) < len(active)):
        replace_forward(job, proof, active, folds, loose)
    else:
        edit_children(job, simple)
    job.changes.rows += dict.fromkeys(rows)


def _parts(job: Job, site: Site) -> list[nn.Module]:
    pads = [fetch(job.module, via) for pad in site.pads for via in vias(pad.node) - {None}]
    return pads if site.call.module is None else [site.call.module, *pads]


def _copy(graph: fx.Graph) -> fx.Graph:
    new = fx.Graph()
    new.output(new.graph_copy(graph, {}))
    return new


def _closed(job: Job, graphs: Sequence[fx.Graph], found: list[Findings]) -> set[fx.Node]:
    """The ops that cannot hold their pads: a module has one padding, from its own input's size."""
    sites = [site for findings in found for site in findings.sites]
    wishes: dict[fx.Node, Any] = {f.call.node: f.settings for g in found for f in g.folds}
    wishes |= {site.call.node: site.task for site in sites}
    closed = {
        site.call.node
        for site in sites
        if not (is_own(site.task.table) and site.kernel_known)
        or site.call.arguments.get("return_indices")
    }
    calls = defaultdict(list)
    for node in (node for graph in graphs for node in graph.find_nodes(op="call_module")):
        calls[node.target].append(node)
    for path, nodes in calls.items():
        agree = all(wishes.get(node, 0) == wishes.get(nodes[0]) for node in nodes)
        free = agree and closed.isdisjoint(nodes) and job.family.owns(job.reach, path)
        child = fetch(job.module, path)
        read_outside = set(job.family.padding_readers(child)) - {job.module}
        if not free or read_outside or job.family.needs_class(child):
            closed.update(nodes)
    return closed


def _is_idle(job: Job, site: Site) -> bool:
    """Whether a constant pad is already the smallest."""
    planned = plan(site.task)
    same = planned.inner == site.call.per_axis("padding") and not planned.outer.is_empty
    return job.uneven == "pad" and same and len(site.pads) == 1 and site.task.table.is_constant


def _hides_from_tracing(job: Job, proof: Proof, pads: list[fx.Node]) -> bool:
    """Whether the module's own code works pads out from sizes, for something that slides."""
    passed_on = any(user.op in ("output", "call_module") for pad in pads for user in pad.users)
    childless = next(job.module.children(), None) is None
    if not job.reach.pads or not (job.reach.has_windows or passed_on or childless):
        return False

    def is_one_child(pad: fx.Node) -> bool:
        (path, *others) = vias(pad)
        if others or path is None:
            return False
        return len(pad.all_input_nodes) == 1 or type(fetch(job.module, path)) is Pad

    direct = [pad for pad in pads if not is_one_child(pad)]
    varies = any(len(pad.all_input_nodes) > 1 for pad in direct)
    return varies or (proof.untraceable and bool(direct or not pads))
