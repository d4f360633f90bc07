"""Giving a graph tensors of its own.

A graph that stores one mirrored kernel has copies of all of its tensors. If it shared the others,
training it would leave the original with half of each step.
"""

from __future__ import annotations

import copy
import gc
import types
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, fx, nn

from ..core.orient import Orientation
from ..graph.nodes.leaves import own_copy, plain_class
from ..nn.hooks import has_gradient_hooks, hooks_of

# Where a module keeps its state.
_REPLACED = ("_parameters", "_buffers", "_modules")
# These have code that is bound to the one instance.
_COMPILED = (torch.jit.ScriptModule, fx.GraphModule)
# Through these the whole process can be reached.
_NOT_FOLLOWED = (Tensor, type, types.ModuleType, types.FrameType, fx.Graph, fx.Node)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """A module's own parameters, buffers and plain tensor attributes."""
    members = {**vars(module), **module._parameters, **module._buffers}
    return {name: value for name, value in members.items() if isinstance(value, Tensor)}


def _all_tensors(root: nn.Module) -> list[Tensor]:
    return [tensor for module in root.modules() for tensor in tensors_of(module).values()]


def can_be_copied(root: nn.Module, lifted: Iterable[Tensor]) -> bool:
    """Whether nothing would go on using a tensor once a copy has taken its place."""
    parts = [module for module in root.modules() if module is not root]
    if any(isinstance(part, _COMPILED) and _all_tensors(part) for part in parts):
        return False
    tensors = [*_all_tensors(root), *lifted]
    held = [*hooks_of(root), *(value for part in parts for value in _held_by_code(part))]
    is_hooked = any(map(has_gradient_hooks, tensors))
    return not is_hooked and set(map(id, tensors)).isdisjoint(map(id, _reachable(held)))


def _held_by_code(module: nn.Module) -> list[object]:
    """A module's hooks, and what it keeps beside its state, such as a list or a bound method."""
    attributes = vars(module).items()
    kept = [v for name, v in attributes if name not in _REPLACED and not isinstance(v, Tensor)]
    if plain_class(module).__module__.startswith("torch.nn."):  # it keeps its own lists up to date
        kept = list(filter(callable, kept))
    return [*hooks_of(module), *kept]


def _reachable(roots: list[object]) -> Iterator[object]:
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if type(value) is types.FunctionType:  # not its globals
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif not issubclass(type(value), _NOT_FOLLOWED):
            pending += gc.get_referents(value)


def copies_of(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Copy each tensor. Tied tensors get one copy."""
    memo: dict[int, object] = {}
    with torch.inference_mode(False):
        # `deepcopy` rejects a computed tensor, such as the weight that pruning leaves behind.
        return {t: copy.deepcopy(t, memo) if t.is_leaf else t.detach().clone() for t in tensors}


def flipped(tensor: Tensor, dims: Orientation) -> Tensor:
    """A mirrored copy, which is a parameter if `tensor` is."""
    with torch.inference_mode(False):
        new = tensor.detach().flip(sorted(dims))
        return nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new


def take_copies(root: nn.Module) -> Mapping[Tensor, Tensor]:
    """Put a copy in the place of each tensor. Returns the copy of each.

    The modules that hold them are copied too, since tracing shares those with the traced model.
    """
    copies = copies_of(_all_tensors(root))
    owned: dict[nn.Module, nn.Module] = {}

    def fill(module: nn.Module) -> nn.Module:
        for name, tensor in tensors_of(module).items():
            setattr(module, name, copies[tensor])  # an RNN updates its list of weights here
        for name, child in module._modules.items():
            if child is not None and _all_tensors(child):
                if child not in owned:
                    owned[child] = fill(own_copy(child))
                module._modules[name] = owned[child]
        return module

    fill(root)
    return copies
