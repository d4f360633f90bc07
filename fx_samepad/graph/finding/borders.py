"""One operand of a `cat`, read as what a pad would put on that side of another operand."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import SymInt, Tensor, fx

from ...core.expr import Size
from ..nodes.dialects import bind, op_name, recorded
from ..nodes.effects import is_library_call
from ..sizes.arithmetic import Sizes, from_the_end
from ..sizes.recorded import RecordedSizes
from .crops import AxisSlice, slices_of

_FILLS = {"zeros": 0.0, "ones": 1.0, "full": None}  # `full` is given its own
_REPEATS = ("repeat", "tile", "expand")
_COPIES = ("clone", "contiguous")
_CASTS = ("to", "type_as")

TOO_SHORT = "on a short input its slice is shorter, where F.pad would raise"
OTHER_DTYPE = "its border may have another dtype than its input"


@dataclass(frozen=True)
class Border:
    mode: str
    cells: Size  # a number or a node
    nodes: tuple[fx.Node, ...]  # the ops that make it
    fill: float = 0.0
    is_contiguous: bool = False  # whatever the input's memory format, and so is the `cat` then
    obstacle: str = ""  # why `F.pad` may give something else


class _Picked(NamedTuple):
    """One cell of `tensor` that is taken by its index, and gets its axis back."""

    cut: AxisSlice
    nodes: tuple[fx.Node, ...]
    tensor: fx.Node


class BorderReader:
    """Reads borders of `unpadded` along `dim`, which counts from the end if `rank` is known."""

    def __init__(self, sizes: Sizes, unpadded: fx.Node, dim: int, rank: int | None) -> None:
        self._sizes, self._unpadded, self._dim, self._rank = sizes, unpadded, dim, rank

    def read(self, node: fx.Node, in_front: bool) -> Border | None:
        name = op_name(node)
        if not is_library_call(node):
            return None
        if _stem(name) in _FILLS:
            return self._constant(node)
        if not node.args or not isinstance(node.args[0], fx.Node):
            return None
        if name == "flip":
            return self._reflection(node, in_front)
        if name not in (*_REPEATS, *_COPIES, *_CASTS, "repeat_interleave"):
            return self._slice(node, in_front)
        inner = self.read(node.args[0], in_front)
        if inner is None:
            return None
        border = replace(inner, nodes=(node, *inner.nodes))
        if name in _COPIES:
            return replace(border, is_contiguous=inner.is_contiguous or name == "contiguous")
        return self._cast(node, border) if name in _CASTS else self._repeated(node, border)

    def _constant(self, node: fx.Node) -> Border | None:
        name = op_name(node)
        operands = list(node.args[1:] if name.startswith("new_") else node.args)
        fill: Any = _FILLS[_stem(name)]
        if fill is None:
            fill = node.kwargs["fill_value"] if "fill_value" in node.kwargs else operands.pop()
        if type(fill) not in (int, float):
            return None
        border = Border("constant", None, (node,), float(fill), is_contiguous=True)
        if name.endswith("_like"):
            border = self._shaped_like(node, border)
        elif isinstance(known := self._sizes.of(node, self._dim), int):
            border = replace(border, cells=known)
        else:
            border = replace(border, cells=self._entry(_numbers(operands)))
        if border.cells is None:
            return None
        return border if self._has_own_dtype(node) else replace(border, obstacle=OTHER_DTYPE)

    def _shaped_like(self, node: fx.Node, border: Border) -> Border:
        model: Any = node.args[0] if node.args else None
        found = self._cut(model) if isinstance(model, fx.Node) else None
        if found is None:
            return border
        (_, start, stop), nodes = found
        cells = stop if start == 0 else -start if stop is None else None
        if cells is None or cells <= 0:
            return border
        obstacle = self._obstacle_if_short(model, cells, needed=cells)
        return Border("constant", cells, (node, *nodes), border.fill, obstacle=obstacle)

    def _has_own_dtype(self, factory: fx.Node) -> bool:
        if isinstance(self._sizes, RecordedSizes):
            return bool(recorded(factory).dtype == recorded(self._unpadded).dtype)
        if "dtype" in factory.kwargs:
            return self._is_own(factory.kwargs["dtype"], "dtype")
        takes_after = op_name(factory) not in _FILLS
        model: Any = factory.args[0] if takes_after and factory.args else None
        return isinstance(model, fx.Node) and (model is self._unpadded or bool(self._cut(model)))

    def _is_own(self, value: object, attribute: str) -> bool:
        is_read = isinstance(value, fx.Node) and value.target is getattr
        return is_read and value.args == (self._unpadded, attribute)  # type: ignore[attr-defined]

    def _cast(self, node: fx.Node, border: Border) -> Border | None:
        """A border of zeros after a cast. Only zeros are the same in every dtype."""
        if (border.mode, border.fill) != ("constant", 0.0):
            return None
        given = [*node.args[1:], *node.kwargs.values()]
        if isinstance(self._sizes, RecordedSizes):
            is_own = self._has_own_dtype(node)
        elif all(self._is_own(value, "device") for value in given):
            return border
        else:
            is_own = any(value is self._unpadded or self._is_own(value, "dtype") for value in given)
        if not is_own:
            return replace(border, obstacle=OTHER_DTYPE)
        return replace(border, obstacle="") if border.obstacle == OTHER_DTYPE else border

    def _repeated(self, node: fx.Node, border: Border) -> Border | None:
        """A border of one cell, repeated. The `cat` would raise if other axes changed."""
        if border.cells != 1 or border.mode not in ("constant", "replicate"):
            return None
        name = op_name(node)
        if name == "repeat_interleave":
            given = bind(node, {"input": None, "repeats": None, "dim": None})
            is_plain = type(given["repeats"]) is int and self._is_axis(given["dim"])
            cells = given["repeats"] if is_plain else None
        else:
            cells = self._entry(_numbers(node.args[1:]))
        if name == "expand" and cells == -1:
            cells = 1
        if cells is None or (name == "expand" and isinstance(cells, fx.Node)):  # it may be -1
            return None
        return replace(border, cells=cells, is_contiguous=border.is_contiguous or name != "expand")

    def _slice(self, node: fx.Node, in_front: bool) -> Border | None:
        """A slice as a border. In front, `:1` replicates, `1:2` reflects and `-2:` wraps."""
        found = self._cut(node)
        if found is None:
            return None
        (_, start, stop), nodes = found
        if (start, stop) == ((0, 1) if in_front else (-1, None)):
            return Border("replicate", 1, nodes)
        if (start, stop) == ((1, 2) if in_front else (-2, -1)):
            return self._reflection(node, in_front)
        from_the_far_end = (stop is None and start < 0) if in_front else start == 0
        cells = -start if in_front else stop
        if not from_the_far_end or cells <= 0:
            return None
        obstacle = self._obstacle_if_short(node, cells, needed=cells)
        return Border("circular", cells, nodes, obstacle=obstacle)

    def _reflection(self, node: fx.Node, in_front: bool) -> Border | None:
        """A flip of a slice, or a slice of one cell, as a reflected border."""
        part: Any = node
        if op_name(node) == "flip":
            dims = _numbers(node.args[1:] or [node.kwargs.get("dims")])
            if len(dims) != 1 or not self._is_axis(dims[0]):
                return None
            part = node.args[0]
        found = self._cut(part)
        if found is None:
            return None
        (_, start, stop), nodes = found
        skips_the_edge = start == 1 if in_front else (stop == -1 and start < 0)
        if stop is None or not skips_the_edge or stop <= start:
            return None
        cells = stop - start
        obstacle = self._obstacle_if_short(part, cells, needed=cells + 1)
        return Border("reflect", cells, (node, *nodes), obstacle=obstacle)

    def _obstacle_if_short(self, part: fx.Node, cells: int, needed: int) -> str:
        """An obstacle, unless `part` is sure to have `cells`. `x[..., -2:]` needs a length of 2."""
        if needed == 1:
            return ""
        at_one = _size_at_one(self._unpadded, self._dim)
        is_sure = self._sizes.of(part, self._dim) == cells and (at_one is None or at_one >= needed)
        return "" if is_sure else TOO_SHORT

    def _cut(self, node: fx.Node) -> tuple[AxisSlice, tuple[fx.Node, ...]] | None:
        """The one constant cut by which `node` is taken from the tensor, and the ops that do it."""
        cuts: list[AxisSlice] = []
        nodes: list[fx.Node] = []
        while node is not self._unpadded:
            if picked := self._picked_cell(node):
                cuts.append(picked.cut)
                nodes += picked.nodes
                node = picked.tensor
                continue
            its_cuts = slices_of(node, self._sizes) if node.args else None
            if its_cuts is None or not isinstance(node.args[0], fx.Node):
                return None
            cuts += [cut for cut in its_cuts if not cut.is_full]
            nodes.append(node)
            node = node.args[0]
        if len(cuts) != 1 or not self._is_axis(cuts[0].dim):
            return None
        cut = cuts[0]._replace(start=cuts[0].start or 0)
        is_constant = type(cut.start) is int and isinstance(cut.stop, int | None)
        return (cut, tuple(nodes)) if is_constant else None

    def _picked_cell(self, node: fx.Node) -> _Picked | None:
        """Read `x[..., i].unsqueeze(-1)` or `x[..., i, None]` as a slice."""
        nodes, is_unsqueezed = [node], op_name(node) == "unsqueeze"
        if is_unsqueezed:
            given = bind(node, {"input": None, "dim": None})
            if not (self._is_axis(given["dim"]) and isinstance(given["input"], fx.Node)):
                return None
            nodes.append(given["input"])
        pick = nodes[-1]
        if pick.target is operator.getitem:
            tensor, index = pick.args
            dim, cell = _indexed_cell(index, gets_axis_back=not is_unsqueezed)
        elif is_unsqueezed and op_name(pick) == "select":
            given = bind(pick, {"input": None, "dim": None, "index": None})
            tensor, dim, cell = given["input"], given["dim"], given["index"]
        else:
            return None
        is_plain = type(cell) is int and all(map(is_library_call, nodes))
        if not (is_plain and isinstance(tensor, fx.Node) and self._is_axis(dim)):
            return None
        return _Picked(AxisSlice(dim, cell, cell + 1 or None), tuple(nodes), tensor)

    def _is_axis(self, dim: object) -> bool:
        return type(dim) is int and from_the_end(dim, self._rank) == self._dim

    def _entry(self, numbers: tuple[Any, ...]) -> Size:
        """The number for this axis. In `repeat(1, 1, 2)` that is 2 if it is the last axis."""
        return numbers[self._dim] if -len(numbers) <= self._dim < 0 else None


def spelled_ranks(part: fx.Node) -> Iterator[int]:
    """The rank of a border, wherever its ops spell out a number for each axis."""
    node: Any = part
    while isinstance(node, fx.Node) and is_library_call(node) and node.args:
        name = op_name(node)
        if is_factory(node) or name in ("repeat", "expand"):
            operands: Any = node.args if name in _FILLS else node.args[1:]
            if isinstance(operands[0] if operands else None, tuple | list):
                yield len(operands[0])
            elif len(operands) > 1 and _stem(name) != "full":
                yield len(operands)
        node = node.args[0] if name in (*_COPIES, *_CASTS) else None


def is_factory(node: fx.Node) -> bool:
    """Whether it fills a shape that is spelled out, as `zeros` does and `zeros_like` does not."""
    return op_name(node).removeprefix("new_") in _FILLS and is_library_call(node)


def is_contiguous(tensor: fx.Node) -> bool:
    value = recorded(tensor)
    return isinstance(value, Tensor) and bool(value.stride(-1) == 1)


def _size_at_one(tensor: fx.Node, dim: int) -> int | None:
    """A size when open sizes are 1. Export assumes 2 or more, yet runs the program at 1."""
    value = recorded(tensor)
    size = value.shape[dim] if isinstance(value, Tensor) else None
    if not isinstance(size, SymInt):
        return None
    term, ranges = size.node.expr, size.node.shape_env.var_to_range
    least = {symbol: ranges[symbol].lower for symbol in term.free_symbols}
    if all(bound > 2 for bound in least.values()):
        return None
    return int(term.subs({symbol: bound if bound > 2 else 1 for symbol, bound in least.items()}))


def _indexed_cell(index: object, gets_axis_back: bool) -> tuple[Any, Any]:
    """The axis and the entry, if `index` takes all of each other axis. Otherwise None for both."""
    parts = list(index) if isinstance(index, tuple) else [index]
    picks = [at for at, part in enumerate(parts) if part not in (Ellipsis, slice(None))]
    if gets_axis_back:
        if len(picks) != 2 or parts[picks[0] + 1] is not None:
            return None, None
        del parts[picks.pop()]
    if len(picks) != 1:
        return None, None
    (at,) = picks
    return at - len(parts) if Ellipsis in parts[:at] else at, parts[at]


def _stem(name: str) -> str:
    return name.removeprefix("new_").removesuffix("_like")


def _numbers(operands: Any) -> tuple[Any, ...]:
    """The numbers of `f(a, b)` and `f([a, b])`, or the last of `f(x.shape[:-1] + (b,))`."""
    if len(operands) != 1:
        return tuple(operands)
    (only,) = operands
    if isinstance(only, fx.Node):
        only = only.args[1] if only.target is operator.add else ()
        return tuple(only) if isinstance(only, tuple) else ()
    return tuple(only) if isinstance(only, tuple | list) else (only,)
