"""Spelling the arithmetic on sizes so that converters take it."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from ...graph.emitting.emit import Emitter, erase_orphans, redirect
from ...graph.nodes.dialects import FIXED, graphs_in, recorded
from .target import Job


def spell_ceil_in_integers(gm: fx.GraphModule) -> None:
    """A program with `math.ceil` cannot be saved, and later sizes may still be computed with it."""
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
    for node in list(gm.graph.nodes):
        value = recorded(node)
        if node.op != "call_function" or type(value) is not int or FIXED in node.meta:
            continue
        for user in [user for user in node.users if user.op != "output"]:
            user.args, user.kwargs = _with_number(user, node, value)
        if not node.users:
            gm.graph.erase_node(node)


def _with_number(user: fx.Node, node: fx.Node, value: int) -> tuple[Any, Any]:
    return fx.map_arg((user.args, user.kwargs), lambda x: value if x is node else x)


def spell_out_remainders(job: Job) -> None:
    """For a converter that takes no `%` on sizes.

    n % 2   ->   n - 2 * (n // 2)
    """
    for part in graphs_in(job.gm):
        _spell_out_remainders(part)


def _spell_out_remainders(gm: fx.GraphModule) -> None:
    for node in gm.graph.find_nodes(op="call_function", target=operator.mod):
        emitter = Emitter(node, node)
        with emitter.before(node):
            size, period = fx.map_arg(node.args, emitter.proxy)
            spelled = size - period * (size // period)
        redirect(node, spelled.node)
        erase_orphans(gm, [node])
