"""The finder: each op with the pads in front of it, and each pad that no op can take in."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx, nn

from ..copies import has_hooks, is_observed
from ..core.expr import Expr, is_symbolic
from ..core.geometry import AxisPad, PadTable, Window, table_for
from ..core.periodic import cells, fit
from ..core.plan import Plan, Task, plan, task_for, without_ceil_mode
from ..core.sizes import Unprovable
from ..report import REFUSED, Row
from .dialects import FIXED, Call, PadCall, op_name, read_call, read_pad, site_name
from .effects import Effects
from .guarded import RecordedSizes
from .shapes import Shapes
from .sizes import PORTABLE, Sizes, is_size_arithmetic
from .transposed import Fold, find_fold


@dataclass(frozen=True)
class Site:
    """An op whose `task` holds its own padding and that of `pads`, which begin at `source`."""

    call: Call
    source: fx.Node
    pads: tuple[PadCall, ...]
    task: Task
    was: str
    kernel_known: bool

    def settings(self, chosen: Plan) -> dict[str, Any]:
        """The op's arguments under a plan."""
        arguments = self.call.arguments
        settings: dict[str, Any] = {"padding": chosen.inner}
        if "ceil_mode" in arguments:
            settings["ceil_mode"] = chosen.ceil_mode
        if "count_include_pad" in arguments and (self.pads or any(chosen.inner)):
            settings["count_include_pad"] = True
        if "padding_mode" in arguments and (self.pads or not chosen.outer.is_empty):
            settings["padding_mode"] = "zeros"
        return settings


@dataclass(frozen=True)
class LoosePad:
    """A pad that stays. `awkward` says that it is spelled in a way that exporters get wrong."""

    pad: PadCall
    table: PadTable
    reason: str
    awkward: bool


@dataclass
class Findings:
    shapes: Shapes
    sites: list[Site] = field(default_factory=list)
    loose: list[LoosePad] = field(default_factory=list)
    folds: list[Fold] = field(default_factory=list)
    refusals: dict[fx.Node, Row] = field(default_factory=dict)


class _Stays(Exception):
    """The op cannot take this pad in. The message says why."""


def find(
    root: nn.Module,
    graph: fx.Graph,
    *,
    guarded: bool = False,
    every_op: bool = False,
    closed: Collection[fx.Node] = (),
) -> Findings:
    """`guarded` says that the sizes recorded on the nodes hold for every input.

    With `every_op`, an op with plain padding is a site too. No `closed` op takes a pad in.
    """
    return _Finder(root, graph, guarded, every_op, closed).run()


