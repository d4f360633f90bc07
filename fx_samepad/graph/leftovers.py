"""Of a pad that no op takes in: whether it reaches one, and why it has no table."""

from __future__ import annotations

from torch import fx

from ..core.expr import Expr, variables_in
from ..core.sizes import Unprovable
from .arithmetic import UNKNOWN, Sizes
from .dialects import HOLDS_OP, PadCall, fetch, op_name, read_call, read_pad
from .leaves import layer_base
from .shapes import Shapes
from .site import Untabled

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
            if user not in seen and _passes_cells_on(user, tensor, shapes):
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
    return "a transposed convolution cannot pad its input" if call.kind == "conv_transpose" else ""


def _passes_cells_on(user: fx.Node, tensor: fx.Node, shapes: Shapes) -> bool:
    if pad := read_pad(shapes.root, user):
        return pad.input is tensor and not pad.amounts
    rearranges = op_name(user) in _REARRANGING and user.all_input_nodes[0] is tensor
    return rearranges or shapes.same_shape_as(user) is tensor


def _name_of(node: fx.Node, shapes: Shapes) -> str:
    if node.op == "call_module":
        return type(fetch(shapes.root, node.target)).__name__
    return "a slice" if op_name(node) == "getitem" else f"`{op_name(node)}`"


def untabled(pad: PadCall, shapes: Shapes, why: Unprovable) -> Untabled:
    if _tops_up_a_cache(pad, Sizes(shapes)):
        return Untabled("it makes up for the length of a cache", is_expected=True)
    return Untabled(str(why), is_expected=False)


def _tops_up_a_cache(pad: PadCall, sizes: Sizes) -> bool:
    """Whether the input is a `cat`, and the amounts follow only some of its parts, as in

    pad(cat([past, x], 2), [0, 0, 0, 0, 2 - past.size(2), 0])
    """
    joined = pad.input
    if op_name(joined) not in ("cat", "concat", "concatenate"):
        return False
    amounts = (
        [sizes.value(side) for side in pad.amounts] if type(pad.amounts) is not fx.Node else []
    )
    if not amounts or any(map(_has_unknown, amounts)):
        return False
    read = {size.owner for amount in amounts for size in variables_in(amount)}
    parts = [variables_in(sizes.of(part, -1)) for part in joined.all_input_nodes]
    return read < {size.owner for part in parts for size in part}


def _has_unknown(value: object) -> bool:
    return value is UNKNOWN or (isinstance(value, Expr) and any(map(_has_unknown, value.args)))
