"""Convolutions and pools of any rank, run along a route.

TorchScript compiles this file, and fx, Dynamo and export trace it. So it never branches on a
tensor or on an amount.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..core.geometry import Window
from . import provenance, slabs
from .borders import Lazy
from .route import Route, amounts_for, checked, fill_for
from .saved import Watch, check_in_backward
from .state import is_plain, nothing_deferred


def padded(x: Tensor, route: Route) -> Tensor:
    """The op's input: `x`, checked and with the route's explicit pad."""
    return _pad(checked(x, route), amounts_for(x, route), route)


def _pad(x: Tensor, amounts: list[int], route: Route) -> Tensor:
    if len(amounts) == 0:
        return x
    if route.mode == "constant":
        return F.pad(x, amounts, value=fill_for(x, route.fill))
    return F.pad(x, amounts, route.mode)


def pad_alone(x: Tensor, route: Route) -> Tensor:
    """A pad that no op takes in. One of nothing still copies: later code may write to the copy."""
    if len(route.pads) == 0:
        return F.pad(checked(x, route), [0, 0])
    return padded(x, route)


def _cropped(y: Tensor, route: Route) -> Tensor:
    # A negative pad crops and compacts in one op, forward and backward.
    return F.pad(y, route.crop) if len(route.crop) > 0 else y


def _is_compiling() -> bool:
    return False if torch.jit.is_scripting() else torch.compiler.is_compiling()


def _windows(route: Route) -> tuple[Window, ...]:
    return tuple(map(Window, route.kernel, route.stride, route.dilation))


def _in_slabs(
    x: Tensor, route: Route, op: slabs.Op, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    fill = route.fill if route.mode == "constant" else None
    with nothing_deferred():
        lazy = Lazy.of(x).padded(amounts_for(x, route), route.mode, fill) if is_plain(x) else None
        y = lazy and slabs.run(lazy, op, weight, bias)
        if y is None:
            return op(padded(x, route), weight, bias)
    check_in_backward(y, [Watch(x)])
    return y


def _pool_in_slabs(x: Tensor, route: Route, pool: Callable[[Tensor, Route], Tensor]) -> Tensor:
    unpadded = route._replace(pads=(), in_slabs=False)
    op = slabs.Op(_windows(route), route.padding, pool=lambda cells: pool(cells, unpadded))
    return _in_slabs(x, route, op)


def conv(x: Tensor, route: Route, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
        if route.in_slabs:
            return _in_slabs(
                x, route, slabs.Op(_windows(route), route.padding, groups), weight, bias
            )
    x = padded(x, route)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if provenance.is_recording():
            with provenance.labelled(len(route.stride)):
                return _convolve(x, route, weight, bias, groups)
    return _cropped(_convolve(x, route, weight, bias, groups), route)


def _convolve(x: Tensor, route: Route, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    stride, padding, dilation = route.stride, route.padding, route.dilation
    if len(stride) == 1:
        return F.conv1d(x, weight, bias, stride, padding, dilation, groups)
    if len(stride) == 2:
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return F.conv3d(x, weight, bias, stride, padding, dilation, groups)


def max_pool(x: Tensor, route: Route) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if route.in_slabs:
            return _pool_in_slabs(x, route, max_pool)
    x = padded(x, route)
    kernel, stride, padding, dilation = route.kernel, route.stride, route.padding, route.dilation
    if len(kernel) == 1 and _is_compiling():
        # Plain max_pool1d fixes the size of its input in export.
        y, _ = F.max_pool1d_with_indices(x, kernel, stride, padding, dilation, route.ceil_mode)
    elif len(kernel) == 1:
        y = F.max_pool1d(x, kernel, stride, padding, dilation, route.ceil_mode)
    elif len(kernel) == 2:
        y = F.max_pool2d(x, kernel, stride, padding, dilation, route.ceil_mode)
    else:
        y = F.max_pool3d(x, kernel, stride, padding, dilation, route.ceil_mode)
    return _cropped(y, route)


def max_pool_with_indices(x: Tensor, route: Route) -> tuple[Tensor, Tensor]:
    amounts = amounts_for(x, route)
    wide, ceil_mode = _pad(checked(x, route), amounts, route), route.ceil_mode
    kernel, stride, padding, dilation = route.kernel, route.stride, route.padding, route.dilation
    if len(kernel) == 1:
        y, at = F.max_pool1d_with_indices(wide, kernel, stride, padding, dilation, ceil_mode)
    elif len(kernel) == 2:
        y, at = F.max_pool2d_with_indices(wide, kernel, stride, padding, dilation, ceil_mode)
    else:
        y, at = F.max_pool3d_with_indices(wide, kernel, stride, padding, dilation, ceil_mode)
    if len(amounts) > 0:
        at = _unpadded_indices(at, x, amounts, route)
    return _cropped(y, route), _cropped(at, route)


def _unpadded_indices(at: Tensor, x: Tensor, amounts: list[int], route: Route) -> Tensor:
    """Flat indices into the padded input, as flat indices into `x`."""
    result, scale = torch.zeros_like(at), 1
    for axis in range(len(route.dilation)):
        size, left = x.size(-1 - axis), amounts[2 * axis]
        width = size + left + amounts[2 * axis + 1]
        rest = torch.div(at, width, rounding_mode="floor")
        position = at - rest * width - left
        # A pad cell can win only a tie at -inf. Name the window's first real cell instead.
        position = torch.where(position < 0, position % route.dilation[-1 - axis], position)
        result = result + position.clamp(max=size - 1) * scale
        at, scale = rest, scale * size
    return result


def avg_pool(x: Tensor, route: Route, count_include_pad: bool, divisor: int | None) -> Tensor:
    amounts = amounts_for(x, route)
    x = checked(x, route)
    if len(amounts) == 0 or count_include_pad or divisor is not None:
        y = _padded_average(x, amounts, route, count_include_pad, divisor)
        return _cropped(y, route)
    if _may_be_float(x):
        return _average_of_real_cells(x, amounts, route)
    if x.is_quantized:
        y = _average_of_real_cells(x.dequantize(), amounts, route)
        return torch.quantize_per_tensor(y, x.q_scale(), x.q_zero_point(), x.dtype)
    # torch truncates an average of integers. Rounding must not take a whole one below itself.
    y = _average_of_real_cells(x.double(), amounts, route)
    return torch.where((y - y.round()).abs() < 1e-6, y.round(), y).to(x.dtype)


def _may_be_float(x: Tensor) -> bool:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if isinstance(x, fx.Proxy):  # its dtype is not known
            torch._assert(x.is_floating_point(), "a traced 'same' average takes only floats")
            return True
    return x.is_floating_point()


def _average_of_real_cells(x: Tensor, amounts: list[int], route: Route) -> Tensor:
    """The op counts an explicit pad, so divide by the share of each window that is real."""
    ones = torch.ones_like(x.narrow(-1 - len(route.kernel), 0, 1))
    share = _average(_pad(ones, amounts, route), route, True, None)
    return _padded_average(x, amounts, route, True, None) / share


def _padded_average(
    x: Tensor, amounts: list[int], route: Route, counted: bool, divisor: int | None
) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if route.in_slabs:
            return _pool_in_slabs(
                x, route, functools.partial(_average, counted=counted, divisor=divisor)
            )
    return _average(_pad(x, amounts, route), route, counted, divisor)


def _average(x: Tensor, route: Route, counted: bool, divisor: int | None) -> Tensor:
    kernel, stride, padding = route.kernel, route.stride, route.padding
    if len(kernel) == 1:
        return F.avg_pool1d(x, kernel, stride, padding, route.ceil_mode, counted)
    if len(kernel) == 2:
        return F.avg_pool2d(x, kernel, stride, padding, route.ceil_mode, counted, divisor)
    return F.avg_pool3d(x, kernel, stride, padding, route.ceil_mode, counted, divisor)
