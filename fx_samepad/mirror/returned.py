"""Feature maps that a graph returns and also computes on from, as Grad-CAM needs them.

Autograd finds a gradient for such a map only if the later outputs are computed from the very
tensor that is returned. So a mirror goes on from the returned flip, and not from its operand:

    features = flip(y)                  features = flip(y)
    logits = head(y)           ->       logits = head(flip(features))
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

from ..graph.emitting.steps import Context
from ..graph.nodes.dialects import aten, op_name, recorded
from ..graph.nodes.effects import Effects, is_library_call
from ..graph.nodes.uses import data_users

# Besides the ops that work in place, these may return their operand itself.
_MAY_RETURN_INPUT = frozenset(
    "contiguous to type type_as float double half bfloat16 cpu cuda flatten dropout dropout1d "
    "dropout2d dropout3d feature_dropout alpha_dropout".split()
)


def needs_gradients(graph: fx.Graph, context: Context) -> bool:
    """Whether autograd may record a run of the graph."""
    if not context.forms.in_torch:
        return False
    if any("grapharg" in node.meta for node in graph.nodes):  # Dynamo's guards keep this as it is
        values = [recorded(node) for node in graph.nodes if node.op.startswith("call")]
        return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)
    return not is_for_inference(context)


def is_for_inference(context: Context) -> bool:
    """Whether a program is mirrored under `no_grad`, where `forbid_autograd` saves flips."""
    return context.forms.in_torch and bool(context.lifted) and not torch.is_grad_enabled()


def forbid_autograd(returned: fx.Node, name: str) -> None:
    """Have a program fail if autograd has recorded a map that its other outputs bypass."""
    complaint = (
        f"this program was mirrored under torch.no_grad(), so gradients would miss its output "
        f"{name}. Run it under torch.no_grad() too, or mirror it with gradients enabled."
    )
    graph = returned.graph
    with graph.inserting_before(graph.output_node()):
        has_no_history = graph.call_function(aten.is_leaf.default, (returned,))
        graph.call_function(aten._assert_scalar.default, (has_no_history, complaint))


def path_to_other_users(output: fx.Node, effects: Effects) -> list[fx.Node]:
    """A returned node and those that may be the same tensor, back to the last with another user."""
    path = list(_same_tensor(output, effects))
    while path and len(data_users(path[-1])) < 2:
        path.pop()
    return path


def _same_tensor(node: fx.Node, effects: Effects) -> Iterator[fx.Node]:
    yield node
    is_unknown = node.op == "call_module" or not is_library_call(node)
    if is_unknown or effects.may_change(node) or op_name(node) in _MAY_RETURN_INPUT:
        for base in effects.bases(node)[:1]:
            yield from _same_tensor(base, effects)
