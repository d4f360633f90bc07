"""A result shares its tensors with the original until it is cast or moved.

torch casts a parameter in place, which would reach the original. So the first cast that changes
anything gives the whole result tensors of its own. Every cast goes through `Module._apply`.
"""

from __future__ import annotations

import copy
import gc
import operator
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..nn.hooks import carry_gradient_hooks, has_gradient_hooks
from .copies import is_compiled

# The modules of every original and every result, and for each one of a result, all of that result.
_HOLDERS: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_RESULTS: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]] = (
    weakref.WeakKeyDictionary()
)


def unshare_on_cast(result: nn.Module, original: nn.Module) -> None:
    own = weakref.WeakSet(_own_modules(result))
    _HOLDERS.update([*original.modules(), *own])
    for module in own:
        _RESULTS[module] = own
        if isinstance(module, fx.GraphModule):  # it has a class of its own, which is not stored
            type(module)._apply = _apply  # type: ignore[method-assign]
        elif _stored_in(module) or module._modules:
            # pickle stores a bound method by its name, so a stored model gets torch's own.
            vars(module)["_apply"] = types.MethodType(_apply, module)


def with_own_parameters(state: dict[str, Any]) -> dict[str, Any]:
    """For a program, whose `module()` is torch's: other parameters around the same memory."""
    aliases = {
        id(value): nn.Parameter(value.detach(), value.requires_grad)
        for value in state.values()
        if type(value) is nn.Parameter and not has_gradient_hooks(value)
    }
    return {key: aliases.get(id(value), value) for key, value in state.items()}


def _own_modules(root: nn.Module) -> Iterator[nn.Module]:
    """A compiled child is the original's very module."""
    yield root
    for child in root.children():
        if not is_compiled(child):
            yield from _own_modules(child)


def _stored_in(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _apply(
    self: nn.Module, fn: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool
) -> nn.Module:
    if self in _RESULTS:
        with torch.no_grad():
            changes = any(fn(x) is not x for x in (*self.parameters(), *self.buffers()))
        if changes:
            # An edit may have moved tensors into new modules, as a parametrization does.
            _part({new for old in _RESULTS[self] for new in _own_modules(old)})
    inherited = next(vars(kind)["_apply"] for kind in type(self).__mro__ if _defines_apply(kind))
    return inherited(self, fn, *args, **kwargs)


def _defines_apply(kind: type) -> bool:
    return vars(kind).get("_apply", _apply) is not _apply


def _part(modules: set[nn.Module]) -> None:
    # A parameter that nobody else holds any more stays the object that an optimizer may know.
    gc.collect()
    others = set(_HOLDERS).difference(modules)
    shared = {id(tensor) for module in others for tensor in _stored_in(module)}
    copies: dict[int, Any] = {}
    for module in modules:
        _RESULTS.pop(module, None)
        for name, child in module.named_children():
            if is_compiled(child):
                module._modules[name] = _copy_of_compiled(child, copies)
        for tensor in _stored_in(module):
            if id(tensor) in shared and id(tensor) not in copies:
                copies[id(tensor)] = _copy_of(tensor)
    for module in modules:
        _replace(vars(module), copies, set())


def _copy_of_compiled(module: nn.Module, copies: dict[int, Any]) -> nn.Module:
    new = copy.deepcopy(module, copies)
    for parameter in new.parameters():
        if not parameter.is_leaf:  # TorchScript clones them with their history
            parameter.detach_().requires_grad_()
    return new


def _copy_of(tensor: Tensor) -> Tensor:
    if not tensor.is_leaf:  # such as a running mean that was updated with gradients on
        return tensor.clone()
    with torch.inference_mode(tensor.is_inference()):
        new = copy.deepcopy(tensor)
    if tensor.grad is not None:
        new.grad = tensor.grad.clone()
    vars(new).update(vars(tensor))
    carry_gradient_hooks(tensor, new)
    return new


def _replace(value: Any, copies: dict[int, Any], seen: set[int]) -> Any:
    """A module may keep a parameter in a plain list too. Such containers are the result's own."""
    if isinstance(value, Tensor):
        return copies.get(id(value), value)
    if type(value) is tuple:
        items = [_replace(item, copies, seen) for item in value]
        return value if all(map(operator.is_, items, value)) else tuple(items)
    if isinstance(value, dict | list) and id(value) not in seen:
        seen.add(id(value))
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _replace(item, copies, seen)) is not item:
                value[key] = new
    return value
