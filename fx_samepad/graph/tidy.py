"""Small rewrites that bring a pad next to its op, so that the finder sees a site."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch import fx, nn

from ..core.expr import Expr, Size
from ..core.geometry import AxisPad, PadTable
from ..core.plan import plan, task_for
from ..core.sizes import Unprovable, explore
from .arithmetic import Sizes, is_size_arithmetic
from .crops import cuts_of
from .dialects import (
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
from .effects import Effects, is_library_call
from .emit import erase_orphans, forget_value, redirect
from .recorded import RecordedSizes
from .shapes import Shapes
from .tables import Stays, Tables

_CASTS = frozenset("to _to_copy type_as float double half bfloat16".split())
# Export checks a tensor's dtype and device before it casts it.
_CAST_CHECK = "_assert_tensor_metadata"


def tidy(root: nn.Module, graph: fx.Graph, recorded: bool = False) -> bool:
    """Whether anything changed. If so, recorded values have to be refreshed."""
    changed = False
    for node in list(graph.nodes):
        # Each rewrite may open the way for the next.
        for rewrite in (_drop_whole_slice, _cast_first, _split_by_axis):
            pad = read_pad(root, node)
            if pad and pad.amounts and FIXED not in node.meta:
                changed |= rewrite(root, pad, recorded)
    return changed


def _only_reader(tensor: fx.Node) -> fx.Node | None:
    """The one user that needs the tensor's values, if it takes them as its first argument."""
    users = [u for u in tensor.users if not is_size_arithmetic(u) and op_name(u) != _CAST_CHECK]
    if len(users) != 1 or FIXED in users[0].meta:
        return None
    return users[0] if users[0].all_input_nodes[0] is tensor else None


def _drop_whole_slice(root: nn.Module, pad: PadCall, recorded: bool) -> bool:
    """Code that extends short inputs cuts the extension off again, even if there is none.

    p = pad(x, [6, 0]);  y = p[..., : p.size(-1) - 0]      ->      y = pad(x, [6, 0])
    """
    user = _only_reader(pad.node)
    if user is None or op_name(user) not in ("getitem", "slice", "narrow"):
        return False
    shapes = Shapes(root, user.graph)
    sizes = RecordedSizes(shapes) if recorded else Sizes(shapes)
    cuts = cuts_of(user, sizes)
    if not cuts or not all(_is_whole(c.start, c.stop, sizes.of(pad.node, c.dim)) for c in cuts):
        return False
    redirect(user, pad.node)
    erase_orphans(root, [user], also=[user])
    return True


def _is_whole(start: Size, stop: Size, length: Size) -> bool:
    if start not in (None, 0):
        return False
    try:
        return stop is None or all(case.truth(Expr("ge", (stop, length))) for case in explore())
    except Unprovable:
        return False


def _cast_first(root: nn.Module, pad: PadCall, _recorded: bool) -> bool:
    """A zero is a zero in every dtype.

    y = conv(pad(x, [1, 1]).to(dtype))      ->      y = conv(pad(x.to(dtype), [1, 1]))
    """
    cast = _only_reader(pad.node)
    if cast is None or op_name(cast) not in _CASTS or not is_library_call(cast):
        return False
    op = _only_reader(cast)
    if op is None or not read_call(root, op) or (pad.mode, pad.fill) != ("constant", 0.0):
        return False
    others: list[fx.Node] = []
    fx.map_arg((cast.args[1:], cast.kwargs), others.append)
    checks = [user for user in pad.node.users if op_name(user) == _CAST_CHECK]
    reads_sizes = len(pad.node.users) > len(checks) + 1
    if reads_sizes or pad.node in others or not _is_undisturbed(root, pad, op):
        return False
    for user in (*checks, cast):
        user.replace_input_with(pad.node, pad.input)
    cast.append(pad.node)
    redirect(cast, pad.node)
    set_input(pad.node, cast)
    forget_value(cast)
    forget_value(pad.node)
    return True


def _split_by_axis(root: nn.Module, pad: PadCall, recorded: bool) -> bool:
    """An axis with no table stays in a pad of its own, and the op can take the others in.

    y = conv3d(pad(x, [1, 1, 1, 1, t, 0]))    ->    p = pad(x, [0, 0, 0, 0, t, 0])
                                                    y = conv3d(pad(p, [1, 1, 1, 1, 0, 0]))
    """
    op = _only_reader(pad.node)
    call = read_call(root, op) if op else None
    if call is None or pad.node.target not in PAD_OPS or not pad.node.all_input_nodes[1:]:
        return False
    shared = _foldable_share(root, pad, call, recorded)
    if not any(shared) or not _is_undisturbed(root, pad, call.node):
        return False
    graph = pad.node.graph
    with graph.inserting_before(pad.node):
        rest = [_less(graph, side, cells) for side, cells in zip(pad.amounts, shared, strict=True)]
        first = graph.node_copy(pad.node)
    _set_amounts(first, rest)
    forget_value(first)
    _set_amounts(pad.node, shared)
    pad.node.meta.pop(UNTABLED, None)
    set_input(pad.node, first)
    return True


def _foldable_share(root: nn.Module, pad: PadCall, call: Call, recorded: bool) -> list[int]:
    """The amounts that the op could take in, if some axis has no table."""
    shapes = Shapes(root, pad.node.graph)
    sizes = RecordedSizes(shapes) if recorded else None
    windows = (sizes or Sizes(shapes)).windows(call)
    if windows is None or not _takes_plain_padding(call) or pad.mode != "constant":
        return []
    try:
        axes = Tables(shapes, sizes, pad.input).by_axis(pad, windows)
    except (Stays, Unprovable):
        return []
    if None not in axes:
        return []
    # The batch and the channels stay too.
    shares = [_symmetric_share(axis) for axis in axes[-call.rank :]]
    shares = [0] * (call.rank - len(shares)) + shares
    table = PadTable.of_pairs([(cells, cells) for cells in shares], pad.mode, pad.fill)
    task = task_for(call.kind, windows, table)
    if task.fold == "none" or not plan(task).outer.is_empty:
        return []
    amounts = [cells for cells in reversed(shares) for _side in range(2)]
    return (amounts + [0] * len(pad.amounts))[: len(pad.amounts)]


def _symmetric_share(axis: AxisPad | None) -> int:
    return 0 if axis is None else max(0, min(map(min, axis.values)))


def _takes_plain_padding(call: Call) -> bool:
    if call.kind == "conv_transpose" or call.is_observed:
        return False
    is_special = call.arguments.get("ceil_mode") or call.arguments.get("return_indices")
    return not is_special and call.per_axis("padding") == (0,) * call.rank


def _is_undisturbed(root: nn.Module, pad: PadCall, op: fx.Node) -> bool:
    effects = Effects(root, op.graph)
    written = any(effects.disturbs(tensor, pad.node, op) for tensor in (pad.input, pad.node))
    return not written and not effects.changes_mode(pad.node, op)


def _less(graph: fx.Graph, side: Size, cells: int) -> Size:
    if isinstance(side, fx.Node):
        return graph.call_function(operator.sub, (side, cells)) if cells else side
    return side - cells


def _set_amounts(pad: fx.Node, amounts: Sequence[Size]) -> None:
    if len(pad.args) > 1:
        pad.update_arg(1, list(amounts))
    else:
        pad.update_kwarg("pad", list(amounts))
