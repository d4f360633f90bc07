"""A module whose pads and ops are all children keeps its code. The children change."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx, nn

from ..copies import change_class
from ..core.plan import plan
from ..core.spell import spell_pads
from ..graph.dialects import fetch
from ..graph.find import Site
from ..nn.helpers import Pad
from ..nn.plain import configure, forget_layout
from ..report import site_row
from .job import Job, vias


def editable(job: Job, sites: Sequence[Site], pads: Sequence[fx.Node]) -> list[Site]:
    """The sites that convert by changing children alone. `pads` is every pad of the module."""
    sites = [site for site in sites if site.call.module is not None]
    while True:
        served = {site.call.node for site in sites} | {p.node for s in sites for p in s.pads}
        needed = {via for pad in pads if not pad.users.keys() <= served for via in vias(pad)}
        blocked = {
            site.call.module
            for site in sites
            for via in _children(site)
            if via is None or via in needed or not job.family.owns(job.reach, via)
        }
        if not blocked:
            return list(sites)
        sites = [site for site in sites if site.call.module not in blocked]


def edit_children(job: Job, sites: Sequence[Site]) -> None:
    by_op = {site.call.module: site for site in sites}
    uses = [via for site in by_op.values() for via in _children(site)]
    emptied = {via for site in sites for via in _children(site)}
    for op, site in by_op.items():
        paths, planned = _children(site), plan(site.task)
        pad = fetch(job.module, paths[0]) if len(paths) == 1 == uses.count(paths[0]) else None
        keeps_pad = job.uneven == "pad" and planned.outer.is_constant and not planned.outer.is_empty
        if keeps_pad and pad is not None and type(pad) is not Pad and site.task.table.is_constant:
            # Both can stay torch's own classes.
            pad.padding = tuple(spell_pads(planned.outer.axes, lambda _: 0))
            configure(op, site.settings(planned))
            emptied.remove(paths[0])
            job.changes.rows.append(
                site_row(job.name(site.call.node), site.was, site.task, planned)
            )
        else:
            job.adopt(op, site, site.was)
    for pad in (fetch(job.module, path) for path in emptied):
        job.changes.layers.pop(pad, None)
        forget_layout(pad)
        change_class(pad, nn.Identity)
    if sites:
        job.changes.rewritten.add(job.module)


def _children(site: Site) -> list[str]:
    return [via for pad in site.pads for via in vias(pad.node)]
