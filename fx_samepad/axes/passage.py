"""What a rule is asked, and what it answers.

A rule is asked about one rank of the op's first operand, since `dim=1` is the channels of a batch
but a spatial axis of one image. All dims here are negative.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from ..graph.nodes.leaves import Settings
from ..graph.nodes.uses import first_outputs, getitem_users
from .reach import EACH_CELL, Reach

# Each size is an integer, or else a value that equals another only if the two sizes always do.
Shape = tuple[Hashable, ...]

DIMS = range(-7, 0)  # all that a flip can come to lie on

# The reach along a dim of the operand. Only chunks ask, and there all sizes are integers.
Reaches = Callable[[int], Reach | None]


def nowhere(dim: int) -> None:
    return None


def each_cell(but: Iterable[int] = (), there: Reaches = nowhere) -> Reaches:
    """Reaches in which each cell reads only itself, `but` on some dims, where `there` answers."""
    excepted = frozenset(but)
    return lambda dim: there(dim) if dim in excepted else EACH_CELL


class NoPassage(Exception):
    """No axis is known to pass through this call."""


class WrongRank(Exception):
    """torch rejects this call at this rank, so the operand has another."""


@dataclass(frozen=True)
class Passage:
    """How the dims of an op's `operands` become those of its `results`.

    Flip a dim of all operands that is not `blocked`, and the results flip `after` it. Along a dim
    that has a `reach`, the results can be made in chunks.
    """

    operands: tuple[fx.Node, ...]
    results: tuple[fx.Node, ...]
    rank: int | None  # of the results; None if it is the operand's or more
    blocked: frozenset[int] = frozenset()
    moves: Mapping[int, int] | None = None  # None if no dim moves. One that is left out is gone
    sizes: Mapping[int, object] = field(default_factory=dict)  # those that the op sets or changes
    growth: float = 1.0  # by which it multiplies the number of positions
    inner: tuple[fx.Node, ...] = ()  # the nodes between the op and its results
    per_channel: bool = False  # it has parameters for dim 1
    reach: Reaches = nowhere

    def after(self, dim: int | None) -> int | None:
        return dim if self.moves is None or dim is None else self.moves.get(dim)


@dataclass(frozen=True)
class Op:
    """One call, with its arguments by name whatever the dialect."""

    node: fx.Node
    name: str
    arguments: Settings
    rank: int
    shape_of: Callable[[fx.Node], Shape | None]

    @property
    def inputs(self) -> tuple[fx.Node, ...]:
        given = self.arguments["input"]
        tensors = tuple(given) if isinstance(given, tuple | list) else (given,)
        if not tensors or not all(isinstance(tensor, fx.Node) for tensor in tensors):
            raise NoPassage
        return tensors

    @property
    def dims(self) -> range:
        return range(-self.rank, 0)

    def dim(self, value: object, added: int = 0) -> int:
        """A `dim` argument as a negative number. The op adds `added` dims before it counts."""
        rank = self.rank + added
        if type(value) is not int or rank == 0:
            raise NoPassage
        if not -rank <= value < rank:
            raise WrongRank
        return value % rank - rank

    def listed(self, name: str) -> list[Any]:
        """An argument that may be one number, a list, or numbers that are passed one by one."""
        if self.node.op == "call_method" and self.name in ("permute", "expand", "flip"):
            spread = self.node.args[1:]
            if len(spread) > 1:
                return list(spread)
        value = self.arguments[name]
        return list(value) if isinstance(value, tuple | list) else [value]

    def passage(self, **changes: Any) -> Passage:
        """Return a passage in which no dim moves. Any flip passes, and with no `reach` no chunk."""
        return replace(Passage(self.inputs, (self.node,), self.rank), **changes)

    def reordered(self, order: Sequence[int | None], **changes: Any) -> Passage:
        """A passage that moves dims. `order` has each result dim's source, or None if new."""
        numbered = list(enumerate(order, -len(order)))
        moves = {old: new for new, old in numbered if old is not None}
        added = {new: 1 for new, old in numbered if old is None}
        sizes = added | changes.pop("sizes", {})
        changes.setdefault("reach", each_cell(but=set(self.dims) - moves.keys()))
        return self.passage(rank=len(order), moves=moves, sizes=sizes, **changes)

    def lengths(self, node: fx.Node | None = None) -> tuple[int, ...]:
        """The shape of a node, or of the first operand, for a `reach`."""
        shape: Any = self.shape_of(node or self.inputs[0])
        return shape

    def result_shape(self) -> Shape:
        """The shape of the result. It raises `NoPassage` if the graph records none."""
        shape = self.shape_of(self.node)
        if shape is None:
            raise NoPassage
        return shape

    @property
    def spatial_rank(self) -> int:
        """The 2 of `InstanceNorm2d` or of `adaptive_avg_pool2d`."""
        return int(self.name[-2])

    def parts(self) -> list[tuple[int, fx.Node]]:
        """The nodes that take the items of the op's tuple, by index."""
        parts = getitem_users(self.node)
        if parts is None or any(part.target is not operator.getitem for _, part in parts):
            raise NoPassage
        return parts

    def first_outputs(self) -> tuple[fx.Node, ...]:
        """The nodes that take the first item, which has to be the only one in use."""
        results = first_outputs(self.node)
        if results is None:
            raise NoPassage
        return results


Rule = Callable[[Op], Passage]


def by_dim(sizes: Iterable[object]) -> dict[int, object]:
    listed = list(sizes)
    return dict(enumerate(listed, -len(listed)))
