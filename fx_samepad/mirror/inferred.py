"""The facts of a graph from torch.fx, which records no sizes. Most follow from its ops.

A conv takes one image as well as a batch, and then `cat(..., dim=1)` joins along the height. So the
height can be mirrored only where the graph is shown to fail on one image. That is usually plain to
see: the next conv would get too few channels.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

import torch
from torch import fx

from ..axes.passage import DIMS, Passage, Shape
from ..core.geometry import own_sizes
from ..graph.analysis import Analysis
from ..graph.emitting.steps import Example, channels_of
from ..graph.nodes.dialects import Call, fetch, read_call
from ..graph.nodes.uses import first_outputs, outputs_of
from ..graph.site import PaddedSite
from ..graph.sizes.arithmetic import ARITHMETIC, rank_read
from ..graph.sizes.shapes import Shapes, size_read
from .estimates import estimate_cells
from .facts import ANY_RANK, RANKS_TRIED, Facts

# The sizes of one tensor that are the same for every input, by dim.
Fixed = dict[int, int]


class InferredFacts(Facts):
    """Infers ranks and sizes from the ops. `sites` has every op whose padding is known."""

    def __init__(
        self, analysis: Analysis, sites: Mapping[fx.Node, PaddedSite], example: Example | None
    ) -> None:
        super().__init__(analysis)
        self._sites = sites
        calls = (read_call(self.root, node) for node in self.graph.nodes)
        self._calls = {call.node: call for call in calls if call and not call.is_observed}
        self._ranks = _Ranks(self.graph, self.shapes)
        self._learn_ranks()
        self._rule_out_single_images()
        self._learn_ranks()
        self._fixed = self._fixed_sizes(self.ranks)
        self._cells = estimate_cells(self, self._calls, example)

    def ranks(self, node: fx.Node) -> range:
        return self._ranks.of(node)

    def size(self, tensor: fx.Node, dim: int) -> int | None:
        return self._fixed.get(tensor, {}).get(dim)

    def cells(self, tensor: fx.Node) -> int:
        return self._cells[tensor]

    def shape(self, node: fx.Node) -> Shape | None:
        value = self.shapes.fixed_value(node)
        return tuple(value.shape) if isinstance(value, torch.Tensor) else None

    # Ranks.

    def _learn_ranks(self) -> None:
        numbers: set[fx.Node] = set()
        for node in self.graph.nodes:
            is_arithmetic = node.op == "call_function" and node.target in ARITHMETIC
            if (
                (is_arithmetic and numbers.issuperset(node.all_input_nodes))
                or size_read(node)
                or rank_read(node)
            ):
                numbers.add(node)

            if node in numbers:
                self._ranks.narrow(node, 0, 0)
            elif (shape := self.shape(node)) is not None:
                self._ranks.narrow(node, len(shape), len(shape))
            elif node.target is torch._assert:
                self._learn_assertion(node.args[0])
            elif node in self._calls and self._calls[node].arguments.get("return_indices"):
                for values in first_outputs(node) or ():
                    self._ranks.join(values, node)
            elif operand := self._first_operand(node):
                self._learn_passage(node, operand)

    def _learn_assertion(self, condition: object) -> None:
        if isinstance(condition, fx.Node) and condition.target is operator.eq:
            read, rank = condition.args
            tensor = rank_read(read) if isinstance(read, fx.Node) else None
            if isinstance(tensor, fx.Node) and type(rank) is int:
                self._ranks.narrow(tensor, rank, rank)

    def _learn_passage(self, node: fx.Node, operand: fx.Node) -> None:
        ranks = self.ranks(operand)
        passages = self._passages_by_rank(node, ranks)
        if not passages:
            return
        is_whole = len(ranks) <= RANKS_TRIED  # every rank was tried
        least = ranks.start if 0 in ranks and 1 in passages else min(passages)
        self._ranks.narrow(operand, least, max(passages) if is_whole else ranks[-1])
        last = passages[max(passages)]
        results = [passage.rank for passage in passages.values()]
        for result in last.results:
            if results == list(passages):
                self._ranks.broadcast(result, last.operands)
            elif None in results:
                self._ranks.narrow(result, min(passages), ANY_RANK[-1])
            else:
                known = [rank or 0 for rank in results]
                most = max(known) if is_whole or len(set(known)) == 1 else ANY_RANK[-1]
                self._ranks.narrow(result, min(known), most)

    def _rule_out_single_images(self) -> None:
        """Rule out a tensor's lowest rank wherever the sizes would clash at that rank."""
        clashes: list[fx.Node] = []
        self._fixed_sizes(lambda node: self.ranks(node)[:1], clashes.append)
        for node, ranks in [(node, self.ranks(node)) for node in clashes]:
            if len(ranks) > 1:
                self._ranks.narrow(node, ranks[1], ranks[-1])

    # Sizes.

    def _fixed_sizes(
        self, ranks: Callable[[fx.Node], range], on_clash: Callable[[fx.Node], None] | None = None
    ) -> dict[fx.Node, Fixed]:
        """Propagate the sizes that no input changes. With `on_clash`, the ranks are guesses."""
        fixed: dict[fx.Node, Fixed] = {}

        def known(operand: fx.Node, user: fx.Node) -> Fixed:
            """An operand's sizes, unless they follow from the guessed rank of an unrelated one."""
            is_related = on_clash is None or self._ranks.are_joined(operand, user)
            return fixed.get(operand, {}) if is_related else {}

        for node in self.graph.nodes:
            needed: Fixed = {}
            if node in self._calls:
                call = self._calls[node]
                unpadded = self._sites[node].unpadded if node in self._sites else call.input
                needed, after = self._after_window(call, known(unpadded, node))
                fixed.update(dict.fromkeys(outputs_of(call) or (), after))
            elif passage := self.passage(node, ranks):
                unpadded = passage.operands[0]
                operands = [self._with_missing_dims(o, known(o, node)) for o in passage.operands]
                after = _after_passage(passage, operands)
                if on_clash and passage.per_channel and (count := self._channel_count(node)):
                    needed = {1 - ranks(unpadded).start: count}
                fixed.update(dict.fromkeys(passage.results, after | needed))
            elif node not in fixed:
                fixed[node] = self._spelled_sizes(node)
            given = known(unpadded, node) if needed else {}
            if on_clash and any(given.get(dim, size) != size for dim, size in needed.items()):
                on_clash(node)
        return fixed

    def _with_missing_dims(self, operand: fx.Node, sizes: Fixed) -> Fixed:
        """An operand's sizes, with 1 for each dim that broadcasting adds."""
        most = self.ranks(operand).stop - 1
        return dict.fromkeys(range(-RANKS_TRIED, -most), 1) | sizes

    def _spelled_sizes(self, node: fx.Node) -> Fixed:
        dims = range(-self.ranks(node).start, 0)
        sizes = {dim: self.shapes.fixed_size(node, dim) for dim in dims}
        return {dim: size for dim, size in sizes.items() if size is not None}

    def _after_window(self, call: Call, before: Fixed) -> tuple[Fixed, Fixed]:
        """The sizes that the op needs of its input, and those of its output."""
        channel_dim, site = -call.rank - 1, self._sites.get(call.node)
        needed, after = {}, {}
        channels = channels_of(call, self.sizes)
        if channels and channels.inputs:  # a lazy conv takes any number
            needed[channel_dim], after[channel_dim] = channels
        elif not call.kind.has_weight and channel_dim in before:
            after[channel_dim] = before[channel_dim]
        if site is None or not site.kernel_known:
            return needed, after
        for var in own_sizes(call.rank):
            dim = int(var.dim)
            axis, window = site.op.table.axes[dim], site.op.windows[dim]
            if dim in before and set(axis.variables) <= {var}:
                after[dim] = window.output_size(before[dim] + sum(axis.at({var: before[dim]})))
        return needed, after

    def _channel_count(self, norm: fx.Node) -> int | None:
        """The length of a norm's parameters, which dim 1 of its input has to match."""
        if norm.op == "call_module":
            module = fetch(self.root, norm.target)
            tensors = [*module._parameters.values(), *module._buffers.values()]
            shapes = [tuple(tensor.shape) for tensor in tensors if tensor is not None]
        else:
            shapes = [self.shape(operand) or () for operand in norm.all_input_nodes[1:]]
        counts = [shape[0] for shape in shapes if len(shape) == 1 and shape[0] != 1]
        return int(counts[0]) if counts else None


