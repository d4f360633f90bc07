"""Which cells of each tensor a step of a fixed size makes, and which ones it has to carry over.

A tensor gets the same `count` of cells in each step. In step t they start at `t * count - delay`,
so its first `delay` cells lie in front of the input and mean nothing. A range of cells is given
for step 0, and moves by `count` in each step.

A pad in front makes no cells. An op that reads it gets those of the pad's operand, with the pad in
place of all that lies in front of the input. So a causal model has no delay.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import NamedTuple

from torch import fx

from ..axes import reach
from ..core.expr import ENDLESS
from ..core.refusal import Refused
from . import refusals
from .constants import Values
from .flow import Flow


class LeftPad(NamedTuple):
    """What a pad or a `cat` puts in front of `source`."""

    source: fx.Node
    cells: int
    mode: str  # that of `F.pad`, or "joined"
    prefix: tuple[fx.Node, ...] = ()  # the operands of the `cat` in front of `source`

    @property
    def is_made_of_source(self) -> bool:
        return self.mode in ("reflect", "replicate") and self.cells > 0


class Schedule:
    def __init__(self, flow: Flow, values: Values, chunk: int) -> None:
        self._flow, self._chunk = flow, chunk
        self._far = ENDLESS // 2 // chunk  # a step that is far from both ends
        self.counts = {node: int(rate * chunk) for node, rate in flow.rates.items()}
        self.delays = {flow.captured.chunk: 0}  # that of a pad may be negative
        self.fronts: dict[fx.Node, LeftPad] = {}
        self.reads: dict[fx.Node, list[range]] = {}  # for each op, those of its operands
        self.histories: dict[fx.Node, int] = defaultdict(int)  # the cells kept from earlier steps
        self._first_steps = {flow.captured.chunk: 0}  # before which a tensor cannot be read
        for node, cut in flow.cuts.items():
            if not flow.rates[node]:
                raise Refused(refusals.of_op(cut.op, refusals.JOINED_FRONT))
            if isinstance(cut.reach, reach.Padded | reach.Concatenated):
                self._add_front(node)
            else:
                self._add_op(node, values)
        self.results = [self._result(node) for node in flow.captured.outputs]

    def far(self, node: fx.Node, cells: range) -> range:
        """The same cells in a step that is far from both ends, as a kernel takes them."""
        shift = self._far * self.counts[node]
        return range(cells.start + shift, cells.stop + shift)

    def made(self, node: fx.Node) -> range:
        return range(-self.delays[node], self.counts[node] - self.delays[node])

    def _least_delay(self, node: fx.Node) -> int:
        """The delay at which no step makes a cell that a trim at the end would cut off."""
        length = self._flow.lengths.at(self._far * self._chunk)(self._flow.length_of(node))
        return self._far * self.counts[node] - length

    def _add_front(self, node: fx.Node) -> None:
        cut = self._flow.cuts[node]
        tensors = [operand.tensor for operand in cut.operands]
        source = next(tensor for tensor in tensors if tensor in self.delays)
        if isinstance(cut.reach, reach.Padded):
            front = LeftPad(source, cut.reach.before, cut.reach.mode)
        else:
            prefix = tuple(tensors[: tensors.index(source)])
            cells = sum(self._flow.endless.tensors[x].shape[cut.result.dim] for x in prefix)
            front = LeftPad(source, cells, "joined", prefix)
        self.fronts[node] = front
        self.delays[node] = max(self.delays[source] - front.cells, self._least_delay(node))
        self._first_steps[node] = self._first_steps[source]
        if front.is_made_of_source:
            last_cell = front.cells if front.mode == "reflect" else 0
            step = (last_cell + self.delays[source]) // self.counts[source]
            self._first_steps[node] = max(self._first_steps[node], step)

    def _add_op(self, node: fx.Node, values: Values) -> None:
        kernel = self._flow.kernel(node, values, self._flow.endless)
        count, operands = self.counts[node], [x.tensor for x in kernel.cut.operands]

        def reads_at(delay: int) -> list[range]:
            reads = kernel.reads(self.far(node, range(-delay, count - delay)))
            shifts = [self._far * self.counts[operand] for operand in operands]
            return [range(r.start - s, r.stop - s) for r, s in zip(reads, shifts, strict=True)]

        def is_enough(delay: int) -> bool:
            pairs = zip(operands, reads_at(delay), strict=True)
            return all(read.stop <= self.made(operand).stop for operand, read in pairs)

        first_step = max(self._first_steps[operand] for operand in operands)
        least = max(self._least_delay(node), first_step * count)
        self.delays[node] = bisect.bisect_left(range(2**31), True, least, key=is_enough)
        self._first_steps[node] = 0  # its delay says when it starts
        self.reads[node] = reads_at(self.delays[node])
        for operand, read in zip(operands, self.reads[node], strict=True):
            self._keep(operand, read.start)

    def _result(self, node: fx.Node) -> range:
        delay = max(self.delays[node], self._first_steps[node] * self.counts[node])
        self._keep(node, -delay)
        return range(-delay, self.counts[node] - delay)

    def behind_fronts(self, node: fx.Node, cell: int) -> tuple[fx.Node, int]:
        """The tensor that holds a cell, past any pads, and the cell's place in it."""
        while node in self.fronts:
            node, cell = self.fronts[node].source, cell - self.fronts[node].cells
        return node, cell

    def _keep(self, node: fx.Node, first: int) -> None:
        node, first = self.behind_fronts(node, first)
        self.histories[node] = max(self.histories[node], self.made(node).start - first)
