"""Replacing this package's layers in a graph with torch's own modules and ops.

A convolution stays a module, since quantizers and Opacus look for those:

                                                p = pad(x, [w % 2, 2 - w % 2, ...])
    y = fx_samepad.nn.Conv2d(3, 2, "same")(x)   ->   y = torch.nn.Conv2d(3, 2)(p)

Any other layer that has to pad is replaced by the nodes of its `forward`.
"""

from __future__ import annotations

from typing import Any

from torch import fx, nn

from ...core.decision import Decision, Subject, refused
from ...core.plan import Plan, make_plan
from ...core.refusal import Refusal
from ...nn import adjoint
from ...nn.arguments import extended
from ...nn.flat_plan import FlatPlan
from ...nn.hooks import is_observed
from ..nodes.dialects import NAME, WAS, fetch, is_pinned, module_calls, read_call
from ..nodes.leaves import become_torch, is_layer, layer_base, native_plan, own_copy, planner_of
from .emit import Emitter, Value

_HOOKED = Refusal(
    "a hook on it would see a padded input, so it stays an fx_samepad.nn layer",
    "Register the hook after the conversion",
)
_IN_A_LEAF = Refusal(
    "a leaf of the graph may call it too, so it stays an fx_samepad.nn layer",
    "Trace through the module that holds it, or give that module a layer of its own",
)


def lower_layers(gm: fx.GraphModule) -> list[Decision]:
    """Replace the graph's layers, and return a refusal for each one that has to stay."""
    calls = module_calls(gm.graph)
    refusals = []
    for path, nodes in calls.items():
        layer = fetch(gm, path)
        if not is_layer(layer):
            continue
        layer.replan()  # its weight may have changed shape since its last call
        base, pinned = layer_base(layer), is_pinned(path, calls)
        is_conv = isinstance(layer, nn.modules.conv._ConvNd)
        needs_nodes = _needs_nodes(layer, nodes)
        if needs_nodes and (pinned or is_observed(layer)):
            refusal = _IN_A_LEAF if pinned else _HOOKED
            refusals.append(refused(path, Subject.MODULE, type(layer).__name__, refusal))
        elif base is None or (needs_nodes and not is_conv):
            _inline(gm, layer, nodes)
            if not layer.state_dict():
                gm.delete_submodule(path)
        else:
            gm.set_submodule(path, own_copy(layer))
            lower = _lower_transposed if _is_transposed(layer) else _lower
            lower(fetch(gm, path), base, nodes)
    return refusals


def _is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, nn.modules.conv._ConvTransposeNd)


def _flat_plan(layer: nn.Module) -> FlatPlan:
    return vars(layer)["_flat_plan"]


def _needs_nodes(layer: nn.Module, nodes: list[fx.Node]) -> bool:
    """Whether torch's class cannot do all that the layer does."""
    if _is_transposed(layer):
        return _is_resized(layer, nodes) or bool(_flat_plan(layer).crop)
    return layer_base(layer) is None or (
        planner_of(layer) is not None and _whole_plan(layer) is None
    )


def _whole_plan(layer: nn.Module) -> Plan | None:
    """The plan under which torch's class holds all of a layer's padding, if there is one."""
    planner = planner_of(layer)
    assert planner is not None
    planned = native_plan(layer, planner.op)
    return planned if planned.outer.is_empty and planner.guard is None else None


def _lower(layer: nn.Module, base: type[nn.Module], nodes: list[fx.Node]) -> None:
    planner = planner_of(layer)
    for node in nodes:
        node.meta.setdefault(WAS, "layer")
    if planner is None:
        become_torch(layer, base, {"padding": layer.padding})
    elif planned := _whole_plan(layer):
        become_torch(layer, base, {"padding": planned.inner})
    else:
        plan = make_plan(planner.op)
        become_torch(layer, base, {"padding": plan.inner, "padding_mode": "zeros"})
        for node in nodes:
            padded = Emitter(node, node.all_input_nodes[0]).padded(plan.outer, planner.guard)
            node.args, node.kwargs = (padded,), {}


def _is_resized(layer: nn.Module, nodes: list[fx.Node]) -> bool:
    """Whether a call asks for an output size under a padding that torch's class does not take."""
    return bool(_flat_plan(layer).pads) and any(_output_size(node) is not None for node in nodes)


def _output_size(node: fx.Node) -> Any:
    return node.args[1] if len(node.args) > 1 else node.kwargs.get("output_size")


def _lower_transposed(layer: nn.Module, base: type[nn.Module], nodes: list[fx.Node]) -> None:
    plan, resized = _flat_plan(layer), _is_resized(layer, nodes)
    rank = len(plan.stride)
    padding = extended(layer.padding, rank)
    settings = {"padding": plan.padding, "output_padding": plan.output_padding}
    if resized:  # the longest output, which each call then cuts to its size
        slack = adjoint.slack_of(plan)
        settings = {"padding": (0,) * rank, "output_padding": tuple(slack)}
    become_torch(layer, base, settings)

    geometry = tuple(plan.kernel), tuple(plan.stride), tuple(plan.dilation)
    for node in nodes:
        emitter, users = Emitter(node, node), list(node.users)
        x = node.args[0] if node.args else node.kwargs["input"]
        with emitter.before(node.next):
            y: Value = emitter.proxy(node)
            if resized and padding:
                asked = fx.map_arg(_output_size(node), emitter.proxy)
                unpadded = emitter.proxy(x)
                sizes, amounts = adjoint.sizes_and_amounts(unpadded, geometry, padding, asked)
                y = adjoint.cropped_to_size(y, plan.stride, sizes, amounts, slack)
                node.args, node.kwargs = (x,), {}
            else:
                y = adjoint.trimmed(y, plan)
        for user in users:
            user.replace_input_with(node, y.node)


def _inline(gm: fx.GraphModule, layer: nn.Module, nodes: list[fx.Node]) -> None:
    for node in nodes:
        emitter = Emitter(node, node)
        with emitter.before(node) as added:
            args, kwargs = fx.map_arg((node.args, node.kwargs), emitter.proxy)
            result = layer.forward(*args, **kwargs)
            if isinstance(result, tuple):
                result = emitter.call(tuple, list(result))
        for new in added:
            if read_call(gm, new):
                new.meta.update({NAME: node.target, WAS: "layer"})
        node.replace_all_uses_with(result.node)
        gm.graph.erase_node(node)
