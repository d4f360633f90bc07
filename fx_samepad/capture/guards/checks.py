"""Guards, and the function that checks them at each call.

The guards of a proof become straight-line Python, which is quick and which Dynamo traces:

    def holds(self):
        v0 = self.stride
        if not (type(v0) is tuple and v0 == (2, 2)): return False
        ...
        return True
"""

from __future__ import annotations

import hashlib
import linecache
import textwrap
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ...nn.hooks import is_intercepted, is_observed
from ...nn.values import has_values
from ..introspection.library import home_of
from .constants import Constants
from .sources import Source, attribute_of

# It takes the module and, in a call, whether torch.fx is tracing that call.
CheckFn = Callable[..., bool]


class Guard(NamedTuple):
    """`test` is an expression in which `{0}` and `{1}` stand for the values of the sources."""

    test: str
    sources: tuple[Source, ...]


def is_not_replaced(method: str) -> str:
    """The test that `{0}` has its class's method. Dynamo guards that only if it is looked up."""
    return f"{method!r} not in {{0}}.__dict__ and {attribute_of('{0}', method)} is not None"


class GuardSet:
    """The guards of all runs of a proof.

    A late guard is on a value that was read after a call of a child whose code the proof did not
    see. It is checked again when the call ends.
    """

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self._late: dict[Guard, bool] = {}
        self._topics: set[Hashable] = set()

    def is_new(self, topic: Hashable) -> bool:
        is_new = topic not in self._topics
        self._topics.add(topic)
        return is_new

    def add(self, guard: Guard, late: bool) -> None:
        self._late[guard] = late or self._late.get(guard, False)

    def update(self, other: GuardSet) -> None:
        for guard, late in other._late.items():
            self.add(guard, late)

    def check(self) -> CheckFn:
        return self._compiled(self._late)

    def late_check(self) -> CheckFn | None:
        late = [guard for guard, is_late in self._late.items() if is_late]
        return self._compiled(late) if late else None

    def _compiled(self, guards: Iterable[Guard]) -> CheckFn:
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

        for test, sources in guards:
            condition = test.format(*map(name_of, sources))
            lines.append(f"if not ({condition}): return False")
        code = _TEMPLATE.format(checks="\n        ".join([*lines, "return True"]))
        helpers = (
            torch.compiler.is_compiling,
            is_intercepted,
            has_values,
            is_observed,
            shape_of,
            is_wrapped_by_fx,
        )
        by_name = {helper.__name__: helper for helper in helpers}
        return define(code, by_name | self.constants.by_name)["holds"]


_TEMPLATE = """\
def holds(self, is_traced=True):
    try:
        {checks}
    except Exception:  # something on the way is gone, or is of another kind
        return False
"""
_ENCLOSURE = """\
def enclose({names}):
{code}
    return locals()
"""
_OWN_PREFIX = "samepad_"


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    if torch.jit.is_tracing():  # there `shape` gives traced sizes, which warn when compared
        return tuple(torch.ops.aten.sym_size(tensor))
    return tensor.shape


def is_wrapped_by_fx(value: object, function: object) -> bool:
    """While it traces, torch.fx swaps `math`'s functions and those of `fx.wrap` for its own."""
    is_from_fx = isinstance(value, types.FunctionType) and home_of(value).startswith("torch.fx.")
    return is_from_fx and getattr(value, "__wrapped__", None) is function


def define(code: str, names: Mapping[str, object]) -> dict[str, Any]:
    """Run generated code that uses `names`, and return what it defines.

    The proof's own objects reach it as closure variables. Dynamo names generated globals anew each
    time that it starts over, and so would start over again for each float that it finds in them.
    """
    enclosed = {name: value for name, value in names.items() if name.startswith(_OWN_PREFIX)}
    code = _ENCLOSURE.format(names=", ".join(enclosed), code=textwrap.indent(code, "    "))
    # TorchScript and tracebacks read a function's text through `linecache`.
    filename = f"<fx_samepad {hashlib.sha256(code.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {name: names[name] for name in names.keys() - enclosed}
    exec(compile(code, filename, "exec", dont_inherit=True), scope)
    return scope["enclose"](**enclosed)
