"""The methods of enums and named tuples. Code gets those as they are, so a method really runs."""

from __future__ import annotations

import builtins
import enum
import types
from collections.abc import Collection, Iterator
from typing import Any

from ...core.refusal import Location
from ...introspection.library import is_library
from ...introspection.mentions import mentions_of
from ...introspection.references import globals_named
from .. import refusals
from ..allowed import is_harmless
from .base import Builder
from .reads import is_plain

_ONLY_COMPUTE = ("math", "operator", "itertools")
_ONLY_ASK = ("isinstance", "issubclass", "type", "super", "repr")


def record_classes_in(value: Any) -> Iterator[type]:
    """Yield the user's enums and named tuples that a value is, is one of, or holds in a tuple."""
    kind = value if issubclass(type(value), type) else type(value)
    if issubclass(kind, enum.Enum | tuple) and not is_library(kind):
        yield kind
    for item in value if issubclass(type(value), tuple) else ():
        yield from record_classes_in(item)


def watch_methods(builder: Builder, kind: type) -> None:
    """Note the globals that the methods which may run would read. Give up if they may do more."""
    state = builder.recorder.state
    named = {name for code in state.usage.code for name in mentions_of(code).names}
    pending, seen = list(_methods_of(kind, named)), set[types.FunctionType]()
    while pending:
        function = pending.pop()
        if function in seen:
            continue
        seen.add(function)
        code, scope = function.__code__, builder.reads.constant(function.__globals__)
        mentions, named_globals = mentions_of(code), globals_named(function)
        pending += _methods_of(kind, mentions.names)
        is_watched = set(code.co_freevars) <= {"__class__"}
        for name in filter(mentions.reads_global, mentions.names - {*_ONLY_ASK}):
            value = named_globals.get(name, getattr(builtins, name, None))
            if name in named_globals:
                builder.wrap(value, scope.then(f"{{}}[{name!r}]"))
            if type(value) is types.FunctionType and not is_library(value):
                pending.append(value)
            elif isinstance(value, types.ModuleType):
                is_watched &= value.__name__ in _ONLY_COMPUTE
            else:
                is_watched &= value is kind or is_plain(value) or is_harmless(value)
        if not is_watched:
            location = Location(code.co_filename, code.co_firstlineno)
            state.give_up(refusals.unfollowed_call(code.co_qualname).at(location))


def _methods_of(kind: type, names: Collection[str]) -> Iterator[types.FunctionType]:
    """Yield the user's methods and properties with these names, and the operators."""
    for base in kind.__mro__:
        for name, member in vars(base).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            is_operator = name.startswith("__") and name not in (
                "__new__",
                "__init__",
                "__annotate__",
            )
            is_users = type(function) is types.FunctionType and not is_library(function)
            if is_users and (name in names or is_operator):
                yield function
