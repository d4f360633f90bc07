"""Replacing this package's layers in a graph with torch's own modules and ops."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import fx, nn

from ..copies import is_observed, twin
from ..core.geometry import Window
from ..nn import adjoint, ops
from ..nn.helpers import Convolve, Pad
from ..nn.layout import Layout
from ..nn.plain import become_torch, layer_base, native_plan
from ..report import REFUSED, Row
from .dialects import fetch, read_call
from .emit import Emitter
from .find import is_pinned


def is_layer(module: nn.Module) -> bool:
    return type(module) in (Convolve, Pad) or layer_base(module) is not None


def lower_layers(gm: fx.GraphModule) -> list[Row]:
    """Returns a refusal for each layer that has to stay."""
    calls: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in gm.graph.find_nodes(op="call_module"):
        calls[node.target].append(node)
    refusals = []
    for path, nodes in calls.items():
        layer = fetch(gm, path)
        if not is_layer(layer):
            continue
        base = layer_base(layer)
        if _pads_outside(layer, nodes) and is_observed(layer):
            reason = "a hook on it would see a padded input, so it stays an fx_samepad.nn layer"
            refusals.append(Row(path, type(layer).__name__, "layer", REFUSED, reason=reason))
        elif _pads_outside(layer, nodes) and (
            is_pinned(path, calls) or not isinstance(layer, nn.modules.conv._ConvNd)
        ):
            _inline(gm, layer, nodes, keep=is_pinned(path, calls))
        elif base is not None:
            gm.set_submodule(path, plain := twin(layer))
            (_lower_transposed if hasattr(layer, "_plans") else _lower)(layer, plain, base, nodes)
    return refusals


def _pads_outside(layer: Any, nodes: list[fx.Node]) -> bool:
    if hasattr(layer, "_plans"):
        return _is_resized(layer, nodes) or any(layer._plans[2] + layer._plans[3])
    layout = layer._layout
    if not isinstance(layout, Layout):
        return False
    needs_pad = not native_plan(layer, layout.task).outer.is_empty
    return needs_pad or layout.guard is not None or layer_base(layer) is None


def _lower(layer: Any, plain: Any, base: type[nn.Module], nodes: list[fx.Node]) -> None:
    layout = layer._layout
    if not isinstance(layout, Layout):
        become_torch(plain, base, layer.padding)
    elif not _pads_outside(layer, nodes):
        become_torch(plain, base, native_plan(layer, layout.task).inner)
    else:
        become_torch(plain, base, layout.portable.inner)
        plain.padding_mode = "zeros"
        for node in nodes:
            emitter = Emitter(node, node)
            with emitter.before(node):
                x: Any = ops.padded(*layout.enter(emitter.proxy(node.all_input_nodes[0])))
            node.args, node.kwargs = (x.node,), {}
            node.meta.setdefault("samepad_was", "layer")


def _is_resized(layer: Any, nodes: list[fx.Node]) -> bool:
    return not layer._native and any(_output_size(node) is not None for node in nodes)


def _output_size(node: fx.Node) -> Any:
    return node.args[1] if len(node.args) > 1 else node.kwargs.get("output_size")


def _lower_transposed(layer: Any, plain: Any, base: type[nn.Module], nodes: list[fx.Node]) -> None:
    padding, output_padding, fronts, backs = layer._plans
    windows, stride = list(map(Window, *layer._windows)), layer._windows[1]
    resized = _is_resized(layer, nodes)
    if resized:
        padding, output_padding = [0] * len(stride), [step - 1 for step in stride]
    become_torch(plain, base, tuple(padding))
    plain.output_padding = tuple(output_padding)
    for node in nodes:
        emitter, users = Emitter(node, node), list(node.users)
        x = node.args[0] if node.args else node.kwargs["input"]
        with emitter.before(node.next):
            y: Any = emitter.proxy(node)
            if resized:
                sizes = fx.map_arg(_output_size(node), emitter.proxy)
                if sizes is None:
                    sizes = adjoint.default_sizes(emitter.proxy(x), windows, layer._pads)  # type: ignore[arg-type]
                sizes = adjoint.spatial_part(sizes, len(stride))
                amounts = adjoint.forward_amounts(windows, layer._pads, sizes)
                y = adjoint.fitted(y, stride, sizes, amounts)
                node.args, node.kwargs = (x,), {}
            else:
                y = adjoint.trimmed(y, fronts, backs)
        for user in users:
            user.replace_input_with(node, y.node)


class _Parameters:
    """A layer whose weight and bias are nodes, to run its `forward` on."""

    def __init__(self, layer: nn.Module, emitter: Emitter, node: fx.Node) -> None:
        self._layer, self._emitter, self._node = layer, emitter, node

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias") and self._layer._parameters.get(name, name) is not None:
            return self._emitter.proxy(self._node.graph.get_attr(f"{self._node.target}.{name}"))
        return getattr(self._layer, name)


def _inline(gm: fx.GraphModule, layer: nn.Module, nodes: list[fx.Node], keep: bool) -> None:
    path = str(nodes[0].target)
    for node in nodes:
        emitter, last = Emitter(node, node), node.prev
        with emitter.before(node):
            args, kwargs = fx.map_arg((node.args, node.kwargs), emitter.proxy)
            result = type(layer).forward(_Parameters(layer, emitter, node), *args, **kwargs)
            if isinstance(result, tuple):
                result = emitter.call(tuple, list(result))
        while (last := last.next) is not node:
            if read_call(gm, last):
                last.meta.update(samepad_name=path, samepad_was="layer")
        node.replace_all_uses_with(result.node)
        gm.graph.erase_node(node)
    if not keep and not layer.state_dict():
        gm.delete_submodule(path)
