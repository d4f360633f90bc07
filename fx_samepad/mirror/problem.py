"""A graph as the choices and links that `core.orient` solves.

Each op that a flip passes through is a choice. Each tensor is a link between the op that makes it
and those that read it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, fx

from ..axes.passage import DIMS, Passage
from ..core.orient import NEVER, Choice, End, Frame, Link, Mirroring
from ..graph.emitting.steps import Context
from ..graph.nodes.dialects import FIXED
from ..graph.nodes.uses import data_users, reads_cells
from .facts import Facts
from .kernels import ConvWeight, StoredTensors
from .narrows import is_output_size_crop
from .returned import is_for_inference, needs_gradients, path_to_other_users
from .strides import ExpandedInputs
from .windows import WindowCall

_LAST_DIMS: Frame = (-1, -2, -3)
# To flip a kernel of up to this many cells takes no longer than to start any op.
_SMALL_KERNEL = 2**14


class Read(NamedTuple):
    """One use of a tensor's values. Reads with the same `version` can share a flip."""

    tensor: fx.Node
    user: fx.Node
    end: End
    version: Hashable


class FlipProblem:
    """Builds choices and links. Each tensor's own end is in `makers`, or else in `stored`."""

    def __init__(
        self,
        windows: Mapping[fx.Node, WindowCall],
        facts: Facts,
        store: StoredTensors,
        context: Context,
    ) -> None:
        self.choices: dict[fx.Node, Choice] = {}
        self.stored: dict[Tensor, End] = {}
        self.makers: dict[fx.Node, End] = defaultdict(End)
        self.reads: list[Read] = []  # in the graph's order
        self.links: list[Link] = []
        self.crops: dict[fx.Node, int] = {}  # those that are rewritten in a mirror, with their dims
        self.kernels: set[fx.Node] = set()
        self._facts, self._effects, self._store = facts, facts.effects, store
        self._prices = context.forms.prices
        self._frames: dict[fx.Node, Frame] = {}
        self.expanded = ExpandedInputs(windows.values(), facts, context)

        graph = facts.graph
        self.absorbed = _absorbed_pads(graph, windows)
        inside = set(self.absorbed)  # the nodes that are part of another's choice
        for node in graph.nodes:
            if node in inside:
                continue
            if node in windows:
                inside.update(self._add_window(windows[node]))
            elif passage := self._passage(node):
                inside.update(self._add_passage(node, passage))
            else:
                self._read_upright(node, node.all_input_nodes)
        self._add_stored(windows.values())
        # The returned tensors from which the graph computes on, and the reads that cannot flip.
        self.returned: set[fx.Node] = set()
        self._unflipped: set[tuple[fx.Node, fx.Node]] = set()
        if needs_gradients(graph, context) or is_for_inference(context):
            self._add_returned(graph.output_node())
        self._add_links()

    def all_choices(self) -> list[Choice]:
        stored = [end.choice for end in self.stored.values() if end.choice]
        return [*self.choices.values(), *stored]

    def is_mirrored(self, op: fx.Node, dim: int, mirrorings: Mapping[Choice, Mirroring]) -> bool:
        """Whether an op runs with `dim` flipped, even if its result is 1 long there."""
        return dim in End(self.choices[op], self._frames[op]).orientation(mirrorings)

    def _end(self, choice: Choice, tensor: fx.Node, frame: Frame) -> End:
        """The end of a tensor, without the dims that are 1 long or that broadcasting adds."""
        most = self._facts.ranks(tensor)[-1]

        def matters(dim: int | None) -> bool:
            return dim is not None and -dim <= most and self._facts.size(tensor, dim) != 1

        return End(choice, tuple(dim if matters(dim) else None for dim in frame))

    def _read(self, tensor: fx.Node, user: fx.Node, end: End) -> None:
        # No flip may be shared across the boundary of a module whose call is preserved.
        version = user if FIXED in tensor.meta else self._effects.version(tensor, user)
        self.reads.append(Read(tensor, user, end, version))

    def _read_upright(self, user: fx.Node, tensors: Iterable[fx.Node]) -> None:
        for tensor in tensors:
            if reads_cells(user, tensor):
                self._read(tensor, user, End())

    def _make(self, choice: Choice, results: Iterable[fx.Node], frame: Frame) -> None:
        for result in results:
            self._frames[result] = frame
            self.makers[result] = self._end(choice, result, frame)

    def _add_window(self, op: WindowCall) -> list[fx.Node]:
        node, weight = op.call.node, op.call.arguments.get("weight")
        choice = self.choices[node] = Choice(op.axes, op.price)
        self._read(op.unpadded, node, self._end(choice, op.unpadded, op.frame))
        if isinstance(weight, fx.Node):
            self.kernels.add(weight)
            self._read(weight, node, self._end(choice, weight, op.frame))
        others = [n for n in node.all_input_nodes if n not in (op.call.input, weight)]
        self._read_upright(node, others)
        self._make(choice, op.results or (), op.frame)
        return [*op.crops, *(op.results or ())]

    def _passage(self, node: fx.Node) -> Passage | None:
        passage = self._facts.passage(node)
        if passage is None or any(FIXED in part.meta for part in passage.results + passage.inner):
            return None
        if len(passage.blocked) == 1 and is_output_size_crop(node, self._facts.sizes):
            (self.crops[node],) = passage.blocked
            return replace(passage, blocked=frozenset())
        return passage

    def _add_passage(self, node: fx.Node, passage: Passage) -> list[fx.Node]:
        # Any operand's frame is right. That of the largest is the likeliest to save a flip.
        framed = [operand for operand in passage.operands if operand in self._frames]
        frame = self._frames[max(framed, key=self._facts.cells)] if framed else _LAST_DIMS
        axes = [axis for axis, dim in enumerate(frame) if dim and self._passes(passage, dim)]
        choice = self.choices[node] = Choice(frozenset(axes))
        for operand in dict.fromkeys(passage.operands):
            self._read(operand, node, self._end(choice, operand, frame))
        self._read_upright(node, [n for n in node.all_input_nodes if n not in passage.operands])
        for part in passage.inner:
            others = [n for n in part.all_input_nodes if n not in (node, *passage.inner)]
            self._read_upright(part, others)
        self._make(choice, passage.results, tuple(map(passage.after, frame)))
        return [*passage.inner, *passage.results]

    def _passes(self, passage: Passage, dim: int) -> bool:
        """Whether a flip of `dim` passes. Each operand must be known to have or to lack it."""
        ranks = [self._facts.ranks(operand) for operand in passage.operands]
        if dim not in DIMS or dim in passage.blocked:
            return False
        return not any(r.start < -dim <= r[-1] for r in ranks)

    def _add_stored(self, windows: Iterable[WindowCall]) -> None:
        """Add each stored tensor as a choice that is free, since it is flipped only once."""
        nodes = defaultdict(list)
        staying = set()
        for read in self.reads:
            if (tensor := self._store.tensor_at(read.tensor)) is not None:
                nodes[tensor].append(read.tensor)
                is_named = FIXED in read.tensor.meta
                if read.end.choice is None or is_named or self._effects.may_change(read.tensor):
                    staying.add(tensor)

        def stored_end(tensor: Tensor | None) -> End:
            if tensor is None or tensor in staying:
                return End()
            dims = _LAST_DIMS[: tensor.dim()]
            frame = tuple(None if dim and tensor.size(dim) == 1 else dim for dim in dims)
            return self.stored.setdefault(tensor, End(Choice(frozenset(range(len(dims)))), frame))

        for tensor, its_nodes in nodes.items():
            self.makers.update(dict.fromkeys(its_nodes, stored_end(tensor)))
        for op in windows:
            if kernel := self._store.kernel_of(op.call):
                self._read_kernel(op, kernel, stored_end(kernel.tensor))

    def _read_kernel(self, op: WindowCall, kernel: ConvWeight, stored: End) -> None:
        """Tie a conv module to its stored kernel, since no flip can stand between the two."""
        frame = tuple(None if dim and kernel.size[dim] == 1 else dim for dim in op.frame)
        self.links.append(Link(NEVER, [stored, End(self.choices[op.call.node], frame)]))

    def _add_returned(self, output: fx.Node) -> None:
        """Note the returned tensors whose flip can serve all of their other users too."""
        versions = defaultdict(set)
        for read in self.reads:
            versions[read.tensor].add(read.version)
        for tensor in output.all_input_nodes:
            path = path_to_other_users(tensor, self._effects)
            if path == [tensor] and len(versions[tensor]) == 1:
                self.returned.add(tensor)
            else:
                self._unflipped.update(zip(path, [output, *path], strict=False))

    def _add_links(self) -> None:
        sharing: dict[tuple[fx.Node, Hashable], list[End]] = defaultdict(list)
        for read in self.reads:
            if self._needs_original(read) or self.expanded.forbids_flip(read.tensor, read.user):
                self.links.append(Link(NEVER, [self.makers[read.tensor], read.end]))
            else:
                sharing[read.tensor, read.version].append(read.end)
        for (tensor, _), ends in sharing.items():
            cells = max(self._facts.cells(tensor), 1)
            price = _kernel_price(cells) if tensor in self.kernels else cells
            is_outer = tensor.op == "placeholder" or any(u.op == "output" for u in tensor.users)
            price += self._prices.outer_flip if is_outer else self._prices.flip
            self.links.append(Link(price, [self.makers[tensor], *ends]))

    def _needs_original(self, read: Read) -> bool:
        """Whether a flip, being a copy, would lose a write or the tensor's autograd history."""
        if (read.tensor, read.user) in self._unflipped:
            return True
        if self._effects.may_keep_history(read.tensor, read.user):
            return True
        if not self._effects.may_share_writes(read.tensor, read.user):
            return False
        tensor = read.tensor
        # A copy may take the place of a tensor that nothing else sees.
        while len(data_users(tensor)) == 1 and tensor.op not in ("placeholder", "get_attr"):
            bases = self._effects.bases(tensor)
            if len(bases) != 1:
                return bool(bases)
            tensor = bases[0]
        return True


def _kernel_price(cells: int) -> int:
    return max(cells - _SMALL_KERNEL, 1)


def _absorbed_pads(graph: fx.Graph, windows: Mapping[fx.Node, WindowCall]) -> set[fx.Node]:
    """The pads whose cells nothing reads but the ops that take them in."""
    taken_by = defaultdict(set)
    for node, op in windows.items():
        for pad in op.pads:
            taken_by[pad.node].add(node)
    absorbed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in taken_by:
            users = set(data_users(node)) - absorbed
            if users <= taken_by[node] and all(_only_input(windows[user], node) for user in users):
                absorbed.add(node)
    return absorbed


def _only_input(op: WindowCall, tensor: fx.Node) -> bool:
    return op.call.input is tensor and op.call.arguments.get("weight") is not tensor
