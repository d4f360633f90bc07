"""Crops after a transposed convolution that its own padding can express."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from ..core.expr import Expr
from ..core.geometry import Pair, Window
from ..core.sizes import Case, Unprovable, explore
from ..core.transposed import plan_transposed
from ..report import EVERY_SIZE, Row
from .dialects import Call, op_name, read_pad
from .guarded import RecordedSizes, recorded
from .shapes import shape_read, size_read
from .sizes import Sizes, is_size_arithmetic

_ENDLESS = 2**62


@dataclass(frozen=True)
class Fold:
    call: Call
    crops: tuple[fx.Node, ...]
    windows: tuple[Window, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]

    @property
    def settings(self) -> dict[str, Any]:
        return {"padding": self.padding, "output_padding": self.output_padding}

    def row(self, name: str, holds_for: str = EVERY_SIZE) -> Row:
        geometry: Any = zip(*self.windows, strict=True)
        extra = f"output_padding {self.output_padding}" if any(self.output_padding) else ""
        row = Row(name, self.call.op, "output crop", "symmetric", *geometry)
        return replace(row, padding=self.padding, pads=extra, holds_for=holds_for)


class _Cut(NamedTuple):
    """Keep `start:stop` of an axis, read as Python does. None means to the end."""

    dim: int
    start: Any
    stop: Any


def find_fold(call: Call, sizes: Sizes) -> Fold | None:
    """The longest run of crops after `call` that folds with nothing left over."""
    windows, cut, extra = sizes.windows(call), *map(call.per_axis, ("padding", "output_padding"))
    if not (windows and cut and extra) or call.arguments.get("output_size") is not None:
        return None
    if not all(isinstance(number, int) for number in (*cut, *extra)):
        return None
    crops: list[fx.Node] = []
    cuts: list[_Cut] = []
    fold = None
    while step := _next_crop(crops[-1] if crops else call.node, call, sizes):
        crops.append(step[0])
        cuts += step[1]
        dropped = [_dropped(call.node, dim, cuts, sizes) for dim in range(-call.rank, 0)]
        plans = [
            plan_transposed(window, (own + pair[0], own - more + pair[1]))
            for window, own, more, pair in zip(windows, cut, extra, dropped, strict=True)
            if pair is not None
        ]
        exact = len(plans) == call.rank and not any(p.front or p.back for p in plans)
        if exact and any(pair != (0, 0) for pair in dropped) and _is_private(call.node, crops):
            padding, output_padding, *_ = zip(*plans, strict=True)
            fold = Fold(call, tuple(crops), windows, padding, output_padding)
    return fold


def _next_crop(tensor: fx.Node, call: Call, sizes: Sizes) -> tuple[fx.Node, list[_Cut]] | None:
    users = [user for user in tensor.users if not (size_read(user) or shape_read(user))]
    if len(users) != 1 or users[0].args[:1] != (tensor,):
        return None
    cuts = _cuts(users[0], sizes)
    if cuts is None:
        return None
    rank = sizes.shapes.rank(call.node)
    if isinstance(sizes, RecordedSizes):
        rank = recorded(call.node).dim()
    elif any(cut.dim == call.rank + 1 for cut in cuts):
        rank = call.rank + 2
    cuts = [cut._replace(dim=cut.dim - rank) if rank and cut.dim >= 0 else cut for cut in cuts]
    cuts = [cut for cut in cuts if (cut.start or 0, cut.stop) != (0, None)]
    return (users[0], cuts) if all(-call.rank <= cut.dim < 0 for cut in cuts) else None


def _cuts(node: fx.Node, sizes: Sizes) -> list[_Cut] | None:
    name, rest = op_name(node), [sizes.value(value) for value in node.args[1:]]
    pad = read_pad(sizes.shapes.root, node)
    if pad:
        amounts: Any = pad.amounts if isinstance(pad.amounts, tuple | list) else [None]
        if pad.mode != "constant" or not all(type(n) is int and n <= 0 for n in amounts):
            return None
        pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=False))
        return [_Cut(-1 - index, -left, right or None) for index, (left, right) in pairs]
    if node.target is operator.getitem:
        return _index_cuts(node.args[1], sizes)
    if node.kwargs or not rest or not isinstance(rest[0], int):
        return None
    if name == "narrow" and len(rest) == 3:
        return [_Cut(rest[0], rest[1], Expr("add", (rest[1], rest[2])))]
    if name == "slice":
        dim, start, stop, step = rest + [0, None, None, 1][len(rest) :]
        endless = isinstance(stop, int) and stop >= _ENDLESS
        return [_Cut(dim, start, None if endless else stop)] if step == 1 else None
    return None


def _index_cuts(index: Any, sizes: Sizes) -> list[_Cut] | None:
    parts = index if isinstance(index, tuple) else (index,)
    cuts, offset = [], 0
    for position, part in enumerate(parts):
        if part is Ellipsis:
            offset = -len(parts)
        elif isinstance(part, slice) and part.step in (None, 1):
            cuts.append(_Cut(position + offset, sizes.value(part.start), sizes.value(part.stop)))
        else:
            return None
    return cuts


def _dropped(output: fx.Node, dim: int, cuts: list[_Cut], sizes: Sizes) -> Pair | None:
    """The cells cut from each end, if they are the same at every size that leaves any."""
    full, found = sizes.of(output, dim), set()
    try:
        for case in explore():
            front, length = 0, full
            for cut in (cut for cut in cuts if cut.dim == dim):
                start = _position(case, cut.start or 0, length)
                stop = length if cut.stop is None else _position(case, cut.stop, length)
                front, length = front + start, stop - start
            if case.truth(Expr("gt", (length, 0))):
                found.add((case.constant(front), case.constant(full - front - length)))
    except Unprovable:
        return None
    return found.pop() if len(found) == 1 else None  # type: ignore[return-value]


def _position(case: Case, index: Any, length: Any) -> Any:
    if case.truth(Expr("lt", (index, 0))):
        return Expr("max", (length + index, 0))
    return Expr("min", (index, length))


def _is_private(output: fx.Node, crops: list[fx.Node]) -> bool:
    """Whether the uncropped sizes serve nothing but the crops."""
    pending, seen = [output, *crops[:-1]], set(crops)
    while pending:
        for user in pending.pop().users.keys() - seen:
            if not is_size_arithmetic(user):
                return False
            seen.add(user)
            pending.append(user)
    return True
