"""Which nodes of a graph are made in chunks, along which axis, and in what steps."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from networkx.utils import UnionFind
from torch import fx

from ..axes.reach import EACH_CELL, Normalized, Padded, Recurrent, Sliced, Windowed
from ..axes.uses import reads_cells
from .cuts import Axis, Cut, possible_cuts
from .sizes import Sizes
from .strides import draws, in_doubt_before, mend_strides
from .writes import Writes, op_behind

_MB = 2**20
# A CPU's chunk should stay in its cache. No accelerator was measured: there a chunk has to be
# large enough to hide the launch of each kernel.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2 * _MB, 64 * _MB
# A tensor of fewer chunks is not worth cutting.
_LEAST_CHUNKS = 2
# oneDNN lays a weight out anew in each call, which takes as long as 30 positions of output do.
# To make up for it, such an op may take chunks of several times the usual size.
_POSITIONS_FOR_WEIGHTS, _OVERSIZE = 1024, 4
# Chunks of the last dim are short rows, and a 2-D or 3-D kernel is slow on those.
_LEAST_ROW = 32
# A whole result is no stop to report if the largest tensor is this many times its size.
_NOTABLE_SHARE = 8


class Step(NamedTuple):
    """The number of cells that an op makes at a time."""

    least: int
    most: int


class Span(NamedTuple):
    """The part of the axis that a tensor covers, from 0 to 1. Only a slice covers less than all."""

    start: float = 0.0
    stop: float = 1.0


class Held(NamedTuple):
    """What an op holds whole."""

    nbytes: int
    reason: str


@dataclass(frozen=True)
class Plan:
    sizes: Sizes
    cuts: dict[fx.Node, Cut]  # in the order of the graph
    steps: dict[fx.Node, Step]
    spans: dict[fx.Node, Span]
    gathered: dict[fx.Node, fx.Node]  # each cut tensor that is needed whole, and who first needs it
    prompt: frozenset[fx.Node]  # those that are made as soon as their operands are
    stops: dict[fx.Node, Held]  # the ops that need or make a large tensor whole, in order
    why_whole: str  # if there are no cuts

    def reads_chunks(self, operand: Axis) -> bool:
        """Whether the operand is made in chunks along this very dim."""
        return operand.tensor in self.cuts and self.cuts[operand.tensor].result == operand


def make_plan(
    gm: fx.GraphModule, writes: Writes, sizes: Sizes, chunk_bytes: int | None, asked: Axis | None
) -> Plan:
    """`asked` is the dim of the model's input that the user chose, if any."""
    planner = _Planner(gm, writes, sizes, chunk_bytes)
    cuts: dict[fx.Node, Cut] = {}
    if not planner.has_large_tensor():
        why_whole = "its tensors are small"
    elif not writes.is_shape_known:
        why_whole = "it changes the shape of a tensor in place, or passes `out=`"
    else:
        mend_strides(gm, sizes, writes)
        cuts, why_whole = planner.choose(asked), "no axis passes through its large tensors"
    gathered = {node: user for node in cuts if (user := _whole_reader(node, cuts))}
    steps = {node: planner.step_for(cut) for node, cut in cuts.items()}
    stops = planner.stops(cuts, gathered)
    return Plan(sizes, cuts, steps, _spans(cuts, sizes), gathered, _prompt(cuts), stops, why_whole)


