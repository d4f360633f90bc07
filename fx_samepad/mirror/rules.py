"""How a flip passes through each kind of op. `table` says which ops are of which kind.

A rule is asked about one rank of the op's first operand, since `dim=1` is the channels of a batch
but a spatial axis of one image. All dims here are negative.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch.nn.functional as F
from torch import fx

from ..graph.dialects import op_name
from ..graph.leaves import Settings
from .uses import data_users, first_part, parts_of

# Each size is an integer, or else a value that equals another only if the two sizes always do.
Shape = tuple[Hashable, ...]

DIMS = range(-7, 0)  # all that a flip can come to lie on
_ENDLESS = 2**62  # ATen writes an open end as a huge number


class BlocksFlip(Exception):
    """No flip passes through this call."""


class WrongRank(Exception):
    """torch rejects this call at this rank, so the operand has another."""


@dataclass(frozen=True)
class Passage:
    """Flip a dim of all `operands` that is not `blocked`, and the `results` flip `after` it."""

    operands: tuple[fx.Node, ...]
    results: tuple[fx.Node, ...]
    rank: int | None  # of the results; None if it is the operand's or more
    blocked: frozenset[int] = frozenset()
    moves: Mapping[int, int] | None = None  # None if no dim moves. One that is left out is gone
    sizes: Mapping[int, object] = field(default_factory=dict)  # those that the op sets or changes
    growth: float = 1.0  # by which it multiplies the number of positions
    inner: tuple[fx.Node, ...] = ()  # the nodes between the op and its results
    per_channel: bool = False  # it has parameters for dim 1

    def after(self, dim: int | None) -> int | None:
        return dim if self.moves is None or dim is None else self.moves.get(dim)


@dataclass(frozen=True)
class Op:
    """One call, with its arguments by name whatever the dialect."""

    node: fx.Node
    name: str
    arguments: Settings
    rank: int
    shape_of: Callable[[fx.Node], Shape | None]

    @property
    def inputs(self) -> tuple[fx.Node, ...]:
        given = self.arguments["input"]
        tensors = tuple(given) if isinstance(given, tuple | list) else (given,)
        if not tensors or not all(isinstance(tensor, fx.Node) for tensor in tensors):
            raise BlocksFlip
        return tensors

    @property
    def dims(self) -> range:
        return range(-self.rank, 0)

    def dim(self, value: object, added: int = 0) -> int:
        """`added` is the number of dims that the op adds before it counts."""
        rank = self.rank + added
        if type(value) is not int or rank == 0:
            raise BlocksFlip
        if not -rank <= value < rank:
            raise WrongRank
        return value % rank - rank

    def listed(self, name: str) -> list[Any]:
        """An argument that may be one number, a list, or numbers that are passed one by one."""
        if self.node.op == "call_method" and self.name in ("permute", "expand"):
            spread = self.node.args[1:]
            if len(spread) > 1:
                return list(spread)
        value = self.arguments[name]
        return list(value) if isinstance(value, tuple | list) else [value]

    def passage(self, **changes: Any) -> Passage:
        return replace(Passage(self.inputs, (self.node,), self.rank), **changes)

    def reordered(self, order: Sequence[int | None], **changes: Any) -> Passage:
        """`order` has the operand's dim for each dim of the result, and None for a new one."""
        numbered = list(enumerate(order, -len(order)))
        moves = {old: new for new, old in numbered if old is not None}
        added = {new: 1 for new, old in numbered if old is None}
        sizes = added | changes.pop("sizes", {})
        return self.passage(rank=len(order), moves=moves, sizes=sizes, **changes)


Rule = Callable[[Op], Passage]


def pointwise(op: Op) -> Passage:
    """All operands are broadcast against each other."""
    if op.name == "where" and len(op.node.args) + len(op.node.kwargs) < 3:  # it gives indices
        raise BlocksFlip
    return Passage(tuple(op.node.all_input_nodes), (op.node,), op.rank)


def orderless(op: Op) -> Passage:
    """It has one operand, and treats the cells of any dim alike, as a cast or a softmax does."""
    return op.passage()


def dropout(op: Op) -> Passage:
    """A random mask would fall on other cells. A module may be put into training at any time."""
    is_off = op.node.op != "call_module" and op.arguments["training"] is False
    if not (is_off or op.arguments["p"] == 0):
        raise BlocksFlip
    return op.passage()


def per_channel(op: Op) -> Passage:
    """Dims 0 and 1 are the batch and the channels, and the others are treated alike."""
    blocked = frozenset(op.dims[:2])
    return op.passage(blocked=blocked, per_channel=True)


