"""Which tensors may share memory, where a graph may write to them, and where it changes mode."""

from __future__ import annotations

import bisect
import functools
import operator
from collections import defaultdict

from torch import Tensor, fx, nn

from ...nn.hooks import is_observed
from .checks import function_called_by
from .dialects import (
    GUARD_MODULE,
    PAD_OPS,
    WINDOW_OPS,
    fetch,
    is_aten,
    op_name,
    read_call,
    recorded,
)
from .leaves import family

_WRITING_OPERATORS = {
    getattr(operator, name)
    for name in "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift imatmul "
    "setitem".split()
}
IN_PLACE_METHODS = {
    **{name: f"{name}_" for name in ("add", "sub", "mul", "pow")},
    **{name: f"bitwise_{name}_" for name in ("and", "or", "xor")},
    **{"truediv": "div_", "floordiv": "floor_divide_", "mod": "remainder_"},
    **{"lshift": "bitwise_left_shift_", "rshift": "bitwise_right_shift_"},
}
# Ops that return new memory, or no tensor. Any other op may return a view of its operands.
_FRESH = frozenset(
    "add sub mul div truediv floordiv mod neg pow matmul cat stack clone linear mean sum "
    "batch_norm group_norm layer_norm instance_norm interpolate relu relu6 silu gelu hardswish "
    "hardtanh leaky_relu elu sigmoid tanh softmax size sym_size dim flip prelu mish hardsigmoid "
    "exp sqrt rsqrt where clamp amax adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d "
    "upsample_nearest2d upsample_bilinear2d".split()
)
_FRESH_LAYERS = frozenset(
    "conv pool pooling padding batchnorm normalization instancenorm activation linear "
    "upsampling".split()
)
_METADATA = ("shape", "ndim", "dtype", "device", "training")
_LIBRARIES = ("torch", "_operator", "builtins", "math")


def is_library_call(node: fx.Node) -> bool:
    """Whether a function or method is torch's or Python's, and so does what its name says."""
    home = getattr(node.target, "__module__", None) or ""
    if node.op == "call_method":
        return node.target != "apply"  # that of an `autograd.Function`
    return function_called_by(node) is None and home.partition(".")[0] in _LIBRARIES


