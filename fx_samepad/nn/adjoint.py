"""A transposed convolution as the adjoint of the forward one with the same padding.

TorchScript compiles the functions that the layers' `forward` calls.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.expr import Size
from ..core.geometry import UPSAMPLING, PadTable, Window, table_for
from ..core.ops import CroppedOp
from ..core.plan import make_plan
from ..core.spell import spell_convention
from .arguments import Extended, Geometry
from .dynamo import constant_result
from .flat_plan import FlatPlan, Numbers, flatten, flatten_pads, sides_at
from .state import is_eager


@constant_result
def default_plan(geometry: Geometry, padding: Extended) -> FlatPlan:
    """The plan to the default size. Its `pads` are the forward layer's, for any other size."""
    windows = tuple(map(Window, *geometry))
    forward = table_for(padding, windows)
    dropped = []
    for window, axis in zip(windows, forward.axes, strict=True):
        left, right = axis.values[0]  # the default size is a multiple of the stride
        if padding in UPSAMPLING:
            right = window.extent - window.stride - left
        dropped.append((left, right))
    op = CroppedOp(windows, PadTable.of_pairs(dropped))
    return flatten(windows, make_plan(op))._replace(pads=flatten_pads(forward.axes))


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Numbers,
    padding: Numbers,
    extra: Numbers,
    groups: int,
    dilation: Numbers,
) -> Tensor:
    if len(stride) == 1:
        return F.conv_transpose1d(x, weight, bias, stride, padding, extra, groups, dilation)
    if len(stride) == 2:
        return F.conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation)
    return F.conv_transpose3d(x, weight, bias, stride, padding, extra, groups, dilation)


def planned(x: Tensor, plan: FlatPlan, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """The output at its default size."""
    padding, extra = plan.padding, plan.output_padding
    y = conv_transpose(x, weight, bias, plan.stride, padding, extra, groups, plan.dilation)
    return trimmed(y, plan)


def trimmed(y: Tensor, plan: FlatPlan) -> Tensor:
    """`y` less the plan's crop. Inductor has miscompiled a negative pad, so this slices."""
    for axis in range(-(len(plan.crop) // 2), 0):
        front, back = -plan.crop[-2 * axis - 2], -plan.crop[-2 * axis - 1]
        if front + back > 0:
            y = y.narrow(axis, front, y.size(axis) - front - back)
    return y.clone() if len(plan.crop) > 0 else y


def conv_transpose_to_size(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Numbers,
    groups: int,
    dilation: Numbers,
    sizes: list[int],
    amounts: list[int],
    slack: list[int],
) -> Tensor:
    """The output at `sizes`, around which the forward layer would pad by `amounts`."""
    uncut = _as_numbers([0 for _ in stride])
    y = conv_transpose(x, weight, bias, stride, uncut, _as_numbers(slack), groups, dilation)
    return cropped_to_size(y, stride, sizes, amounts, slack)


def _as_numbers(values: list[int]) -> Numbers:
    if torch.jit.is_scripting():
        return values  # type: ignore[return-value]
    else:
        return tuple(values)


def slack_of(plan: FlatPlan) -> list[int]:
    """The cells that an output may need past its last window, on each axis.

    Where the forward layer always pads, and just as far as its last window, it needs none.
    """
    slack: list[int] = []
    for axis in range(len(plan.stride)):
        step, pads = plan.stride[axis], plan.pads[-1 - axis]
        extent = (plan.kernel[axis] - 1) * plan.dilation[axis] + 1
        needed = 0
        for size in range(step):
            sides = sides_at(pads, [size for _ in pads.dims])
            total = sides[0] + sides[1]
            if total == 0 or (size + total - extent) % step != 0:
                needed = step - 1
        slack.append(needed)
    return slack


def cropped_to_size(
    y: Tensor, stride: Numbers, sizes: list[int], amounts: list[int], slack: list[int]
) -> Tensor:
    """Cut the whole output, which has `slack` cells appended, to `sizes`."""
    for axis in range(-len(stride), 0):
        left, right = amounts[-2 * axis - 2], amounts[-2 * axis - 1]
        longest = y.size(axis) + (stride[axis] - 1 - slack[axis])
        spare = longest - left - right - sizes[axis]
        _require(y, spare // stride[axis] == 0)
        y = y.narrow(axis, left, sizes[axis])
    return y.clone()


def amounts_around(sizes: list[int], plan: FlatPlan) -> list[int]:
    """What the forward layer of `default_plan` pads around an input of `sizes`."""
    amounts: list[int] = []
    for axis in plan.pads:
        amounts += sides_at(axis, [sizes[dim] for dim in axis.dims])
    return amounts


def _require(x: Tensor, possible: bool) -> None:
    complaint = "output_size is impossible: the forward layer would not map it to the input's size"
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
        if is_eager(x) and not possible:
            raise ValueError(complaint)
    torch._assert(possible, complaint)


def spatial_part(output_size: Sequence[Size], rank: int) -> list[Size]:
    if isinstance(output_size, (tuple, list)) and not rank <= len(output_size) <= rank + 2:
        raise ValueError(
            f"output_size must hold {rank} spatial size(s) or a whole shape, not {output_size!r}"
        )
    return [output_size[axis] for axis in range(-rank, 0)]


def forward_amounts(geometry: Geometry, padding: Extended, sizes: list[Size]) -> list[Size]:
    """What the forward layer pads around an input of `sizes`. The kernel may be symbolic too."""
    amounts: list[Size] = []
    for axis, window in enumerate(map(Window, *geometry)):
        if isinstance(padding, str):
            sides = spell_convention(padding, window.extent, window.stride, sizes[axis])
        else:
            sides = padding[axis]
        amounts = [*sides, *amounts]
    return amounts


def sizes_and_amounts(
    x: Tensor, geometry: Geometry, padding: Extended, output_size: Sequence[Size] | None
) -> tuple[list[Size], list[Size]]:
    """The spatial sizes of the output, and what the forward layer pads around those."""
    if output_size is None:
        output_size = _default_sizes(x, geometry, padding)
    sizes = spatial_part(output_size, len(geometry[0]))
    return sizes, forward_amounts(geometry, padding, sizes)


def _default_sizes(x: Tensor, geometry: Geometry, padding: Extended) -> list[Size]:
    windows = list(map(Window, *geometry))
    sizes = []
    for axis, window in enumerate(windows, -len(windows)):
        if padding in UPSAMPLING:
            sizes.append(x.size(axis) * window.stride)
        else:
            dropped = 0 if isinstance(padding, str) else sum(padding[axis])
            sizes.append(window.spread(x.size(axis)) - dropped)
    return sizes
