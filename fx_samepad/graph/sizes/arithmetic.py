"""Reading a graph's arithmetic on sizes as expressions for the prover."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.fx.node import Argument

from ...core.expr import MAX_RANK, Expr, Size, Var, rank_of, size_of
from ...core.geometry import Window, windows_of
from ..nodes.dialects import Call, op_name, read_call, read_pad
from .shapes import Shapes, expanded_shape, permutation, shape_read, size_read

UNKNOWN = Expr("unknown", ())
# What every tracer and exporter gets right.
PORTABLE = ("add", "sub", "mul", "floordiv", "mod")

_OPERATORS = "add sub neg mul truediv floordiv mod pow gt lt ge le ne eq rshift lshift or_ and_ abs"
FUNCTIONS: dict[str, Callable[..., Size]] = {
    name: getattr(operator, name) for name in _OPERATORS.split()
} | {
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "int": int,
    "float": float,
    "max": max,
    "min": min,
}
ARITHMETIC: dict[object, str] = {function: name for name, function in FUNCTIONS.items()}
ARITHMETIC |= {
    abs: "abs",
    math.trunc: "int",
    torch.sym_int: "int",
    torch.sym_float: "float",
    torch.sym_max: "max",
    torch.sym_min: "min",
}


class Sizes:
    """Reads sizes as expressions, each named after `unpadded` or the first tensor to have it."""

    def __init__(
        self,
        shapes: Shapes,
        unpadded: fx.Node | None = None,
        name: Callable[[fx.Node], Hashable] = lambda node: node,
        may_be_empty: Callable[[fx.Node], bool] = lambda node: False,
    ) -> None:
        self.shapes, self._unpadded, self._name = shapes, unpadded, name
        self._may_be_empty = may_be_empty
        self._values: dict[fx.Node, Size] = {}

    def value(self, argument: object) -> Size:
        if not isinstance(argument, fx.Node):
            return argument
        if argument not in self._values:
            self._values[argument] = self._read(argument)
        return self._values[argument]

    def of(self, tensor: fx.Node, dim: int) -> Size:
        """One size, followed back through the ops that keep it or change it in a known way."""
        shapes = self.shapes
        while not shapes.resized_in_place:
            rank = shapes.rank(tensor)
            dim = dim - rank if rank and 0 <= dim < rank else dim
            fixed = shapes.fixed_size(tensor, dim)
            if fixed is not None:
                return fixed
            if tensor is self._unpadded:
                return size_of(None, dim)
            if earlier := shapes.same_shape_as(tensor) or _changed_elsewhere(tensor, dim):
                tensor = earlier
            elif (moved := _before_reordering(tensor, dim, rank)) is not None:
                tensor, dim = tensor.all_input_nodes[0], moved
            elif (derived := self.derived(tensor, dim)) is not None:
                return derived
            else:
                size = size_of(self._name(tensor), dim)
                size = replace(size, low=0) if self._may_be_empty(tensor) else size
                return self._own.get(size, size)
        return UNKNOWN

    def windows(self, call: Call) -> tuple[Window, ...] | None:
        """The op's geometry, if all of it is constant."""
        weight = call.arguments.get("weight")
        kernel = call.per_axis("kernel_size")
        if isinstance(weight, fx.Node):
            kernel = tuple(self.of(weight, dim) for dim in range(-call.rank, 0))
        geometry = [kernel, call.per_axis("stride"), call.per_axis("dilation")]
        numbers = [[self.value(number) for number in values or [None]] for values in geometry]
        if all(isinstance(n, int) and n > 0 for values in numbers for n in values):
            return windows_of(*numbers)
        return None

    @cached_property
    def _own(self) -> dict[Var, Var]:
        if self._unpadded is None:
            return {}
        rank, plain = self.shapes.rank(self._unpadded), Sizes(self.shapes)
        dims = range(-rank, 0) if rank else range(-MAX_RANK, MAX_RANK)
        sizes = {dim: plain.of(self._unpadded, dim) for dim in dims}
        return {size: size_of(None, dim) for dim, size in sizes.items() if isinstance(size, Var)}

    def _read(self, node: fx.Node) -> Size:
        if read := size_read(node):
            return self.of(*read)
        tensor = rank_read(node)
        if isinstance(tensor, fx.Node):
            family = self.shapes.family
            own = self._unpadded and family(self._unpadded) is family(tensor)
            return self.shapes.rank(tensor) or rank_of(None if own else self._name(tensor))
        name = ARITHMETIC.get(node.target) if node.op == "call_function" else None
        arity = 1 if name in ("neg", "abs", "floor", "ceil", "round", "int", "float") else 2
        if name is None or node.kwargs or len(node.args) != arity:
            return UNKNOWN
        return Expr(name, tuple(map(self.value, node.args)))

    def derived(self, tensor: fx.Node, dim: int) -> Size:
        """The size of a pad's or a transposed convolution's result, from that of its input."""
        pad = read_pad(self.shapes.root, tensor)
        pad = pad if pad and isinstance(pad.amounts, tuple | list) else None
        if dim >= 0:
            is_in_front = pad and dim + len(pad.amounts) // 2 < self.shapes.ranks(tensor).start
            return self.of(pad.input, dim) if pad and is_in_front else None
        if pad:
            sides = map(self.value, pad.amounts[-2 * dim - 2 : -2 * dim])
            return sum(sides, self.of(pad.input, dim))
        call = read_call(self.shapes.root, tensor)
        if not (call and call.kind.is_transposed) or call.is_observed or dim < -call.rank:
            return None
        windows, cut, extra = self.windows(call), *map(call.per_axis, ("padding", "output_padding"))
        if not (windows and cut and extra) or call.arguments.get("output_size") is not None:
            return None
        full = windows[dim].spread(self.of(call.input, dim))
        return full - 2 * self.value(cut[dim]) + self.value(extra[dim])


