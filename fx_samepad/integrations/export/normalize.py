"""Undoing what export and decomposition put between a pad and its op."""

from __future__ import annotations

import torch
from torch import fx

from ...graph.emitting.emit import erase_orphans, redirect
from ...graph.nodes.dialects import FIXED, aten, op_name, read_call, recorded

# The dim and the index that a guard selects. Graphs of format 1 put the new axis in front.
_GUARDS = ((1, 0), (0, 0))


def drop_static_guards(gm: fx.GraphModule) -> None:
    """Erase the checks that cannot fail in a specialized graph, exported at its own remainders.

    narrow(select(unflatten(x, 0, [b, 1]), 1, 0), 0, 0, b)   ->   x
    """
    for select in gm.graph.find_nodes(op="call_function", target=aten.select.int):
        lift = select.all_input_nodes[0]
        _, dim, index = select.args
        if op_name(lift) not in ("unflatten", "view", "unsqueeze") or (dim, index) not in _GUARDS:
            continue
        x, steps = lift.all_input_nodes[0], [lift, select]
        steps += [user for user in select.users if _keeps_every_row(user)]
        adds_one_axis = _shape(lift) == (*_shape(x)[:dim], 1, *_shape(x)[dim:])
        is_private = not any(FIXED in step.meta for step in steps)
        is_returned = any(user.op == "output" for step in steps for user in step.users)
        if adds_one_axis and is_private and not is_returned:
            for step in steps[1:]:
                redirect(step, x)
            erase_orphans(gm, steps, also=steps)


def _keeps_every_row(node: fx.Node) -> bool:
    is_cut = op_name(node) in ("narrow", "slice") and node.args[1:3] == (0, 0)
    return is_cut and _shape(node) == _shape(node.all_input_nodes[0])


def _shape(node: fx.Node) -> tuple[object, ...]:
    """The node's sizes as expressions, which can be compared without adding a guard."""
    sizes = recorded(node).shape
    return tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)


def move_pads_to_their_ops(gm: fx.GraphModule) -> int:
    """Move pads past the dim that decomposing adds for a 1-D pool or an unbatched conv; count them.

    pool2d(unsqueeze(pad(x, [0, 1]), -2))   ->   pool2d(pad(unsqueeze(x, -2), [0, 1]))
    """
    moved = 0
    for pad in gm.graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        lift = next(iter(pad.users), pad)
        if lift.target is not aten.unsqueeze.default or (len(pad.users), len(lift.users)) != (1, 1):
            continue
        rank = recorded(lift).dim()
        dims_behind = rank - 1 - lift.args[1] % rank
        is_apart = dims_behind >= len(pad.args[1]) // 2
        if is_apart and read_call(gm, *lift.users) and FIXED not in pad.meta | lift.meta:
            lift.replace_all_uses_with(pad)
            lift.update_arg(0, pad.args[0])
            pad.update_arg(0, lift)
            lift.append(pad)
            moved += 1
    return moved
