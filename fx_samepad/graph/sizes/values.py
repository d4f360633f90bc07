"""Telling the tensors of a traced graph from its numbers and sequences."""

from __future__ import annotations

import operator

from torch import fx

from ..nodes.dialects import op_name
from .arithmetic import is_size_arithmetic

_GIVE_NUMBERS = frozenset("item numel len size dim stride".split())
GIVE_SEQUENCES = frozenset("split chunk unbind tensor_split tolist".split())
_TENSOR_PROPERTIES = ("T", "mT", "H", "mH", "data", "real", "imag", "values", "indices")


def may_be_tensor(value: object) -> bool:
    """Whether nothing shows that it is something else. A traced graph has no types."""
    if not isinstance(value, fx.Node) or op_name(value) in _GIVE_NUMBERS | GIVE_SEQUENCES:
        return False
    if getattr(value.target, "__module__", None) == "math":
        return False
    if value.op == "placeholder":
        has_other_default = bool(value.args) and value.args[0] is not None
        return not has_other_default and value.type not in (int, float, bool, "int", "float")
    if value.target is getattr:
        return value.args[1] in _TENSOR_PROPERTIES
    if value.target is operator.getitem:
        container = value.all_input_nodes[0]
        return may_be_tensor(container) or op_name(container) in GIVE_SEQUENCES - {"tolist"}
    if is_size_arithmetic(value):
        joins_lists = any(isinstance(operand, tuple | list) for operand in value.args)
        is_operator = op_name(value) not in _GIVE_NUMBERS and op_name(value) != "ndimension"
        return is_operator and not joins_lists and any(map(may_be_tensor, value.args))
    return True
