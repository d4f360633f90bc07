"""Tracing a converted module, with the layers and the unproven modules as leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import fx, nn

from ..copies import carry_observers, has_hooks, weight_hooks
from ..errors import SamePadError, describe
from ..graph.lower import is_layer
from .rebuild import is_rebuilt, reads_training


def must_stay_whole(module: nn.Module) -> bool:
    """Tracing would freeze the module's mode, or run its hooks once and for all."""
    return is_rebuilt(module) and (reads_training(module) or has_hooks(module))


class _Tracer(fx.Tracer):
    def __init__(self, leaves: Collection[nn.Module]) -> None:
        super().__init__()
        self._leaves = leaves
        self.failed_in: str | None = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        ours = m in self._leaves or is_layer(m) or must_stay_whole(m)
        return ours or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            paths = self.submodule_paths or {}
            self.failed_in = self.failed_in or f"{paths.get(m, '')} ({type(m).__name__})".strip()
            raise

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        forward, args = super().create_args_for_root(root_fn, is_module, concrete_args)

        @functools.wraps(forward)
        def with_fresh_weights(*values: Any) -> Any:
            for hook in weight_hooks(self.root):
                hook(self.root, None)
            return forward(*values)

        return with_fresh_weights, args


def trace(
    model: nn.Module, leaves: Collection[nn.Module], concrete_args: dict[str, Any] | None
) -> fx.GraphModule:
    keys = set(model.state_dict(keep_vars=True))
    tracer = _Tracer(leaves)
    try:
        graph = tracer.trace(model, concrete_args)
    except Exception as error:
        where = tracer.failed_in or f"the top-level module ({type(model).__name__})"
        cause = "Its padding code could not be converted; explain(model) says why."
        if tracer.failed_in or model not in leaves:
            cause = "This has nothing to do with padding."
        raise SamePadError(
            f"torch.fx cannot trace {where}: {describe(error)}\n{cause} "
            "fx_samepad.transform(model) converts the padding without tracing."
        ) from error
    # A pickled graph names its tracer, and has to load where this package is missing.
    graph._tracer_cls = fx.Tracer
    gm = fx.GraphModule(model, graph, type(model).__name__)
    carry_observers(model, gm)
    mirror_state(model, gm, keys)
    return gm


def mirror_state(source: nn.Module, target: nn.Module, keys: set[str], prefix: str = "") -> None:
    """Give a GraphModule the `state_dict` of its source: tracing drops what no node uses."""
    target.training = source.training
    for name, parameter in source._parameters.items():
        if parameter is not None:
            target._parameters.pop(name, None)
            target._parameters[name] = parameter
    for name, buffer in source._buffers.items():
        if prefix + name in keys:
            target._buffers.pop(name, None)
            target._buffers[name] = buffer
    target._non_persistent_buffers_set.update(n for n in target._buffers if prefix + n not in keys)
    for name, child in source._modules.items():
        part = target._modules.pop(name, None)
        if part is None and child is not None and child.state_dict(keep_vars=True):
            part = nn.Module()
        if part is not None and child is not None:
            target._modules[name] = part
            if part is not child:
                mirror_state(child, part, keys, f"{prefix}{name}.")


class _Caller(nn.Module):
    def __init__(self, callee: nn.Module, call: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__()
        self.callee, self._call = callee, call

    def forward(self, inputs: Any) -> Any:
        return self._call(self.callee, inputs)


def inline(gm: fx.GraphModule, node: fx.Node, leaves: Collection[nn.Module]) -> bool:
    """Replace the call of a leaf with its own graph, if it can be traced."""
    operands = node.all_input_nodes
    proxies: dict[fx.Node, Any] = {}

    def call(callee: nn.Module, inputs: Any) -> Any:
        proxies.update({operand: inputs[i] for i, operand in enumerate(operands)})
        args, kwargs = fx.map_arg((node.args, node.kwargs), proxies.__getitem__)
        return callee(*args, **kwargs)

    try:
        graph = _Tracer(leaves).trace(_Caller(gm.get_submodule(str(node.target)), call))
    except Exception:  # the user made it a leaf, perhaps for this reason
        return False
    named = [part for part in graph.nodes if part.op in ("get_attr", "call_module")]
    if not all(part.target.startswith("callee.") for part in named):
        return False
    for part in named:
        part.target = f"{node.target}{part.target.removeprefix('callee')}"
    for part in graph.nodes:
        part.meta.pop("nn_module_stack", None)
        part.meta["samepad_name"] = node.target
    known = {proxy.node: operand for operand, proxy in proxies.items()}
    known[next(iter(graph.nodes))] = node
    with gm.graph.inserting_before(node):
        result = gm.graph.graph_copy(graph, known)
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda value: result if value is node else value
        )
    gm.graph.erase_node(node)
    return True
