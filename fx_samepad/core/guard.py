"""What `specialize_for` declares about one site, and the check that enforces it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from .expr import Var
from .geometry import own_sizes
from .plan import Task, plan


class Residue(NamedTuple):
    size: Var
    period: int
    remainder: int


class Guard(NamedTuple):
    """The residues that a site's sizes must keep, and what to say when they do not."""

    residues: tuple[Residue, ...]
    complaint: str

    @property
    def sizes(self) -> dict[Var, int]:
        return {residue.size: residue.remainder for residue in self.residues}

    def mismatch(self, size: Callable[[Var], Any]) -> Any:
        """Zero if every residue holds and positive otherwise, in the export-friendly spelling."""
        terms = [
            (size(var) + (period - remainder) if remainder else size(var)) % period
            for var, period, remainder in self.residues
        ]
        return sum(terms[1:], terms[0])


def specialize(task: Task, size: Callable[[Var], int]) -> tuple[Task, tuple[Residue, ...]]:
    """Make the pad constant on each axis where it has to vary; also say what that assumes."""
    own = own_sizes(len(task.windows))
    varies = [not axis.is_constant for axis in plan(task).outer.axes]
    periods: dict[Var, int] = {}
    for axis, window, var, chosen in zip(task.table.axes, task.windows, own, varies, strict=True):
        for source, period in [*axis.cycles, (var, window.stride)] if chosen else []:
            periods[source] = math.lcm(period, periods.get(source, 1))
    residues = tuple(Residue(v, p, size(v) % p) for v, p in periods.items() if p > 1)
    sizes = {residue.size: residue.remainder for residue in residues}
    axes = tuple(
        axis.constant(axis.at(sizes)) if chosen else axis
        for axis, chosen in zip(task.table.axes, varies, strict=True)
    )
    fixed = plan(replace(task, table=replace(task.table, axes=axes), fold="none"), sizes).outer
    axes = tuple(
        new if chosen else old for old, new, chosen in zip(axes, fixed.axes, varies, strict=True)
    )
    return replace(task, table=replace(task.table, axes=axes)), residues
