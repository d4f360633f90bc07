"""What a proof read, as a function that reads it all again and compares:

    def holds(self, in_call=True, inputs=()):
        v0 = self.stride
        if not (type(v0) is tuple and v0 == (2, 2)): return False
        return True

Dynamo traces that function, and so guards on just what the proof read. It also tells whether a
proof serves another module, which saves most of the time of a conversion.
"""

from __future__ import annotations

import copy
import enum
import functools
import keyword
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx, nn

from ...graph.nodes.dialects import fetch
from ...introspection.library import home_of
from ...introspection.user_code import user_class
from ...nn.dynamo import define
from ...nn.hooks import is_intercepted, is_observed
from ...nn.values import has_values, shape_of

# It takes the module. With `in_call=False` it leaves out the modes, and adds no assertion.
CheckFn = Callable[..., bool]

_BY_IDENTITY = (type(None), bool, type(...), enum.Enum, torch.dtype, torch.layout)
_BY_IDENTITY += (torch.memory_format,)  # type: ignore[assignment]
_BY_VALUE = (int, float, complex, str, bytes, range, np.generic, np.dtype, torch.device)
_LITERALS = (type(None), bool, int, str)
_TEMPLATE = """\
def holds(self, in_call=True, inputs=()):
    try:
        {checks}
    except Exception:  # something on the way is gone, or is of another kind
        return False
"""


class Source(NamedTuple):
    """The expression by which a value is reached. In `step`, `{}` stands for its holder."""

    holder: Source | None
    step: str

    @property
    def is_default(self) -> bool:
        """Whether it leads to the default of a function's argument."""
        return self.holder is not None and self.holder.step.endswith("defaults__")

    def then(self, step: str) -> Source:
        return Source(self, step)

    def attribute(self, name: str) -> Source:
        return self.then(attribute_of("{}", name))

    def member(self, store: str, name: str) -> Source:
        """Reach a child, parameter or buffer. A tracer would intercept `getattr`."""
        return self.then(f"{{}}.__dict__[{store!r}]").then(f"{{}}[{_literal(name)}]")


SELF = Source(None, "self")


def then(source: Source | None, step: str) -> Source | None:
    return source and source.then(step)


def attribute_of(holder: str, name: str) -> str:
    is_name = name.isidentifier() and not keyword.iskeyword(name)
    return f"{holder}.{name}" if is_name else f"getattr({holder}, {_literal(name)})"


def _literal(value: object) -> str:
    """Spell a value for a template, in which braces would mean something."""
    return repr(value).replace("{", "\\x7b").replace("}", "\\x7d")


