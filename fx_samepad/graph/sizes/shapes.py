"""What a graph shows of its tensors' ranks and shapes without being run."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx, nn

from ...nn.hooks import is_observed
from ..nodes.dialects import LEAST_RANK, WITH_SYMBOLS, fetch, is_aten, op_name, read_call, read_pad
from ..nodes.effects import is_library_call
from ..nodes.leaves import family, parametrizations_of

_SAME_SHAPE = frozenset(
    "contiguous clone detach to float half double bfloat16 type_as neg abs relu relu6 leaky_relu "
    "elu silu gelu mish hardswish hardsigmoid hardtanh sigmoid tanh dropout batch_norm group_norm "
    "layer_norm instance_norm ones_like zeros_like flip".split()
)
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "truediv"})
ELEMENTWISE = frozenset(
    "add sub mul div truediv iadd isub imul itruediv pow sin cos exp log sqrt rsqrt square "
    "reciprocal clamp softplus maximum minimum".split()
)
_SAME_SHAPE_LAYERS = ("activation", "batchnorm", "normalization", "instancenorm", "dropout")
_BATCH_NORM_RANKS = {nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}
# These change the shape of a tensor, and so that of the value which its earlier nodes recorded.
RESHAPE_IN_PLACE = frozenset(
    "squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_ resize_ resize_as_ as_strided_ "
    "set_".split()
)


class Shapes:
    """Facts are gathered in graph order, so a graph that is still growing can be asked too."""

    def __init__(self, root: nn.Module, graph: fx.Graph) -> None:
        self.root = root
        self.resized_in_place = False
        self._graph = graph
        self._family: dict[fx.Node, fx.Node] = {}  # tensors of one family have one rank
        self._ranks: dict[fx.Node, range] = {}
        self._input_free: set[fx.Node] = set()
        self._values: dict[fx.Node, Any] = {}
        self.update()

    def update(self) -> None:
        fresh = []
        for node in reversed(self._graph.nodes):
            if node in self._family:
                break
            fresh.append(node)
        for node in reversed(fresh):
            self._learn(node)

    def ranks(self, tensor: fx.Node) -> range:
        return self._ranks.get(self._family[tensor], range(64))

    def rank(self, tensor: fx.Node) -> int | None:
        ranks = self.ranks(tensor)
        return ranks[0] if len(ranks) == 1 else None

    def family(self, tensor: fx.Node) -> fx.Node:
        return self._family[tensor]

    def narrow_ranks(self, tensor: fx.Node, least: int, most: int = 63) -> None:
        """Note that the graph fails unless the rank is in these bounds."""
        ranks = self.ranks(tensor)
        self._ranks[self._family[tensor]] = range(
            max(ranks.start, least), min(ranks.stop, most + 1)
        )

    def same_shape_as(self, node: fx.Node) -> fx.Node | None:
        """The operand whose shape `node` keeps."""
        name, first = op_name(node).rstrip("_"), next(iter(node.args), None)
        if node.op == "call_module":
            module = fetch(self.root, node.target)
            keeps = family(module) in _SAME_SHAPE_LAYERS and not is_observed(module)
            keeps = keeps and not isinstance(module, nn.GLU | nn.MultiheadAttention)
        elif not is_library_call(node):
            keeps = False
        elif name in ("view_as", "reshape_as") and len(node.args) == 2:
            keeps, first = True, node.args[1]
        elif name in _ARITHMETIC and len(node.args) == 2:
            first, other = node.args if isinstance(first, fx.Node) else reversed(node.args)
            keeps = isinstance(other, int | float)
        else:
            keeps = name in _SAME_SHAPE
        return first if keeps and isinstance(first, fx.Node) else None

    def fixed_size(self, tensor: fx.Node, dim: int) -> int | None:
        """A size that no input can change: a weight's, or one that a reshape spells out."""
        sizes = spelled_shape(tensor)
        if sizes is None or -1 in sizes:
            value = self.fixed_value(tensor)
            if isinstance(value, torch.Tensor):
                sizes = tuple(value.shape)
        if not sizes or not -len(sizes) <= dim < len(sizes):
            return None
        return sizes[dim] if isinstance(sizes[dim], int) and sizes[dim] >= 0 else None

    def fixed_value(self, node: fx.Node) -> Any:
        """A meta tensor like the value of a node that no input feeds; otherwise None."""
        if node in self._input_free and node not in self._values:
            try:
                with torch.no_grad(), torch.device("meta"):
                    self._values[node] = self._evaluate(node)
            except Exception:  # an op with no meta kernel has no known shape
                self._values[node] = None
        return self._values.get(node)

    def _evaluate(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            path, _, name = str(node.target).rpartition(".")
            owner: Any = fetch(self.root, path) if path else self.root
            if chain := parametrizations_of(owner).get(name):
                # Reading such a tensor runs code, and spectral_norm's updates its buffers.
                return copy.deepcopy(chain).to("meta")()
            value = fetch(owner, name)
            return torch.empty(value.shape, dtype=value.dtype)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._known_value)
        if "device" in kwargs:  # a real device would draw real random numbers
            kwargs = {**kwargs, "device": "meta"}
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _known_value(self, node: fx.Node) -> Any:
        value = self.fixed_value(node)
        if value is None:
            raise LookupError(node.name)
        return value

    def _learn(self, node: fx.Node) -> None:
        name = op_name(node)
        self.resized_in_place |= name in RESHAPE_IN_PLACE
        is_call = node.op in ("call_function", "call_method") and is_library_call(node)
        is_fixed = WITH_SYMBOLS not in node.meta and self._input_free >= {*node.all_input_nodes}
        if node.op == "get_attr" or (is_call and is_fixed):
            self._input_free.add(node)
        call, pad = read_call(self.root, node), read_pad(self.root, node)
        if call and call.is_observed:  # a hook may give it, or make of its result, anything
            call = None
        kin = self.same_shape_as(node)
        if window_or_pad := call or pad:
            kin = window_or_pad.input
        elif is_call and name in ("transpose", "permute") and node.all_input_nodes:
            kin = node.all_input_nodes[0]
        self._family[node] = self._family[kin] if kin else node
        if call:
            self.narrow_ranks(node, call.rank + 1, call.rank + 2)
        elif is_call and (axes := spelled_shape(node) or permutation(node)):
            self.narrow_ranks(node, len(axes), len(axes))
        elif is_call and name == "transpose":
            self._needs_axes(node, node.args[1:])
        elif kin and node.op == "call_module":
            rank = _BATCH_NORM_RANKS.get(type(fetch(self.root, node.target)))
            self.narrow_ranks(node, rank or 0, rank or 63)
        elif read := size_read(node):
            self._needs_axes(read[0], read[1:])
        value = node.meta.get("val")
        if is_aten(node.target) and isinstance(value, torch.Tensor):
            self.narrow_ranks(node, value.dim(), value.dim())  # ATen graphs have fixed ranks
        if LEAST_RANK in node.meta:
            self.narrow_ranks(node, node.meta[LEAST_RANK])

    def _needs_axes(self, tensor: fx.Node, dims: Iterable[object]) -> None:
        for dim in dims:
            if isinstance(dim, int):
                self.narrow_ranks(tensor, dim + 1 if dim >= 0 else -dim)


