"""The planner: the cheapest way to run a pad table, from integers alone.

It plans for equal outputs, not equal pads. The output depends only on the left pad and on the
number of windows, so the right pad may move within one stride.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .expr import Var
from .geometry import NO_PAD, AxisPad, PadTable, Pair, Window, own_sizes
from .ops import CroppedOp, PaddedOp, WindowOp
from .periodic import Periodic


class Outcome(enum.Enum):
    """What a site becomes. A plan gives one of the first five."""

    SYMMETRIC = "symmetric"
    CEIL_MODE = "ceil_mode"
    CROP = "crop"
    CONSTANT_PAD = "constant pad"
    VARYING_PAD = "size-dependent pad"
    UNCHANGED = "unchanged"
    ONNX_PADS = "ONNX pads"
    ONNX_AUTO_PAD = "ONNX auto_pad"
    FLIP = "flip"


class Crop(NamedTuple):
    """Outputs to drop. Where `back` is None it varies, and `(n + reach) // stride` are kept."""

    front: int
    back: int | None
    reach: int = 0


@dataclass(frozen=True)
class Plan:
    """Pad by `outer`, run the op with padding `inner`, then drop `crops` from its output.

    It has two backends: `nn/ops.py` runs it, and `graph/emitting/emit.py` writes it into a graph.
    """

    inner: tuple[int, ...]
    outer: PadTable
    ceil_mode: bool = False
    crops: tuple[Crop, ...] = ()
    output_padding: tuple[int, ...] = ()  # of a transposed convolution

    @property
    def outcome(self) -> Outcome:
        if self.crops:
            return Outcome.CROP
        if self.outer.is_empty:
            return Outcome.CEIL_MODE if self.ceil_mode else Outcome.SYMMETRIC
        return Outcome.CONSTANT_PAD if self.outer.is_constant else Outcome.VARYING_PAD


class _PadRange(NamedTuple):
    """At one residue: the pads as given, and the right pads that give the same windows."""

    left: int
    right: int
    least: int
    most: int
    snug: int  # the right pad that the last window ends on; it may be negative


def make_plan(
    op: WindowOp, sizes: Mapping[Var, int] | None = None, *, ceil_mode: bool = False
) -> Plan:
    """Plan an op: symmetric padding, else the smallest constant pad, else a size-dependent one.

    `sizes` holds those of the input's own sizes that are known, up to the stride.
    """
    if isinstance(op, CroppedOp):
        return _plan_transposed(op)
    needs = _needs(op, sizes or {})
    axes = tuple(map(_most_even_pads, needs))
    limits = _limits(op)
    inner = tuple(map(_shared_by_both_sides, axes, limits))
    outer = op.table.with_axes(map(_without, axes, inner))
    if outer.is_empty:
        return Plan(inner, outer)
    lefts = _fixed_lefts(needs)
    if ceil_mode and op.clips and lefts is not None and not _needs_whole_window(op):
        fits = map(_ceil_mode_fits, needs, op.windows, lefts, limits)
        if all(fits):
            return Plan(lefts, _unpadded(op), ceil_mode=True)
    if op.fold == "whole":
        return Plan((0,) * len(axes), op.table.with_axes(axes))
    return Plan(inner, outer)


def _shared_by_both_sides(axis: AxisPad, limit: int) -> int:
    smallest = min(map(min, axis.values))
    return max(0, min(limit, smallest))


def _plan_transposed(op: CroppedOp) -> Plan:
    """Plan a crop as `padding`, with `output_padding` to give some of the right end back."""
    paddings, given_back, crops = [], [], []
    for axis, window in zip(op.table.axes, op.windows, strict=True):
        ((left, right),) = axis.values
        # torch would give back up to the dilation too, but onnxruntime stays below the stride.
        padding = min(left, max(right + window.stride - 1, 0))
        padding = 0 if op.fold == "none" else padding
        paddings.append(padding)
        given_back.append(max(padding - right, 0))
        crops.append(Crop(left - padding, max(right - padding, 0)))
    if not any(crop.front or crop.back for crop in crops):
        crops = []
    return Plan(tuple(paddings), _unpadded(op), False, tuple(crops), tuple(given_back))


def plan_crop(op: PaddedOp, sizes: Mapping[Var, int] | None = None) -> Plan | None:
    """Over-pad inside the op and crop its output; None where the op cannot pad that far."""
    needs = _needs(op, sizes or {})
    lefts = _fixed_lefts(needs)
    if lefts is None or op.table.mode != "constant":
        return None
    inner, crops = [], []
    for need, window, left, limit in zip(needs, op.windows, lefts, _limits(op), strict=True):
        stride = window.stride
        front = max(0, -((left - max(n.snug for n in need.values)) // stride))
        backs = {(left + front * stride - n.snug) // stride for n in need.values}
        if front == 0 and len(backs) > 1 and 0 in backs:
            # A slice that is whole at some sizes only is contiguous at those, and compilers guard
            # on that. One more window at each end makes it a true slice at every size.
            front, backs = 1, {back + 1 for back in backs}
        padding = left + front * stride
        tidy = _most_even_pads(need)
        if padding > limit or (len(backs) > 1 and not tidy.is_constant):
            return None
        inner.append(padding)
        reach = sum(tidy.values[0]) - window.extent + stride
        crops.append(Crop(front, backs.pop()) if len(backs) == 1 else Crop(front, None, reach))
    return Plan(tuple(inner), _unpadded(op), crops=tuple(crops))


def shortest_sizes(op: PaddedOp) -> dict[Var, int]:
    """On each axis, the size from which on no input is too short for the pads and one window."""
    axes = zip(op.table.axes, op.windows, own_sizes(len(op.windows)), strict=True)
    return {size: _shortest_size(axis, window, size) for axis, window, size in axes}


def _shortest_size(axis: AxisPad, window: Window, size: Var) -> int:
    def needed(pairs: Sequence[Pair]) -> int:
        return max(max(window.extent - sum(pair), -min(pair), 1) for pair in pairs)

    shortest = needed(axis.values)
    if axis.variables == (size,):  # a short size may get the longer pad, as it does with "same"
        while shortest > 1 and needed([axis.at({size: shortest - 1})]) < shortest:
            shortest -= 1
    return shortest


def takes_every_input(op: PaddedOp, sizes: Mapping[Var, int]) -> bool:
    """Whether the op can meet no input that is too short.

    A size in `sizes` is exact or a remainder, so no input is shorter than that.
    """
    for (size, shortest), window in zip(shortest_sizes(op).items(), op.windows, strict=True):
        if ((sizes[size] or window.stride) if size in sizes else 1) < shortest:
            return False
    return True


def without_ceil_mode(op: PaddedOp, own_padding: Sequence[int]) -> PadTable | None:
    """The table that gives without `ceil_mode` what the op's gives with it, if one does."""
    axes = []
    sizes = own_sizes(len(op.windows))
    for axis, window, size, own in zip(op.table.axes, op.windows, sizes, own_padding, strict=True):
        grown = _with_last_window(axis, window, size, own)
        # Past a crop the added window reads nothing, but a longer pad would bring cells back.
        changes = axis.combine(grown, lambda old, new: old != new and (old[1] < 0 or not op.clips))
        if any(changes.values):
            return None
        axes.append(grown)
    return op.table.with_axes(axes)


