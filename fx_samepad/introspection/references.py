"""What an object refers to: its attributes, items, closure and so on. No code of its own runs."""

from __future__ import annotations

import ast
import gc
import io
import logging
import threading
import types
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import fx, nn

from .library import is_library
from .mentions import mentions_of


class Cache:
    """The base of what a model holds only to save work. A walk ends there, and copies share it."""


# Through these the whole process can be reached, and they are no part of a model's state.
_ENDS = (
    *(type, types.ModuleType, types.CodeType, types.FrameType, torch.Tensor, fx.Graph, fx.Node),
    *(logging.Logger, logging.Handler, io.IOBase, threading.Thread, torch.jit.ScriptModule),
    Cache,
)
_ATOMS = (str, int, float, bool, type(None))


def own_attributes(value: object) -> dict[str, object]:
    """`vars(value)`, or nothing. A lazy proxy would take `vars` as the cue to import its module."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def referents(value: object) -> list[object]:
    kind = type(value)
    if kind in (dict, list, tuple, set):  # the most frequent, and they have no attributes
        return gc.get_referents(value)
    if issubclass(kind, _ENDS):
        return []
    if type(value) is types.FunctionType:  # not its globals
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if type(value) is weakref.ref:
        return [value()]
    attributes = own_attributes(value)
    return [attributes, *gc.get_referents(value)] if attributes else gc.get_referents(value)


def walk(
    roots: Iterable[object], through: tuple[type, ...] = (object,), ends: tuple[type, ...] = ()
) -> Iterator[tuple[object, list[object]]]:
    """Each object that can be reached from `roots` through such objects, with its referents."""
    pending = list(roots)
    seen = {id(root): root for root in pending}
    while pending:
        value = pending.pop()
        is_open = issubclass(type(value), through) and not issubclass(type(value), ends)
        held = referents(value) if is_open else []
        held = [part for part in held if type(part) not in _ATOMS]
        yield value, held
        for part in held:
            if id(part) not in seen:
                seen[id(part)] = part
                pending.append(part)


def globals_named(function: types.FunctionType) -> dict[str, object]:
    """Return the globals that a function of the user's may read, by their names."""
    if is_library(function):
        return {}
    names = mentions_of(function.__code__).names & function.__globals__.keys()
    return {name: function.__globals__[name] for name in names}


def methods_in(child: nn.Module) -> list[types.FunctionType]:
    kinds = {base for module in child.modules() for base in type(module).__mro__}
    members = [value for kind in kinds for value in vars(kind).values()]
    return [value for value in members if type(value) is types.FunctionType]


def assigns(child: nn.Module, name: str) -> bool:
    """Whether the user's code in `child` may set this attribute or global once it is built."""
    for function in methods_in(child):
        mentions = mentions_of(function.__code__)
        if name in mentions.names and function.__name__ != "__init__" and not is_library(function):
            is_written = any(access.is_write for access in mentions.accesses([name]))
            if is_written or _may_write_globals(function):
                return True
    return False


def _may_write_globals(function: types.FunctionType) -> bool:
    holds_data = not all(map(_is_code, globals_named(function).values()))
    return holds_data and mentions_of(function.__code__).has(ast.Global)


def _is_code(value: object) -> bool:
    return issubclass(type(value), type | types.ModuleType | types.FunctionType)


def within_reach(child: nn.Module) -> set[int]:
    """The ids of what a call of `child` might change: its state, and the globals it names."""
    reached = [value for value, _ in walk([child])]
    functions = [value for value in reached if type(value) is types.FunctionType]
    for function in functions + methods_in(child):
        reached += globals_named(function).values()
        if _may_write_globals(function):
            reached.append(function.__globals__)
    return set(map(id, reached))
