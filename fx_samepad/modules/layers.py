"""A module that is one padded op, or one pad, becomes a layer. It keeps its tensors and children.

Conv2dSame(kernel_size=3, stride=1)   ->   torch.nn.Conv2d(padding=1)
Conv2dSame(kernel_size=3, stride=2)   ->   fx_samepad.nn.Conv2d(padding="same")
"""

from __future__ import annotations

from torch import fx, nn

from ..core.geometry import CONVENTIONS, PadTable, table_for, windows_of
from ..core.plan import Plan, Task, bare_pad, same_windows, task_for
from ..core.refusal import Refused
from ..graph.arithmetic import is_size_arithmetic
from ..graph.dialects import PadCall, module_arguments, read_pad
from ..graph.find import find
from ..graph.leaves import (
    Settings,
    become_torch,
    change_class,
    native_plan,
    our_class,
    stored_pads,
    torch_class,
)
from ..graph.site import Findings, Site
from ..nn.arguments import Extended
from ..nn.base import Padded
from ..nn.helpers import Pad
from ..nn.layout import Custom, Layout
from . import refusals

# What a layer sets for itself, whatever the wrapper kept under the name.
_REPLACED = ("padding", "padding_mode", "ceil_mode", "count_include_pad")


def adopt(module: nn.Module, layout: Layout) -> None:
    """Have a conv or pool do all of the layout's padding: as torch's class, if that can."""
    task, state = layout.task, vars(module)
    base = torch_class(task.kind, len(task.windows))
    if state.get("padding_mode", "zeros") not in ("zeros", task.table.mode):
        state["padding_mode"] = "zeros"
    planned = native_plan(module, task)
    if planned.outer.is_empty and layout.guard is None:
        become_torch(module, base, {"padding": planned.inner})
        return
    change_class(module, our_class(base))
    assert isinstance(module, Padded)
    if task.kind == "avg_pool":
        state.setdefault("divisor_override", None)
    state.update(padding=_padding_for(module, layout), uneven=layout.uneven)
    module.replan()


def _padding_for(module: nn.Module, layout: Layout) -> Extended:
    """The `padding` argument that builds a layer with the same layout."""
    task = layout.task
    mode = vars(module).get("padding_mode", "zeros")
    fills_as_usual = task.fold != "none" if mode == "zeros" else task.table.mode == mode
    if layout.guard is not None or not fills_as_usual:
        return Custom(layout)
    for name in CONVENTIONS:
        if same_windows(task, table_for(name, task.windows)):
            return name
    pairs = tuple(axis.values[0] for axis in task.table.axes)
    crops = min(map(min, pairs)) < 0
    return pairs if task.table.is_constant and not crops else Custom(layout)


def task_of_string(conv: nn.modules.conv._ConvNd) -> Task:
    """What torch's own `padding="same"` or `"valid"` does."""
    if conv.padding != "valid" and (conv.padding != "same" or max(conv.stride) > 1):
        raise Refused(refusals.invalid_string(conv.padding))
    windows = windows_of(module_arguments(conv)["kernel_size"], conv.stride, conv.dilation)
    if conv.padding_mode != "zeros":
        return task_for("conv", windows, stored_pads(conv))
    table = table_for("valid" if conv.padding == "valid" else "same_fixed", windows)
    return task_for("conv", windows, table)


def become_layer(module: nn.Module, graph: fx.Graph, uneven: str, pads: bool) -> Task | None:
    """Returns the layer's task, or None if `graph` does more than a layer can.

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
        if site.node is work[-1] and _become_op(module, site, found, uneven, pads):
            return site.task
    return None


def _is_work(node: fx.Node) -> bool:
    if node.op == "get_attr":  # an unused one is the read of a tensor that reading changes
        return not node.users
    return node.op.startswith("call") and not is_size_arithmetic(node)


def _become_pad(module: nn.Module, pad: PadCall, found: Findings) -> Task | None:
    if found.sites:
        table = found.sites[0].task.table
    elif pad.amounts and all(isinstance(side, int) for side in pad.amounts):
        table = PadTable.of_amounts(pad.amounts, pad.mode, pad.fill)
    else:
        return None
    if pad.input.op != "placeholder" or any(size.owner for size, _period in table.cycles):
        return None
    vars(module).pop("forward", None)
    change_class(module, Pad)
    assert isinstance(module, Pad)
    module.use(Layout(bare_pad(table), "pad"))
    return bare_pad(table)


def _become_op(module: nn.Module, site: Site, found: Findings, uneven: str, pads: bool) -> bool:
    call, source = site.call, site.source
    if call is None or call.module is not None or not site.is_self_contained:
        return False
    while (identity := read_pad(module, source)) and not identity.amounts:
        source = identity.input
    # An Identity stands where other instances of the class have a pad.
    has_padding_code = pads or source is not site.source or (site.was and not site.pads)
    if source.op != "placeholder" or not has_padding_code:
        return False
    is_conv = call.kind == "conv"
    attributes = _conv_attributes(module, site, found) if is_conv else _pool_attributes(site)
    if attributes is None or not all(_fits(module, *item) for item in attributes.items()):
        return False

    if is_conv and not hasattr(module, "bias"):
        module.register_parameter("bias", None)
    vars(module).pop("forward", None)
    vars(module).update(attributes | site.settings(Plan((), site.task.table)))
    adopt(module, Layout(site.task, uneven))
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


def _conv_attributes(module: nn.Module, site: Site, found: Findings) -> Settings | None:
    assert site.call is not None
    weight, bias, groups = (site.call.arguments[name] for name in ("weight", "bias", "groups"))
    has_no_bias = bias is None and getattr(module, "bias", None) is None
    if not _is_attribute(weight, "weight") or not (_is_attribute(bias, "bias") or has_no_bias):
        return None
    outputs, per_group = found.shapes.fixed_size(weight, 0), found.shapes.fixed_size(weight, 1)
    if not isinstance(groups, int) or per_group is None:
        return None
    kernel, stride, dilation = zip(*site.task.windows, strict=True)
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


def _pool_attributes(site: Site) -> Settings | None:
    assert site.call is not None
    kernel, stride, dilation = zip(*site.task.windows, strict=True)
    common = {"kernel_size": kernel, "stride": stride, "padding": 0, "ceil_mode": False}
    if site.call.kind == "max_pool":
        return common | {"dilation": dilation, "return_indices": False}
    divisor = site.call.arguments.get("divisor_override")
    if site.call.kind != "avg_pool" or isinstance(divisor, fx.Node):
        return None
    return common | {"count_include_pad": True, "divisor_override": divisor}


def _is_attribute(value: object, name: str) -> bool:
    return isinstance(value, fx.Node) and (value.op, value.target) == ("get_attr", name)
