"""How many cells each tensor has, in a graph that records no sizes.

The channels come from the convolutions, and the positions from the strides and the resizing.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from ..axes.passage import Passage
from ..graph.emitting.steps import Example, channels_of
from ..graph.nodes.calls import CAT_NAMES
from ..graph.nodes.dialects import Call, op_name
from ..graph.sizes.arithmetic import Sizes
from ..graph.sizes.shapes import shape_read, size_read
from .facts import Facts

# Each input is taken to be one item of this many positions.
ASSUMED_POSITIONS = 224 * 224


class _Extent(NamedTuple):
    channels: float
    positions: float

    @property
    def cells(self) -> float:
        return self.channels * self.positions


def estimate_cells(
    facts: Facts, calls: Mapping[fx.Node, Call], example: Example | None
) -> dict[fx.Node, int]:
    """Estimate each node's `numel()`. With an `example`, the sizes are those that it gave."""
    sizes = facts.sizes
    passages = {node: facts.passage(node) for node in facts.graph.nodes}
    wanted = _channels_wanted(sizes, calls, passages)
    extents: dict[fx.Node, _Extent] = {}
    for node, passage in passages.items():
        operands = [extents[operand] for operand in node.all_input_nodes]
        if isinstance(value := facts.shapes.fixed_value(node), torch.Tensor):
            extents[node] = _Extent(value.numel(), 1)
        elif node in calls:
            extents[node] = _after_window(calls[node], sizes, extents[calls[node].input])
        elif passage:
            extents[node] = _after_passage(node, passage, extents)
        elif facts.ranks(node) == range(1) or shape_read(node):
            extents[node] = _Extent(1, 1)
        elif operands:
            # An unknown op is taken to rearrange its cells.
            largest = max(operands, key=lambda extent: extent.cells)
            channels = wanted.get(node, largest.channels)
            extents[node] = _Extent(channels, largest.cells / channels)
        else:
            extents[node] = _Extent(wanted.get(node, 1), ASSUMED_POSITIONS)

    cells = {node: math.ceil(extent.cells) for node, extent in extents.items()}
    for node in cells if example else ():
        with contextlib.suppress(KeyError):  # it is no tensor
            cells[node] = math.prod(example(node))  # type: ignore[misc]
    return cells


def _channels_wanted(
    sizes: Sizes, calls: Mapping[fx.Node, Call], passages: dict[fx.Node, Passage | None]
) -> dict[fx.Node, int]:
    """The channels of the tensors that lead to a convolution."""
    wanted: dict[fx.Node, int] = {}
    for node, passage in reversed(passages.items()):
        if node in calls and (channels := channels_of(calls[node], sizes)):
            wanted[calls[node].input] = max(channels.inputs, 1)
        elif node in wanted and (node in calls or (passage and not _joins(node))):
            for operand in passage.operands if passage else [calls[node].input]:
                wanted.setdefault(operand, wanted[node])
    return wanted


def _joins(node: fx.Node) -> bool:
    return op_name(node) in (*CAT_NAMES, "stack")


def _after_window(call: Call, sizes: Sizes, before: _Extent) -> _Extent:
    channels = channels_of(call, sizes)
    step = math.prod(s for s in call.per_axis("stride") or () if isinstance(s, int) and s > 0)
    growth = step if call.kind.is_transposed else 1 / step
    return _Extent(channels.outputs if channels else before.channels, before.positions * growth)


def _after_passage(node: fx.Node, passage: Passage, extents: Mapping[fx.Node, _Extent]) -> _Extent:
    operands = [extents[operand] for operand in passage.operands]
    channels, positions = max(operands, key=lambda extent: extent.cells)
    if _joins(node):
        channels = sum(operand.cells for operand in operands) / positions
    channels /= max(len(passage.results), 1)

    last = passage.sizes.get(-1)
    measured = isinstance(last, fx.Node) and (shape_read(last) or size_read(last))
    if measured:
        positions = extents[measured[0]].positions
    elif type(last) is int and passage.moves is None:
        positions = math.prod(size for size in passage.sizes.values() if type(size) is int)
    elif passage.after(-1) is None and passage.after(-2) is None:
        positions = 1
    return _Extent(channels, max(positions * passage.growth, 1e-9))
