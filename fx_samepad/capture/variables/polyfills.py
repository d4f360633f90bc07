"""The builtins that proved code gets in place of Python's, which a proxy cannot intercept.

`int()`, `float()` and `len()` must return real numbers, and `isinstance` and `type` ask no object
for its opinion. Python's own builtins are never patched.
"""

from __future__ import annotations

import functools
import math
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import refusals
from ..symbolic.sizes import SizeArgument, SymbolicShape, SymbolicSize
from ..symbolic.tensors import Certainty, MetadataProxy, TensorProxy, known_values
from .objects import ProxyTarget, real_of


class _NumberType(type):
    """A class that is called in place of the builtin `real`, and checks instances as it does."""

    real: type

    def __call__(cls, *args: object, **kwargs: object) -> object:
        args = tuple(map(_as_number, args))
        if len(args) == 1 and isinstance(args[0], SymbolicSize):
            return args[0].apply(cls.real.__name__, args[0])
        return cls.real(*args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


def _as_number(value: Any) -> Any:
    return value.item() if known_values(value) else value


def _rounding(real: Callable[[Any], int]) -> Callable[[Any], int]:
    """`math.ceil` would take a tensor's value with `float`, which cannot stay symbolic."""
    return lambda value: real(_as_number(value))


def _extreme(real: Callable[..., object]) -> Callable[..., object]:
    """Comparing would work too, but each comparison would multiply the paths."""

    def pair(first: object, second: object) -> object:
        for value in (first, second):
            if isinstance(value, SymbolicSize):
                lazy = value.apply(real.__name__, first, second)
                if lazy is not NotImplemented:
                    return lazy
        return real(first, second)

    def extreme(*args: Any, **kwargs: object) -> object:
        values = list(args[0]) if len(args) == 1 else args
        return real(values, **kwargs) if kwargs or not values else functools.reduce(pair, values)

    return extreme


def _length(value: Any) -> SymbolicSize | int:
    if isinstance(value, TensorProxy):
        return value.samepad.recorder.length(value)
    return value.length() if isinstance(value, SymbolicShape) else len(value)


# By the id of the builtin. A run on real sizes keeps Python's own, and so checks these.
FOR_SYMBOLIC_SIZES: dict[int, object] = {
    id(int): _NumberType("int", (), {"real": int}),
    id(float): _NumberType("float", (), {"real": float}),
    id(max): _extreme(max),
    id(min): _extreme(min),
    id(len): _length,
    id(math.ceil): _rounding(math.ceil),
    id(math.floor): _rounding(math.floor),
}


def real_type(value: object) -> type:
    """The type of the value behind a proxy, or else of `value` itself."""
    if isinstance(value, TensorProxy):
        recorder, node = value.samepad.recorder, value.samepad.node
        if value.samepad.certainty is not Certainty.TENSOR:
            recorder.state.refuse(refusals.UNKNOWN_TYPE)
        if isinstance(node, str):  # it may be a Parameter or not
            recorder.state.refuse(refusals.type_of_stored_tensor(node))
        return torch.Tensor
    if type(value) is MetadataProxy:
        value.refuse()
    if type(value) is SymbolicSize:
        return value.kind
    if target := ProxyTarget.of(value):
        target.handler.note_class(target)
    return torch.Size if type(value) in (SymbolicShape, SizeArgument) else type(real_of(value))


def is_instance(value: object, kinds: object) -> bool:
    classes = tuple(_classes_in(kinds))
    if not isinstance(value, TensorProxy):
        return issubclass(real_type(value), classes)
    info = value.samepad
    if any(kind is not torch.Tensor and issubclass(kind, torch.Tensor) for kind in classes):
        info.recorder.state.refuse(refusals.TENSOR_SUBCLASS)
    kind = torch.Tensor if isinstance(info.node, str) else real_type(value)
    return issubclass(kind, classes)


def is_subclass(kind: object, kinds: object) -> bool:
    return issubclass(next(_classes_in(kind)), tuple(_classes_in(kinds)))


def is_tensor(value: object) -> bool:
    return is_instance(value, torch.Tensor)


def is_callable(value: object) -> bool:
    return not is_tensor(value) if isinstance(value, TensorProxy) else callable(value)


def has_attribute(value: object, name: str) -> bool:
    """A proxy has the methods of a tensor, whatever it stands for."""
    is_missing = isinstance(value, TensorProxy) and not is_tensor(value)
    return not is_missing and hasattr(value, name)


def _classes_in(kinds: Any) -> Iterator[type]:
    if type(kinds) is tuple or typing.get_origin(kinds) in (types.UnionType, typing.Union):
        for kind in typing.get_args(kinds) or kinds:
            yield from _classes_in(kind)
    elif type(kinds) is _NumberType:
        yield kinds.real
    else:
        yield typing.get_origin(kinds) or real_of(kinds)  # `typing.List` stands for `list`
