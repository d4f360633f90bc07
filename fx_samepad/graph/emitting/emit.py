"""The backend that writes a plan into a graph: pads, guards and crops, as torch or ATen calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.node import Argument, Target

from ...core.expr import Size, Var
from ...core.geometry import PadTable, Window
from ...core.plan import Crop
from ...core.specialize import RemainderGuard
from ...core.spell import spell_pads
from ...nn.flat_plan import require_zero
from ...nn.planner import measure
from ..nodes.dialects import FIXED, FIXED_RANK_PADS, PAD_OPS, aten, is_aten, read_pad, recorded
from ..site import Site, pads_of
from ..sizes.arithmetic import is_size_arithmetic

# A proxy, which goes wherever a tensor or a size does.
Value = Any

STANDS_FOR = "samepad_stands_for"  # in `meta`: the names of the nodes that this one replaced
_INHERITED = ("nn_module_stack", "stack_trace", "custom")


class Emitter:
    """Adds nodes around `anchor`. Proxies do the arithmetic; a dialect does the rest."""

    def __init__(self, anchor: fx.Node, unpadded: fx.Node, pad_target: object = None) -> None:
        self._anchor, self._unpadded, self._pad_target = anchor, unpadded, pad_target
        self._tracer = fx.proxy.GraphAppendingTracer(anchor.graph)
        self._sizes: dict[Var, Size] = {}

    def proxy(self, node: Argument) -> Value:
        assert isinstance(node, fx.Node)
        return fx.Proxy(node, self._tracer)

    @contextlib.contextmanager
    def before(self, position: fx.Node) -> Iterator[list[fx.Node]]:
        """Insert new nodes in front of `position`. The list holds them after the block."""
        last = position.prev
        added: list[fx.Node] = []
        with position.graph.inserting_before(position):
            yield added
        inherited = {key: self._anchor.meta[key] for key in _INHERITED if key in self._anchor.meta}
        while last.next is not position:
            last = last.next
            last.meta.update(inherited)
            added.append(last)

    def padded(self, table: PadTable, guard: RemainderGuard | None = None) -> fx.Node:
        x = self.proxy(self._unpadded)
        with self.before(self._anchor):
            if guard is not None:
                x = self._guard(x, guard.mismatch(self._size), guard.complaint)
            # A pad of nothing that stands alone still has to copy.
            if not table.is_empty or self._anchor.target == self._pad_target:
                x = self.pad(x, spell_pads(table.axes, self._size), table)
        return x.node

    def crop_output(self, crops: Sequence[Crop], windows: Sequence[Window]) -> None:
        op, users = self._anchor, list(self._anchor.users)
        op.meta.pop("example_value", None)  # Dynamo recorded the output before it grew
        axes = list(zip(range(-len(crops), 0), crops, windows, strict=True))
        with self.before(op):
            kept = {
                dim: (self._size(Var(None, dim)) + crop.reach) // window.stride
                for dim, crop, window in axes
                if crop.back is None
            }
        with self.before(op.next):
            y = self.proxy(op)
            for dim, crop, _ in axes:
                if crop[:2] != (0, 0):
                    y = self._slice(y, dim, crop, kept.get(dim))
            # A compact copy keeps `.view()` working, and the next op fast.
            y = self._clone(y)
        redirect(op, y.node, users)

    def _size(self, var: Var) -> Value:
        if var not in self._sizes:
            self._sizes[var] = self._measure(var.owner or self._unpadded, var)
        return self._sizes[var]

    def _measure(self, tensor: fx.Node, var: Var) -> Value:
        return measure(self.proxy(tensor), var)

    def _guard(self, x: Value, mismatch: Size, complaint: str) -> Value:
        return require_zero(x, mismatch, complaint)

    def pad(self, x: Value, amounts: list[Size], table: PadTable) -> Value:
        return self.call(F.pad, x, amounts, *_mode_and_fill(table))

    def _slice(self, y: Value, dim: int, crop: Crop, length: Size) -> Value:
        if crop.back is not None:
            length = y.size(dim) - (crop.front + crop.back)
        return y.narrow(dim, crop.front, length)

    def _clone(self, y: Value) -> Value:
        return y.clone()

    def contiguous(self, x: Value) -> Value:
        return x.contiguous()

    def call(self, target: Target, *args: object) -> Value:
        return self._tracer.create_proxy("call_function", target, args, {})


class AtenEmitter(Emitter):
    def _measure(self, tensor: fx.Node, var: Var) -> Value:
        return self.call(aten.sym_size.int, self.proxy(tensor), self._axis(int(var.dim), var.owner))

    def _axis(self, dim: int, owner: fx.Node | None = None) -> int:
        """The dim counted from the front, since ONNX mistranslates `sym_size` of a negative."""
        value = self._value(owner)
        return dim if value is None else dim % value.dim()

    def _value(self, owner: fx.Node | None) -> Value:
        value = recorded(owner or self._anchor)
        return value[0] if isinstance(value, tuple | list) else value

    def _guard(self, x: Value, mismatch: Size, complaint: str) -> Value:
        """`require_zero`, in ops that a decomposed program may hold."""
        self.call(aten._assert_scalar.default, mismatch == 0, complaint)
        first, *rest = (self._extent(dim) for dim in range(-self._value(None).dim(), 0))
        split = self.call(aten.view.default, x, [first + mismatch, 1 + mismatch, *rest])
        return self.call(aten.slice.Tensor, self.call(aten.select.int, split, 1, 0), 0, 0, first)

    def _extent(self, dim: int) -> Size:
        """One size of the unpadded: a number if the program fixes it."""
        unpadded = self._unpadded
        while recorded(unpadded) is None:  # a flip that was just added
            unpadded = unpadded.all_input_nodes[0]
        size = recorded(unpadded).shape[dim]
        return size if isinstance(size, int) else self._size(Var(None, dim))

    def pad(self, x: Value, amounts: list[Size], table: PadTable) -> Value:
        # A decomposed program has to stay decomposed.
        if self._pad_target not in PAD_OPS or PAD_OPS[self._pad_target].mode != table.mode:
            return self.call(aten.pad.default, x, amounts, *_mode_and_fill(table))
        if table.mode == "constant":
            return self.call(aten.constant_pad_nd.default, x, amounts, table.fill)
        return self.call(FIXED_RANK_PADS[table.mode, len(table.axes)], x, amounts)

    def _slice(self, y: Value, dim: int, crop: Crop, length: Size) -> Value:
        stop = crop.front + length if crop.back is None else -crop.back or 2**63 - 1
        return self.call(aten.slice.Tensor, y, self._axis(dim), crop.front, stop)

    def _clone(self, y: Value) -> Value:
        return self.call(aten.clone.default, y)

    def contiguous(self, x: Value) -> Value:
        keywords = {"memory_format": torch.contiguous_format}
        return self._tracer.create_proxy("call_function", aten.clone.default, (x,), keywords)


def emitter_at(site: Site) -> Emitter:
    kind = AtenEmitter if is_aten(site.node.target) else Emitter
    if pads := pads_of(site):
        return kind(site.node, site.unpadded, pads[0].node.target)
    # A pool looks the same in a decomposed program, which has no `aten.pad`.
    core_pad = None if site.op.kind.has_weight else aten.constant_pad_nd.default
    return kind(site.node, site.unpadded, core_pad)


def redirect(old: fx.Node, new: fx.Node, users: Iterable[fx.Node] | None = None) -> None:
    """Have `old`'s users read `new`. An exported program's signatures will need the old name."""
    for user in list(old.users if users is None else users):
        user.replace_input_with(old, new)
    if FIXED in old.meta:
        new.meta[FIXED] = True
    new.meta[STANDS_FOR] = (*new.meta.get(STANDS_FOR, ()), old.name, *old.meta.pop(STANDS_FOR, ()))


def forget_value(node: fx.Node) -> None:
    """Drop a node's recorded value, once it gives another shape or dtype."""
    for key in ("val", "example_value", "tensor_meta"):
        node.meta.pop(key, None)


def _mode_and_fill(table: PadTable) -> tuple[object, ...]:
    if table.mode != "constant":
        return (table.mode,)
    return ("constant", float(table.fill)) if table.fill else ()


def erase_orphans(root: nn.Module, nodes: Iterable[fx.Node], also: Iterable[fx.Node] = ()) -> None:
    """Erase those of `nodes` that lost their users, and the size arithmetic behind them.

    The nodes in `also` are known to have no effect.
    `eliminate_dead_code` would also remove a bare `y.relu_()`.
    """
    pending, doomed, erased = list(nodes), set(also), set()
    while pending:
        node = pending.pop()
        pure = node in doomed or is_size_arithmetic(node) or read_pad(root, node)
        if node not in erased and pure and not any(_is_used(user) for user in node.users):
            for user in list(node.users):
                erased.add(user)
                node.graph.erase_node(user)
            pending += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


def _is_used(user: fx.Node) -> bool:
    """Whether a user counts. Unpacking a shape leaves reads that nothing uses."""
    return bool(user.users) or not is_size_arithmetic(user)
