"""Per-sample gradients of the convolution layers, for Opacus's hooks mode."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import wrapt
from torch import Tensor, nn

from .. import nn as layers
from ..errors import require

Samples = dict[nn.Parameter, Tensor]
Rule = Callable[[Any, list[Any], Tensor], Samples]


def register_opacus() -> None:
    """Teach Opacus the layers of `fx_samepad.nn`, and mend its rule for torch's convolutions.

    After any conversion it is called for you, as soon as Opacus is imported. Call it yourself for
    a model that you load, or build from these layers.

    Raises:
        ImportError: The `opacus` extra is not installed.

    Example:
        >>> import opacus
        >>> fx_samepad.register_opacus()
        >>> conv = fx_samepad.nn.Conv2d(3, 8, 3, 2, "same")
        >>> opacus.GradSampleModule(conv)(torch.randn(5, 3, 9, 8)).sum().backward()
        >>> conv.weight.grad_sample.shape
        torch.Size([5, 8, 3, 3, 3])
    """
    require("opacus", "opacus")
    from opacus.grad_sample import GradSampleModule, register_grad_sampler

    convs = [getattr(layers, name) for name in layers.__all__ if name.startswith("Conv")]
    register_grad_sampler(convs)(_grad_samples)
    for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        rule = GradSampleModule.GRAD_SAMPLERS[kind]
        if getattr(rule, "func", None) is not _patched_rule:
            register_grad_sampler(kind)(functools.partial(_patched_rule, rule))


@functools.cache
def register_with_opacus_on_import() -> None:
    """Call `register_opacus` now or when Opacus is imported, since an import takes seconds."""
    wrapt.register_post_import_hook(lambda _: register_opacus(), "opacus")


def _patched_rule(rule: Rule, conv: Any, inputs: list[Any], backprops: Tensor) -> Samples:
    """Run Opacus's rule for a conv on an input that is padded already and contiguous.

    That rule reads any input as if it were contiguous, and pads with zeros in any mode. A wrapper
    escapes it, but the plain conv that it is converted to does not.
    """
    x = inputs[0]
    if conv.padding_mode != "zeros" and len(x) > 0:
        x = F.pad(x, conv._reversed_padding_repeated_twice, conv.padding_mode)
        conv = copy.copy(conv)
        conv.padding, conv.padding_mode = (0,) * len(conv.stride), "zeros"
    # Unlike `contiguous()`, this also resets the strides of the dims that are 1 long.
    return rule(conv, [x.flatten().view(x.shape), *inputs[1:]], backprops)


def _grad_samples(layer: Any, inputs: list[Any], backprops: Tensor) -> Samples:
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