def _after_passage(passage: Passage, operands: list[Fixed]) -> Fixed:
    after = {}
    for dim in DIMS:
        sizes = {operand.get(dim) for operand in operands}
        broadcast = max(size or 0 for size in sizes)
        moved = passage.after(dim)
        is_kept = passage.per_channel or dim not in passage.blocked
        if moved and is_kept and (broadcast > 1 or sizes == {1}):
            after[moved] = broadcast
    changed = {**after, **passage.sizes}
    return {dim: size for dim, size in changed.items() if type(size) is int}


class _Ranks:
    """The ranks that each tensor may have. Tensors that must have the same one are joined."""

    def __init__(self, graph: fx.Graph, shapes: Shapes) -> None:
        self._leader = {node: shapes.family(node) for node in graph.nodes}
        self._ranks = {node: shapes.ranks(node) for node in graph.nodes}

    def of(self, node: fx.Node) -> range:
        return self._ranks[self._find(node)] or ANY_RANK  # no rank fits a graph that never runs

    def are_joined(self, first: fx.Node, second: fx.Node) -> bool:
        return self._find(first) is self._find(second)

    def narrow(self, node: fx.Node, least: int, most: int) -> None:
        leader = self._find(node)
        ranks = self._ranks[leader]
        self._ranks[leader] = range(max(ranks.start, least), min(ranks.stop, most + 1))

    def join(self, node: fx.Node, other: fx.Node) -> None:
        ranks = self.of(node)
        self._leader[self._find(node)] = self._find(other)
        self.narrow(other, ranks.start, ranks[-1])

    def broadcast(self, result: fx.Node, operands: tuple[fx.Node, ...]) -> None:
        """Note that the result has the highest rank of any operand."""
        ranks = {operand: self.of(operand) for operand in operands}
        for operand, own in ranks.items():
            if all(self.are_joined(operand, o) or ranks[o][-1] <= own.start for o in operands):
                self.join(result, operand)
                return
        least, most = max(r.start for r in ranks.values()), max(r[-1] for r in ranks.values())
        self.narrow(result, least, most)

    def _find(self, node: fx.Node) -> fx.Node:
        while (leader := self._leader[node]) is not node:
            self._leader[node] = self._leader[leader]
            node = leader
        return node
