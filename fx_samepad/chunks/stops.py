"""Finding the ops at which chunks have to stop, and what each of those holds."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from torch import fx

from ..axes.reach import Normalized
from ..axes.table import FUNCTIONS
from ..graph.nodes.dialects import op_name
from .budget import Budget
from .choice import CutChoice, follows, whole_reader
from .sizes import ConcreteSizes
from .strides import uses_rng
from .writes import Writes, producing_op

# A whole result is not worth reporting if the largest tensor is this many times its size.
_NOTABLE_SHARE = 8


class Held(NamedTuple):
    nbytes: int
    reason: str


def find_stops(
    choice: CutChoice, writes: Writes, sizes: ConcreteSizes, budget: Budget
) -> dict[fx.Node, Held]:
    """The ops that need a cut tensor whole, or make a large one at once, in order."""
    cuts, held = choice.cuts, defaultdict[fx.Node, set[fx.Node]](set)
    for node, cut in cuts.items():
        if reader := whole_reader(node, cuts):
            held[_blamed(reader, choice)].add(node)
        if isinstance(cut.reach, Normalized) and follows(cut, cuts):
            held[node].add(cut.operands[0].tensor)
    made = {x: sizes.tensors[x].nbytes for x in budget.activations if x.op.startswith("call")}
    notable = max(made.values(), default=0) // _NOTABLE_SHARE
    for node in made.keys() - cuts.keys():
        if budget.is_large(node) and made[node] >= notable and not writes.is_view(node):
            held[_blamed(producing_op(node), choice)].add(node)
    return {
        op: Held(sum(sizes.tensors[x].nbytes for x in held[op]), _reason(op, choice))
        for op in sorted(held)
        if op.op != "output"
    }


def _blamed(op: fx.Node, choice: CutChoice) -> fx.Node:
    """The op for whose sake this one runs whole, or else this one."""
    while op in choice.whole_for:
        op = choice.whole_for[op]
    return op


def _reason(op: fx.Node, choice: CutChoice) -> str:
    if op in choice.cuts and isinstance(choice.cuts[op].reach, Normalized):
        return "its statistics span the axis"
    if op in choice.left_as_written:
        return "it draws at random" if uses_rng(op) else "a write or a draw depends on its memory"
    if op in choice.have_rules:
        return "it reads the whole axis"
    is_listed = op_name(op) in FUNCTIONS
    return "it has no rule for these arguments" if is_listed else "it has no rule for chunks"
