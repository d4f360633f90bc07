"""Running one node, and the families of ops that several passes test for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from .dialects import CATS, fetch

CAT_NAMES = frozenset(cat.__name__ for cat in CATS)
# These raise, or give other values, if their operand has another memory format.
STRIDE_DEPENDENT = ("view", "view_as", "as_strided")


def is_open_end(stop: object) -> bool:
    """Whether a slice runs to the end of its dim. ATen writes that as a huge number."""
    return stop is None or (type(stop) is int and stop >= 2**62)


def function_of(node: fx.Node) -> Callable[..., Any]:
    """What a `call_function` or `call_method` node calls, as a function of the node's arguments."""
    if node.op == "call_method":
        name = str(node.target)
        return lambda receiver, *args, **kwargs: getattr(receiver, name)(*args, **kwargs)
    assert callable(node.target)
    return node.target


def run_node(root: nn.Module, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    """Compute any node but a placeholder, from the values of its operands."""
    if node.op == "get_attr":
        return fetch(root, node.target)
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    if node.op == "output":
        return args[0]
    function = fetch(root, node.target) if node.op == "call_module" else function_of(node)
    return function(*args, **kwargs)
