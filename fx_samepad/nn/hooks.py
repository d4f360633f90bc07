"""The hooks of a module. torch has no public way to list them, so this file reads their dicts."""

from __future__ import annotations

import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Hook = Callable[..., object]

# These pre-hooks recompute `.weight`, and never look at the input.
_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, prune.BasePruningMethod)
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_SETTINGS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)


def hooks_of(module: nn.Module) -> list[Hook]:
    """Every hook that a call of the module runs."""
    return [hook for name in _CALL_HOOKS for hook in getattr(module, name).values()]


def wrapper_in(forward: object) -> Hook | None:
    """The function with which a hook wraps a `forward`, as those of accelerate and diffusers do."""
    if not hasattr(forward, "__wrapped__"):
        return None
    if isinstance(forward, functools.partial):
        return forward.func
    return forward if isinstance(forward, types.FunctionType) else None


def wrapper_of(module: nn.Module) -> Hook | None:
    return wrapper_in(vars(module).get("forward"))


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call does more than `forward` would: it runs a hook, or compiled code."""
    is_compiled = module._compiled_call_impl is not None
    return is_compiled or bool(module._forward_pre_hooks) or is_observed(module)


def is_observed(module: nn.Module) -> bool:
    """Whether a hook would notice if the module's input or output changed.

    A specialized module asks this at every call, so the usual answer comes first.
    """
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    if not module._forward_pre_hooks:
        return False
    observers = [h for h in module._forward_pre_hooks.values() if not isinstance(h, _WEIGHT_HOOKS)]
    is_lazy = "_initialize_hook" in module.__dict__  # it reads only the number of channels
    return len(observers) > is_lazy


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def carry_gradient_hooks(original: Tensor, target: Tensor) -> None:
    for hook in (original._backward_hooks or {}).values():
        target.register_hook(hook)


def is_stepped_in_backward(tensor: Tensor) -> bool:
    """Whether a hook may run an optimizer on it as soon as it has its gradient."""
    return bool(tensor._post_accumulate_grad_hooks) or "_in_backward_optimizers" in vars(tensor)


def are_all_observed() -> bool:
    """Whether a hook is registered for every module at once, as some profilers do."""
    return bool(
        torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def refresh_weights(module: nn.Module) -> None:
    """Do for `.weight` what a call of the module would do."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(module, None)


def carry_observers(original: nn.Module, target: nn.Module) -> None:
    """Give `target` the hooks that see `original`'s inputs and outputs."""
    for name in _CALL_HOOKS:
        hooks = getattr(original, name).items()
        kept = OrderedDict((key, h) for key, h in hooks if not isinstance(h, _WEIGHT_HOOKS))
        setattr(target, name, kept)
    for name in _SETTINGS:
        setattr(target, name, copy.copy(getattr(original, name)))
