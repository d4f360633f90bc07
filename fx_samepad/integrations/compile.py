"""The pass as a torch.compile backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ..graph.dialects import graphs_in
from ..graph.fakes import refresh
from ..graph.steps import Context
from ..nn.dynamo import turn_shortcut_off
from ..options import Options, in_eager_calls
from ..rewrite import prepare, rewrite


@dataclass(unsafe_hash=True)  # not frozen: registering a backend sets an attribute on it
class Backend:
    """Dynamo compares backends to decide whether to recompile, so equal settings are equal."""

    inner: str | Callable[..., Any]
    settings: Options
    _used: list[Any] = field(default_factory=list, compare=False, repr=False)

    @property
    def __name__(self) -> str:
        return "samepad"

    def __call__(self, gm: fx.GraphModule, example_inputs: list[Any], **inner_options: Any) -> Any:
        turn_shortcut_off()
        prepare(gm, recorded=True)
        parts = graphs_in(gm)
        context = Context(
            in_eager_calls(self.settings.uneven), recorded=True, mirror=self.settings.mirror
        )
        decisions = [decision for part in parts for decision in rewrite(part, context).values()]
        self.settings.announce(decisions)
        if decisions:
            refresh(gm)
            for part in parts:
                part.recompile()
        inner = _resolve(self.inner, **inner_options)
        if inner not in self._used:
            self._used.append(inner)
        return inner(gm, example_inputs)

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        while self._used:
            self._used.pop().reset()


def _resolve(inner: Any, mode: str | None = None, options: Any = None) -> Callable[..., Any]:
    """`torch.compile` wraps a backend in these to hand it `mode` and `options`."""
    if inner == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, None)
    return torch._TorchCompileWrapper(inner, mode, options, None)


def backend(inner: str | Callable[..., Any] = "inductor", **options: Any) -> Callable[..., Any]:
    """Make a `torch.compile` backend that rewrites the padding, and hands the graph to another.

    `backend="samepad"` is the same as `backend=fx_samepad.backend()`, and needs no import.

    Args:
        inner: The name of a backend, or a backend. It gets `torch.compile`'s `mode` and `options`.
        **options: Those of `transform`, except `specialize_for` and `inplace`. `uneven` is
            `"auto"` by default.

    Returns:
        A value for the `backend` argument of `torch.compile`.

    Raises:
        ValueError: `inner` names no backend, or an option does not apply.

    Example:
        >>> model = torch.nn.Sequential(fx_samepad.nn.Conv2d(3, 8, 3, 2, "same")).eval()
        >>> compiled = torch.compile(model, backend=fx_samepad.backend("eager"))
        >>> compiled(torch.randn(1, 3, 45, 38)).shape
        torch.Size([1, 8, 23, 19])
    """
    settings = Options.of({"uneven": "auto"} | options)
    if settings.specialize_for is not None:
        raise ValueError("specialize_for does not apply: torch.compile specializes sizes itself")
    if settings.inplace:
        raise ValueError(
            "inplace does not apply: torch.compile hands the backend a graph of its own"
        )
    if isinstance(inner, str):
        if inner not in torch.compiler.list_backends(exclude_tags=()):
            names = ", ".join(torch.compiler.list_backends())
            raise ValueError(f"unknown inner backend {inner!r}; choose from {names}")
    elif not callable(inner):
        raise TypeError(f"inner must be a backend's name or a callable, not {type(inner).__name__}")
    return Backend(inner, settings)


samepad = Backend("inductor", Options(uneven="auto"))
