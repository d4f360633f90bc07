"""What an object refers to: its attributes, items, closure and so on. No code of its own runs."""

from __future__ import annotations

import gc
import io
import logging
import threading
import types
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import fx, nn

from .bytecode import summarize
from .library import is_library

# Through these the whole process can be reached, and they are no part of a model's state.
_ENDS = (
    *(type, types.ModuleType, types.CodeType, types.FrameType, torch.Tensor, fx.Graph, fx.Node),
    *(logging.Logger, logging.Handler, io.IOBase, threading.Thread, torch.jit.ScriptModule),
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
    """The globals that a function of the user's mentions."""
    if is_library(function):
        return {}
    names = summarize(function.__code__).globals & function.__globals__.keys()
    return {name: function.__globals__[name] for name in names}


def methods_in(child: nn.Module) -> list[types.FunctionType]:
    kinds = {base for module in child.modules() for base in type(module).__mro__}
    members = [value for kind in kinds for value in vars(kind).values()]
    return [value for value in members if type(value) is types.FunctionType]


def names_assigned(child: nn.Module) -> set[str]:
    """The attributes and globals that the user's code in `child` may set once it is built."""
    names: set[str] = set()
    for function in methods_in(child):
        if function.__name__ != "__init__" and not is_library(function):
            summary = summarize(function.__code__)
            names |= summary.own_writes | {access.attribute for access in summary.writes}
            if summary.writes_globals:
                names |= set(function.__code__.co_names)
    return names


def within_reach(child: nn.Module) -> set[int]:
    """The ids of what a call of `child` might change: its state, and the globals it names."""
    reached = [value for value, _ in walk([child])]
    functions = [value for value in reached if type(value) is types.FunctionType]
    for function in functions + methods_in(child):
        reached += globals_named(function).values()
        if not is_library(function) and summarize(function.__code__).writes_globals:
            reached.append(function.__globals__)
    return set(map(id, reached))
