"""Planning at run time: the plan that one padded op takes for each input that it meets."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor, fx

from ..core.cost import Workload, choose, sizes_by_axis
from ..core.eager import EagerCall, choose_eagerly
from ..core.expr import Size, Var, rank_of, size_of
from ..core.geometry import PadTable, Pair, Window, table_for
from ..core.kinds import Kind
from ..core.ops import Folding, PaddedOp, padded_op
from ..core.periodic import Periodic
from ..core.plan import make_plan
from ..core.specialize import RemainderGuard, Residue
from ..errors import GuardFailed
from .arguments import Extended, Geometry
from .dynamo import constant_result, keep_every_guard
from .flat_plan import FlatPlan, SizedPlan, amounts_for, flatten
from .state import is_eager

# An axis of a stored table: the dims that it follows, their periods, and its pairs.
StoredAxis = tuple[tuple[int | str, ...], tuple[int, ...], tuple[Pair, ...]]

_MOST_PLANS = 256


def measure(x: Tensor | fx.Proxy, var: Var) -> Size:
    return x.dim() if var.dim == "rank" else x.size(int(var.dim))


class Planner:
    """Gives an eager call the cheapest plan for its size, and any other the `portable` one."""

    def __init__(self, op: PaddedOp, uneven: str, guard: RemainderGuard | None = None) -> None:
        self.op, self.uneven, self.guard = op, uneven, guard
        self.portable = _portable(op, guard)
        self._plans: dict[object, SizedPlan] = {}

    def plan_for(self, x: Tensor, weight: Tensor | None = None) -> FlatPlan:
        if not is_eager(x) or isinstance(weight, fx.Proxy):
            keep_every_guard()
            return self.portable
        key = _key(x, weight)
        sized = self._plans.get(key)
        if sized is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._cheapest(x, weight)
            sized = self._plans[key] = SizedPlan(plan, amounts_for(x, plan))
        return sized.plan

    def cached_plan(self, x: Tensor, weight: Tensor) -> SizedPlan | None:
        """The plan that an earlier eager call got, if one was like this call."""
        return self._plans.get(_key(x, weight)) if is_eager(x) else None

    def _cheapest(self, x: Tensor, weight: Tensor | None) -> FlatPlan:
        op, size = self.op, functools.partial(measure, x)
        rank = len(op.windows)
        if x.dim() < rank:
            return self.portable._replace(pads=(), required=())  # the op words the complaint
        if self.guard is not None and self.guard.mismatch(size):
            raise GuardFailed(f"{self.guard.complaint}. Its input has shape {tuple(x.shape)}.")
        sizes = tuple(x.shape[-rank:])
        workload = Workload(sizes=sizes)
        if weight is not None and x.dim() > rank:
            workload = Workload(x.size(-rank - 1), weight.shape[0], weight.shape[1], sizes)
        table = op.table.at({var: size(var) for var, _ in op.table.cycles})
        trains, known = torch.is_grad_enabled(), sizes_by_axis(sizes)
        op = replace(op, table=table, may_train_on_gpu=trains and not x.is_cpu)
        if self.uneven != "auto":
            return flatten(op.windows, choose(op, self.uneven, workload, known))
        batch = len(x) if x.dim() == rank + 2 else 1
        call = EagerCall(x.is_cpu, x.nbytes, batch, trains)
        return flatten(op.windows, choose_eagerly(op, workload, known, call))

    def __reduce__(self) -> tuple[object, ...]:
        op, table, guard = self.op, self.op.table, self.guard
        windows = [tuple(window) for window in op.windows]
        axes = tuple(
            (tuple(var.dim for var in axis.variables), axis.periods, axis.values)
            for axis in table.axes
        )
        residues, complaint = [], ""
        if guard is not None:
            residues = [(size.dim, period, left) for size, period, left in guard.residues]
            complaint = guard.complaint
        fields = op.kind.function, windows, op.fold, op.clips
        return revive, (*fields, axes, table.mode, table.fill, self.uneven, residues, complaint)


def _key(x: Tensor, weight: Tensor | None) -> tuple[object, ...]:
    """All that the choice of an eager plan depends on."""
    kernels = None if weight is None else weight.shape
    return x.shape, x.dtype, x.is_cpu, kernels, torch.is_grad_enabled()


def revive(
    kind: str,
    windows: list[tuple[int, int, int]],
    fold: Folding,
    clips: bool,
    axes: tuple[StoredAxis, ...],
    mode: str,
    fill: float,
    uneven: str,
    residues: list[tuple[int | str, int, int]],
    complaint: str,
) -> Planner:
    """Rebuild a pickled planner. Stored models name this function: keep its path and arguments."""

    def own(dim: int | str) -> Var:
        return rank_of(None) if dim == "rank" else size_of(None, int(dim))

    pads = tuple(Periodic(tuple(map(own, dims)), periods, pairs) for dims, periods, pairs in axes)
    table = PadTable(pads, mode, fill)
    op = PaddedOp(Kind.named(kind), tuple(Window(*w) for w in windows), table, fold, clips)
    kept = tuple(Residue(own(dim), period, left) for dim, period, left in residues)
    return Planner(op, uneven, RemainderGuard(kept, complaint) if kept else None)


class Custom(str):
    """The `padding` of a converted layer whose pads follow no convention.

    It equals "custom" and carries the pads, so that a layer built with it pads the same way.
    """

    planner: Planner

    def __new__(cls, planner: Planner) -> Custom:
        padding = super().__new__(cls, "custom")
        padding.planner = planner
        return padding

    def __reduce__(self) -> tuple[object, ...]:
        return Custom, (self.planner,)

    def with_geometry(self, kind: Kind, geometry: Geometry, uneven: str) -> Planner:
        """The same pads in front of other windows."""
        op, windows = self.planner.op, tuple(map(Window, *geometry))
        if (kind, len(windows)) != (op.kind, len(op.windows)):
            raise ValueError(
                f"this padding comes from a {op.kind.function}{len(op.windows)}d layer"
            )
        return Planner(replace(op, windows=windows), uneven, self.planner.guard)


@functools.lru_cache(maxsize=1024)
def _portable(op: PaddedOp, guard: RemainderGuard | None) -> FlatPlan:
    return flatten(op.windows, make_plan(op), guard)


def plan_for_call(
    x: Tensor,
    weight: Tensor | None,
    kind: Kind,
    geometry: Geometry,
    padding: Extended,
    uneven: str,
    counted: bool = True,
) -> FlatPlan:
    """The plan of one call of a function of `fx_samepad.nn.functional`."""
    if is_eager(x):
        return planner_for(kind, geometry, padding, uneven, "zeros", counted).plan_for(x, weight)
    return _portable_for(kind, geometry, padding, counted)


@constant_result
def _portable_for(kind: Kind, geometry: Geometry, padding: Extended, counted: bool) -> FlatPlan:
    return planner_for(kind, geometry, padding, "pad", "zeros", counted).portable


@functools.lru_cache(maxsize=1024)
def planner_for(
    kind: Kind,
    geometry: Geometry,
    padding: Extended,
    uneven: str,
    padding_mode: str = "zeros",
    counted: bool = True,
) -> Planner:
    """The planner of a padding that a user wrote."""
    windows = tuple(map(Window, *geometry))
    axes = table_for(padding, windows).axes
    for axis, window in zip(axes, windows, strict=True):
        if not counted and max(axis.values[0]) >= window.kernel:
            raise ValueError(
                f"padding={padding!r} leaves a window with no cell to average; "
                "keep each side below kernel_size, or pass count_include_pad=True"
            )
    mode = "constant" if padding_mode == "zeros" else padding_mode
    table = PadTable(axes, mode, kind.fill)
    return Planner(padded_op(kind, windows, table, counted=counted), uneven)
