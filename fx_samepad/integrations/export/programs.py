"""What an ExportedProgram has beside its graph: its signatures, and its symbolic sizes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry
from torch.export.graph_signature import ArgumentSpec

from ...copying.aliases import aliases_of
from ...copying.copies import sandbox
from ...copying.rehearsal import run_example
from ...errors import SamePadError
from ...graph.emitting.emit import STANDS_FOR
from ...graph.emitting.steps import Example
from ...graph.nodes.dialects import FIXED, recorded
from ...trees import leaves_of
from ...verification.inputs import dynamic_sizes, sizes_in
from .lifted import mirrored_state


def fix_preserved_calls(program: ExportedProgram, gm: fx.GraphModule) -> None:
    """Mark the inputs and outputs of preserved module calls as `FIXED`: signatures name them."""
    preserved = [entry for entry in program.module_call_graph if entry.fqn]
    named = {argument.name for argument in _arguments_of(preserved)}
    for node in gm.graph.nodes:
        if node.name in named:
            node.meta[FIXED] = True


def _arguments_of(calls: list[ModuleCallEntry]) -> list[ArgumentSpec]:
    signatures = [entry.signature for entry in calls if entry.signature]
    return [argument for each in signatures for argument in (*each.inputs, *each.outputs)]


def with_graph(program: ExportedProgram, gm: fx.GraphModule) -> ExportedProgram:
    """The program with a rewritten graph, whose nodes may have new names."""
    signature = copy.deepcopy(program.graph_signature)
    calls = copy.deepcopy(program.module_call_graph)
    # Signatures refer to nodes by name, and a rewritten node has a new one.
    renamed = {old: node.name for node in gm.graph.nodes for old in node.meta.pop(STANDS_FOR, ())}
    for argument in _arguments_of(calls):
        argument.name = renamed.get(argument.name, argument.name)
    outputs = cast(Sequence[object], gm.graph.output_node().args[0])
    for spec, value in zip(signature.output_specs, outputs, strict=True):
        if isinstance(value, fx.Node):
            spec.arg.name = value.name
    state_dict, constants = mirrored_state(program, gm, signature)
    result = ExportedProgram(
        gm,
        gm.graph,
        signature,
        aliases_of(state_dict),
        dict(program.range_constraints),
        calls,
        program.example_inputs,
        constants,
        verifiers=program.verifiers,
    )
    # The constructor derives these from the shape environment, which a loaded program lacks.
    result._guards_code = list(program._guards_code)
    return result


def example_for(program: ExportedProgram, args: tuple[object, ...]) -> Example:
    """The shape of each node at these inputs. Solving for the symbols serves nested graphs too."""
    import sympy

    _, kwargs = program.example_inputs or ((), {})
    run_example(functools.partial(sandbox(program.module()), **sandbox(kwargs)), args)
    given, symbolic = sizes_in(leaves_of((args, kwargs))), dynamic_sizes(program)
    equations = [size.node.expr - given[at] for at, size in symbolic.items() if at in given]
    (values,) = sympy.solve(equations, dict=True) or [{}]

    def shape(node: fx.Node) -> tuple[int, ...]:
        sizes = [
            n.node.expr.subs(values) if isinstance(n, torch.SymInt) else n
            for n in recorded(node).shape
        ]
        try:
            return tuple(int(size) for size in sizes)
        except TypeError:
            raise SamePadError(
                f"the size of {node.name} depends on data, not on the example"
            ) from None

    return shape