def same_windows(op: PaddedOp, other: PadTable, sizes: Mapping[Var, int] | None = None) -> bool:
    """Whether `other` puts the same windows over the input as the op's table.

    That is at every size, except on the axes that `sizes` fixes.
    """
    known = sizes or {}
    axes = [a.constant(a.at(known)) if known.keys() >= set(a.variables) else a for a in other.axes]
    ours = _needs(op, known)
    theirs = _needs(replace(op, table=other.with_axes(axes)), known)
    return all(
        all(a.combine(b, lambda x, y: (x.left, x.snug) == (y.left, y.snug)).values)
        for a, b in zip(ours, theirs, strict=True)
    )


def simplified(op: PaddedOp, dims: Collection[int], sizes: Mapping[Var, int]) -> PaddedOp:
    """The op with the most even pads along `dims` that give its windows at the known `sizes`."""
    axes, needs = list(op.table.axes), _needs(op, sizes)
    for dim in dims:
        axes[dim] = _most_even_pads(needs[dim])
    return replace(op, table=op.table.with_axes(axes))


def snug_pads(op: PaddedOp, sizes: Mapping[Var, int]) -> list[AxisPad]:
    """The op's pads, with each right side just as long as the last window needs."""
    return [need.map(lambda n: (n.left, n.snug)) for need in _needs(op, sizes)]


