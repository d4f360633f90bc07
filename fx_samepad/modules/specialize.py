"""`specialize_for`: run the example on a sandbox, then fix the residues that each site met."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from dataclasses import replace

import torch
from torch import fx, nn

from ..copying.copies import sandbox
from ..copying.rehearsal import run_example
from ..core.specialize import guard_for, specialize
from ..graph.emitting.steps import Example
from ..graph.nodes.leaves import layer_base, planner_of
from ..introspection.user_code import CONVERSION
from ..nn.base import Padded
from ..nn.flat_plan import FlatPlan
from ..nn.planner import Planner, measure
from .conversion import ExampleShapes, conversion_of
from .layers import adopt
from .programs import Measure


def specialize_modules(root: nn.Module, args: tuple[object, ...]) -> None:
    trial = sandbox(root)
    inputs: dict[str, list[torch.Tensor]] = defaultdict(list)
    calls: dict[str, list[ExampleShapes]] = defaultdict(list)
    for path, part in trial.named_modules():
        if conversion := conversion_of(part):
            vars(part)[CONVERSION] = replace(conversion, measured=calls[path])
        elif planner := planner_of(part):
            vars(part)["_planner"] = _Measuring(planner, inputs[path])
    run_example(trial, args)

    for path, seen in inputs.items():
        _specialize_layer(root.get_submodule(path), path, seen)
    for path, examples in calls.items():
        module = root.get_submodule(path)
        conversion = conversion_of(module)
        if conversion and examples and not conversion.examples:
            vars(module)[CONVERSION] = replace(conversion, path=path, examples=tuple(examples))


class _Measuring(Planner):
    """Notes what a layer is called with. A hook would do, but would send its parent another way."""

    def __init__(self, planner: Planner, inputs: list[torch.Tensor]) -> None:
        super().__init__(planner.op, planner.uneven, planner.guard)
        self._inputs = inputs

    def plan_for(self, x: torch.Tensor, weight: torch.Tensor | None = None) -> FlatPlan:
        self._inputs.append(torch.empty(x.shape, device="meta"))
        return super().plan_for(x, weight)


def _specialize_layer(layer: nn.Module, path: str, inputs: list[torch.Tensor]) -> None:
    planner = planner_of(layer)
    assert planner is not None and isinstance(layer, Padded)
    results = {specialize(planner.op, functools.partial(measure, x)) for x in inputs}
    if len(results) != 1:  # a layer that meets two residues keeps its table
        return
    op, residues = results.pop()
    if not residues:
        return
    fixed = Planner(op, planner.uneven, guard_for(path or type(layer).__name__, residues))
    if layer_base(layer):
        adopt(layer, fixed)
    else:  # a pad layer, or a user's subclass of a layer, which keeps its class
        layer.use(fixed)


def measure_graph(gm: fx.GraphModule, args: tuple[object, ...]) -> Example:
    def run(*inputs: object) -> object:
        inspect.signature(gm.forward).bind(*inputs)  # the interpreter ignores spare arguments
        return interpreter.run(*inputs)

    interpreter = Measure(sandbox(gm))
    run_example(run, args)
    return lambda node: interpreter.shapes[node.name]
