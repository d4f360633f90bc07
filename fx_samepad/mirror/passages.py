"""What the table says of each node, for all the ranks that its operand may have."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from torch import fx, nn

from ..axes.arithmetic import pointwise
from ..axes.passage import DIMS, NoPassage, Op, Passage, Shape, WrongRank
from ..axes.table import look_up
from ..axes.uses import has_two_roles
from ..graph.nodes.dialects import read_call

# At higher ranks, a dim that counts from the front is further from the end than any spatial one.
RANKS_TRIED = len(DIMS)


class Passages:
    """`shape_of` gives a tensor's whole shape, where that is known."""

    def __init__(self, root: nn.Module, shape_of: Callable[[fx.Node], Shape | None]) -> None:
        self._root, self._shape_of = root, shape_of
        self._look_up = functools.cache(functools.partial(look_up, root))
        self.by_rank = functools.cache(self._by_rank)

    def first_operand(self, node: fx.Node) -> fx.Node | None:
        """The operand whose rank the rules go by; None for an op that is not in the table."""
        found = self._look_up(node)
        if found is None or not node.all_input_nodes:
            return None
        return (
            node.all_input_nodes[0] if found.rule is pointwise else _first(found.arguments["input"])
        )

    def is_pointwise(self, node: fx.Node) -> bool:
        found = self._look_up(node)
        return found is not None and found.rule is pointwise

    def _by_rank(self, node: fx.Node, ranks: range) -> dict[int, Passage]:
        """The passage at each rank that torch accepts. It is empty if the op blocks a flip."""
        found, passages = self._look_up(node), {}
        assert found is not None
        if node.target is operator.getitem and not self._indexes_a_tensor(node, ranks):
            return {}
        for rank in ranks[:RANKS_TRIED]:
            try:
                op = Op(node, found.name, found.arguments, rank, self._shape_of)
                passages[rank] = found.rule(op)
            except WrongRank:
                continue
            except NoPassage:
                if rank:  # a scalar has no dims to ask about
                    return {}
        is_mixed = any(has_two_roles(node, passage.operands) for passage in passages.values())
        if found.rule is not pointwise and is_mixed:
            return {}
        return passages

    def _indexes_a_tensor(self, node: fx.Node, ranks: range) -> bool:
        """What has no known dim may be a list. A pool with indices has a rank, but is a pair."""
        call = read_call(self._root, node.all_input_nodes[0])
        return ranks.start > 0 and not (call and call.arguments.get("return_indices"))

    def of(self, node: fx.Node, ranks_of: Callable[[fx.Node], range]) -> Passage | None:
        """What holds at every rank."""
        operand = self.first_operand(node)
        passages = self.by_rank(node, ranks_of(operand)) if operand else {}
        return functools.reduce(_common, passages.values()) if passages else None


def _first(value: object) -> fx.Node | None:
    first = value[0] if isinstance(value, tuple | list) and value else value
    return first if isinstance(first, fx.Node) else None


def _common(first: Passage, second: Passage) -> Passage:
    """`first` is that of the lower rank."""
    differing = {dim for dim in DIMS if first.after(dim) != second.after(dim)}
    sizes = {
        dim: first.sizes.get(dim) if first.sizes.get(dim) == second.sizes.get(dim) else None
        for dim in first.sizes.keys() | second.sizes.keys()
    }
    blocked = first.blocked | second.blocked | differing
    return replace(second, blocked=blocked, sizes=sizes)
