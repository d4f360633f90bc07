"""Choosing the nodes that are made in chunks, and the axis of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from networkx.utils import UnionFind
from torch import fx

from ..axes.reach import Normalized, Padded, Windowed
from ..graph.nodes.uses import reads_cells
from .budget import Budget
from .cuts import Axis, Cut, possible_cuts
from .sizes import ConcreteSizes
from .strides import ops_with_uncertain_strides, uses_rng
from .writes import Writes

# Chunks of the last dim are short rows, and a 2-D or 3-D kernel is slow on those.
_LEAST_ROW = 32


class CutChoice:
    """Picks the cut of each node. `asked` is the input's dim that the user chose, if any."""

    def __init__(
        self,
        gm: fx.GraphModule,
        writes: Writes,
        sizes: ConcreteSizes,
        budget: Budget,
        asked: Axis | None,
    ) -> None:
        self._gm, self._writes, self._tensors, self._budget = gm, writes, sizes.tensors, budget
        every_cut = possible_cuts(gm, sizes)
        self.have_rules = {cuts[0].op for cuts in every_cut.values()}
        readers = set(filter(self._depends_on_strides, gm.graph.nodes))
        self.left_as_written = ops_with_uncertain_strides(gm.graph, sizes, readers)
        may_be_cut = budget.activations - self.left_as_written
        possible = {node: cuts for node, cuts in every_cut.items() if node in may_be_cut}
        self.whole_for: dict[fx.Node, fx.Node] = {}  # ops that could be cut, and who hinders it
        self.cuts = self._along_best_axes(possible, asked)  # in the order of the graph
        self._drop_needless(self.cuts)

    def _depends_on_strides(self, node: fx.Node) -> bool:
        """Whether a write that shows, or a random draw, depends on where the op's tensors lie."""
        writes = self._writes
        is_exposed = writes.may_be_alias(node) and bool(writes.memories[node] & writes.exposed)
        return is_exposed or (node not in self.have_rules and uses_rng(node))

    def _along_best_axes(
        self, possible: dict[fx.Node, list[Cut]], asked: Axis | None
    ) -> dict[fx.Node, Cut]:
        """Give each node its best axis: a set of dims that pass into each other."""
        axes = UnionFind()
        every_cut = [cut for cuts in possible.values() for cut in cuts]
        for cut in every_cut:
            axes.union(cut.result, *cut.operands)
        savings: Counter[Hashable] = Counter()
        for cut in every_cut:
            savings[axes[cut.result]] += self._saving(cut)
        ruled_out = set()
        if asked is not None:
            rank = len(self._tensors[asked.tensor].shape)
            ruled_out = {axes[Axis(asked.tensor, dim)] for dim in range(-rank, 0)} - {axes[asked]}

        chosen: dict[fx.Node, Cut] = {}

        def merit(cut: Cut) -> tuple[bool, int, bool]:
            axis = axes[cut.result]
            return asked is not None and axis == axes[asked], savings[axis], follows(cut, chosen)

        for node in (node for node in self._gm.graph.nodes if node in possible):
            allowed = [
                cut
                for cut in possible[node]
                if axes[cut.result] not in ruled_out
                and (follows(cut, chosen) or self._may_start(cut))
            ]
            if allowed:
                chosen[node] = max(allowed, key=merit)
        return chosen

    def _may_start(self, cut: Cut) -> bool:
        """Whether chunks may start at this op. A view of a whole tensor is free as it is."""
        is_large = any(self._budget.is_large(axis.tensor) for axis in (cut.result, *cut.operands))
        is_free = self._writes.is_view(cut.result.tensor)
        is_long = self._tensors[cut.result.tensor].shape[cut.result.dim] > 1
        return is_large and is_long and not is_free

    def _saving(self, cut: Cut) -> int:
        """The bytes that this cut need not hold. A norm over the axis holds its operand."""
        node, dim = cut.result
        meta = self._tensors[node]
        if isinstance(cut.reach, Normalized):
            return 0
        cells = 1
        if isinstance(cut.reach, Windowed) and cut.window:
            is_short_row = dim == -1 and cut.window.rank > 1
            cells = cut.reach.window.extent + _LEAST_ROW * is_short_row
        held = max(self._budget.chunk_for(node), cells * meta.cell_bytes(dim))
        return 0 if self._writes.is_view(node) else max(meta.nbytes - held, 0)

    def _drop_needless(self, cuts: dict[fx.Node, Cut]) -> None:
        """From the output backwards, leave whole what would only be put together again."""
        for node in reversed(self._gm.graph.nodes):
            if node not in cuts:
                parts = [user for user in node.users if user in cuts and cuts[user].op is node]
                for part in parts if len(parts) < len(node.users) else ():
                    del cuts[part]
                continue
            cut, reader = cuts[node], whole_reader(node, cuts)
            is_alone = not follows(cut, cuts)
            is_last = not any(user in cuts for user in node.users)
            is_needless = self._writes.is_view(node) or (is_alone and not cut.window)
            if reader and (is_needless or (is_last and self._holds_weights(cut))):
                del cuts[node]
                # An op whose operand is cut along another dim is a stop in its own right.
                if not is_alone or not any(operand.tensor in cuts for operand in cut.operands):
                    self.whole_for[cut.op] = reader

    def _holds_weights(self, cut: Cut) -> bool:
        """Whether computed weights, held to the last chunk, outweigh what chunks save."""
        computed = [x for x in cut.whole_operands if x in self._tensors and x.op != "placeholder"]
        held = sum(self._tensors[x].nbytes for x in computed if self._budget.is_large(x))
        return held > max(self._tensors[x.tensor].nbytes for x in (cut.result, *cut.operands))


def is_cut(axis: Axis, cuts: dict[fx.Node, Cut]) -> bool:
    """Whether a tensor is made in chunks along this very dim."""
    return axis.tensor in cuts and cuts[axis.tensor].result == axis


def follows(cut: Cut, cuts: dict[fx.Node, Cut]) -> bool:
    """Whether the op takes some operand in the chunks that the operand is made in."""
    return any(is_cut(operand, cuts) for operand in cut.operands)


def readers_of(node: fx.Node, cuts: dict[fx.Node, Cut]) -> dict[fx.Node, list[Cut]]:
    """The ops that read a tensor's cells, each with the cuts of its results."""
    return {
        user: [cuts[x] for x in (user, *user.users) if x in cuts and cuts[x].op is user]
        for user in node.users
        if reads_cells(user, node)
    }


def whole_reader(node: fx.Node, cuts: dict[fx.Node, Cut]) -> fx.Node | None:
    """The first op that cannot take the tensor in the chunks that it is made in."""
    made = cuts[node].result
    whole = [
        user
        for user, own in readers_of(node, cuts).items()
        if not own or any(made not in cut.operands or _wraps_around(cut) for cut in own)
    ]
    return min(whole, default=None)


def _wraps_around(cut: Cut) -> bool:
    """Whether the op is a circular pad, whose first chunk reads the last cells."""
    return isinstance(cut.reach, Padded) and cut.reach.mode == "circular"
