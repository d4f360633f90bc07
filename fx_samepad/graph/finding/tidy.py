"""Small rewrites that bring a pad next to its op, so that the finder sees a site."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from torch import fx, nn

from ...core.expr import Expr, Size
from ...core.geometry import AxisPad, PadTable
from ...core.ops import padded_op
from ...core.plan import make_plan
from ...core.sizes import Unprovable, always_holds
from ...core.spell import both_sides
from ..analysis import Analysis
from ..emitting.emit import erase_orphans, forget_value, redirect
from ..nodes.dialects import (
    FIXED,
    PAD_OPS,
    UNTABLED,
    Call,
    PadCall,
    op_name,
    read_call,
    read_pad,
    set_input,
)
from ..nodes.effects import is_library_call
from ..sizes.arithmetic import is_size_arithmetic
from .cats import cat_operands, read_cat, write_as_pad
from .crops import AxisSlice, slices_of
from .tables import CannotFold, TableReader

_CASTS = frozenset("to _to_copy type_as float double half bfloat16".split())
# Export checks a tensor's dtype and device before it casts it.
_CAST_CHECK = "_assert_tensor_metadata"

Edit = Callable[[], None]


def tidy(
    root: nn.Module,
    graph: fx.Graph,
    recorded: bool = False,
    on_change: Callable[[], None] = lambda: None,
    is_whole_model: bool = True,
    only_constant_pads: bool = False,
) -> None:
    """Apply each rewrite. `on_change` records the values of new nodes for the next round.

    With `only_constant_pads`, a `cat` of an edge, a reflection or a wrap stays one.
    """
    while _cats_to_pads(Analysis(root, graph, recorded), is_whole_model, only_constant_pads):
        on_change()
    for check in (_drop_whole_slice, _cast_first, _split_by_axis):
        analysis = Analysis(root, graph, recorded)
        pads = [read_pad(root, node) for node in graph.nodes if FIXED not in node.meta]
        edits = [edit for pad in pads if pad and pad.amounts and (edit := check(analysis, pad))]
        for edit in edits:
            edit()
        if edits:
            on_change()


def _cats_to_pads(analysis: Analysis, is_whole_model: bool, only_constant: bool) -> int:
    """Write cats as pads, and count them. A `cat` in front of a new pad needs another round."""
    cats = []
    for node in filter(cat_operands, analysis.graph.nodes):
        cat = read_cat(node, analysis.sizes, analysis.effects)
        if cat and not cat.obstacle and (cat.borders[0].mode == "constant" or not only_constant):
            cats.append(cat)
    for cat in reversed(cats):
        write_as_pad(analysis.root, cat, is_whole_model)
    return len(cats)


def _only_reader(tensor: fx.Node) -> fx.Node | None:
    """The one user that needs the tensor's values, if it takes them as its first argument."""
    users = [u for u in tensor.users if not is_size_arithmetic(u) and op_name(u) != _CAST_CHECK]
    if len(users) != 1 or FIXED in users[0].meta:
        return None
    return users[0] if users[0].all_input_nodes[0] is tensor else None


def _drop_whole_slice(analysis: Analysis, pad: PadCall) -> Edit | None:
    """Drop a slice of all of a pad, as code that extends short inputs leaves behind.

    p = pad(x, [6, 0]);  y = p[..., : p.size(-1) - 0]      ->      y = pad(x, [6, 0])
    """
    user = _only_reader(pad.node)
    if user is None or op_name(user) not in ("getitem", "slice", "narrow"):
        return None
    cuts = slices_of(user, analysis.sizes)
    if not cuts or not all(_is_whole(cut, analysis.sizes.of(pad.node, cut.dim)) for cut in cuts):
        return None

    def edit() -> None:
        redirect(user, pad.node)
        erase_orphans(analysis.root, [user], also=[user])

    return edit


def _is_whole(cut: AxisSlice, length: Size) -> bool:
    _, start, stop = cut
    return start in (None, 0) and (stop is None or always_holds(Expr("ge", (stop, length))))