class Effects:
    """A graph's aliases and writes. A write to a tensor is one to all that may share memory."""

    def __init__(self, root: nn.Module, graph: fx.Graph) -> None:
        self._root = root
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._parent: dict[fx.Node, fx.Node] = {}
        first_of: dict[object, fx.Node] = {}
        for node in graph.nodes:
            aliased = self.bases(node)
            if node.op in ("placeholder", "get_attr"):
                aliased = [first_of.setdefault(_origin(node), node)]
            for other in aliased:
                self._parent[self._group(node)] = self._group(other)
        self._first: dict[fx.Node, fx.Node] = {}  # of each group
        for node in graph.nodes:
            self._first.setdefault(self._group(node), node)
        self._writes: dict[fx.Node, list[int]] = defaultdict(list)
        self._unknown: dict[fx.Node, list[int]] = defaultdict(list)
        for node, index in self._position.items():
            for operand in self.written_by(node):
                self._writes[self._group(operand)].append(index)
            for operand in node.all_input_nodes if self._is_opaque(node) else ():
                self._unknown[self._group(operand)].append(index)
        self._changes = {
            group: sorted(self._writes.get(group, []) + self._unknown.get(group, []))
            for group in self._writes.keys() | self._unknown.keys()
        }
        self._mode_changes: dict[fx.Node, int] = {}
        for node, index in self._position.items():
            if self._sets_mode(node):
                self._mode_changes[node] = index
        self._mode_positions = list(self._mode_changes.values())

    def changes_mode(self, first: fx.Node, last: fx.Node) -> bool:
        """Whether grad mode, autocast or the like may be switched between two nodes."""
        start, end = self._position[first], self._position[last]
        return any(start < index < end for index in self._mode_positions)

    def disturbs(self, tensor: fx.Node, pad: fx.Node, op: fx.Node) -> bool:
        """Whether `op` may not read `tensor` in place of the copy that `pad` made or took.

        A write after the op counts too, since autograd would have saved the tensor by then.
        """
        group, start, end = self._group(tensor), self._position[pad], self._position[op]
        unknown = self._unknown.get(group, [])
        between = bisect.bisect_left(unknown, end) - bisect.bisect_right(unknown, start)
        return between > 0 or self._writes.get(group, [-1])[-1] > start

    def can_defer(self, node: fx.Node, tensor: fx.Node, user: fx.Node) -> bool:
        """Whether `node` may read `tensor` as late as `user`, past no write or switch of mode."""
        is_written = any(self.disturbs(each, node, user) for each in (tensor, node))
        return not is_written and not self.changes_mode(node, user)

    def may_change(self, tensor: fx.Node) -> bool:
        return self._group(tensor) in self._changes

    def is_written(self, tensor: fx.Node) -> bool:
        return self._group(tensor) in self._writes

    def is_read_after(self, tensor: fx.Node, node: fx.Node) -> bool:
        """Whether a write to `tensor` at `node` would show, in the graph or to its caller."""
        return self._last_reads[self._group(tensor)] > self._position[node]

    @functools.cached_property
    def _last_reads(self) -> dict[fx.Node, int]:
        last: dict[fx.Node, int] = defaultdict(int)
        for node, index in self._position.items():
            for operand in node.all_input_nodes if not _reads_metadata(node) else ():
                last[self._group(operand)] = max(index, last[self._group(operand)])
            if node.op in ("placeholder", "get_attr"):  # these outlive the call
                last[self._group(node)] = len(self._position)
        return last

    def is_handed_on(self, tensor: fx.Node) -> bool:
        """Whether code outside the graph may get `tensor` or a view of it, and so write to it."""
        aliases = [node for node in self._position if self._group(node) is self._group(tensor)]
        for user in (user for alias in aliases for user in alias.users):
            if user.op == "output" or (self._is_opaque(user) and not read_call(self._root, user)):
                return True
        return False

    def version(self, tensor: fx.Node, user: fx.Node) -> int:
        """A count of the writes and mode switches before `user`. Equal ones can share a copy."""
        position = self._position[user]
        changes = self._changes.get(self._group(tensor), [])
        return sum(bisect.bisect_left(at, position) for at in (changes, self._mode_positions))

    def may_share_writes(self, tensor: fx.Node, user: fx.Node) -> bool:
        """Whether `user` may write to `tensor`, or return a view of it that a write follows."""
        last_change = self._changes.get(self._group(tensor), [-1])[-1]
        return last_change >= self._position[user] and tensor in self.bases(user)

    def may_keep_history(self, tensor: fx.Node, user: fx.Node) -> bool:
        """Whether `user` may hand on `tensor` itself, in a grad mode that would detach a copy."""
        hands_on = user.op == "output" or tensor in self.bases(user)
        return hands_on and self.changes_mode(self._first[self._group(tensor)], user)

    def _group(self, node: fx.Node) -> fx.Node:
        while (parent := self._parent.get(node, node)) is not node:
            self._parent[node] = self._parent.get(parent, parent)
            node = parent
        return node

    def bases(self, node: fx.Node) -> list[fx.Node]:
        """The operands with which a node's result may share memory."""
        if written := self.written_by(node):
            return written
        if node.op == "call_module" and node.target == GUARD_MODULE:
            return []
        if node.op == "call_module" and not self._is_opaque(node):
            is_fresh = family(fetch(self._root, node.target)) in _FRESH_LAYERS
            return [] if is_fresh else node.all_input_nodes
        fresh = node.target in WINDOW_OPS or node.target in PAD_OPS or op_name(node) in _FRESH
        if node.op == "output" or _reads_metadata(node) or (fresh and not self._is_opaque(node)):
            return []
        return node.all_input_nodes

    def written_by(self, node: fx.Node) -> list[fx.Node]:
        written: list[fx.Node] = []
        if is_aten(node.target):
            fx.map_arg(_written_by_schema(node), written.append)
            return written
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
        """Whether the node is an end of Dynamo's `with no_grad():`, a call with no tensor."""
        if node.op != "call_function" or is_aten(node.target):
            return False
        takes_values = any(operand not in self._mode_changes for operand in node.all_input_nodes)
        return not takes_values and not isinstance(recorded(node), Tensor)

    def _is_opaque(self, node: fx.Node) -> bool:
        """Whether the node runs code that could do anything to its operands."""
        if node.op == "call_module":
            module = fetch(self._root, node.target)
            is_unknown = family(module) in (None, "container") and node.target != GUARD_MODULE
            return is_unknown or is_observed(module)
        if node.op not in ("call_function", "call_method"):
            return False
        nested = getattr(node.target, "namespace", None) == "higher_order"
        return nested or not is_library_call(node)


def _reads_metadata(node: fx.Node) -> bool:
    is_method = node.op == "call_method" and node.target in ("size", "dim")
    return is_method or (node.target is getattr and node.args[1] in _METADATA)


def _origin(node: fx.Node) -> object:
    """A key that two inputs share if a caller may pass one tensor for both."""
    if node.op == "get_attr":
        return node.target
    value = recorded(node)
    return getattr(value, "dtype", None), isinstance(value, nn.Parameter)


def _written_by_schema(node: fx.Node) -> list[fx.node.Argument]:
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((p.name for p in parameters), node.args, strict=False)) | dict(node.kwargs)
    return [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]


def _in_place_by_position(node: fx.Node) -> bool:
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return bool(dict(zip(names, node.args, strict=False)).get("inplace"))
