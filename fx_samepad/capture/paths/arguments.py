"""The kinds of argument that a `forward` is proved for. Any other goes to the user's own code.

Python has no hook for `is None`, so each kind of call has a proof of its own.
"""

from __future__ import annotations

import enum
import inspect
import itertools
from collections.abc import Callable
from typing import NamedTuple

from ..introspection.bytecode import summarize

_MOST_CALL_KINDS = 16
_MOST_CONSIDERED = 1024


class ArgumentKind(enum.Enum):
    TENSOR = enum.auto()
    INDEXED = enum.auto()  # a tensor, or a tuple, list or dict of tensors: the code only indexes it
    NUMBER = enum.auto()  # of the type of the example
    EXACTLY = enum.auto()  # the example itself
    EMPTY = enum.auto()  # `*args` or `**kwargs`
    UNREAD = enum.auto()


class Argument(NamedTuple):
    parameter: inspect.Parameter
    kind: ArgumentKind
    example: object = None

    @property
    def name(self) -> str:
        return self.parameter.name


# One kind for each parameter.
CallKind = tuple[Argument, ...]


def parameters_of(forward: Callable[..., object]) -> list[inspect.Parameter]:
    """Those after `self`. A decorator's own `*args` says nothing, so this looks through it."""
    return list(inspect.signature(forward).parameters.values())[1:]


def call_kinds(forward: Callable[..., object]) -> tuple[list[CallKind], bool]:
    """The usual call first, then those that differ least from it; and whether those are all."""
    summary = summarize(inspect.unwrap(forward).__code__)
    choices = []
    for index, parameter in enumerate(parameters_of(forward)):
        if parameter.name in summary.variables:
            choices.append(_choices(parameter, parameter.name in summary.maybe_none, index == 0))
        else:
            choices.append([Argument(parameter, ArgumentKind.UNREAD)])

    def departures(call_kind: CallKind) -> int:
        return sum(
            chosen is not options[0] for chosen, options in zip(call_kind, choices, strict=True)
        )

    every = sorted(itertools.islice(itertools.product(*choices), _MOST_CONSIDERED), key=departures)
    return every[:_MOST_CALL_KINDS], len(every) <= _MOST_CALL_KINDS


def _choices(parameter: inspect.Parameter, tested_for_none: bool, is_input: bool) -> list[Argument]:
    """The likeliest first. A poor guess here loses a conversion, and never a result."""
    default, written = parameter.default, annotation_of(parameter)

    def exactly(value: object) -> Argument:
        return Argument(parameter, ArgumentKind.EXACTLY, value)

    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return [Argument(parameter, ArgumentKind.EMPTY)]
    if isinstance(default, bool) or written == "bool":
        return [exactly(default is True), exactly(default is not True)]
    if type(default) in (int, float):
        return [Argument(parameter, ArgumentKind.NUMBER, default)]
    if default is parameter.empty and written in ("int", "float"):
        return [Argument(parameter, ArgumentKind.NUMBER, 1 if written == "int" else 1.0)]
    if default is not parameter.empty and default is not None:
        return [exactly(default)]
    tensor = Argument(parameter, ArgumentKind.TENSOR)
    if default is None and not is_input:
        return [exactly(None), tensor]
    optional = default is None or tested_for_none or "None" in written or "Optional" in written
    return [tensor, exactly(None)] if optional else [tensor]


def annotation_of(parameter: inspect.Parameter) -> str:
    """As text, without the names of modules and without spaces; empty if there is none."""
    if parameter.annotation is parameter.empty:
        return ""
    annotation = parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return text.replace("torch.", "").replace("typing.", "").replace(" ", "")


def with_default_numbers(call_kind: CallKind) -> CallKind:
    """For code that branches on a number: the same call, with each at its default."""
    specialized = []
    for argument in call_kind:
        has_default = argument.parameter.default is not inspect.Parameter.empty
        is_specialized = argument.kind is ArgumentKind.NUMBER and has_default
        specialized.append(
            argument._replace(kind=ArgumentKind.EXACTLY) if is_specialized else argument
        )
    return tuple(specialized)
