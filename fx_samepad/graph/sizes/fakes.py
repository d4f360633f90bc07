"""Recomputing the fake values that export and Dynamo record on nodes."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher

from ..nodes.calls import function_of
from ..nodes.dialects import GUARD_MODULE, fetch, is_aten, op_name, recorded
from .recurrent import open_sequence_lengths


def has_guarded_sizes(gm: fx.GraphModule) -> bool:
    """Whether guards check the graph's sizes, as in Dynamo and `ExportedProgram.module()`."""
    placeholders = gm.graph.find_nodes(op="placeholder")
    return hasattr(gm, GUARD_MODULE) or any("grapharg" in node.meta for node in placeholders)


def sizes_may_be_one(may: bool) -> contextlib.AbstractContextManager[object]:
    """A context in which fake ops do not go by the example to decide whether a size is 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=may)  # type: ignore[attr-defined]


def refresh(gm: fx.GraphModule) -> None:
    """Give new nodes their values, and later nodes the shorter shapes that follow from them."""
    values = [recorded(node) for node in gm.graph.nodes]
    mode: Any = next((v.fake_mode for v in values if hasattr(v, "fake_mode")), None)
    # Under `no_grad` or autocast, all of a program's ops may be in a graph inside it.
    graphs = [part.graph for part in gm.modules() if isinstance(part, fx.GraphModule)]
    is_aten_graph = any(is_aten(node.target) for graph in graphs for node in graph.nodes)
    if mode is None or not (is_aten_graph or has_guarded_sizes(gm)):
        return
    key = "val" if any("val" in node.meta for node in gm.graph.nodes) else "example_value"
    # The caller's program shares this shape environment; a new guard would specialize it too.
    quiet = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    # The Python dispatcher has the meta kernels that keep sizes symbolic. With no guard to record
    # it, an op must not go by the example either: `x[:20]` would be noted as long as a short `x`.
    with (
        mode,
        quiet,
        enable_python_dispatcher(),
        torch.no_grad(),
        sizes_may_be_one(True),
        open_sequence_lengths(),
    ):
        _propagate(gm, key)


def _propagate(gm: fx.GraphModule, key: str, *inputs: object) -> object:
    for node, value in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=False):
        node.meta[key] = value

    def value_of(node: fx.Node) -> Any:
        if node.op == "get_attr" and isinstance(inner := fetch(gm, node.target), fx.GraphModule):
            return functools.partial(_propagate, inner, key)
        return node.meta.get(key)

    for node in gm.graph.nodes:
        if node.op not in ("call_function", "call_method") or "unbacked_bindings" in node.meta:
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        if getattr(node.target, "namespace", "") == "higher_order":
            if not op_name(node).startswith("wrap_with"):
                for body in (arg for arg in args if isinstance(arg, functools.partial)):
                    body()
                continue
        elif key in node.meta and not (is_aten(node.target) or _is_plain(node)):
            continue
        elif op_name(node).startswith(("_assert", "sym_constrain")):
            node.meta.setdefault(key, None)
            continue
        try:
            node.meta[key] = function_of(node)(*args, **kwargs)
        except Exception:
            # An old node keeps its value, which is equal though spelled at more length.
            if key not in node.meta:
                raise
    output = gm.graph.output_node()
    result = fx.map_arg(output.args[0], value_of)
    if key in output.meta:
        output.meta[key] = result
    return result


def _is_plain(node: fx.Node) -> bool:
    """Whether the node is an operator on sizes, or `getitem`, in an exported graph."""
    home = getattr(node.target, "__module__", "")
    return "val" in node.meta and home in ("_operator", "math", "torch")
