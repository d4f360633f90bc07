"""Convolution layers."""

from typing import Any

from torch import Tensor, nn

from ..core.geometry import PadTable
from ..core.plan import Plan
from . import ops
from .arguments import Extended, Ints, Padding, extended
from .base import Padded
from .layout import Layout, layout_for


class _Conv(Padded, nn.modules.conv._ConvNd):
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
        device: Any = None,
        dtype: Any = None,
        *,
        uneven: str = "auto",
    ) -> None:
        chosen = extended(padding, self._rank)
        native: Any = super()
        native.__init__(
            *(in_channels, out_channels, kernel_size, stride, 0 if chosen else padding),
            *(dilation, groups, bias, padding_mode, device, dtype),
        )
        self.padding: Any = chosen or self.padding
        self.uneven = uneven
        self.replan()

    def _layout_of(self, geometry: tuple[tuple[int, ...], ...], padding: Extended) -> Layout:
        return layout_for("conv", geometry, padding, self.uneven, self.padding_mode)

    def _native_plan(self, padding: tuple[int, ...]) -> Plan:
        self._reversed_padding_repeated_twice = [n for n in reversed(padding) for _ in range(2)]
        if self.padding_mode == "zeros":
            return Plan(padding, PadTable(()))
        pairs = [(n, n) for n in padding]
        return Plan((0,) * self._rank, PadTable.of_pairs(pairs, self.padding_mode))

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        input, route = self._enter(input, weight)
        _, stride, dilation = self._windows
        return ops.conv(input, route, weight, bias, stride, dilation, self.groups)


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d`, where `padding` may be a name or a pair at any stride."""

    _rank = 1


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d`, where `padding` may be a name or pairs at any stride."""

    _rank = 2


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d`, where `padding` may be a name or pairs at any stride."""

    _rank = 3
