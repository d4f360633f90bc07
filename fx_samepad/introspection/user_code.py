"""The class and the `forward` that the user wrote, also for a module that is converted."""

from __future__ import annotations

import inspect
import types

from torch import nn

from ..core.refusal import Location
from ..graph.nodes.leaves import plain_class
from .library import is_library

# On the subclass that a converted module has: the user's class.
USER_CLASS = "_samepad_user_class"
# On a converted module: its `Conversion`.
CONVERSION = "_samepad_conversion"
# On the `forward` of that subclass: the object that has the user's `forward`.
FORWARD_OWNER = "_samepad_forward_owner"


def user_class(module: nn.Module) -> type[nn.Module]:
    return vars(plain_class(module)).get(USER_CLASS, plain_class(module))


def owner_behind(forward: object) -> object:
    """Return what holds the user's `forward`, if this is the one that stands in front of it."""
    return vars(forward).get(FORWARD_OWNER) if type(forward) is types.FunctionType else None


def forward_of(module: nn.Module) -> object:
    """Return the function that the user wrote. One on the instance counts if it is bound to it."""
    own = vars(module).get("forward")
    if isinstance(own, types.MethodType) and own.__self__ is module:
        own = own.__func__
    forward = own or inspect.getattr_static(type(module), "forward")
    owner = owner_behind(forward)
    return inspect.getattr_static(owner, "forward") if owner else forward


def forward_location(module: nn.Module) -> Location | None:
    """Return where `forward` is defined; None if it is torch's, as that of a `Sequential`."""
    forward = forward_of(module)
    if isinstance(forward, types.FunctionType):
        forward = inspect.unwrap(forward)
    if not isinstance(forward, types.FunctionType) or is_library(forward):
        return None
    return Location(forward.__code__.co_filename, forward.__code__.co_firstlineno)
