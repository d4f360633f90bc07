"""A module that is one padded op, or one pad, changes its class to a layer's."""

from __future__ import annotations

import inspect
from typing import Any

from torch import fx, nn

from ..copies import change_class, plain_class
from ..core.geometry import PadTable
from ..core.plan import bare_pad
from ..graph.dialects import PadCall, read_pad
from ..graph.find import Findings, Site
from ..graph.sizes import is_size_arithmetic
from ..nn.helpers import Pad
from ..nn.layout import Layout
from .job import Job, is_own
from .reach import is_library

# What a layer sets for itself, whatever the wrapper kept under the name.
_REPLACED = ("padding", "padding_mode", "ceil_mode", "count_include_pad")


def become_layer(job: Job, graph: fx.Graph, found: Findings) -> bool:
    module = job.module
    work = [
        node for node in graph.nodes if node.op.startswith("call") and not is_size_arithmetic(node)
    ]
    if not work or graph.output_node().args[0] is not work[-1]:
        return False
    if len(inspect.signature(module.forward, follow_wrapped=False).parameters) != 1:
        return False
    if is_library(plain_class(module)) or job.family.needs_class(module):
        return False
    if job.family.padding_readers(module):
        return False
    if len(work) == 1 and (pad := read_pad(module, work[0])):
        return _become_pad(job, pad, found)
    return len(found.sites) == 1 and _become_op(job, work, found.sites[0], found)


def _become_pad(job: Job, pad: PadCall, found: Findings) -> bool:
    if found.loose:
        table = found.loose[0].table
    elif pad.amounts and all(isinstance(side, int) for side in pad.amounts):
        pairs = list(zip(pad.amounts[::2], pad.amounts[1::2], strict=True))
        table = PadTable.of_pairs(pairs[::-1], pad.mode, pad.fill)
    else:
        return False
    if pad.input.op != "placeholder" or not is_own(table):
        return False
    module: Any = job.module
    job.changes.layers[module] = job.was, bare_pad(table)
    vars(module).pop("forward", None)
    change_class(module, Pad)
    vars(module)["_layout"] = Layout(bare_pad(table), "pad")
    module.replan()
    return True


def _become_op(job: Job, work: list[fx.Node], site: Site, found: Findings) -> bool:
    module, call, was = job.module, site.call, job.was
    source = site.source
    while (identity := read_pad(module, source)) and not identity.amounts:
        source = identity.input
    if source.op != "placeholder" or call.node is not work[-1] or call.module is not None:
        return False
    if not (site.kernel_known and is_own(site.task.table)) or call.arguments.get("return_indices"):
        return False
    # An Identity stands where other instances of the class have a pad.
    has_padding_code = job.reach.pads or source is not site.source or (site.was and not site.pads)
    if not has_padding_code or not all(read_pad(module, node) for node in work[:-1]):
        return False
    attributes = (
        _conv_attributes(module, site, found) if call.kind == "conv" else pool_attributes(site)
    )
    if attributes is None or not all(_fits(module, *item) for item in attributes.items()):
        return False
    if call.kind == "conv" and not hasattr(module, "bias"):
        module.register_parameter("bias", None)
    vars(module).pop("forward", None)
    vars(module).update(attributes)
    job.adopt(module, site, was)
    return True


def _fits(module: nn.Module, name: str, value: Any) -> bool:
    """Whether the module can have this attribute without losing one that says otherwise."""
    if name not in vars(module):
        return not hasattr(module, name)
    have = vars(module)[name]
    if isinstance(value, tuple):
        have = tuple(have) if isinstance(have, tuple | list) else (have,)
        have = have * len(value) if len(have) == 1 else have
    return name in _REPLACED or bool(have == value)


def _conv_attributes(module: nn.Module, site: Site, found: Findings) -> dict[str, Any] | None:
    weight, bias, groups = (site.call.arguments[name] for name in ("weight", "bias", "groups"))
    if not _is_attribute(weight, "weight") or not isinstance(groups, int):
        return None
    if not (
        _is_attribute(bias, "bias") or (bias is None and getattr(module, "bias", None) is None)
    ):
        return None
    outputs, per_group = (found.shapes.fixed_size(weight, dim) or 0 for dim in (0, 1))
    kernel, stride, dilation = zip(*site.task.windows, strict=True)
    return {
        **{"in_channels": per_group * groups, "out_channels": outputs, "groups": groups},
        **{"kernel_size": kernel, "stride": stride, "dilation": dilation, "transposed": False},
        **{"padding": (0,) * len(kernel), "output_padding": (0,) * len(kernel)},
        "padding_mode": "zeros",
    }


def pool_attributes(site: Site) -> dict[str, Any]:
    kernel, stride, dilation = zip(*site.task.windows, strict=True)
    common = {"kernel_size": kernel, "stride": stride, "padding": 0, "ceil_mode": False}
    if site.call.kind == "max_pool":
        return common | {"dilation": dilation, "return_indices": False}
    divisor = site.call.arguments.get("divisor_override")
    return common | {"count_include_pad": True, "divisor_override": divisor}


def _is_attribute(value: Any, name: str) -> bool:
    return isinstance(value, fx.Node) and (value.op, value.target) == ("get_attr", name)
