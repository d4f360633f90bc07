"""What LiteRT rejects, and what it gets wrong at open sizes with no error.

Its converter works at the example's sizes, and only then marks the axes as open. Whatever it
computed from those sizes stays fixed.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.export import ExportedProgram

from ...core.geometry import own_sizes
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
from ...verification.inputs import is_dynamic
from .spelling import same_padding

# Besides the pointwise ops, convolutions, pools and pads, these take nothing from a size.
_SIZE_AGNOSTIC = frozenset(
    """alias amax amin batch_norm _native_batch_norm_legit_no_training cat clone contiguous detach
    dropout feature_dropout flip hardsigmoid hardswish hardtanh leaky_relu linear
    mean mish movedim permute prelu relu6 silu softmax _softmax softplus elu gelu relu
    squeeze sum sym_size to _to_copy transpose type_as unsqueeze _assert_tensor_metadata""".split()
)
# A fixed size makes these fail, unless two open sizes make up for each other.
_RESHAPES = frozenset("flatten reshape view _unsafe_view unflatten".split())


def rejects(op: WindowOp) -> bool:
    """Whether LiteRT rejects a transposed conv. It takes one whole, or with TensorFlow's SAME."""
    pairs = [axis.values[0] for axis in op.table.axes]
    totals = [window.extent - window.stride for window in op.windows]
    is_same = pairs == [(total // 2, total - total // 2) for total in totals]
    appends_cells = any(right < 0 for _, right in pairs)  # which no crop can stand for
    return any(make_plan(op).inner) and not is_same and not appends_cells


def refuse_specialized_sizes(program: ExportedProgram) -> None:
    """Raise if the converter would specialize an op to the example's sizes."""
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
    remedy = f"Export at a fixed size, such as the example's, which is {shape} there."
    call = read_call(gm, node)
    if call is None:
        fixes = f"it fixes the sizes of {op_name(node)} at the example's. {remedy}"
        return None if _is_size_agnostic(gm, node) else fixes
    if call.kind.is_transposed:
        return None
    axes = zip(x.shape[-call.rank :], call.per_axis("stride") or (), strict=True)
    if not any(is_dynamic(size) and stride > 1 for size, stride in axes):
        return None
    if call.arguments.get("ceil_mode"):
        return f"it fixes the padding that ceil_mode stands for. {remedy}"
    # It writes an average that counts its padding with a pad in front.
    if not call.arguments.get("count_include_pad") and _looks_like_same(gm, call):
        return (
            "at the example's size its padding is TensorFlow's SAME, which LiteRT would then use "
            "at every size. Export at a fixed size, or with an example for which that layer's "
            "input has another remainder; a multiple of the total stride mostly does."
        )
    return None


def _example(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else int(size.node.hint or 1)


def _count_open(value: object) -> int:
    return sum(map(is_dynamic, value.shape)) if isinstance(value, torch.Tensor) else 0


def _may_take_sizes(gm: fx.GraphModule, node: fx.Node) -> bool:
    """Whether an op fails, and is not silently wrong, if its size operand is specialized.

    The converter rejects a pad that varies, which export warns of.
    """
    return bool(read_pad(gm, node)) or op_name(node) in _RESHAPES


def _is_size_agnostic(gm: fx.GraphModule, node: fx.Node) -> bool:
    name = op_name(node).removesuffix("_")
    if pad := read_pad(gm, node):
        return not any(isinstance(side, int) and side < 0 for side in pad.amounts)
    if name == "slice":  # export records `x[:, :, 1:]` as three, of which two take everything
        return _takes_all(*node.args[2:])
    if name.startswith("adaptive_avg_pool"):
        return all(size == 1 for size in recorded(node).shape[2:])
    if name in _RESHAPES:
        return _count_open(recorded(node)) < 2
    return name in _SIZE_AGNOSTIC or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _takes_all(start: object = None, end: object = None, step: object = 1) -> bool:
    return start in (None, 0) and end in (None, 2**63 - 1) and step == 1


def _looks_like_same(gm: fx.GraphModule, call: Call) -> bool:
    """Whether the op's padding equals TensorFlow's SAME at the example's size."""
    unpadded, pairs = call.input, [[cells, cells] for cells in call.per_axis("padding") or ()]
    pad = read_pad(gm, unpadded)
    if pad and pad.mode == "constant" and call.kind.has_weight:
        unpadded = pad.input
        for index, side in enumerate(pad.amounts[: 2 * call.rank]):
            pairs[-1 - index // 2][index % 2] += _example(fx.map_arg(side, recorded))
    sizes = map(_example, recorded(unpadded).shape[-call.rank :])
    example = dict(zip(own_sizes(call.rank), sizes, strict=True))
    same = [list(axis.at(example)) for axis in same_padding(call).axes]
    return pairs == same and any(map(any, pairs))
