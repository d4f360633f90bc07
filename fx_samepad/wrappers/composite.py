"""Any other module gets a new `forward`, in which a child holds each site."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from ..core.plan import bare_pad, plan
from ..core.sizes import Unprovable
from ..graph.dialects import fetch, read_call, set_input, write_call
from ..graph.emit import erase_orphans
from ..graph.find import LoosePad, Site
from ..graph.transposed import Fold
from ..nn.helpers import Convolve, Pad
from ..nn.layout import Layout
from ..nn.plain import adopt, configure, torch_class
from ..report import site_row
from .job import Job, is_own, vias
from .merge import Proof
from .rebuild import install, write_forward
from .whole import pool_attributes


def replace_forward(
    job: Job, proof: Proof, sites: Sequence[Site], folds: Sequence[Fold], loose: Sequence[LoosePad]
) -> None:
    """Edits the proof's graphs. Every refusal comes before the first change to the module."""
    module, was = job.module, job.was
    if proof.choice is None:
        raise Unprovable("it runs different operations at different sizes")
    helpers = _edit_graphs(job, sites, folds, loose)
    names = [f"samepad_{index}" for index in range(len(helpers))]
    for name, (node, helper) in zip(names, helpers.items(), strict=True):
        if hasattr(module, name):
            raise Unprovable(f"it already has an attribute {name}")
        call = read_call(module, node) if isinstance(helper, Convolve) else None
        rest = [call.arguments[key] for key in ("weight", "bias", "groups")] if call else []
        node.args, node.kwargs = (node.args[0], *rest), {}
        node.op, node.target = "call_module", name
    source = write_forward(module, proof.variants, proof.choice)

    for site in {site.call.module: site for site in sites}.values():
        if site.call.module is not None:
            job.adopt(site.call.module, site, site.was)
    for site in sites:
        if site.call.module is None and site.call.node not in helpers:
            job.changes.rows.append(site_row(job.path or was, was, site.task, plan(site.task)))
    for fold in folds:
        if fold.call.module is not None:
            configure(fold.call.module, fold.settings)
    for pad in [pad for site in sites for pad in site.pads] + [pad.pad for pad in loose]:
        for path in vias(pad.node) - {None}:
            job.changes.layers.pop(fetch(module, path), None)
    for name, helper in zip(names, helpers.values(), strict=True):
        module.add_module(name, helper.train(module.training))
        job.changes.layers[helper] = was, helper._layout.task
    install(module, source)
    job.changes.rewritten.add(module)


def _edit_graphs(
    job: Job, sites: Sequence[Site], folds: Sequence[Fold], loose: Sequence[LoosePad]
) -> dict[fx.Node, Any]:
    """Returns the nodes that are to call a new child instead."""
    helpers: dict[fx.Node, Any] = {}
    orphans = [node for site in sites for node in site.call.node.all_input_nodes]
    for site in sites:
        node, planned = site.call.node, plan(site.task)
        set_input(node, site.source)
        if site.call.module is None:
            write_call(node, site.settings(planned))
            if not planned.outer.is_empty:
                helpers[node] = _holder(site, Layout(site.task, job.uneven))
    for pad in loose:
        if not pad.table.is_constant and is_own(pad.table):
            orphans += pad.pad.node.all_input_nodes
            pad.pad.node.update_arg(1, ())
            helpers[pad.pad.node] = Pad(Layout(bare_pad(pad.table), "pad"))
    for fold in folds:
        fold.crops[-1].replace_all_uses_with(fold.call.node)
        if fold.call.module is None:
            write_call(fold.call.node, fold.settings)
    crops = [node for fold in folds for node in fold.crops]
    erase_orphans(job.module, orphans + crops, also=crops)
    # An op whose result is unused still runs, so it still needs its pad.
    ops = {site.call.node for site in sites}
    return {node: helper for node, helper in helpers.items() if node.users or node in ops}


def _holder(site: Site, layout: Layout) -> nn.Module:
    if site.call.kind == "conv":
        return Convolve(layout)
    pool = torch_class(site.call.kind, site.call.rank)(1)
    vars(pool).update(pool_attributes(site))
    adopt(pool, layout)
    return pool
