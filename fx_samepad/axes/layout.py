"""The rules for ops that move cells: slices, joins, pads and changes of shape."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..graph.nodes.calls import is_open_end
from ..graph.nodes.dialects import op_name
from ..graph.nodes.uses import data_users, getitem_users
from .passage import (
    DIMS,
    NoPassage,
    Op,
    Passage,
    Reaches,
    Shape,
    WrongRank,
    by_dim,
    each_cell,
    nowhere,
)
from .reach import EACH_CELL, Border, Concatenated, Expanded, Padded, Reach, Reshaped, Sliced

_LONGEST_BORDER = 4096


def along(op: Op, there: Reaches = nowhere) -> Passage:
    """An op for which the order of cells matters on one dim alone, such as `cumsum`."""
    dim = op.dim(op.arguments["dim"])
    return op.passage(blocked=frozenset({dim}), reach=each_cell(but=[dim], there=there))


def cat(op: Op) -> Passage:
    return along(op, lambda dim: Concatenated())


def narrow(op: Op) -> Passage:
    def sliced(dim: int) -> Reach | None:
        start = op.arguments["start"]
        return Sliced(start % op.lengths()[dim]) if type(start) is int else None

    return along(op, sliced)


def split(op: Op) -> Passage:
    return replace(along(op), results=tuple(part for _, part in op.parts()))


def aten_slice(op: Op) -> Passage:
    start, end, step = (op.arguments[name] for name in ("start", "end", "step"))
    return op.passage() if start in (None, 0) and is_open_end(end) and step == 1 else along(op)


def select(op: Op) -> Passage:
    dim = op.dim(op.arguments["dim"])
    return op.reordered([kept for kept in op.dims if kept != dim], blocked=frozenset({dim}))


def unbind(op: Op) -> Passage:
    return replace(select(op), results=tuple(part for _, part in op.parts()))


def getitem(op: Op) -> Passage:
    """`x[...]` with slices, integers and None. A flip passes through the dims that stay whole."""
    given = op.arguments["index"]
    parts = list(given) if isinstance(given, tuple) else [given]
    if not all(type(part) in (slice, int, type(None), type(...)) for part in parts):
        raise NoPassage
    skipped = op.rank - sum(type(part) in (slice, int) for part in parts)
    if skipped < 0 or parts.count(...) > 1:
        raise NoPassage
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * skipped

    dims, cut = iter(op.dims), {}
    order: list[int | None] = []
    for position, part in enumerate(parts):
        dim = None if part is None else next(dims)
        if dim is not None and part != slice(None):
            cut[dim] = position
        if type(part) is not int:
            order.append(dim)

    def sliced(dim: int) -> Reach | None:
        front, (part, *back) = parts[: cut[dim]], parts[cut[dim] :]
        if type(part) is int or fx.Node in map(type, (part.start, part.stop, part.step)):
            return None
        start, _, step = part.indices(op.lengths()[dim])
        return Sliced(start, step, (*front, slice(None), *back))

    return op.reordered(order, blocked=frozenset(cut), reach=each_cell(but=cut, there=sliced))


def unsqueeze(op: Op) -> Passage:
    """`unsqueeze`, or `stack`."""
    dim = op.dim(op.arguments["dim"], added=1)
    order: list[int | None] = list(op.dims)
    order.insert(dim + op.rank + 1, None)
    return op.reordered(order, sizes={dim: len(op.inputs)})


def permute(op: Op) -> Passage:
    order = op.listed("dims")
    if all(type(dim) is int for dim in order) and len(order) != op.rank:
        raise WrongRank
    return op.reordered([op.dim(dim) for dim in order])


def transpose(op: Op) -> Passage:
    first, second = op.dim(op.arguments["dim0"]), op.dim(op.arguments["dim1"])
    swapped = {first: second, second: first}
    return op.reordered([swapped.get(dim, dim) for dim in op.dims])


def movedim(op: Op) -> Passage:
    sources, destinations = (map(op.dim, op.listed(name)) for name in ("source", "destination"))
    moved = dict(zip(destinations, sources, strict=False))
    others = (dim for dim in op.dims if dim not in moved.values())
    return op.reordered([moved[dim] if dim in moved else next(others) for dim in op.dims])


def flip(op: Op) -> Passage:
    def reach(dim: int) -> Reach | None:
        return _border(op, dim) if dim in map(op.dim, op.listed("dims")) else EACH_CELL

    return op.passage(reach=reach)


def expand(op: Op) -> Passage:
    rank = None
    if op.name == "expand" and len(sizes := op.listed("size")) > 1:
        rank = len(sizes)

    def reach(dim: int) -> Reach | None:
        return Expanded() if op.lengths(op.node)[dim] == op.lengths()[dim] else _border(op, dim)

    return op.passage(rank=rank, sizes=dict.fromkeys(DIMS), reach=reach)


def repeat(op: Op) -> Passage:
    """`repeat` or `tile`. Copies of a flipped tensor in a row are the flipped row of copies."""
    after = op.result_shape()

    def reach(dim: int) -> Reach | None:
        return EACH_CELL if after[dim] == op.lengths()[dim] else _border(op, dim)

    return op.passage(rank=len(after), sizes=by_dim(after), reach=reach)


def _border(op: Op, dim: int) -> Reach | None:
    is_slice = op_name(op.inputs[0]) in ("getitem", "narrow")
    return Border() if is_slice and op.lengths(op.node)[dim] <= _LONGEST_BORDER else None


def reshape(op: Op) -> Passage:
    """A change of shape. A flip passes through the last dims, if it keeps their sizes."""
    before, after = op.shape_of(op.inputs[0]), op.shape_of(op.node)
    if before is None or after is None:
        raise NoPassage
    if round_trip := _weight_standardization(op, before, after):
        return round_trip
    kept = 0
    while kept < min(len(before), len(after)) and before[-1 - kept] == after[-1 - kept]:
        kept += 1
    blocked = frozenset(range(-len(before), -kept))
    moves = {dim: dim for dim in range(-kept, 0)}
    return op.passage(
        rank=len(after), blocked=blocked, moves=moves, reach=functools.partial(_reshape_reach, op)
    )


def _reshape_reach(op: Op, dim: int) -> Reach | None:
    """The reach of a reshape: a dim goes on as the one with as many cells in front of it.

    It may take in the dims behind it, or give cells to them: (n, 2) -> (2n), or (n) -> (n/3, 3).
    """
    before, after = op.lengths(), op.lengths(op.node)
    arguments = (*op.node.args, *op.node.kwargs.values())
    if before[dim] < 2 or any(isinstance(each, torch.dtype) for each in arguments):
        return None
    for new in range(-len(after), 0):
        if after[new] > 1 and math.prod(after[:new]) == math.prod(before[:dim]):
            periods = math.gcd(before[dim], after[new])
            if periods > 1:
                return Reshaped(before[dim] // periods, after[new] // periods, dim=new)
    return None


def _weight_standardization(op: Op, before: Shape, rows: Shape) -> Passage | None:
    """Weight standardisation: `batch_norm(w.reshape(1, n, -1)).reshape_as(w)`.

    A flip within a row only changes the order of the cells that the norm treats alike.
    """
    norm = _only_user(op.node)
    if len(rows) != 3 or norm is None or "batch_norm" not in op_name(norm):
        return None
    inner = [norm]
    if parts := getitem_users(norm):
        inner += [part for position, part in parts if position == 0]
    back = _only_user(inner[-1])
    if back is None or op_name(back) not in ("view", "reshape", "view_as", "reshape_as"):
        return None
    sizes: list[Any] = [*before, rows[-1]]
    if op.shape_of(back) != before or not all(type(size) is int and size for size in sizes):
        return None
    *whole, row = sizes
    blocked = frozenset(dim for dim in op.dims if row % math.prod(whole[dim:]))
    return op.passage(results=(back,), blocked=blocked, inner=(*inner, back))


def _only_user(node: fx.Node) -> fx.Node | None:
    users = data_users(node)
    is_alone = len(users) == 1 and users[0].args[:1] == (node,) and node not in users[0].args[1:]
    return users[0] if is_alone else None


def pad(op: Op) -> Passage:
    """A pad that no op takes in. A flip passes through the dims that it pads evenly."""
    amounts = op.arguments.get("pad", op.arguments.get("padding"))
    if not isinstance(amounts, tuple | list) or len(amounts) % 2:
        raise NoPassage
    pairs = {-1 - number: amounts[2 * number :][:2] for number in range(len(amounts) // 2)}
    blocked = frozenset(dim for dim, (left, right) in pairs.items() if left != right)

    def padded(dim: int) -> Reach | None:
        (before, after), mode = pairs[dim], op.arguments.get("mode", "constant")
        if type(before) is not int or type(after) is not int:
            return None
        if before == after == 0:
            return EACH_CELL
        length = op.lengths()[dim]
        least = -length + 1 if mode == "constant" else 0
        most = {"reflect": length - 1, "circular": length}.get(mode, math.inf)
        is_usual = least <= min(before, 0) + min(after, 0) and max(before, after) <= most
        return Padded(before, after, mode) if is_usual else None

    reach = each_cell(but=pairs, there=padded)
    return op.passage(blocked=blocked, sizes=dict.fromkeys(pairs), reach=reach)
