"""A layout as lists of integers, and the lookups that TorchScript runs on them."""

from torch import Tensor

from ..core.expr import Var
from ..core.geometry import AxisPad
from ..core.guard import Guard
from ..core.plan import Plan
from .ops import Route, fill_for, guarded

# One row for each axis, the op's padding, ceil_mode, mode, fill, residues, complaint.
Script = tuple[list[list[int]], list[int], bool, str, float, list[int], str]


def to_script(plan: Plan, guard: Guard | None = None) -> Script:
    # TorchScript cannot infer the type of an empty list, so each begins with a neutral entry.
    rows = [[0], *([] if plan.outer.is_empty else map(_row, reversed(plan.outer.axes)))]
    residues = [-1, 1, 0]
    for var, period, remainder in guard.residues if guard else ():
        residues += [_code(var), period, remainder]
    complaint = guard.complaint if guard else ""
    mode, fill = plan.outer.mode, float(plan.outer.fill)
    return rows, list(plan.inner), plan.ceil_mode, mode, fill, residues, complaint


def _row(axis: AxisPad) -> list[int]:
    """The number of sources, (dim, period) for each, then (left, right) for each residue."""
    cycles = [number for var, period in axis.cycles for number in (_code(var), period)]
    return [len(axis.sources), *cycles, *(side for pair in axis.values for side in pair)]


def _code(var: Var) -> int:
    return var.dim if isinstance(var.dim, int) else 99


def _size(sizes: list[int], code: int) -> int:
    return len(sizes) if code == 99 else sizes[code]


def amounts_at(rows: list[list[int]], sizes: list[int]) -> list[int]:
    """The amounts for `F.pad`, around an input whose shape ends in `sizes`."""
    amounts: list[int] = []
    for row in rows[1:]:
        index = 0
        for i in range(row[0]):
            index = index * row[2 * i + 2] + _size(sizes, row[2 * i + 1]) % row[2 * i + 2]
        start = 1 + 2 * row[0] + 2 * index
        amounts += row[start : start + 2]
    return amounts


def enter(x: Tensor, script: Script) -> tuple[Tensor, Route]:
    rows, padding, ceil_mode, mode, fill, residues, complaint = script
    amounts = amounts_at(rows, list(x.shape))
    if complaint != "":
        mismatch = 0
        for i in range(0, len(residues), 3):
            mismatch += (_size(list(x.shape), residues[i]) - residues[i + 2]) % residues[i + 1]
        x = guarded(x, mismatch, complaint)
    crop: list[int] = []
    return x, Route(amounts, mode, fill_for(x, fill), padding, ceil_mode, crop)
