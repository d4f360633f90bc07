"""A call of a conv or pool whose input is deferred, and the way that it is run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.geometry import Window
from ..core.kinds import Kind
from ..core.slabs import limits_on
from . import slabs
from .arguments import Geometry, geometry_of, integers
from .borders import Lazy, LazyPad, Whole
from .fold import PadFold
from .planner import planner_for
from .state import is_plain

# Each op's parameters after the input, in order, with their defaults.
_CONV = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_POOL = {"kernel_size": None, "stride": None, "padding": 0}
_PARAMETERS: dict[Kind, dict[str, Any]] = {
    Kind.CONV: _CONV,
    Kind.MAX_POOL: _POOL | {"dilation": 1, "ceil_mode": False, "return_indices": False},
    Kind.AVG_POOL: _POOL
    | {"ceil_mode": False, "count_include_pad": True, "divisor_override": None},
}
FUNCTIONS: dict[object, tuple[Kind, int]] = {
    getattr(F, f"{kind.function}{rank}d"): (kind, rank)
    for kind in _PARAMETERS
    for rank in (1, 2, 3)
}


@dataclass(frozen=True)
class DeferredCall:
    kind: Kind
    geometry: Geometry
    padding: tuple[int, ...]
    operands: tuple[object, ...]  # as its kind lists them
    weight: Tensor | None = None
    bias: Tensor | None = None
    groups: int = 1
    pool: Callable[[Tensor], Tensor] | None = None

    def needs_grad(self, x: Lazy) -> bool:
        operands = [self.weight, self.bias, *x.inputs]
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)

    def run(self, x: Lazy, uneven: str) -> Tensor | None:
        """None where the pad is best built."""
        if len(x.description.shape) != len(self.padding) + 2:
            return None
        if self._can_take_in(x):
            return self._as_a_layer(x, uneven)
        like = x.inputs[0]
        size = math.prod(x.description.shape) * like.element_size()
        if uneven != "auto" or size < limits_on(like.device.type).sliced:
            return None
        op = slabs.Op(tuple(map(Window, *self.geometry)), self.padding, self.groups, self.pool)
        return slabs.run(x, op, self.weight, self.bias)

    def _can_take_in(self, x: Lazy) -> bool:
        """Whether `x` is one pad that fills as the op's own padding does, or that adds nothing."""
        pad = x.description
        if not isinstance(pad, LazyPad) or not isinstance(pad.inner, Whole):
            return False
        if any(map(any, pad.pairs[: -len(self.padding)])):
            return False
        is_alike = (pad.mode, pad.value or 0.0) == ("constant", self.kind.fill)
        keeps_format = pad.memory_format == pad.inner.memory_format
        return keeps_format and (is_alike or not any(map(any, pad.pairs)))

    def _as_a_layer(self, x: Lazy, uneven: str) -> Tensor:
        assert isinstance(x.description, LazyPad)
        (input,), rank = x.inputs, len(self.padding)
        outer = (((0, 0),) * rank + x.description.pairs)[-rank:]
        pairs = tuple(
            (before + own, after + own)
            for (before, after), own in zip(outer, self.padding, strict=True)
        )
        fold = PadFold(planner_for(self.kind, self.geometry, pairs, uneven))
        return getattr(fold, self.kind.function)(input, *self.operands)


def read(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DeferredCall | None:
    """None for arguments that only torch's own op understands, or can word the error for."""
    kind, rank = FUNCTIONS[func]
    parameters = _PARAMETERS[kind]
    given = parameters | dict(zip(parameters, args[1:], strict=False)) | kwargs
    weight, bias = given.get("weight"), given.get("bias")
    if len(given) > len(parameters) or given.get("ceil_mode") or given.get("return_indices"):
        return None
    if not all(x is None or (isinstance(x, Tensor) and is_plain(x)) for x in (weight, bias)):
        return None
    try:
        kernel = given["kernel_size"] if weight is None else weight.shape[2:]
        geometry = geometry_of(kernel, given["stride"], given.get("dilation", 1), rank)
        own = 0 if given["padding"] == "valid" else given["padding"]
        padding = integers(own, rank, "padding")
    except (KeyError, TypeError, ValueError):
        return None
    operands = tuple(given[name] for name in kind.operands)
    if weight is not None:
        if min(padding) < 0 or weight.dim() != rank + 2:
            return None
        return DeferredCall(kind, geometry, padding, operands, weight, bias, given["groups"])
    if any(padding):  # its cells count differently from those of a pad
        return None
    pool = functools.partial(_pool, func, args[1:], kwargs)
    return DeferredCall(kind, geometry, padding, operands, pool=pool)


def _pool(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], x: Tensor) -> Any:
    return func(x, *args, **kwargs)