def _with_last_window(axis: AxisPad, window: Window, size: Var, own: int) -> AxisPad:
    def pads(sizes: Mapping[Var, int]) -> Pair:
        left, right = axis.at(sizes)
        spare = (sizes[size] + left + right - window.extent) % window.stride
        return left, right + _ceil_mode_overhang(window, spare, own)

    return Periodic.build([*axis.cycles, (size, window.stride)], pads)


def _ceil_mode_overhang(window: Window, spare: int, own: int) -> int:
    """How far `ceil_mode`'s extra window passes the end; 0 if it would start in the padding."""
    overhang = window.stride - spare
    return overhang if spare and overhang + own < window.extent else 0


def _ceil_mode_fits(need: Periodic[_PadRange], window: Window, left: int, limit: int) -> bool:
    """Whether padding by `left` under `ceil_mode` gives the needed windows at every size."""
    for at_residue in need.values:
        spare = left - at_residue.snug
        overhang = _ceil_mode_overhang(window, spare % window.stride, left)
        # Before opset 22, ONNX keeps the last window where torch drops it.
        is_dropped = spare % window.stride and not overhang
        if is_dropped or not 0 <= spare + overhang < window.stride:
            return False
    return left <= limit


def _needs(op: PaddedOp, known: Mapping[Var, int]) -> list[Periodic[_PadRange]]:
    axes = zip(op.table.axes, op.windows, own_sizes(len(op.windows)), strict=True)
    return [_need(axis, window, size, op.table.mode, known) for axis, window, size in axes]


def _need(
    axis: AxisPad, window: Window, size: Var, mode: str, known: Mapping[Var, int]
) -> Periodic[_PadRange]:
    def at(sizes: Mapping[Var, int]) -> _PadRange:
        left, right = axis.at(sizes)
        length = sizes[size] if size in sizes else known[size]
        snug = right - (length + left + right - window.extent) % window.stride
        least, most = max(snug, min(right, 0)), snug + window.stride - 1
        if mode != "constant" and min(left, right) < 0:
            least = most = right  # these modes may read what the other side crops
        elif mode in ("reflect", "circular"):
            most = min(most, max(left, right))  # a longer pad would reject short inputs
        return _PadRange(left, right, least, most, snug)

    free = size in axis.variables or size not in known
    return Periodic.build([*axis.cycles, *([(size, window.stride)] if free else [])], at)


def _most_even_pads(need: Periodic[_PadRange]) -> AxisPad:
    """Pads with one total at every size if that is possible, and as even as they can be."""
    least = max(n.left + n.least for n in need.values)
    most = min(n.left + n.most for n in need.values)
    if least > most:
        return need.map(lambda n: (n.left, n.right))
    total = min(max(2 * need.values[0].left, least), most)
    return need.map(lambda n: (n.left, total - n.left))


def _fixed_lefts(needs: Sequence[Periodic[_PadRange]]) -> tuple[int, ...] | None:
    lefts = [{n.left for n in need.values} for need in needs]
    if any(len(left) > 1 or min(left) < 0 for left in lefts):
        return None
    return tuple(min(left) for left in lefts)


def _needs_whole_window(op: PaddedOp) -> bool:
    """Whether the op rejects an input smaller than its kernel, as avg_pool3d does."""
    return op.kind.unpadded_rank == len(op.windows)


def _limits(op: PaddedOp) -> list[int]:
    """The most padding that the op takes on each axis."""
    if op.fold == "none" or op.risks_wrong_gradient or _needs_whole_window(op):
        return [0] * len(op.windows)
    return [op.kind.most_padding(window) for window in op.windows]


def _without(axis: AxisPad, inner: int) -> AxisPad:
    return axis.map(lambda pair: (pair[0] - inner, pair[1] - inner))


def _unpadded(op: WindowOp) -> PadTable:
    return op.table.with_axes([NO_PAD] * len(op.windows))
