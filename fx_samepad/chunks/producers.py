"""Pulling chunks through ops. Each makes only the cells that a later one asks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from networkx.utils import UnionFind
from torch import Tensor

from ..errors import SamePadError
from ..graph.nodes.dialects import site_name
from .budget import ChunkLength
from .kernels import Kernel
from .norms import NormKernel
from .plan import Span
from .queues import ChunkQueue


class Source(NamedTuple):
    """Where a producer reads one operand."""

    queue: ChunkQueue
    reader: object  # the name under which the queue knows this one
    producer: Producer | None  # None for a tensor that was whole from the start
    may_change: bool  # a later op writes to it, so a chunk must not be a view of it


class Stage:
    """Makes the chunks of one tensor, in order.

    Its operands keep `kept` cells in front of those that it reads next.
    """

    def __init__(
        self, kernel: Kernel[Any], sources: list[Source], queue: ChunkQueue, kept: int = 0
    ) -> None:
        self.kernel, self.sources, self.queue, self._kept = kernel, sources, queue, kept
        self.length = kernel.result.shape[kernel.dim]
        self._note_what_is_left(queue.stop)

    def make(self, cells: range, reads: Sequence[range]) -> None:
        chunks = []
        for source, read in zip(self.sources, reads, strict=True):
            if read:
                chunk = source.queue.read(read)
                chunks.append(chunk.clone() if source.may_change else chunk)
        self._note_what_is_left(cells.stop)  # the queues let go first, which lowers the peak
        self._take(cells, chunks)

    def _take(self, cells: range, chunks: list[Tensor]) -> None:
        chunk, result = self.kernel.compute(cells, chunks), self.kernel.result
        expected = result.chunk_shape(self.kernel.dim, len(cells))
        if chunk.shape != expected or chunk.dtype != result.dtype:
            raise SamePadError(
                f"{site_name(self.kernel.cut.op)} gave a {chunk.dtype} chunk of shape "
                f"{tuple(chunk.shape)}, where its graph has {result.dtype} and {expected}"
            )
        self.queue.append(chunk)

    def _note_what_is_left(self, start: int) -> None:
        if start < self.length:
            reads = self.kernel.reads(range(start, self.length))
            for source, read in zip(self.sources, reads, strict=True):
                source.queue.readers[source.reader] = read.start - self._kept
                source.queue.trim()


class Producer(Stage):
    """A stage that makes its chunks when a later one asks for them."""

    def __init__(
        self,
        kernel: Kernel[Any],
        sources: list[Source],
        queue: ChunkQueue,
        step: ChunkLength,
        span: Span,
    ) -> None:
        super().__init__(kernel, sources, queue)
        self.step, self.span = step, span
        self.followers: list[Producer] = []  # those that take each chunk as soon as it is made
        self.is_open = True
        self.lead = self._lead()

    def _lead(self) -> float:
        """How far ahead of a cell it and all in front of it read, as a share of the axis."""
        cells = range(self.length // 2, self.length // 2 + 1)
        operands = zip(self.sources, self.kernel.reads(cells), self.kernel.lengths, strict=True)
        furthest = max(
            read.stop / length + (source.producer.lead if source.producer else 0)
            for source, read, length in operands
        )
        return furthest - cells.stop / self.length

    def next_cells(self, wanted: int, is_immediate: bool) -> range:
        """The next chunk on the way to `wanted` cells. A long way is cut into equal steps."""
        start = self.queue.stop
        count = wanted - start if is_immediate else max(wanted - start, self.step.least)
        count = math.ceil(count / max(round(count / self.step.most), 1))
        return range(start, min(self.kernel.rounded(start + count), self.length))

    @property
    def is_wanted(self) -> bool:
        has_readers = self.queue.whole is not None or bool(self.queue.readers)
        return has_readers and self.queue.stop < self.length

    @property
    def is_sink(self) -> bool:
        """Whether all of it will be made for certain."""
        return self.queue.whole is not None

    def upstream(self) -> list[Producer]:
        return [each.producer for each in self.sources if each.producer and each.producer.is_open]

    def close(self) -> None:
        """Let go of its operands. A producer that nobody reads any more is closed in turn."""
        closing = [self]
        while closing:
            producer = closing.pop()
            if not producer.is_open:
                continue
            for source in producer.sources:
                del source.queue.readers[source.reader]
                source.queue.trim()
            closing += [each for each in producer.upstream() if not each.is_wanted]
            producer.is_open, producer.sources, producer.followers = False, [], []
            del producer.kernel


class Statistics(Producer):
    """The first pass of a norm. It makes no chunks."""

    kernel: NormKernel
    is_sink = True

    def _take(self, cells: range, chunks: list[Tensor]) -> None:
        self.kernel.measure(chunks[0])
        self.queue.stop = cells.stop


def complete(
    needed: list[Producer], waiting: list[Producer], on_progress: Callable[[int], object]
) -> None:
    """Finish some producers, in step with all other sinks that draw on the same chunks.

    A sink that stayed behind would have those chunks kept for it.
    """
    related = _related_to(needed, waiting)
    sinks = [producer for producer in related if producer.is_sink or producer in needed]
    rounds = max(math.ceil(producer.length / producer.step.most) for producer in related)
    for done in range(1, rounds + 1):
        for sink in sinks:
            start, stop = sink.span
            share = (done / rounds - start) / (stop - start) if done < rounds else 1
            _pull(sink, min(math.floor(share * sink.length), sink.length), on_progress)


def _related_to(producers: list[Producer], waiting: list[Producer]) -> list[Producer]:
    """The open producers that are linked to these through open ones, in order."""
    groups = UnionFind()
    for producer in waiting:
        groups.union(producer, *producer.upstream())
    wanted = {groups[producer] for producer in producers}
    return [producer for producer in waiting if groups[producer] in wanted]


class _Request(NamedTuple):
    producer: Producer
    cells: int
    is_immediate: bool = False  # they are there to be made, however few


def _pull(sink: Producer, wanted: int, on_progress: Callable[[int], object]) -> None:
    """Have `sink` make its first `wanted` cells. Recursion would overflow on a deep model."""
    requests = [_Request(sink, wanted)]
    while requests:
        producer, wanted, is_immediate = requests[-1]
        if not producer.is_open or producer.queue.stop >= wanted:
            requests.pop()
            continue
        cells = producer.next_cells(wanted, is_immediate)
        reads = producer.kernel.reads(cells)
        lacking = [
            _Request(source.producer, read.stop)
            for source, read in zip(producer.sources, reads, strict=True)
            if source.producer and read and read.stop > source.queue.stop
        ]
        if lacking:
            # In `x + f(x)`, asking for `x` first would have `f` ask again for a few more cells.
            requests.append(max(lacking, key=lambda request: request.producer.lead))
            continue
        producer.make(cells, reads)
        if not isinstance(producer, Statistics):
            on_progress(len(cells) * producer.kernel.result.cell_bytes(producer.kernel.dim))
        for follower in producer.followers:
            ready = min((source.queue.stop for source in follower.sources), default=0)
            requests.append(_Request(follower, ready, is_immediate=True))
        if cells.stop == producer.length:
            producer.close()
