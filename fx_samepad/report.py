"""What the pass does at each site, as data and as tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from .core.expr import Var
from .core.geometry import AxisPad, PadTable
from .core.guard import Guard, Residue
from .core.plan import Plan, Task

REFUSED = "unchanged"
SIZE_DEPENDENT = "size-dependent pad"
COMPUTED = "computed"  # the pads of an axis that has no table
FLIP = "flip"
EVERY_SIZE = "every size"
SPECIALIZED = "was specialized for"
BOUNDED = "holds only for"
UNDER_GUARDS = "under this program's guards"

_OUTCOMES = ("symmetric", "ceil_mode", "crop", "constant pad", SIZE_DEPENDENT, REFUSED)
_MOST_RESIDUES_SHOWN = 4


@dataclass(frozen=True)
class Row:
    """One site. `padding` is what the op itself takes, and `pads` is what stays outside it.

    With `mirror=True` a flip has a row too, whose `reason` is the op that forced it.
    """

    name: str
    op: str
    was: str
    becomes: str
    kernel: tuple[int, ...] | None = None
    stride: tuple[int, ...] | None = None
    dilation: tuple[int, ...] | None = None
    padding: tuple[int, ...] | None = None
    pads: str = ""
    holds_for: str = EVERY_SIZE
    reason: str = ""
    mirrored: tuple[int, ...] = ()  # the dims, counted from the end
    copied: tuple[int, int] | None = None  # the cells that it copies, without and with the mirror


def site_row(name: str, was: str, task: Task, plan: Plan, holds_for: str = EVERY_SIZE) -> Row:
    kernel, stride, dilation = zip(*task.windows, strict=True)
    crops = [f"({c.front},{'rest' if c.back is None else c.back})" for c in plan.crops]
    pads = "output crop " + " x ".join(crops) if crops else describe_pads(plan.outer)
    if any(plan.output_padding):
        pads = f"output_padding {plan.output_padding}"
    op = f"{task.kind}{len(kernel)}d"
    geometry = kernel, stride, dilation, plan.inner
    return Row(name, op, was, plan.outcome, *geometry, pads, holds_for, _why_padded(task, plan))


def _why_padded(task: Task, plan: Plan) -> str:
    if plan.outer.is_empty:
        return ""
    if not plan.outer.is_constant:
        return "the pad varies with the size"
    if task.fold == "none":
        return "the op cannot pad this way"
    pairs = [axis.values[0] for axis in plan.outer.axes]
    if min(map(min, pairs)) < 0:
        return "it crops"
    pads_both_sides = max(map(min, pairs)) > 0
    return "past the op's own limit" if pads_both_sides and task.kind != "conv" else "uneven"


def pad_row(name: str, was: str, table: PadTable, reason: str) -> Row:
    """A pad that no op takes in."""
    becomes = Plan((), table).outcome
    return Row(name, "pad", was, becomes, pads=describe_pads(table), reason=reason)


def as_run_eagerly(row: Row, uneven: str) -> Row:
    """The row of a module's site, which picks its route at each size that it meets."""
    if uneven == "pad" or row.becomes != SIZE_DEPENDENT or row.pads == COMPUTED:
        return row
    return replace(row, reason=f"when traced; an eager call follows uneven={uneven!r}")


def merged(earlier: Sequence[Row], later: Sequence[Row]) -> list[Row]:
    """A later stage has the last word on a site, but the earlier one knows what the site was."""
    superseded = {row.name for row in later if row.op != FLIP}
    return [row for row in earlier if row.name not in superseded] + with_origins(later, earlier)


def across_export(of_module: Sequence[Row], of_program: Sequence[Row]) -> list[Row]:
    """A program shows the pads that its module still had, and not those that were folded."""
    folded = [row for row in of_module if row.becomes == "symmetric"]
    refused = [row for row in of_module if row.becomes == REFUSED]
    rows = merged(folded, with_origins(of_program, of_module))
    order = {row.name: index for index, row in enumerate(of_module)}
    return sorted(merged(rows, refused), key=lambda row: order.get(row.name, len(order)))


def with_origins(rows: Sequence[Row], earlier: Sequence[Row]) -> list[Row]:
    """The rows, with what an earlier stage found each site to be."""
    origins = {row.name: row for row in earlier if row.op != FLIP}
    # An op that a generated `forward` runs is named after the module that has that code.
    bounded = [row for row in earlier if is_bounded(row)]
    result = []
    for row in rows:
        if row.op != FLIP:
            row = replace(row, was=origins.get(row.name, row).was)
            same = [old for old in bounded if f"{old.name}.".startswith(f"{row.name}.")]
            if same and row.holds_for in (EVERY_SIZE, UNDER_GUARDS):
                row = replace(row, holds_for=same[0].holds_for)
        result.append(row)
    return result


def is_bounded(row: Row) -> bool:
    return "<=" in row.holds_for or ">=" in row.holds_for


