"""A `cat` in front of a convolution or pool is a pad, and is written as one where that is equal.

e = x[:, :, :1].repeat(1, 1, 2)
y = conv(cat([e, x], 2))              ->      y = conv(pad(x, [2, 0], "replicate"))
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx, nn

from ...core.decision import CatPads, Decision, NoTable
from ...core.expr import Size
from ...core.geometry import PadTable
from ...core.kinds import Kind, OpType
from ...core.plan import Outcome
from ..emitting.emit import AtenEmitter, Emitter, erase_orphans, redirect
from ..nodes.calls import CAT_NAMES, STRIDE_DEPENDENT
from ..nodes.dialects import (
    FIXED,
    FIXED_RANK_PADS,
    FROM_CAT,
    WAS,
    aten,
    bind,
    fetch,
    is_aten,
    op_name,
    read_call,
    read_pad,
    recorded,
    site_name,
)
from ..nodes.effects import Effects, is_library_call
from ..nodes.leaves import WINDOW_MODULES
from ..sizes.arithmetic import Sizes, from_the_end, is_size_arithmetic
from ..sizes.recorded import RecordedSizes
from .borders import Border, BorderReader, is_contiguous, is_factory, spelled_ranks

CAT = "cat"


class Reader(NamedTuple):
    """The op that a `cat` feeds."""

    node: fx.Node
    kind: Kind
    rank: int
    is_torchs: bool  # and not a subclass with code of its own

    @property
    def type(self) -> OpType:
        return OpType(self.kind, self.rank)


@dataclass(frozen=True)
class Cat:
    node: fx.Node
    reader: Reader
    dim: int
    unpadded: fx.Node | None = None  # None unless the other operands are its borders
    front: tuple[Border, ...] = ()
    back: tuple[Border, ...] = ()
    obstacle: str = ""  # why it stays a `cat`

    @property
    def borders(self) -> tuple[Border, ...]:
        return self.front + self.back

    def decision(self) -> Decision:
        name, op = site_name(self.reader.node), self.reader.type
        reason = f"it stays a cat: {self.obstacle}" if self.obstacle else ""
        return Decision(name, op, CAT, Outcome.CONSTANT_PAD, reason, self._pads())

    def _pads(self) -> CatPads | NoTable:
        if self.unpadded is None:
            return NoTable.TENSOR
        if not all(isinstance(border.cells, int) for border in self.borders):
            return NoTable.COMPUTED
        front, back = (sum(border.cells for border in side) for side in (self.front, self.back))
        first = self.borders[0]
        return CatPads(PadTable.of_pairs([(front, back)], first.mode, first.fill), self.dim)


def cat_operands(node: fx.Node) -> tuple[Sequence[fx.Node], int] | None:
    """The tensors and the axis, if `node` is a `cat` that spells them out."""
    if node.op != "call_function" or op_name(node) not in CAT_NAMES or not is_library_call(node):
        return None
    given = bind(node, {"tensors": None, "dim": 0})
    parts, dim = given["tensors"], given.get("axis", given["dim"])
    if type(dim) is not int or not isinstance(parts, tuple | list) or "out" in given:
        return None
    is_plain = len(parts) > 1 and all(isinstance(part, fx.Node) for part in parts)
    return (parts, dim) if is_plain else None


def reader_of(root: nn.Module, tensor: fx.Node) -> Reader | None:
    """The first convolution or pool that reads `tensor`, as it is or padded further."""
    for user in tensor.users:
        call = read_call(root, user)
        if call and call.input is tensor and not call.kind.is_transposed:
            return Reader(user, call.kind, call.rank, is_torchs=True)
        if not call and user.op == "call_module" and user.args[:1] == (tensor,):
            for base, (kind, rank) in WINDOW_MODULES.items():
                if isinstance(fetch(root, user.target), base) and not kind.is_transposed:
                    return Reader(user, kind, rank, is_torchs=False)
        pad = read_pad(root, user)
        if pad and pad.input is tensor and (reader := reader_of(root, user)):
            return reader
    return None


def read_cat(node: fx.Node, sizes: Sizes, effects: Effects) -> Cat | None:
    """Read a `cat` along a spatial axis in front of a conv or pool; None for any other node."""
    operands = cat_operands(node)
    reader = reader_of(sizes.shapes.root, node) if operands else None
    if operands is None or reader is None:
        return None
    parts, dim = operands
    rank = _rank(node, parts, dim, reader, sizes)
    dim = from_the_end(dim, rank)
    if dim < -reader.rank or dim in (0, 1):
        return None
    for index, unpadded in enumerate(parts):
        borders = BorderReader(sizes, unpadded, dim, rank)
        front: Any = tuple(borders.read(part, in_front=True) for part in parts[:index])
        back: Any = tuple(borders.read(part, in_front=False) for part in parts[index + 1 :])
        if None not in front + back:
            cat = Cat(node, reader, dim, unpadded, front, back)
            return replace(cat, obstacle=_obstacle(cat, effects))
    return Cat(node, reader, dim, obstacle="what it joins is not read as a constant or a border")


def _rank(
    node: fx.Node, parts: Sequence[fx.Node], dim: int, reader: Reader, sizes: Sizes
) -> int | None:
    if isinstance(sizes, RecordedSizes):
        return int(recorded(node).dim())
    known = [sizes.shapes.rank(tensor) for tensor in (node, *parts)]
    known += [rank for part in parts for rank in spelled_ranks(part)]
    indexed = [part.args[1] for part in parts if part.target is operator.getitem]
    spans_a_batch = any(_axes_named(index) == reader.rank + 2 for index in indexed)
    if dim == reader.rank + 1 or spans_a_batch:  # only a batch has that axis
        known.append(reader.rank + 2)
    return next(filter(None, known), None)


def _axes_named(index: object) -> int:
    """How many of the input's axes an index shows. `None` and `...` show none."""
    parts = index if isinstance(index, tuple) else (index,)
    return sum(part is not None and part is not Ellipsis for part in parts)


