"""The analyses of one graph, for the passes that need several of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torch import fx, nn

from .nodes.effects import Effects
from .sizes.arithmetic import Sizes
from .sizes.recorded import RecordedSizes
from .sizes.shapes import Shapes


@dataclass
class Analysis:
    """A graph's shapes, sizes and effects. Each is computed on first use, and an edit voids it."""

    root: nn.Module
    graph: fx.Graph
    is_recorded: bool = False  # the sizes recorded on its nodes hold for every input
    multiples: bool = True  # as in `RecordedSizes`

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.root, self.graph)

    @cached_property
    def recorded(self) -> RecordedSizes | None:
        return RecordedSizes(self.shapes, self.multiples) if self.is_recorded else None

    @cached_property
    def sizes(self) -> Sizes:
        return self.recorded or Sizes(self.shapes)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.root, self.graph)
