"""A trace holds the `forward` of an `autograd.Function`, and loses its `backward`.

That is harmless where the `backward` only saves memory, as that of a hand-written Swish does. No
proof can tell, so the two gradients are compared on values from 1e-4 to 1e6.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import Function

from .scan import CodeScan


def functions_in(scan: CodeScan) -> Iterator[type[Function]]:
    """Code may name the class, or keep its bound `apply`."""
    for value in scan.values.values():
        kind: Any = getattr(value, "__self__", None) if inspect.isroutine(value) else value
        if issubclass(type(kind), type) and issubclass(kind, Function) and kind is not Function:
            yield kind


def has_plain_gradient(function: type[Function]) -> bool:
    parameters = inspect.signature(function.forward).parameters.values()
    takes_context = function.setup_context is Function.setup_context
    count = sum(parameter.default is parameter.empty for parameter in parameters) - takes_context

    def call(tensors: Any) -> Any:
        return function.apply(*(tensors[index] for index in range(count)))

    generator = torch.Generator().manual_seed(0)
    scales = torch.logspace(-4, 6, 64, dtype=torch.float64, device="cpu").view(8, 8)

    def sample() -> Tensor:
        return scales * torch.randn(2, 3, 8, 8, generator=generator, device="cpu")

    try:
        with torch.inference_mode(False), torch.enable_grad():
            tensors, upstream = [sample().requires_grad_() for _ in range(count)], sample()
            own, traced = (
                torch.autograd.grad(run(tensors), tensors, upstream, materialize_grads=True)
                for run in (call, fx.symbolic_trace(call))
            )
        torch.testing.assert_close(traced, own, rtol=1e-4, atol=1e-4)
    except Exception:  # they differ, or it takes arguments of another kind
        return False
    return True
