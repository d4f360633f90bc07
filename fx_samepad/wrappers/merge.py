"""Merging the runs of a probe into graphs that hold at every size.

Runs are compared without their pads, and each pad is filed under the argument that it reaches.
A pad that only some runs make is thus a table with zeros for the others.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import fx, nn

from ..core.expr import Expr, flag, is_symbolic
from ..core.geometry import PadTable
from ..core.periodic import cells, fit
from ..core.sizes import Undecidable, Unprovable
from ..core.spell import spell_pads
from ..graph.dialects import WINDOW_OPS, PadCall, read_call, read_pad
from ..graph.effects import Effects
from ..graph.sizes import FUNCTIONS
from .probe import Run

_MOST_VARIANTS = 32


class Branch(NamedTuple):
    """`if condition:`, where each side is a branch or the index of a variant."""

    condition: str
    then: Any
    otherwise: Any


@dataclass(frozen=True)
class Proof:
    """`choice` picks the variant for a call; it is None where sizes do that."""

    variants: tuple[fx.Graph, ...]
    choice: Branch | int | None
    untraceable: bool
    measures_pads: bool


@dataclass(frozen=True)
class _Ref:
    """A step's index, or an attribute's path."""

    to: Any


class _Outline:
    """One run as its calls without pads, and the pads by the argument that they reach."""

    def __init__(self, module: nn.Module, run: Run) -> None:
        self.region, self.recorder = run
        self.calls: list[Any] = []
        self.pads: dict[tuple[int, int], list[PadCall]] = {}
        self.own_padding: dict[int, tuple[Any, ...]] = {}
        self._module, self._effects = module, Effects(module, run.recorder.graph)
        for node, step in run.recorder.steps.items():
            args, kwargs, call = node.args, node.kwargs, read_call(module, node)
            if call and call.module is None and call.kind != "conv_transpose":
                arguments = {
                    name: call.arguments[name] for name in WINDOW_OPS[node.target].parameters
                }
                if not isinstance(arguments["padding"], str) and (own := call.per_axis("padding")):
                    self.own_padding[step], arguments["padding"] = own, None
                args, kwargs = tuple(arguments.values()), {}
            slots = zip(itertools.repeat(step), itertools.count())
            operands = fx.map_arg((args, kwargs), lambda n: self._operand(n, node, next(slots)))  # noqa: B023
            self.calls.append((node.op, node.target, operands))

    def _operand(self, node: fx.Node, user: fx.Node, slot: tuple[int, int]) -> Any:
        chain = self.pads[slot] = []
        while node.op == "call_function" and (pad := read_pad(self._module, node)):
            if any(self._effects.disturbs(tensor, node, user) for tensor in (pad.input, node)):
                raise Unprovable("it may change a pad's input or result in place")
            if not isinstance(pad.amounts, tuple | list) or _has_node(pad[2:]):
                raise Unprovable("its pads are computed from tensors")
            chain.insert(0, pad)
            node = pad.input
        return _Ref(node.target if node.op == "get_attr" else self.recorder.steps[node])


def _has_node(values: Any) -> bool:
    nodes: list[fx.Node] = []
    fx.map_arg(tuple(values), nodes.append)
    return bool(nodes)


def merge(module: nn.Module, runs: Sequence[Run]) -> Proof:
    groups: list[list[_Outline]] = []
    for outline in (_Outline(module, run) for run in runs):
        group = next((group for group in groups if group[0].calls == outline.calls), None)
        if group is None and len(groups) == _MOST_VARIANTS:
            raise Unprovable("it runs different operations at different sizes")
        if group is None:
            groups.append(group := [])
        group.append(outline)
    cases = [(outline.region, index) for index, group in enumerate(groups) for outline in group]
    variants = tuple(_Builder(group).graph for group in groups)
    untraceable = any(run.recorder.untraceable for run in runs)
    measures_pads = any(run.recorder.measures_pads for run in runs)
    return Proof(variants, _choice(cases), untraceable, measures_pads)


def _choice(cases: list[tuple[Any, int]], asked: frozenset[str] = frozenset()) -> Any:
    variants = {index for _, index in cases}
    if len(variants) == 1:
        return variants.pop()
    flags = (var for region, _ in cases for var in region if var.dim == "flag")
    condition = next(
        (v.owner for v in flags if isinstance(v.owner, str) and v.owner not in asked), None
    )
    if condition is None:
        return None
    sides = [
        [
            case
            for case in cases
            if flag(condition) not in case[0] or case[0][flag(condition)].start == way
        ]
        for way in (1, 0)
    ]
    trees = [_choice(side, asked | {condition}) for side in sides if side]
    if None in trees:
        return None
    return trees[0] if trees[0] == trees[-1] else Branch(condition, *trees)


class _Builder:
    """The graph of runs that differ only in their pads."""

    def __init__(self, group: list[_Outline]) -> None:
        self.graph = fx.Graph()
        self._group = group
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._nodes: list[fx.Node] = []
        self._made: dict[Any, Any] = {}
        for step, (op, target, operands) in enumerate(group[0].calls):
            slots = zip(itertools.repeat(step), itertools.count())
            args, kwargs = fx.node.map_aggregate(operands, lambda v: self._operand(v, slots))  # noqa: B023
            if step in group[0].own_padding:
                position = list(WINDOW_OPS[target].parameters).index("padding")
                args = (*args[:position], self._own_padding(step), *args[position + 1 :])
            self._nodes.append(self.graph.create_node(op, target, args, dict(kwargs)))
        for step, node in enumerate(self._nodes):
            node.meta["samepad_least_rank"] = self._least_rank(step)

    def _least_rank(self, step: int) -> int:
        recorders = [outline.recorder for outline in self._group]
        return min(r.shapes.ranks(list(r.steps)[step]).start for r in recorders)

    def _operand(self, value: Any, slots: Any) -> Any:
        if not isinstance(value, _Ref):
            return self._arithmetic(value)
        is_step = isinstance(value.to, int)
        node = self._nodes[value.to] if is_step else self.graph.get_attr(value.to)
        slot = next(slots)
        chains = [outline.pads[slot] for outline in self._group]
        for layer in _aligned(chains):
            node = self._pad(node, layer)
        return node

    def _pad(self, source: fx.Node, layer: list[PadCall | None]) -> fx.Node:
        made = [pad for pad in layer if pad]
        width = max(len(pad.amounts) for pad in made)
        amounts = [[*(pad.amounts if pad else ()), *[0] * width][:width] for pad in layer]
        axes = tuple(
            self._table([row[i : i + 2] for row in amounts]) for i in range(width - 2, -1, -2)
        )
        table = PadTable(axes, made[0].mode, made[0].fill)
        if (source, table) not in self._made:
            fill = [table.fill] if table.mode == "constant" else []
            args: Any = source, self._spelled(table.axes), table.mode, *fill
            self._made[source, table] = self.graph.call_function(F.pad, args)
        node: fx.Node = self._made[source, table]
        node.meta["via"] = node.meta.get("via", frozenset()) | {
            pad.node.meta["via"] for pad in made
        }
        return node

    def _own_padding(self, step: int) -> list[Any]:
        by_axis = zip(*(outline.own_padding[step] for outline in self._group), strict=True)
        axes = [self._table([(value, value) for value in values]) for values in by_axis]
        return [self._spelled([axis])[0] for axis in axes]

    def _table(self, pairs: Sequence[Sequence[Any]]) -> Any:
        try:
            parts = zip(pairs, self._group, strict=True)
            return fit([cell for pair, outline in parts for cell in cells(pair, outline.region)])
        except Undecidable as why:
            modes = {var.owner for o in self._group for var in o.region if var.dim == "flag"}
            named = sorted(mode for mode in modes if isinstance(mode, str))
            hint = f"; it may depend on {' or '.join(named)}" if named else ""
            raise Unprovable(f"its pad has no table: {why}{hint}") from None

    def _spelled(self, axes: Sequence[Any]) -> list[Any]:
        amounts = spell_pads(axes, lambda var: fx.Proxy(self._arithmetic(var), self._tracer))
        return [side.node if isinstance(side, fx.Proxy) else side for side in amounts]

    def _arithmetic(self, value: Any) -> Any:
        if not is_symbolic(value):
            return value
        if value not in self._made:
            if isinstance(value, Expr):
                node = self.graph.call_function(
                    FUNCTIONS[value.op], tuple(map(self._arithmetic, value.args))
                )
            elif value.dim == "rank":
                node = self.graph.call_method("dim", (self._nodes[value.owner],))
            elif max(value.dim + 1, -value.dim) > max(self._least_rank(value.owner), 2):
                raise Unprovable("it reads an axis that inputs of another rank do not have")
            else:
                node = self.graph.call_method("size", (self._nodes[value.owner], value.dim))
            self._made[value] = node
        return self._made[value]


def _aligned(chains: list[list[PadCall]]) -> list[list[PadCall | None]]:
    """For each pad of the longest chain, its counterpart in every run, if it has one."""
    longest = max(chains, key=len)
    layers: list[list[PadCall | None]] = [[] for _ in longest]
    for chain in map(list, chains):
        for layer, model in zip(layers, longest, strict=True):
            matches = bool(chain) and (chain[0].mode, chain[0].fill) == (model.mode, model.fill)
            layer.append(chain.pop(0) if matches else None)
        if chain:
            raise Unprovable("its pad's mode or fill is not the same at every size")
    return layers
