"""Planning for transposed convolutions, where padding means cropping the full output."""

from __future__ import annotations

from typing import Any, NamedTuple

from .geometry import Pair, Window

UPSAMPLING = ("same", "same_lower", "same_fixed", "causal")


class TransposedPlan(NamedTuple):
    """One axis: torch's two arguments, and the cells still to drop from its output."""

    padding: int
    output_padding: int
    front: int = 0
    back: int = 0


def plan_transposed(window: Window, crop: Pair) -> TransposedPlan:
    """Drop `crop` cells from the full output. A negative right side appends cells instead."""
    left, right = crop
    padding = min(left, right + max(window.stride, window.dilation) - 1)
    return TransposedPlan(padding, max(padding - right, 0), left - padding, max(right - padding, 0))


def full_length(size: Any, stride: Any, extent: Any) -> Any:
    return (size - 1) * stride + extent