def is_plain(value: object) -> bool:
    """Whether a value cannot change, and has no code of the user's."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return issubclass(kind, _BY_IDENTITY) or issubclass(kind, _BY_VALUE)


def unpatched(value: Any) -> Any:
    """Return the function behind one that a tracer has put in its place while it runs."""
    while type(value) is types.FunctionType and "__wrapped__" in vars(value):
        if not home_of(value).startswith(("torch.fx.", "fx_samepad.tracing.")):
            break
        value = vars(value)["__wrapped__"]
    return value


def is_among(tensor: torch.Tensor, inputs: Sequence[object]) -> bool:
    """Whether a call was given this very tensor, or the proxy that torch.fx has for it."""
    for value in inputs:
        if isinstance(value, fx.Proxy) and value.node.op == "get_attr":
            value = fetch(value.tracer.root, value.node.target)  # type: ignore[attr-defined]
        if isinstance(value, torch.Tensor) and value is tensor:
            return True
    return False


class Reads:
    """The reads of all runs of a proof. A value that cannot change has the source None."""

    def __init__(self) -> None:
        self.is_late = False  # the run has called a child whose code it did not see
        self.tensors: dict[Source, None] = {}  # those that the code can name
        self._tests: dict[tuple[str, tuple[Source, ...]], bool] = {}  # each with `is_late`
        self._objects: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._snapshots: dict[int, tuple[object, str]] = {}

    def require(self, test: str, *sources: Source | None) -> None:
        """Add an expression, in which `{0}` and `{1}` stand for the values of the sources."""
        known = tuple(source for source in sources if source is not None)
        if len(known) == len(sources):
            self._tests[test, known] = self.is_late or self._tests.get((test, known), False)

    def equal(self, value: object, source: Source | None) -> None:
        """Require a plain value of the same type as this one, and equal to it."""
        kind = type(value)
        if source is None or issubclass(kind, _BY_IDENTITY):
            return self.require(f"{{0}} is {self.name(value)}", source)
        kind_name = kind.__name__ if kind.__module__ == "builtins" else self.name(kind)
        if isinstance(value, float) and math.isnan(value):
            return self.require(f"type({{0}}) is {kind_name} and {{0}} != {{0}}", source)
        expected = self.snapshot(value) if kind is list else self.name(value)
        return self.require(f"type({{0}}) is {kind_name} and {{0}} == {expected}", source)

    def identical(self, value: object, source: Source | None) -> None:
        """Require this very function, class or Python module."""
        if hasattr(type(value), "cache_info"):  # Dynamo in torch 2.11 cannot compare two of these
            value, source = vars(value)["__wrapped__"], then(source, "{}.__wrapped__")
        name = self.name(value)
        self.require(f"{{0}} is {name} or unpatched({{0}}) is {name}", source)

    def same_class(self, value: Any, source: Source | None) -> None:
        """Require an object of this class. A module may have a subclass of ours or of torch's."""
        if issubclass(type(value), nn.Module):
            self.require(f"isinstance({{0}}, {self.name(user_class(value))})", source)
        else:
            self.require(f"type({{0}}) is {self.name(type(value))}", source)

    def not_replaced(self, method: str, source: Source | None) -> None:
        """Require that an object has its class's method. Dynamo guards only what is looked up."""
        lookup = attribute_of("{0}", method)
        self.require(f"{method!r} not in {{0}}.__dict__ and {lookup} is not None", source)

    def no_tensor_is_an_input(self) -> None:
        """Require that the call passes none of the tensors that the code has also read itself."""
        for source in self.tensors:
            self.require("not is_among({0}, inputs)", source)

    def constant(self, value: object) -> Source:
        """Return the source of an object that the check keeps for itself, such as a class."""
        return Source(None, self.name(value))

    def name(self, value: object) -> str:
        """Return a literal if the value has one, and else a name for it."""
        items = value if type(value) is tuple else [value]
        if all(type(item) in _LITERALS for item in items):
            return _literal(value)
        if id(value) not in self._names:
            self._names[id(value)] = f"constant_{len(self._names)}"
            self._objects[self._names[id(value)]] = value
        return self._names[id(value)]

    def snapshot(self, value: Any, freeze: Callable[[Any], object] = copy.deepcopy) -> str:
        """Return a name for what a container holds now. Each run gets the same one."""
        if id(value) not in self._snapshots:
            self._snapshots[id(value)] = value, self.name(freeze(value))
        return self._snapshots[id(value)][1]

    @property
    def has_late_ones(self) -> bool:
        return any(self._tests.values())

    def check(self, only_late: bool = False) -> CheckFn:
        """Write the function that reads everything again."""
        lines: list[str] = []

        @functools.cache
        def name_of(source: Source) -> str:
            if source.holder is None:
                return source.step
            expression = source.step.format(name_of(source.holder))
            lines.append(f"v{len(lines)} = {expression}")
            return f"v{len(lines) - 1}"

        for (test, sources), is_late in self._tests.items():
            if is_late or not only_late:
                condition = test.format(*map(name_of, sources))
                lines.append(f"if not ({condition}): return False")
        code = _TEMPLATE.format(checks="\n        ".join([*lines, "return True"]))
        helpers = (is_among, is_intercepted, has_values, is_observed, shape_of, unpatched)
        names = {helper.__name__: helper for helper in helpers} | self._objects
        return define("holds", code, {"torch": torch, **names})
