"""The code that format 1 stored, read as a graph that says which call feeds which.

The code has one call or operator to a line. Its branches, for modes and optional arguments, use
names of their own, so one graph holds them all. The graph is only read, and could not run.
"""

from __future__ import annotations

import ast
import operator
import re

import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..core.sizes import Unprovable

_UNKNOWN = "unknown"  # stands for any other expression
_NO_VARIABLES = ("self", "getattr", "torch", "math", "operator")


def is_helper(path: str) -> bool:
    """Whether format 1 added this child, to hold a pad or a padded function."""
    return re.fullmatch(r"samepad_\d+", path) is not None


def outline_of(code: str, module: nn.Module) -> fx.Graph:
    """A node has only its first operand. A pad also has its amounts, if they are constants."""
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    lines = [line for line in ast.walk(ast.parse(code)) if isinstance(line, ast.Assign)]
    for line in sorted(lines, key=lambda line: line.lineno):
        operand = nodes.get(_first_variable(line.value)) or graph.placeholder(_UNKNOWN)
        nodes[ast.unparse(line.targets[0])] = _add_node(graph, line.value, operand, module)
    return graph


def _first_variable(value: ast.expr) -> str:
    """The `x` of `x[1:]`, `x.relu()`, `torch.relu(x)` and `self.conv(x)`."""
    names = [name for name in ast.walk(value) if isinstance(name, ast.Name)]
    in_order = sorted(names, key=lambda name: name.col_offset)
    return next((name.id for name in in_order if name.id not in _NO_VARIABLES), "")


def _add_node(graph: fx.Graph, value: ast.expr, operand: fx.Node, module: nn.Module) -> fx.Node:
    if isinstance(value, ast.Subscript):
        return graph.call_function(operator.getitem, (operand, None))
    if not isinstance(value, ast.Call):
        return graph.placeholder(_UNKNOWN)
    path = _path_from_self(value.func)
    if path and path in dict(module.named_modules(remove_duplicate=False)):
        return graph.call_module(path, (operand,))
    if path and path.rpartition(".")[2] not in dir(Tensor):  # as in `self.weight.mean()`
        raise Unprovable(f"its child {path} is missing")
    if ast.unparse(value.func) == "torch.nn.functional.pad":
        return graph.call_function(F.pad, (operand, _amounts(value)))
    return graph.call_method(ast.unparse(value.func).rpartition(".")[2], (operand,))


def _path_from_self(value: ast.expr) -> str | None:
    """`getattr(self.convs, "0")` gives "convs.0"."""
    match value:
        case ast.Name("self"):
            return ""
        case ast.Attribute(holder, name) | ast.Call(
            ast.Name("getattr"), [holder, ast.Constant(str() as name)]
        ):
            path = _path_from_self(holder)
            return None if path is None else f"{path}.{name}".removeprefix(".")
    return None


def _amounts(pad: ast.Call) -> list[int | str]:
    try:
        return list(ast.literal_eval(pad.args[1]))
    except (ValueError, IndexError):
        return [_UNKNOWN]
