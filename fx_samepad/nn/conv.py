"""Convolution layers."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.geometry import PadTable
from ..core.kinds import Kind
from ..core.plan import Plan
from ..core.spell import both_sides
from . import ops
from .arguments import Extended, Geometry, Ints, Padding
from .base import Padded
from .planner import Planner, planner_for


class _Conv(Padded, nn.modules.conv._ConvNd):
    _kind = Kind.CONV

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        uneven: str = "auto",
    ) -> None:
        chosen = self._own_padding(padding)
        native: Any = super()
        native.__init__(
            *(in_channels, out_channels, kernel_size, stride, 0 if chosen else padding),
            *(dilation, groups, bias, padding_mode, device, dtype),
        )
        self.padding: Any = chosen or self.padding
        self.uneven = uneven
        self.replan()

    def _planner_for(self, geometry: Geometry, padding: Extended) -> Planner:
        return planner_for(Kind.CONV, geometry, padding, self.uneven, self.padding_mode)

    def _integer_plan(self, padding: tuple[int, ...]) -> Plan:
        self._reversed_padding_repeated_twice = both_sides(padding)
        if self.padding_mode == "zeros":
            return Plan(padding, PadTable(()))
        pairs = [(n, n) for n in padding]
        return Plan((0,) * self._rank, PadTable.of_pairs(pairs, self.padding_mode))

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():
            planner = self.__dict__["_planner"]
            sized = None if planner is None else planner.cached_plan(input, weight)
            if sized is not None:
                return ops.sized_conv(input, sized, weight, bias, self.groups)
            self._replan_if_resized(weight)
        return ops.conv(input, self._plan_for(input, weight), weight, bias, self.groups)


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: What torch takes, one (before, after) pair for each axis, or "same", "same_lower",
            "same_fixed", "causal" or "valid".
        uneven: How to run a pad that the op cannot hold, as in `fx_samepad.transform`.

    Example:
        >>> layer = fx_samepad.nn.Conv1d(3, 8, 3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 15)).shape
        torch.Size([1, 8, 8])
    """

    _rank = 1


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: What torch takes, one (before, after) pair for each axis, or "same", "same_lower",
            "same_fixed", "causal" or "valid".
        uneven: How to run a pad that the op cannot hold, as in `fx_samepad.transform`.

    Example:
        >>> layer = fx_samepad.nn.Conv2d(3, 8, 3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 15, 16)).shape
        torch.Size([1, 8, 8, 8])
    """

    _rank = 2


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: What torch takes, one (before, after) pair for each axis, or "same", "same_lower",
            "same_fixed", "causal" or "valid".
        uneven: How to run a pad that the op cannot hold, as in `fx_samepad.transform`.

    Example:
        >>> layer = fx_samepad.nn.Conv3d(3, 8, 3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 7, 15, 16)).shape
        torch.Size([1, 8, 4, 8, 8])
    """

    _rank = 3