def _cast_first(analysis: Analysis, pad: PadCall) -> Edit | None:
    """Move a cast in front of a pad of zeros, which are the same in every dtype.

    y = conv(pad(x, [1, 1]).to(dtype))      ->      y = conv(pad(x.to(dtype), [1, 1]))
    """
    cast = _only_reader(pad.node)
    if cast is None or op_name(cast) not in _CASTS or not is_library_call(cast):
        return None
    op = _only_reader(cast)
    if op is None or not read_call(analysis.root, op) or (pad.mode, pad.fill) != ("constant", 0.0):
        return None
    others: list[fx.Node] = []
    fx.map_arg((cast.args[1:], cast.kwargs), others.append)
    checks = [user for user in pad.node.users if op_name(user) == _CAST_CHECK]
    reads_sizes = len(pad.node.users) > len(checks) + 1
    if reads_sizes or pad.node in others or not analysis.effects.can_defer(pad.node, pad.input, op):
        return None

    def edit() -> None:
        unpadded = pad.node.all_input_nodes[0]
        for user in (*checks, cast):
            user.replace_input_with(pad.node, unpadded)
        cast.append(pad.node)
        redirect(cast, pad.node)
        set_input(pad.node, cast)
        forget_value(cast)
        forget_value(pad.node)

    return edit


def _split_by_axis(analysis: Analysis, pad: PadCall) -> Edit | None:
    """Split off the axes that have no table, so that the op can take the others in.

    y = conv3d(pad(x, [1, 1, 1, 1, t, 0]))    ->    p = pad(x, [0, 0, 0, 0, t, 0])
                                                    y = conv3d(pad(p, [1, 1, 1, 1, 0, 0]))
    """
    op = _only_reader(pad.node)
    call = read_call(analysis.root, op) if op else None
    if call is None or pad.node.target not in PAD_OPS or not pad.node.all_input_nodes[1:]:
        return None
    shared = _foldable_share(analysis, pad, call)
    if not any(shared) or not analysis.effects.can_defer(pad.node, pad.input, call.node):
        return None
    return functools.partial(_split, pad, shared)


def _split(pad: PadCall, shared: list[int]) -> None:
    graph = pad.node.graph
    with graph.inserting_before(pad.node):
        rest = [_less(graph, side, cells) for side, cells in zip(pad.amounts, shared, strict=True)]
        first = graph.node_copy(pad.node)
    _set_amounts(first, rest)
    forget_value(first)
    _set_amounts(pad.node, shared)
    pad.node.meta.pop(UNTABLED, None)
    set_input(pad.node, first)


def _foldable_share(analysis: Analysis, pad: PadCall, call: Call) -> list[int]:
    """The amounts that the op could take in, if some axis has no table."""
    windows = analysis.sizes.windows(call)
    if windows is None or not _takes_plain_padding(call) or pad.mode != "constant":
        return []
    try:
        axes = TableReader(analysis.shapes, analysis.recorded, pad.input).by_axis(pad, windows)
    except (CannotFold, Unprovable):
        return []
    if None not in axes:
        return []
    # The batch and the channels stay too.
    shares = [_symmetric_share(axis) for axis in axes[-call.rank :]]
    shares = [0] * (call.rank - len(shares)) + shares
    table = PadTable.of_pairs([(cells, cells) for cells in shares], pad.mode, pad.fill)
    op = padded_op(call.kind, windows, table)
    if op.fold == "none" or not make_plan(op).outer.is_empty:
        return []
    return (both_sides(shares) + [0] * len(pad.amounts))[: len(pad.amounts)]


def _symmetric_share(axis: AxisPad | None) -> int:
    return 0 if axis is None else max(0, min(map(min, axis.values)))


def _takes_plain_padding(call: Call) -> bool:
    if call.kind.is_transposed or call.is_observed:
        return False
    is_special = call.arguments.get("ceil_mode") or call.arguments.get("return_indices")
    return not is_special and call.per_axis("padding") == (0,) * call.rank


def _less(graph: fx.Graph, side: Size, cells: int) -> Size:
    if isinstance(side, fx.Node):
        return graph.call_function(operator.sub, (side, cells)) if cells else side
    return side - cells


def _set_amounts(pad: fx.Node, amounts: Sequence[Size]) -> None:
    if len(pad.args) > 1:
        pad.update_arg(1, list(amounts))
    else:
        pad.update_kwarg("pad", list(amounts))
