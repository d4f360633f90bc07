"""A module that is finished only once pickle has given it its state."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ..graph.nodes.leaves import subclass
from ..modules.converted import Unregistered


def empty_module(kind: type[nn.Module], finish: Callable[[nn.Module], None]) -> nn.Module:
    """Make a module that becomes a `kind` when it gets its state, and then goes to `finish`."""

    def set_state(module: nn.Module, state: dict[str, object]) -> None:
        module.__class__ = kind
        module.__setstate__(state)
        finish(module)

    return object.__new__(
        subclass(kind.__name__, (Unregistered, kind), {"__setstate__": set_state})
    )
