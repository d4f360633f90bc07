"""Per-sample gradients of the convolution layers, for Opacus's hooks mode."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .. import nn as layers
from ..errors import require


def register_opacus() -> None:
    """Teach Opacus the layers of `fx_samepad.nn`. Call it before wrapping a model."""
    require("opacus", "opacus")
    from opacus.grad_sample import register_grad_sampler

    convs = [getattr(layers, name) for name in layers.__all__ if name.startswith("Conv")]
    register_grad_sampler(convs)(_grad_samples)


def _grad_samples(layer: Any, inputs: list[Any], backprops: Tensor) -> dict[nn.Parameter, Tensor]:
    samples = {}
    if layer.weight.requires_grad:
        samples[layer.weight] = _weight_samples(layer, inputs[0].to(backprops.dtype), backprops)
    if layer.bias is not None and layer.bias.requires_grad:
        samples[layer.bias] = backprops.flatten(2).sum(2)
    return samples


def _weight_samples(layer: Any, x: Tensor, backprops: Tensor) -> Tensor:
    weight = layer.weight.detach().to(x.dtype)
    if len(x) == 0:  # Poisson sampling draws empty batches, and vmap rejects them
        return weight.new_zeros(0, *weight.shape)
    # Pass a size only if the call had one: torch rejects some sizes that it gives by itself.
    is_resized = layer.transposed and _run(layer, weight, x[:1]).shape[2:] != backprops.shape[2:]
    output_size = [list(backprops.shape[2:])] if is_resized else []

    def one(sample: Tensor, gradient: Tensor) -> Tensor:
        def forward(weight: Tensor) -> Any:
            return _run(layer, weight, sample[None], *output_size)

        return torch.func.vjp(forward, weight)[1](gradient[None])[0]

    return torch.vmap(one)(x, backprops)


def _run(layer: nn.Module, weight: Tensor, *args: object) -> Tensor:
    """The layer's `forward` with another weight, and with no bias or hook."""
    stand_in = copy.copy(layer)
    vars(stand_in)["_parameters"] = {"weight": weight, "bias": None}
    return stand_in.forward(*args)
