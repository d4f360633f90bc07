"""How captured code reads an attribute of a lent object, following Python's own lookup."""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

from torch import nn

from . import shadow
from .assumptions import Source, is_not_replaced, is_plain, then
from .bytecode import super_arguments
from .library import is_library
from .loans import Loan, class_attribute, real_of
from .references import own_attributes

if TYPE_CHECKING:
    from .lender import Lender

_METHODS = (types.FunctionType, staticmethod, classmethod)
_BUILTIN_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_BUILTIN_DATA = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Attributes:
    """A property or a method is lent as code, so that its own reads are seen too."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender

    def read(self, proxy: object, loan: Loan, name: str) -> object:
        real, source = loan.real, loan.source
        if isinstance(real, types.ModuleType):
            return self._module_attribute(real, name)
        if isinstance(real, type):
            member = class_attribute(real, name)
            if isinstance(member, _METHODS):
                return self._bound(member, self._lender.constant(real).attribute(name), None, proxy)
            return self._data(loan, name)
        if isinstance(real, nn.Module) and source is not None:
            found = self._lender.children.attribute(real, source, name)
            if found is not NotImplemented:
                return found
        member = class_attribute(type(real), name)
        if isinstance(member, property):
            return self._lender.field(member, self._class_member(loan, name), "fget")(proxy)
        if name in own_attributes(real) or not hasattr(type(member), "__get__"):
            return self._data(loan, name)
        if isinstance(member, _METHODS + _BUILTIN_METHODS):
            if hasattr(real, "__dict__"):
                self._lender.assume(is_not_replaced(name), source)
            return self.method(proxy, loan, name)
        if isinstance(member, _BUILTIN_DATA):
            return self._data(loan, name)
        if type(member) is functools.cached_property and source is not None:
            return self._not_yet_cached(proxy, loan, name)
        # It might write to the real object.
        return self._lender.recorder.guess_value(
            f"it reads {name}, which is a {type(member).__name__}"
        )

    def _not_yet_cached(self, proxy: object, loan: Loan, name: str) -> object:
        """The value is worked out here. By the time of a call, the cache may hold it too."""
        lender, source = self._lender, loan.source
        member = class_attribute(type(loan.real), name)
        value = lender.field(member, self._class_member(loan, name), "func")(proxy)
        if not is_plain(value):
            lender.recorder.refuse(f"its cached property {name} is not filled; run it once first")
            return value
        lender.children.note_read(loan.real, name)
        cached = f"{{}}.__dict__.get({name!r}, {lender.constants.name(value)})"
        lender.assume_equal(value, then(source, cached))
        # The first real call runs the user's code, which fills the cache.
        lender.assume(f"{name!r} in {{0}}.__dict__ or is_traced or is_compiling()", source)
        return value

    def method(self, proxy: object, loan: Loan, name: str) -> Any:
        real, source = loan.real, loan.source
        member = class_attribute(type(real), name)
        if isinstance(member, _METHODS):
            member_source = self._class_member(loan, name)
            return self._bound(member, member_source, proxy, self.type_of(proxy))
        for plain in (dict, list, tuple):  # a subclass of one, such as a dict with attributes
            if isinstance(real, plain) and source is not None:
                return getattr(
                    self._lender.copy(plain(real), source.then(f"{plain.__name__}({{}})")), name
                )
        return self._lender.proxy(getattr(real, name), None)

    def _bound(self, member: Any, source: Source, instance: object, kind: object) -> object:
        """A method as `instance` has it, or as its class does if there is no instance."""
        if isinstance(member, classmethod):
            return types.MethodType(
                self._lender.lend(member.__func__, source.attribute("__func__")), kind
            )
        if isinstance(member, staticmethod):
            return self._lender.lend(member.__func__, source)
        function = self._lender.lend(member, source)
        return function if instance is None else types.MethodType(function, instance)

    def _data(self, loan: Loan, name: str) -> object:
        real, source = loan.real, loan.source
        if source is None:  # its own attributes are on the proxy, so this one is its class's
            return self._lender.field(type(real), self._lender.constant(type(real)), name)
        self._lender.children.note_read(real, name)
        if not hasattr(real, name):
            self._lender.assume(f"not hasattr({{0}}, {name!r})", source)
        return self._lender.field(real, source, name)

    def _module_attribute(self, module: types.ModuleType, name: str) -> object:
        value = getattr(module, name)
        self._lender.children.note_read(vars(module), name)
        # Nobody replaces a library's functions, but its data may be ambient state.
        stays = is_library(module) and (callable(value) or isinstance(value, types.ModuleType))
        return self._lender.lend(
            value, None if stays else self._lender.constant(module).attribute(name)
        )

    def type_of(self, value: object) -> object:
        return self._lender.lend(shadow.real_type(value), None)

    def super_view(self, *args: object) -> object:
        kind, receiver = args or super_arguments()
        order = type(real_of(receiver)).__mro__
        later = order[order.index(real_of(kind)) + 1 :]

        def inherited(_view: object, name: str) -> object:
            for base in later:
                member = vars(base).get(name)
                source = self._lender.constant(base).attribute(name)
                if isinstance(member, property):
                    return self._lender.field(member, source, "fget")(receiver)
                if isinstance(member, _METHODS):
                    return self._bound(member, source, receiver, self.type_of(receiver))
                if name in vars(base):
                    return getattr(super(real_of(kind), receiver), name)
            raise AttributeError(name)

        return type("super", (), {"__getattribute__": inherited})()

    def _class_member(self, loan: Loan, name: str) -> Source:
        if loan.source is None:
            return self._lender.constant(type(loan.real)).attribute(name)
        return loan.source.then("type({})").attribute(name)
