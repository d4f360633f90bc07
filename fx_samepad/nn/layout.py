"""A site's task, turned into a route for each input that it meets."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from ..core.cost import Workload, choose, sizes_by_axis
from ..core.expr import Var, rank_of, size_of
from ..core.geometry import PadTable, Window, table_for
from ..core.guard import Guard, Residue
from ..core.periodic import Periodic
from ..core.plan import Kind, Plan, Task, plan, task_for
from ..core.spell import spell_pads
from ..errors import SamePadError
from .arguments import Extended
from .ops import Route, fill_for, guarded

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ROUTES = 256


def is_eager(x: Any) -> bool:
    """Whether `x` is one real tensor, and not a stand-in for tensors of other sizes."""
    return type(x) is Tensor and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


def measure(x: Any, var: Var) -> Any:
    return _measure(x, var.dim)


def _measure(x: Any, dim: Any) -> Any:
    return x.dim() if dim == "rank" else x.size(dim)


def constant_result(function: Function) -> Function:
    """Have Dynamo call `function` instead of tracing it.

    This is all that `torch.compiler.assume_constant_result` does, but that imports Dynamo,
    which takes a second.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class Layout:
    """An eager call takes the cheapest route for its size; a traced one, the portable spelling."""

    def __init__(self, task: Task, uneven: str, guard: Guard | None = None) -> None:
        self.task, self.uneven, self.guard = task, uneven, guard
        self.portable = _portable(task)
        self.spelling = _spelling(self.portable)
        self._routes: dict[Any, Route] = {}

    def moved(self, geometry: tuple[tuple[int, ...], ...], uneven: str) -> Layout:
        """The same pads in front of other windows."""
        return Layout(replace(self.task, windows=tuple(map(Window, *geometry))), uneven, self.guard)

    def enter(self, x: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Route]:
        if not is_eager(x):
            spelled = _spelled(x, self.spelling)
            if self.guard is not None:
                mismatch = self.guard.mismatch(functools.partial(measure, x))
                x = guarded(x, mismatch, self.guard.complaint)
            return x, spelled
        key = x.shape, x.dtype, None if weight is None else weight.shape
        route = self._routes.get(key)
        if route is None:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            route = self._routes[key] = self._cheapest(x, weight)
        return x, route

    def _cheapest(self, x: Tensor, weight: Tensor | None) -> Route:
        task, size = self.task, functools.partial(measure, x)
        rank = len(task.windows)
        if x.dim() < rank:
            return Route([], "constant", 0.0, [0] * rank, False, [])  # the op words the complaint
        if self.guard is not None and self.guard.mismatch(size):
            raise SamePadError(f"{self.guard.complaint}. Its input has shape {tuple(x.shape)}.")
        sizes = tuple(x.shape[-rank:])
        workload = Workload(sizes=sizes)
        if weight is not None and x.dim() > rank:
            workload = Workload(x.size(-rank - 1), weight.shape[0], weight.shape[1], sizes)
        table = task.table.at({var: size(var) for var, _ in task.table.cycles})
        here = replace(task, table=table)
        return _route(choose(here, self.uneven, workload, sizes_by_axis(sizes)), x)

    def __reduce__(self) -> tuple[Any, ...]:
        task, table, guard = self.task, self.task.table, self.guard
        residues = [(r.size.dim, r.period, r.remainder) for r in guard.residues] if guard else []
        return revive, (
            *(task.kind, [tuple(window) for window in task.windows], task.fold, task.clips),
            *(_plain(table), table.mode, table.fill, self.uneven),
            *(residues, guard.complaint if guard else ""),
        )


class Native:
    """Integer padding, which goes to the op as torch's own layer would pass it."""

    guard = None

    def __init__(self, portable: Plan) -> None:
        self.portable = portable
        table = portable.outer
        amounts = [] if table.is_empty else spell_pads(table.axes, lambda _: 0)
        self._route = Route(amounts, table.mode, 0.0, list(portable.inner), portable.ceil_mode, [])

    def enter(self, x: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Route]:
        return x, self._route

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # the layer rebuilds it from its attributes


def revive(
    kind: Kind,
    windows: list[tuple[int, int, int]],
    fold: Any,
    clips: bool,
    axes: tuple[Any, ...],
    mode: str,
    fill: float,
    uneven: str,
    residues: list[tuple[Any, int, int]],
    complaint: str,
) -> Layout:
    """Stored models name this function and pass it plain data. Keep its path and arguments."""

    def own(dim: Any) -> Var:
        return rank_of(None) if dim == "rank" else size_of(None, dim)

    pads = tuple(Periodic(tuple(map(own, dims)), *rest) for dims, *rest in axes)
    task = Task(kind, tuple(Window(*w) for w in windows), PadTable(pads, mode, fill), fold, clips)
    kept = tuple(Residue(own(dim), *rest) for dim, *rest in residues)
    return Layout(task, uneven, Guard(kept, complaint) if kept else None)


@functools.lru_cache(maxsize=1024)
def _portable(task: Task) -> Plan:
    return plan(task)


def _plain(table: PadTable) -> tuple[Any, ...]:
    return tuple((tuple(v.dim for v in a.sources), a.periods, a.values) for a in table.axes)


def _spelling(portable: Plan) -> tuple[Any, ...]:
    """A plan in tuples alone, which Dynamo takes as one constant."""
    table = portable.outer
    return () if table.is_empty else _plain(table), table.mode, table.fill, portable.inner


def _spelled(x: Any, spelling: tuple[Any, ...]) -> Route:
    axes, mode, fill, padding = spelling
    amounts = spell_pads([Periodic(*axis) for axis in axes], lambda dim: _measure(x, dim))
    fill = fill if isinstance(x, fx.Proxy) else fill_for(x, fill)
    return Route(amounts, mode, fill, list(padding), False, [])


def _route(chosen: Plan, x: Tensor) -> Route:
    table = chosen.outer
    amounts = [] if table.is_empty else spell_pads(table.axes, functools.partial(measure, x))
    crop = [-(cells or 0) for c in reversed(chosen.crops) for cells in (c.front, c.back)]
    fill = fill_for(x, table.fill)
    return Route(amounts, table.mode, fill, list(chosen.inner), chosen.ceil_mode, crop)


def route_for(x: Tensor, weight: Tensor | None, *description: Any) -> Route:
    """The route of one call of a function. `description` is as for `layout_for`."""
    if is_eager(x):
        return layout_for(*description).enter(x, weight)[1]
    return _spelled(x, _spelling_for(*description))


@constant_result
def _spelling_for(*description: Any) -> tuple[Any, ...]:
    return layout_for(*description).spelling


@functools.lru_cache(maxsize=1024)
def layout_for(
    kind: Kind,
    geometry: tuple[tuple[int, ...], ...],
    padding: Extended,
    uneven: str,
    padding_mode: str = "zeros",
    counted: bool = True,
) -> Layout:
    """The layout of a padding that a user wrote. `geometry` is kernel, stride and dilation."""
    windows = tuple(map(Window, *geometry))
    axes = table_for(padding, windows).axes
    if not counted and any(
        max(a.values[0]) >= w.kernel for a, w in zip(axes, windows, strict=True)
    ):
        raise ValueError(
            f"padding={padding!r} leaves a window with no cell to average; "
            "keep each side below kernel_size, or pass count_include_pad=True"
        )
    mode = "constant" if padding_mode == "zeros" else padding_mode
    table = PadTable(axes, mode, -torch.inf if kind == "max_pool" else 0.0)
    return Layout(task_for(kind, windows, table, counted=counted), uneven)
