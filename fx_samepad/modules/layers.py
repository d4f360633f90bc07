"""A module that is one padded op, or one pad, becomes a layer. It keeps its tensors and children.

Conv2dSame(kernel_size=3, stride=1)   ->   torch.nn.Conv2d(padding=1)
Conv2dSame(kernel_size=3, stride=2)   ->   fx_samepad.nn.Conv2d(padding="same")
"""

from __future__ import annotations

from torch import fx, nn

from ..core.eager import pads_too_far_for_cpu
from ..core.geometry import CONVENTIONS, PadTable, table_for, windows_of
from ..core.kinds import Kind
from ..core.ops import PaddedOp, bare_pad, padded_op
from ..core.plan import Plan, same_windows
from ..core.refusal import Refused
from ..graph.finding.find import find
from ..graph.nodes.dialects import PadCall, module_arguments, read_pad
from ..graph.nodes.leaves import (
    Settings,
    become_torch,
    change_class,
    native_plan,
    our_class,
    stored_pads,
    torch_class,
)
from ..graph.site import Findings, PaddedSite
from ..graph.sizes.arithmetic import is_size_arithmetic
from ..nn.arguments import Extended
from ..nn.base import Padded
from ..nn.pad import Pad
from ..nn.planner import Custom, Planner
from . import refusals

# What a layer sets for itself, whatever the wrapper kept under the name.
_REPLACED = ("padding", "padding_mode", "ceil_mode", "count_include_pad")


def exports_at_any_size(base: type[nn.Module]) -> bool:
    """Whether one of torch's classes does. Its 1-D max pool fixes the length of its input."""
    return base is not nn.MaxPool1d


def suits_torch(planner: Planner, plan: Plan) -> bool:
    """Whether torch's class can do all that a layer with this planner does, and as quickly."""
    is_slow = planner.uneven == "auto" and pads_too_far_for_cpu(planner.op, plan)
    return plan.outer.is_empty and planner.guard is None and not is_slow


def adopt(module: nn.Module, planner: Planner) -> None:
    """Have a conv or pool do all of the planner's padding: as torch's class, if that suits."""
    op, state = planner.op, vars(module)
    base = torch_class(op.kind, len(op.windows))
    if state.get("padding_mode", "zeros") not in ("zeros", op.table.mode):
        state["padding_mode"] = "zeros"
    planned = native_plan(module, op)
    if suits_torch(planner, planned) and exports_at_any_size(base):
        become_torch(module, base, {"padding": planned.inner})
        return
    change_class(module, our_class(base))
    assert isinstance(module, Padded)
    if "divisor_override" in op.kind.operands:
        state.setdefault("divisor_override", None)
    state.update(padding=_padding_for(module, planner), uneven=planner.uneven)
    module.replan()


def _padding_for(module: nn.Module, planner: Planner) -> Extended:
    """The `padding` argument that builds a layer which pads alike."""
    op = planner.op
    mode = vars(module).get("padding_mode", "zeros")
    fills_as_usual = op.fold != "none" if mode == "zeros" else op.table.mode == mode
    if planner.guard is not None or not fills_as_usual:
        return Custom(planner)
    for name in CONVENTIONS:
        if same_windows(op, table_for(name, op.windows)):
            return name
    pairs = tuple(axis.values[0] for axis in op.table.axes)
    crops = min(map(min, pairs)) < 0
    return pairs if op.table.is_constant and not crops else Custom(planner)


def op_of_string(conv: nn.modules.conv._ConvNd) -> PaddedOp:
    """What torch's own `padding="same"` or `"valid"` does."""
    if conv.padding != "valid" and (conv.padding != "same" or max(conv.stride) > 1):
        raise Refused(refusals.invalid_string(conv.padding))
    windows = windows_of(module_arguments(conv)["kernel_size"], conv.stride, conv.dilation)
    if conv.padding_mode != "zeros":
        return padded_op(Kind.CONV, windows, stored_pads(conv))
    table = table_for("valid" if conv.padding == "valid" else "same_fixed", windows)
    return padded_op(Kind.CONV, windows, table)