class _Planner:
    def __init__(
        self, gm: fx.GraphModule, writes: Writes, sizes: Sizes, chunk_bytes: int | None
    ) -> None:
        self._gm, self._writes, self._sizes, self._chunk_bytes = gm, writes, sizes, chunk_bytes
        self._tensors = sizes.tensors
        self._whole_for: dict[fx.Node, fx.Node] = {}  # ops that could be cut, and who hinders it
        self._have_cuts: set[fx.Node] = set()
        self._the_models_own: set[fx.Node] = set()  # ops whose very memory matters

    def _chunk_for(self, node: fx.Node) -> int:
        is_cpu = self._tensors[node].device.type == "cpu"
        return self._chunk_bytes or (_CPU_CHUNK if is_cpu else _ACCELERATOR_CHUNK)

    def _is_large(self, node: fx.Node) -> bool:
        return self._tensors[node].nbytes > _LEAST_CHUNKS * self._chunk_for(node)

    def has_large_tensor(self) -> bool:
        return any(self._is_large(x) for x in self._tensors if x not in self._of_weights)

    @functools.cached_property
    def _of_weights(self) -> set[fx.Node]:
        """The parameters, and all that is computed from them alone, such as a weight norm."""
        found = set(self._sizes.parameters)
        for node in self._gm.graph.nodes:
            if node.all_input_nodes and found.issuperset(node.all_input_nodes):
                found.add(node)
        return found

    def choose(self, asked: Axis | None) -> dict[fx.Node, Cut]:
        every_cut = possible_cuts(self._gm, self._sizes)
        self._have_cuts = {cuts[0].op for cuts in every_cut.values()}
        graph = self._gm.graph
        self._the_models_own = in_doubt_before(
            graph, self._sizes, set(filter(self._shows_memory, graph.nodes))
        )
        whole = self._of_weights | self._the_models_own
        possible = {node: cuts for node, cuts in every_cut.items() if node not in whole}
        cuts = self._along_best_axes(possible, asked)
        self._drop_needless(cuts)
        return cuts

    def _shows_memory(self, node: fx.Node) -> bool:
        """Whether a write that shows, or a random draw, depends on where the op's tensors lie."""
        writes = self._writes
        is_exposed = writes.may_be_alias(node) and bool(writes.memories[node] & writes.exposed)
        return is_exposed or (node not in self._have_cuts and draws(node))

    def _along_best_axes(
        self, possible: dict[fx.Node, list[Cut]], asked: Axis | None
    ) -> dict[fx.Node, Cut]:
        """The dims that pass into each other form one axis. Each node takes its best one."""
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
            return asked is not None and axis == axes[asked], savings[axis], _follows(cut, chosen)

        for node in (node for node in self._gm.graph.nodes if node in possible):
            allowed = [
                cut
                for cut in possible[node]
                if axes[cut.result] not in ruled_out
                and (_follows(cut, chosen) or self._may_start(cut))
            ]
            if allowed:
                chosen[node] = max(allowed, key=merit)
        return chosen

    def _may_start(self, cut: Cut) -> bool:
        """A view of a whole tensor is free as it is."""
        is_large = any(self._is_large(axis.tensor) for axis in (cut.result, *cut.operands))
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
        held = max(self._chunk_for(node), cells * meta.cell_bytes(dim))
        return 0 if self._writes.is_view(node) else max(meta.nbytes - held, 0)

    def _drop_needless(self, cuts: dict[fx.Node, Cut]) -> None:
        """From the output backwards, leave whole what would only be put together again."""
        for node in reversed(self._gm.graph.nodes):
            if node not in cuts:
                parts = [user for user in node.users if user in cuts and cuts[user].op is node]
                for part in parts if len(parts) < len(node.users) else ():
                    del cuts[part]
                continue
            cut, reader = cuts[node], _whole_reader(node, cuts)
            is_alone = not _follows(cut, cuts)
            is_last = not any(user in cuts for user in node.users)
            is_needless = self._writes.is_view(node) or (is_alone and not cut.window)
            if reader and (is_needless or (is_last and self._holds_weights(cut))):
                del cuts[node]
                if not is_alone or not any(operand.tensor in cuts for operand in cut.operands):
                    self._whole_for[cut.op] = reader

    def _holds_weights(self, cut: Cut) -> bool:
        """Computed weights stay until the last chunk. They may outweigh what chunks would save."""
        computed = [x for x in cut.whole_operands if x in self._tensors and x.op != "placeholder"]
        held = sum(self._tensors[x].nbytes for x in computed if self._is_large(x))
        return held > max(self._tensors[x.tensor].nbytes for x in (cut.result, *cut.operands))

    def stops(
        self, cuts: dict[fx.Node, Cut], gathered: dict[fx.Node, fx.Node]
    ) -> dict[fx.Node, Held]:
        """An op that is whole only for the sake of a later one leaves its tensors to that one."""
        held: dict[fx.Node, set[fx.Node]] = defaultdict(set)

        def blamed(op: fx.Node) -> fx.Node:
            while op in self._whole_for:
                op = self._whole_for[op]
            return op

        for tensor, reader in gathered.items():
            held[blamed(reader)].add(tensor)
        made = [x for x in self._tensors.keys() - self._of_weights if x.op.startswith("call")]
        notable = max((self._tensors[x].nbytes for x in made), default=0) // _NOTABLE_SHARE
        for node in made:
            is_notable = self._is_large(node) and self._tensors[node].nbytes >= notable
            if is_notable and node not in cuts and not self._writes.is_view(node):
                held[blamed(op_behind(node))].add(node)
        reasons = dict.fromkeys(self._have_cuts, "it reads the whole axis")
        for op in self._the_models_own:
            reasons[op] = (
                "it draws at random" if draws(op) else "a write or a draw depends on its memory"
            )
        for cut in cuts.values():
            if isinstance(cut.reach, Normalized) and _follows(cut, cuts):
                held[cut.op].add(cut.operands[0].tensor)
                reasons[cut.op] = "its statistics span the axis"
        return {
            op: Held(
                sum(self._tensors[x].nbytes for x in held[op]),
                reasons.get(op, "it has no rule for chunks"),
            )
            for op in sorted(held)
            if op.op != "output"
        }

    def step_for(self, cut: Cut) -> Step:
        node, dim = cut.result
        meta, chunk = self._tensors[node], self._chunk_for(node)
        cell_bytes = meta.cell_bytes(dim)
        for operand in cut.operands:
            source = self._tensors[operand.tensor]
            is_scaled = not isinstance(cut.reach, Sliced)
            read = source.nbytes // meta.shape[dim] if is_scaled else source.cell_bytes(operand.dim)
            cell_bytes = max(cell_bytes, read)
        # An op that makes more than it is asked for has all in front of it run ahead.
        least, most = 1, max(chunk // cell_bytes, 1)
        if positions := self._positions_with_weights(cut):
            wanted = math.ceil(_POSITIONS_FOR_WEIGHTS * meta.shape[dim] / positions)
            least = max(least, min(wanted, _OVERSIZE * chunk // cell_bytes))
        return Step(least, max(least, most))

    def _positions_with_weights(self, cut: Cut) -> int:
        """At how many positions the op applies its weights; 0 if it has none."""
        result, operand = (self._tensors[x.tensor].shape for x in (cut.result, cut.operands[0]))
        if cut.window and cut.window.kind.has_weight:
            shape = operand if cut.window.kind.is_transposed else result
            return math.prod(shape) // shape[-cut.window.rank - 1]
        is_linear = cut.name in ("linear", "matmul") or isinstance(cut.reach, Recurrent)
        return math.prod(result[:-1]) if is_linear else 0


def _follows(cut: Cut, cuts: dict[fx.Node, Cut]) -> bool:
    """Whether it takes some operand in the chunks that it is made in."""
    return any(x.tensor in cuts and cuts[x.tensor].result == x for x in cut.operands)


def _readers(node: fx.Node, cuts: dict[fx.Node, Cut]) -> dict[fx.Node, list[Cut]]:
    """The ops that read a tensor's cells, each with the cuts of its results."""
    return {
        user: [cuts[x] for x in (user, *user.users) if x in cuts and cuts[x].op is user]
        for user in node.users
        if reads_cells(user, node)
    }


def _whole_reader(node: fx.Node, cuts: dict[fx.Node, Cut]) -> fx.Node | None:
    """The first op that cannot take the tensor in the chunks that it is made in."""
    made = cuts[node].result
    whole = [
        user
        for user, own in _readers(node, cuts).items()
        if not own or any(made not in cut.operands or _wraps_around(cut) for cut in own)
    ]
    return min(whole, default=None)


def _wraps_around(cut: Cut) -> bool:
    """The first chunk of a circular pad reads the last cells."""
    return isinstance(cut.reach, Padded) and cut.reach.mode == "circular"


def _spans(cuts: dict[fx.Node, Cut], sizes: Sizes) -> dict[fx.Node, Span]:
    spans: dict[fx.Node, Span] = {}
    for node, cut in cuts.items():
        starts, stops = zip(*(spans.get(x.tensor, Span()) for x in cut.operands), strict=True)
        start, stop = min(starts), max(stops)
        if isinstance(cut.reach, Sliced):
            (operand,) = cut.operands
            cell = (stop - start) / sizes.tensors[operand.tensor].shape[operand.dim]
            start += cell * cut.reach.start
            stop = start + cell * cut.reach.step * sizes.tensors[node].shape[cut.result.dim]
        spans[node] = Span(start, stop)
    return spans


def _prompt(cuts: dict[fx.Node, Cut]) -> frozenset[fx.Node]:
    """The cheap ops that lead only to whole tensors, as on the way into a cache.

    If they waited to be asked, their operands would have to be kept for them.
    """
    prompt: set[fx.Node] = set()
    for node, cut in reversed(cuts.items()):
        later = [each for own in _readers(node, cuts).values() for each in own]
        in_chunks = [each.result.tensor for each in later if cut.result in each.operands]
        has_weights = cut.window is not None or cut.name in ("linear", "matmul")
        if cut.reach == EACH_CELL and not has_weights and prompt.issuperset(in_chunks):
            prompt.add(node)
    return frozenset(prompt)
