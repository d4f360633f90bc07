"""The pass as a torch.compile backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ..core.decision import Decision
from ..graph.emitting.steps import Context
from ..graph.nodes.dialects import graphs_in
from ..graph.sizes.fakes import refresh
from ..nn.dynamo import turn_shortcut_off
from ..options import Options, in_eager_calls
from ..rewrite import prepare, rewrite
from .recompute import recomputing_pads


@dataclass
class Announcer:
    """Raises or warns about refusals as `Options.announce` does, but warns only the first time."""

    settings: Options
    has_warned: bool = False

    def __call__(self, decisions: Sequence[Decision]) -> None:
        if not self.has_warned:
            self.settings.announce(decisions, depth=2)
            self.has_warned = any(decision.is_refusal for decision in decisions)


@dataclass(unsafe_hash=True)  # not frozen: registering a backend sets an attribute on it
class Backend:
    """A backend that rewrites the padding, and hands the graph to `inner`.

    Dynamo compares backends to decide whether to recompile, so equal settings are equal.
    """

    inner: str | Callable[..., Any]
    settings: Options
    dynamic: bool | None = None  # torch.compile does not hand this to a backend
    announcer: Announcer | None = field(default=None, compare=False, repr=False)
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
        announce = self.announcer or self.settings.announce
        announce(decisions)
        if decisions:
            refresh(gm)
            for part in parts:
                part.recompile()
        if self.inner == "inductor":
            from .inductor import split_circular_crops  # slow to import

            for part in parts:
                split_circular_crops(part)
        inner = _resolve(self.inner, self.dynamic, **inner_options)
        if inner not in self._used:
            self._used.append(inner)
        with recomputing_pads(parts):
            return inner(gm, example_inputs)

    def reset(self) -> None:
        """Reset the inner backends. `torch.compiler.reset()` calls this."""
        while self._used:
            self._used.pop().reset()


def _resolve(
    inner: Any, dynamic: bool | None, mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """Wrap a backend as `torch.compile` does, to hand it `mode`, `options` and `dynamic`."""
    if inner != "inductor":
        return torch._TorchCompileWrapper(inner, mode, options, dynamic)
    from .inductor import with_negative_pads_unfused  # slow to import

    return torch._TorchCompileInductorWrapper(mode, with_negative_pads_unfused(options), dynamic)


def backend(inner: str | Callable[..., Any] = "inductor", **options: Any) -> Callable[..., Any]:
    """Make a `torch.compile` backend that rewrites the padding, and hands the graph to another.

    `backend="samepad"` is the same as `backend=fx_samepad.backend()`, and needs no import. Prefer
    `fx_samepad.compile` for a module: Dynamo calls a backend only after it has captured the
    original's padding code, which can take minutes.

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
    check_inner(inner)
    return Backend(inner, settings)


def check_inner(inner: object) -> None:
    """Raise unless `inner` is a backend or the name of one."""
    if isinstance(inner, str):
        if inner not in torch.compiler.list_backends(exclude_tags=()):
            names = ", ".join(torch.compiler.list_backends())
            raise ValueError(f"unknown inner backend {inner!r}; choose from {names}")
    elif not callable(inner):
        raise TypeError(f"a backend must be a name or a callable, not {type(inner).__name__}")


samepad = Backend("inductor", Options(uneven="auto"))