def per_channel_with_statistics(op: Op) -> Passage:
    """ATen's norms also return statistics, which have no spatial dims."""
    results = tuple(part for index, part in _parts(op) if index == 0)
    return replace(per_channel(op), results=results)


def per_instance(op: Op) -> Passage:
    """torch's instance norm modules count their dims from the end."""
    return op.passage(blocked=frozenset(op.dims[: -_spatial_rank(op)]))


def linear(op: Op) -> Passage:
    """The function also takes a vector for a weight, and a bias with more dims than one."""
    if op.node.op != "call_module":
        for name, rank in (("weight", 2), ("bias", 1)):
            tensor = op.arguments[name]
            if tensor is not None and len(op.shape_of(tensor) or ()) != rank:
                raise BlocksFlip
    return op.passage(blocked=frozenset({-1}))


def on_last_dims(op: Op) -> Passage:
    """A norm with parameters for its last dims."""
    shape = op.arguments["normalized_shape"]
    if not isinstance(shape, tuple | list):
        raise BlocksFlip
    blocked = frozenset(range(-len(shape), 0))
    if op.name == "native_layer_norm":
        return op.passage(blocked=blocked, results=_first_part(op))
    return op.passage(blocked=blocked)


def along(op: Op) -> Passage:
    """The order of cells matters on one dim alone, as in `cat`."""
    return op.passage(blocked=frozenset({op.dim(op.arguments["dim"])}))


def split(op: Op) -> Passage:
    return replace(along(op), results=tuple(part for _, part in _parts(op)))


def aten_slice(op: Op) -> Passage:
    start, end, step = (op.arguments[name] for name in ("start", "end", "step"))
    reaches_end = end is None or (type(end) is int and end >= _ENDLESS)
    return op.passage() if start in (None, 0) and reaches_end and step == 1 else along(op)


def select(op: Op) -> Passage:
    dim = op.dim(op.arguments["dim"])
    return op.reordered([kept for kept in op.dims if kept != dim], blocked=frozenset({dim}))


def index(op: Op) -> Passage:
    """`x[...]` with slices, integers and None. A flip passes through the dims that stay whole."""
    given = op.arguments["index"]
    parts = list(given) if isinstance(given, tuple) else [given]
    if not all(type(part) in (slice, int, type(None), type(...)) for part in parts):
        raise BlocksFlip
    skipped = op.rank - sum(type(part) in (slice, int) for part in parts)
    if skipped < 0 or parts.count(...) > 1:
        raise BlocksFlip
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * skipped

    dims, blocked = iter(op.dims), set()
    order: list[int | None] = []
    for part in parts:
        dim = None if part is None else next(dims)
        if dim is not None and part != slice(None):
            blocked.add(dim)
        if type(part) is not int:
            order.append(dim)
    return op.reordered(order, blocked=frozenset(blocked))


def new_dim(op: Op) -> Passage:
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


def expand(op: Op) -> Passage:
    rank = None
    if op.name == "expand" and len(sizes := op.listed("size")) > 1:
        rank = len(sizes)
    return op.passage(rank=rank, sizes=dict.fromkeys(DIMS))


def reshape(op: Op) -> Passage:
    """A flip passes through the last dims, if the op is known to keep their sizes."""
    before, after = op.shape_of(op.inputs[0]), op.shape_of(op.node)
    if before is None or after is None:
        raise BlocksFlip
    if round_trip := _standardised(op, before, after):
        return round_trip
    kept = 0
    while kept < min(len(before), len(after)) and before[-1 - kept] == after[-1 - kept]:
        kept += 1
    blocked = frozenset(range(-len(before), -kept))
    moves = {dim: dim for dim in range(-kept, 0)}
    return op.passage(rank=len(after), blocked=blocked, moves=moves)


def _standardised(op: Op, before: Shape, rows: Shape) -> Passage | None:
    """Weight standardisation: `batch_norm(w.reshape(1, n, -1)).reshape_as(w)`.

    A flip within a row only changes the order of the cells that the norm treats alike.
    """
    norm = _only_user(op.node)
    if len(rows) != 3 or norm is None or "batch_norm" not in op_name(norm):
        return None
    inner = [norm]
    if parts := parts_of(norm):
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


