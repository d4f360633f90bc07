"""The backend that runs a plan: convolutions and pools of any rank.

TorchScript compiles this file, and fx, Dynamo and export trace it. So it never branches on a
tensor or on an amount.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from . import provenance
from .adjoint import trimmed
from .flat_plan import FlatPlan, SizedPlan, amounts_for, check_remainders, fill_for
from .state import is_transformed


def padded(x: Tensor, plan: FlatPlan) -> Tensor:
    """The op's input: `x`, checked and with the plan's explicit pad."""
    return _pad(check_remainders(x, plan), amounts_for(x, plan), plan)


def _pad(x: Tensor, amounts: list[int], plan: FlatPlan) -> Tensor:
    if len(amounts) == 0:
        return x
    if plan.mode == "constant":
        return F.pad(x, amounts, value=fill_for(x, plan.fill))
    return F.pad(x, amounts, plan.mode)


def pad_alone(x: Tensor, plan: FlatPlan) -> Tensor:
    """Run a pad that no op takes in. An empty one still copies, as later code may write to it."""
    if len(plan.pads) == 0:
        return F.pad(check_remainders(x, plan), [0, 0])
    return padded(x, plan)


def _cropped(y: Tensor, plan: FlatPlan) -> Tensor:
    if len(plan.crop) == 0:
        return y
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
        if not (torch.compiler.is_compiling() or is_transformed()):
            # A negative pad crops and compacts in one op, but no graph for inductor may get one.
            return F.pad(y, plan.crop)
    return trimmed(y, plan)


def _is_compiling() -> bool:
    return False if torch.jit.is_scripting() else torch.compiler.is_compiling()


def conv(x: Tensor, plan: FlatPlan, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    x = padded(x, plan)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if provenance.is_recording():
            with provenance.labelled(len(plan.stride)):
                return _convolve(x, plan, weight, bias, groups)
    return _cropped(_convolve(x, plan, weight, bias, groups), plan)


def sized_conv(
    x: Tensor, sized: SizedPlan, weight: Tensor, bias: Tensor | None, groups: int
) -> Tensor:
    """`conv` for an eager call, in as few steps as a wrapper takes."""
    plan, amounts = sized
    if amounts:
        x = F.pad(x, amounts, plan.mode, plan.fill)
    y = _convolve(x, plan, weight, bias, groups)
    return _cropped(y, plan) if plan.crop else y


def _convolve(
    x: Tensor, plan: FlatPlan, weight: Tensor, bias: Tensor | None, groups: int
) -> Tensor:
    stride, padding, dilation = plan.stride, plan.padding, plan.dilation
    if len(stride) == 1:
        return F.conv1d(x, weight, bias, stride, padding, dilation, groups)
    if len(stride) == 2:
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return F.conv3d(x, weight, bias, stride, padding, dilation, groups)


def max_pool(x: Tensor, plan: FlatPlan) -> Tensor:
    x = padded(x, plan)
    kernel, stride, padding, dilation = plan.kernel, plan.stride, plan.padding, plan.dilation
    if len(kernel) == 1 and _is_compiling():
        # Plain max_pool1d fixes the size of its input in export.
        y, _ = F.max_pool1d_with_indices(x, kernel, stride, padding, dilation, plan.ceil_mode)
    elif len(kernel) == 1:
        y = F.max_pool1d(x, kernel, stride, padding, dilation, plan.ceil_mode)
    elif len(kernel) == 2:
        y = F.max_pool2d(x, kernel, stride, padding, dilation, plan.ceil_mode)
    else:
        y = F.max_pool3d(x, kernel, stride, padding, dilation, plan.ceil_mode)
    return _cropped(y, plan)


def max_pool_with_indices(x: Tensor, plan: FlatPlan) -> tuple[Tensor, Tensor]:
    amounts = amounts_for(x, plan)
    wide, ceil_mode = _pad(check_remainders(x, plan), amounts, plan), plan.ceil_mode
    kernel, stride, padding, dilation = plan.kernel, plan.stride, plan.padding, plan.dilation
    if len(kernel) == 1:
        y, at = F.max_pool1d_with_indices(wide, kernel, stride, padding, dilation, ceil_mode)
    elif len(kernel) == 2:
        y, at = F.max_pool2d_with_indices(wide, kernel, stride, padding, dilation, ceil_mode)
    else:
        y, at = F.max_pool3d_with_indices(wide, kernel, stride, padding, dilation, ceil_mode)
    if len(amounts) > 0:
        at = _unpadded_indices(at, x, amounts, plan)
    return _cropped(y, plan), _cropped(at, plan)


def _unpadded_indices(at: Tensor, x: Tensor, amounts: list[int], plan: FlatPlan) -> Tensor:
    """Flat indices into the padded input, as flat indices into `x`."""
    result, scale = torch.zeros_like(at), 1
    for axis in range(len(plan.dilation)):
        size, left = x.size(-1 - axis), amounts[2 * axis]
        width = size + left + amounts[2 * axis + 1]
        rest = torch.div(at, width, rounding_mode="floor")
        position = at - rest * width - left
        # A pad cell can win only a tie at -inf. Name the window's first real cell instead.
        position = torch.where(position < 0, position % plan.dilation[-1 - axis], position)
        result = result + position.clamp(max=size - 1) * scale
        at, scale = rest, scale * size
    return result


def avg_pool(x: Tensor, plan: FlatPlan, count_include_pad: bool, divisor: int | None) -> Tensor:
    amounts = amounts_for(x, plan)
    x = check_remainders(x, plan)
    if len(amounts) == 0 or count_include_pad or divisor is not None:
        y = _average(_pad(x, amounts, plan), plan, count_include_pad, divisor)
        return _cropped(y, plan)
    if _may_be_float(x):
        return _average_of_real_cells(x, amounts, plan)
    if x.is_quantized:
        y = _average_of_real_cells(x.dequantize(), amounts, plan)
        return torch.quantize_per_tensor(y, x.q_scale(), x.q_zero_point(), x.dtype)
    sums, counts = _window_sums(x, amounts, plan), _window_sums(_ones_for(x, plan), amounts, plan)
    return torch.div(sums, counts, rounding_mode="trunc").to(x.dtype)  # as torch's own average


def _may_be_float(x: Tensor) -> bool:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if isinstance(x, fx.Proxy):  # its dtype is not known
            torch._assert(x.is_floating_point(), "a traced 'same' average takes only floats")
            return True
    return x.is_floating_point()


def _average_of_real_cells(x: Tensor, amounts: list[int], plan: FlatPlan) -> Tensor:
    """Average without the pad: divide by the share of each window that is real."""
    share = _average(_pad(_ones_for(x, plan), amounts, plan), plan, True, None)
    return _average(_pad(x, amounts, plan), plan, True, None) / share


def _ones_for(x: Tensor, plan: FlatPlan) -> Tensor:
    """One channel of ones, with the other sizes of `x`."""
    return torch.ones_like(x.narrow(-1 - len(plan.kernel), 0, 1))


def _window_sums(x: Tensor, amounts: list[int], plan: FlatPlan) -> Tensor:
    """The exact sum of the integers in each window. Some devices have no float64 to do it in."""
    x = _pad(x, amounts, plan)
    for axis in range(-len(plan.kernel), 0):
        sides = [0, 0] * (-1 - axis) + [plan.padding[axis]] * 2
        x = F.pad(x, sides).unfold(axis, plan.kernel[axis], plan.stride[axis]).sum(-1)
    return x


def _average(x: Tensor, plan: FlatPlan, counted: bool, divisor: int | None) -> Tensor:
    kernel, stride, padding = plan.kernel, plan.stride, plan.padding
    if len(kernel) == 1:
        return F.avg_pool1d(x, kernel, stride, padding, plan.ceil_mode, counted)
    if len(kernel) == 2:
        return F.avg_pool2d(x, kernel, stride, padding, plan.ceil_mode, counted, divisor)
    return F.avg_pool3d(x, kernel, stride, padding, plan.ceil_mode, counted, divisor)
