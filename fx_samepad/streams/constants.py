"""The values that no cell of the input feeds, such as a weight norm. Each is computed once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..chunks.cpu import laid_out_for_short_inputs
from ..graph.nodes.calls import run_node
from .flow import Flow

Values = dict[fx.Node, Any]


class Constants:
    """Computes the constants: those of the weights once for all, and those of conditions."""

    def __init__(self, flow: Flow, conditions: Sequence[Tensor]) -> None:
        self._flow, inputs = flow, flow.captured.inputs
        self._conditions = {  # each with its place among the conditions
            node: place
            for node, value in inputs.items()
            for place, condition in enumerate(conditions)
            if value is condition
        }
        self._conditioned = set(self._conditions)
        for node in flow.constants:
            if not self._conditioned.isdisjoint(node.all_input_nodes):
                self._conditioned.add(node)
        tensors = [x for node, x in inputs.items() if node not in self._conditions]
        self._weights = [x.detach() for x in tensors if isinstance(x, Tensor)]
        self._counted = [weight for weight in self._weights if not weight.is_inference()]
        self._versions: list[int] | None = None
        self._sums: list[Any] = []
        self._of_weights: Values = {}

    def of_weights(self, by_checksum: bool = False) -> Values:
        """Copies of the weights, and what follows from them. They are made anew after a write.

        torch counts no write through `.data` or in inference mode. `by_checksum` finds those too.
        """
        versions = [weight._version for weight in self._counted]
        if versions != self._versions or (by_checksum and self._checksums() != self._sums):
            with torch.inference_mode(False):
                values = self._given()
                self._run([x for x in self._flow.constants if x not in self._conditioned], values)
                self._lay_out(values)
            self._of_weights = self._only_needed(values)
            self._versions, self._sums = versions, self._checksums()
        return self._of_weights

    def _checksums(self) -> list[Any]:
        """A checksum of each weight, as text, so that a NaN equals itself."""
        return [str(weight.sum().item()) for weight in self._weights if not weight.is_meta]

    def _only_needed(self, values: Values) -> Values:
        """The values that some op reads. A weight norm's operands would double the memory."""
        readers = [*self._conditioned, *(cut.op for cut in self._flow.cuts.values())]
        needed = {x for reader in readers for x in (reader, *reader.all_input_nodes)}
        return {node: value for node, value in values.items() if node in needed}

    def with_conditions(self, of_weights: Values, conditions: Sequence[Tensor]) -> Values:
        values = of_weights | {node: conditions[place] for node, place in self._conditions.items()}
        self._run([x for x in self._flow.constants if x in self._conditioned], values)
        return values

    def _given(self) -> Values:
        """The weights, each number, and a stand-in for the type of each tensor that flows."""
        flow, formulas = self._flow, self._flow.captured.formulas
        values = {x: v for x, v in flow.captured.inputs.items() if x not in self._conditions}
        values = {x: v.detach().clone() if isinstance(v, Tensor) else v for x, v in values.items()}
        values |= {x: flow.lengths.with_ones(formulas.numbers[x]) for x in flow.endless.numbers}
        for node in flow.endless.tensors.keys() - set(flow.constants):
            meta = formulas.tensors[node]
            values[node] = meta._replace(shape=flow.lengths.with_ones(meta.shape)).stand_in()
        return values

    def _lay_out(self, values: Values) -> None:
        for cut in self._flow.cuts.values():
            weight = cut.arguments.get("weight")
            if cut.window and weight in values and len(weight.users) == 1:
                x = self._flow.endless.tensors[cut.window.input]
                values[weight] = laid_out_for_short_inputs(cut.window, x, values[weight])

    def _run(self, nodes: Iterable[fx.Node], values: Values) -> None:
        captured = self._flow.captured
        for node in (node for node in nodes if node.op != "placeholder"):
            own = {operand: values[operand] for operand in node.all_input_nodes}
            if overwritten := captured.writes.functionalized.get(node):
                own[overwritten] = own[overwritten].clone()
            values[node] = run_node(captured.gm, node, own.__getitem__)
