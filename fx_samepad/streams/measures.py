"""Working out the figures of a stream's report."""

from __future__ import annotations

import math
from typing import Any

from torch import fx

from ..axes.reach import Recurrent, Uniform
from ..chunks.kernels import Kernel
from ..core.expr import ENDLESS
from ..graph.nodes.dialects import op_name, site_name
from .constants import Values
from .flow import Flow
from .report import LayerState, StreamReport
from .schedule import Schedule
from .step import Slot, slots_of


def report_on(flow: Flow, schedule: Schedule | None, values: Values, chunk: int) -> StreamReport:
    kernels = {node: flow.kernel(node, values, flow.endless) for node in flow.cuts}
    far = ENDLESS // 2 // flow.stride * flow.stride
    field, lookahead = 0, 0
    for node in flow.captured.outputs:
        period = range(int(far * flow.rates[node]), int((far + flow.stride) * flow.rates[node]))
        reads = [_input_behind(flow, kernels, node, range(cell, cell + 1)) for cell in period]
        field = max(field, *map(len, reads))
        lookahead = max(lookahead, *(read.stop - far - flow.stride for read in reads))
    recurs = any(isinstance(cut.reach, Recurrent) for cut in flow.cuts.values())
    layers, latency = [], None
    if schedule:
        layers = [_layer(flow, schedule, slot) for slot in slots_of(flow, schedule, values)]
        results = zip(flow.captured.outputs, schedule.results, strict=True)
        latency = chunk + max(math.ceil(-cells.start / flow.rates[x]) for x, cells in results)
    field_or_all = math.inf if recurs else field
    return StreamReport(tuple(layers), chunk, flow.stride, field_or_all, lookahead, latency)


def _input_behind(
    flow: Flow, kernels: dict[fx.Node, Kernel[Any]], result: fx.Node, cells: range
) -> range:
    """The cells of the input from the first to the last that these cells of a result read."""
    needed = {result: cells}
    for node, kernel in reversed(kernels.items()):
        if node in needed and not isinstance(kernel.reach, Uniform):
            reads = kernel.reads(needed[node])
            for (operand, _), read in zip(kernel.cut.operands, reads, strict=True):
                if read and flow.rates.get(operand):
                    old = needed.get(operand, read)
                    needed[operand] = range(min(old.start, read.start), max(old.stop, read.stop))
    return needed.get(flow.captured.chunk, range(0))


def _layer(flow: Flow, schedule: Schedule, slot: Slot) -> LayerState:
    node = slot.node if slot.part is not None else _first_reader(flow, schedule, slot.node)
    op = flow.cuts[node].op if node in flow.cuts else node
    nbytes = math.prod(slot.shape) * slot.dtype.itemsize
    return LayerState(site_name(op), op_name(op), slot.shape, nbytes, max(schedule.delays[node], 0))


def _first_reader(flow: Flow, schedule: Schedule, tensor: fx.Node) -> fx.Node:
    """The first op that reads a tensor's history. If none does, a result is held back there."""
    for node, reads in schedule.reads.items():
        for (operand, _), read in zip(flow.cuts[node].operands, reads, strict=True):
            source, first = schedule.behind_fronts(operand, read.start)
            if source is tensor and first < schedule.made(tensor).start:
                return node
    return tensor
