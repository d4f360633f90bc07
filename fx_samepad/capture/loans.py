"""The proxy through which captured code sees an object of the user's. A `Lender` answers for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .assumptions import Source
from .bytecode import caller_is_captured

if TYPE_CHECKING:
    from .lender import Lender

# Python looks these up on the class, so a proxy's class needs those that the real class has.
_SPECIAL_METHODS = (
    "__iter__ __next__ __reversed__ __len__ __contains__ __getitem__ __setitem__ __delitem__ "
    "__bool__ __eq__ __ne__ __hash__ __index__ __int__ __float__ __str__ __enter__ __exit__"
).split()


@dataclass(frozen=True, eq=False)
class Loan:
    """An object with no `source` was made by the captured code, which is free to change it."""

    lender: Lender
    real: Any
    source: Source | None

    @staticmethod
    def of(value: object) -> Loan | None:
        if issubclass(type(value), _Proxy):
            return object.__getattribute__(value, "loan")
        return None

    @staticmethod
    def holds_only_lent(value: object) -> bool:
        loan = Loan.of(value)
        return loan is not None and loan.source is not None


def real_of(value: Any) -> Any:
    loan = Loan.of(value)
    return value if loan is None else loan.real


def written_to(proxy: object) -> dict[str, object]:
    """The attributes that were set on a proxy. They never reach the real object."""
    return object.__getattribute__(proxy, "__dict__")


def proxy_for(loan: Loan) -> Any:
    kind: type = type(loan.real)
    proxy: object = object.__new__(_proxy_class(kind))
    object.__setattr__(proxy, "loan", loan)
    return proxy


class _Proxy:
    __slots__ = ("__dict__", "loan")

    def __getattribute__(self, name: str) -> object:
        loan: Loan = object.__getattribute__(self, "loan")
        written = written_to(self)
        if name in written:
            return written[name]
        if name == "__dict__" and loan.source is None:
            return written
        if name == "__class__":
            # `isinstance` and `super` in torch's own methods need the real class.
            return loan.lender.attributes.type_of(self) if caller_is_captured() else type(loan.real)
        return loan.lender.attributes.read(self, loan, name)

    def __setattr__(self, name: str, value: object) -> None:
        written_to(self)[name] = value

    def __delattr__(self, name: str) -> None:
        written_to(self)[name] = None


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
        loan: Loan = object.__getattribute__(self, "loan")
        return loan.lender.attributes.method(self, loan, name)(*args)

    return method


def _call(self: _Proxy, /, *args: object, **kwargs: object) -> object:
    loan: Loan = object.__getattribute__(self, "loan")
    return loan.lender.calls.call(self, loan, args, kwargs)


def class_attribute(kind: type, name: str, default: object = None) -> Any:
    """What a class or its bases hold under a name, with no descriptor run."""
    for base in kind.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return default
