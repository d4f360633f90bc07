"""Stateless modules that hold one site. Stored models name these classes."""

from torch import Tensor, nn

from . import ops
from .base import Padded
from .planner import Planner


class _Helper(Padded):
    def __init__(self, planner: Planner) -> None:
        nn.Module.__init__(self)
        self.use(planner)

    def replan(self, weight: Tensor | None = None) -> None:
        self.use(vars(self)["_planner"])


class Pad(_Helper):
    """What a module becomes whose `forward` is one pad."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.pad_alone(input, self._plan_for(input))


class Convolve(_Helper):
    """Stored models of format 1 name it. Loading reads its planner, and then drops it."""