def _obstacle(cat: Cat, effects: Effects) -> str:
    assert cat.unpadded is not None
    if cat.dim >= 0:
        return "its axis depends on the rank of its input"
    if obstacles := [border.obstacle for border in cat.borders if border.obstacle]:
        return obstacles[0]
    mode = cat.borders[0].mode
    adds_up = mode in ("constant", "replicate") or max(len(cat.front), len(cat.back)) == 1
    if len({(border.mode, border.fill) for border in cat.borders}) > 1 or not adds_up:
        return "no one mode of F.pad makes all of its borders"
    if FIXED in cat.node.meta or not cat.reader.is_torchs:
        return "its op is inside a module that has to be called as it is"
    readers = [user for user in cat.node.users if not is_size_arithmetic(user)]
    if mode != "constant" and (len(readers) > 1 or not cat.reader.kind.has_weight):
        return "under autocast, F.pad would change its dtype"
    if mode == "circular" and _is_decomposed(cat):
        return "a decomposed program has no circular pad"
    for made in (made for border in cat.borders for made in border.nodes):
        if not effects.can_defer(made, cat.unpadded, cat.node):
            return "its operands are changed in place, or made in another grad mode"
    return ""


def _is_decomposed(cat: Cat) -> bool:
    return cat.reader.node.target is aten.convolution.default


def write_as_pad(root: nn.Module, cat: Cat, is_whole_model: bool) -> None:
    node, unpadded, first = cat.node, cat.unpadded, cat.borders[0]
    assert unpadded is not None
    emitter = Emitter(node, unpadded)
    if is_aten(node.target):
        core_pads = FIXED_RANK_PADS | {("constant", cat.reader.rank): aten.constant_pad_nd.default}
        core_pad = core_pads[first.mode, cat.reader.rank] if _is_decomposed(cat) else None
        emitter = AtenEmitter(node, unpadded, core_pad)

    def total(side: Sequence[Border]) -> Size:
        cells = [emitter.proxy(b.cells) if isinstance(b.cells, fx.Node) else b.cells for b in side]
        return functools.reduce(operator.add, cells) if cells else 0

    with emitter.before(node):
        x = emitter.proxy(unpadded)
        if _needs_contiguous_input(cat, is_whole_model):
            x = emitter.contiguous(x)
        amounts: list[Size] = [0, 0] * cat.reader.rank
        amounts[-2 * cat.dim - 2 : -2 * cat.dim] = total(cat.front), total(cat.back)
        kind = PadTable.of_pairs([(0, 0)] * cat.reader.rank, first.mode, first.fill)
        pad = emitter.pad(x, amounts, kind).node
    pad.meta.update({WAS: CAT, FROM_CAT: True})
    redirect(node, pad)
    made = [node, *(made for border in cat.borders for made in border.nodes)]
    properties = [read for read in unpadded.users if read.target is getattr]
    checks = [user for part in made for user in part.users if op_name(user).startswith("_assert")]
    erase_orphans(root, [node, *checks], also=made + properties + checks)


def _needs_contiguous_input(cat: Cat, is_whole_model: bool) -> bool:
    """Whether the pad needs `contiguous()`, as it keeps `channels_last` where a `cat` may not.

    A later `view` may rely on the `cat`'s format. In one module's graph it may be the caller's.
    """
    assert cat.unpadded is not None
    if cat.reader.rank == 1 or not any(border.is_contiguous for border in cat.borders):
        return False
    parts, _ = cat_operands(cat.unpadded) or ((), 0)
    if any(map(is_factory, parts)):  # that `cat` is contiguous, and its pad will be too
        return False
    later = (node for node in cat.node.graph.nodes if node > cat.node)
    if any(op_name(node) in STRIDE_DEPENDENT for node in later):
        return True
    return not (is_whole_model if recorded(cat.unpadded) is None else is_contiguous(cat.unpadded))
