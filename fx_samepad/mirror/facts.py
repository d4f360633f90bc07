"""What mirroring needs to know of each node: its rank, its sizes, and how a flip passes it."""

from __future__ import annotations

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import fx

from ..axes.passage import DIMS, NoPassage, Op, Passage, Shape, WrongRank
from ..axes.table import look_up
from ..graph.analysis import Analysis
from ..graph.nodes.dialects import read_call, recorded
from ..graph.nodes.uses import is_passed_twice

ANY_RANK = range(64)
# At higher ranks, a dim that counts from the front is further from the end than any spatial one.
RANKS_TRIED = len(DIMS)
_UNKNOWN_SIZE = 56


class Facts(ABC):
    """Asks the table in `axes` about each node, at all the ranks that its operand may have."""

    def __init__(self, analysis: Analysis) -> None:
        self.root, self.graph, self.effects = analysis.root, analysis.graph, analysis.effects
        self.shapes, self.sizes, self.recorded = analysis.shapes, analysis.sizes, analysis.recorded
        self._look_up = functools.cache(functools.partial(look_up, self.root))
        self._passages_by_rank = functools.cache(self._ask_rule)

    @abstractmethod
    def ranks(self, node: fx.Node) -> range:
        """The ranks that the value may have. A number has rank 0."""

    @abstractmethod
    def shape(self, node: fx.Node) -> Shape | None:
        """A tensor's whole shape, where that is known."""

    @abstractmethod
    def size(self, tensor: fx.Node, dim: int) -> int | None:
        """A size that is the same for every input."""

    @abstractmethod
    def cells(self, tensor: fx.Node) -> int:
        """An estimate of `numel()`. It decides where the flips go, and no result rests on it."""

    def passage(
        self, node: fx.Node, ranks: Callable[[fx.Node], range] | None = None
    ) -> Passage | None:
        """The passage that holds at every rank, which `ranks` may give in place of the known."""
        operand = self._first_operand(node)
        passages = self._passages_by_rank(node, (ranks or self.ranks)(operand)) if operand else {}
        return functools.reduce(_common, passages.values()) if passages else None

    def is_pointwise(self, node: fx.Node) -> bool:
        found = self._look_up(node)
        return found is not None and found.is_pointwise

    def _first_operand(self, node: fx.Node) -> fx.Node | None:
        """The operand whose rank the rules go by; None for an op that is not in the table."""
        found = self._look_up(node)
        if found is None or not node.all_input_nodes:
            return None
        given = node.all_input_nodes if found.is_pointwise else found.arguments["input"]
        first = given[0] if isinstance(given, tuple | list) and given else given
        return first if isinstance(first, fx.Node) else None

    def _ask_rule(self, node: fx.Node, ranks: range) -> dict[int, Passage]:
        """The passage at each rank that torch accepts. It is empty if the op blocks a flip."""
        found, passages = self._look_up(node), {}
        assert found is not None
        if node.target is operator.getitem and not self._indexes_a_tensor(node, ranks):
            return {}
        for rank in ranks[:RANKS_TRIED]:
            try:
                passages[rank] = found.rule(Op(node, found.name, found.arguments, rank, self.shape))
            except WrongRank:
                continue
            except NoPassage:
                if rank:  # a scalar has no dims to ask about
                    return {}
        is_mixed = any(is_passed_twice(node, passage.operands) for passage in passages.values())
        return {} if is_mixed and not found.is_pointwise else passages

    def _indexes_a_tensor(self, node: fx.Node, ranks: range) -> bool:
        """Whether a `getitem` cannot be on a list, or on the pair of a pool with indices."""
        call = read_call(self.root, node.all_input_nodes[0])
        return ranks.start > 0 and not (call and call.arguments.get("return_indices"))


def _common(first: Passage, second: Passage) -> Passage:
    """What two passages of one op have in common. `first` is that of the lower rank."""
    differing = {dim for dim in DIMS if first.after(dim) != second.after(dim)}
    sizes = {
        dim: first.sizes.get(dim) if first.sizes.get(dim) == second.sizes.get(dim) else None
        for dim in first.sizes.keys() | second.sizes.keys()
    }
    return replace(second, blocked=first.blocked | second.blocked | differing, sizes=sizes)


class RecordedFacts(Facts):
    """Reads the fake values that torch.export and Dynamo record on the nodes."""

    def ranks(self, node: fx.Node) -> range:
        value = recorded(node)
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            return range(value.dim(), value.dim() + 1)
        is_number = isinstance(value, int | float | torch.SymInt | torch.SymFloat)
        return range(1) if is_number else ANY_RANK

    def shape(self, node: fx.Node) -> Shape | None:
        value = recorded(node)
        return tuple(map(_term_of, value.shape)) if isinstance(value, torch.Tensor) else None

    def size(self, tensor: fx.Node, dim: int) -> int | None:
        shape = self.shape(tensor) or ()
        size = shape[dim] if -dim <= len(shape) else None
        return size if isinstance(size, int) else None

    def cells(self, tensor: fx.Node) -> int:
        value = recorded(tensor)
        return math.prod(map(_example_of, value.shape)) if isinstance(value, torch.Tensor) else 1


# `int()` or `==` on a symbolic size would add a guard, so these two go round it.


def _term_of(size: int | torch.SymInt) -> object:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def _example_of(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else int(size.node.hint or _UNKNOWN_SIZE)
