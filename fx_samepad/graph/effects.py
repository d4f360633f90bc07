"""Which tensors may share memory, where a graph may write to them, and where it changes mode."""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict

from torch import Tensor, fx, nn

from ..nn.hooks import is_observed
from .dialects import PAD_OPS, WINDOW_OPS, fetch, is_aten, op_name, recorded
from .leaves import family

_WRITING_OPERATORS = {
    getattr(operator, name)
    for name in "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor setitem".split()
}
# Ops that return new memory, or no tensor. Any other op may return a view of its operands.
_FRESH = frozenset(
    "add sub mul div truediv floordiv mod neg pow matmul cat stack clone linear mean sum "
    "batch_norm group_norm layer_norm instance_norm interpolate relu relu6 silu gelu hardswish "
    "hardtanh leaky_relu elu sigmoid tanh softmax size sym_size dim".split()
)
_FRESH_LAYERS = frozenset(
    "conv pool pooling padding batchnorm normalization instancenorm activation".split()
)
_METADATA = ("shape", "ndim", "dtype", "device")
_LIBRARIES = ("torch", "_operator", "builtins", "math")


def is_library_call(node: fx.Node) -> bool:
    """Whether a function or method is torch's or Python's, and so does what its name says."""
    home = getattr(node.target, "__module__", None) or ""
    return node.op == "call_method" or home.partition(".")[0] in _LIBRARIES


class Effects:
    """Tensors that may share memory form a group, and a write to one is a write to all."""

    def __init__(self, root: nn.Module, graph: fx.Graph) -> None:
        self._root = root
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._parent: dict[fx.Node, fx.Node] = {}
        inputs = [node for node in graph.nodes if node.op == "placeholder"]
        for node in graph.nodes:
            # A caller may pass one tensor twice.
            aliased = inputs[:1] if node.op == "placeholder" else self._aliased(node)
            for other in aliased:
                self._parent[self._group(node)] = self._group(other)
        self._writes: dict[fx.Node, list[int]] = defaultdict(list)
        self._unknown: dict[fx.Node, list[int]] = defaultdict(list)
        for node, index in self._position.items():
            for operand in self._written(node):
                self._writes[self._group(operand)].append(index)
            for operand in node.all_input_nodes if self._is_opaque(node) else ():
                self._unknown[self._group(operand)].append(index)
        self._mode_changes: dict[fx.Node, int] = {}
        for node, index in self._position.items():
            if self._sets_mode(node):
                self._mode_changes[node] = index

    def changes_mode(self, first: fx.Node, last: fx.Node) -> bool:
        """Whether grad mode, autocast or the like may be switched between two nodes."""
        start, end = self._position[first], self._position[last]
        return any(start < index < end for index in self._mode_changes.values())

    def disturbs(self, tensor: fx.Node, pad: fx.Node, op: fx.Node) -> bool:
        """Whether `op` may not read `tensor` in place of the copy that `pad` made or took.

        A write after the op counts too, since autograd would have saved the tensor by then.
        """
        group, start, end = self._group(tensor), self._position[pad], self._position[op]
        unknown = self._unknown.get(group, [])
        between = bisect.bisect_left(unknown, end) - bisect.bisect_right(unknown, start)
        return between > 0 or self._writes.get(group, [-1])[-1] > start

    def _group(self, node: fx.Node) -> fx.Node:
        while (parent := self._parent.get(node, node)) is not node:
            self._parent[node] = self._parent.get(parent, parent)
            node = parent
        return node

    def _aliased(self, node: fx.Node) -> list[fx.Node]:
        if written := self._written(node):
            return written
        if node.op == "call_module" and not self._is_opaque(node):
            return (
                []
                if family(fetch(self._root, node.target)) in _FRESH_LAYERS
                else node.all_input_nodes
            )
        fresh = node.target in WINDOW_OPS or node.target in PAD_OPS or op_name(node) in _FRESH
        reads_shape = node.target is getattr and node.args[1] in _METADATA
        if node.op == "output" or reads_shape or (fresh and not self._is_opaque(node)):
            return []
        return node.all_input_nodes

    def _written(self, node: fx.Node) -> list[fx.Node]:
        written: list[fx.Node] = []
        fx.map_arg(node.kwargs.get("out"), written.append)
        name = op_name(node)
        if node.op == "call_module":
            writes = getattr(fetch(self._root, node.target), "inplace", False) is True
        else:
            writes = (
                node.target in _WRITING_OPERATORS
                or name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
                or (name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_"))
                or bool(node.kwargs.get("inplace"))
                or _in_place_by_position(node)
            )
        if writes:
            fx.map_arg((node.args or tuple(node.kwargs.values()))[:1], written.append)
        return written

    def _sets_mode(self, node: fx.Node) -> bool:
        """Dynamo writes `with torch.no_grad():` as two calls that take and give no tensor."""
        if node.op != "call_function" or is_aten(node.target):
            return False
        takes_values = any(operand not in self._mode_changes for operand in node.all_input_nodes)
        return not takes_values and not isinstance(recorded(node), Tensor)

    def _is_opaque(self, node: fx.Node) -> bool:
        """Whether the node runs code that could do anything to its operands."""
        if node.op == "call_module":
            module = fetch(self._root, node.target)
            return family(module) in (None, "container") or is_observed(module)
        if node.op != "call_function":
            return False
        schema = getattr(node.target, "_schema", None)
        nested = getattr(node.target, "namespace", None) == "higher_order"
        return nested or not is_library_call(node) or bool(schema and schema.is_mutable)


def _in_place_by_position(node: fx.Node) -> bool:
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return bool(dict(zip(names, node.args, strict=False)).get("inplace"))
