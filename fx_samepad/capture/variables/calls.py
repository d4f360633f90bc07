"""How proved code calls a proxy.

A function of the user's runs as a clone, whose globals, closure and defaults are wrapped like any
other value. A call that cannot be followed in that way refuses.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...introspection.library import home_of, is_library
from ...introspection.references import own_attributes
from .. import frames, refusals
from ..allowed import is_followed, module_attribute, switch_name
from .base import Builder
from .children import Children
from .objects import ProxyTarget, class_attribute, proxy_for
from .reads import Source, then

_SWITCH_OPTIONS = (type(None), bool, str, torch.dtype)


class Calls:
    def __init__(self, builder: Builder, children: Children) -> None:
        self._builder, self._children = builder, children

    def call(
        self,
        proxy: object,
        target: ProxyTarget,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        real = target.real
        if isinstance(real, nn.Module):
            return self._children.call(proxy, target, args, kwargs)
        if hasattr(type(real), "cache_info"):  # a cache would need to hash a size
            return self._builder.field(real, target.source, "__wrapped__")(*args, **kwargs)
        if switch := switch_name(real):
            return self._switch(switch, args, kwargs)
        if isinstance(real, type) and _can_build(real):
            instance = proxy_for(ProxyTarget(self._builder, object.__new__(real), None))
            if isinstance(class_attribute(real, "__init__"), types.FunctionType):
                instance.__init__(*args, **kwargs)
            return instance
        if isinstance(real, types.FunctionType) and is_followed(real):
            return self._clone(real, target.source)(*args, **kwargs)
        if isinstance(class_attribute(type(real), "__call__"), types.FunctionType):
            return self._builder.method(proxy, target, "__call__")(*args, **kwargs)
        return self._refuse_call(real, args, kwargs)

    def _autocast_like(self, real: torch.autocast) -> object:
        """Stand in for the context manager that torch's decorator enters in each call."""
        options = real.device, real.fast_dtype, real._enabled, real._cache_enabled
        return _Reusable(functools.partial(self._switch, "torch.autocast", options, {}))

    def _switch(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Make a context manager such as `torch.no_grad()`, which the graph is to enter."""
        recorder = self._builder.recorder
        if not all(type(value) in _SWITCH_OPTIONS for value in (*args, *kwargs.values())):
            return recorder.unknown(refusals.unfollowed_call(name))
        options = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        entered: list[bool] = []
        # `set_grad_enabled` switches also without a `with`.
        self._builder.side_effects.expect(lambda: bool(entered))

        @contextlib.contextmanager
        def switch() -> Iterator[None]:
            entered.append(True)
            with recorder.switched(f"{name}({', '.join(options)})"):
                yield

        return switch()

    def _refuse_call(
        self, function: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        name = getattr(function, "__qualname__", type(function).__name__)
        if type(function) is types.FunctionType:  # a decorator's has the name of what it wraps
            name = function.__code__.co_qualname
        home = home_of(function).partition("._")[0]
        if home not in ("None", "builtins"):
            name = f"{home}.{name}"
        # A function that it was given, as `checkpoint` is, would have been called.
        self._builder.recorder.state.usage.missed_code |= any(map(callable, args))
        return self._builder.recorder.unknown(refusals.unfollowed_call(name), *args)

    def _clone(self, function: types.FunctionType, source: Source | None) -> Callable[..., object]:
        cells = []
        for index, cell in enumerate(function.__closure__ or ()):
            if is_library(function) and isinstance(cell.cell_contents, torch.autocast):
                cells.append(types.CellType(self._autocast_like(cell.cell_contents)))
                continue
            is_class = function.__code__.co_freevars[index] == "__class__"
            step = f"{{}}.__closure__[{index}].cell_contents"
            cells.append(self._cell(cell, None if is_class else then(source, step)))
        scope = _Globals(self._builder, function.__globals__)
        scope.is_library = is_library(function)
        if not scope.is_library:
            self._builder.note_code(function.__code__)
            # A notebook's autoreload gives a function other code.
            code = self._builder.reads.name(function.__code__)
            self._builder.reads.require(f"{{0}}.__code__ is {code}", source)
        self._builder.side_effects.expect(lambda: scope.keys() == {"__builtins__"})
        clone = types.FunctionType(function.__code__, scope, closure=tuple(cells))
        if function.__defaults__:
            clone.__defaults__ = self._builder.field(function, source, "__defaults__")
        if function.__kwdefaults__:
            clone.__kwdefaults__ = self._builder.field(function, source, "__kwdefaults__")
        return clone

    def _cell(self, cell: types.CellType, source: Source | None) -> types.CellType:
        if cell == types.CellType():  # it is not assigned yet
            return types.CellType()
        contents = self._builder.wrap(cell.cell_contents, source)
        private = types.CellType(contents)
        self._builder.side_effects.expect(lambda: private.cell_contents is contents)
        return private


class _Reusable(contextlib.ExitStack):
    """A context manager that makes another one each time that it is entered."""

    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__()
        self._make = make

    def __enter__(self) -> Any:
        self.enter_context(self._make())
        return self


class _Globals(frames.ProofGlobals):
    """It stays empty, so that every read comes to `__missing__` and a write shows."""

    def __init__(self, builder: Builder, real: dict[str, Any]) -> None:
        def wrap_import(name: str, _globals: object, _locals: object, *rest: Any) -> object:
            return builder.wrap(builtins.__import__(name, real, None, *rest), None)

        super().__init__(__builtins__={"__import__": wrap_import})
        self._builder, self._real = builder, real

    def __missing__(self, name: str) -> object:
        real = self._real
        if name not in real:
            if not hasattr(builtins, name):
                raise KeyError(name)  # which Python turns into a NameError
            return self._builder.wrap(module_attribute(builtins, name), None)
        self._builder.side_effects.note_read(real, name)
        module = sys.modules.get(real.get("__name__", ""))
        if module is not None and own_attributes(module) is real:
            return self._builder.wrap(
                real[name], self._builder.reads.constant(module).attribute(name)
            )
        return self._builder.wrap(
            real[name], self._builder.reads.constant(real).then(f"{{}}[{name!r}]")
        )


def _can_build(kind: type) -> bool:
    """Whether the class is the user's, and has no part in C that a proxy would lack."""
    allocator: object = kind.__new__
    return is_followed(kind) and allocator is object.__new__ and not hasattr(kind, "__del__")
