"""Other tensor objects over the same memory.

torch casts, prunes and offloads a parameter by pointing that object at new memory. A result
therefore holds objects of its own. A write to the memory, as in training, reaches both models.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.hooks import carry_gradient_hooks, is_stepped_in_backward


def alias_of(tensor: Tensor) -> Tensor:
    """A tensor of the same class over the same memory, with the same hooks and no gradient."""
    if nn.parameter.is_lazy(tensor):  # it has no memory yet
        return copy.deepcopy(tensor)
    if not tensor.is_leaf:  # such as a running mean that was updated with gradients on
        return tensor
    if is_stepped_in_backward(tensor):  # its optimizer knows this very object
        return tensor
    with torch.inference_mode(tensor.is_inference()):
        alias = tensor.detach()
        if isinstance(tensor, nn.Parameter) and type(alias) is not type(tensor):
            # A subclass may have a constructor of its own, which would quantize the values again.
            alias = nn.Parameter.__new__(type(tensor), alias, tensor.requires_grad)
        alias.requires_grad_(tensor.requires_grad)
    vars(alias).update(vars(tensor) | vars(alias))
    carry_gradient_hooks(tensor, alias)
    return alias


def aliases_of(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An alias for each entry of a `state_dict`. Tied entries stay tied."""
    aliases = {id(tensor): alias_of(tensor) for tensor in state.values()}
    return {key: aliases[id(tensor)] for key, tensor in state.items()}


def stored_in(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters and buffers, by each name that they have."""
    named = [*module._parameters.items(), *module._buffers.items()]
    return {name: tensor for name, tensor in named if tensor is not None}


def script_around(script: Any, replace: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy of a TorchScript module, with the same code and with each tensor replaced."""
    new = copy.copy(script)
    for name, child in script._modules.items():
        new._modules[name] = script_around(child, replace)
    for name, tensor in stored_in(script).items():
        setattr(new, name, replace(tensor))
    if hasattr(script, "_flat_weights"):  # a recurrent layer reads its weights from this list
        new._flat_weights = [replace(weight) for weight in script._flat_weights]
    return new
