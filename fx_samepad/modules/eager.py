"""The eager side of a converted parent: its own `forward`, with large pads deferred.

It needs no proof, so a module that has none gets it too, as a subclass that adds nothing else.
"""

from __future__ import annotations

import functools
import inspect
import math
import types
import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd

from ..capture.guards.checks import define
from ..capture.introspection.library import home_of, is_library
from ..capture.introspection.user_code import ONLY_DEFERS, USER_CLASS, user_class
from ..graph.leaves import WINDOW_MODULES, change_class, own_copy, plain_class, subclass
from ..nn import deferring
from .scan import CodeScan

# What a call of `interpolate` is taken to do to the size of a tensor.
_INTERPOLATED = 8
_TIED_TO_THE_OBJECT = frozenset({"register_hook", "retain_grad", "weakref"})
_TAKE_TENSORS_UNSEEN = ("torch.autograd", "torch.utils.checkpoint", "torch._functorch")

_TEMPLATE = """\
def forward({signature}):
    if samepad_is_worthwhile(({values}), {growth}):
        with samepad_deferring({receiver}, {uneven!r}):
            return samepad_owner.forward({arguments})
    return samepad_owner.forward({arguments})
"""


class Deferral(NamedTuple):
    uneven: str
    growth: int  # how many times larger than its input a tensor inside the module may be


def deferral_for(scan: CodeScan, uneven: str, may_pad: bool) -> Deferral | None:
    """None for a module with no pad in front of an op. `may_pad` is about calls of `F.pad`."""
    module = scan.module
    modes = [vars(child).get("padding_mode", "zeros") for child in scan.children]
    pads = may_pad or scan.joins_frames or set(modes) - {"zeros"}
    parts = list(module.modules())
    has_op = scan.calls_windows or any(isinstance(part, tuple(WINDOW_MODULES)) for part in parts)
    if not (pads and has_op) or _needs_plain_tensors(scan):
        return None
    return Deferral(uneven, _growth(scan, parts))


def _needs_plain_tensors(scan: CodeScan) -> bool:
    """Whether the code may hand a tensor to something that no mode sees, or tap its gradient."""
    others = [part for part in scan.module.modules() if not is_library(user_class(part))]
    for found in [scan, *map(CodeScan, {user_class(part): part for part in others}.values())]:
        if found.names & _TIED_TO_THE_OBJECT or any(map(_bypasses_modes, found.values.values())):
            return True
    return False


def _bypasses_modes(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return issubclass(value, torch.autograd.Function | nn.Parameter | weakref.ref)
    if kind is types.BuiltinFunctionType:  # that of a C++ extension
        return value.__module__ is not None and not is_library(value)
    if kind is types.FunctionType:
        return home_of(value).startswith(_TAKE_TENSORS_UNSEEN)
    return kind is torch.jit.ScriptFunction


def _growth(scan: CodeScan, parts: list[nn.Module]) -> int:
    convs = [part for part in parts if isinstance(part, _ConvNd)]
    rank = len(convs[0].stride) if convs else 2
    widths = [max(1, conv.in_channels) for conv in convs] or [1]
    growth = max(widths) / widths[0] * (_INTERPOLATED if id(F.interpolate) in scan.values else 1)
    for part in parts[1:]:
        if isinstance(part, _ConvTransposeNd):
            growth *= math.prod(part.stride)
        elif isinstance(part, nn.PixelShuffle):
            growth *= part.upscale_factor**2
        elif isinstance(part, nn.Upsample):
            factor: Any = part.scale_factor or 2
            growth *= math.prod(factor) if isinstance(factor, tuple) else factor**rank
    return max(1, round(growth))


def deferring_forward(owner: Any, deferral: Deferral | None) -> Any:
    """It calls `owner.forward`, and has its parameters, since tracers read those from the code."""
    function = owner.forward
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    if deferral is None or not parameters:
        return lambda *args, **kwargs: owner.forward(*args, **kwargs)
    bare = [part.replace(default=part.empty, annotation=part.empty) for part in parameters]
    first = parameters[0]
    code = _TEMPLATE.format(
        signature=str(inspect.Signature(bare))[1:-1],
        values="".join(f"{part.name}, " for part in parameters if part.name != "self"),
        receiver=f"{first.name}[0]" if first.kind is first.VAR_POSITIONAL else first.name,
        arguments=", ".join(map(passed, parameters)),
        **deferral._asdict(),
    )
    names = {
        "samepad_owner": owner,
        "samepad_is_worthwhile": deferring.is_worthwhile,
        "samepad_deferring": deferring.deferring,
    }
    forward = define(code, names)["forward"]
    forward.__defaults__, forward.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return functools.wraps(function)(forward)


def passed(parameter: inspect.Parameter) -> str:
    """How a function hands one of its parameters on."""
    if parameter.kind is parameter.KEYWORD_ONLY:
        return f"{parameter.name}={parameter.name}"
    if parameter.kind is parameter.VAR_KEYWORD:
        return f"**{parameter.name}"
    return f"*{parameter.name}" if parameter.kind is parameter.VAR_POSITIONAL else parameter.name


class Subclass(nn.Module):
    def __init_subclass__(cls) -> None:
        """A user's base class may register its subclasses, and this one is none of the user's."""


class _OnlyDefers(Subclass):
    """A user may subclass such a class in turn. That one is stored and scripted as it is."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        deferral = vars(plain_class(self)).get(ONLY_DEFERS)
        if deferral is None:
            return super().__reduce_ex__(protocol)
        return new_module, (user_class(self), *deferral), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        module = own_copy(self)
        is_restored = stop_deferring(module) is not None
        own = getattr(module, "__prepare_scriptable__", None) if is_restored else None
        return own() if own else module


@functools.lru_cache(maxsize=1024)
def _deferring_class(base: type[nn.Module], deferral: Deferral) -> type[nn.Module]:
    members = {
        "forward": deferring_forward(base, deferral),
        USER_CLASS: base,
        ONLY_DEFERS: deferral,
        # Frameworks look their own classes up by these.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    return subclass(base.__name__, (_OnlyDefers, base), members)


def new_module(base: type, uneven: str, growth: int) -> nn.Module:
    """Stored models name this function. Keep its path and its arguments."""
    return object.__new__(_deferring_class(base, Deferral(uneven, growth)))


def start_deferring(module: nn.Module, deferral: Deferral) -> None:
    base: type = plain_class(module)
    change_class(module, _deferring_class(base, deferral))


def stop_deferring(module: nn.Module) -> Deferral | None:
    """Give the module its own class back. Returns how it deferred, if it did."""
    deferral = vars(plain_class(module)).get(ONLY_DEFERS)
    if deferral is not None:
        change_class(module, user_class(module))
    return deferral
