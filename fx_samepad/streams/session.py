"""One caller's way through one input: each op makes all the cells that its operands allow."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..axes import reach
from ..chunks.cuts import Cut
from ..chunks.kernels import RecurrentKernel
from ..chunks.producers import Source, Stage
from ..chunks.queues import ChunkQueue
from ..chunks.sizes import ConcreteSizes
from ..errors import SamePadError
from .constants import Values
from .flow import Flow

_RESULT = "result"  # the name of the reader that returns a tensor's cells


def cells_to_keep(flow: Flow, cut: Cut) -> int:
    """How far behind its next cell an op reads if the input ends there, as a reflection does."""
    if isinstance(cut.reach, reach.Padded) and cut.reach.mode == "reflect":
        lengths = flow.lengths_at(cut, flow.lengths.samples(with_short_ones=True))
        return max(max(after - before for before, after in lengths) - cut.reach.before, 0) + 1
    if isinstance(cut.reach, reach.Padded):
        return 1
    if isinstance(cut.reach, reach.Windowed):
        return cut.reach.window.extent + cut.reach.window.stride
    return 0


class Session:
    """Runs the pushes of one input. It keeps only the cells that some op will read again."""

    def __init__(self, flow: Flow, kept: dict[fx.Node, int], values: Values) -> None:
        self._flow, self._kept, self._values = flow, kept, values
        flowing = (flow.captured.chunk, *flow.cuts)
        self._queues = {node: ChunkQueue(flow.dims[node]) for node in flowing}
        for node in flow.captured.outputs:
            self._queues[node].readers[_RESULT] = 0
        self._lags: dict[fx.Node, int] = {}  # the cells that each op could not make last time
        self._stages: dict[fx.Node, Stage] = {}
        self._build_stages(flow.endless)

    @property
    def received(self) -> int:
        return self._queues[self._flow.captured.chunk].stop

    @property
    def returned(self) -> list[int]:
        """The cells of each result so far."""
        return [self._queues[node].readers[_RESULT] for node in self._flow.captured.outputs]

    def copy(self) -> Session:
        """A session that goes on alone. The two share their chunks, to which nothing writes."""
        new = copy.copy(self)
        new._queues = {node: queue.copy() for node, queue in self._queues.items()}
        new._lags = dict(self._lags)
        new._build_stages(self._flow.endless)
        return new

    def use(self, values: Values) -> None:
        """Go on with other weights."""
        self._values = values
        self._build_stages(self._flow.endless)

    def _build_stages(self, sizes: ConcreteSizes) -> None:
        stages = {}
        for node, cut in self._flow.cuts.items():
            kernel = self._flow.kernel(node, self._values, sizes)
            if isinstance(kernel, RecurrentKernel) and self._queues[node].stop:
                kernel.state = self._stages[node].kernel.state  # type: ignore[attr-defined]
            sources = [
                Source(self._queue_of(*operand), (node, position), None, may_change=False)
                for position, operand in enumerate(cut.operands)
            ]
            stages[node] = Stage(kernel, sources, self._queues[node], self._kept[node])
        self._stages = stages

    def _queue_of(self, node: fx.Node, dim: int) -> ChunkQueue:
        if node in self._queues:
            return self._queues[node]
        return ChunkQueue(dim, self._values[node], self._values[node].shape[dim])

    def take(self, piece: Tensor) -> None:
        self._queues[self._flow.captured.chunk].append(piece)

    def advance(self) -> list[Tensor]:
        """Make each cell that is determined, and return the new ones of each result.

        A cell that a trim would cut off if the input ended here has to wait too.
        """
        value = self._flow.lengths.at(self.received)
        return self._run(lambda node: value(self._flow.length_of(node)))

    def finish(self) -> list[Tensor]:
        sizes = self._flow.sizes_at(self.received)
        lengths = {x: sizes.tensors[x].shape[queue.dim] for x, queue in self._queues.items()}
        if any(length < self._queues[node].stop for node, length in lengths.items()):
            raise SamePadError(f"the model cannot end at a length of {self.received}")
        self._build_stages(sizes)
        return self._run(lengths.__getitem__)

    def _run(self, length_of: Callable[[fx.Node], Any]) -> list[Tensor]:
        for node, stage in self._stages.items():
            most = min(length_of(node), stage.length)
            _make_up_to(stage, most, guess=most - self._lags.get(node, 0))
            self._lags[node] = most - stage.queue.stop
        results = {
            node: self._new_cells(node) for node in dict.fromkeys(self._flow.captured.outputs)
        }
        return [results[node] for node in self._flow.captured.outputs]

    def _new_cells(self, node: fx.Node) -> Tensor:
        queue = self._queues[node]
        cells = range(queue.readers[_RESULT], queue.stop)
        if not cells:
            return self._flow.empty_result(node)
        # The caller may write to it, and an op may still read the chunk.
        result = queue.read(cells).clone(memory_format=torch.contiguous_format)
        queue.readers[_RESULT] = queue.stop
        queue.trim()
        return result


def _make_up_to(stage: Stage, most: int, guess: int) -> None:
    """Make all the cells in front of `most` that the operands allow."""
    start = stage.queue.stop

    def lacks_cells(stop: int) -> bool:
        reads = zip(stage.sources, stage.kernel.reads(range(start, stop)), strict=True)
        return any(read and read.stop > source.queue.stop for source, read in reads)

    if (
        start < guess <= most
        and not lacks_cells(guess)
        and (guess == most or lacks_cells(guess + 1))
    ):
        most = guess
    else:
        most = start + bisect.bisect_left(range(start + 1, most + 1), True, key=lacks_cells)
    if most > start:
        cells = range(start, most)
        stage.make(cells, stage.kernel.reads(cells))
    if stage.queue.stop == stage.length:  # a slice of the first cells must not hold the others
        for source in stage.sources:
            source.queue.readers.pop(source.reader, None)
