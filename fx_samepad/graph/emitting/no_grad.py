"""Keeping `no_grad` in a trace. torch.fx records the ops inside it, and drops the switch.

    with torch.no_grad():                   s = y * 2
        s = y * 2                ->         return y * s.detach()
    return y * s

A switch of grad mode would be exact too, but loading a pickled graph drops it, and an error in the
block would leave the whole thread without gradients.
"""

from __future__ import annotations

import operator
import typing
from collections.abc import Collection, Iterator

import torch
from torch import fx, nn
from torch.fx.operator_schemas import get_signature_for_torch_op

from ..nodes.dialects import fetch, op_name
from ..nodes.effects import Effects
from ..nodes.leaves import family
from ..sizes.arithmetic import is_size_arithmetic
from ..sizes.values import may_be_tensor

# These may return their operand itself, which keeps its history in any grad mode.
_MAY_DO_NOTHING = frozenset(
    "to type type_as float double half bfloat16 cpu cuda contiguous flatten dropout".split()
)


def undetachable(
    root: nn.Module, graph: fx.Graph, region: Collection[fx.Node]
) -> Iterator[fx.Node]:
    """The ops that may hand a tensor from outside the region back, with its history."""
    outside: set[fx.Node] = set()
    for node in graph.nodes:
        if node not in region:
            outside.add(node)
        elif _may_do_nothing(root, node) and node.all_input_nodes[0] in outside:
            outside.add(node)
            if any(user not in region for user in node.users):
                yield node


def _may_do_nothing(root: nn.Module, node: fx.Node) -> bool:
    if node.op == "call_module":
        module = fetch(root, node.target)
        return isinstance(module, nn.Identity) or family(module) == "dropout"
    return op_name(node) in _MAY_DO_NOTHING


def detach_region(root: nn.Module, graph: fx.Graph, region: Collection[fx.Node]) -> None:
    """`region` has the nodes that were traced without gradients."""
    effects, inside = Effects(root, graph), set(region)
    for node in [node for node in graph.nodes if node in inside]:
        written = effects.written_by(node)
        if written:
            # The tensor keeps the history that it had, and gets none from this op.
            target = written[0]
            node.replace_all_uses_with(target)
            with graph.inserting_before(node):
                for operand in filter(may_be_tensor, node.all_input_nodes):
                    node.replace_input_with(operand, graph.call_method("detach", (operand,)))
    for node in [node for node in graph.nodes if node in inside]:
        _detach_for(graph, node, [user for user in node.users if user not in inside])


def _detach_for(graph: fx.Graph, node: fx.Node, users: list[fx.Node]) -> None:
    if users and _may_give_several(node):
        with graph.inserting_before(node):
            for operand in filter(may_be_tensor, node.all_input_nodes):
                node.replace_input_with(operand, graph.call_method("detach", (operand,)))
        return
    # A module's result that is only indexed may be a tuple, so its items are detached instead.
    items = [user for user in users if user.target is operator.getitem and user.args[0] is node]
    for item in items:
        _detach_for(graph, item, list(item.users))
    others = [user for user in users if user not in items]
    if others and may_be_tensor(node):
        with graph.inserting_after(node):
            detached = graph.call_method("detach", (node,))
        for user in others:
            user.replace_input_with(node, detached)


def _may_give_several(node: fx.Node) -> bool:
    """As `max`, `chunk` and `where` may. Such an op has no history if its operands have none."""
    op = getattr(torch.ops.aten, op_name(node), None) if op_name(node) else None
    if op is None or is_size_arithmetic(node):
        return False
    signatures = get_signature_for_torch_op(op) or []
    # torch 2.9 writes several results as a tuple of types, and not as `tuple[...]`.
    results = [signature.return_annotation for signature in signatures]
    return any((typing.get_origin(result) or type(result)) in (tuple, list) for result in results)
