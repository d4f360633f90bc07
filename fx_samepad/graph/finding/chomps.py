"""A padded convolution whose output is trimmed: the way that TCNs and Mamba spell a causal pad.

    conv(x, padding=2)[..., :-2]      equals      conv(pad(x, [2, 0]))

The left form copies no input, so a graph keeps it. ONNX has both in one node.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from torch import fx

from ...core.decision import Decision, on_op
from ...core.geometry import PadTable
from ...core.ops import PaddedOp
from ...core.plan import Crop, Plan
from ...core.wording import describe_pads
from ..nodes.dialects import Call, site_name
from ..sizes.arithmetic import Sizes
from .crops import runs_of_crops


class Chomp(NamedTuple):
    call: Call
    crops: tuple[fx.Node, ...]
    op: PaddedOp  # with the pad that gives the same output
    as_written: Plan

    def decision(self) -> Decision:
        decision = on_op(site_name(self.call.node), "output crop", self.op, self.as_written)
        pad = describe_pads(self.op.table) or 0
        return replace(decision, reason=f"with the op's padding, that is a pad of {pad}")


def find_chomp(call: Call, sizes: Sizes) -> Chomp | None:
    """The longest run of crops behind `call` that drops only windows which its padding added."""
    padding = call.per_axis("padding") or ()
    if not call.kind.is_plain_conv or call.arguments.get("padding_mode", "zeros") != "zeros":
        return None
    if not all(type(cells) is int for cells in padding) or not any(padding):
        return None
    windows = sizes.windows(call)
    if windows is None:
        return None
    for crops, dropped in reversed(list(runs_of_crops(call, sizes))):
        pairs = [
            (own - front * window.stride, own - back * window.stride)
            for own, window, (front, back) in zip(padding, windows, dropped, strict=True)
        ]
        if min(map(min, pairs)) >= 0:
            op = PaddedOp(call.kind, windows, PadTable.of_pairs(pairs))
            as_written = Plan(padding, PadTable(()), crops=tuple(Crop(*pair) for pair in dropped))
            return Chomp(call, crops, op, as_written)
    return None
