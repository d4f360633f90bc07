"""When an op runs in slabs, and how its output is cut. docs/performance.md has the measurements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .cost import Workload, choose
from .expr import Var
from .ops import PaddedOp
from .plan import Plan, make_plan

_MB = 2**20


class Limits(NamedTuple):
    """Sizes in bytes."""

    cropped: int  # a layer simply pads a smaller tensor, where it would crop its output
    avoided: int  # a parent simply pads a smaller one, which is quicker than deferring it
    sliced: int  # from here on, an op whose pad would be a copy runs in slabs
    slab: int  # the input and the output of one slab together


LIMITS = {"cpu": Limits(cropped=_MB // 2, avoided=3 * _MB, sliced=12 * _MB, slab=8 * _MB)}
# No accelerator was measured. A copy is quick there, so only a very large one is avoided.
ACCELERATOR = Limits(cropped=64 * _MB, avoided=64 * _MB, sliced=1024 * _MB, slab=256 * _MB)

# At batch 1, torch leaves oneDNN for a far slower 3-D kernel up to this channels x depth x height.
SLOW_3D_CELLS = 20_480
# oneDNN lays the weight out anew for each slab.
_WEIGHTS_PER_SLAB = 4
_LEAST_ROWS = 8


def limits_on(device_type: str) -> Limits:
    return LIMITS.get(device_type, ACCELERATOR)


class EagerCall(NamedTuple):
    """What is known of an op's input beyond its sizes."""

    device_type: str
    size: int  # in bytes
    batch: int  # 0 if it has no such axis
    is_contiguous: bool
    trains: bool  # the op's weight gets a gradient


def choose_eagerly(
    op: PaddedOp, workload: Workload, known: Mapping[Var, int], call: EagerCall
) -> tuple[Plan, bool]:
    """The plan of `uneven="auto"` in an eager call, and whether its pad is run in slabs."""
    limits = limits_on(call.device_type)
    is_cpu_conv = call.device_type == "cpu" and op.kind.has_weight
    cheapest = choose(op, "auto", workload, known)
    whole = make_plan(replace(op, fold="none"), known)
    if whole.outer.is_empty or min(min(axis.values[0]) for axis in whole.outer.axes) < 0:
        return cheapest, False
    copies = bool(cheapest.crops) or not cheapest.outer.is_empty
    # oneDNN copies a contiguous input into a layout of its own, and slabs shrink that copy too.
    if (
        call.batch
        and call.size >= limits.sliced
        and (copies or (is_cpu_conv and call.is_contiguous))
    ):
        return whole, True
    if is_cpu_conv and call.batch <= 1 and _is_slow_3d(workload.in_channels, workload.sizes or ()):
        return whole, False  # that kernel is quicker with no padding of its own
    if cheapest.crops and call.size < limits.cropped:
        return choose(op, "pad", workload, known), False
    # oneDNN's weight gradient is slow for a depthwise conv that pads as far as a crop needs.
    if cheapest.crops and is_cpu_conv and call.trains and workload.channels_per_group == 1:
        return whole, True
    return cheapest, False


def _is_slow_3d(channels: int, sizes: Sequence[int]) -> bool:
    return len(sizes) == 3 and channels * sizes[0] * sizes[1] <= SLOW_3D_CELLS


class Cut(NamedTuple):
    """A slab has `items` of the batch, and one of that many equal `parts` of each spatial axis."""

    items: int
    parts: tuple[int, ...]


def cut_for(
    input_shape: Sequence[int], output_shape: Sequence[int], weights: int, budget: int
) -> Cut:
    """`weights` and `budget` are counts of cells."""
    batch, channels, *sizes = input_shape
    item = math.prod(input_shape[1:]) + math.prod(output_shape[1:])
    budget = max(budget, _WEIGHTS_PER_SLAB * weights)
    is_slow_alone = _is_slow_3d(channels, sizes)
    items = max(budget // item, min(batch, 2) if is_slow_alone else 1)
    wanted = math.ceil(items * item / budget)
    *_, height, width = 0, *output_shape[2:]
    # A row lies together in memory, so the width is cut only where the height is too short.
    least_rows = _LEAST_ROWS
    if len(sizes) == 3 and items == 1 and not is_slow_alone:
        least_rows = max(least_rows, SLOW_3D_CELLS // (channels * sizes[0]) + 1)
    across = max(1, min(wanted, height // least_rows))
    # With a single cell, torch could not tell a slab's memory format.
    along = max(1, min(math.ceil(wanted / across), width // 2))
    return Cut(items, (1, across, along)[-len(sizes) :])
