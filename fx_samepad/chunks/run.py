"""Running a graph by its plan.

The nodes are visited in order. An op that is not cut runs at once, as the model would run it. A cut
one only gets a `Producer`, which waits until some op needs a whole tensor. That tensor then pulls
chunks through all the producers in front of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import fx

from ..axes import reach
from ..graph.nodes.calls import run_node
from ..graph.nodes.uses import reads_cells
from . import kernels, windows
from .choice import is_cut
from .cuts import Axis, Cut
from .kernels import Kernel
from .norms import NormKernel
from .plan import ChunkPlan
from .producers import Producer, Source, Statistics, complete
from .queues import ChunkQueue
from .writes import Writes

KERNELS: dict[type[reach.Reach], type[Kernel[Any]]] = {
    reach.Blockwise: kernels.BlockwiseKernel,
    reach.Reshaped: kernels.ReshapeKernel,
    reach.Expanded: kernels.ExpandKernel,
    reach.Uniform: kernels.UniformKernel,
    reach.Interpolated: kernels.InterpolateKernel,
    reach.Sliced: kernels.SliceKernel,
    reach.Concatenated: kernels.CatKernel,
    reach.Border: kernels.BorderKernel,
    reach.Padded: kernels.PadKernel,
    reach.Recurrent: kernels.RecurrentKernel,
    reach.Batched: windows.BatchKernel,
    reach.Windowed: windows.WindowKernel,
    reach.Transposed: windows.TransposedKernel,
    reach.Normalized: NormKernel,
}


class Run:
    """Runs one call. `on_progress` gets the bytes of each chunk that is made."""

    def __init__(
        self,
        gm: fx.GraphModule,
        writes: Writes,
        plan: ChunkPlan,
        on_progress: Callable[[int], object],
    ) -> None:
        self._gm, self._writes, self._plan, self._on_progress = gm, writes, plan, on_progress
        self._values: dict[fx.Node, Any] = {}
        self._producers: dict[fx.Node, Producer] = {}
        self._open: list[Producer] = []
        self._written = {memory for each in writes.written.values() for memory in each}
        self._later_readers: dict[fx.Node, list[Any]] = {node: [] for node in plan.cuts}
        for node, cut in plan.cuts.items():
            for position, operand in enumerate(cut.operands):
                if is_cut(operand, plan.cuts):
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
        self._values[node] = run_node(self._gm, node, values.__getitem__)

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
        kernel = KERNELS[type(cut.reach)](
            cut, plan.sizes, values, self._writes.functionalized.get(node)
        )
        step, span = plan.steps[node], plan.spans[node]
        if isinstance(kernel, NormKernel):
            source = self._source(cut.operands[0], cut.op, reader="statistics")
            statistics = Statistics(kernel, [source], ChunkQueue(kernel.dim), step, span)
            self._add(statistics, is_immediate=True)
            self._complete([statistics])

        sources = [
            self._source(x, cut.op, (node, position)) for position, x in enumerate(cut.operands)
        ]
        queue = ChunkQueue(kernel.dim, kernel.result.empty() if node in plan.gathered else None)
        queue.readers = dict.fromkeys(self._later_readers[node], 0)
        producer = self._producers[node] = Producer(kernel, sources, queue, step, span)
        self._add(producer, node in plan.immediate)
        if not producer.is_wanted:
            producer.close()

    def _add(self, producer: Producer, is_immediate: bool) -> None:
        self._open.append(producer)
        for upstream in producer.upstream() if is_immediate else ():
            upstream.followers.append(producer)

    def _source(self, operand: Axis, user: fx.Node, reader: object) -> Source:
        node = operand.tensor
        if is_cut(operand, self._plan.cuts):
            producer, queue = self._producers[node], self._producers[node].queue
        else:
            whole = self._whole_values(user, [node])[node]
            producer, queue = None, ChunkQueue(operand.dim, whole, whole.shape[operand.dim])
        is_written = not self._written.isdisjoint(self._writes.memories[node])
        return Source(queue, reader, producer, is_written and queue.whole is not None)

    def _complete(self, needed: Iterable[Producer]) -> None:
        if unfinished := [producer for producer in needed if producer.is_open]:
            complete(unfinished, self._open, self._on_progress)
            self._open = [producer for producer in self._open if producer.is_open]
