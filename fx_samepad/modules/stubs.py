"""The `forward` of a converted module. It has the user's signature, which tracers need:

    def forward(self, x, mask=OMITTED):
        if mask is OMITTED:
            mask = Block.forward.__defaults__[0]
        proved = proved_call(self, Block.forward, (x, mask), {})
        return Block.forward(self, x, mask) if proved is None else proved()

It looks up the user's function and its defaults at each call, since both can be edited.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from ..introspection.user_code import FORWARD_OWNER
from ..nn.dynamo import define
from .dispatch import proved_call

_OMITTED = object()
_FORWARD = """\
def forward{signature}:
    # {name}
{defaults}
    samepad_call = samepad_proved_call({self}, samepad_owner.forward, ({args}), {{{kwargs}}})
    if samepad_call is None:
        return samepad_owner.forward({self}, {passed})
    return samepad_call()
"""
_DEFAULT = """\
    if {name} is samepad_omitted:
        if samepad_owner.forward is not samepad_original:
            return samepad_call_without_omitted(samepad_owner.forward, {everything})
        {name} = samepad_original.{default}
"""


def stub_for(owner: Any, class_name: str) -> types.FunctionType:
    """Write the function that stands in front of `owner.forward`."""
    original = owner.forward
    parameters = list(inspect.signature(original, follow_wrapped=False).parameters.values())
    if not parameters or parameters[0].kind > Parameter.POSITIONAL_OR_KEYWORD:
        parameters.insert(0, Parameter("samepad_self", Parameter.POSITIONAL_ONLY))
    bare = [Parameter(each.name, each.kind) for each in parameters]
    args, kwargs, keywords = _ways_to_pass(bare[1:])
    names = [each.name for each in bare if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    everything = f"{names}, ({bare[0].name}, {args}), {{{kwargs}}}"
    code = _FORWARD.format(
        signature=inspect.Signature(bare),
        name=ascii(class_name),  # Dynamo tells functions apart by their file
        defaults="".join(
            _DEFAULT.format(name=name, default=default, everything=everything)
            for name, default in _defaults(original, names).items()
        ),
        self=bare[0].name,
        args=args,
        kwargs=kwargs,
        passed=args + keywords,
    )
    used = {"proved_call": proved_call, "owner": owner, "original": original, "omitted": _OMITTED}
    used["call_without_omitted"] = _call_without_omitted
    forward = define("forward", code, {f"samepad_{name}": used[name] for name in used})
    functools.update_wrapper(forward, original)
    forward.__defaults__ = (_OMITTED,) * len(original.__defaults__ or ())
    forward.__kwdefaults__ = dict.fromkeys(original.__kwdefaults__ or (), _OMITTED)
    forward.__signature__ = inspect.signature(original)
    setattr(forward, FORWARD_OWNER, owner)
    return forward


def _ways_to_pass(parameters: list[Parameter]) -> tuple[str, str, str]:
    """Spell the arguments by position, and the others as items of a dict and as keywords."""
    args, kwargs, keywords = [], [], []
    for parameter in parameters:
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs.append(f"{parameter.name!r}: {parameter.name}")
            keywords.append(f"{parameter.name}={parameter.name}")
        elif parameter.kind is parameter.VAR_KEYWORD:
            kwargs.append(str(parameter))
            keywords.append(str(parameter))
        else:
            args.append(f"{parameter}, ")
    return "".join(args), ", ".join(kwargs), ", ".join(keywords)


def _defaults(function: types.FunctionType, positional: list[str]) -> dict[str, str]:
    """Spell where the function keeps each default, by the name of its parameter."""
    indices = range(-len(function.__defaults__ or ()), 0)
    by_keyword = {name: f"__kwdefaults__[{name!r}]" for name in function.__kwdefaults__ or ()}
    return {positional[index]: f"__defaults__[{index}]" for index in indices} | by_keyword


def _call_without_omitted(
    forward: Callable[..., object], names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    """Call a `forward` that has replaced the user's, and may have other defaults."""
    given = [value is not _OMITTED for value in args]
    count = given.index(False) if False in given else len(args)
    by_name = {**dict(zip(names[count:], args[count:], strict=False)), **kwargs}
    return forward(*args[:count], **{k: v for k, v in by_name.items() if v is not _OMITTED})
