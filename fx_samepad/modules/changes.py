"""What became of each module, and the report's rows for that."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import fx, nn

from ..core.cost import Workload, choose
from ..core.plan import Task
from ..core.refusal import Refusal
from ..graph.leaves import layout_of, native_plan
from ..graph.leftovers import padding_mode_row
from ..nn.helpers import Pad
from ..report import (
    COPIES_IN_MODE,
    REFUSED,
    Row,
    as_run_eagerly,
    describe_residues,
    pad_row,
    site_row,
)
from .generated import conversion_of


class LayerOrigin(NamedTuple):
    was: str
    task: Task
    uneven: str  # for its row


@dataclass
class Changes:
    layers: dict[nn.Module, LayerOrigin] = field(default_factory=dict)
    refused: dict[nn.Module, Refusal] = field(default_factory=dict)
    # Not proved either, but none of their pads was seen to reach a convolution or pool.
    passed_over: dict[nn.Module, Refusal] = field(default_factory=dict)
    # Proved, and best as they are. The rows are named from the module.
    kept: dict[nn.Module, list[Row]] = field(default_factory=dict)
    returned: dict[nn.Module, list[Row]] = field(default_factory=dict)  # pads, for a parent's op
    graphs: dict[str, fx.GraphModule] = field(default_factory=dict)  # by path; not yet rewritten

    def rows(self, root: nn.Module) -> list[Row]:
        """In the order of the modules. They are written last, once sizes may be known."""
        of_layers: list[Row] = []
        rows: list[Row] = []
        names: set[str] = set()
        order: dict[str, int] = {}
        for path, module in root.named_modules():
            order[path] = len(order)
            name = path or type(module).__name__
            if row := self._padding_mode_row(path, module):
                of_layers.append(replace(row, name=name))
            if module in self.layers:
                of_layers.append(_layer_row(name, module, self.layers[module]))
            elif module in self.refused:
                kind = type(module).__name__
                rows.append(Row(name, "module", kind, REFUSED, reason=str(self.refused[module])))
            else:
                own = [row for row in self._rows_of_code(path, module) if row.name not in names]
                rows += own
                names.update(row.name for row in own if row.op != "pad")
        # Where a parent runs a child's op itself, the parent's row says what happens.
        rows += [row for row in of_layers if row.name not in names]
        return sorted(rows, key=lambda row: order.get(row.name, 0))

    def _padding_mode_row(self, path: str, module: nn.Module) -> Row | None:
        in_a_graph = any(f"{path}.".startswith(f"{outer}.") for outer in self.graphs)
        return None if module in self.layers or in_a_graph else padding_mode_row(path, module)

    def _rows_of_code(self, path: str, module: nn.Module) -> list[Row]:
        conversion = conversion_of(module)
        if conversion and conversion.recipe.examples:  # specializing has named them in full
            return conversion.rows + [replace(r, name=path) for r in self.returned.get(module, [])]
        rows = []
        own = conversion.rows if conversion else self.kept.get(module, [])
        for row in own + self.returned.get(module, []):
            name = ".".join(filter(None, (path, row.name)))
            rows.append(replace(row, name=name or type(module).__name__))
        return rows


def _layer_row(name: str, layer: nn.Module, origin: LayerOrigin) -> Row:
    layout = layout_of(layer)
    if layout is None:  # it is one of torch's classes now
        row = site_row(name, origin.was, origin.task, native_plan(layer, origin.task))
        return replace(row, reason=COPIES_IN_MODE) if padding_mode_row(name, layer) else row
    guard, task = layout.guard, layout.task
    if isinstance(layer, Pad):
        row = pad_row(name, origin.was, task.table, "no convolution or pool can take it in")
    else:
        state = vars(layer)
        inputs, outputs = state.get("in_channels", 1), state.get("out_channels", 1)
        workload = Workload(inputs, outputs, inputs // state.get("groups", 1))
        chosen = choose(task, origin.uneven, workload, guard.sizes if guard else None)
        row = as_run_eagerly(site_row(name, origin.was, task, chosen), origin.uneven)
    return replace(row, holds_for=describe_residues(guard.residues)) if guard else row
