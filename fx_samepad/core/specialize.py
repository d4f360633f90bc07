"""What `specialize_for` declares about one site, and the check that enforces it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from .expr import Size, Var
from .geometry import own_sizes
from .ops import PaddedOp
from .periodic import Periodic, common_periods
from .plan import make_plan, simplified
from .wording import describe_size

SPECIALIZED = "was specialized for"


class Residue(NamedTuple):
    size: Var
    period: int
    remainder: int

    def __str__(self) -> str:
        return f"{describe_size(self.size)}%{self.period}={self.remainder}"


class RemainderGuard(NamedTuple):
    """The residues that a site's sizes must keep, and what to say when they do not."""

    residues: tuple[Residue, ...]
    complaint: str

    @property
    def sizes(self) -> dict[Var, int]:
        return {residue.size: residue.remainder for residue in self.residues}

    def mismatch(self, size: Callable[[Var], Size]) -> Size:
        """Zero if every residue holds and positive otherwise, in the export-friendly spelling."""
        terms = []
        for var, period, remainder in self.residues:
            shifted = size(var) + (period - remainder) if remainder else size(var)
            terms.append(shifted % period)
        return sum(terms[1:], terms[0])


def guard_for(name: str, residues: tuple[Residue, ...]) -> RemainderGuard | None:
    """The guard that checks a site's residues; None if nothing was declared."""
    if not residues:
        return None
    return RemainderGuard(
        residues,
        f"{name} {SPECIALIZED} inputs with {', '.join(map(str, residues))}; "
        "to run other sizes, convert the model without specialize_for",
    )


def specialize(op: PaddedOp, size: Callable[[Var], int]) -> tuple[PaddedOp, tuple[Residue, ...]]:
    """Make the pad constant on each axis where it has to vary; also say what that assumes."""
    # An axis whose table varies may still have a plan that does not; that one assumes nothing.
    varying = [index for index, axis in enumerate(make_plan(op).outer.axes) if not axis.is_constant]
    own = own_sizes(len(op.windows))
    # The stride counts too, since it decides which right pads give the same windows.
    periods = common_periods(
        cycle
        for index in varying
        for cycle in (*op.table.axes[index].cycles, (own[index], op.windows[index].stride))
    )
    residues = tuple(
        Residue(var, period, size(var) % period) for var, period in periods.items() if period > 1
    )
    sizes = {residue.size: residue.remainder for residue in residues}

    axes = list(op.table.axes)
    for index in varying:
        axes[index] = Periodic.constant(axes[index].at(sizes))
    return simplified(replace(op, table=op.table.with_axes(axes)), varying, sizes), residues
