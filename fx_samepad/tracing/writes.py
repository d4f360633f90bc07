"""Keeping the writes that torch.fx loses. It traces `a += b` as `a + b`, and keeps constants.

    v = y[:, :1];  w = v + b;  return y      ->      v = y[:, :1];  w = v.add_(b);  return y
    z = self._tensor_constant0;  z.add_(b)   ->      z = a copy of that constant;  z.add_(b)

A `+=` that nothing else can see stays a `+`, which is the form that tools look for.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx, nn

from ..graph.nodes.checks import recorded_copy
from ..graph.nodes.dialects import op_name
from ..graph.nodes.effects import IN_PLACE_METHODS, Effects
from ..graph.sizes.values import GIVE_SEQUENCES, may_be_tensor

# By the name of each operator that can be written with `=`: the method that does the same.
_METHOD = "samepad_in_place_method"


class LostWrite(Exception):
    """The code writes in a way that no node can stand for."""


class Proxy(fx.Proxy):
    """Marks each node that was written with `+=` or the like."""

    def __getattr__(self, name: str) -> _Attribute:
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("data", "requires_grad", "grad"):
            raise LostWrite(f"it assigns to a tensor's .{name}")
        super().__setattr__(name, value)


class BufferProxy(Proxy):
    """Code may count a buffer's cells in Python, since no checkpoint changes its shape."""

    shape: torch.Size

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]


class _Attribute(fx.proxy.Attribute, Proxy):
    pass


def _marking(name: str, method: str) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    function = getattr(operator, f"__{name}__")

    def assign(self: fx.Proxy, other: Any) -> fx.Proxy:
        result = function(self, other)
        result.node.meta[_METHOD] = method
        return result

    return assign


for _name, _method in IN_PLACE_METHODS.items():
    setattr(Proxy, f"__i{_name}__", _marking(_name, _method))


def keep_writes(root: nn.Module, graph: fx.Graph, without_grad: Collection[fx.Node]) -> None:
    """A write under `no_grad` always shows, since its tensor keeps the history that it had."""
    marked = [(node, node.meta.pop(_METHOD)) for node in graph.nodes if _METHOD in node.meta]
    assigned = {node: method for node, method in marked if _writes_a_tensor(node)}
    while assigned:
        effects = Effects(root, graph)
        seen = [
            node
            for node in assigned
            if node in without_grad or effects.is_read_after(node.all_input_nodes[0], node)
        ]
        if not seen:
            break
        # Each result is now its operand too, so that another write to it may show.
        for node in seen:
            node.op, node.target = "call_method", assigned.pop(node)


def _writes_a_tensor(node: fx.Node) -> bool:
    target, other = node.args
    is_sequence = isinstance(other, tuple | list) or (
        isinstance(other, fx.Node) and op_name(other) in GIVE_SEQUENCES
    )
    return may_be_tensor(target) and not is_sequence


def copy_written_constants(gm: fx.GraphModule, made: Collection[str]) -> None:
    """`made` names the attributes in which tracing has put the tensors that the code made."""
    graph = gm.graph
    reads = [node for node in graph.find_nodes(op="get_attr") if node.target in made]
    effects = Effects(gm, graph) if reads else None
    copies: dict[object, fx.Node] = {}
    for read in [read for read in reads if effects and effects.is_written(read)]:
        users = list(read.users)
        if read.target not in copies:
            with graph.inserting_before(read.next):
                copies[read.target] = recorded_copy(gm, read)
        for user in users:
            user.replace_input_with(read, copies[read.target])
