"""Spelling a graph for Core ML's converter."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch
from torch import fx

from ...core.geometry import PadTable
from ...core.spell import both_sides
from ...graph.emitting.emit import erase_orphans
from ...graph.nodes.dialects import (
    FIXED,
    Call,
    aten,
    graphs_in,
    read_call,
    read_pad,
    recorded,
    set_input,
    write_call,
)
from ...graph.sizes.fakes import refresh
from .spelling import same_padding, spell_out_remainders
from .target import Job

_AS_SAME = "uneven; written as padding='same', which Core ML runs as one op"
# ATen has one overload of a convolution for integers, and another for a padding string.
_WITH_STRING = {op.default: op.padding for op in (aten.conv1d, aten.conv2d, aten.conv3d)}


def spell(job: Job) -> None:
    """Write uneven pads as `padding='same'`, and slices and remainders as Core ML takes them."""
    refresh(job.gm)  # what follows reads the sizes of the new nodes
    for part in graphs_in(job.gm):
        for node in [node for node in part.graph.nodes if node in job.decisions]:
            call = read_call(part, node)
            if call and _write_as_same(part, call):
                job.decisions[node] = replace(job.decisions[node], reason=_AS_SAME)
        _count_from_the_end(part)
    spell_out_remainders(job)


def _write_as_same(gm: fx.GraphModule, call: Call) -> bool:
    """Fold a pad into its conv as "same", the only uneven pad that Core ML takes there.

    conv1d(pad(x, [0, 1]), w4, padding=1)   ->   conv1d(x, w4, padding="same")
    """
    node, pad = call.node, read_pad(gm, call.input)
    if node.target not in _WITH_STRING or call.per_axis("stride") != (1,) * call.rank:
        return False
    # An op between the two might write to the input.
    if pad is None or pad.node.next is not node or FIXED in pad.node.meta | node.meta:
        return False
    is_constant = all(type(side) is int and side >= 0 for side in pad.amounts)
    if not is_constant or (pad.mode, pad.fill) != ("constant", 0):
        return False
    own = both_sides(call.per_axis("padding") or ())
    total = list(map(sum, itertools.zip_longest(own, pad.amounts, fillvalue=0)))
    if PadTable.of_amounts(total) != same_padding(call):
        return False
    set_input(node, pad.input)
    write_call(node, {"padding": (0,) * call.rank})  # which puts each argument in its place
    node.target = _WITH_STRING[node.target]
    node.update_arg(4, "same")
    erase_orphans(gm, [pad.node])
    return True


def _count_from_the_end(gm: fx.GraphModule) -> None:
    """Count the end of a slice from the back, since Core ML takes no computed end.

    y[..., : y.size(-1) - 1]   ->   y[..., :-1]
    """
    for node in gm.graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        stop = node.args[3] if len(node.args) > 3 else None
        if not isinstance(stop, fx.Node) or not isinstance(recorded(stop), torch.SymInt):
            continue
        spare = recorded(node.args[0]).shape[node.args[1]] - recorded(stop)
        cells = spare.node.expr if isinstance(spare, torch.SymInt) else spare
        if getattr(cells, "is_Integer", True) and cells >= 0:
            node.update_arg(3, -int(cells) or 2**63 - 1)
            erase_orphans(gm, [stop])
