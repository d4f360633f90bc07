"""The pass on an ExportedProgram."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry
from torch.export.graph_signature import ArgumentSpec, InputKind

from ..errors import SamePadError
from ..graph.apply import Claim
from ..graph.dialects import FIXED, graphs_in, recorded
from ..graph.emit import STANDS_FOR
from ..graph.fakes import refresh
from ..graph.steps import Context, Example
from ..modules.casts import with_own_parameters
from ..modules.copies import sandbox, twin
from ..modules.rehearsal import run_example
from ..options import Options, in_graphs
from ..report import Row
from ..rewrite import prepare, rewrite
from ..trees import leaves_of
from .adapt import adapt
from .divisors import spell_out_divisors
from .lifted import lifted_tensors, mirrored_state
from .pt2e import record_origins
from .respell import (
    count_from_the_end,
    drop_settled_guards,
    fold_fixed_sizes,
    move_pads_to_their_ops,
    spell_ceil_in_integers,
    spell_out_remainders,
)
from .targets import TORCH, Target
from .value_checks import settle_value_checks


class Transformed(NamedTuple):
    program: ExportedProgram
    rows: list[Row]


def transform_program(
    program: ExportedProgram,
    options: Options,
    claim: Claim | None = None,
    finish: Callable[[fx.GraphModule], None] = lambda gm: None,
    target: Target = TORCH,
    earlier: Sequence[Row] = (),
) -> Transformed:
    """A consumer may `claim` sites, and `finish` each graph once its sites are written.

    `earlier` has the rows of the module, if that was converted before it was exported.
    """
    args = options.specialize_for
    examples = [] if args is None else [_example(program, args)]
    context = Context(
        in_graphs(options.uneven), recorded=True, examples=examples, mirror=options.mirror
    )
    context = replace(
        context, prices=target.prices, whole_pads=target.whole_pads, multiples=target.uses_multiples
    )
    context = replace(context, in_torch=target.title == TORCH.title)
    gm = twin(program.graph_module)
    _fix_borders(program, gm)
    if not target.keeps_guards:
        settle_value_checks(gm, lifted_tensors(program, gm))
    if not target.has_divisor and sum(spell_out_divisors(part) for part in graphs_in(gm)):
        refresh(gm)
    for part in graphs_in(gm):
        drop_settled_guards(part)
    if sum(move_pads_to_their_ops(part) for part in graphs_in(gm)):
        refresh(gm)
    prepare(gm, recorded=True, only_constant_pads=not target.pads_in_every_mode)
    rows = []
    for part in graphs_in(gm):
        own = replace(context, lifted=lifted_tensors(program, gm)) if part is gm else context
        found = rewrite(part, own, claim=claim, refresh=lambda: refresh(gm))
        if target.adapter or claim:  # what follows reads the sizes of the new nodes
            refresh(gm)
        if target.adapter:
            changed = adapt(part, target.adapter, [*found, *earlier])
            found = [changed.pop(row, row) for row in found] + list(changed.values())
        rows += found
        if target.slices_from_the_end:
            count_from_the_end(part)
        spell_ceil_in_integers(part)
        if not target.has_remainder:
            spell_out_remainders(part)
        finish(part)
        record_origins(part)
    refresh(gm)
    for part in graphs_in(gm):
        if not target.keeps_guards:
            fold_fixed_sizes(part)
        part.recompile()
    return Transformed(with_graph(program, gm), rows)


def _fix_borders(program: ExportedProgram, gm: fx.GraphModule) -> None:
    """Preserved module calls name the tensors that cross their borders, so those have to stay."""
    preserved = [entry for entry in program.module_call_graph if entry.fqn]
    borders = {argument.name for argument in _arguments_of(preserved)}
    for node in gm.graph.nodes:
        if node.name in borders:
            node.meta[FIXED] = True


def _arguments_of(calls: list[ModuleCallEntry]) -> list[ArgumentSpec]:
    arguments = []
    for entry in calls:
        if entry.signature:
            arguments += [*entry.signature.inputs, *entry.signature.outputs]
    return arguments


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
        with_own_parameters(state_dict),
        dict(program.range_constraints),
        calls,
        program.example_inputs,
        constants,
        verifiers=program.verifiers,
    )
    # The constructor derives these from the shape environment, which a loaded program lacks.
    result._guards_code = list(program._guards_code)
    return result


def _example(program: ExportedProgram, args: tuple[object, ...]) -> Example:
    """Solve for the program's symbols, so that nested graphs get their sizes too."""
    import sympy

    _, kwargs = program.example_inputs or ((), {})
    run_example(functools.partial(sandbox(program.module()), **sandbox(kwargs)), args)
    specs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    inputs = [recorded(node) for node, spec in specs if spec.kind is InputKind.USER_INPUT]
    equations = [
        symbolic.node.expr - actual
        for fake, real in zip(inputs, leaves_of((args, kwargs)), strict=False)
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


def _sizes(value: object) -> Sequence[object]:
    return value.shape if isinstance(value, torch.Tensor) else [value]
