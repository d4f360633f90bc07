"""The values that guards compare with, and the code of each comparison."""

from __future__ import annotations

import copy
import enum
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_BY_IDENTITY = (type(None), bool, type(...), enum.Enum, torch.dtype, torch.layout)
_BY_IDENTITY += (torch.memory_format,)  # type: ignore[assignment]
_BY_VALUE = (int, float, complex, str, bytes, range, np.generic, np.dtype, torch.device)
_LITERALS = (type(None), bool, int, str)


def is_plain(value: object) -> bool:
    """Whether a value cannot change, and has no code of the user's."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return issubclass(kind, _BY_IDENTITY) or issubclass(kind, _BY_VALUE)


class Constants:
    """The objects that generated code refers to by name."""

    def __init__(self) -> None:
        self.by_name: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._snapshots: dict[int, tuple[object, str]] = {}

    def name(self, value: object, stem: str = "constant") -> str:
        """A literal if the value has one; else a name."""
        items = value if type(value) is tuple else [value]
        if all(type(item) in _LITERALS for item in items):
            return repr(value).replace("{", "\\x7b").replace("}", "\\x7d")  # it goes in a template
        if id(value) not in self._names:
            self._names[id(value)] = f"samepad_{stem}_{len(self._names)}"
            self.by_name[self._names[id(value)]] = value
        return self._names[id(value)]

    def snapshot(self, value: Any, freeze: Callable[[Any], object] = copy.deepcopy) -> str:
        """A name for what a container holds now. Each run of a proof gets the same one."""
        if id(value) not in self._snapshots:
            self._snapshots[id(value)] = value, self.name(freeze(value))
        return self._snapshots[id(value)][1]

    def identity(self, value: object) -> str:
        """The test that `{0}` is this very function, class or Python module."""
        if hasattr(type(value), "cache_info"):  # Dynamo in torch 2.11 cannot compare two of these
            return f"{{0}}.__wrapped__ is {self.name(vars(value)['__wrapped__'])}"
        name = self.name(value)
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            return f"{{0}} is {name} or is_wrapped_by_fx({{0}}, {name})"
        return f"{{0}} is {name}"

    def equality(self, value: object) -> str:
        """The test that `{0}` is a plain value of the same type as this one, and equal to it."""
        if isinstance(value, _BY_IDENTITY):
            return f"{{0}} is {self.name(value)}"
        kind = type(value)
        kind_name = kind.__name__ if kind.__module__ == "builtins" else self.name(kind)
        if isinstance(value, float) and math.isnan(value):
            return f"type({{0}}) is {kind_name} and {{0}} != {{0}}"
        expected = self.snapshot(value) if kind is list else self.name(value)
        return f"type({{0}}) is {kind_name} and {{0}} == {expected}"
