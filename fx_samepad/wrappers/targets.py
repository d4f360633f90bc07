"""Naming the torch functions that a probed `forward` calls, so that source can call them again."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F

from ..core.sizes import Unprovable

_HOMES = {
    "torch.nn.functional.": F,
    "torch.": torch,
    "torch.linalg.": torch.linalg,
    "torch.fft.": torch.fft,
    "torch.special.": torch.special,
    "operator.": operator,
    "math.": math,
    "": builtins,
}
# An operand may turn out to be a number, which has these operators but not the methods.
_AS_OPERATOR = {name: name for name in "add sub mul neg gt lt ge le eq ne".split()} | {
    "div": "truediv"
}


@functools.cache
def _paths() -> dict[int, str]:
    return {
        id(value): prefix + name
        for prefix, home in reversed(_HOMES.items())
        for name, value in sorted(vars(home).items(), reverse=True)
        if callable(value) and not name.startswith("__")
    }


def path_of(function: Any) -> str | None:
    if type(function).__name__ in ("OpOverload", "OpOverloadPacket"):
        return f"torch.ops.{function}"
    return _paths().get(id(function))


def as_node(function: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[str, Any, tuple[Any, ...]]:
    """The op, target and arguments of the fx node for a call that torch reports."""
    if path_of(function):
        return "call_function", function, args
    name = getattr(function, "__name__", repr(function))
    if not hasattr(torch.Tensor, name) or not args:
        raise Unprovable(f"it calls {name}, which takes over tensor operations itself")
    if name in _AS_OPERATOR and not kwargs and len(args) <= 2:
        return "call_function", getattr(operator, _AS_OPERATOR[name]), args
    if name.startswith("__"):
        bare = name.strip("_").replace("rdiv", "rtruediv")
        for candidate, operands in ((bare, args), (bare.removeprefix("r"), args[::-1])):
            if hasattr(operator, f"__{candidate}__") and not candidate.startswith("i"):
                return "call_function", getattr(operator, f"__{candidate}__"), operands
    return "call_method", name, args
