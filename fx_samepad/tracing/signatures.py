"""The arguments of the `forward` that torch.fx traces, and a call of it through its decorators."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..trees import leaves_of

_LITERALS = (type(None), int, float, complex, str, enum.Enum, torch.dtype, torch.device)


def signature_of(model: nn.Module) -> inspect.Signature:
    """That of the `forward` which torch.fx traces, without `self`."""
    return inspect.signature(functools.partial(inspect.unwrap(type(model).forward), model))


def is_literal(value: object) -> bool:
    """Whether a graph's code can spell the value."""
    return all(isinstance(leaf, _LITERALS) for leaf in leaves_of(value))


def has_containers(concrete_args: Any) -> bool:
    """fx flattens a container among these, and wraps `forward` to put it together again."""
    return any(isinstance(value, tuple | list | dict) for value in (concrete_args or {}).values())


def call_as_a_user_would(forward: Callable[..., object], root: nn.Module, *values: Any) -> object:
    """Call `forward` with one value for each of its placeholders, and leave out each default."""
    parameters = list(signature_of(root).parameters.values())
    # The decorators of transformers look for their options among the keywords.
    by_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    args: list[object] = []
    kwargs: dict[str, object] = {}
    for place, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        has_name = parameter.kind is not parameter.POSITIONAL_ONLY
        if parameter.kind is parameter.VAR_POSITIONAL:
            args += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            kwargs.update(**value)
        elif has_name and value is parameter.default:
            by_keyword = True
        elif has_name and place and (by_keyword or parameter.kind is parameter.KEYWORD_ONLY):
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return forward(root, *args, **kwargs)
