"""Combining two stages' decisions on one model, such as those on a module and on its graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from .decision import Decision, NoTable, Planned
from .geometry import PadTable
from .plan import Outcome


def merged(earlier: Sequence[Decision], later: Sequence[Decision]) -> list[Decision]:
    """The later stage's decisions with their origins, and the earlier ones on other sites."""
    superseded = {decision.name for decision in later if not decision.is_flip}
    kept = [decision for decision in earlier if decision.name not in superseded]
    return kept + with_origins(later, earlier)


def union(of_graphs: Sequence[Sequence[Decision]]) -> list[Decision]:
    """The sites of graphs that stand for one `forward`. One that they share counts once."""
    decisions: list[Decision] = []
    for of_graph in of_graphs:
        unmatched = Counter(map(_site_key, decisions))
        for decision in of_graph:
            unmatched[_site_key(decision)] -= 1
            if unmatched[_site_key(decision)] < 0:
                decisions.append(decision)
    return decisions


def _site_key(decision: Decision) -> Hashable:
    """A key for one site in any graph. It leaves out the nodes that a table names."""
    site = decision.name, decision.subject, decision.outcome, decision.reason
    if not isinstance(decision, Planned):
        return site
    table = decision.op.table
    return site, decision.op.windows, table.mode, tuple(axis.values for axis in table.axes)


def across_export(of_module: Sequence[Decision], of_program: Sequence[Decision]) -> list[Decision]:
    """A program's decisions, with the folds and refusals that only its module shows."""
    folded = [decision for decision in of_module if decision.outcome is Outcome.SYMMETRIC]
    refusals = [decision for decision in of_module if decision.is_refusal]
    decisions = merged(merged(folded, with_origins(of_program, of_module)), refusals)
    order = {decision.name: index for index, decision in enumerate(of_module)}
    return sorted(decisions, key=lambda decision: order.get(decision.name, len(order)))


def with_origins(later: Sequence[Decision], earlier: Sequence[Decision]) -> list[Decision]:
    """The later decisions, with what the earlier stage found each site to be."""
    origins = {decision.name: decision for decision in earlier if not decision.is_flip}
    bounded = [decision for decision in earlier if decision.bounds]

    def with_origin(decision: Decision) -> Decision:
        if origin := origins.get(decision.name):
            pads = _pads_as_written(origin, decision) or decision.pads
            decision = replace(decision, was=origin.was, pads=pads)
        # An op that a proved graph runs is named after the module that has that code.
        inside = [old for old in bounded if f"{old.name}.".startswith(f"{decision.name}.")]
        if inside and not decision.bounds:
            return replace(decision, bounds=inside[0].bounds)
        return decision

    return [decision if decision.is_flip else with_origin(decision) for decision in later]


def _pads_as_written(origin: Decision, later: Decision) -> PadTable | None:
    """The pads as the user wrote them. The later stage saw only how a module respelled them.

    Of the origin's table, this keeps only the entry that fixed sizes have left.
    """
    before, after = origin.padded_op, later.padded_op
    if not (before and after and origin.has_pad and isinstance(origin.pads, PadTable)):
        return None
    if later.pads is NoTable.COMPUTED or origin.kernel != later.kernel:
        return None
    if after.table.is_constant == before.table.is_constant:
        return origin.pads
    axes = []
    for written, settled in zip(before.table.axes, after.table.axes, strict=True):
        alike = {pair for pair in written.values if pair[0] == settled.values[0][0]}
        is_one_entry = len(alike) == 1 and settled.is_constant
        axes.append(written.constant(*alike) if is_one_entry else settled)
    return after.table.with_axes(axes)
