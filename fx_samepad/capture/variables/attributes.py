"""How proved code reads an attribute through a proxy, following Python's own lookup."""

from __future__ import annotations

import functools
import types
from typing import Any

from torch import nn

from ...introspection.library import is_library
from ...introspection.references import own_attributes
from .. import frames, refusals
from ..allowed import module_attribute
from . import polyfills
from .base import Builder
from .children import Children
from .objects import ProxyTarget, class_attribute, real_of
from .reads import Source

_METHODS = (types.FunctionType, staticmethod, classmethod)
_BUILTIN_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_BUILTIN_DATA = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Attributes:
    """A property or a method is followed as code, so that its own reads are noted too."""

    def __init__(self, builder: Builder, children: Children) -> None:
        self._builder, self._children = builder, children

    def read(self, proxy: object, target: ProxyTarget, name: str) -> object:
        real, source = target.real, target.source
        if isinstance(real, types.ModuleType):
            return self._module_attribute(real, name)
        if isinstance(real, type):
            member = class_attribute(real, name)
            if isinstance(member, _METHODS):
                return self._bind(
                    member, self._builder.reads.constant(real).attribute(name), None, proxy
                )
            return self._data(target, name)
        if isinstance(real, nn.Module) and source is not None:
            found = self._children.attribute(real, source, name)
            if found is not NotImplemented:
                return found
        member = class_attribute(type(real), name)
        if isinstance(member, property):
            return self._builder.field(member, self._class_member(target, name), "fget")(proxy)
        if name in own_attributes(real) or not hasattr(type(member), "__get__"):
            return self._data(target, name)
        if isinstance(member, _METHODS + _BUILTIN_METHODS):
            if hasattr(real, "__dict__"):
                self._builder.reads.not_replaced(name, source)
            return self.method(proxy, target, name)
        if isinstance(member, _BUILTIN_DATA):
            return self._data(target, name)
        if type(member) is functools.cached_property and source is not None:
            return self._not_yet_cached(proxy, target, name)
        # It might write to the real object.
        return self._builder.recorder.unknown(refusals.unknown_descriptor(name, type(member)))

    def _not_yet_cached(self, proxy: object, target: ProxyTarget, name: str) -> object:
        """Work out a cached property, and leave it to an eager call to store it."""
        builder = self._builder
        member = class_attribute(type(target.real), name)
        builder.recorder.state.usage.fills_cache = True
        builder.side_effects.note_read(target.real, name)
        builder.reads.require(f"{name!r} not in {{0}}.__dict__", target.source)
        return builder.field(member, self._class_member(target, name), "func")(proxy)

    def method(self, proxy: object, target: ProxyTarget, name: str) -> Any:
        real, source = target.real, target.source
        member = class_attribute(type(real), name)
        if isinstance(member, _METHODS):
            member_source = self._class_member(target, name)
            return self._bind(member, member_source, proxy, None)
        for plain in (dict, list, tuple):  # a subclass of one, such as a dict with attributes
            if isinstance(real, plain) and source is not None:
                return getattr(
                    self._builder.copy(plain(real), source.then(f"{plain.__name__}({{}})")), name
                )
        return self._builder.proxy(getattr(real, name), None)

    def _bind(self, member: Any, source: Source, instance: object, kind: object) -> object:
        """Return a method as `instance` has it, or else as the class `kind` does."""
        if isinstance(member, classmethod):
            kind = self.type_of(instance) if kind is None else kind
            return types.MethodType(
                self._builder.wrap(member.__func__, source.attribute("__func__")), kind
            )
        if isinstance(member, staticmethod):
            return self._builder.wrap(member.__func__, source)
        function = self._builder.wrap(member, source)
        return function if instance is None else types.MethodType(function, instance)

    def _data(self, target: ProxyTarget, name: str) -> object:
        real, source = target.real, target.source
        if source is None:  # its own attributes are on the proxy, so this one is its class's
            return self._builder.field(type(real), self._builder.reads.constant(type(real)), name)
        self._builder.side_effects.note_read(real, name)
        if not hasattr(real, name):
            self._builder.reads.require(f"not hasattr({{0}}, {name!r})", source)
        return self._builder.field(real, source, name)

    def _module_attribute(self, module: types.ModuleType, name: str) -> object:
        value = module_attribute(module, name)
        self._builder.side_effects.note_read(vars(module), name)
        # Nobody replaces a library's functions, but its data may be ambient state.
        stays = is_library(module) and (callable(value) or isinstance(value, types.ModuleType))
        return self._builder.wrap(
            value, None if stays else self._builder.reads.constant(module).attribute(name)
        )

    def type_of(self, value: object) -> object:
        return self._builder.wrap(polyfills.real_type(value), None)

    def super_view(self, *args: object) -> object:
        kind, receiver = args or frames.super_arguments()
        order = type(real_of(receiver)).__mro__
        later = order[order.index(real_of(kind)) + 1 :]

        def inherited(_view: object, name: str) -> object:
            for base in later:
                member = vars(base).get(name)
                source = self._builder.reads.constant(base).attribute(name)
                if isinstance(member, property):
                    return self._builder.field(member, source, "fget")(receiver)
                if isinstance(member, _METHODS):
                    return self._bind(member, source, receiver, None)
                if name in vars(base):
                    return getattr(super(real_of(kind), receiver), name)
            raise AttributeError(name)

        return type("super", (), {"__getattribute__": inherited})()

    def _class_member(self, target: ProxyTarget, name: str) -> Source:
        if target.source is None:
            return self._builder.reads.constant(type(target.real)).attribute(name)
        return target.source.then("type({})").attribute(name)
