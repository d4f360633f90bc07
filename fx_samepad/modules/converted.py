"""The one subclass that converted modules of a user's class have. Its `forward` is:

    def forward(self, x, mask=None):
        proved = proved_call(self, Block.forward, (x, mask), {})
        return Block.forward(self, x, mask) if proved is None else proved()

It also says how to pickle and how to script such a module.

A `forward` on the instance would need no class. But torch.fx passes over it at the root, and a
replica from `DataParallel` or `copy.copy` would go on calling the module that it was copied from.
"""

from __future__ import annotations

import functools
import inspect
import threading
import types
import weakref
from typing import Any

from torch import nn

from ..graph.nodes.leaves import change_class, plain_class, subclass
from ..introspection.library import is_library
from ..introspection.user_code import (
    CONVERSION,
    FORWARD_OWNER,
    USER_CLASS,
    owner_behind,
    user_class,
)
from ..nn.dynamo import define
from .conversion import Conversion
from .dispatch import proved_call
from .scripting import scriptable

_FORWARD = """\
def forward{signature}:
    # {name}
    samepad_call = samepad_proved_call({self}, samepad_owner.forward, ({args}), {{{kwargs}}})
    if samepad_call is None:
        return samepad_owner.forward({self}, {passed})
    return samepad_call()
"""
_SUBCLASSES = weakref.WeakValueDictionary[tuple[type, object], type[nn.Module]]()
_LOCK = threading.Lock()


class Unregistered(nn.Module):
    """A first base, which hides a class of ours from a user's class that lists its subclasses."""

    def __init_subclass__(cls) -> None:
        pass


class _Converted(Unregistered):
    def __reduce_ex__(self, _protocol: object) -> tuple[object, ...]:
        kind = user_class(self)
        owner = owner_behind(vars(subclass_in(self))["forward"])
        own_forward = None if owner is kind else vars(owner)["forward"]
        return new_module, (kind, own_forward), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        module = scriptable(self, subclass_in(self))
        own = getattr(user_class(self), "__prepare_scriptable__", None)
        return own(module) if own else module


def new_module(kind: type[nn.Module], own_forward: types.FunctionType | None) -> nn.Module:
    """Make the empty module that pickle or `copy` then fills. Stored models name this function."""
    return object.__new__(_subclass_of(kind, own_forward))


def subclass_in(module: nn.Module) -> type[nn.Module]:
    """Return our subclass among the classes of a converted module."""
    return next(kind for kind in type(module).__mro__ if _Converted in kind.__bases__)


def install(module: nn.Module, conversion: Conversion | None) -> None:
    """Give the module the subclass. With no `conversion` it always runs the user's code."""
    if "forward" in vars(module):
        change_class(module, _subclass_of(user_class(module), vars(module).pop("forward").__func__))
    elif USER_CLASS in vars(plain_class(module)):  # it may have been made ready to script
        change_class(module, subclass_in(module))
    elif not owner_behind(inspect.getattr_static(type(module), "forward")):
        change_class(module, _subclass_of(plain_class(module), None))
    if conversion:
        vars(module)[CONVERSION] = conversion


def uninstall(module: nn.Module) -> None:
    owner = owner_behind(vars(subclass_in(module))["forward"])
    change_class(module, user_class(module))
    vars(module).pop(CONVERSION, None)
    if not isinstance(owner, type):
        module.forward = types.MethodType(vars(owner)["forward"], module)


def _subclass_of(kind: type[nn.Module], own_forward: types.FunctionType | None) -> type[nn.Module]:
    """`own_forward` is a function that was bound to an instance, in place of the class's."""
    with _LOCK:
        known = _SUBCLASSES.get((kind, own_forward))
        if known is None:
            known = _SUBCLASSES[kind, own_forward] = _new_subclass(kind, own_forward)
        return known


def _new_subclass(kind: type[nn.Module], own_forward: types.FunctionType | None) -> type[nn.Module]:
    owner = types.SimpleNamespace(forward=own_forward) if own_forward else kind
    # `save_pretrained` stores a class by these names. torch.fx would take one in torch for a leaf.
    home = __name__ if is_library(kind) else kind.__module__
    names = {"__module__": home, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    own, inherited = _around_dynamic_super(kind)
    members = own | names | {USER_CLASS: kind, "forward": _forward_for(owner, kind, home)}
    skipping = (
        [subclass(kind.__name__, (Unregistered, kind), inherited | names)] if inherited else []
    )
    return subclass(kind.__name__, (_Converted, *(skipping or [kind])), members)


def _around_dynamic_super(kind: type) -> tuple[dict[str, object], dict[str, object]]:
    """Return the members that keep `super(self.__class__, self).method()` from calling itself.

    That call finds the class right behind ours. So ours gets the user's method, and a class in
    between gets the one that the user's class has inherited.
    """
    own, inherited = {}, {}
    for name, member in vars(kind).items():
        code = getattr(member, "__code__", None) if type(member) is types.FunctionType else None
        if (
            code
            and "super" in code.co_names
            and not {"__class__", "type"}.isdisjoint(code.co_names)
        ):
            bases = [base for base in kind.__mro__[1:] if name in vars(base)]
            if bases:
                own[name], inherited[name] = member, vars(bases[0])[name]
    return own, inherited


def _forward_for(owner: Any, kind: type, home: str) -> types.FunctionType:
    """Write `forward` with the user's signature, which torch.fx and export read off its code."""
    original = owner.forward
    parameters = [
        parameter.replace(default=parameter.empty, annotation=parameter.empty)
        for parameter in inspect.signature(original, follow_wrapped=False).parameters.values()
    ]
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        parameters.insert(0, inspect.Parameter("samepad_self", inspect.Parameter.POSITIONAL_ONLY))
    args, kwargs, keywords = [], [], []
    for parameter in parameters[1:]:
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs.append(f"{parameter.name!r}: {parameter.name}")
            keywords.append(f"{parameter.name}={parameter.name}")
        elif parameter.kind is parameter.VAR_KEYWORD:
            kwargs.append(str(parameter))
            keywords.append(str(parameter))
        else:
            args.append(f"{parameter}, ")
    code = _FORWARD.format(
        signature=inspect.Signature(parameters),
        name=ascii(kind.__qualname__),  # Dynamo tells functions apart by their file
        self=parameters[0].name,
        args="".join(args),
        kwargs=", ".join(kwargs),
        passed="".join(args) + ", ".join(keywords),
    )
    forward = define("forward", code, {"samepad_proved_call": proved_call, "samepad_owner": owner})
    functools.update_wrapper(forward, original)
    forward.__defaults__, forward.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    forward.__module__ = home
    setattr(forward, FORWARD_OWNER, owner)
    return forward
