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
EVERY_SIZE = "every size"
SPECIALIZED = "was specialized for"
UNDER_GUARDS = "under this program's guards"

_OUTCOMES = ("symmetric", "ceil_mode", "crop", "constant pad", "size-dependent pad", REFUSED)
_MOST_RESIDUES_SHOWN = 4


@dataclass(frozen=True)
class Row:
    """One site. `padding` is what the op itself takes, and `pads` is what stays outside it."""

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
    if uneven == "pad" or row.becomes != "size-dependent pad":
        return row
    return replace(row, reason=f"when traced; an eager call follows uneven={uneven!r}")


def merged(earlier: Sequence[Row], later: Sequence[Row]) -> list[Row]:
    """A later stage has the last word on a site, but the earlier one knows what the site was."""
    was = {row.name: row.was for row in earlier}
    superseded = {row.name for row in later}
    rows = [row for row in earlier if row.name not in superseded]
    return rows + [replace(row, was=was.get(row.name, row.was)) for row in later]


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`: a table when printed, HTML in a notebook."""

    rows: tuple[Row, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def summary(self) -> str:
        if not self.rows:
            return "No padding sites found."
        counts = ", ".join(f"{count} {name}" for name, count in self._counts().items() if count)
        return f"{len(self)} site{'s' if len(self) > 1 else ''}: {counts}."

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, dicts, strings and numbers, ready for `json.dumps`."""
        sites = [
            {key: list(v) if isinstance(v, tuple) else v for key, v in asdict(row).items()}
            for row in self.rows
        ]
        return {"sites": sites, "counts": self._counts(), "summary": self.summary()}

    def __repr__(self) -> str:
        if not self.rows:
            return self.summary()
        return f"{self._table('simple', widest=44)}\n\n{self.summary()}"

    def _repr_html_(self) -> str:
        return f"{self._table('html') if self.rows else ''}<p>{self.summary()}</p>"

    def _counts(self) -> dict[str, int]:
        counts = Counter(row.becomes for row in self.rows)
        return {outcome: counts[outcome] for outcome in _OUTCOMES}

    def _table(self, style: str, widest: int | None = None) -> str:
        from tabulate import tabulate  # slow to import, and only needed for display

        headers = ["site", "op", "k/s/d", "was", "becomes", "padding", "pads", "holds for"]
        if any(row.reason for row in self.rows):
            headers.append("reason")
        cells = [
            [
                *(row.name, row.op, _geometry(row), row.was, row.becomes),
                *(_per_axis(row.padding), row.pads or "-", row.holds_for, row.reason or "-"),
            ][: len(headers)]
            for row in self.rows
        ]
        widths = [None] + [widest] * (len(headers) - 1) if widest else None
        return str(tabulate(cells, headers, style, disable_numparse=True, maxcolwidths=widths))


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
