"""Tracing a converted module, or one leaf of a graph, with chosen modules kept as leaves."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from ..nn.hooks import carry_observers, refresh_weights
from .dialects import NAME
from .leaves import is_layer

IsLeaf = Callable[[nn.Module], bool]

# On a class with a generated `forward`: the parameters that were proved only as None.
ONLY_NONE = "_samepad_only_none"

_ANNOTATIONS: dict[str, object] = {kind.__name__: kind for kind in (Tensor, int, float, bool)}
_ANNOTATIONS |= dict.fromkeys(("Tensor|None", "Optional[Tensor]"), Tensor | None)


class Untraceable(Exception):
    """torch.fx failed in `module`, the innermost one. The cause is torch's error."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


class _Tracer(fx.Tracer):
    def __init__(self, is_leaf: IsLeaf) -> None:
        super().__init__()
        self._is_leaf = is_leaf
        self.failed_in: nn.Module | None = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_layer(m) or self._is_leaf(m) or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> object:
        if is_given_an_option(m, *fx.node.map_aggregate((args, kwargs), _node_of)):
            return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            if self.failed_in is None:
                self.failed_in = m
            raise

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        forward, args = super().create_args_for_root(root_fn, is_module, concrete_args)

        @functools.wraps(forward)
        def with_fresh_weights(*values: object) -> object:
            refresh_weights(self.root)  # fx calls the root's `forward` without its hooks
            return forward(*values)

        return with_fresh_weights, args


def is_given_an_option(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether a call passes on an optional input of the graph where only None was proved.

    A trace would take that input to be given, and so follow the user's code for a cache.
    """
    names = getattr(type(module), ONLY_NONE, ())
    given = inspect.signature(module.forward).bind(*args, **kwargs).arguments if names else {}
    nodes = [given[name] for name in names if isinstance(given.get(name), fx.Node)]
    return any(node.op == "placeholder" and node.args == (None,) for node in nodes)


def _node_of(value: Any) -> Any:
    return value.node if isinstance(value, fx.Proxy) else value


def trace(
    model: nn.Module, is_leaf: IsLeaf, concrete_args: dict[str, Any] | None, buffers: bool = False
) -> fx.GraphModule:
    """With `buffers`, ops on buffers alone are recorded too. torch.fx would run them."""
    keys = set(model.state_dict(keep_vars=True))
    tracer = _Tracer(is_leaf)
    tracer.proxy_buffer_attributes = buffers
    try:
        graph = tracer.trace(model, concrete_args)
    except Exception as error:
        raise Untraceable(model if tracer.failed_in is None else tracer.failed_in) from error
    # A pickled graph names its tracer, and has to load where this package is missing.
    graph._tracer_cls = fx.Tracer
    gm = fx.GraphModule(model, graph, type(model).__name__)
    carry_observers(model, gm)
    _carry_state(model, gm, keys)
    return gm


def resolve_annotations(gm: fx.GraphModule) -> None:
    """fx keeps a postponed annotation as text, under a name that TorchScript rejects."""
    for node in gm.graph.nodes:
        if isinstance(node.type, str):
            node.type = _ANNOTATIONS.get(node.type.replace("torch.", "").replace(" ", ""))


def _carry_state(source: nn.Module, target: nn.Module, keys: set[str], prefix: str = "") -> None:
    """Give a GraphModule the `state_dict` of its source: tracing drops what no node uses.

    Each entry is taken out and put back, so that the order is the source's too.
    """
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
        if child is None or (part is None and not child.state_dict(keep_vars=True)):
            continue
        part = target._modules[name] = nn.Module() if part is None else part
        if part is not child:
            _carry_state(child, part, keys, f"{prefix}{name}.")


class _Caller(nn.Module):
    """A root to trace, which calls `callee` with the arguments that a node gave it."""

    def __init__(self, callee: nn.Module, node: fx.Node) -> None:
        super().__init__()
        self.callee, self._node = callee, node
        self.stand_ins: dict[fx.Node, Any] = {}

    def forward(self, inputs: Any) -> object:
        for index, operand in enumerate(self._node.all_input_nodes):
            self.stand_ins[operand] = inputs[index]
        args, kwargs = fx.map_arg((self._node.args, self._node.kwargs), self.stand_ins.__getitem__)
        return self.callee(*args, **kwargs)


def inline(gm: fx.GraphModule, node: fx.Node, is_leaf: IsLeaf) -> None:
    """Replace the call of a leaf with its own graph, if it can be traced."""
    caller = _Caller(gm.get_submodule(str(node.target)), node)
    try:
        graph = _Tracer(is_leaf).trace(caller)
    except Exception:  # the user made it a leaf, perhaps for this reason
        return
    named = [part for part in graph.nodes if part.op in ("get_attr", "call_module")]
    if not all(part.target.startswith("callee.") for part in named):
        return  # it made a constant, which the graph's module does not hold
    for part in named:
        part.target = f"{node.target}{part.target.removeprefix('callee')}"
    for part in graph.nodes:
        part.meta.pop("nn_module_stack", None)
        part.meta[NAME] = node.target

    known = {proxy.node: operand for operand, proxy in caller.stand_ins.items()}
    known[next(iter(graph.nodes))] = node  # the placeholder, which nothing copied reads
    with gm.graph.inserting_before(node):
        result = gm.graph.graph_copy(graph, known)
    # The result may be a tuple of nodes, which `replace_all_uses_with` does not take.
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda value: result if value is node else value
        )
    gm.graph.erase_node(node)
