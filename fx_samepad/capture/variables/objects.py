"""The proxy through which proved code sees an object of the user's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .. import frames
from .reads import Source

# Python looks these up on the class, so a proxy's class needs those that the real class has.
_SPECIAL_METHODS = (
    "__iter__ __next__ __reversed__ __len__ __contains__ __getitem__ __setitem__ __delitem__ "
    "__bool__ __eq__ __ne__ __hash__ __index__ __int__ __float__ __str__ __enter__ __exit__ "
    "__lt__ __le__ __gt__ __ge__ __neg__ __abs__"
).split()
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or".split()
_SPECIAL_METHODS += [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")]


class Handler(Protocol):
    """What answers for a proxy."""

    def read(self, proxy: object, target: ProxyTarget, name: str) -> object: ...

    def method(self, proxy: object, target: ProxyTarget, name: str) -> Any: ...

    def call(
        self,
        proxy: object,
        target: ProxyTarget,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object: ...

    def type_of(self, value: object) -> object: ...

    def note_write(self, target: ProxyTarget, name: str) -> None: ...

    def note_class(self, target: ProxyTarget) -> None: ...


@dataclass(frozen=True, eq=False)
class ProxyTarget:
    """The object behind a proxy. With no `source` the proved code made it, and may change it."""

    handler: Handler
    real: Any
    source: Source | None

    @staticmethod
    def of(value: object) -> ProxyTarget | None:
        if issubclass(type(value), _Proxy):
            return object.__getattribute__(value, "target")
        return None


def real_of(value: Any) -> Any:
    target = ProxyTarget.of(value)
    return value if target is None else target.real


def written_to(proxy: object) -> dict[str, object]:
    """The attributes that were set on a proxy. They never reach the real object."""
    return object.__getattribute__(proxy, "__dict__")


def proxy_for(target: ProxyTarget) -> Any:
    kind: type = type(target.real)
    proxy: object = object.__new__(_proxy_class(kind))
    object.__setattr__(proxy, "target", target)
    return proxy


class _Proxy:
    __slots__ = ("__dict__", "target")

    def __getattribute__(self, name: str) -> object:
        target: ProxyTarget = object.__getattribute__(self, "target")
        written = written_to(self)
        if name in written:
            return written[name]
        if name == "__dict__" and target.source is None:
            return written
        if name == "__class__":
            # `isinstance` and `super` in torch's own methods need the real class.
            return target.handler.type_of(self) if frames.caller_position() else type(target.real)
        return target.handler.read(self, target, name)

    def __setattr__(self, name: str, value: object) -> None:
        target: ProxyTarget = object.__getattribute__(self, "target")
        target.handler.note_write(target, name)
        written_to(self)[name] = value

    def __delattr__(self, name: str) -> None:
        setattr(self, name, None)


@functools.lru_cache(maxsize=1024)
def _proxy_class(kind: type) -> type:
    members: dict[str, object] = {"__slots__": (), "__hash__": object.__hash__}
    for name in _SPECIAL_METHODS:
        if class_attribute(kind, name) not in (None, vars(object).get(name)):
            members[name] = _forwarding(name)
    if class_attribute(kind, "__call__") is not None:
        members["__call__"] = _call
    return type(kind.__name__, (_Proxy,), members)


def _forwarding(name: str) -> Callable[..., object]:
    def method(self: _Proxy, *args: object) -> object:
        target: ProxyTarget = object.__getattribute__(self, "target")
        return target.handler.method(self, target, name)(*args)

    return method


def _call(self: _Proxy, /, *args: object, **kwargs: object) -> object:
    target: ProxyTarget = object.__getattribute__(self, "target")
    return target.handler.call(self, target, args, kwargs)


def class_attribute(kind: type, name: str, default: object = None) -> Any:
    """What a class or its bases hold under a name, with no descriptor run."""
    for base in kind.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return default
