"""The stages that take a captured program to its target. `STAGES`, at the end, has their order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch import fx

from ...copying.copies import shared_copy
from ...core.decision import Decision, NoTable, Planned, Subject
from ...core.plan import Outcome
from ...graph.emitting.steps import Context
from ...graph.nodes.dialects import Call, graphs_in, read_call, read_pad, recorded, site_name
from ...graph.sizes.fakes import refresh
from ...graph.sizes.recurrent import unrolling_rules
from ...options import in_graphs
from ...rewrite import prepare, rewrite
from ..pt2e import record_origins
from .divisors import spell_out_divisors
from .lifted import lifted_tensors
from .normalize import drop_static_guards, move_pads_to_their_ops
from .programs import example_for, fix_preserved_calls, with_graph
from .spelling import fold_fixed_sizes, spell_ceil_in_integers
from .target import Job, Stage
from .value_checks import fold_value_checks


def copy_graph(job: Job) -> None:
    if job.target.decomposed:
        job.program = job.program.run_decompositions(unrolling_rules())
    job.gm = shared_copy(job.program.graph_module)
    fix_preserved_calls(job.program, job.gm)


def replace_what_converters_ignore(job: Job) -> None:
    if not job.target.checks.keeps_guards:
        fold_value_checks(job.gm, lifted_tensors(job.program, job.gm))
    if not job.target.has_divisor:
        job.edit(spell_out_divisors)


def normalize(job: Job) -> None:
    """Bring each pad next to its op, so that the finder sees a site."""
    for part in graphs_in(job.gm):
        drop_static_guards(part)
    job.edit(move_pads_to_their_ops)
    prepare(job.gm, recorded=True, only_constant_pads=job.target.forms.only_constant_pads)


def rewrite_padding(job: Job) -> None:
    """Run the pass itself: find, plan in the target's forms, mirror and emit."""
    args, converted = job.options.specialize_for, _converted_ops(job)
    context = Context(
        in_graphs(job.options.uneven),
        recorded=True,
        examples=[] if args is None else [example_for(job.program, args)],
        name=lambda node: converted.get(node) or site_name(node),
        mirror=job.target.mirror,
        forms=job.target.forms,
        converted=converted.keys(),
    )
    for part in graphs_in(job.gm):
        lifted = lifted_tensors(job.program, job.gm) if part is job.gm else None
        job.decisions |= rewrite(part, replace(context, lifted=lifted), lambda: refresh(job.gm))
    others = [pad for part in graphs_in(job.gm) for pad in _other_varying_pads(part, job)]
    job.inexpressible = job.target.cannot_express([*job.decisions.values(), *others])


def _other_varying_pads(gm: fx.GraphModule, job: Job) -> Iterator[Decision]:
    """The size-dependent pads that no decision names as such, like a U-Net's before its `cat`."""
    named = {node for node, each in job.decisions.items() if each.outcome is Outcome.VARYING_PAD}
    for pad in filter(None, (read_pad(gm, node) for node in gm.graph.nodes)):
        if named.isdisjoint([pad.node, *pad.node.users]) and any(map(_varies, pad.amounts)):
            name, outcome = site_name(pad.node), Outcome.VARYING_PAD
            yield Decision(name, Subject.PAD, "pad", outcome, pads=NoTable.COMPUTED)


def _varies(side: object) -> bool:
    """Whether a side of a pad is still a node after `fold_fixed_sizes`."""
    return isinstance(side, fx.Node) and type(recorded(side)) is not int


def _converted_ops(job: Job) -> dict[fx.Node, str]:
    """The ops that took in their padding before the capture, with the names of their sites.

    The target may object to that padding. An op that the user padded so stays as it is.
    """
    kinds = job.target.forms.objections.keys()
    planned = [decision for decision in job.of_module if isinstance(decision, Planned)]
    folded = [
        decision for decision in planned if decision.op.kind in kinds and not decision.has_pad
    ]
    converted = {}
    for part in graphs_in(job.gm) if folded else ():
        for call in filter(None, (read_call(part, node) for node in part.graph.nodes)):
            if names := [decision.name for decision in folded if _is_decision_on(decision, call)]:
                converted[call.node] = names[0]
    return converted


def _is_decision_on(decision: Planned, call: Call) -> bool:
    """Whether the decision is on this op, which may bear the name of the parent that runs it."""
    name, parent = site_name(call.node), decision.name.rpartition(".")[0]
    is_in_root = name == call.node.name and not parent
    return decision.op.kind is call.kind and (is_in_root or name in (decision.name, parent))


def spell_for_converter(job: Job) -> None:
    for part in graphs_in(job.gm):
        spell_ceil_in_integers(part)
    job.target.spell(job)


def rebuild_program(job: Job) -> None:
    refresh(job.gm)
    for part in graphs_in(job.gm):
        record_origins(part)
        if not job.target.checks.keeps_guards:
            fold_fixed_sizes(part)
        part.recompile()
    job.program = with_graph(job.program, job.gm)


def enforce_limits(job: Job) -> None:
    job.target.enforce_limits(job)


STAGES: tuple[Stage, ...] = (
    copy_graph,
    replace_what_converters_ignore,
    normalize,
    rewrite_padding,
    spell_for_converter,
    rebuild_program,
    enforce_limits,
)
