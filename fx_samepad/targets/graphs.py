"""The pass on a twin of a GraphModule or of a module, with whatever either holds."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from ..copies import has_hooks, run_example, sandbox
from ..graph.dialects import fetch, is_aten, pad_module_mode, window_module
from ..graph.find import is_pinned
from ..graph.lower import lower_layers
from ..graph.rewrite import graphs_in, rewrite
from ..graph.steps import Example
from ..options import Options
from ..report import Row
from ..wrappers.convert import Converter
from ..wrappers.job import Changes
from ..wrappers.layers import all_rows, specialize_layers
from ..wrappers.trace import inline, must_stay_whole
from .fakes import refresh
from .origins import record_origins

_ANNOTATIONS: dict[str, Any] = {kind.__name__: kind for kind in (torch.Tensor, int, float, bool)}
_ANNOTATIONS |= dict.fromkeys(("Tensor|None", "Optional[Tensor]"), torch.Tensor | None)


def transform_twin(module: nn.Module, options: Options) -> list[Row]:
    if isinstance(module, fx.GraphModule):
        return transform_graph(module, options)
    return transform_module(module, options)[1]


def transform_module(module: nn.Module, options: Options) -> tuple[Changes, list[Row]]:
    converter = Converter(module, options.uneven)
    converter.convert(module, "")
    if options.specialize_for is not None:
        specialize_layers(module, options.specialize_for)
    return converter.changes, all_rows(module, converter.changes) + _nested(converter, options)


def transform_graph(gm: fx.GraphModule, options: Options) -> list[Row]:
    """Convert the leaves, bring their code into the graph, then rewrite the graph."""
    leaves = {n.target: fetch(gm, n.target) for n in gm.graph.find_nodes(op="call_module")}
    inner = [leaf for path, leaf in leaves.items() if is_pinned(path, leaves)]
    converter = Converter(gm, options.uneven, lent=inner)
    for path, leaf in leaves.items():
        if not (window_module(leaf) or pad_module_mode(leaf)):
            converter.convert(leaf, path)
    changes = converter.changes
    earlier = all_rows(gm, changes) + _nested(converter, options)
    for node in gm.graph.find_nodes(op="call_module"):
        leaf = leaves[node.target]
        if leaf in changes.rewritten and not (has_hooks(leaf) or must_stay_whole(leaf)):
            inline(gm, node, changes.refused)
    _strip_inlined(gm, [path for path, leaf in leaves.items() if leaf in changes.rewritten])
    rows = rewrite_graph(gm, options)
    was, names = {row.name: row.was for row in earlier}, {row.name for row in rows}
    rows = [replace(row, was=was.get(row.name, row.was)) for row in rows]
    return [row for row in earlier if row.name not in names] + rows


def rewrite_graph(gm: fx.GraphModule, options: Options) -> list[Row]:
    rows = lower_layers(gm)
    _resolve_annotations(gm)
    gm.recompile()
    args = options.specialize_for
    # Dynamo's graphs, and those of `ExportedProgram.module()`, run behind guards on their sizes.
    placeholders = gm.graph.find_nodes(op="placeholder")
    guarded = hasattr(gm, "_guards_fn") or any("grapharg" in node.meta for node in placeholders)
    example = None if args is None else _example(gm, args)
    for part in graphs_in(gm):
        rows += rewrite(
            part, options.uneven, guarded=guarded, example=example if part is gm else None
        )
        part.recompile()
    record_origins(gm)
    if rows and (guarded or any(is_aten(n.target) for n in gm.graph.nodes)):
        refresh(gm)
    return rows


def _resolve_annotations(gm: fx.GraphModule) -> None:
    """fx keeps a postponed annotation as text, under a name that TorchScript rejects."""
    for node in gm.graph.nodes:
        if isinstance(node.type, str):
            node.type = _ANNOTATIONS.get(node.type.replace("torch.", "").replace(" ", ""))


def _nested(converter: Converter, options: Options) -> list[Row]:
    """The example inputs are not those of a graph inside the model, so that stays general."""
    return [
        replace(row, name=f"{path}.{row.name}")
        for path, gm in converter.graphs.items()
        for row in transform_graph(gm, replace(options, specialize_for=None))
    ]


def _strip_inlined(gm: fx.GraphModule, paths: list[str]) -> None:
    """A module that is no longer called only holds state, and needs no class of ours for that."""
    called = {node.target for node in gm.graph.find_nodes(op="call_module")}
    for path in paths:
        if path not in called and not is_pinned(path, called):
            holder = nn.Module()
            vars(holder).update(vars(gm.get_submodule(path)))
            gm.set_submodule(path, holder)


def _example(gm: fx.GraphModule, args: tuple[Any, ...]) -> Example:
    shapes: dict[str, tuple[int, ...]] = {}

    class Measure(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            value = super().run_node(n)
            if isinstance(value, torch.Tensor):
                shapes[n.name] = tuple(value.shape)
            return value

    # Calling the graph checks the number of arguments, which the interpreter does not.
    run_example(sandbox(gm), args)
    run_example(Measure(sandbox(gm)).run, args)
    return lambda node: shapes[node.name]
