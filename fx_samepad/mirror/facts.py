"""What mirroring needs to know of each tensor: its rank, its sizes, and what a copy would cost."""

from __future__ import annotations

import math
from typing import Protocol

import torch
from torch import fx, nn

from ..axes.passage import Shape
from ..graph.nodes.dialects import recorded
from .passages import Passages

ANY_RANK = range(64)
_UNKNOWN_SIZE = 56


class Facts(Protocol):
    passages: Passages

    def ranks(self, node: fx.Node) -> range:
        """The ranks that the value may have. A number has rank 0."""

    def size(self, tensor: fx.Node, dim: int) -> int | None:
        """A size that is the same for every input."""

    def cells(self, tensor: fx.Node) -> int:
        """An estimate. It decides where the flips go, and no result rests on it."""


class RecordedFacts:
    """torch.export and Dynamo record all of it on the nodes."""

    def __init__(self, root: nn.Module) -> None:
        self.passages = Passages(root, self._shape)

    def ranks(self, node: fx.Node) -> range:
        value = recorded(node)
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            return range(value.dim(), value.dim() + 1)
        is_number = isinstance(value, int | float | torch.SymInt | torch.SymFloat)
        return range(1) if is_number else ANY_RANK

    def size(self, tensor: fx.Node, dim: int) -> int | None:
        shape = self._shape(tensor) or ()
        size = shape[dim] if -dim <= len(shape) else None
        return size if isinstance(size, int) else None

    def cells(self, tensor: fx.Node) -> int:
        value = recorded(tensor)
        return math.prod(map(_example_of, value.shape)) if isinstance(value, torch.Tensor) else 1

    @staticmethod
    def _shape(tensor: fx.Node) -> Shape | None:
        value = recorded(tensor)
        return tuple(map(_term_of, value.shape)) if isinstance(value, torch.Tensor) else None


# `int()` or `==` on a symbolic size would add a guard, so these two go round it.


def _term_of(size: int | torch.SymInt) -> object:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def _example_of(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else int(size.node.hint or _UNKNOWN_SIZE)
