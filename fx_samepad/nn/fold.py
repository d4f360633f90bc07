"""A site of a generated `forward`, as export and compile see it: the op, with its pad folded in.

The op's module, if it has one, is not changed, so it stays right for every other caller.
"""

from torch import Tensor, nn

from . import adjoint, ops
from .hooks import refresh_weights
from .layout import Layout
from .state import is_eager


class Fold:
    """The generated code calls the one method that fits its site."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def pad(self, x: Tensor) -> Tensor:
        return ops.pad_alone(x, self.layout.route(x))

    def max_pool(self, x: Tensor) -> Tensor:
        return ops.max_pool(x, self.layout.route(x))

    def avg_pool(self, x: Tensor, divisor: int | None) -> Tensor:
        return ops.avg_pool(x, self.layout.route(x), True, divisor)

    def conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        if self.layout.task.kind == "conv_transpose":
            return adjoint.planned(x, self.layout.portable, weight, bias, groups)
        return ops.conv(x, self.layout.route(x, weight), weight, bias, groups)

    def child(self, x: Tensor, conv: nn.modules.conv._ConvNd) -> Tensor:
        route = self.layout.portable
        if not is_eager(x) and not conv.transposed and route.padding == conv.padding:
            # Nothing is gained by going round the child, and an export keeps its name this way.
            return conv(ops.padded(x, route))
        refresh_weights(conv)
        return self.conv(x, conv.weight, conv.bias, conv.groups)
