"""The kinds of op that slide a window. All that the planner knows of each is in one table."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

from .geometry import Window

_WEIGHTS = ("weight", "bias", "groups")


def _unlimited(window: Window) -> int:
    return 2**31


def _half_a_window(window: Window) -> int:
    if window.dilation == 1:
        return window.kernel // 2
    # A dilated window can step over a short input, and then max_pool's backward has no cell.
    return max(0, min(window.kernel, window.extent - window.dilation) // 2)


class Traits(NamedTuple):
    layer: str  # its class in `torch.nn`, less the rank
    fill: float  # what its own padding stands for
    most_padding: Callable[[Window], int]  # on one axis
    operands: tuple[str, ...] = ()  # the arguments that it needs beside its input and its geometry
    is_transposed: bool = False  # its padding cuts cells from its output
    unpadded_rank: int | None = None  # there it rejects an input shorter than its kernel
    has_gradient_fault: bool = False  # on CUDA, with any padding of its own (pytorch#188344)


class Kind(enum.Enum):
    """A kind of conv or pool, named after its function in `torch.nn.functional`, less the rank.

    This is an enum because Dynamo takes one for a constant.
    """

    CONV = Traits("Conv", 0.0, _unlimited, _WEIGHTS)
    CONV_TRANSPOSE = Traits("ConvTranspose", 0.0, _unlimited, _WEIGHTS, is_transposed=True)
    MAX_POOL = Traits("MaxPool", -math.inf, _half_a_window)
    AVG_POOL = Traits(
        "AvgPool",
        0.0,
        _half_a_window,
        ("divisor_override",),
        unpadded_rank=3,
        has_gradient_fault=True,
    )

    def __init__(self, *fields: object) -> None:
        traits: Traits = self.value
        self.function = self.name.lower()
        self.layer, self.fill, self.operands = traits.layer, traits.fill, traits.operands
        self.most_padding, self.unpadded_rank = traits.most_padding, traits.unpadded_rank
        self.is_transposed = traits.is_transposed
        self.has_gradient_fault = traits.has_gradient_fault
        self.has_weight = "weight" in traits.operands

    @staticmethod
    def named(function: str) -> Kind:
        return Kind[function.upper()]

    @property
    def is_plain_conv(self) -> bool:
        return self.has_weight and not self.is_transposed


class OpType(NamedTuple):
    kind: Kind
    rank: int

    @property
    def name(self) -> str:
        """The function's name, as in "max_pool2d"."""
        return f"{self.kind.function}{self.rank}d"
