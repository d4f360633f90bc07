"""Stateless modules that hold a site for converted code. Stored models name these classes."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from . import ops
from .base import Padded
from .layout import Layout


class _Helper(Padded):
    def __init__(self, layout: Layout) -> None:
        nn.Module.__init__(self)
        self._layout = layout
        self.replan()

    def replan(self) -> None:
        layout = vars(self)["_layout"]
        self.use(layout)
        self._windows = tuple(zip(*layout.task.windows, strict=True))


class Convolve(_Helper):
    """A padded convolution whose weight is computed by the caller."""

    def forward(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        x, route = self._enter(x, weight)
        _, stride, dilation = self._windows
        return ops.conv(x, route, weight, bias, stride, dilation, groups)


class Pad(_Helper):
    """A pad that no op takes in."""

    def forward(self, input: Tensor) -> Tensor:
        input, route = self._enter(input)
        # A pad of nothing still copies, and later code may write to the copy.
        return ops.padded(input, route) if len(route.amounts) > 0 else F.pad(input, [0, 0])
