"""The sizes of a graph's values at one call, worked out from the formulas that Dynamo recorded."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._sympy.printers import PythonPrinter

from ..graph.nodes.dialects import recorded

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        sizes_behind = (math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        return self.strides == tuple(sizes_behind)

    def cell_bytes(self, dim: int) -> int:
        """The size of all that lies at one index of a dim."""
        return self.nbytes // self.shape[dim]

    def chunk_shape(self, dim: int, cells: int) -> tuple[int, ...]:
        shape = list(self.shape)
        shape[dim] = cells
        return tuple(shape)

    def empty(self) -> Tensor:
        """A new tensor with the strides of the model's own, which a `view` may rely on."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def stand_in(self) -> Tensor:
        """A tensor of one cell, for an op that reads only sizes and types."""
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)


class SymbolicSizes:
    """The shapes and numbers of one graph, as Python expressions in the sizes of its inputs.

    They are read at capture, so that no fake tensor outlives it, and no guard can be added later.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.tensors: dict[fx.Node, TensorMeta] = {}  # with formulas in place of open sizes
        self.numbers: dict[fx.Node, Any] = {}
        self.parameters = {x for x in graph.nodes if isinstance(recorded(x), nn.Parameter)}
        self._symbols: dict[str, int] = {}  # the position of the input that has each one's value
        formula = functools.cache(formula_of)

        def spelled(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(spelled, value))
            return formula(value.node.expr) if isinstance(value, _SYMBOLIC) else value

        for node in graph.nodes:
            value = recorded(node)
            if _is_ordinary_tensor(value):
                shape, strides = spelled(value.shape), spelled(value.stride())
                self.tensors[node] = TensorMeta(shape, strides, value.dtype, value.device)
            elif isinstance(value, (*_SYMBOLIC, int, float, torch.Size)):
                self.numbers[node] = spelled(value)
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            value = recorded(node)
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
                self._symbols[str(value.node.expr)] = position

    def symbols_at(self, inputs: Sequence[Any]) -> tuple[tuple[str, int], ...]:
        return tuple((name, inputs[position]) for name, position in self._symbols.items())


def _is_ordinary_tensor(value: object) -> bool:
    """Whether it is a plain dense tensor. A subclass may do anything with an op."""
    if not isinstance(value, Tensor) or type(value).__name__ != "FakeTensor":
        return False
    return value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def formula_of(expression: Any) -> CodeType:
    return compile(PythonPrinter().doprint(expression), "<size>", "eval")


def evaluator(symbols: Iterable[tuple[str, int]]) -> Callable[[Any], Any]:
    """A function from a formula, or a tuple of them, to its value. A number stays as it is."""
    scope = {"math": math, "torch": torch, **dict(symbols)}

    def value_of(formula: Any) -> Any:
        if type(formula) is CodeType:
            return eval(formula, scope)
        return tuple(map(value_of, formula)) if isinstance(formula, tuple) else formula

    return value_of


class ConcreteSizes:
    """What `SymbolicSizes` come to at one call, less those that depend on the data."""

    def __init__(self, formulas: SymbolicSizes, symbols: tuple[tuple[str, int], ...]) -> None:
        self.tensors: dict[fx.Node, TensorMeta] = {}
        self.numbers: dict[fx.Node, Any] = {}
        self.parameters = formulas.parameters
        value_of = evaluator(symbols)
        cached = functools.cache(value_of)
        for node, meta in formulas.tensors.items():
            with contextlib.suppress(NameError):
                shape, strides = cached(meta.shape), cached(meta.strides)
                self.tensors[node] = meta._replace(shape=shape, strides=strides)
        for node, number in formulas.numbers.items():
            with contextlib.suppress(NameError):
                self.numbers[node] = value_of(number)

    def shape_of(self, node: fx.Node) -> tuple[int, ...] | None:
        return self.tensors[node].shape if node in self.tensors else None

    def with_numbers(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """An op's arguments, in which only tensors are still nodes."""
        return dict(fx.map_arg(arguments, lambda node: self.numbers.get(node, node)))
