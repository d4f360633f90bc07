"""The one subclass that converted modules of a user's class have.

It adds a `forward` from `stubs`, and says how to pickle and how to script such a module.

A `forward` on the instance would need no class. But torch.fx passes over it at the root, and a
replica from `DataParallel` or `copy.copy` would go on calling the module that it was copied from.
"""

from __future__ import annotations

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
    USER_CLASS,
    owner_behind,
    user_class,
)
from .conversion import Conversion
from .scripting import members_to_script
from .stubs import stub_for

_OWN_FORWARD = "_samepad_own_forward"
_SUBCLASSES = weakref.WeakValueDictionary[tuple[object, ...], type[nn.Module]]()
_LOCK = threading.Lock()


class Unregistered(nn.Module):
    """A first base, which hides a class of ours from a user's class that lists its subclasses."""

    def __init_subclass__(cls) -> None:
        pass


class _Converted(Unregistered):
    def __reduce_ex__(self, protocol: Any) -> Any:
        kind = user_class(self)
        if kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__:
            return new_module, (kind, _own_forward(self)), self.__getstate__()
        # The user's code builds the module anew, and so as its own class.
        reduced: Any = kind.__reduce_ex__(self, protocol)
        make, args, *rest = reduced
        make, *args = (kind if part is type(self) else part for part in (make, *args))
        return make, tuple(args), *rest

    def __prepare_scriptable__(self) -> nn.Module:
        """Change the class in place. torch would put a copy into the model itself."""
        kind, own_forward = user_class(self), _own_forward(self)
        eager = vars(_subclass_of(kind, own_forward))["forward"]
        methods = members_to_script(self, eager)
        key = kind, own_forward, *(method.__code__.co_filename for method in methods.values())
        # TorchScript takes the attributes' types from the first class that has annotations.
        annotations = next(filter(None, map(inspect.get_annotations, kind.__mro__)))
        members = {**methods, "__annotations__": annotations}
        with _LOCK:  # the name of a generated file is a hash of its code
            scriptable = _SUBCLASSES.setdefault(key, _new_subclass(kind, own_forward, members))
        change_class(self, scriptable)
        own = getattr(kind, "__prepare_scriptable__", None)
        return own(self) if own else self


def new_module(kind: type[nn.Module], own_forward: types.FunctionType | None) -> nn.Module:
    """Make the empty module that pickle or `copy` then fills. Stored models name this function."""
    return object.__new__(_subclass_of(kind, own_forward))


def _own_forward(module: nn.Module) -> types.FunctionType | None:
    """Return the function that was bound to a converted module, in place of its class's."""
    return getattr(type(module), _OWN_FORWARD)


def install(module: nn.Module, conversion: Conversion | None) -> None:
    """Give the module the subclass. With no `conversion` it always runs the user's code."""
    if "forward" in vars(module):
        change_class(module, _subclass_of(user_class(module), vars(module).pop("forward").__func__))
    elif USER_CLASS in vars(plain_class(module)):  # it may have been made ready to script
        change_class(module, _subclass_of(user_class(module), _own_forward(module)))
    elif not owner_behind(inspect.getattr_static(type(module), "forward")):
        change_class(module, _subclass_of(plain_class(module), None))
    if conversion:
        vars(module)[CONVERSION] = conversion


def uninstall(module: nn.Module) -> None:
    own_forward = _own_forward(module)
    change_class(module, user_class(module))
    vars(module).pop(CONVERSION, None)
    if own_forward:
        module.forward = types.MethodType(own_forward, module)


def _subclass_of(kind: type[nn.Module], own_forward: types.FunctionType | None) -> type[nn.Module]:
    with _LOCK:
        known = _SUBCLASSES.get((kind, own_forward))
        if known is None:
            owner = types.SimpleNamespace(forward=own_forward) if own_forward else kind
            forward = stub_for(owner, kind.__qualname__)
            forward.__module__ = _home_of(kind)
            known = _new_subclass(kind, own_forward, {"forward": forward})
            _SUBCLASSES[kind, own_forward] = known
        return known


def _new_subclass(
    kind: type[nn.Module], own_forward: types.FunctionType | None, methods: dict[str, Any]
) -> type[nn.Module]:
    # `save_pretrained` stores a class by these names.
    home = _home_of(kind)
    names = {"__module__": home, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    own, inherited = _around_dynamic_super(kind)
    members = own | names | methods | {USER_CLASS: kind, _OWN_FORWARD: own_forward}
    skipping = (
        [subclass(kind.__name__, (Unregistered, kind), inherited | names)] if inherited else []
    )
    return subclass(kind.__name__, (_Converted, *(skipping or [kind])), members)


def _home_of(kind: type) -> str:
    """Return the `__module__` of the subclass. torch.fx would take one in torch for a leaf."""
    return __name__ if is_library(kind) else kind.__module__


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
