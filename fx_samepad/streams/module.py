"""Making the module that users get from the graph that was recorded of a step."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ..graph.nodes.calls import run_node
from ..graph.nodes.dialects import aten, fetch


def step_module(
    recorded: fx.GraphModule, example: Tensor, state_size: int, has_one_result: bool
) -> fx.GraphModule:
    """Make `forward(chunk, state) -> (result, state)` of a graph with flat inputs and outputs."""
    _drop_aliases(recorded.graph)
    _fold_constants(recorded)
    recorded.graph.eliminate_dead_code()

    graph = fx.Graph()
    chunk, state = graph.placeholder("chunk"), graph.placeholder("state")
    _assert_like(chunk, example)
    parts = [graph.call_function(operator.getitem, (state, place)) for place in range(state_size)]
    copies = dict(zip(recorded.graph.find_nodes(op="placeholder"), [chunk, *parts], strict=True))
    outputs: Any = graph.graph_copy(recorded.graph, copies)
    results, next_state = outputs[: len(outputs) - state_size], outputs[len(outputs) - state_size :]
    graph.output((results[0] if has_one_result else tuple(results), tuple(next_state)))
    for node in graph.nodes:
        node.meta.clear()
    return fx.GraphModule(recorded, graph, "Step").eval()


def _drop_aliases(graph: fx.Graph) -> None:
    """Bypass `aten.alias`, a slice of everything, which would end a delegate of ExecuTorch."""
    for node in graph.find_nodes(op="call_function", target=aten.alias.default):
        node.replace_all_uses_with(node.all_input_nodes[0])


def _fold_constants(gm: fx.GraphModule) -> None:
    """Store the result of each op on constants, such as a kernel's reshape of a weight."""
    for node in gm.graph.nodes:
        operands = node.all_input_nodes
        if node.op == "call_function" and operands and all(x.op == "get_attr" for x in operands):
            value = run_node(gm, node, lambda operand: fetch(gm, operand.target))
            if isinstance(value, Tensor):
                name = f"folded_{node.name}"
                gm.register_buffer(name, value.clone())
                node.op, node.target, node.args, node.kwargs = "get_attr", name, (), {}


def _assert_like(chunk: fx.Node, example: Tensor) -> None:
    """Assert the chunk's shape and dtype. A longer one would silently give a wrong result."""
    graph = chunk.graph
    complaint = f"this step takes a {example.dtype} chunk of shape {tuple(example.shape)}"
    for name, expected in (("shape", tuple(example.shape)), ("dtype", example.dtype)):
        actual = graph.call_function(getattr, (chunk, name))
        fits = graph.call_function(operator.eq, (actual, expected))
        graph.call_function(torch._assert, (fits, complaint))
