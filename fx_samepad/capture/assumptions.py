"""What a proof took for granted, and the function that checks it at each call.

Each value that the captured code read has a `Source`: the way from `self`, or from a global, to
that value. The checks on those become straight-line Python, which is quick and which Dynamo traces:

    def holds(self):
        v0 = self.stride
        if not (type(v0) is tuple and v0 == (2, 2)): return False
        ...
        return True
"""

from __future__ import annotations

import copy
import enum
import hashlib
import keyword
import linecache
import math
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..nn.hooks import is_intercepted, is_observed
from ..nn.values import has_values
from .library import home_of

# It takes the module and, in a call, whether torch.fx is tracing that call.
Check = Callable[..., bool]

_BY_IDENTITY = (type(None), bool, type(...), enum.Enum, torch.dtype, torch.layout)
_BY_IDENTITY += (torch.memory_format,)  # type: ignore[assignment]
_BY_VALUE = (int, float, complex, str, bytes, range, np.generic, np.dtype, torch.device)
_LITERALS = (type(None), bool, int, str)


class Source(NamedTuple):
    """`step` is an expression in which `{}` stands for the holder's value."""

    holder: Source | None
    step: str

    def then(self, step: str) -> Source:
        return Source(self, step)

    def attribute(self, name: str) -> Source:
        return self.then(attribute_of("{}", name))

    def member(self, store: str, name: str) -> Source:
        """A child, parameter or buffer. `getattr` is slower, and a tracer would intercept it."""
        return self.then(f"{{}}.__dict__[{store!r}]").then(f"{{}}[{name!r}]")


SELF = Source(None, "self")


def then(source: Source | None, step: str) -> Source | None:
    """What a value with no source holds has none either."""
    return source and source.then(step)


class Assumption(NamedTuple):
    """`test` is an expression in which `{0}` and `{1}` stand for the values of the sources."""

    test: str
    sources: tuple[Source, ...]


def attribute_of(holder: str, name: str) -> str:
    """Source code for an attribute. A container names its children with digits."""
    if name.isidentifier() and not keyword.iskeyword(name):
        return f"{holder}.{name}"
    return f"getattr({holder}, {name!r})"


def is_not_replaced(method: str) -> str:
    """The test that `{0}` has its class's method. Dynamo guards that only if it is looked up."""
    return f"{method!r} not in {{0}}.__dict__ and {attribute_of('{0}', method)} is not None"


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


class Assumptions:
    """A late assumption was made after a call of a child whose code the proof did not see."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self._late: dict[Assumption, bool] = {}
        self._topics: set[Hashable] = set()

    def is_new(self, topic: Hashable) -> bool:
        is_new = topic not in self._topics
        self._topics.add(topic)
        return is_new

    def add(self, assumption: Assumption, late: bool) -> None:
        self._late[assumption] = late or self._late.get(assumption, False)

    def update(self, other: Assumptions) -> None:
        for assumption, late in other._late.items():
            self.add(assumption, late)

    def check(self) -> Check:
        return self._compiled(self._late)

    def late_check(self) -> Check | None:
        late = [assumption for assumption, is_late in self._late.items() if is_late]
        return self._compiled(late) if late else None

    def _compiled(self, assumptions: Iterable[Assumption]) -> Check:
        names: dict[Source, str] = {}
        lines = []

        def name_of(source: Source) -> str:
            if source.holder is None:
                return source.step
            if source not in names:
                expression = source.step.format(name_of(source.holder))
                names[source] = f"v{len(names)}"
                lines.append(f"{names[source]} = {expression}")
            return names[source]

        for test, sources in assumptions:
            condition = test.format(*map(name_of, sources))
            lines.append(f"if not ({condition}): return False")
        source = _TEMPLATE.format(checks="\n        ".join([*lines, "return True"]))
        helpers = (
            torch.compiler.is_compiling,
            is_intercepted,
            has_values,
            is_observed,
            shape_of,
            is_wrapped_by_fx,
        )
        by_name = {helper.__name__: helper for helper in helpers}
        return define(source, by_name | self.constants.by_name)["holds"]


_TEMPLATE = """\
def holds(self, is_traced=True):
    try:
        {checks}
    except Exception:  # something on the way is gone, or is of another kind
        return False
"""


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    if torch.jit.is_tracing():  # there `shape` gives traced sizes, which warn when compared
        return tuple(torch.ops.aten.sym_size(tensor))
    return tensor.shape


def is_wrapped_by_fx(value: object, function: object) -> bool:
    """While it traces, torch.fx swaps `math`'s functions and those of `fx.wrap` for its own."""
    is_from_fx = isinstance(value, types.FunctionType) and home_of(value).startswith("torch.fx.")
    return is_from_fx and getattr(value, "__wrapped__", None) is function


def define(source: str, names: Mapping[str, object]) -> dict[str, Any]:
    """Run generated source, and return its globals."""
    # TorchScript and tracebacks read a function's source through `linecache`.
    filename = f"<fx_samepad {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = dict(names)
    exec(compile(source, filename, "exec", dont_inherit=True), scope)
    return scope
