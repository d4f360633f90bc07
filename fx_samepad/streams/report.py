"""What a stream keeps and how late it answers, as users get it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ..tabulated import Tabulated


@dataclass(frozen=True)
class LayerState:
    """What one layer needs from earlier steps.

    Attributes:
        name: The path of the module that runs the op, or else the name of the graph's node.
        op: What runs there, such as `conv1d`.
        shape: The shape of that state. Layers that read the same tensor share one, which is listed
            with the first of them.
        nbytes: Its size.
        delay: By how many of its own cells the layer's result lags behind the input in a step.
    """

    name: str
    op: str
    shape: tuple[int, ...]
    nbytes: int
    delay: int


@dataclass(frozen=True, repr=False)
class StreamReport(Tabulated):
    """The `report` of a stream. It prints as a table, and iterates over its layers.

    All counts are in cells of the input.

    Attributes:
        layers: A `LayerState` for each part of the state, in the order of the model.
        chunk: The size of a step.
        stride: The total stride. The size of a step has to be a multiple of it.
        receptive_field: How many cells one cell of a result follows from. It is `math.inf` behind a
            recurrent layer.
        lookahead: How many cells behind a stride `push` needs before it has returned all of it.
        latency: The longest that a cell waits in `step` until its result comes, its own chunk
            included. It is None if the model has no step.
    """

    layers: tuple[LayerState, ...]
    chunk: int
    stride: int
    receptive_field: float
    lookahead: int
    latency: int | None

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[LayerState]:
        return iter(self.layers)

    def summary(self) -> str:
        """One line on the receptive field, the latency and the size of the state."""
        field = "unbounded" if math.isinf(self.receptive_field) else f"{self.receptive_field:,}"
        line = f"In cells of the input: stride {self.stride:,}, receptive field {field}, "
        line += f"lookahead {self.lookahead:,}"
        if self.latency is None:
            return f"{line}. It has no step."
        nbytes = sum(layer.nbytes for layer in self)
        return (
            f"{line}, latency {self.latency:,} in steps of {self.chunk:,}. State: {nbytes:,} bytes."
        )

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data for JSON, with None for an unbounded receptive field."""
        field = None if math.isinf(self.receptive_field) else self.receptive_field
        return asdict(self) | {"receptive_field": field}

    def _rows(self) -> list[dict[str, object]]:
        return [
            {"layer": layer.name, "op": layer.op, "state": "x".join(map(str, layer.shape))}
            | {"bytes": f"{layer.nbytes:,}", "delay": layer.delay}
            for layer in self
        ]
