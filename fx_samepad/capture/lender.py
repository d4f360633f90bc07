"""All that captured code can touch comes from here, so nothing is read unnoticed or written at all.

Plain data is lent as it is, a container as a copy, a tensor as a token, and any other object as a
proxy. A function runs as a clone whose globals and closure are lent in the same way. Each value
that is lent adds the assumption that it will be the same when the module is called.
"""

from __future__ import annotations

import builtins
import collections
import copy
import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from . import shadow
from .assumptions import Assumption, Assumptions, Source, is_plain
from .bytecode import CapturedGlobals, IdentityWatch, super_arguments
from .children import Children, Tree
from .library import home_of, is_harmless, is_library
from .loans import Loan, class_attribute, proxy_for, real_of, written_to
from .record import Recorder
from .references import own_attributes

_WRITES = "its forward writes to the module or to other state"
_SEQUENCES = (list, tuple, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_METHODS = (types.FunctionType, staticmethod, classmethod)
_BUILTIN_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_BUILTIN_DATA = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Lender:
    """Serves one run. A `source` of None means that the value needs no assumption."""

    def __init__(self, tree: Tree, recorder: Recorder, assumptions: Assumptions) -> None:
        self.recorder, self.constants = recorder, assumptions.constants
        self._assumptions = assumptions
        self._children = Children(self, tree)
        self.identity_watch = IdentityWatch(functools.partial(shadow.check_identity, recorder))
        self._lent: dict[int, tuple[object, Source | None, object]] = {}  # real, source, stand-in
        self._unchanged: list[Callable[[], bool]] = []
        self._shadows: dict[int, object] = {
            id(isinstance): shadow.is_instance,
            id(issubclass): shadow.is_subclass,
            id(torch.is_tensor): shadow.is_tensor,
            id(type): self.type_of,
            id(super): self._super,
            **(shadow.FOR_SYMBOLS if recorder.witness is None else {}),
        }

    def assume(self, test: str, *sources: Source | None) -> None:
        known = tuple(source for source in sources if source is not None)
        if len(known) == len(sources):
            self._assumptions.add(Assumption(test, known), late=self._children.ran_unseen_code)

    def assume_equal(self, value: object, source: Source | None) -> None:
        if source is not None:
            self.assume(self.constants.equality(value), source)

    def is_first_time(self, topic: Hashable) -> bool:
        """Whether no earlier run has made the assumptions about something."""
        return self._assumptions.is_new(topic)

    def constant(self, value: object) -> Source:
        return Source(None, self.constants.name(value))

    def refuse_writes(self) -> None:
        if not all(unchanged() for unchanged in self._unchanged):
            self.recorder.refuse(_WRITES)

    # Values.

    def lend(self, value: Any, source: Source | None) -> Any:
        self.recorder.spend()
        kind = type(value)
        if is_plain(value):
            self.assume_equal(value, source)
            return value
        if _is_fixed(value):
            if not (kind is types.ModuleType and is_library(value)):
                self.assume(self.constants.identity(value), source)
            source = self.constant(value)
        if id(value) not in self._lent:
            self._lent[id(value)] = value, source, None  # a container may hold itself
            self._lent[id(value)] = value, source, self._stand_in(value, source)
        _, first_source, stand_in = self._lent[id(value)]
        if source != first_source:
            self.assume("{0} is {1}", source, first_source)
        return stand_in

    def lend_root(self, module: nn.Module, source: Source) -> Any:
        """The module's own class is about to change, so nothing is assumed of it."""
        self._lent[id(module)] = module, source, self._proxy(module, source)
        return self.lend(module, source)

    def _stand_in(self, value: Any, source: Source | None) -> object:
        kind = type(value)
        if id(value) in self._shadows:
            return self._shadows[id(value)]
        if issubclass(kind, torch.Tensor):
            return self._children.tensor(value, source)
        if kind in (*_SEQUENCES, *_MAPPINGS, set, np.ndarray) or hasattr(kind, "_fields"):
            return self._copy(value, source)
        if kind is types.MethodType:
            function = self.lend(value.__func__, _then(source, "{}.__func__"))
            return types.MethodType(
                function, self.lend(value.__self__, _then(source, "{}.__self__"))
            )
        if kind is functools.partial:
            parts = ("func", "args", "keywords")
            function, args, keywords = (self._field(value, source, name) for name in parts)
            return functools.partial(function, *args, **keywords)
        if _is_fixed(value):
            return value if _needs_no_watching(value) else self._proxy(value, source)
        if kind is types.FunctionType:  # a closure, which a copy of the model may hold a copy of
            self.assume(f"{{0}}.__code__ is {self.constants.name(value.__code__)}", source)
        else:
            self._children.assume_class(value, source)
        return self._proxy(value, source)

    def _field(self, holder: object, source: Source | None, name: str) -> Any:
        return self.lend(getattr(holder, name), source and source.attribute(name))

    def _proxy(self, value: object, source: Source | None) -> object:
        proxy = proxy_for(Loan(self, value, source or self.constant(value)))
        self._unchanged.append(lambda: not written_to(proxy))
        return proxy

    def _copy(self, container: Any, source: Source | None) -> object:
        name, kind = self.constants.name, type(container)
        if not isinstance(container, tuple):
            self._children.note_container(container)
        if kind is np.ndarray or kind is set:
            if container.dtype.hasobject if kind is np.ndarray else not is_plain(tuple(container)):
                self.recorder.refuse(f"it uses a {kind.__name__} of objects")
            same = np.array_equal if kind is np.ndarray else set.__eq__
            self.assume(f"{name(same)}({{0}}, {self.constants.snapshot(container)})", source)
            private = container.copy()
            self._unchanged.append(lambda: bool(same(private, container)))
            return private

        self.assume(f"type({{0}}) is {name(kind)} and len({{0}}) == {len(container)}", source)
        keys = tuple(container) if kind in _MAPPINGS else tuple(range(len(container)))
        items = [self.lend(container[key], _then(source, f"{{}}[{name(key)}]")) for key in keys]
        if isinstance(container, tuple):
            return tuple(items) if kind is tuple else kind._make(items)
        private = copy.copy(container)
        private.clear()
        if kind in _MAPPINGS:
            self.assume(f"tuple({{0}}) == {self.constants.snapshot(container, tuple)}", source)
            private.update(zip((self.lend(key, None) for key in keys), items, strict=True))
        else:
            private.extend(items)
        before = copy.copy(private)
        self._unchanged.append(lambda: _identities(private) == _identities(before))
        return private

    # Attributes.

    def attribute(self, proxy: object, loan: Loan, name: str) -> object:
        real, source = loan.real, loan.source
        if isinstance(real, types.ModuleType):
            return self._module_attribute(real, name)
        if isinstance(real, type):
            member = class_attribute(real, name)
            if isinstance(member, _METHODS):
                return self._bound(member, self.constant(real).attribute(name), None, proxy)
            return self._data(loan, name)
        if isinstance(real, nn.Module) and source is not None:
            found = self._children.attribute(real, source, name)
            if found is not NotImplemented:
                return found
        member = class_attribute(type(real), name)
        if isinstance(member, property):
            return self._field(member, _class_member(source, real, name, self), "fget")(proxy)
        if name in own_attributes(real) or not hasattr(type(member), "__get__"):
            return self._data(loan, name)
        if isinstance(member, _METHODS + _BUILTIN_METHODS):
            if hasattr(real, "__dict__"):
                self.assume(f"{name!r} not in {{0}}.__dict__", source)
            return self.method(proxy, loan, name)
        if isinstance(member, _BUILTIN_DATA):
            return self._data(loan, name)
        # Such as `functools.cached_property`, which would write to the real object.
        return self.recorder.guess_value(f"it reads {name}, which is a {type(member).__name__}")

    def method(self, proxy: object, loan: Loan, name: str) -> Any:
        real, source = loan.real, loan.source
        member = class_attribute(type(real), name)
        if isinstance(member, _METHODS):
            member_source = _class_member(source, real, name, self)
            return self._bound(member, member_source, proxy, self.type_of(proxy))
        for plain in (dict, list, tuple):  # a subclass of one, such as a dict with attributes
            if isinstance(real, plain) and source is not None:
                return getattr(
                    self._copy(plain(real), source.then(f"{plain.__name__}({{}})")), name
                )
        return self._proxy(getattr(real, name), None)

    def _bound(self, member: Any, source: Source, instance: object, kind: object) -> object:
        """A method as `instance` has it, or as its class does if there is no instance."""
        if isinstance(member, classmethod):
            return types.MethodType(self.lend(member.__func__, source.attribute("__func__")), kind)
        if isinstance(member, staticmethod):
            return self.lend(member.__func__, source)
        function = self.lend(member, source)
        return function if instance is None else types.MethodType(function, instance)

    def _data(self, loan: Loan, name: str) -> object:
        real, source = loan.real, loan.source
        if source is None:  # its own attributes are on the proxy, so this one is its class's
            return self._field(type(real), self.constant(type(real)), name)
        self._children.note_read(real, name)
        if not hasattr(real, name):
            self.assume(f"not hasattr({{0}}, {name!r})", source)
        return self._field(real, source, name)

    def _module_attribute(self, module: types.ModuleType, name: str) -> object:
        value = getattr(module, name)
        self._children.note_read(vars(module), name)
        # Nobody replaces a library's functions, but its data may be ambient state.
        stays = is_library(module) and (callable(value) or isinstance(value, types.ModuleType))
        return self.lend(value, None if stays else self.constant(module).attribute(name))

    def type_of(self, value: object) -> object:
        return self.lend(shadow.real_type(value), None)

    def _super(self, *args: object) -> object:
        kind, receiver = args or super_arguments()
        order = type(real_of(receiver)).__mro__
        later = order[order.index(real_of(kind)) + 1 :]

        def inherited(_view: object, name: str) -> object:
            for base in later:
                member = vars(base).get(name)
                source = self.constant(base).attribute(name)
                if isinstance(member, property):
                    return self._field(member, source, "fget")(receiver)
                if isinstance(member, _METHODS):
                    return self._bound(member, source, receiver, self.type_of(receiver))
                if name in vars(base):
                    return getattr(super(real_of(kind), receiver), name)
            raise AttributeError(name)

        return type("super", (), {"__getattribute__": inherited})()

    # Calls.

    def call(
        self, proxy: object, loan: Loan, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        real = loan.real
        if isinstance(real, nn.Module):
            return self._children.call(proxy, loan, args, kwargs)
        if hasattr(type(real), "cache_info"):  # a cache would need to hash a size
            return self._field(real, loan.source, "__wrapped__")(*args, **kwargs)
        if isinstance(real, type) and _can_build(real):
            instance = proxy_for(Loan(self, object.__new__(real), None))
            if isinstance(class_attribute(real, "__init__"), types.FunctionType):
                instance.__init__(*args, **kwargs)
            return instance
        if isinstance(real, types.FunctionType) and not is_library(real):
            return self._clone(real, loan.source)(*args, **kwargs)
        if isinstance(class_attribute(type(real), "__call__"), types.FunctionType):
            return self.method(proxy, loan, "__call__")(*args, **kwargs)
        return self._refuse_call(real, args, kwargs)

    def _refuse_call(
        self, function: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        if hasattr(function, "__wrapped__"):
            self.recorder.refuse("it runs under a decorator such as torch.no_grad")
            return self._field(function, None, "__wrapped__")(*args, **kwargs)
        name = getattr(function, "__qualname__", type(function).__name__)
        home = home_of(function).partition("._")[0]
        if home not in ("None", "builtins"):
            name = f"{home}.{name}"
        # A function that it was given, as `checkpoint` is, would have been called.
        self.recorder.sightings.missed_code |= any(map(callable, args))
        return self.recorder.guess_value(f"it calls {name}, which the proof cannot follow", *args)

    def _clone(self, function: types.FunctionType, source: Source | None) -> Callable[..., object]:
        cells = []
        for index, cell in enumerate(function.__closure__ or ()):
            is_class = function.__code__.co_freevars[index] == "__class__"
            step = f"{{}}.__closure__[{index}].cell_contents"
            cells.append(self._cell(cell, None if is_class else _then(source, step)))
        self.identity_watch.expect(function.__code__)
        scope = _Globals(self, function.__globals__)
        self._unchanged.append(lambda: scope.keys() == {"__builtins__"})
        clone = types.FunctionType(function.__code__, scope, closure=tuple(cells))
        if function.__defaults__:
            clone.__defaults__ = self._field(function, source, "__defaults__")
        if function.__kwdefaults__:
            clone.__kwdefaults__ = self._field(function, source, "__kwdefaults__")
        return clone

    def _cell(self, cell: types.CellType, source: Source | None) -> types.CellType:
        if cell == types.CellType():  # it is not assigned yet
            return types.CellType()
        contents = self.lend(cell.cell_contents, source)
        private = types.CellType(contents)
        self._unchanged.append(lambda: private.cell_contents is contents)
        return private

    def global_value(self, real: dict[str, Any], name: str) -> object:
        if name not in real:
            if not hasattr(builtins, name):
                raise KeyError(name)  # which Python turns into a NameError
            return self.lend(getattr(builtins, name), None)
        self._children.note_read(real, name)
        module = sys.modules.get(real.get("__name__", ""))
        if module is not None and own_attributes(module) is real:
            return self.lend(real[name], self.constant(module).attribute(name))
        return self.lend(real[name], self.constant(real).then(f"{{}}[{name!r}]"))


class _Globals(CapturedGlobals):
    """It stays empty, so that every read comes to `__missing__` and a write shows."""

    def __init__(self, lender: Lender, real: dict[str, Any]) -> None:
        def lend_import(name: str, _globals: object, _locals: object, *rest: Any) -> object:
            return lender.lend(builtins.__import__(name, real, None, *rest), None)

        super().__init__(__builtins__={"__import__": lend_import})
        self._lender, self._real = lender, real

    def __missing__(self, name: str) -> object:
        return self._lender.global_value(self._real, name)


def _then(source: Source | None, step: str) -> Source | None:
    return source and source.then(step)


def _class_member(source: Source | None, real: object, name: str, lender: Lender) -> Source:
    kind = source.then("type({})") if source else lender.constant(type(real))
    return kind.attribute(name)


def _is_fixed(value: object) -> bool:
    """Whether the value is code, which copies of a model share, so that its identity says all."""
    kind = type(value)
    if type(value) is types.FunctionType:
        return is_library(value) or set(value.__code__.co_freevars) <= {"__class__"}
    if issubclass(kind, type | types.ModuleType):
        return True
    is_callable = class_attribute(kind, "__call__") is not None
    binds = issubclass(kind, (types.MethodType, functools.partial, nn.Module))
    return is_callable and is_library(kind) and not binds


def _needs_no_watching(value: object) -> bool:
    if isinstance(value, type) and issubclass(value, BaseException | enum.Enum | tuple):
        return True
    if isinstance(value, types.ModuleType) or hasattr(type(value), "cache_info"):
        return False
    is_users = isinstance(value, type | types.FunctionType) and not is_library(value)
    return not is_users and is_harmless(value)


def _can_build(kind: type) -> bool:
    """Whether the class is the user's, and has no part in C that a proxy would lack."""
    return not is_library(kind) and kind.__new__ is object.__new__


def _identities(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]
