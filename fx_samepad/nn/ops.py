"""Convolutions and pools of any rank, run along a route.

TorchScript compiles this file, and fx, Dynamo and export trace it. So it sticks to lists, and
never branches on a tensor or on an amount.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import provenance


class Route(NamedTuple):
    """Pad by `amounts`, run the op with `padding`, then pad by `crop`, which is negative."""

    amounts: list[int]
    mode: str
    fill: float
    padding: list[int]
    ceil_mode: bool
    crop: list[int]


def fill_for(x: Tensor, fill: float) -> float:
    """Integers have no -inf, so they take their lowest value."""
    if fill != -math.inf or x.is_floating_point():
        return fill
    return 0.0 if x.dtype == torch.uint8 else -(2.0 ** (8 * x.element_size() - 1))


def guarded(x: Tensor, mismatch: int, complaint: str) -> Tensor:
    """Fail unless `mismatch` is zero. jit.trace and ONNX drop the assertion but keep the index."""
    torch._assert(mismatch == 0, complaint)
    return x.unsqueeze(0).select(0, mismatch)


def padded(x: Tensor, route: Route) -> Tensor:
    if len(route.amounts) == 0:
        return x
    if route.mode == "constant":
        return F.pad(x, route.amounts, value=route.fill)
    return F.pad(x, route.amounts, route.mode)


def _is_compiling() -> bool:
    return False if torch.jit.is_scripting() else torch.compiler.is_compiling()


def _cropped(y: Tensor, route: Route) -> Tensor:
    # A negative pad crops and compacts in one op, forward and backward.
    return F.pad(y, route.crop) if len(route.crop) > 0 else y


def conv(
    x: Tensor,
    route: Route,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    x = padded(x, route)
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
        if provenance.is_recording():
            with provenance.labelled(len(stride)):
                return _convolve(x, weight, bias, stride, route.padding, dilation, groups)
    return _cropped(_convolve(x, weight, bias, stride, route.padding, dilation, groups), route)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    if len(stride) == 1:
        return F.conv1d(x, weight, bias, stride, padding, dilation, groups)
    if len(stride) == 2:
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return F.conv3d(x, weight, bias, stride, padding, dilation, groups)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
) -> Tensor:
    if len(stride) == 1:
        return F.conv_transpose1d(
            x, weight, bias, stride, padding, output_padding, groups, dilation
        )
    if len(stride) == 2:
        return F.conv_transpose2d(
            x, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return F.conv_transpose3d(x, weight, bias, stride, padding, output_padding, groups, dilation)


def max_pool(
    x: Tensor, route: Route, kernel: list[int], stride: list[int], dilation: list[int]
) -> Tensor:
    x = padded(x, route)
    if len(kernel) == 1 and _is_compiling():
        # Plain max_pool1d fixes the size of its input in export.
        y, _ = F.max_pool1d_with_indices(
            x, kernel, stride, route.padding, dilation, route.ceil_mode
        )
    elif len(kernel) == 1:
        y = F.max_pool1d(x, kernel, stride, route.padding, dilation, route.ceil_mode)
    elif len(kernel) == 2:
        y = F.max_pool2d(x, kernel, stride, route.padding, dilation, route.ceil_mode)
    else:
        y = F.max_pool3d(x, kernel, stride, route.padding, dilation, route.ceil_mode)
    return _cropped(y, route)


def max_pool_with_indices(
    x: Tensor, route: Route, kernel: list[int], stride: list[int], dilation: list[int]
) -> tuple[Tensor, Tensor]:
    wide, padding, ceil_mode = padded(x, route), route.padding, route.ceil_mode
    if len(kernel) == 1:
        y, at = F.max_pool1d_with_indices(wide, kernel, stride, padding, dilation, ceil_mode)
    elif len(kernel) == 2:
        y, at = F.max_pool2d_with_indices(wide, kernel, stride, padding, dilation, ceil_mode)
    else:
        y, at = F.max_pool3d_with_indices(wide, kernel, stride, padding, dilation, ceil_mode)
    if len(route.amounts) > 0:
        at = _unpadded_indices(at, x, route.amounts, dilation)
    return _cropped(y, route), _cropped(at, route)


def _unpadded_indices(at: Tensor, x: Tensor, amounts: list[int], dilation: list[int]) -> Tensor:
    result, scale = torch.zeros_like(at), 1
    for axis in range(len(dilation)):
        size, left = x.size(-1 - axis), amounts[2 * axis]
        width = size + left + amounts[2 * axis + 1]
        rest = torch.div(at, width, rounding_mode="floor")
        position = at - rest * width - left
        # A pad cell can win only a tie at -inf. Name the window's first real cell instead.
        position = torch.where(position < 0, position % dilation[-1 - axis], position)
        result = result + position.clamp(max=size - 1) * scale
        at, scale = rest, scale * size
    return result


def avg_pool(
    x: Tensor,
    route: Route,
    kernel: list[int],
    stride: list[int],
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    if len(route.amounts) == 0 or count_include_pad or divisor is not None:
        return _cropped(_average(x, route, kernel, stride, count_include_pad, divisor), route)
    # The op counts an explicit pad, so divide by the share of each window that is real.
    ones = torch.ones_like(x.narrow(-1 - len(kernel), 0, 1))
    share = _average(ones, route, kernel, stride, True, None)
    return _average(x, route, kernel, stride, True, None) / share


def _average(
    x: Tensor,
    route: Route,
    kernel: list[int],
    stride: list[int],
    counted: bool,
    divisor: int | None,
) -> Tensor:
    x = padded(x, route)
    if len(kernel) == 1:
        return F.avg_pool1d(x, kernel, stride, route.padding, route.ceil_mode, counted)
    if len(kernel) == 2:
        return F.avg_pool2d(x, kernel, stride, route.padding, route.ceil_mode, counted, divisor)
    return F.avg_pool3d(x, kernel, stride, route.padding, route.ceil_mode, counted, divisor)
