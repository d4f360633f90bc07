"""A call of `forward`, described by all that a proof may take for granted about its arguments.

    forward(x, None, scale=2.0)   ->   (TENSOR, NONE), (("scale", ("number", "float")),)

A description holds only tuples and constants, since Dynamo traces `describe` and so guards on it.
A *general* call leaves each number open, and each tensor's rank, dtype and device. An *exact* one
has them, and is tried if the general one has no proof.
"""

from __future__ import annotations

import enum
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..graph.nodes.dialects import fetch
from ..graph.nodes.leaves import is_known_layer
from ..graph.sizes.values import may_be_tensor
from ..nn.values import shape_of

Argument = tuple[Any, ...]  # its kind, and then what is known of it
Call = tuple[tuple[Argument, ...], tuple[tuple[str, Argument], ...]]

TENSOR: Argument = ("tensor",)
NONE: Argument = ("constant", "NoneType", None)
_CONSTANTS = (type(None), bool, str, enum.Enum, torch.dtype, torch.device)


class Describer:
    """Describes one call, and gathers its `inputs`: the tensors and numbers that stay open."""

    def __init__(self, forward: Callable[..., object], is_exact: bool) -> None:
        self.inputs: list[Any] = []
        self._forward, self._is_exact = forward, is_exact

    def call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Call:
        by_position = tuple([self._argument(value) for value in args])
        return by_position, tuple([(name, self._argument(kwargs[name])) for name in kwargs])

    def _argument(self, value: Any) -> Argument:
        kind = type(value).__name__
        if isinstance(value, (Tensor, fx.Proxy)):  # Dynamo in torch 2.9 cannot trace `A | B`
            return self._tensor(value)
        if isinstance(value, _CONSTANTS):
            return "constant", kind, value
        if type(value) in (int, float) and self._is_exact:
            return "constant", kind, _specialized(value)
        if type(value) in (int, float, torch.SymInt, torch.SymFloat):
            self.inputs.append(value)
            return "number", "int" if type(value) in (int, torch.SymInt) else "float"
        if type(value) in (tuple, list, torch.Size):
            return "sequence", kind, tuple([self._argument(item) for item in value])
        if type(value) is dict and all(type(key) in (str, int) for key in value):
            return "dict", tuple([(key, self._argument(value[key])) for key in value])
        for index, default in enumerate(defaults_of(self._forward)):
            if value is default:
                return "default", index
        return ("object",)

    def _tensor(self, tensor: Any) -> Argument:
        is_proxy = isinstance(tensor, fx.Proxy)
        is_plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
        if not (is_proxy or is_plain or type(tensor).__module__.startswith("torch.")):
            return ("object",)  # a user's subclass may act in any way
        for index, earlier in enumerate(self.inputs):
            if isinstance(earlier, (Tensor, fx.Proxy)) and earlier is tensor:
                return "again", index
        self.inputs.append(tensor)
        if is_proxy:
            return _traced(tensor)
        empty = tuple([dim for dim, size in enumerate(shape_of(tensor)) if _is_zero(size)])
        if not (empty or self._is_exact):
            return TENSOR
        return "tensor", tensor.dim(), tensor.dtype, tensor.device, empty


def _traced(proxy: fx.Proxy) -> Argument:
    """Describe a proxy of torch.fx. It may stand for a size, or for whatever a leaf returns."""
    node = proxy.node
    if not may_be_tensor(node):
        return ("traced",)
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    root = getattr(proxy.tracer, "root", None)
    if node.op != "call_module" or root is None:
        return TENSOR
    leaf = fetch(root, node.target)
    is_tensor = is_known_layer(leaf) and not vars(leaf).get("return_indices")
    return TENSOR if is_tensor else ("result of a leaf",)


def _is_zero(size: Any) -> bool:
    """Whether a size is known to be zero. Asking does not add a guard."""
    if type(size) is int and not torch.compiler.is_dynamo_compiling():
        return size == 0
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(size == 0)


def _specialized(number: float) -> float:
    """Have Dynamo guard on a number that it has left open."""
    if not torch.compiler.is_dynamo_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    return guard_scalar(number)


def defaults_of(forward: Any) -> tuple[object, ...]:
    return (*(forward.__defaults__ or ()), *(forward.__kwdefaults__ or {}).values())


def parameters_of(forward: Callable[..., object]) -> list[inspect.Parameter]:
    """Return those after `self`. A decorator's own `*args` says nothing, so this looks through."""
    return list(inspect.signature(forward).parameters.values())[1:]


def annotation_of(parameter: inspect.Parameter) -> str:
    """Return an annotation as text, with no spaces and no names of modules; empty if none."""
    if parameter.annotation is parameter.empty:
        return ""
    annotation = parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return text.replace("torch.", "").replace("typing.", "").replace(" ", "")


def likely_calls(forward: Callable[..., object], tensor: Argument = TENSOR) -> Iterator[Call]:
    """Guess calls from the signature, for when there is none to see. The usual one comes first.

    Each further one differs from it in one argument. `tensor` describes the first tensor.
    """
    parameters = named_parameters(forward)
    choices = [choices_for(forward, each, tensor, each is parameters[0]) for each in parameters]
    usual = [options[0] for options in choices]
    yield call_with(forward, usual)
    for index, options in enumerate(choices):
        for other in options[1:]:
            yield call_with(forward, [*usual[:index], other, *usual[index + 1 :]])


def named_parameters(forward: Callable[..., object]) -> list[inspect.Parameter]:
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [parameter for parameter in parameters_of(forward) if parameter.kind not in starred]


def choices_for(
    forward: Callable[..., object], parameter: inspect.Parameter, tensor: Argument, is_first: bool
) -> list[Argument]:
    """Guess what a parameter is given, the likeliest first."""
    default, written = parameter.default, annotation_of(parameter)
    describe = Describer(forward, is_exact=tensor != TENSOR)._argument
    if isinstance(default, bool) or written == "bool":
        return [describe(default is True), describe(default is not True)]
    if default is None:
        return [tensor, NONE] if is_first else [NONE, TENSOR]
    if default is not parameter.empty:
        return [describe(default)]
    if written in ("int", "float"):
        return [("number", written)]
    return [tensor] if is_first else [TENSOR, NONE]


def call_with(forward: Callable[..., object], arguments: list[Argument]) -> Call:
    """Pass one argument for each named parameter, as a converted module's `forward` does."""
    given = list(zip(named_parameters(forward), arguments, strict=True))
    if hasattr(forward, "__wrapped__"):  # a decorator does not see the defaults
        describe = Describer(forward, is_exact=False)._argument
        required = list(itertools.takewhile(lambda pair: pair[0].default is pair[0].empty, given))
        others = [pair for pair in given[len(required) :] if pair[1] != describe(pair[0].default)]
        others = [pair for pair in others if pair[1] != ("object",)]
    else:
        required = [pair for pair in given if pair[0].kind is not pair[0].KEYWORD_ONLY]
        others = given[len(required) :]
    by_keyword = tuple((parameter.name, argument) for parameter, argument in others)
    return tuple(argument for _, argument in required), by_keyword
