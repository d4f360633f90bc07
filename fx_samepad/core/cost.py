"""The rule by which `uneven="auto"` chooses between padding the input and cropping the output."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .expr import Var
from .geometry import own_sizes
from .ops import PaddedOp
from .plan import Plan, make_plan, plan_crop, takes_every_input

# Multiply-adds that take as long as copying one element. See docs/performance.md.
_MACS_PER_COPY = 64
_ASSUMED_SIZE = 56


class Workload(NamedTuple):
    """What is known of one call. Only the ratio of the channel counts matters for copies."""

    in_channels: int = 1
    out_channels: int = 1
    channels_per_group: int = 1
    sizes: tuple[int, ...] | None = None


def choose(
    op: PaddedOp,
    uneven: str,
    workload: Workload,
    known: Mapping[Var, int] | None = None,
    *,
    ceil_mode: bool = False,
    is_long_enough: bool = False,
) -> Plan:
    """The plan that the `uneven` option asks for.

    `is_long_enough` says that a guard keeps away each input that is too short for the op.
    """
    known = known or {}
    axes = zip(own_sizes(len(op.windows)), op.windows, strict=True)
    residues = tuple((size, known[size] % window.stride) for size, window in axes if size in known)
    padded, cropped = _candidates(op, residues, uneven != "pad", ceil_mode)
    # On an input that is too short the op has to raise, where a crop would leave an empty result.
    if cropped is None or not (is_long_enough or takes_every_input(op, known)):
        return padded
    return cropped if uneven == "crop" or _crop_is_cheaper(op, cropped, workload) else padded


@functools.lru_cache(maxsize=4096)
def _candidates(
    op: PaddedOp, residues: tuple[tuple[Var, int], ...], may_crop: bool, ceil_mode: bool
) -> tuple[Plan, Plan | None]:
    """The plan that pads and the one that crops, cached for layers that meet many sizes."""
    padded = make_plan(op, dict(residues), ceil_mode=ceil_mode or may_crop)
    needs_crop = may_crop and not padded.outer.is_empty
    return padded, plan_crop(op, dict(residues)) if needs_crop else None


def sizes_by_axis(sizes: Sequence[int]) -> dict[Var, int]:
    return dict(zip(own_sizes(len(sizes)), sizes, strict=True))


def _crop_is_cheaper(op: PaddedOp, cropped: Plan, workload: Workload) -> bool:
    """Whether a copy of the output, with a wasted border, costs less than one of the input."""
    sizes = workload.sizes or (_ASSUMED_SIZE,) * len(op.windows)
    computed = [
        max(1, window.output_size(size + 2 * padding))
        for size, padding, window in zip(sizes, cropped.inner, op.windows, strict=True)
    ]
    kept = math.prod(
        max(1, length - crop.front - (crop.back or 0))
        for length, crop in zip(computed, cropped.crops, strict=True)
    )
    macs = workload.channels_per_group * math.prod(window.kernel for window in op.windows)
    wasted = (math.prod(computed) - kept) * macs / _MACS_PER_COPY
    return workload.out_channels * (kept + wasted) < workload.in_channels * math.prod(sizes)
