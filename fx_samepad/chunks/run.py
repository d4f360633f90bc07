"""Running a graph by its plan.

The nodes are visited in order. An op that is not cut runs at once, as the model would run it. A cut
one only gets a `Producer`, which waits until some op needs a whole tensor. That tensor then pulls
chunks through all the producers in front of it, and each makes only what the next one asks for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from ..axes import reach
from ..axes.uses import reads_cells
from ..errors import SamePadError
from ..graph.dialects import fetch, site_name
from . import kernels, windows
from .cuts import Axis, Cut
from .kernels import Kernel, function_of
from .norms import NormKernel
from .plan import Plan, Span, Step
from .queues import ChunkQueue
from .writes import Writes

KERNELS: dict[type[reach.Reach], type[Kernel[Any]]] = {
    reach.Periodic: kernels.PeriodicKernel,
    reach.Reshaped: kernels.ReshapeKernel,
    reach.Expanded: kernels.ExpandKernel,
    reach.Resampled: kernels.ResampleKernel,
    reach.Sliced: kernels.SliceKernel,
    reach.Joined: kernels.JoinKernel,
    reach.Border: kernels.BorderKernel,
    reach.Padded: kernels.PadKernel,
    reach.Recurrent: kernels.RecurrentKernel,
    reach.Windowed: windows.WindowKernel,
    reach.Spread: windows.SpreadKernel,
    reach.Normalized: NormKernel,
}


class Source(NamedTuple):
    """Where a producer reads one operand."""

    queue: ChunkQueue
    reader: object  # the name under which the queue knows this one
    producer: Producer | None  # None for a tensor that was whole from the start
    may_change: bool  # a later op writes to it, so a chunk must not be a view of it


class Producer:
    """Makes the chunks of one tensor, in order."""

    def __init__(
        self, kernel: Kernel[Any], sources: list[Source], queue: ChunkQueue, step: Step, span: Span
    ) -> None:
        self.kernel, self.sources, self.queue = kernel, sources, queue
        self.step, self.span = step, span
        self.length = kernel.result.shape[kernel.dim]
        self.followers: list[Producer] = []  # those that take each chunk as soon as it is made
        self.is_open = True
        self._note_what_is_left()

    def next_cells(self, wanted: int, is_prompt: bool) -> range:
        """The next chunk on the way to `wanted` cells. A long way is cut into equal steps."""
        start = self.queue.stop
        count = wanted - start if is_prompt else max(wanted - start, self.step.least)
        count = math.ceil(count / max(round(count / self.step.most), 1))
        return range(start, min(self.kernel.rounded(start + count), self.length))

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

    def _note_what_is_left(self, start: int = 0) -> None:
        if start < self.length:
            reads = self.kernel.reads(range(start, self.length))
            for source, read in zip(self.sources, reads, strict=True):
                source.queue.readers[source.reader] = read.start
                source.queue.trim()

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


class Run:
    """One call. `on_progress` gets the bytes of each chunk that is made."""

    def __init__(
        self, gm: fx.GraphModule, writes: Writes, plan: Plan, on_progress: Callable[[int], object]
    ) -> None:
        self._gm, self._writes, self._plan, self._on_progress = gm, writes, plan, on_progress
        self._values: dict[fx.Node, Any] = {}
        self._producers: dict[fx.Node, Producer] = {}
        self._open: list[Producer] = []
        self._written = {memory for each in writes.written.values() for memory in each}
        self._later_readers: dict[fx.Node, list[Any]] = {node: [] for node in plan.cuts}
        for node, cut in plan.cuts.items():
            for position, operand in enumerate(cut.operands):
                if plan.reads_chunks(operand):
                    self._later_readers[operand.tensor].append((node, position))

    def __call__(self, inputs: Sequence[Any]) -> Any:
        graph, cuts = self._gm.graph, self._plan.cuts
        self._values.update(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        skipped = {cut.op for node, cut in cuts.items() if cut.op is not node}
        operands = {
            node: cuts[node].op.all_input_nodes if node in cuts else node.all_input_nodes
            for node in graph.nodes
        }
        last_users = {operand: node for node in graph.nodes for operand in operands[node]}
        for node in graph.nodes:
            if node in cuts:
                self._start(cuts[node])
            elif node.op != "placeholder" and node not in skipped:
                self._run_whole(node)
            for operand in operands[node]:
                if last_users[operand] is node:
                    self._values.pop(operand, None)
                    self._producers.pop(operand, None)
        return self._values[graph.output_node()]

    def _run_whole(self, node: fx.Node) -> None:
        self._complete(self._disturbed_by(node))
        values = self._whole_values(node, node.all_input_nodes)
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            self._values[node] = args[0]
        elif node.op == "get_attr":
            self._values[node] = fetch(self._gm, node.target)
        else:
            function = (
                fetch(self._gm, node.target) if node.op == "call_module" else function_of(node)
            )
            self._values[node] = function(*args, **kwargs)

    def _disturbed_by(self, node: fx.Node) -> list[Producer]:
        """The waiting producers that have to finish before a write, or a switch of autocast."""
        if node in self._writes.mode_switches:
            return self._open
        written, memories = self._writes.written.get(node, set()), self._writes.memories
        return [
            producer
            for producer in (self._open if written else ())
            if producer.is_open
            and any(written & memories[x] for x in producer.kernel.cut.op.all_input_nodes)
        ]

    def _whole_values(self, user: fx.Node, operands: Iterable[fx.Node]) -> dict[fx.Node, Any]:
        values, unfinished = {}, []
        for operand in operands:
            if operand not in self._producers:
                values[operand] = self._values[operand]
            elif reads_cells(user, operand):
                values[operand] = self._producers[operand].queue.whole
                unfinished.append(self._producers[operand])
            else:
                values[operand] = self._plan.sizes.tensors[operand].stand_in()
        self._complete(unfinished)
        return values

    def _start(self, cut: Cut) -> None:
        plan, node = self._plan, cut.result.tensor
        in_chunks = {operand.tensor for operand in cut.operands}
        values = self._whole_values(
            cut.op, [x for x in cut.op.all_input_nodes if x not in in_chunks]
        )
        kernel = KERNELS[type(cut.reach)](cut, plan.sizes, values, self._writes.on_a_copy.get(node))
        step, span = plan.steps[node], plan.spans[node]
        if isinstance(kernel, NormKernel):
            source = self._source(cut.operands[0], cut.op, reader="statistics")
            statistics = Statistics(kernel, [source], ChunkQueue(kernel.dim), step, span)
            self._add(statistics, is_prompt=True)
            self._complete([statistics])

        sources = [
            self._source(x, cut.op, (node, position)) for position, x in enumerate(cut.operands)
        ]
        queue = ChunkQueue(kernel.dim, kernel.result.empty() if node in plan.gathered else None)
        queue.readers = dict.fromkeys(self._later_readers[node], 0)
        producer = self._producers[node] = Producer(kernel, sources, queue, step, span)
        self._add(producer, node in plan.prompt)
        if not producer.is_wanted:
            producer.close()

    def _add(self, producer: Producer, is_prompt: bool) -> None:
        self._open.append(producer)
        for upstream in producer.upstream() if is_prompt else ():
            upstream.followers.append(producer)

    def _source(self, operand: Axis, user: fx.Node, reader: object) -> Source:
        node = operand.tensor
        if self._plan.reads_chunks(operand):
            producer, queue = self._producers[node], self._producers[node].queue
        else:
            whole = self._whole_values(user, [node])[node]
            producer, queue = None, ChunkQueue(operand.dim, whole, whole.shape[operand.dim])
        is_written = not self._written.isdisjoint(self._writes.memories[node])
        return Source(queue, reader, producer, is_written and queue.whole is not None)

    def _complete(self, needed: Iterable[Producer]) -> None:
        """Finish these, in step with all other sinks that draw on the same chunks."""
        needed = [producer for producer in needed if producer.is_open]
        if not needed:
            return
        related = self._related_to(needed)
        sinks = [producer for producer in related if producer.is_sink or producer in needed]
        rounds = max(math.ceil(producer.length / producer.step.most) for producer in related)
        for done in range(1, rounds + 1):
            for sink in sinks:
                start, stop = sink.span
                share = (done / rounds - start) / (stop - start) if done < rounds else 1
                self._pull(sink, min(math.floor(share * sink.length), sink.length))
        self._open = [producer for producer in self._open if producer.is_open]

    def _related_to(self, producers: list[Producer]) -> list[Producer]:
        """The open producers that are linked to these through open ones, in order."""
        links: dict[Producer, list[Producer]] = {producer: [] for producer in self._open}
        for producer in self._open:
            for upstream in producer.upstream():
                links[producer].append(upstream)
                links[upstream].append(producer)
        found, pending = set(producers), list(producers)
        while pending:
            new = set(links[pending.pop()]) - found
            found |= new
            pending += new
        return [producer for producer in self._open if producer in found]

    def _pull(self, sink: Producer, wanted: int) -> None:
        """Have `sink` make its first `wanted` cells. A deep model would overflow Python's stack."""
        requests = [_Request(sink, wanted)]
        while requests:
            producer, wanted, is_prompt = requests[-1]
            if not producer.is_open or producer.queue.stop >= wanted:
                requests.pop()
                continue
            cells = producer.next_cells(wanted, is_prompt)
            reads = producer.kernel.reads(cells)
            lacking = [
                _Request(source.producer, read.stop)
                for source, read in zip(producer.sources, reads, strict=True)
                if source.producer and read and read.stop > source.queue.stop
            ]
            if lacking:
                requests.append(lacking[0])
                continue
            producer.make(cells, reads)
            if not isinstance(producer, Statistics):
                self._on_progress(
                    len(cells) * producer.kernel.result.cell_bytes(producer.kernel.dim)
                )
            for follower in producer.followers:
                ready = min((source.queue.stop for source in follower.sources), default=0)
                requests.append(_Request(follower, ready, is_prompt=True))
            if cells.stop == producer.length:
                producer.close()


class _Request(NamedTuple):
    producer: Producer
    cells: int
    is_prompt: bool = False  # they are there to be made, however few