class _Finder:
    def __init__(
        self, root: nn.Module, graph: fx.Graph, guarded: bool, every_op: bool, closed: Any
    ) -> None:
        self._root, self._graph, self._every_op, self._closed = root, graph, every_op, closed
        self._shapes, self._effects = Shapes(root, graph), Effects(root, graph)
        self._recorded = RecordedSizes(self._shapes) if guarded else None
        self._calls = Counter(node.target for node in graph.nodes if node.op == "call_module")
        self._found = Findings(self._shapes)
        self._reasons: dict[fx.Node, str] = {}

    def run(self) -> Findings:
        sizes = self._recorded or Sizes(self._shapes)
        for node in self._graph.nodes:
            call = read_call(self._root, node)
            if call and call.kind == "conv_transpose":
                free = not (self._is_hooked(call) or node in self._closed or FIXED in node.meta)
                if free and (fold := find_fold(call, sizes)) and not self._relies_on_copy(fold):
                    self._found.folds.append(fold)
            elif call:
                self._find_site(call, sizes.windows(call))
        taken = {pad.node for site in self._found.sites for pad in site.pads}
        crops = {node for fold in self._found.folds for node in fold.crops}
        taken |= crops
        # A pad that an op takes in still stands for its other users.
        served = {site.call.node for site in self._found.sites if site.pads}
        for node in reversed(self._graph.nodes):
            others = node.users.keys() - served - taken
            if node in taken and node not in crops and not all(map(is_size_arithmetic, others)):
                taken.remove(node)
        for node in self._graph.nodes:
            pad = read_pad(self._root, node)
            if pad and pad.amounts and (node in self._reasons or node not in taken):
                self._find_loose(pad)
        return self._found

    def _relies_on_copy(self, fold: Fold) -> bool:
        """These ops copy a crop but alias a whole output, which a later write would show."""
        crop = fold.crops[-1]
        copied = any(op_name(user) in ("contiguous", "reshape", "flatten") for user in crop.users)
        return copied and len(crop.users) > 1 and self._effects.disturbs(crop, crop, crop)

    def _find_site(self, call: Call, windows: tuple[Window, ...] | None) -> None:
        chain: list[PadCall] = []
        while pad := read_pad(self._root, chain[-1].input if chain else call.input):
            chain.append(pad)
        padding = call.arguments["padding"]
        varies = any(isinstance(n, fx.Node) for n in call.per_axis("padding") or ())
        unresolved = varies or isinstance(padding, str)
        for count in range(len(chain), -1, -1):
            if count and not chain[count - 1].amounts:
                continue
            try:
                if count or unresolved or self._every_op:
                    self._found.sites.append(self._site(call, windows, chain[:count]))
                return
            except (_Stays, Unprovable) as why:
                if count:
                    self._reasons[chain[count - 1].node] = str(why)
                elif unresolved:
                    was = _describe(call, (), varies)
                    row = Row(site_name(call.node), call.op, was, REFUSED, reason=str(why))
                    self._found.refusals[call.node] = row

    def _site(self, call: Call, windows: Any, pads: Sequence[PadCall]) -> Site:
        source = pads[-1].input if pads else call.input
        sizes = Sizes(self._shapes, source)
        own = self._own_table(call, windows, sizes, source)
        known = windows is not None
        # With an unknown kernel, treat every cell as read: then only equal pads are equal.
        windows = windows or (Window(1, 1),) * call.rank
        if pads:
            self._check_movable(call, pads, own)
        table = PadTable.of_pairs([(0, 0)] * call.rank)
        for pad in reversed(pads):
            step = self._table(pad, sizes, source, windows).on_last(call.rank)
            if step is None:
                raise _Stays("it pads the batch or the channels")
            table = _joined(table, step)
        task = task_for(call.kind, windows, _joined(table, own))  # type: ignore[arg-type]
        if own.mode != "constant" and not own.is_empty:
            task = replace(task, fold="whole")
        if call.arguments.get("ceil_mode"):
            own_cells = [axis.values[0][0] for axis in own.axes]
            grown = without_ceil_mode(task, own_cells) if known and own.is_constant else None
            if grown is None:
                raise _Stays("ceil_mode would treat its cells differently")
            task = replace(task, table=grown)
        self._check_worthwhile(call, pads, task)
        varies = not all(self._is_literal(pad.amounts) for pad in pads) or not own.is_constant
        return Site(call, source, tuple(pads), task, _describe(call, pads, varies), known)

    def _own_table(self, call: Call, windows: Any, sizes: Sizes, source: fx.Node) -> PadTable:
        padding, mode = call.arguments["padding"], call.arguments.get("padding_mode", "zeros")
        if padding == "valid":
            table = PadTable.of_pairs([(0, 0)] * call.rank)
        elif isinstance(padding, str):
            if windows is None:
                raise _Stays("the size of its kernel is not known")
            if padding != "same" or any(window.stride > 1 for window in windows):
                raise _Stays(f"torch itself rejects padding={padding!r} here")
            table = table_for("same_fixed", windows)
        else:
            amounts = [n for n in reversed(call.per_axis("padding") or [None]) for _ in range(2)]
            table = self._table(PadCall(call.node, source, amounts, "", 0), sizes, source, windows)
        counted = call.arguments.get("count_include_pad", True) is True
        if not (counted or call.arguments.get("divisor_override") or table.is_empty):
            raise _Stays("the average leaves the op's own padding out")
        fill = -math.inf if call.kind == "max_pool" else 0.0
        return PadTable(table.axes, "constant" if mode == "zeros" else mode, fill)

    def _table(self, pad: PadCall, sizes: Sizes, source: fx.Node, windows: Any = None) -> PadTable:
        if not isinstance(pad.amounts, tuple | list) or len(pad.amounts) % 2:
            raise Unprovable("its amounts are not a list of numbers")
        if not isinstance(pad.mode, str) or not isinstance(pad.fill, int | float):
            raise _Stays("its fill is computed")
        axes: list[AxisPad] = []
        for dim in range(-len(pad.amounts) // 2, 0):
            pair = pad.amounts[-2 * dim - 2 : -2 * dim]
            stride = windows[dim].stride if windows and -dim <= len(windows) else 1
            axes.append(self._axis(pair, sizes, source, dim, stride))
        return PadTable(tuple(axes), pad.mode, pad.fill if pad.mode == "constant" else 0.0)

    def _axis(self, pair: Any, sizes: Sizes, source: fx.Node, dim: int, stride: int) -> Any:
        try:
            axis = fit(cells([sizes.value(side) for side in pair]))
            if self._recorded is None or all(var.owner is None for var in axis.sources):
                return axis
        except Unprovable:
            if self._recorded is None:
                raise
        amounts = [self._recorded.value(side) for side in pair]
        return self._recorded.by_own_size(amounts, source, dim, stride)

    def _check_movable(self, call: Call, pads: Sequence[PadCall], own: PadTable) -> None:
        if self._is_hooked(call):
            raise _Stays("a hook on the op relies on it")
        if call.node in self._closed:
            raise _Stays("other code may call the op without it")
        if own.mode != "constant" and not own.is_empty:
            raise _Stays("the op pads in a mode of its own")
        values_only = all(
            user.target is operator.getitem and (user.args[1] == 0 or not user.users)
            for user in call.node.users
        )
        if call.arguments.get("return_indices") and not values_only:
            raise _Stays("the pool's indices count its cells")
        for pad in pads:
            if FIXED in pad.node.meta:
                raise _Stays("it crosses the border of a module whose call is preserved")
            if any(self._effects.disturbs(t, pad.node, call.node) for t in (pad.input, pad.node)):
                raise _Stays("its input or its result may be changed in place")

    def _check_worthwhile(self, call: Call, pads: Sequence[PadCall], task: Task) -> None:
        if plan(task).outer.is_empty:
            return
        if call.module is not None and is_observed(call.module):
            raise _Stays("a hook on it would see a padded input")
        path = {call.node, *(pad.node for pad in pads)}
        for user in (user for pad in pads for user in pad.node.users if user not in path):
            if not is_size_arithmetic(user) and not read_call(self._root, user):
                raise _Stays("it has another user")

    def _is_hooked(self, call: Call) -> bool:
        """Whether hooks bind a module to the input and the padding that it has."""
        if call.module is None:
            return False
        shared = self._calls[call.node.target] > 1 or is_pinned(call.node.target, self._calls)
        return is_observed(call.module) or (shared and has_hooks(call.module))

    def _find_loose(self, pad: PadCall) -> None:
        reason = self._reasons.get(pad.node, "")
        sizes = Sizes(self._shapes, pad.input)
        try:
            table = self._table(pad, sizes, pad.input)
        except _Stays:
            return
        except Unprovable as why:
            if reason:
                row = Row(site_name(pad.node), "pad", "computed pad", REFUSED, reason=str(why))
                self._found.refusals[pad.node] = row
            return
        computed = not self._is_literal(pad.amounts)
        portable = all(_is_portable(sizes.value(side), set()) for side in pad.amounts)
        awkward = computed and (table.is_constant or not portable)
        if reason or computed:
            self._found.loose.append(LoosePad(pad, table, reason, awkward))

    @staticmethod
    def _is_literal(amounts: Any) -> bool:
        return not any(isinstance(side, fx.Node) or is_symbolic(side) for side in amounts)


def is_pinned(path: Any, called: Collection[Any]) -> bool:
    """Whether a leaf that holds the module at `path` could call it too."""
    parts = path.split(".")
    return any(".".join(parts[:end]) in called for end in range(1, len(parts)))


def _joined(first: PadTable, second: PadTable) -> PadTable:
    table = first.then(second)
    if table is None:
        raise _Stays("it does not add up with the padding after it")
    return table


def _is_portable(value: Any, seen: set[int]) -> bool:
    if not isinstance(value, Expr) or id(value) in seen:
        return not isinstance(value, float)
    seen.add(id(value))
    return value.op in PORTABLE and all(_is_portable(part, seen) for part in value.args)


def _describe(call: Call, pads: Sequence[PadCall], varies: bool) -> str:
    padding = call.arguments["padding"]
    parts = ["computed pad" if varies else "pad"] if pads or varies else []
    parts += [repr(padding)] if isinstance(padding, str) else []
    return call.node.meta.get("samepad_was") or " + ".join(parts)
