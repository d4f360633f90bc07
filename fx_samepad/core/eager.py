"""The plan of `uneven="auto"` in an eager call. docs/performance.md has the measurements.

A wrapper pads its whole input and runs the op without padding. A layer does the same, except
where another plan is known to be quicker.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .cost import Workload, choose
from .expr import Var
from .ops import PaddedOp
from .plan import Plan

# A crop pays for an input of this many bytes. No accelerator was measured; a copy is quick there.
_LEAST_CROPPED_ON_CPU = 2**19
_LEAST_CROPPED_ELSEWHERE = 2**26
# oneDNN leaves its quick kernels for a conv that pads its last axis by more than this.
_MOST_QUICK_PADDING = 6
# At batch 1, torch leaves oneDNN for a plain 3-D kernel up to this channels x depth x height.
_MOST_PLAIN_3D_CELLS = 20_480


class EagerCall(NamedTuple):
    """What is known of a call beyond its workload."""

    is_cpu: bool
    size: int  # of the input, in bytes
    batch: int
    trains: bool  # a backward pass may follow


def choose_eagerly(
    op: PaddedOp, workload: Workload, known: Mapping[Var, int], call: EagerCall
) -> Plan:
    """Take the whole pad into the op, or crop its output, or else pad as a wrapper does."""
    plan = choose(op, "auto", workload, known)
    if plan.crops and not _crop_pays(op, workload, call):
        plan = choose(op, "pad", workload, known)
    if not (op.kind.has_weight and call.is_cpu):
        return plan
    if plan.outer.is_empty and not _has_slow_kernel(op, plan, workload, call):
        return plan
    # Once the input is copied anyway, padding inside the conv only costs time.
    return Plan((0,) * len(op.windows), op.table)


def pads_too_far_for_cpu(op: PaddedOp, plan: Plan) -> bool:
    """Whether the plan gives a conv so much padding that a padded copy is quicker on a CPU."""
    pads_itself = op.kind.has_weight and op.table.mode == "constant"
    return pads_itself and plan.inner[-1] > _MOST_QUICK_PADDING


def _crop_pays(op: PaddedOp, workload: Workload, call: EagerCall) -> bool:
    """Whether a crop is quicker than a pad. It needs a stride to shrink what is copied."""
    is_large = call.size >= (_LEAST_CROPPED_ON_CPU if call.is_cpu else _LEAST_CROPPED_ELSEWHERE)
    is_strided = any(window.stride > 1 for window in op.windows)
    # A dense conv can lose more on its wider padding than the copy costs, and so can any backward.
    suits_op = not op.kind.has_weight or (workload.channels_per_group == 1 and not call.trains)
    return is_large and is_strided and suits_op


def _has_slow_kernel(op: PaddedOp, plan: Plan, workload: Workload, call: EagerCall) -> bool:
    """Whether a CPU runs this conv more slowly with the plan's padding than with none."""
    if pads_too_far_for_cpu(op, plan):
        return True
    is_depthwise = workload.channels_per_group == 1
    match workload.sizes:
        case (_,):
            return call.trains and is_depthwise and plan.inner[-1] > 1
        case (depth, height, _):
            is_small = workload.in_channels * depth * height <= _MOST_PLAIN_3D_CELLS
            return call.batch == 1 and is_small and not is_depthwise
    return False
