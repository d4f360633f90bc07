"""torch.nn.functional's convolutions and pools, with the padding choices of the layers.

Example:
    >>> x, weight = torch.randn(1, 3, 15, 16), torch.randn(8, 3, 3, 3)
    >>> fx_samepad.nn.functional.conv2d(x, weight, stride=2, padding="same").shape
    torch.Size([1, 8, 8, 8])
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, fx

from ..core.kinds import Kind
from ..options import check_uneven
from . import adjoint, ops
from .arguments import (
    Geometry,
    Ints,
    Padding,
    counts_pad,
    extended,
    geometry_of,
    per_axis,
    positive,
    reject_if_given,
)
from .planner import plan_for_call

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]


Function = TypeVar("Function", bound=Callable[..., object])


def _geometry(weight: Tensor, stride: Ints, dilation: Ints, rank: int) -> Geometry:
    kernel = tuple(weight.shape[axis] for axis in range(-rank, 0))  # Opacus's have no `size`
    if not isinstance(weight, fx.Proxy):
        kernel = tuple(operator.index(size) for size in kernel)
    return kernel, positive(stride, rank, "stride"), positive(dilation, rank, "dilation")


def _named(function: Function, name: str, layer: str) -> Function:
    """Name a function, and fill in the template that is its docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = (function.__doc__ or "").format(name=name, layer=layer)
    return function


def _conv(rank: int) -> Callable[..., Tensor]:
    native = getattr(F, f"conv{rank}d")

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        *,
        uneven: str = "auto",
    ) -> Tensor:
        """`torch.nn.functional.{name}` with more choices of padding.

        Args:
            padding: As in `fx_samepad.nn.{layer}`.
            uneven: As in `fx_samepad.transform`.

        Returns:
            The convolved tensor.

        Raises:
            ValueError: `padding` is unknown, or does not go with another argument.
        """
        check_uneven(uneven)
        chosen = extended(padding, rank)
        if chosen is None:
            return native(input, weight, bias, stride, padding, dilation, groups)
        geometry = _geometry(weight, stride, dilation, rank)
        if isinstance(weight, fx.Proxy):  # with no known kernel there is no table
            sizes = [input.size(axis) for axis in range(-rank, 0)]
            padded = F.pad(input, adjoint.forward_amounts(geometry, chosen, sizes))
            return native(padded, weight, bias, stride, 0, dilation, groups)
        plan = plan_for_call(input, weight, Kind.CONV, geometry, chosen, uneven)
        return ops.conv(input, plan, weight, bias, groups)

    return _named(conv, native.__name__, f"Conv{rank}d")


def _conv_transpose(rank: int) -> Callable[..., Tensor]:
    native = getattr(F, f"conv_transpose{rank}d")

    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """`torch.nn.functional.{name}` with more choices of padding.

        Args:
            padding: As in `fx_samepad.nn.{layer}`.
            output_size: With a string or pairs, any size that the convolution maps to the input's.

        Returns:
            The upsampled tensor.

        Raises:
            ValueError: `padding` is unknown, or does not go with another argument.
        """
        chosen = extended(padding, rank)
        if chosen is None:
            if output_size is not None:
                raise ValueError("output_size needs a string or pairs; else use output_padding")
            return native(input, weight, bias, stride, padding, output_padding, groups, dilation)
        reject_if_given(
            "output_padding", any(per_axis(output_padding, rank, "output_padding")), chosen
        )
        geometry = _geometry(weight, stride, dilation, rank)
        plan = None if isinstance(weight, fx.Proxy) else adjoint.default_plan(geometry, chosen)
        if plan is not None and output_size is None:
            return adjoint.planned(input, plan, weight, bias, groups)
        sizes, amounts = adjoint.sizes_and_amounts(input, geometry, chosen, output_size)
        _, strides, dilations = geometry
        slack = [step - 1 for step in strides] if plan is None else adjoint.slack_of(plan)
        return adjoint.conv_transpose_to_size(
            input, weight, bias, strides, groups, dilations, sizes, amounts, slack
        )

    return _named(conv_transpose, native.__name__, f"ConvTranspose{rank}d")


def _max_pool(rank: int) -> Callable[..., Any]:
    native = getattr(F, f"max_pool{rank}d")

    def max_pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        uneven: str = "auto",
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`torch.nn.functional.{name}` with more choices of padding.

        Args:
            padding: As in `fx_samepad.nn.{layer}`.
            uneven: As in `fx_samepad.transform`.

        Returns:
            The pooled tensor, and with `return_indices` the indices into the unpadded input.

        Raises:
            ValueError: `padding` is unknown, or does not go with another argument.
        """
        check_uneven(uneven)
        chosen = extended(padding, rank)
        if chosen is None:
            return native(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
        reject_if_given("ceil_mode", ceil_mode, chosen)
        geometry = geometry_of(kernel_size, stride, dilation, rank)
        plan = plan_for_call(input, None, Kind.MAX_POOL, geometry, chosen, uneven)
        run = ops.max_pool_with_indices if return_indices else ops.max_pool
        return run(input, plan)

    return _named(max_pool, f"max_pool{rank}d", f"MaxPool{rank}d")


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    native = getattr(F, f"avg_pool{rank}d")

    def avg_pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool | None = None,
        divisor_override: int | None = None,
        *,
        uneven: str = "auto",
    ) -> Tensor:
        """`torch.nn.functional.{name}` with more choices of padding.

        Args:
            padding: As in `fx_samepad.nn.{layer}`.
            count_include_pad: By default false for a string, and true otherwise.
            uneven: As in `fx_samepad.transform`.

        Returns:
            The pooled tensor.

        Raises:
            ValueError: `padding` is unknown, or does not go with another argument.
        """
        check_uneven(uneven)
        if rank == 1 and divisor_override is not None:
            raise TypeError("avg_pool1d() takes no divisor_override")
        chosen, counted = extended(padding, rank), counts_pad(count_include_pad, padding)
        if chosen is None:
            rest = (ceil_mode, counted, divisor_override)[: 2 if rank == 1 else 3]
            return native(input, kernel_size, stride or kernel_size, padding, *rest)
        reject_if_given("ceil_mode", ceil_mode, chosen)
        geometry = geometry_of(kernel_size, stride, 1, rank)
        plain = counted or divisor_override is not None
        plan = plan_for_call(input, None, Kind.AVG_POOL, geometry, chosen, uneven, plain)
        return ops.avg_pool(input, plan, counted, divisor_override)

    return _named(avg_pool, native.__name__, f"AvgPool{rank}d")


conv1d, conv2d, conv3d = map(_conv, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose, (1, 2, 3))
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
