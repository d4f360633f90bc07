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
from ..graph.nodes.dialects import SIZE_CHECK
from ..graph.nodes.leaves import layer_base, planner_of
from ..nn.base import Padded
from ..nn.flat_plan import FlatPlan
from ..nn.planner import Planner, measure
from .generated import (
    Conversion,
    ExampleShapes,
    conversion_of,
    generate_class,
    install,
    plan_conversion,
)
from .layers import adopt


def specialize_modules(root: nn.Module, args: tuple[object, ...]) -> None:
    trial = sandbox(root)
    inputs: dict[str, list[torch.Tensor]] = defaultdict(list)
    calls: dict[str, dict[int, list[ExampleShapes]]] = defaultdict(dict)
    for path, part in trial.named_modules():
        if conversion := conversion_of(part):
            install(part, generate_class(_measuring(conversion, calls[path]), is_measuring=True))
        elif planner := planner_of(part):
            vars(part)["_planner"] = _Measuring(planner, inputs[path])
    run_example(trial, args)

    for path, seen in inputs.items():
        _specialize_layer(root.get_submodule(path), path, seen)
    for path, examples in calls.items():
        _specialize_generated(root.get_submodule(path), path, examples)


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


def _specialize_generated(
    module: nn.Module, path: str, examples: dict[int, list[ExampleShapes]]
) -> None:
    conversion = conversion_of(module)
    assert conversion is not None
    if not examples or conversion.recipe.examples:
        return
    # A graph for another mode, with the same steps, meets the same sizes.
    names = [[node.name for node in graph.nodes] for graph in conversion.proof.graphs]
    for number in range(len(names)):
        for measured in list(examples):
            if names[measured] == names[number]:
                examples.setdefault(number, examples[measured])
    recipe = replace(conversion.recipe, path=path, examples=examples)
    install(module, generate_class(plan_conversion(module, conversion.proof, recipe)))


class _Log:
    """The calls of one graph."""

    def __init__(self, number: int, calls: dict[int, list[ExampleShapes]]) -> None:
        self._number, self._calls = number, calls

    def start(self) -> ExampleShapes:
        shapes: ExampleShapes = {}
        self._calls.setdefault(self._number, []).append(shapes)
        return shapes

    def note(self, shapes: ExampleShapes, name: str, value: object) -> None:
        if isinstance(value, torch.Tensor):
            shapes[name] = tuple(value.shape)


def _measuring(conversion: Conversion, calls: dict[int, list[ExampleShapes]]) -> Conversion:
    """The conversion with graphs that do what was proved, and note every tensor's shape."""
    graphs = []
    for number, proved in enumerate(conversion.proof.graphs):
        graph, log = fx.Graph(), _Log(number, calls)
        shapes = graph.call_function(log.start)
        copies: dict[fx.Node, fx.Node] = {}
        for node in proved.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op != "output" and SIZE_CHECK not in node.meta:
                graph.call_function(log.note, (shapes, node.name, copies[node]))
        graphs.append(graph)
    return replace(conversion, folded=graphs)


def measure_graph(gm: fx.GraphModule, args: tuple[object, ...]) -> Example:
    shapes: ExampleShapes = {}

    class Measure(fx.Interpreter):
        def run_node(self, n: fx.Node) -> object:
            value = super().run_node(n)
            if isinstance(value, torch.Tensor):
                shapes[n.name] = tuple(value.shape)
            return value

    def run(*inputs: object) -> object:
        inspect.signature(gm.forward).bind(*inputs)  # the interpreter ignores spare arguments
        return interpreter.run(*inputs)

    interpreter = Measure(sandbox(gm))
    run_example(run, args)
    return lambda node: shapes[node.name]
