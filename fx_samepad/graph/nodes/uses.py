"""Who reads the cells of a tensor, and who reads the items of a tuple."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch import fx

from .dialects import GUARD_MODULE, Call, op_name
from .effects import is_library_call

# These read no more than the sizes and the type of any operand.
_METADATA_OPS = frozenset(
    "size sym_size dim ndimension numel sym_numel len is_floating_point _assert_tensor_metadata "
    "new_empty new_zeros new_ones new_full".split()
)
# These read no more than that of all operands but the first.
_LIKE_OPS = frozenset("to type_as view_as reshape_as expand_as".split())
_PROPERTIES = ("shape", "ndim", "dtype", "device")


def reads_cells(user: fx.Node, tensor: fx.Node) -> bool:
    """Whether `user` reads more of `tensor` than its sizes and its type."""
    if user.op == "call_module":
        return user.target != GUARD_MODULE
    if user.op == "output" or not is_library_call(user):
        return True
    if user.target is getattr:
        return user.args[1] not in _PROPERTIES
    if op_name(user) in _LIKE_OPS and user.args:
        return user.args[0] is tensor
    return op_name(user) not in _METADATA_OPS


def data_users(tensor: fx.Node) -> list[fx.Node]:
    return [user for user in tensor.users if reads_cells(user, tensor)]


def argument_nodes(op: fx.Node) -> list[fx.Node]:
    """The nodes among an op's arguments, each as often as it stands there."""
    found: list[fx.Node] = []
    fx.map_arg((op.args, op.kwargs), found.append)
    return found


def is_passed_twice(op: fx.Node, operands: Sequence[fx.Node]) -> bool:
    """Whether an operand is another argument too, as in `linear(x, x)`.

    The weight must not be flipped or cut along with the input.
    """
    return sum(node in operands for node in argument_nodes(op)) > len(operands)


def getitem_users(node: fx.Node) -> list[tuple[int, fx.Node]] | None:
    """The nodes that take items out of a tuple, by index. None if it has any other use."""
    parts = []
    for user in node.users:
        key = user.args[1] if user.target in (operator.getitem, getattr) else None
        position = {"values": 0, "indices": 1}.get(key) if isinstance(key, str) else key
        if type(position) is not int or position < 0:
            return None
        parts.append((position, user))
    return parts


def first_outputs(node: fx.Node) -> tuple[fx.Node, ...] | None:
    """The nodes that take a tuple's first item. None if any other item is used."""
    parts = getitem_users(node)
    if parts is None or any(position and part.users for position, part in parts):
        return None
    return tuple(part for position, part in parts if position == 0)


def outputs_of(call: Call) -> tuple[fx.Node, ...] | None:
    """The nodes that hold a conv's or pool's output. None if a pool's indices are used."""
    return first_outputs(call.node) if call.arguments.get("return_indices") else (call.node,)
