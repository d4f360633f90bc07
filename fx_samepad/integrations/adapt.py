"""Sites that one runtime runs better in another form than the plain one that the pass gives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from ..core.geometry import PadTable
from ..core.spell import both_sides
from ..graph.dialects import (
    FIXED,
    Call,
    aten,
    read_call,
    read_pad,
    recorded,
    set_input,
    site_name,
    write_call,
)
from ..graph.emit import Emitter, erase_orphans, redirect
from ..report import SIZE_DEPENDENT, Row, describe_pads

# It rewrites a call that is of its kind, and then returns the site's new row.
Adapter = Callable[[fx.GraphModule, Call, Row], Row | None]


class _Padded(NamedTuple):
    source: fx.Node
    amounts: list[int]  # in the order of `F.pad`


def adapt(gm: fx.GraphModule, adapter: Adapter, rows: Sequence[Row]) -> dict[Row, Row]:
    """Returns each row that changed, with the new one. An op with no row stays as it is."""
    changed = {}
    for call in filter(None, [read_call(gm, node) for node in gm.graph.nodes]):
        row = next((row for row in rows if _describes(row, call)), None)
        if row and FIXED not in call.node.meta and (new := adapter(gm, call, row)):
            changed[row] = new
    return changed


def _describes(row: Row, call: Call) -> bool:
    """A row that was made before the export is named after a module, or after an op in one."""
    name = site_name(call.node)
    is_in_root = name == call.node.name
    is_there = name in (row.name, row.name.rpartition(".")[0]) or (
        is_in_root and "." not in row.name
    )
    return is_there and row.op[:-2] == call.kind


def pad_before_average(gm: fx.GraphModule, call: Call, row: Row) -> Row | None:
    """XNNPACK takes a pad, but no average that counts padding of its own.

    avg_pool2d(x, 3, padding=1)   ->   avg_pool2d(pad(x, [1, 1, 1, 1]), 3)
    """
    padding, arguments = call.per_axis("padding") or (), call.arguments
    if call.kind != "avg_pool" or not any(padding):
        return None
    if arguments["ceil_mode"] or not arguments["count_include_pad"]:
        return None
    source, amounts = call.input, both_sides(padding)
    if joined := _joined_with_own_pad(gm, call):
        source, amounts = joined
    emitter, before = Emitter(call.node, source), call.input
    with emitter.before(call.node):
        padded = emitter.call(aten.constant_pad_nd.default, emitter.proxy(source), amounts, 0.0)
    set_input(call.node, padded.node)
    write_call(call.node, {"padding": (0,) * call.rank})
    erase_orphans(gm, [before])
    row = replace(row, padding=(0,) * call.rank, reason="XNNPACK counts no padding in an average")
    if row.becomes == SIZE_DEPENDENT:
        return replace(row, pads=f"{row.pads}, and {padding} on both sides")
    return replace(row, becomes="constant pad", pads=describe_pads(PadTable.of_amounts(amounts)))


def _joined_with_own_pad(gm: fx.GraphModule, call: Call) -> _Padded | None:
    """A constant pad of zeros before the call, together with the call's own padding."""
    pad, inner = read_pad(gm, call.input), both_sides(call.per_axis("padding") or ())
    # An op between the two might write to the input.
    if pad is None or pad.node.next is not call.node or FIXED in pad.node.meta:
        return None
    is_constant = all(type(side) is int and side >= 0 for side in pad.amounts)
    if not is_constant or (pad.mode, pad.fill) != ("constant", 0) or len(pad.amounts) > len(inner):
        return None
    return _Padded(
        pad.input, list(map(sum, itertools.zip_longest(inner, pad.amounts, fillvalue=0)))
    )


def crop_after_transposed(gm: fx.GraphModule, call: Call, row: Row) -> Row | None:
    """LiteRT takes a transposed convolution whole, or with TensorFlow's SAME.

    conv_transpose1d(x, w, padding=2, output_padding=1)   ->   conv_transpose1d(x, w)[..., 2:-1]
    """
    if call.kind != "conv_transpose":
        return None
    padding, extra, stride = (
        call.per_axis(name) or () for name in ("padding", "output_padding", "stride")
    )
    pairs = [(left, left - back) for left, back in zip(padding, extra, strict=True)]
    same = [(total // 2, total - total // 2) for total in _totals(call, stride)]
    if not any(padding) or pairs == same or any(right < 0 for _, right in pairs):
        return None
    node, users = call.node, list(call.node.users)
    write_call(node, dict.fromkeys(("padding", "output_padding"), (0,) * call.rank))
    emitter = Emitter(node, node)
    with emitter.before(node.next):
        y = emitter.proxy(node)
        for dim, (left, right) in enumerate(pairs, recorded(node).dim() - call.rank):
            y = emitter.call(aten.slice.Tensor, y, dim, left, -right or 2**63 - 1)
        y = emitter.call(aten.clone.default, y)  # compact, as the op's output was
    redirect(node, y.node, users)
    row = replace(row, padding=(0,) * call.rank, reason="LiteRT rejects this padding")
    return replace(
        row, becomes="crop", pads=f"output crop {describe_pads(PadTable.of_pairs(pairs))}"
    )


def same_as_string(gm: fx.GraphModule, call: Call, row: Row) -> Row | None:
    """Core ML takes an uneven pad into a convolution only by this name.

    conv1d(pad(x, [0, 1]), w4, padding=1)   ->   conv1d(x, w4, padding="same")
    """
    packet, ones, pad = getattr(aten, call.op), (1,) * call.rank, call.input
    if call.kind != "conv" or call.node.target is not packet.default:
        return None
    joined = _joined_with_own_pad(gm, call)
    same = [side for n in reversed(_totals(call, ones)) for side in (n // 2, n - n // 2)]
    if joined is None or joined.amounts != same or call.per_axis("stride") != ones:
        return None
    set_input(call.node, joined.source)
    write_call(call.node, {"padding": (0,) * call.rank})  # which puts each argument in its place
    call.node.target = packet.padding
    call.node.update_arg(4, "same")
    erase_orphans(gm, [pad])
    return replace(row, reason="uneven; written as padding='same', which Core ML runs as one op")


def _totals(call: Call, stride: Sequence[int]) -> list[int]:
    """By how much each axis's window is longer than its stride."""
    kernel = recorded(call.arguments["weight"]).shape[2:]
    axes = zip(kernel, call.per_axis("dilation") or (), stride, strict=True)
    return [dilation * (size - 1) + 1 - step for size, dilation, step in axes]
