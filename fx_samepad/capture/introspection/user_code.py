"""The class and the `forward` that the user wrote, also for a module that is converted."""

from __future__ import annotations

import inspect
import types

from torch import nn

from ...core.refusal import Location
from ...graph.nodes.leaves import plain_class
from .library import is_library

# On a class with a generated `forward`: the user's class, which it stands for.
USER_CLASS = "_samepad_user_class"


def user_class(module: nn.Module) -> type[nn.Module]:
    return vars(plain_class(module)).get(USER_CLASS, plain_class(module))


def forward_of(module: nn.Module) -> object:
    """The function that the user wrote. One on the instance counts if it is bound to it."""
    own = vars(module).get("forward")
    if isinstance(own, types.MethodType) and own.__self__ is module:
        return own.__func__
    return own or inspect.getattr_static(user_class(module), "forward")


def forward_location(module: nn.Module) -> Location | None:
    """Where `forward` is defined; None if it is not the user's, as that of a `Sequential`."""
    forward = forward_of(module)
    if isinstance(forward, types.FunctionType):
        forward = inspect.unwrap(forward)
    if not isinstance(forward, types.FunctionType) or is_library(forward):
        return None
    return Location(forward.__code__.co_filename, forward.__code__.co_firstlineno)
