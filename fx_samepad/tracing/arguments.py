"""Which values of its arguments a traced graph holds for.

A proxy is never `None` or `True`, and is no `int`, so a test such as `flag is True` takes one side
in silence. Tracing again with the value in the proxy's place shows that.
"""

from __future__ import annotations

import enum
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from torch import fx, nn

from .signatures import signature_of
from .tracer import Fixed

REQUIRED = inspect.Parameter.empty
_OPEN = object()  # in place of a value: the argument stays a proxy
_MOST_FLAGS_TRIED, _MOST_CALLS_TRIED = 3, 16


class Comparison(enum.Enum):
    """How a trace with some arguments fixed compares with the graph."""

    ALIKE = enum.auto()
    DIFFERS = enum.auto()
    FAILS = enum.auto()  # the model's code raised, as it does for a flag in a tensor's place


class NeedsDefaults(Exception):
    """The graph is wrong for a call that leaves these arguments out."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names


class Excluded(NamedTuple):
    """A value of an argument for which the graph has to raise."""

    name: str
    value: object
    by_identity: bool


def defaults_of(model: nn.Module) -> dict[str, object]:
    """The default of each argument of `forward`, by the name of its placeholder."""
    defaults: dict[str, object] = {}
    for name, parameter in signature_of(model).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            defaults[f"*{name}"] = ()
        elif parameter.kind is parameter.VAR_KEYWORD:
            defaults[f"**{name}"] = {}
        else:
            defaults[name] = parameter.default
    return defaults


def open_arguments(model: nn.Module, concrete_args: Collection[str]) -> dict[str, object]:
    """The defaults of the arguments that `concrete_args` does not name."""
    defaults = defaults_of(model)
    for name in concrete_args:
        if name not in defaults:
            raise ValueError(
                f"concrete_args names {name!r}, which is no argument of "
                f"{type(model).__name__}.forward; choose from {', '.join(defaults)}"
            )
    return {name: default for name, default in defaults.items() if name not in concrete_args}


class Arguments:
    """The arguments that are proxies in a graph, and `compare`, which traces again.

    The model's code names the enum members in `members`, so it may test any argument for them.
    """

    def __init__(
        self,
        defaults: dict[str, object],
        graph: fx.Graph,
        compare: Callable[[Fixed], Comparison],
        members: Collection[enum.Enum],
    ) -> None:
        self._defaults, self._compare, self._members = defaults, compare, members
        placeholders = graph.find_nodes(op="placeholder")
        self._used = {node.target for node in placeholders if node.users}
        self._data = placeholders[0].target if placeholders else None  # it is taken to be no flag
        self._flags = [name for name, default in defaults.items() if type(default) is bool]

    def excluded(self) -> list[Excluded]:
        """The values that the graph does not hold for. It may raise `NeedsDefaults`."""
        optional = [name for name, default in self._defaults.items() if default is None]
        spare = [name for name in optional if self._can_do_without([name])]
        if len(spare) > 1 and not self._can_do_without(spare):
            spare = spare[:1]
        excluded = [
            Excluded(name, None, by_identity=False) for name in optional if name not in spare
        ]
        for name in self._defaults:
            self._check_lookups(name)
            excluded += self._excluded_values(name)
        self._check_together(excluded)
        return excluded

    def _is_alike(self, fixed: Fixed) -> bool:
        return self._compare(fixed) is Comparison.ALIKE

    def _can_do_without(self, names: list[str]) -> bool:
        """With no mask, `if mask is not None or is_causal` traces only for a given flag."""
        nones: dict[str, object] = dict.fromkeys(names)
        if self._is_alike(nones):
            return True
        if not 0 < len(self._flags) <= _MOST_FLAGS_TRIED:
            return False
        return all(self._is_alike(nones | flags) for flags in self._flag_settings())

    def _flag_settings(self) -> Iterator[dict[str, object]]:
        for values in itertools.product((False, True), repeat=len(self._flags)):
            yield dict(zip(self._flags, values, strict=True))

    def _excluded_values(self, name: str) -> Iterator[Excluded]:
        default = self._defaults[name]
        if default is not None and default is not REQUIRED:
            comparison = self._compare({name: default})
            if comparison is Comparison.DIFFERS and name != self._data:
                raise NeedsDefaults([name])
            if comparison is not Comparison.ALIKE:
                yield Excluded(name, default, by_identity=type(default) is bool)
        if name == self._data or name.startswith("*"):
            return
        siblings = list(type(default)) if isinstance(default, enum.Enum) else []
        members = dict.fromkeys([*siblings, *self._members])
        for value in (None, False, True, *members):
            comparison = Comparison.ALIKE if value is default else self._compare({name: value})
            is_usual = type(value) is type(default)
            if comparison is Comparison.DIFFERS or (comparison is Comparison.FAILS and is_usual):
                # The argument may be a tensor, which `!=` compares with a number cell by cell.
                by_identity = value is not None and not any(value is each for each in siblings)
                yield Excluded(name, value, by_identity)

    def _check_lookups(self, name: str) -> None:
        """Code may look a string or a keyword up in a set or a dict, and no proxy shows that."""
        default = self._defaults[name]
        if name.startswith("**") and name in self._used:
            raise NeedsDefaults([name])
        if name == self._data or name.startswith("*") or default is REQUIRED:
            return
        if name not in self._used and not isinstance(default, bool | enum.Enum | None):
            raise NeedsDefaults([name])

    def _check_together(self, excluded: list[Excluded]) -> None:
        """Neither argument alone shows `if first is None and second is True`."""
        choices: dict[str, list[object]] = {}
        for name, default in self._defaults.items():
            if default is not REQUIRED and name != self._data and not name.startswith("*"):
                values = [default, not default] if name in self._flags else [default, _OPEN]
                ruled_out = [each.value for each in excluded if each.name == name]
                choices[name] = [v for v in values if not any(v is r for r in ruled_out)] or [_OPEN]
        # The first of these calls leaves every argument out.
        for picked in itertools.islice(itertools.product(*choices.values()), _MOST_CALLS_TRIED):
            call = {name: v for name, v in zip(choices, picked, strict=True) if v is not _OPEN}
            if len(call) > 1 and not self._is_alike(call):
                raise NeedsDefaults(call.keys())