def spelled_shape(node: fx.Node) -> tuple[Any, ...] | None:
    return _listed(node) if op_name(node) in ("view", "reshape") else None


def expanded_shape(node: fx.Node) -> tuple[Any, ...] | None:
    return _listed(node) if op_name(node) == "expand" else None


def permutation(node: fx.Node) -> tuple[Any, ...] | None:
    return _listed(node) if op_name(node) == "permute" else None


def _listed(node: fx.Node) -> tuple[Any, ...] | None:
    """The numbers of `x.view(a, b)` or `x.view([a, b])`; a lone node may hold any count."""
    values = node.meta.get(WITH_SYMBOLS, node.args)[1:]
    if len(values) == 1:
        return tuple(values[0]) if isinstance(values[0], tuple | list) else None
    return values or None


def shape_read(node: object) -> tuple[fx.Node, slice] | None:
    """The tensor and the slice, if `node` is `x.shape`, `x.size()` or a slice of one."""
    if not isinstance(node, fx.Node):
        return None
    whole = node.op == "call_method" and node.target == "size" and len(node.args) == 1
    if (whole and not node.kwargs) or (node.target is getattr and node.args[1] == "shape"):
        return node.args[0], slice(None)  # type: ignore[return-value]
    if node.target is operator.getitem and isinstance(node.args[1], slice):
        inner, part = shape_read(node.args[0]), node.args[1]
        plain = all(isinstance(end, int | None) for end in (part.start, part.stop))
        if inner and inner[1] == slice(None) and plain and part.step is None:
            return inner[0], part
    return None


def size_read(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The tensor and the axis, if `node` is one size of a tensor."""
    dim: Any = node.args[1] if len(node.args) == 2 else node.kwargs.get("dim")
    if not isinstance(dim, int) or not node.args or not isinstance(node.args[0], fx.Node):
        return None
    if op_name(node) in ("size", "sym_size"):
        return node.args[0], dim
    if node.target is operator.getitem and (read := shape_read(node.args[0])):
        tensor, part = read
        return tensor, ((part.start or 0) if dim >= 0 else (part.stop or 0)) + dim
    return None