def is_size_arithmetic(node: fx.Node) -> bool:
    """Whether `node` only reads or combines sizes, if its operands do. It can be erased unused."""
    reads = size_read(node) or shape_read(node) or rank_read(node)
    return bool(reads) or (node.op == "call_function" and node.target in ARITHMETIC)


def rank_read(node: fx.Node) -> Argument:
    if node.target is len and (read := shape_read(node.args[0])) and read[1] == slice(None):
        return read[0]
    by_method = node.op == "call_method" and node.target in ("dim", "ndimension")
    by_property = node.target is getattr and node.args[1] == "ndim"
    return node.args[0] if by_method or by_property else None


def from_the_end(dim: int, rank: int | None) -> int:
    """`dim` as a negative number, if the rank is known."""
    return dim - rank if rank and dim >= 0 else dim


def _changed_elsewhere(node: fx.Node, dim: int) -> fx.Node | None:
    """The operand of a `narrow` or an `expand` that leaves `dim` as it is."""
    sizes = expanded_shape(node) or ()
    if -len(sizes) <= dim < 0 and sizes[dim] == -1:
        return node.all_input_nodes[0]
    if node.op != "call_method" or node.target != "narrow" or len(node.args) < 2:
        return None
    cut = node.args[1]
    is_elsewhere = type(cut) is int and cut != dim and (cut < 0) == (dim < 0)
    return node.all_input_nodes[0] if is_elsewhere else None


def _before_reordering(node: fx.Node, dim: int, rank: int | None) -> int | None:
    """Where `dim` was before a transpose or a permute."""
    order = permutation(node)
    if order and -len(order) <= dim < len(order) and isinstance(order[dim], int):
        return order[dim]
    pair: Any = node.args[1:]
    if op_name(node) != "transpose" or len(pair) != 2 or not all(type(d) is int for d in pair):
        return None
    first, second = (from_the_end(each, rank) for each in pair)
    if (first < 0) != (dim < 0) or (second < 0) != (dim < 0):
        return None
    return {first: second, second: first}.get(dim, dim)
