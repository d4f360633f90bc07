"""Proving that the `backward` of an `autograd.Function` is the derivative of its `forward`.

A hand-written Swish has a `backward` only to save memory, so a graph may hold its `forward` alone.
The proof is by algebra, for functions of one tensor that read nothing but that tensor. It knows
only ops with bounded derivatives, since other functions may have a `backward` for its stability.
"""

from __future__ import annotations

import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.autograd import Function

from ..graph.nodes.dialects import op_name

_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}
_KNOWN_NAMES = {
    *_ARITHMETIC,
    *("sigmoid", "tanh", "softplus", "nn", "functional"),
    *("save_for_backward", "saved_tensors", "saved_variables"),
}


class Context:
    """Stands in for the `ctx` of a function whose `forward` is traced through."""

    def save_for_backward(self, *tensors: object) -> None:
        self.saved_tensors = self.saved_variables = tensors


def has_plain_gradient(function: type[Function]) -> bool:
    """Whether autograd gives the gradient of `backward` from the ops of `forward`."""
    if not all(map(_reads_only_its_arguments, (function.forward, function.backward))):
        return False
    tracer = fx.proxy.GraphAppendingTracer(fx.Graph())
    x, upstream = (fx.Proxy(tracer.graph.placeholder(name), tracer) for name in ("x", "upstream"))
    context = Context()
    try:
        result = function.forward(context, x)
        gradient = function.backward(context, upstream)
        return _is_derivative(tracer.graph, result.node, gradient.node)
    except Exception:  # it has other arguments or results, branches, or calls another op
        return False


def _reads_only_its_arguments(function: object) -> bool:
    """Anything else that it read could change after the trace."""
    if type(function) is not types.FunctionType or function.__closure__ or function.__defaults__:
        return False
    code = function.__code__
    modules = {name for name in code.co_names if _is_torch(function.__globals__.get(name))}
    has_inner_code = any(map(inspect.iscode, code.co_consts)) or function.__kwdefaults__
    is_shadowed = not function.__globals__.keys().isdisjoint(set(code.co_names) - modules)
    return set(code.co_names) <= _KNOWN_NAMES | modules and not (has_inner_code or is_shadowed)


def _is_torch(value: object) -> bool:
    return value is torch or value is F or value is torch.nn


def _is_derivative(graph: fx.Graph, result: fx.Node, gradient: fx.Node) -> bool:
    import sympy  # slow to import

    class Sigmoid(sympy.Function):
        def fdiff(self, argindex: int = 1) -> Any:
            return self * (1 - self)

    class Softplus(sympy.Function):
        def fdiff(self, argindex: int = 1) -> Any:
            return Sigmoid(*self.args)

    ops: dict[str, Callable[..., Any]] = {
        **_ARITHMETIC,
        "tanh": sympy.tanh,
        "sigmoid": lambda x: Sigmoid(x),
        "softplus": lambda x: Softplus(x),
    }
    values: dict[object, Any] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = sympy.Symbol(node.name)
        else:
            operands = [values[x] if x in values else sympy.Rational(x) for x in node.args]
            values[node] = ops[op_name(node)](*operands, **node.kwargs)
    x, upstream = sympy.symbols("x upstream")
    return sympy.expand(upstream * values[result].diff(x) - values[gradient]) == 0
