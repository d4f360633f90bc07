"""Stateless modules that hold one site. Stored models name these classes."""

from torch import Tensor, nn

from . import ops
from .base import Padded
from .layout import Layout


class _Helper(Padded):
    def __init__(self, layout: Layout) -> None:
        nn.Module.__init__(self)
        self.use(layout)

    def replan(self, weight: Tensor | None = None) -> None:
        self.use(vars(self)["_layout"])


class Pad(_Helper):
    """What a module becomes whose `forward` is one pad."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.pad_alone(input, self._route_for(input))


class Convolve(_Helper):
    """A padded convolution whose weight its caller computes. Only format 1 holds these."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        return ops.conv(x, self._route_for(x, weight), weight, bias, groups)
