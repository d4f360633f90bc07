"""The pass on an ExportedProgram."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..copies import run_example, sandbox, twin
from ..errors import SamePadError
from ..graph.dialects import FIXED
from ..graph.emit import STANDS_FOR, Emitter, erase_orphans, redirect
from ..graph.guarded import recorded
from ..graph.rewrite import Claim, graphs_in, rewrite
from ..graph.steps import Example
from ..options import Options
from ..report import Row
from ..trees import leaves_of
from .fakes import refresh
from .origins import record_origins


def transform_program(
    program: ExportedProgram,
    options: Options,
    claim: Claim | None = None,
    finish: Callable[[fx.GraphModule], None] = lambda gm: None,
) -> tuple[ExportedProgram, list[Row]]:
    args = options.specialize_for
    example = None if args is None else _example(program, args)
    gm = twin(program.graph_module)
    # Preserved module calls name the tensors that cross their borders, so those have to stay.
    borders = {
        argument.name
        for entry in program.module_call_graph
        if entry.signature and entry.fqn
        for argument in (*entry.signature.inputs, *entry.signature.outputs)
    }
    for node in gm.graph.nodes:
        if node.name in borders:
            node.meta[FIXED] = True
    rows = []
    for part in graphs_in(gm):
        rows += rewrite(
            part,
            options.uneven,
            guarded=True,
            example=example,
            claim=claim,
            refresh=lambda: refresh(gm),
        )
        _spell_ceil_in_integers(part)
        finish(part)
        record_origins(part)
    refresh(gm)
    for part in graphs_in(gm):
        part.recompile()
    signature, calls = (
        copy.deepcopy(program.graph_signature),
        copy.deepcopy(program.module_call_graph),
    )
    _rename(signature, calls, gm)
    result = ExportedProgram(
        gm,
        gm.graph,
        signature,
        dict(program.state_dict),
        dict(program.range_constraints),
        calls,
        program.example_inputs,
        dict(program.constants),
        verifiers=program.verifiers,
    )
    # The constructor derives these from the shape environment, which a loaded program lacks.
    result._guards_code = list(program._guards_code)
    return result, rows


def _rename(signature: Any, calls: Any, gm: fx.GraphModule) -> None:
    """Signatures refer to nodes by name, and a rewritten node has a new one."""
    renamed = {old: node.name for node in gm.graph.nodes for old in node.meta.pop(STANDS_FOR, ())}
    arguments = [spec.arg for spec in signature.output_specs]
    for entry in calls:
        arguments += [*entry.signature.inputs, *entry.signature.outputs] if entry.signature else []
    for argument in arguments:
        argument.name = renamed.get(argument.name, argument.name)


def _spell_ceil_in_integers(gm: fx.GraphModule) -> None:
    """A program with `math.ceil` cannot be saved, and later sizes may still be computed with it."""
    for node in gm.graph.find_nodes(op="call_function", target=math.ceil):
        ratio = node.args[0]
        if getattr(ratio, "target", None) is not operator.truediv:
            continue
        size, step = ratio.args
        whole = isinstance(step, int | float) and step == int(step) > 0
        if getattr(size, "target", None) is torch.sym_float:
            size = size.args[0]
        if whole and isinstance(size, fx.Node) and isinstance(recorded(size), torch.SymInt | int):
            emitter = Emitter(node, node)
            with emitter.before(node):
                spelled = (emitter.proxy(size) + (int(step) - 1)) // int(step)
            redirect(node, spelled.node)
            erase_orphans(gm, [node])


def _example(program: ExportedProgram, args: tuple[Any, ...]) -> Example:
    """Solve for the program's symbols, so that nested graphs get their sizes too."""
    import sympy

    run_example(sandbox(program.module()), args)
    specs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    inputs = [recorded(node) for node, spec in specs if spec.kind is InputKind.USER_INPUT]
    equations = [
        symbolic.node.expr - actual
        for fake, real in zip(inputs, leaves_of(args), strict=False)
        for symbolic, actual in zip(_sizes(fake), _sizes(real), strict=False)
        if isinstance(symbolic, torch.SymInt) and symbolic.node.expr.free_symbols
    ]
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


def _sizes(value: Any) -> Any:
    return value.shape if isinstance(value, torch.Tensor) else [value]
