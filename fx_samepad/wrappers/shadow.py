"""Clones of the user's functions whose builtins accept stand-ins for sizes.

`int()`, `float()` and `len()` must return real numbers, so no operator can intercept them. A
clone runs the same code with private globals; the user's globals and builtins are never patched.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..core.sizes import Unprovable
from .reach import Reach, is_library, names_in
from .symbols import Shape, Symbol


class _StandsFor(type):
    """A class that is called in place of the builtin `real`, and checks instances as it does."""

    real: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and cls.real is type:
            kind = type(_example(args[0]))
            return _TYPES.get(kind, kind)
        if len(args) == 1 and isinstance(args[0], Symbol):
            return args[0].apply(cls.real.__name__, args[0])
        return cls.real(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(_example(value), cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


_TYPES = {real: _StandsFor(real.__name__, (), {"real": real}) for real in (int, float, type)}


def _example(value: Any) -> Any:
    if isinstance(value, Symbol):
        return value.kind()
    return torch.Size() if isinstance(value, Shape) else value


def _extreme(real: Callable[..., Any]) -> Callable[..., Any]:
    """Comparing would work too, but each comparison would multiply the cases."""

    def pair(a: Any, b: Any) -> Any:
        symbol = a if isinstance(a, Symbol) else b
        lazy = symbol.apply(real.__name__, a, b) if isinstance(symbol, Symbol) else NotImplemented
        return real(a, b) if lazy is NotImplemented else lazy

    def extreme(*args: Any, **kwargs: Any) -> Any:
        values = list(args[0]) if len(args) == 1 else args
        return real(values, **kwargs) if kwargs or not values else functools.reduce(pair, values)

    return extreme


class Shadows:
    """`is_argument` tells a stand-in for an argument of `forward`, whose type is only assumed."""

    def __init__(self, is_argument: Callable[[Any], bool]) -> None:
        self._is_argument = is_argument
        self._clones: dict[int, tuple[Any, Any]] = {}
        self._builtins = vars(builtins) | {real.__name__: kind for real, kind in _TYPES.items()}
        self._builtins.update(max=_extreme(max), min=_extreme(min), len=_length)
        self._builtins.update(isinstance=self._isinstance, super=self._super)

    def install(self, module: nn.Module, reach: Reach) -> None:
        """Make a twin's methods and callable attributes run as clones."""
        for name in reach.names | {"forward"}:
            found = inspect.getattr_static(module, name, None)
            if callable(found) or isinstance(found, classmethod):
                value = getattr(module, name)
                if (clone := self._convert(value)) is not value:
                    vars(module)[name] = clone

    def _convert(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            return value if is_library(value) else self._clone(value)
        if isinstance(value, types.MethodType):
            function = self._convert(value.__func__)
            return (
                value if function is value.__func__ else types.MethodType(function, value.__self__)
            )
        if type(value) is functools.partial:
            return functools.partial(self._convert(value.func), *value.args, **value.keywords)
        if isinstance(value, types.ModuleType):
            return value if is_library(value) else _view(value, self._convert)
        if callable(value) and hasattr(type(value), "cache_info"):
            return self._convert(value.__wrapped__)  # a cache would need to hash a size
        return value

    def _clone(self, function: types.FunctionType) -> Any:
        if id(function) not in self._clones:
            scope = function.__globals__ | {"__builtins__": self._builtins}
            old = function.__closure__ or ()
            cells = tuple(types.CellType() for _ in old)
            clone = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
            clone.__kwdefaults__ = function.__kwdefaults__
            self._clones[id(function)] = function, clone
            for name in names_in(function.__code__) & function.__globals__.keys():
                scope[name] = self._convert(scope[name])
            for cell, source in zip(cells, old, strict=True):
                if source != types.CellType():
                    cell.cell_contents = self._convert(source.cell_contents)
        return self._clones[id(function)][1]

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        answer = isinstance(_example(value), kinds)
        if not answer and self._is_argument(value):
            raise Unprovable("it checks for an argument that is not a tensor")
        return answer

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return _view(super(*args), self._convert)


def _length(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.size(0)
    return value.length() if isinstance(value, Shape) else len(value)


def _view(target: Any, convert: Callable[[Any], Any]) -> Any:
    class View:
        def __getattribute__(self, name: str) -> Any:
            return convert(getattr(target, name))

    return View()
