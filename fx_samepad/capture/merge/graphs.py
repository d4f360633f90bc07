"""Merging the runs of one call into a graph that holds at every size.

Runs are compared without their pads, and each pad is filed under the argument that it reaches.
A pad that only some runs make is thus a table with zeros for the others:

    n even:  conv(pad(x, [0, 1]))
    n odd:   conv(x)                ->   conv(pad(x, [0, 1 - n % 2]))
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.node import Target

from ...core.expr import Expr, Size, Var, is_symbolic
from ...core.geometry import AxisPad
from ...core.periodic import cells, fit
from ...core.refusal import Location, Refused
from ...core.sizes import Region, Undecidable, Unprovable, at_least
from ...core.spell import spell_pads
from ...graph.nodes.dialects import (
    LEAST_RANK,
    SIZE_CHECK,
    UNTABLED,
    WINDOW_OPS,
    PadCall,
    read_call,
    read_pad,
)
from ...graph.nodes.effects import Effects
from ...graph.sizes.arithmetic import FUNCTIONS, PORTABLE
from .. import refusals
from ..paths.runner import Run
from ..symbolic.pad_usage import LOCATION
from ..symbolic.recorder import switch
from .size_checks import SizeCheck, size_checks

_MOST_CELLS = 8192
_IN_PADS = (*PORTABLE, "neg", "abs", "max", "min")
_IN_CHECKS = (*_IN_PADS, *"truediv ceil floor pow and_ or_ rshift lshift gt lt ge le eq ne".split())


class Merged(NamedTuple):
    graph: fx.Graph
    widest_pad: int  # on one side, among the axes that have a table


class _Slot(NamedTuple):
    """Which tensor operand of which step."""

    step: int
    position: int


@dataclass(frozen=True)
class _Ref:
    """A step's index, or an attribute's path."""

    to: int | str


class _OpenAxis(NamedTuple):
    """An axis whose pads have no table, and stay as the code computes them."""

    left: Size
    right: Size
    reason: str


class _Call(NamedTuple):
    op: str
    target: Target
    operands: Any  # args and kwargs, with a `_Ref` for each tensor


class _UnpaddedRun:
    """One run as its calls without pads, and the pads by the operand that they reach."""

    def __init__(self, module: nn.Module, run: Run, region: Region) -> None:
        self.region, recorder = region, run.recorder
        self.calls: list[_Call] = []
        self.pads: dict[_Slot, list[PadCall]] = {}
        self.own_padding: dict[int, tuple[Size, ...]] = {}
        self.least_ranks = [recorder.shapes.ranks(node).start for node in recorder.steps]
        self._module, self._steps = module, recorder.steps
        self._effects = Effects(module, recorder.graph)
        for node, step in recorder.steps.items():
            self._add(node, step)

    def _add(self, node: fx.Node, step: int) -> None:
        args, kwargs, call = node.args, node.kwargs, read_call(self._module, node)
        if call and call.module is None and not call.kind.is_transposed:
            # A function's own padding may vary with the size, as a pad does.
            arguments = {name: call.arguments[name] for name in WINDOW_OPS[node.target].parameters}
            own = call.per_axis("padding")
            if own and not isinstance(arguments["padding"], str):
                self.own_padding[step], arguments["padding"] = own, None
            args, kwargs = tuple(arguments.values()), {}
        slots = _slots(step)
        operands = fx.map_arg((args, kwargs), lambda n: self._operand(n, node, next(slots)))
        self.calls.append(_Call(node.op, node.target, operands))

    def _operand(self, node: fx.Node, user: fx.Node, slot: _Slot) -> Any:
        chain = self.pads[slot] = []
        while node.op == "call_function" and (pad := read_pad(self._module, node)):
            if any(self._effects.disturbs(tensor, node, user) for tensor in (pad.input, node)):
                raise Refused(refusals.PAD_IS_WRITTEN.at(_location(pad)))
            if self._effects.changes_mode(node, user):
                raise Refused(refusals.SWITCH_BEHIND_PAD.at(_location(pad)))
            if not isinstance(pad.amounts, tuple | list) or node.all_input_nodes != [pad.input]:
                raise Refused(refusals.PAD_FROM_TENSORS.at(_location(pad)))
            if is_symbolic(pad.fill):
                raise Refused(refusals.COMPUTED_FILL.at(_location(pad)))
            chain.insert(0, pad)
            node = pad.input
        return _Ref(self._steps.get(node, str(node.target)))


def _location(pad: PadCall) -> Location | None:
    return pad.node.meta.get(LOCATION)


def _slots(step: int) -> Iterator[_Slot]:
    return (_Slot(step, position) for position in itertools.count())


def merge(
    module: nn.Module,
    runs: Sequence[Run],
    least: Mapping[Var, int] | None = None,
    open_axes: bool = False,
) -> Merged:
    """Merge for the sizes from `least` on. With `open_axes`, an axis may do without a table."""
    accepted: list[_UnpaddedRun] = []
    rejected: list[Run] = []
    for run in runs:
        region = at_least(run.region, least or {})
        if region is None and run is runs[0]:  # the paths that had no run rest on this one
            raise Refused(refusals.OPS_VARY)
        if region is not None and run.error is not None:
            rejected.append(run)
        elif region is not None:
            accepted.append(_UnpaddedRun(module, run, region))
            if accepted[-1].calls != accepted[0].calls:
                raise Refused(refusals.OPS_VARY)
    builder = _GraphBuilder(accepted, open_axes)
    for pad in filter(Effects(module, builder.graph).is_handed_on, builder.skipped_pads):
        raise Refused(refusals.SKIPS_PAD.at(pad.meta.get(LOCATION)))
    checks = size_checks(rejected, [run.region for run in accepted])
    builder.add_checks(checks, type(module).__name__)
    return Merged(builder.graph, builder.widest_pad)


class _GraphBuilder:
    """The graph of runs that differ only in their pads."""

    def __init__(self, group: list[_UnpaddedRun], open_axes: bool) -> None:
        self.graph = fx.Graph()
        self.widest_pad = 0
        self.skipped_pads: list[fx.Node] = []  # at some sizes the code uses their input itself
        self._group, self._open_axes = group, open_axes
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._nodes: list[fx.Node] = []
        self._made: dict[object, fx.Node] = {}
        for step, call in enumerate(group[0].calls):
            self._add(step, call)

    def _add(self, step: int, call: _Call) -> None:
        if call.target is switch:
            self._made = {}  # a pad that was made in one mode does not serve another
        slots = _slots(step)
        args, kwargs = fx.node.map_aggregate(call.operands, lambda v: self._operand(v, slots))
        if step in self._group[0].own_padding:
            position = list(WINDOW_OPS[call.target].parameters).index("padding")
            args = (*args[:position], self._own_padding(step), *args[position + 1 :])
        node = self.graph.create_node(call.op, call.target, args, dict(kwargs))
        node.meta[LEAST_RANK] = min(run.least_ranks[step] for run in self._group)
        self._nodes.append(node)

    def _operand(self, value: object, slots: Iterator[_Slot]) -> Any:
        if not isinstance(value, _Ref):
            return self._arithmetic(value)
        node = self._nodes[value.to] if isinstance(value.to, int) else self.graph.get_attr(value.to)
        slot = next(slots)
        chains = [run.pads[slot] for run in self._group]
        for layer in _aligned(chains):
            node = self._pad(node, layer)
        if any(chains) and not all(chains):
            self.skipped_pads.append(node)
        return node

    def add_checks(self, size_checks: Sequence[SizeCheck], class_name: str) -> None:
        """Add the assertions last, so that other nodes keep the names that stored models use."""
        last_argument = len(self.graph.find_nodes(op="placeholder")) - 1
        followers = [node.next for node in self._nodes]
        for check in size_checks:
            self._made = {}  # what is made so far may lie behind the check
            with self.graph.inserting_before(followers[max(check.last_step, last_argument)]):
                ways_out = (self._compared(way, check.location) for way in check.ways_out)
                passes = functools.reduce(self._either, ways_out)
                complaint = f"{class_name} rejects this input: {check.complaint}"
                self.graph.call_function(torch._assert, (passes, complaint)).meta[SIZE_CHECK] = True

    def _compared(self, comparison: Expr, location: Location | None) -> fx.Node:
        operands = tuple(_traceable(side, in_check=True) for side in comparison.args)
        if None in operands:
            raise Refused(refusals.UNTRACEABLE_CHECK.at(location))
        return self._compute(Expr(comparison.op, operands))

    def _either(self, first: fx.Node, second: fx.Node) -> fx.Node:
        return self.graph.call_function(operator.or_, (first, second))

    def _pad(self, tensor: fx.Node, layer: list[PadCall | None]) -> fx.Node:
        """One pad that stands for `layer`, which holds that of each run."""
        made = [pad for pad in layer if pad]
        width = max(len(pad.amounts) for pad in made)
        rows = []
        for pad in layer:
            amounts = list(pad.amounts) if pad else []
            rows.append(amounts + [0] * (width - len(amounts)))
        starts = range(width - 2, -1, -2)  # `F.pad` has the last axis first
        try:
            axes = tuple(self._axis([row[start : start + 2] for row in rows]) for start in starts)
        except Refused as why:
            raise Refused(why.refusal.at(self._least_reached(made))) from None
        mode, fill = made[0].mode, made[0].fill
        key = tensor, axes, mode, fill
        if key not in self._made:
            amounts = [side for axis in reversed(axes) for side in self._sides(axis)]
            args: Any = tensor, amounts, mode, *([fill] if mode == "constant" else [])
            self._made[key] = self.graph.call_function(F.pad, args)
            self._made[key].meta[LOCATION] = _location(made[0])
            for axis in axes:
                if isinstance(axis, _OpenAxis):
                    self._made[key].meta[UNTABLED] = axis.reason
        return self._made[key]

    def _least_reached(self, pads: Sequence[PadCall]) -> Location | None:
        """Of several lines that pad, the one behind a condition is the likeliest culprit."""
        chains = [chain for run in self._group for chain in run.pads.values()]
        reached = Counter(_location(pad) for chain in chains for pad in chain)
        return min(map(_location, pads), key=reached.__getitem__)

    def _axis(self, pairs: Sequence[Sequence[Size]]) -> AxisPad | _OpenAxis:
        try:
            table = self._table(pairs)
        except Unprovable as why:
            left, right = (_traceable(side) for side in pairs[0])
            is_one_formula = all(pair == pairs[0] for pair in pairs)
            if not (self._open_axes and is_one_formula) or left is None or right is None:
                raise
            return _OpenAxis(left, right, str(why))
        self.widest_pad = max(self.widest_pad, *map(max, table.values))
        return table

    def _sides(self, axis: AxisPad | _OpenAxis) -> list[Size]:
        if isinstance(axis, _OpenAxis):
            return [self._arithmetic(axis.left), self._arithmetic(axis.right)]
        return self._spelled([axis])

    def _own_padding(self, step: int) -> list[Size]:
        padding = []
        for by_run in zip(*(run.own_padding[step] for run in self._group), strict=True):
            left, _right = self._spelled([self._table([(cells, cells) for cells in by_run])])
            padding.append(left)
        return padding

    def _table(self, pairs: Sequence[Sequence[Size]]) -> AxisPad:
        try:
            parts = []
            for pair, run in zip(pairs, self._group, strict=True):
                parts += cells(pair, run.region)
                if len(parts) > _MOST_CELLS:
                    raise Refused(refusals.TOO_MANY_PATHS)
            return cast(AxisPad, fit(parts))
        except Undecidable as why:
            raise Refused(refusals.no_table(why)) from None

    def _spelled(self, axes: Sequence[AxisPad]) -> list[Size]:
        amounts = spell_pads(axes, lambda var: fx.Proxy(self._arithmetic(var), self._tracer))
        return [side.node if isinstance(side, fx.Proxy) else side for side in amounts]

    def _arithmetic(self, value: Any) -> Any:
        if is_symbolic(value) and value not in self._made:
            self._made[value] = self._compute(value)
        return self._made[value] if is_symbolic(value) else value

    def _compute(self, value: Expr | Var) -> fx.Node:
        if isinstance(value, Expr):
            operands = tuple(map(self._arithmetic, value.args))
            return self.graph.call_function(FUNCTIONS[value.op], operands)
        owner = self._nodes[value.owner]
        if value.dim == "value":
            return owner
        if isinstance(value.dim, str):
            return self.graph.call_method("dim", (owner,))
        needed_rank = max(value.dim + 1, -value.dim)
        if needed_rank > max(owner.meta[LEAST_RANK], 2):
            raise Refused(refusals.MISSING_AXIS)
        return self.graph.call_method("size", (owner, value.dim))


def _traceable(value: Size, in_check: bool = False) -> Size:
    """The same arithmetic in a form that every tracer keeps; None if there is none."""
    if not isinstance(value, Expr):
        is_size = isinstance(value, Var) and isinstance(value.dim, int)
        is_checkable = in_check and isinstance(value, Var | float)
        return value if is_size or is_checkable or type(value) is int else None
    operands = tuple(_traceable(operand, in_check) for operand in value.args)
    if None in operands or value.op not in (_IN_CHECKS if in_check else _IN_PADS):
        return None
    if value.op not in ("max", "min"):
        return Expr(value.op, operands)
    total, gap = Expr("add", operands), Expr("abs", (Expr("sub", operands),))
    return (total + gap if value.op == "max" else total - gap) // 2


def _aligned(chains: list[list[PadCall]]) -> list[list[PadCall | None]]:
    """For each pad of the longest chain, its counterpart in every run, if it has one."""
    longest = max(chains, key=len)
    # Any pads that fill alike will do, but those on as many axes make the smaller tables.
    for likeness in (_fill_and_width, _fill):
        rows = [_counterparts(chain, longest, likeness) for chain in chains]
        if all(
            sum(pad is not None for pad in row) == len(chain)
            for row, chain in zip(rows, chains, strict=True)
        ):
            return [list(layer) for layer in zip(*rows, strict=True)]
    raise Refused(refusals.FILL_VARIES.at(_location(longest[0])))


def _counterparts(
    chain: list[PadCall], models: list[PadCall], likeness: Callable[[PadCall], object]
) -> list[PadCall | None]:
    remaining = list(chain)
    row: list[PadCall | None] = []
    for model in models:
        matches = bool(remaining) and likeness(remaining[0]) == likeness(model)
        row.append(remaining.pop(0) if matches else None)
    return row


def _fill(pad: PadCall) -> object:
    return pad.mode, pad.fill


def _fill_and_width(pad: PadCall) -> object:
    return pad.mode, pad.fill, len(pad.amounts)
