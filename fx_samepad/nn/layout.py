"""A site's task, and the route that it takes for each input that it meets."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, fx

from ..core.cost import Workload, choose, sizes_by_axis
from ..core.expr import Size, Var, rank_of, size_of
from ..core.geometry import PadTable, Pair, Window, table_for
from ..core.guard import Guard, Residue
from ..core.periodic import Periodic
from ..core.plan import Kind, Task, plan, task_for
from ..core.slabs import EagerCall, choose_eagerly
from ..errors import SamePadError
from .arguments import Extended, Geometry
from .dynamo import constant_result, keep_every_guard
from .route import Route, encode
from .state import is_eager, is_plain

# An axis of a stored table: the dims that it follows, their periods, and its pairs.
StoredAxis = tuple[tuple[int | str, ...], tuple[int, ...], tuple[Pair, ...]]

_MOST_ROUTES = 256


def measure(x: Tensor | fx.Proxy, var: Var) -> Size:
    return x.dim() if var.dim == "rank" else x.size(int(var.dim))


class Layout:
    """An eager call takes the cheapest route for its size; any other takes the `portable` one."""

    def __init__(self, task: Task, uneven: str, guard: Guard | None = None) -> None:
        self.task, self.uneven, self.guard = task, uneven, guard
        self.portable = _portable(task, guard)
        self._routes: dict[object, Route] = {}

    def route(self, x: Tensor, weight: Tensor | None = None) -> Route:
        if not is_eager(x) or isinstance(weight, fx.Proxy):
            keep_every_guard()
            return self.portable
        trains = (
            weight is not None
            and torch.is_grad_enabled()
            and is_plain(weight)
            and weight.requires_grad
        )
        key = (
            x.shape,
            x.stride(),
            x.dtype,
            x.device,
            trains,
            None if weight is None else weight.shape,
        )
        route = self._routes.get(key)
        if route is None:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            route = self._routes[key] = self._cheapest(x, weight, trains)
        return route

    def _cheapest(self, x: Tensor, weight: Tensor | None, trains: bool) -> Route:
        task, size = self.task, functools.partial(measure, x)
        rank = len(task.windows)
        if x.dim() < rank:
            return self.portable._replace(pads=(), required=())  # the op words the complaint
        if self.guard is not None and self.guard.mismatch(size):
            raise SamePadError(f"{self.guard.complaint}. Its input has shape {tuple(x.shape)}.")
        sizes = tuple(x.shape[-rank:])
        workload = Workload(sizes=sizes)
        if weight is not None and x.dim() > rank:
            workload = Workload(x.size(-rank - 1), weight.shape[0], weight.shape[1], sizes)
        table = task.table.at({var: size(var) for var, _ in task.table.cycles})
        task, known = replace(task, table=table), sizes_by_axis(sizes)
        if _has_no_window(task, sizes):
            return self.portable  # the op then raises, where a crop would leave an empty result
        if self.uneven != "auto":
            return encode(task.windows, choose(task, self.uneven, workload, known))
        is_batch = x.dim() == rank + 2
        call = EagerCall(
            x.device.type, x.nbytes, len(x) if is_batch else 0, x.is_contiguous(), trains
        )
        chosen, in_slabs = choose_eagerly(task, workload, known, call)
        return encode(task.windows, chosen)._replace(in_slabs=in_slabs)

    def __reduce__(self) -> tuple[object, ...]:
        task, table, guard = self.task, self.task.table, self.guard
        windows = [tuple(window) for window in task.windows]
        axes = tuple(
            (tuple(var.dim for var in axis.sources), axis.periods, axis.values)
            for axis in table.axes
        )
        residues, complaint = [], ""
        if guard is not None:
            residues = [(size.dim, period, left) for size, period, left in guard.residues]
            complaint = guard.complaint
        op = task.kind, windows, task.fold, task.clips
        return revive, (*op, axes, table.mode, table.fill, self.uneven, residues, complaint)


def _has_no_window(task: Task, sizes: tuple[int, ...]) -> bool:
    """`task` has the pads for these sizes."""
    axes = zip(sizes, task.table.axes, task.windows, strict=True)
    return any(size + sum(pads.values[0]) < window.extent for size, pads, window in axes)


def revive(
    kind: Kind,
    windows: list[tuple[int, int, int]],
    fold: Literal["part", "whole", "none"],
    clips: bool,
    axes: tuple[StoredAxis, ...],
    mode: str,
    fill: float,
    uneven: str,
    residues: list[tuple[int | str, int, int]],
    complaint: str,
) -> Layout:
    """Stored models name this function and pass it plain data. Keep its path and arguments."""

    def own(dim: int | str) -> Var:
        return rank_of(None) if dim == "rank" else size_of(None, int(dim))

    pads = tuple(Periodic(tuple(map(own, dims)), periods, pairs) for dims, periods, pairs in axes)
    task = Task(kind, tuple(Window(*w) for w in windows), PadTable(pads, mode, fill), fold, clips)
    kept = tuple(Residue(own(dim), period, left) for dim, period, left in residues)
    return Layout(task, uneven, Guard(kept, complaint) if kept else None)


class Custom(str):
    """The `padding` of a converted layer whose pads follow no convention.

    It equals "custom" and carries the pads, so that a layer built with it pads the same way.
    """

    layout: Layout

    def __new__(cls, layout: Layout) -> Custom:
        padding = super().__new__(cls, "custom")
        padding.layout = layout
        return padding

    def __reduce__(self) -> tuple[object, ...]:
        return Custom, (self.layout,)

    def fitted(self, kind: Kind, geometry: Geometry, uneven: str) -> Layout:
        """The same pads in front of other windows."""
        task, windows = self.layout.task, tuple(map(Window, *geometry))
        if (kind, len(windows)) != (task.kind, len(task.windows)):
            raise ValueError(f"this padding comes from a {task.kind}{len(task.windows)}d layer")
        return Layout(replace(task, windows=windows), uneven, self.layout.guard)


@functools.lru_cache(maxsize=1024)
def _portable(task: Task, guard: Guard | None) -> Route:
    return encode(task.windows, plan(task), guard)


def route_for(
    x: Tensor,
    weight: Tensor | None,
    kind: Kind,
    geometry: Geometry,
    padding: Extended,
    uneven: str,
    counted: bool = True,
) -> Route:
    """The route of one call of a function of `fx_samepad.nn.functional`."""
    if is_eager(x):
        return layout_for(kind, geometry, padding, uneven, "zeros", counted).route(x, weight)
    return _portable_for(kind, geometry, padding, counted)


@constant_result
def _portable_for(kind: Kind, geometry: Geometry, padding: Extended, counted: bool) -> Route:
    return layout_for(kind, geometry, padding, "pad", "zeros", counted).portable


@functools.lru_cache(maxsize=1024)
def layout_for(
    kind: Kind,
    geometry: Geometry,
    padding: Extended,
    uneven: str,
    padding_mode: str = "zeros",
    counted: bool = True,
) -> Layout:
    """The layout of a padding that a user wrote."""
    windows = tuple(map(Window, *geometry))
    axes = table_for(padding, windows).axes
    for axis, window in zip(axes, windows, strict=True):
        if not counted and max(axis.values[0]) >= window.kernel:
            raise ValueError(
                f"padding={padding!r} leaves a window with no cell to average; "
                "keep each side below kernel_size, or pass count_include_pad=True"
            )
    mode = "constant" if padding_mode == "zeros" else padding_mode
    table = PadTable(axes, mode, -torch.inf if kind == "max_pool" else 0.0)
    return Layout(task_for(kind, windows, table, counted=counted), uneven)
