"""When an op runs in slabs, and how its output is cut. docs/performance.md has the measurements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .cost import Workload, choose
from .expr import Var
from .plan import Plan, Task, plan

_MB = 2**20


class Limits(NamedTuple):
    """Sizes in bytes."""

    avoided: int  # a smaller tensor is simply padded, which is quicker than any way around it
    sliced: int  # from here on, an op whose pad would be a copy runs in slabs
    slab: int  # the input and the output of one slab together


LIMITS = {"cpu": Limits(avoided=_MB // 2, sliced=12 * _MB, slab=8 * _MB)}
# No accelerator was measured. A copy is quick there, so only a very large one is avoided.
ACCELERATOR = Limits(avoided=64 * _MB, sliced=1024 * _MB, slab=256 * _MB)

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
    task: Task, workload: Workload, known: Mapping[Var, int], call: EagerCall
) -> tuple[Plan, bool]:
    """The plan of `uneven="auto"` in an eager call, and whether its pad is run in slabs."""
    limits, is_cpu_conv = (
        limits_on(call.device_type),
        (call.device_type, task.kind) == ("cpu", "conv"),
    )
    cheapest = choose(task, "auto", workload, known)
    whole = plan(replace(task, fold="none"), known)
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
    # oneDNN's weight gradient is slow for a depthwise conv that pads as far as a crop needs.
    is_slow_to_train = call.trains and workload.channels_per_group == 1 and is_cpu_conv
    if cheapest.crops and (call.size < limits.avoided or is_slow_to_train):
        return choose(task, "pad", workload, known), False
    return cheapest, False


def _is_slow_3d(channels: int, sizes: Sequence[int]) -> bool:
    return len(sizes) == 3 and channels * sizes[0] * sizes[1] <= SLOW_3D_CELLS


class Cut(NamedTuple):
    """A slab has `items` of the batch, and one of that many equal `parts` of the spatial `axis`."""

    items: int
    axis: int
    parts: int


def cut_for(
    input_shape: Sequence[int], output_shape: Sequence[int], weights: int, budget: int
) -> Cut:
    """`weights` and `budget` are counts of cells."""
    batch, channels, *sizes = input_shape
    outputs = output_shape[2:]
    item = math.prod(input_shape[1:]) + math.prod(output_shape[1:])
    budget = max(budget, _WEIGHTS_PER_SLAB * weights)
    items = max(budget // item, min(batch, 2) if _is_slow_3d(channels, sizes) else 1)
    parts = math.ceil(items * item / budget)
    axis = _axis(channels, sizes, parts)
    # With a single cell, torch could not tell a slab's memory format.
    return Cut(items, axis, max(1, min(parts, outputs[axis] // 2)))


def _axis(channels: int, sizes: Sequence[int], parts: int) -> int:
    """A row lies together in memory, so a cut across the height is the quickest to copy."""
    if len(sizes) == 1:
        return 0
    height_axis = len(sizes) - 2
    # The count leaves out the rows that slabs share, which can only help.
    rows = sizes[height_axis] // parts - 1
    is_too_flat = rows < _LEAST_ROWS or _is_slow_3d(channels, [*sizes[:height_axis], rows, 1])
    return height_axis + is_too_flat