def become_layer(module: nn.Module, graph: fx.Graph, uneven: str, pads: bool) -> PaddedOp | None:
    """Returns the layer's op, or None if `graph` does more than a layer can.

    `pads` says that the module has padding code of its own.
    """
    work = [node for node in graph.nodes if _is_work(node)]
    if not work or graph.output_node().args[0] is not work[-1]:
        return None
    found = find(module, graph, every_op=True)
    pad = read_pad(module, work[0])
    if pad and len(work) == 1:
        return _become_pad(module, pad, found)
    if len(found.sites) == 1 and all(read_pad(module, node) for node in work[:-1]):
        (site,) = found.sites
        if isinstance(site, PaddedSite) and site.node is work[-1]:
            return site.op if _become_op(module, site, found, uneven, pads) else None
    return None


def _is_work(node: fx.Node) -> bool:
    if node.op == "get_attr":  # an unused one is the read of a tensor that reading changes
        return not node.users
    return node.op.startswith("call") and not is_size_arithmetic(node)


def _become_pad(module: nn.Module, pad: PadCall, found: Findings) -> PaddedOp | None:
    if found.sites:
        table = found.sites[0].op.table
    elif pad.amounts and all(isinstance(side, int) for side in pad.amounts):
        table = PadTable.of_amounts(pad.amounts, pad.mode, pad.fill)
    else:
        return None
    if pad.input.op != "placeholder" or any(size.owner for size, _period in table.cycles):
        return None
    vars(module).pop("forward", None)
    change_class(module, Pad)
    assert isinstance(module, Pad)
    module.use(Planner(bare_pad(table), "pad"))
    return bare_pad(table)


def _become_op(
    module: nn.Module, site: PaddedSite, found: Findings, uneven: str, pads: bool
) -> bool:
    call, unpadded = site.call, site.unpadded
    if call.module is not None or not site.is_self_contained:
        return False
    while (identity := read_pad(module, unpadded)) and not identity.amounts:
        unpadded = identity.input
    # An Identity stands where other instances of the class have a pad.
    has_padding_code = pads or unpadded is not site.unpadded or (site.was and not site.pads)
    if unpadded.op != "placeholder" or not has_padding_code:
        return False
    is_conv = call.kind.has_weight
    attributes = _conv_attributes(module, site, found) if is_conv else _pool_attributes(site)
    if attributes is None or not all(_fits(module, *item) for item in attributes.items()):
        return False

    if is_conv and not hasattr(module, "bias"):
        module.register_parameter("bias", None)
    vars(module).pop("forward", None)
    vars(module).update(attributes | site.settings(Plan((), site.op.table)))
    adopt(module, Planner(site.op, uneven))
    return True


def _fits(module: nn.Module, name: str, value: object) -> bool:
    """Whether the module can have this attribute without losing one that says otherwise."""
    if name not in vars(module):
        return not hasattr(module, name)
    have = vars(module)[name]
    if isinstance(value, tuple):
        have = tuple(have) if isinstance(have, tuple | list) else (have,)
        have = have * len(value) if len(have) == 1 else have
    return name in _REPLACED or bool(have == value)


def _conv_attributes(module: nn.Module, site: PaddedSite, found: Findings) -> Settings | None:
    weight, bias, groups = (site.call.arguments[name] for name in ("weight", "bias", "groups"))
    has_no_bias = bias is None and getattr(module, "bias", None) is None
    if not _is_attribute(weight, "weight") or not (_is_attribute(bias, "bias") or has_no_bias):
        return None
    outputs, per_group = found.shapes.fixed_size(weight, 0), found.shapes.fixed_size(weight, 1)
    if not isinstance(groups, int) or per_group is None:
        return None
    kernel, stride, dilation = zip(*site.op.windows, strict=True)
    return {
        "in_channels": per_group * groups,
        "out_channels": outputs,
        "groups": groups,
        "kernel_size": kernel,
        "stride": stride,
        "dilation": dilation,
        "transposed": False,
        "padding": (0,) * len(kernel),
        "output_padding": (0,) * len(kernel),
        "padding_mode": "zeros",
    }


def _pool_attributes(site: PaddedSite) -> Settings | None:
    kernel, stride, dilation = zip(*site.op.windows, strict=True)
    common = {"kernel_size": kernel, "stride": stride, "padding": 0, "ceil_mode": False}
    if "divisor_override" not in site.call.kind.operands:
        return common | {"dilation": dilation, "return_indices": False}
    divisor = site.call.arguments.get("divisor_override")
    if isinstance(divisor, fx.Node):
        return None
    return common | {"count_include_pad": True, "divisor_override": divisor}


def _is_attribute(value: object, name: str) -> bool:
    return isinstance(value, fx.Node) and (value.op, value.target) == ("get_attr", name)
