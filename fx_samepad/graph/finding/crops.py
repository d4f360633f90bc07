"""Crops of an op's output, and those that a transposed convolution's padding can express."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from ...core.expr import Expr, Size
from ...core.geometry import PadTable, Pair
from ...core.ops import CroppedOp
from ...core.plan import make_plan
from ...core.sizes import Case, Unprovable, explore
from ..nodes.calls import is_open_end
from ..nodes.dialects import Call, op_name, read_pad, recorded
from ..nodes.effects import Effects
from ..site import CroppedSite
from ..sizes.arithmetic import Sizes, from_the_end, is_size_arithmetic
from ..sizes.recorded import RecordedSizes
from ..sizes.shapes import shape_read, size_read


class AxisSlice(NamedTuple):
    """Keep `start:stop` of an axis, read as Python does. None means to the end."""

    dim: int
    start: Size
    stop: Size

    @property
    def is_full(self) -> bool:
        """Whether it is spelled `:` or `0:`."""
        return (self.start or 0, self.stop) == (0, None)


def find_cropped(call: Call, sizes: Sizes, effects: Effects) -> CroppedSite | None:
    """The longest run of crops after `call` that it can take in with nothing left over."""
    sites = [site for site in _runs(call, sizes) if not make_plan(site.op).crops]
    return _if_movable(sites[-1], effects) if sites else None


def find_all_crops(
    call: Call, sizes: Sizes, effects: Effects, taken: Collection[fx.Node]
) -> CroppedSite | None:
    """The longest run that has none of `taken`, with the `clone` that compacts its result."""
    sites = [site for site in _runs(call, sizes) if not any(c in taken for c in site.crops)]
    if not sites:
        return None
    site = sites[-1]
    first, *others = list(site.crops[-1].users) or [site.node]
    if op_name(first) == "clone" and not (others or first.kwargs):
        site = replace(site, crops=(*site.crops, first))
    return _if_movable(site, effects)


def uncropped_site(call: Call, sizes: Sizes) -> CroppedSite | None:
    """A transposed convolution with what its own arguments cut, if those are numbers."""
    windows = sizes.windows(call)
    padding, extra = call.per_axis("padding"), call.per_axis("output_padding")
    if not (windows and padding and extra) or call.arguments.get("output_size") is not None:
        return None
    if not all(isinstance(number, int) for number in (*padding, *extra)):
        return None
    pairs = [(own, own - given_back) for own, given_back in zip(padding, extra, strict=True)]
    return CroppedSite(call, call.input, CroppedOp(windows, PadTable.of_pairs(pairs)))


def _runs(call: Call, sizes: Sizes) -> Iterator[CroppedSite]:
    site = uncropped_site(call, sizes)
    if site is None:
        return
    for crops, dropped in runs_of_crops(call, sizes):
        own = [axis.values[0] for axis in site.op.table.axes]
        pairs = [
            (left + front, right + back)
            for (left, right), (front, back) in zip(own, dropped, strict=True)
        ]
        yield replace(site, op=replace(site.op, table=PadTable.of_pairs(pairs)), crops=crops)


def runs_of_crops(call: Call, sizes: Sizes) -> Iterator[tuple[tuple[fx.Node, ...], list[Pair]]]:
    """Each run that cuts the same cells at every size, with those cells, the shortest first."""
    crops: list[fx.Node] = []
    cuts: list[AxisSlice] = []
    while found := _next_crop(crops[-1] if crops else call.node, call, sizes):
        crop, its_cuts = found
        crops.append(crop)
        cuts += its_cuts
        dropped = _dropped_by_axis(call, cuts, sizes)
        if dropped is not None and any(map(any, dropped)) and _is_private(call.node, crops):
            yield tuple(crops), dropped


def _if_movable(site: CroppedSite, effects: Effects) -> CroppedSite | None:
    last = site.crops[-1]
    return None if effects.changes_mode(site.node, last) or _relies_on_copy(last, effects) else site


def _relies_on_copy(crop: fx.Node, effects: Effects) -> bool:
    """Whether a user copies the crop but would alias a whole output, and a write follows."""
    copied = any(op_name(user) in ("contiguous", "reshape", "flatten") for user in crop.users)
    return copied and len(crop.users) > 1 and effects.disturbs(crop, crop, crop)


def _dropped_by_axis(call: Call, cuts: list[AxisSlice], sizes: Sizes) -> list[Pair] | None:
    pairs = []
    for dim in range(-call.rank, 0):
        pair = _dropped(call.node, dim, cuts, sizes)
        if pair is None:
            return None
        pairs.append(pair)
    return pairs


def _next_crop(tensor: fx.Node, call: Call, sizes: Sizes) -> tuple[fx.Node, list[AxisSlice]] | None:
    """The one user of `tensor` and its cuts, if all that it does is to cut spatial axes."""
    users = [user for user in tensor.users if not (size_read(user) or shape_read(user))]
    if len(users) != 1 or users[0].args[:1] != (tensor,):
        return None
    cuts = slices_of(users[0], sizes)
    if cuts is None:
        return None
    rank = sizes.shapes.rank(call.node)
    if isinstance(sizes, RecordedSizes):
        rank = recorded(call.node).dim()
    elif any(cut.dim == call.rank + 1 for cut in cuts):
        rank = call.rank + 2  # only a batch has that axis
    cuts = [cut._replace(dim=from_the_end(cut.dim, rank)) for cut in cuts if not cut.is_full]
    return (users[0], cuts) if all(-call.rank <= cut.dim < 0 for cut in cuts) else None


def slices_of(node: fx.Node, sizes: Sizes) -> list[AxisSlice] | None:
    """The slices that a node takes of its input; None if it does anything else."""
    name, rest = op_name(node), [sizes.value(value) for value in node.args[1:]]
    pad = read_pad(sizes.shapes.root, node)
    if pad:
        amounts: Any = pad.amounts if isinstance(pad.amounts, tuple | list) else [None]
        if pad.mode != "constant" or not all(type(n) is int and n <= 0 for n in amounts):
            return None
        pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=False))
        return [AxisSlice(-1 - index, -left, right or None) for index, (left, right) in pairs]
    if node.target is operator.getitem:
        return _getitem_slices(node.args[1], sizes)
    if node.kwargs or not rest or not isinstance(rest[0], int):
        return None
    if name == "narrow" and len(rest) == 3:
        dim, start, length = rest
        if type(start) is not int or type(length) is not int or length == 0:
            return [AxisSlice(dim, start, Expr("add", (start, length)))]
        return [AxisSlice(dim, start, start + length or None)]  # as in `narrow(dim, -1, 1)`
    if name == "slice":
        dim, start, stop, step = rest + [0, None, None, 1][len(rest) :]
        return [AxisSlice(dim, start, None if is_open_end(stop) else stop)] if step == 1 else None
    return None


def _getitem_slices(index: object, sizes: Sizes) -> list[AxisSlice] | None:
    parts = index if isinstance(index, tuple) else (index,)
    cuts, offset = [], 0
    for position, part in enumerate(parts):
        if part is Ellipsis:
            offset = -len(parts)
        elif isinstance(part, slice) and part.step in (None, 1):
            cuts.append(
                AxisSlice(position + offset, sizes.value(part.start), sizes.value(part.stop))
            )
        else:
            return None
    return cuts


def _dropped(output: fx.Node, dim: int, cuts: list[AxisSlice], sizes: Sizes) -> Pair | None:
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
                back = full - front - length
                found.add((int(case.constant(front)), int(case.constant(back))))
    except Unprovable:
        return None
    return found.pop() if len(found) == 1 else None


def _position(case: Case, index: Size, length: Size) -> Size:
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
