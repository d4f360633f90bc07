"""A proof made ready to run: its sites planned, and its graph written as a function."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import fx, nn

from ..capture.proof import Proof
from ..core.decision import Decision, Subject
from ..core.plan import Outcome
from ..core.refusal import refusal_of
from ..core.sizes import Unprovable
from ..errors import SamePadError
from ..graph.emitting.steps import Context
from ..graph.nodes.dialects import SIZE_CHECK
from ..graph.nodes.effects import IN_PLACE_METHODS
from ..introspection.user_code import user_class
from ..nn.dynamo import define
from ..options import in_graphs
from . import size_checks
from .conversion import Conversion, ExampleShapes
from .folds import Rewriter
from .switches import detach_instead_of_switching, with_switches

_ONLY_SHORT = Decision(
    "", Subject.PAD, "computed pad", Outcome.SYMMETRIC, "only shorter inputs are padded"
)
_NUMBERS = itertools.count()
_OWN_ARGUMENTS = ("module", "program", "call_original")
_AS_METHODS = {
    getattr(operator, f"__i{name}__"): method for name, method in IN_PLACE_METHODS.items()
}


class Program:
    """With a `refusal` there is nothing to run. It keeps no module, and serves all like it."""

    def __init__(self, module: nn.Module, proof: Proof, conversion: Conversion) -> None:
        self.proof, self.key, self.refusal = proof, conversion.key, proof.refusal
        self.number = next(_NUMBERS)
        self.holds, self.still_holds = proof.holds, proof.still_holds
        self.fills_cache = proof.usage.fills_cache
        self.decisions: list[Decision] = []  # named from the module, unless it is specialized
        self.gains = False
        self.own_pads = conversion.own_pads
        self.bounds = size_checks.bounds_of(proof, user_class(module).__name__)
        self.folds: list[Callable[..., object]] = []
        self._functions: dict[bool, Callable[..., object] | None] = {}
        self._rewriter: Rewriter | None = None
        if proof.graph is not None:
            try:
                self._plan(module, proof.graph, conversion)
            except Unprovable as why:
                self.refusal = refusal_of(why)

    def _plan(self, module: nn.Module, graph: fx.Graph, conversion: Conversion) -> None:
        names = {node.name for node in graph.nodes}
        examples = [shapes for shapes in conversion.examples if shapes.keys() <= names]
        class_name = user_class(module).__name__ if conversion.examples else ""

        def name(node: fx.Node) -> str:
            child = str(node.target) if node.op == "call_module" else ""
            return ".".join(filter(None, (conversion.path, child))) or class_name

        def plan_for(examples: list[ExampleShapes]) -> None:
            context = Context(examples=[functools.partial(_shape, s) for s in examples], name=name)
            self._rewriter = Rewriter(graph, context, in_graphs(conversion.uneven), self.own_pads)
            self.decisions, self.gains = self._rewriter.decide(module)

        try:
            plan_for(examples)
        except LookupError:  # the examples are those of other code
            plan_for([])
        bounds = self.proof.bounds
        if bounds and not self.decisions and self.proof.usage.feeds_window:
            self.decisions = [_ONLY_SHORT]
        self.decisions = [replace(decision, bounds=bounds) for decision in self.decisions]

    @property
    def stops_tracers(self) -> bool:
        """Whether the user's code works its pads out from sizes, or else stops torch.fx."""
        proof, usage = self.proof, self.proof.usage
        if proof.untraceable and (usage.crops or proof.config.propagates_sizes):
            return True
        pads = proof.graph.find_nodes(op="call_function", target=F.pad) if proof.graph else []
        are_constant = all(len(pad.all_input_nodes) == 1 for pad in pads)
        has_only_pad_modules = pads and are_constant and not usage.calls_pad
        is_about_pads = proof.untraceable and not has_only_pad_modules
        return self.own_pads and (usage.computes_pads or is_about_pads)

    def spelled(self, module: nn.Module) -> fx.Graph:
        """Return the graph for torch.fx and TorchScript, which pads and then calls its children."""
        assert self._rewriter is not None
        graph = self._rewriter.spelled(module)
        for node in graph.nodes:
            if node.target in _AS_METHODS:  # torch.fx would trace `+=` as `+`
                node.op, node.target = "call_method", _AS_METHODS[node.target]
        return graph

    def function(self, module: nn.Module, for_fx: bool) -> Callable[..., object] | None:
        """Return `function(self, module, program, call_original, *inputs)`, if there is one."""
        if for_fx not in self._functions:
            assert self._rewriter is not None
            graph = self.spelled(module) if for_fx else self._rewriter.folded(module)
            is_traceable = not for_fx or detach_instead_of_switching(module, graph)
            self._functions[for_fx] = self._written(graph, for_fx) if is_traceable else None
        return self._functions[for_fx]

    def _written(self, body: fx.Graph, for_fx: bool) -> Callable[..., object]:
        graph = fx.Graph()
        module, program, call_original = map(graph.placeholder, _OWN_ARGUMENTS)
        result = graph.graph_copy(body, {})
        if self.still_holds:
            graph.call_method("check_children", (program, module))
        graph.output(result)
        for node in list(graph.nodes):
            if node.op == "placeholder":
                node.target = node.name
            elif SIZE_CHECK in node.meta and not for_fx:
                node.target, node.args = size_checks.require, (*node.args, call_original)
            elif inspect.ismethod(node.target):  # as a global, Dynamo would not guard on a fold
                node.target, node.args = _run_fold, (program, self._fold_number(node), *node.args)
        code = graph.python_code("self")
        # While it traces, torch.fx patches the functions of `math` in that module alone.
        source = re.sub(r"= math_(\w+)\(", r"= math.\1(", with_switches(code.src.strip()))
        return define("forward", source, code.globals | {"math": math})

    def _fold_number(self, node: fx.Node) -> int:
        self.folds.append(node.target)  # type: ignore[arg-type]
        return len(self.folds) - 1

    def check_children(self, module: nn.Module) -> None:
        """Raise if a child has changed what the proof read behind the call of that child."""
        if self.still_holds is not None and not self.still_holds(module, False):
            raise SamePadError(
                f"a child of {type(module).__name__} changed an attribute or a global during the "
                "call, and the converted forward had already read it. Use the original module here."
            )


class Measure(fx.Interpreter):
    """Runs a graph, and notes the shape of each tensor by the name of its node."""

    def __init__(self, module: nn.Module, graph: fx.Graph | None = None) -> None:
        super().__init__(module, graph=graph)
        self.shapes: ExampleShapes = {}

    def run_node(self, n: fx.Node) -> object:
        value = super().run_node(n)
        if isinstance(value, torch.Tensor):
            self.shapes[n.name] = tuple(value.shape)
        return value


def program_of(module: nn.Module, proof: Proof, conversion: Conversion) -> Program:
    make = functools.partial(Program, module, proof, conversion)
    return conversion.proofs.derived((proof, conversion.key), make)


def _run_fold(program: Program, number: int, *operands: object) -> object:
    return program.folds[number](*operands)


def _shape(shapes: ExampleShapes, node: fx.Node) -> tuple[int, ...]:
    return shapes[node.name]
