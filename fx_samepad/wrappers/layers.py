"""Specializing the layers of a converted module, and writing their rows."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..copies import run_example, sandbox
from ..core.cost import Workload, choose
from ..core.guard import specialize
from ..core.plan import Task
from ..nn.helpers import Convolve, Pad
from ..nn.layout import Layout, measure
from ..nn.plain import adopt, native_plan
from ..report import Row, describe_residues, guard_for, pad_row, site_row
from .job import Changes


def input_shapes(root: nn.Module, args: tuple[Any, ...]) -> dict[str, list[torch.Tensor]]:
    """What each layer is called with on an example, as meta tensors."""
    copy, seen = sandbox(root), defaultdict(list)

    def note(path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        seen[path].append(torch.empty((*args, *kwargs.values())[0].shape, device="meta"))

    for path, part in copy.named_modules():
        if isinstance(getattr(part, "_layout", None), Layout):
            part.register_forward_pre_hook(functools.partial(note, path), with_kwargs=True)
    run_example(copy, args)
    return seen


def specialize_layers(root: nn.Module, args: tuple[Any, ...]) -> None:
    for path, inputs in input_shapes(root, args).items():
        layer: Any = root.get_submodule(path)
        layout = layer._layout
        results = {specialize(layout.task, functools.partial(measure, x)) for x in inputs}
        task, residues = results.pop()
        # A layer that meets two residues keeps its table.
        if residues and not results:
            fixed = Layout(task, layout.uneven, guard_for(path or type(layer).__name__, residues))
            layer.use(fixed) if type(layer) in (Convolve, Pad) else adopt(layer, fixed)


def all_rows(root: nn.Module, changes: Changes) -> list[Row]:
    """In the order of the modules."""
    paths = {module: path for path, module in root.named_modules()}
    rows = [
        _layer_row(paths[layer] or type(layer).__name__, layer, *record)
        for layer, record in changes.layers.items()
        if layer in paths
    ]
    order = {path: index for index, path in enumerate(paths.values())}
    return sorted([*rows, *changes.rows], key=lambda row: order.get(row.name, 0))


def _layer_row(name: str, layer: Any, was: str, task: Task) -> Row:
    layout = getattr(layer, "_layout", None)
    if layout is None:
        return site_row(name, was, task, native_plan(layer, task))
    guard, task = layout.guard, layout.task
    if type(layer) is Pad:
        row = pad_row(name, was, task.table, reason="no convolution or pool can take it in")
    else:
        channels = [getattr(layer, key, 1) for key in ("in_channels", "out_channels", "groups")]
        workload = Workload(channels[0], channels[1], channels[0] // channels[2])
        row = site_row(
            name, was, task, choose(task, layout.uneven, workload, guard and guard.sizes)
        )
        if layout.uneven != "pad" and row.becomes == "size-dependent pad":
            row = replace(
                row, reason=f"when traced; an eager call follows uneven={layout.uneven!r}"
            )
    return replace(row, holds_for=describe_residues(guard.residues)) if guard else row
