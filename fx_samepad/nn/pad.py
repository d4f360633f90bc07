"""The layer that a module becomes whose `forward` is one pad. Stored models name its class."""

from torch import Tensor, nn

from . import ops
from .base import Padded
from .planner import Planner


class Pad(Padded):
    def __init__(self, planner: Planner) -> None:
        nn.Module.__init__(self)
        self.use(planner)

    def replan(self, weight: Tensor | None = None) -> None:
        self.use(vars(self)["_planner"])

    def forward(self, input: Tensor) -> Tensor:
        return ops.pad_alone(input, self._plan_for(input))