def within(row: Row, bounds: Sequence[object]) -> Row:
    """The row of a site whose proof holds only for some sizes of its module's arguments."""
    others = [] if row.holds_for == EVERY_SIZE else [row.holds_for]
    return replace(row, holds_for=", ".join([*map(str, bounds), *others])) if bounds else row


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`: a table when printed, HTML in a notebook."""

    rows: tuple[Row, ...]
    flips: tuple[Row, ...] = ()

    @staticmethod
    def of(rows: Sequence[Row]) -> Report:
        sites = tuple(row for row in rows if row.op != FLIP)
        return Report(sites, tuple(row for row in rows if row.op == FLIP))

    @property
    def copied_cells(self) -> tuple[int, int] | None:
        """What pads, crops and flips copy in one call, without and with `mirror=True`."""
        pairs = [row.copied for row in self.rows + self.flips if row.copied]
        if not pairs:
            return None
        return sum(before for before, _ in pairs), sum(after for _, after in pairs)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def summary(self) -> str:
        if not self.rows:
            return "No padding sites found."
        counts = ", ".join(f"{count} {name}" for name, count in self._counts().items() if count)
        summary = f"{_counted(len(self), 'site')}: {counts}."
        if self.copied_cells is None:
            return summary
        mirrored, (before, after) = sum(bool(row.mirrored) for row in self), self.copied_cells
        flips = _counted(len(self.flips), "flip")
        return (
            f"{summary} {mirrored} mirrored, with {flips}. Copied cells: {before:,} -> {after:,}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, dicts, strings and numbers, ready for `json.dumps`."""
        return {
            "sites": [_as_dict(row) for row in self.rows],
            "counts": self._counts(),
            "summary": self.summary(),
            "flips": [_as_dict(row) for row in self.flips],
            "copied_cells": self.copied_cells and list(self.copied_cells),
        }

    def __repr__(self) -> str:
        return "\n\n".join([*self._tables("simple", widest=44), self.summary()])

    def _repr_html_(self) -> str:
        return f"{''.join(self._tables('html'))}<p>{self.summary()}</p>"

    def _counts(self) -> dict[str, int]:
        counts = Counter(row.becomes for row in self.rows)
        return {outcome: counts[outcome] for outcome in _OUTCOMES}

    def _tables(self, style: str, widest: int | None = None) -> Iterator[str]:
        from tabulate import tabulate  # slow to import, and only needed for display

        for table in filter(None, (self._site_table(), self._flip_table())):
            widths = [None] + [widest] * (len(table[0]) - 1) if widest else None
            yield str(tabulate(table, "keys", style, disable_numparse=True, maxcolwidths=widths))

    def _site_table(self) -> list[dict[str, str]]:
        table = []
        has_mirrored = any(row.mirrored for row in self.rows)
        has_reasons = any(row.reason for row in self.rows)
        for row in self.rows:
            cells = {"site": row.name, "op": row.op, "k/s/d": _geometry(row), "was": row.was}
            cells |= {"becomes": row.becomes, "padding": _per_axis(row.padding)}
            cells |= {"pads": row.pads or "-", "holds for": row.holds_for}
            if has_mirrored:
                cells["mirrored"] = _dims(row)
            if has_reasons:
                cells["reason"] = row.reason or "-"
            table.append(cells)
        return table

    def _flip_table(self) -> list[dict[str, str]]:
        return [
            {"flip of": row.name, "dims": _dims(row), "cells": str(row.copied[1])}
            | {"forced by": row.reason}
            for row in self.flips
            if row.copied
        ]


def _as_dict(row: Row) -> dict[str, object]:
    return {key: list(v) if isinstance(v, tuple) else v for key, v in asdict(row).items()}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _dims(row: Row) -> str:
    return ",".join(map(str, row.mirrored)) or "-"


def _geometry(row: Row) -> str:
    return "/".join(map(_per_axis, (row.kernel, row.stride, row.dilation))) if row.stride else "-"


def _per_axis(values: Sequence[int] | None) -> str:
    if not values:
        return "-"
    return str(values[0]) if len(set(values)) == 1 else "x".join(map(str, values))


def describe_pads(table: PadTable) -> str:
    """For instance `n%2=0: (0,2), n%2=1: (1,1)`, once if every axis reads alike."""
    if table.is_empty:
        return ""
    rank = len(table.axes)
    axes = [_describe_axis(axis, dim - rank) for dim, axis in enumerate(table.axes)]
    text = axes[0] if len(set(axes)) == 1 else " x ".join(axes)
    if table.mode != "constant":
        return f"{text} {table.mode}"
    return f"{text} fill {table.fill:g}" if table.fill else text


def describe_size(var: Var) -> str:
    owner = "x" if var.owner is None else var.owner
    if var.dim == "symbol":
        return str(owner)
    return f"{owner}.dim()" if var.dim == "rank" else f"{owner}.size({var.dim})"


def describe_residues(residues: Sequence[Residue]) -> str:
    return ", ".join(f"{describe_size(var)}%{period}={left}" for var, period, left in residues)


def guard_for(name: str, residues: tuple[Residue, ...]) -> Guard:
    return Guard(
        residues,
        f"{name} {SPECIALIZED} inputs with {describe_residues(residues)}; "
        "to run other sizes, convert the model without specialize_for",
    )


def _describe_axis(axis: AxisPad, dim: int) -> str:
    def name(var: Var) -> str:
        return "n" if (var.owner, var.dim) == (None, dim) else describe_size(var)

    parts = []
    for sizes, (left, right) in axis.entries():
        when = " ".join(f"{name(var)}%{period}={sizes[var]}" for var, period in axis.cycles)
        parts.append(f"{when}: ({left},{right})" if when else f"({left},{right})")
    more = ", ..." if len(parts) > _MOST_RESIDUES_SHOWN else ""
    return ", ".join(parts[:_MOST_RESIDUES_SHOWN]) + more
