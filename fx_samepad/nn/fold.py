"""One planned site as a function of its input: the op, with its pad or its crop folded in.

A proved graph calls these. Each method is named after its `Kind`, and takes that kind's
operands. The op's module, if it has one, is not changed, so it stays right for every other caller.
"""

from torch import Tensor, nn

from ..core.ops import CroppedOp
from ..core.plan import make_plan
from . import adjoint, ops
from .flat_plan import flatten
from .hooks import refresh_weights
from .planner import Planner
from .state import is_eager


class PadFold:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner

    def pad(self, x: Tensor) -> Tensor:
        return ops.pad_alone(x, self.planner.plan_for(x))

    def max_pool(self, x: Tensor) -> Tensor:
        return ops.max_pool(x, self.planner.plan_for(x))

    def avg_pool(self, x: Tensor, divisor: int | None) -> Tensor:
        return ops.avg_pool(x, self.planner.plan_for(x), True, divisor)

    def conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        return ops.conv(x, self.planner.plan_for(x, weight), weight, bias, groups)

    def child(self, x: Tensor, conv: nn.modules.conv._ConvNd) -> Tensor:
        plan = self.planner.portable
        if not is_eager(x) and plan.padding == conv.padding:
            # Nothing is gained by going round the child, and an export keeps its name this way.
            return conv(ops.padded(x, plan))
        refresh_weights(conv)
        return self.conv(x, conv.weight, conv.bias, conv.groups)


class CropFold:
    """A crop is the same at every size, so this needs no planner."""

    def __init__(self, op: CroppedOp) -> None:
        self.plan = flatten(op.windows, make_plan(op))

    def conv_transpose(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        return adjoint.planned(x, self.plan, weight, bias, groups)

    def child(self, x: Tensor, conv: nn.modules.conv._ConvNd) -> Tensor:
        refresh_weights(conv)
        return self.conv_transpose(x, conv.weight, conv.bias, conv.groups)
