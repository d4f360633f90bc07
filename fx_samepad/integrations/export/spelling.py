"""Spelling the arithmetic on sizes so that converters take it."""

from __future__ import annotations

import math
import operator

import torch
from torch import fx

from ...core.geometry import PadTable, table_for, windows_of
from ...graph.emitting.emit import Emitter, erase_orphans, redirect
from ...graph.nodes.dialects import FIXED, Call, graphs_in, recorded
from .target import Job


def same_padding(call: Call) -> PadTable:
    """The table of TensorFlow's SAME for an op of an exported program."""
    weight = call.arguments.get("weight")
    kernel = recorded(weight).shape[2:] if weight else call.per_axis("kernel_size") or ()
    strides, dilations = call.per_axis("stride") or (), call.per_axis("dilation") or ()
    return table_for("same", windows_of(list(map(int, kernel)), strides, dilations))


def spell_ceil_in_integers(gm: fx.GraphModule) -> None:
    """Write `math.ceil(n / s)` with `//`, since a program with `math.ceil` cannot be saved."""
    for node in gm.graph.find_nodes(op="call_function", target=math.ceil):
        ratio = node.args[0]
        if getattr(ratio, "target", None) is not operator.truediv:
            continue
        size, step = ratio.args
        whole = isinstance(step, int | float) and step == int(step) > 0
        if getattr(size, "target", None) is torch.sym_float:
            size = size.args[0]
        if whole and isinstance(size, fx.Node) and isinstance(recorded(size), torch.SymInt | int):
            emitter = Emitter(node, node)
            with emitter.before(node):
                spelled = (emitter.proxy(size) + (int(step) - 1)) // int(step)
            redirect(node, spelled.node)
            erase_orphans(gm, [node])


def fold_fixed_sizes(gm: fx.GraphModule) -> None:
    """Put a number for arithmetic on an axis that is not open, which ExecuTorch fails on."""
    calls = [node for node in gm.graph.nodes if node.op == "call_function"]
    numbers = {n: recorded(n) for n in calls if type(recorded(n)) is int and FIXED not in n.meta}
    for user in [user for node in numbers for user in node.users if user.op != "output"]:
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: numbers.get(x, x))
    for node in numbers:
        if not node.users:
            gm.graph.erase_node(node)


def spell_out_remainders(job: Job) -> None:
    """Write each `%` on sizes with `//`, for a converter that takes no `%`.

    n % 2   ->   n - 2 * (n // 2)
    """
    for part in graphs_in(job.gm):
        for node in part.graph.find_nodes(op="call_function", target=operator.mod):
            emitter = Emitter(node, node)
            with emitter.before(node):
                size, period = fx.map_arg(node.args, emitter.proxy)
                spelled = size - period * (size // period)
            redirect(node, spelled.node)
            erase_orphans(part, [node])
