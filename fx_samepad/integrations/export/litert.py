"""What LiteRT rejects, and what it gets wrong at open sizes with no error.

Its converter works at the example's sizes, and only then marks the axes as open. Whatever it
computed from those sizes stays fixed.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.export import ExportedProgram

from ...core.ops import WindowOp
from ...core.plan import make_plan
from ...errors import SamePadError
from ...graph.nodes.dialects import (
    Call,
    graphs_in,
    op_name,
    read_call,
    read_pad,
    recorded,
    site_name,
)

# Besides the pointwise ops, convolutions, pools and pads, these take nothing from a size.
_FOLLOW_THE_SIZE = frozenset(
    """alias amax amin batch_norm _native_batch_norm_legit_no_training cat clone contiguous detach
    dropout feature_dropout flip hardsigmoid hardswish hardtanh leaky_relu linear
    mean mish movedim permute prelu relu6 silu softmax _softmax softplus elu gelu relu
    squeeze sum sym_size to _to_copy transpose type_as unsqueeze _assert_tensor_metadata""".split()
)
# A fixed size makes these fail, unless two open sizes make up for each other.
_RESHAPES = frozenset("flatten reshape view _unsafe_view unflatten".split())


def rejects(op: WindowOp) -> bool:
    """It takes a transposed convolution whole, or with TensorFlow's SAME."""
    pairs = [axis.values[0] for axis in op.table.axes]
    totals = [window.extent - window.stride for window in op.windows]
    is_same = pairs == [(total // 2, total - total // 2) for total in totals]
    appends_cells = any(right < 0 for _, right in pairs)  # which no crop can stand for
    return any(make_plan(op).inner) and not is_same and not appends_cells


def refuse_what_it_fixes(program: ExportedProgram) -> None:
    for gm in graphs_in(program.graph_module):
        for node in gm.graph.nodes:
            if problem := _problem(gm, node):
                raise SamePadError(f"at open sizes LiteRT gets {site_name(node)} wrong: {problem}")


def _problem(gm: fx.GraphModule, node: fx.Node) -> str | None:
    operands = [recorded(operand) for operand in node.all_input_nodes]
    takes_size = any(isinstance(value, torch.SymInt | torch.SymFloat) for value in operands)
    if takes_size and isinstance(recorded(node), torch.Tensor) and not _may_take_sizes(gm, node):
        return f"it fixes the size that {op_name(node)} computes with. Export at a fixed size."
    x = next((value for value in operands if _count_open(value)), None)
    if x is None or node.op != "call_function" or op_name(node).startswith("wrap_with"):
        return None
    shape = tuple(map(_example, x.shape))
    way_out = f"Export at a fixed size, such as the example's, which is {shape} there."
    call = read_call(gm, node)
    if call is None:
        fixes = f"it fixes the sizes of {op_name(node)} at the example's. {way_out}"
        return None if _follows_the_size(gm, node) else fixes
    if call.kind.is_transposed:
        return None
    axes = zip(x.shape[-call.rank :], call.per_axis("stride") or (), strict=True)
    if not any(_is_open(size) and stride > 1 for size, stride in axes):
        return None
    if call.arguments.get("ceil_mode"):
        return f"it fixes the padding that ceil_mode stands for. {way_out}"
    # It writes an average that counts its padding with a pad in front.
    if not call.arguments.get("count_include_pad") and _looks_like_same(gm, call):
        return (
            "at the example's size its padding is TensorFlow's SAME, which LiteRT would then use "
            "at every size. Export at a fixed size, or with an example for which that layer's "
            "input has another remainder; a multiple of the total stride mostly does."
        )
    return None


def _is_open(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _example(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else int(size.node.hint or 1)


def _count_open(value: object) -> int:
    return sum(map(_is_open, value.shape)) if isinstance(value, torch.Tensor) else 0


def _may_take_sizes(gm: fx.GraphModule, node: fx.Node) -> bool:
    """The converter rejects a pad that varies, which export warns of."""
    return bool(read_pad(gm, node)) or op_name(node) in _RESHAPES


def _follows_the_size(gm: fx.GraphModule, node: fx.Node) -> bool:
    name = op_name(node).removesuffix("_")
    if pad := read_pad(gm, node):
        return not any(isinstance(side, int) and side < 0 for side in pad.amounts)
    if name == "slice":  # export records `x[:, :, 1:]` as three, of which two take everything
        return _takes_all(*node.args[2:])
    if name.startswith("adaptive_avg_pool"):
        return all(size == 1 for size in recorded(node).shape[2:])
    if name in _RESHAPES:
        return _count_open(recorded(node)) < 2
    return name in _FOLLOW_THE_SIZE or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _takes_all(start: object = None, end: object = None, step: object = 1) -> bool:
    return start in (None, 0) and end in (None, 2**63 - 1) and step == 1


def _looks_like_same(gm: fx.GraphModule, call: Call) -> bool:
    unpadded, padding = call.input, call.per_axis("padding") or ()
    pairs = [[cells, cells] for cells in padding]
    pad = read_pad(gm, unpadded)
    if pad and pad.mode == "constant" and call.kind.has_weight:
        unpadded = pad.input
        for index, side in enumerate(pad.amounts[: 2 * call.rank]):
            pairs[-1 - index // 2][index % 2] += side if isinstance(side, int) else _hint(side)
    kernel = call.per_axis("kernel_size")
    if call.kind.has_weight:
        kernel = recorded(call.arguments["weight"]).shape[2:]
    sizes = map(_example, recorded(unpadded).shape[-call.rank :])
    geometry = (kernel or (), call.per_axis("stride") or (), call.per_axis("dilation") or ())
    same = []
    for size, cells, stride, dilation in zip(sizes, *geometry, strict=True):
        total = max(dilation * (cells - 1) + 1 - (size % stride or stride), 0)
        same.append([total // 2, total - total // 2])
    return pairs == same and any(map(any, pairs))


def _hint(side: fx.Node) -> int:
    return _example(recorded(side))
