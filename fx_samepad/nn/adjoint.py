"""A transposed convolution as the adjoint of the forward one with the same padding.

TorchScript compiles `planned` and `resized`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.geometry import Window, table_for
from ..core.spell import spell_convention
from ..core.transposed import UPSAMPLING, full_length, plan_transposed
from . import ops
from .arguments import Extended
from .layout import constant_result, is_eager


@constant_result
def plans_for(geometry: tuple[tuple[int, ...], ...], padding: Extended) -> tuple[Any, ...]:
    """Padding, output padding, front crop and back crop, each by axis, for the default size."""
    windows = tuple(map(Window, *geometry))
    plans = []
    for window, axis in zip(windows, table_for(padding, windows).axes, strict=True):
        left, right = axis.values[0]  # the default size is a multiple of the stride
        if padding in UPSAMPLING:
            right = window.extent - window.stride - left
        plans.append(plan_transposed(window, (left, right)))
    return tuple(zip(*plans, strict=True))


def planned(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    groups: int,
    dilation: list[int],
    plans: list[list[int]],
) -> Tensor:
    y = ops.conv_transpose(x, weight, bias, stride, plans[0], plans[1], groups, dilation)
    return trimmed(y, plans[2], plans[3])


def trimmed(y: Tensor, fronts: list[int], backs: list[int]) -> Tensor:
    cropped = False
    for axis in range(-len(fronts), 0):
        front, back = fronts[axis], backs[axis]
        if front + back > 0:
            y, cropped = y.narrow(axis, front, y.size(axis) - front - back), True
    return y.clone() if cropped else y


def resized(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    groups: int,
    dilation: list[int],
    sizes: list[int],
    amounts: list[int],
) -> Tensor:
    slack = [step - 1 for step in stride]
    y = ops.conv_transpose(x, weight, bias, stride, [0 for _ in stride], slack, groups, dilation)
    return fitted(y, stride, sizes, amounts)


def fitted(y: Tensor, stride: list[int], sizes: list[int], amounts: list[int]) -> Tensor:
    """Cut the longest output to `sizes`. `amounts` is what the forward layer pads around those."""
    for axis in range(-len(stride), 0):
        left, right = amounts[-2 * axis - 2], amounts[-2 * axis - 1]
        spare = y.size(axis) - left - right - sizes[axis]
        _require(y, spare // stride[axis] == 0)
        y = y.narrow(axis, left, sizes[axis])
    return y.clone()


def _require(x: Tensor, possible: bool) -> None:
    complaint = "output_size is impossible: the forward layer would not map it to the input's size"
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
        if is_eager(x) and not possible:
            raise ValueError(complaint)
    torch._assert(possible, complaint)


def spatial_part(output_size: Any, rank: int) -> list[Any]:
    if isinstance(output_size, (tuple, list)) and not rank <= len(output_size) <= rank + 2:
        raise ValueError(
            f"output_size must hold {rank} spatial size(s) or a whole shape, not {output_size!r}"
        )
    return [output_size[axis] for axis in range(-rank, 0)]


def forward_amounts(windows: Sequence[Window], padding: Extended, sizes: list[Any]) -> list[Any]:
    """What the forward layer pads around an input of `sizes`."""
    pairs: Sequence[Any] = padding
    if isinstance(padding, str):
        axes = zip(windows, sizes, strict=True)
        pairs = [spell_convention(padding, w.extent, w.stride, size) for w, size in axes]
    return [side for pair in reversed(pairs) for side in pair]


def default_sizes(x: Tensor, windows: Sequence[Window], padding: Extended) -> list[Any]:
    sizes = []
    for axis, window in enumerate(windows, -len(windows)):
        if padding in UPSAMPLING:
            sizes.append(x.size(axis) * window.stride)
        else:
            dropped = 0 if isinstance(padding, str) else sum(padding[axis])
            sizes.append(full_length(x.size(axis), window.stride, window.extent) - dropped)
    return sizes
