"""Of a pad that no op takes in: whether it reaches one, and why it has no table."""

from __future__ import annotations

from dataclasses import replace

from torch import fx, nn

from ...core.decision import COPIES_IN_MODE, Decision, on_op
from ...core.expr import Expr, variables_in
from ...core.geometry import windows_of
from ...core.kinds import Kind
from ...core.ops import padded_op
from ...core.plan import Outcome, Plan
from ...core.refusal import Refusal
from ...core.sizes import Unprovable, only_value
from ..nodes.dialects import (
    FROM_CAT,
    HOLDS_OP,
    PadCall,
    fetch,
    location_of,
    module_arguments,
    op_name,
    read_call,
    read_pad,
)
from ..nodes.leaves import is_layer, layer_base, stored_pads
from ..site import Untabled
from ..sizes.arithmetic import Sizes, from_the_end
from ..sizes.shapes import ELEMENTWISE, Shapes
from .cats import cat_operands
from .tables import TableReader

# These move or drop cells, and keep the pad's among them.
_REARRANGING = frozenset(
    "view reshape permute transpose squeeze unsqueeze flatten unflatten movedim expand getitem "
    "slice narrow roll alias _to_copy".split()
)


def obstacle_to_op(pad: fx.Node, shapes: Shapes) -> str:
    """What stands between a pad and the convolution or pool that it reaches; empty if none does."""
    pending, seen = [(pad, "")], {pad}
    while pending:
        tensor, between = pending.pop(0)
        for user in tensor.users:
            if reason := _reason_at(user, tensor, between, shapes):
                return reason
            if user not in seen and _keeps_padded_cells(user, tensor, seen, shapes):
                seen.add(user)
                is_identity = user.op == "call_module" and read_pad(shapes.root, user)
                pending.append((user, between or ("" if is_identity else _name_of(user, shapes))))
    return ""


def _reason_at(user: fx.Node, tensor: fx.Node, between: str, shapes: Shapes) -> str:
    if HOLDS_OP in user.meta:
        return f"its op is inside {user.target}, which has to be called as it is"
    call = read_call(shapes.root, user)
    is_layer = user.op == "call_module" and layer_base(fetch(shapes.root, user.target))
    if not is_layer and not (call and call.input is tensor):
        return ""
    if between:
        return f"{between} stands between it and its op"
    if call is None:
        return "the layer behind it works out a pad of its own"
    return "a transposed convolution cannot pad its input" if call.kind.is_transposed else ""


def _keeps_padded_cells(
    user: fx.Node, tensor: fx.Node, padded: set[fx.Node], shapes: Shapes
) -> bool:
    if op_name(user) in ELEMENTWISE:  # an activation that is written out, but no residual
        others = [operand for operand in user.all_input_nodes if operand not in padded]
        return all(shapes.fixed_value(operand) is not None for operand in others)
    if pad := read_pad(shapes.root, user):
        return pad.input is tensor and not pad.amounts
    rearranges = op_name(user) in _REARRANGING and user.all_input_nodes[0] is tensor
    return rearranges or shapes.same_shape_as(user) is tensor


def _name_of(node: fx.Node, shapes: Shapes) -> str:
    if node.op == "call_module":
        return type(fetch(shapes.root, node.target)).__name__
    return "a slice" if op_name(node) == "getitem" else f"`{op_name(node)}`"


def padding_mode_decision(name: str, conv: nn.Module) -> Decision | None:
    """The decision on a conv with a `padding_mode`, for which torch always pads a copy."""
    mode = vars(conv).get("padding_mode", "zeros")
    if not isinstance(conv, nn.modules.conv._ConvNd) or mode == "zeros" or is_layer(conv):
        return None
    settings = module_arguments(conv)
    windows = windows_of(settings["kernel_size"], settings["stride"], settings["dilation"])
    table = stored_pads(conv)
    decision = on_op(name, "padding_mode", padded_op(Kind.CONV, windows, table), Plan((), table))
    return replace(decision, outcome=Outcome.CONSTANT_PAD, reason=COPIES_IN_MODE)


def untabled(pad: PadCall, shapes: Shapes, why: Unprovable) -> Untabled:
    if _tops_up_a_cache(pad, Sizes(shapes)):
        return Untabled("it makes up for the length of a cache")
    if FROM_CAT in pad.node.meta:  # a `cat` traces and exports with any amount, and so does this
        return Untabled(str(why))
    remedy = "Compute the amounts from remainders of its input's sizes, or pad before the model"
    return Untabled(Refusal(str(why), remedy, location_of(pad.node)))


def _tops_up_a_cache(pad: PadCall, sizes: Sizes) -> bool:
    """Whether the pad only fills in what the first part of a `cat` lacks of some fixed length.

    pad(cat([past, x], 2), [0, 0, 0, 0, 2 - past.size(2), 0])
    """
    joined, amounts = pad.input, pad.amounts
    operands = cat_operands(joined)
    if operands is None or isinstance(amounts, fx.Node):
        return False
    (past, *_), dim = operands
    rank = sizes.shapes.rank(joined) or sizes.shapes.ranks(joined)[-1]
    front = -2 * from_the_end(dim, rank) - 2  # where `amounts` has that side
    axes = TableReader(sizes.shapes, None, joined).by_axis(pad, None)
    open_fronts = [2 * index for index, axis in enumerate(reversed(axes)) if axis is None]
    if open_fronts != [front] or isinstance(amounts[front + 1], fx.Node):
        return False
    amount = sizes.value(amounts[front])
    # The `cat` shows no rank, so the axis may be named from either end.
    lengths = [sizes.of(past, each) for each in (dim, -1, -2, -3)]
    totals = (amount + size for size in variables_in(amount) if size in lengths)
    return any(only_value(total, where=Expr("gt", (amount, 0))) is not None for total in totals)
