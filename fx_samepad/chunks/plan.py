"""What a call of one size does: which nodes are made in chunks, in what steps, and when."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from ..axes.reach import EACH_CELL, Sliced
from .budget import Budget, ChunkLength
from .choice import CutChoice, readers_of, whole_reader
from .cuts import Axis, Cut
from .sizes import ConcreteSizes
from .stops import Held, find_stops
from .strides import correct_strides
from .writes import Writes


class Span(NamedTuple):
    """The part of the axis that a tensor covers, from 0 to 1. Only a slice covers less than all."""

    start: float = 0.0
    stop: float = 1.0


@dataclass(frozen=True)
class ChunkPlan:
    sizes: ConcreteSizes
    why_whole: str  # if there are no cuts
    cuts: dict[fx.Node, Cut] = field(default_factory=dict)  # in the order of the graph
    steps: dict[fx.Node, ChunkLength] = field(default_factory=dict)
    spans: dict[fx.Node, Span] = field(default_factory=dict)
    gathered: frozenset[fx.Node] = frozenset()  # the cut tensors that are needed whole
    immediate: frozenset[fx.Node] = frozenset()  # those that are made as soon as their operands are
    stops: dict[fx.Node, Held] = field(default_factory=dict)


def make_plan(
    gm: fx.GraphModule,
    writes: Writes,
    sizes: ConcreteSizes,
    chunk_bytes: int | None,
    asked: Axis | None,
) -> ChunkPlan:
    """Plan a call at these sizes. `asked` is the input's dim that the user chose, if any."""
    budget = Budget(gm.graph, sizes, chunk_bytes)
    if not any(map(budget.is_large, budget.activations)):
        return ChunkPlan(sizes, "its tensors are small")
    if not writes.is_shape_known:
        return ChunkPlan(sizes, "it changes the shape of a tensor in place, or passes `out=`")
    correct_strides(gm, sizes, writes)
    choice = CutChoice(gm, writes, sizes, budget, asked)
    cuts = choice.cuts
    return ChunkPlan(
        sizes,
        why_whole="no axis passes through its large tensors",
        cuts=cuts,
        steps=budget.steps_for(cuts),
        spans=_spans(cuts, sizes),
        gathered=frozenset(node for node in cuts if whole_reader(node, cuts)),
        immediate=_immediate(cuts),
        stops=find_stops(choice, writes, sizes, budget),
    )


def _spans(cuts: dict[fx.Node, Cut], sizes: ConcreteSizes) -> dict[fx.Node, Span]:
    spans: dict[fx.Node, Span] = {}
    for node, cut in cuts.items():
        starts, stops = zip(*(spans.get(x.tensor, Span()) for x in cut.operands), strict=True)
        start, stop = min(starts), max(stops)
        if isinstance(cut.reach, Sliced):
            (operand,) = cut.operands
            cell = (stop - start) / sizes.tensors[operand.tensor].shape[operand.dim]
            start += cell * cut.reach.start
            stop = start + cell * cut.reach.step * sizes.tensors[node].shape[cut.result.dim]
        spans[node] = Span(start, stop)
    return spans


def _immediate(cuts: dict[fx.Node, Cut]) -> frozenset[fx.Node]:
    """The cheap ops that lead only to whole tensors, as on the way into a cache.

    If they waited to be asked, their operands would have to be kept for them.
    """
    immediate: set[fx.Node] = set()
    for node, cut in reversed(cuts.items()):
        later = [each for own in readers_of(node, cuts).values() for each in own]
        in_chunks = [each.result.tensor for each in later if cut.result in each.operands]
        if cut.reach == EACH_CELL and not cut.has_weights and immediate.issuperset(in_chunks):
            immediate.add(node)
    return frozenset(immediate)
