"""What became of each module, and the decisions that say so."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import fx, nn

from ..core.cost import Workload, choose
from ..core.decision import (
    COPIES_IN_MODE,
    Decision,
    NoTable,
    Subject,
    as_run_eagerly,
    on_op,
    on_pad,
    refused,
)
from ..core.ops import PaddedOp
from ..core.refusal import Refusal
from ..graph.finding.leftovers import padding_mode_decision
from ..graph.nodes.leaves import native_plan, planner_of
from ..nn.pad import Pad
from .conversion import conversion_of
from .programs import Program, program_of


class LayerOrigin(NamedTuple):
    was: str
    op: PaddedOp
    uneven: str  # for its decision


@dataclass
class Results:
    """What a `Converter` did to each module."""

    layers: dict[nn.Module, LayerOrigin] = field(default_factory=dict)
    programs: dict[nn.Module, list[Program]] = field(default_factory=dict)  # of likely calls
    refused: dict[nn.Module, Refusal] = field(default_factory=dict)
    # Not proved either, but none of their pads was seen to reach a convolution or pool.
    passed_over: dict[nn.Module, Refusal] = field(default_factory=dict)
    # Proved, and best as they are. The decisions are named from the module.
    kept: dict[nn.Module, list[Decision]] = field(default_factory=dict)
    # On the pads that a module returns for its parent's op.
    returned: dict[nn.Module, list[Decision]] = field(default_factory=dict)
    graphs: dict[str, fx.GraphModule] = field(default_factory=dict)  # by path; not yet rewritten

    def decisions(self, root: nn.Module) -> list[Decision]:
        """Return them in the order of the modules. They are made last, once sizes may be known."""
        of_layers: list[Decision] = []
        of_code: list[Decision] = []
        ops: set[str] = set()  # those that some module's code has decided on
        order: dict[str, int] = {}
        for path, module in root.named_modules():
            order[path] = len(order)
            kind = type(module).__name__
            name = path or kind
            if module in self.layers:
                of_layers.append(_on_layer(name, module, self.layers[module]))
                continue
            if not self._is_in_a_graph(path) and (in_mode := padding_mode_decision(name, module)):
                of_layers.append(in_mode)
            if module in self.refused:
                of_code.append(refused(name, Subject.MODULE, kind, self.refused[module]))
            else:
                own = [each for each in self._on_code(path, module) if each.name not in ops]
                of_code += own
                ops.update(each.name for each in own if each.subject is not Subject.PAD)
        # Where a parent runs a child's op itself, the parent's decision says what happens.
        decisions = of_code + [each for each in of_layers if each.name not in ops]
        return sorted(decisions, key=lambda each: order.get(each.name, 0))

    def _is_in_a_graph(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{outer}.") for outer in self.graphs)

    def _on_code(self, path: str, module: nn.Module) -> list[Decision]:
        conversion, returned = conversion_of(module), self.returned.get(module, [])
        own = self.kept.get(module, [])
        if conversion and module in self.programs:
            proofs = [program.proof for program in self.programs[module]]
            own = decisions_of([program_of(module, proof, conversion) for proof in proofs])
            if conversion.examples:  # specializing has named them in full
                return own + [each.under(path) for each in returned]
        placed = [each.under(path) for each in own + returned]
        return [replace(each, name=each.name or type(module).__name__) for each in placed]


def decisions_of(programs: list[Program]) -> list[Decision]:
    """Join those of several calls, which mostly share their sites. The usual call speaks first."""
    decisions: list[Decision] = []
    for program in programs:
        known = {decision.name for decision in decisions}
        for decision in program.decisions:
            is_known = decision.name in known or (known and decision.pads is NoTable.COMPUTED)
            if not is_known or decision.is_refusal:
                decisions.append(decision)
    return decisions


def _on_layer(name: str, layer: nn.Module, origin: LayerOrigin) -> Decision:
    planner = planner_of(layer)
    if planner is None:  # it is one of torch's classes now
        decision = on_op(name, origin.was, origin.op, native_plan(layer, origin.op))
        copies = padding_mode_decision(name, layer) is not None
        return replace(decision, reason=COPIES_IN_MODE) if copies else decision
    guard, op = planner.guard, planner.op
    if isinstance(layer, Pad):
        return on_pad(name, origin.was, op.table, "no convolution or pool can take it in", guard)
    state = vars(layer)
    inputs, outputs = state.get("in_channels", 1), state.get("out_channels", 1)
    workload = Workload(inputs, outputs, inputs // state.get("groups", 1))
    chosen = choose(op, origin.uneven, workload, guard.sizes if guard else None)
    return as_run_eagerly(on_op(name, origin.was, op, chosen, guard), origin.uneven)
