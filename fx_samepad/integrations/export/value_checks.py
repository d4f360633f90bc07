"""Assertions on the values of stored tensors, which are settled once a converter freezes those."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from ...errors import SamePadError
from ...graph.nodes.dialects import fetch, op_name, site_name

# Export checks a tensor's dtype before it casts it.
_CAST_CHECK = "_assert_tensor_metadata"
_FOR_SCRIPT = ("logical_not", "to", "_to_copy", "take")


def fold_value_checks(gm: fx.GraphModule, stored: Mapping[fx.Node, Tensor]) -> None:
    """Run each `_assert_async` that reads only `stored`, and erase it with the ops that feed it."""
    for node in list(gm.graph.nodes):
        if op_name(node).startswith("wrap_with"):  # a graph under `no_grad` or autocast
            _fold_inside(gm, node, stored)
        elif op_name(node) == "_assert_async" and (steps := _steps_from(stored, node)):
            _run(gm, steps, stored)
            _erase(sorted({*steps, *_kept_for_script(steps[-1].all_input_nodes[0])}))


def _fold_inside(gm: fx.GraphModule, call: fx.Node, stored: Mapping[fx.Node, Tensor]) -> None:
    body = fetch(gm, call.all_input_nodes[0].target)
    inner = body.graph.find_nodes(op="placeholder")
    operands: Any = zip(reversed(inner), reversed(call.args), strict=False)
    fold_value_checks(body, {node: stored[x] for node, x in operands if x in stored})


def _steps_from(stored: Mapping[fx.Node, Tensor], check: fx.Node) -> list[fx.Node]:
    """The check and all that it is computed from, in order. Empty if that includes an input."""
    steps, pending = set(), [check]
    while pending:
        node = pending.pop()
        if node.op != "call_function" and node not in stored:
            return []
        if node not in steps:
            steps.add(node)
            pending += node.all_input_nodes
    return sorted(steps)


def _run(gm: fx.GraphModule, steps: list[fx.Node], stored: Mapping[fx.Node, Tensor]) -> None:
    check = steps[-1]
    names = ", ".join(node.name for node in steps if node in stored)
    where = f"{site_name(check)} checks the values of {names}"
    if any(_writes(user, node) for node in steps for user in node.users):
        raise SamePadError(f"{where}, which the model changes, and no runtime keeps that check")
    interpreter = fx.Interpreter(gm)
    with torch.no_grad():
        for node in steps[:-1]:
            interpreter.env[node] = stored[node] if node in stored else interpreter.run_node(node)
    if not interpreter.env[check.all_input_nodes[0]]:
        raise SamePadError(f"{where}, and they fail that check. Export the module again.")


def _kept_for_script(node: fx.Node) -> Iterator[fx.Node]:
    """The ops behind a condition with which a traced graph keeps its check in TorchScript."""
    for user in node.users:
        if op_name(user) in _FOR_SCRIPT:
            yield user
            yield from _kept_for_script(user)


def _writes(user: fx.Node, tensor: fx.Node) -> bool:
    name = op_name(user)
    return name.endswith("_") and not name.endswith("__") and user.args[0] is tensor


def _erase(steps: list[fx.Node]) -> None:
    for node in reversed(steps):
        if node.op == "call_function" and all(op_name(u) == _CAST_CHECK for u in node.users):
            for doomed in (*node.users, node):
                node.graph.erase_node(doomed)