def reduce(op: Op) -> Passage:
    """A sum, a mean or the like over whole dims."""
    if isinstance(op.arguments["dim"], bool):  # `x.std(False)` says whether it is unbiased
        raise BlocksFlip
    given = [dim for dim in op.listed("dim") if dim is not None]
    dims = {op.dim(dim) for dim in given} or set(op.dims)
    if op.arguments["keepdim"] is True:
        return op.passage(sizes=dict.fromkeys(dims, 1))
    if op.arguments["keepdim"] is not False:
        raise BlocksFlip
    return op.reordered([dim for dim in op.dims if dim not in dims])


def extreme(op: Op) -> Passage:
    """`max` and `min` over a dim also give indices, which must go unused."""
    if type(op.arguments["dim"]) is not int:
        raise BlocksFlip
    return replace(reduce(op), results=_first_part(op))


def adaptive_pool(op: Op) -> Passage:
    """Its windows lie alike from both ends."""
    count, size = _spatial_rank(op), op.arguments["output_size"]
    sizes = _by_dim(size if isinstance(size, tuple | list) else [size] * count)
    if op.arguments.get("return_indices"):
        raise BlocksFlip
    is_pythons = op.node.op == "call_module" or op.node.target is getattr(F, op.name, None)
    if "max" in op.name.lower() and not is_pythons:
        return op.passage(sizes=sizes, results=_first_part(op))
    return op.passage(sizes=sizes)


def resize(op: Op) -> Passage:
    """Interpolation, where the points that it samples lie alike from both ends."""
    count = op.rank - 2
    mode = op.arguments.get("mode", op.name)
    sizes = _spread(op.arguments["size"], count)
    factors = _spread(op.arguments["scale_factor"], count)
    if count < 1 or (mode in ("bilinear", "bicubic") and count != 2):
        raise WrongRank
    aligns = op.arguments.get("align_corners")
    if op.arguments.get("antialias") or not isinstance(mode, str) or isinstance(aligns, fx.Node):
        raise BlocksFlip

    before, after = op.shape_of(op.inputs[0]), op.shape_of(op.node)
    blocked = set()
    for dim in range(-count, 0):
        factor, size = factors[dim], after[dim] if after else sizes[dim]
        if factor is None and before and type(size) is int and type(before[dim]) is int:
            factor = size / before[dim]  # type: ignore[operator]
        if "nearest" in mode:
            is_even = _is_exact_factor(factor)
        elif aligns:
            # A lone output cell is taken from the first corner.
            is_even = _is_whole(factor) or (type(size) is int and size > 1)
        else:
            is_even = mode == "area" or factors[dim] is None or _is_whole(factor)
        if not is_even:
            blocked.add(dim)
    known = [factor for factor in factors if isinstance(factor, int | float)]
    return op.passage(blocked=frozenset(blocked), sizes=_by_dim(sizes), growth=math.prod(known))


def _is_whole(factor: object) -> bool:
    return isinstance(factor, int | float) and factor >= 1 and factor == int(factor)


def _is_exact_factor(factor: Any) -> bool:
    """Nearest multiplies by 1 / factor in float32, which misses a cell for some, such as 41."""
    return _is_whole(factor) and (factor <= 16 or int(factor).bit_count() == 1)


def pad(op: Op) -> Passage:
    """A pad that no op takes in. A flip passes through the dims that it pads evenly."""
    amounts = op.arguments.get("pad", op.arguments.get("padding"))
    if not isinstance(amounts, tuple | list) or len(amounts) % 2:
        raise BlocksFlip
    pairs = {-1 - number: amounts[2 * number :][:2] for number in range(len(amounts) // 2)}
    blocked = frozenset(dim for dim, (left, right) in pairs.items() if left != right)
    return op.passage(blocked=blocked, sizes=dict.fromkeys(pairs))


def _spread(value: object, count: int) -> list[Any]:
    if not isinstance(value, tuple | list):
        return [value] * max(count, 0)
    if len(value) != count:
        raise WrongRank
    return list(value)


def _by_dim(sizes: Iterable[object]) -> dict[int, object]:
    listed = list(sizes)
    return dict(enumerate(listed, -len(listed)))


def _spatial_rank(op: Op) -> int:
    """The 2 of `InstanceNorm2d` or of `adaptive_avg_pool2d`."""
    return int(op.name[-2])


def _parts(op: Op) -> list[tuple[int, fx.Node]]:
    parts = parts_of(op.node)
    if parts is None or any(part.target is not operator.getitem for _, part in parts):
        raise BlocksFlip
    return parts


def _first_part(op: Op) -> tuple[fx.Node, ...]:
    results = first_part(op.node)
    if results is None:
        raise BlocksFlip
    return results
