"""A padded convolution whose output is trimmed: the way that TCNs and Mamba spell a causal pad.

    conv(x, padding=2)[..., :-2]      equals      conv(pad(x, [2, 0]))

The left form copies no input, so a graph keeps it. ONNX has both in one node.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..core.geometry import PadTable
from ..core.plan import Crop, Plan, Task
from ..report import Row, describe_pads, site_row
from .arithmetic import Sizes
from .crops import runs_of_crops
from .dialects import Call, site_name
from .site import Site


def find_chomp(call: Call, sizes: Sizes) -> Site | None:
    """The longest run of crops behind `call` that drops only windows which its padding added."""
    sites = list(_chomps(call, sizes))
    return sites[-1] if sites else None


def _chomps(call: Call, sizes: Sizes) -> Iterator[Site]:
    padding = call.per_axis("padding") or ()
    if call.kind != "conv" or call.arguments.get("padding_mode", "zeros") != "zeros":
        return
    if not all(type(cells) is int for cells in padding) or not any(padding):
        return
    windows = sizes.windows(call)
    if windows is None:
        return
    for crops, dropped in runs_of_crops(call, sizes):
        pairs = [
            (own - front * window.stride, own - back * window.stride)
            for own, window, (front, back) in zip(padding, windows, dropped, strict=True)
        ]
        if min(map(min, pairs)) >= 0:
            task = Task("conv", windows, PadTable.of_pairs(pairs))
            yield Site(call, call.input, task, "output crop", crops=crops)


def chomp_row(site: Site) -> Row:
    assert site.call is not None
    padding, table = site.call.per_axis("padding") or (), site.task.table
    crops = [
        Crop(*((own - side) // window.stride for side in axis.values[0]))
        for own, axis, window in zip(padding, table.axes, site.task.windows, strict=True)
    ]
    as_written = Plan(padding, PadTable(()), crops=tuple(crops))
    row = site_row(site_name(site.node), site.was, site.task, as_written)
    return replace(
        row, reason=f"with the op's padding, that is a pad of {describe_pads(table) or 0}"
    )
