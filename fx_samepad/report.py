"""What the pass does at each site, as data and as tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .core.expr import Var
from .core.geometry import AxisPad, PadTable
from .core.ops import PaddedOp
from .core.plan import Plan
from .core.specialize import RemainderGuard, Residue

SYMMETRIC = "symmetric"
CONSTANT = "constant pad"
REFUSED = "unchanged"
SIZE_DEPENDENT = "size-dependent pad"
COMPUTED = "computed"  # the pads of an axis that has no table
FLIP = "flip"
COPIES_IN_MODE = "torch pads a copy for a padding_mode"
EVERY_SIZE = "every size"
SPECIALIZED = "was specialized for"
BOUNDED = "holds only for"
UNDER_GUARDS = "under this program's guards"

_OUTCOMES = (SYMMETRIC, "ceil_mode", "crop", CONSTANT, SIZE_DEPENDENT, REFUSED)
_OPTIONAL = ("copied bytes", "mirrored", "reason", "advice")  # columns
_MOST_RESIDUES_SHOWN = 4


@dataclass(frozen=True)
class Row:
    """One site. `padding` is what the op itself takes.

    Where that is not all, `pads` is what the model's code pads, or else the crop that replaces it.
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
    advice: str = ""  # what an option would do to its pad
    copied_bytes: tuple[int, int] | None = None  # on the example inputs, before and after
    op: PaddedOp | None = field(default=None, compare=False, repr=False)  # for working advice out

    @property
    def has_pad(self) -> bool:
        return self.becomes in (CONSTANT, SIZE_DEPENDENT)

    @property
    def pads_nothing(self) -> bool:
        is_plain = self.becomes == SYMMETRIC and self.holds_for in (EVERY_SIZE, UNDER_GUARDS)
        return (
            is_plain
            and self.padding is not None
            and not (any(self.padding) or self.pads or self.reason)
        )

    def advised(self, advice: str) -> Row:
        return replace(self, advice="; ".join(filter(None, (self.advice, advice))))


def site_row(name: str, was: str, op: PaddedOp, plan: Plan, holds_for: str = EVERY_SIZE) -> Row:
    kernel, stride, dilation = zip(*op.windows, strict=True)
    crops = [f"({c.front},{'rest' if c.back is None else c.back})" for c in plan.crops]
    pads = "" if plan.outer.is_empty else describe_pads(op.table)
    if crops:
        pads = "output crop " + " x ".join(crops)
    if any(plan.output_padding):
        pads = f"output_padding {plan.output_padding}"
    op = f"{op.kind}{len(kernel)}d"
    geometry = kernel, stride, dilation, plan.inner
    reason = _why_padded(op, plan)
    return Row(name, op, was, plan.outcome, *geometry, pads, holds_for, reason, op=op)


def _why_padded(op: PaddedOp, plan: Plan) -> str:
    if plan.outer.is_empty:
        return COPIES_IN_MODE if op.fold == "whole" and op.table.mode != "constant" else ""
    if not plan.outer.is_constant:
        return "the pad varies with the size"
    if op.fold == "none":
        return "the op cannot pad this way"
    pairs = [axis.values[0] for axis in plan.outer.axes]
    if min(map(min, pairs)) < 0:
        return "it crops"
    pads_both_sides = max(map(min, pairs)) > 0
    return "past the op's own limit" if pads_both_sides and op.kind != "conv" else "uneven"


def pad_row(name: str, was: str, table: PadTable, reason: str) -> Row:
    """A pad that no op takes in."""
    becomes = Plan((), table).outcome
    return Row(name, "pad", was, becomes, pads=describe_pads(table), reason=reason)


def as_run_eagerly(row: Row, uneven: str) -> Row:
    """The row of a module's site, which picks its plan at each size that it meets."""
    if uneven == "pad" or row.becomes != SIZE_DEPENDENT or row.pads == COMPUTED:
        return row
    return replace(row, reason=f"when traced; an eager call follows uneven={uneven!r}")


def merged(earlier: Sequence[Row], later: Sequence[Row]) -> list[Row]:
    """A later stage has the last word on a site, but the earlier one knows what the site was."""
    superseded = {row.name for row in later if row.op != FLIP}
    return [row for row in earlier if row.name not in superseded] + with_origins(later, earlier)


def across_export(of_module: Sequence[Row], of_program: Sequence[Row]) -> list[Row]:
    """A program shows the pads that its module still had, and not those that were folded."""
    folded = [row for row in of_module if row.becomes == SYMMETRIC]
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
            origin = origins.get(row.name, row)
            row = replace(row, was=origin.was)
            # A converted module respells its pads, and the later stage has seen only that.
            if origin.has_pad and origin.op and row.op and _pads_alike(origin, row):
                row = replace(row, pads=_pads_as_written(origin, row))
            same = [old for old in bounded if f"{old.name}.".startswith(f"{row.name}.")]
            if same and row.holds_for in (EVERY_SIZE, UNDER_GUARDS):
                row = replace(row, holds_for=same[0].holds_for)
        result.append(row)
    return result


def _pads_alike(origin: Row, row: Row) -> bool:
    is_computed = COMPUTED in (origin.pads, row.pads)
    return (row.has_pad or row.padding is None) and not is_computed and origin.kernel == row.kernel


def _pads_as_written(origin: Row, row: Row) -> str:
    """Those of the origin; of its table, only the entry that fixed sizes have left."""
    assert origin.op is not None and row.op is not None
    if row.op.table.is_constant == origin.op.table.is_constant:
        return origin.pads
    axes = []
    for written, settled in zip(origin.op.table.axes, row.op.table.axes, strict=True):
        alike = {pair for pair in written.values if pair[0] == settled.values[0][0]}
        axes.append(
            written.constant(*alike) if len(alike) == 1 and settled.is_constant else settled
        )
    return describe_pads(replace(row.op.table, axes=tuple(axes)))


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
    flipped_bytes: int = 0

    @staticmethod
    def of(rows: Sequence[Row], flipped_bytes: int = 0) -> Report:
        sites = tuple(replace(row, op=None) for row in rows if row.op != FLIP)
        return Report(sites, tuple(row for row in rows if row.op == FLIP), flipped_bytes)

    @property
    def copied_bytes(self) -> tuple[int, int] | None:
        """What the sites and flips copy on the example inputs, before and after conversion."""
        pairs = [row.copied_bytes for row in self.rows if row.copied_bytes]
        if not pairs:
            return None
        before, after = map(sum, zip(*pairs, strict=True))
        return before, after + self.flipped_bytes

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
        sentences = [f"{_counted(len(self), 'site')}: {counts}."]
        if self.copied_cells:
            mirrored, (before, after) = sum(bool(row.mirrored) for row in self), self.copied_cells
            sentences.append(f"{mirrored} mirrored, with {_counted(len(self.flips), 'flip')}.")
            sentences.append(f"Copied cells: {before:,} -> {after:,}.")
        if self.copied_bytes:
            sentences.append(f"Copied bytes: {_before_and_after(self.copied_bytes)}.")
        return " ".join(sentences)

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, dicts, strings and numbers, ready for `json.dumps`."""
        return {
            "sites": [_as_dict(row) for row in self.rows],
            "counts": self._counts(),
            "summary": self.summary(),
            "flips": [_as_dict(row) for row in self.flips],
            "copied_cells": self.copied_cells and list(self.copied_cells),
            "copied_bytes": self.copied_bytes and list(self.copied_bytes),
        }

    def __repr__(self) -> str:
        return "\n\n".join([*self._tables("simple", widest=44), *self._sentences()])

    def _repr_html_(self) -> str:
        return "".join([*self._tables("html"), *(f"<p>{text}</p>" for text in self._sentences())])

    def _sentences(self) -> list[str]:
        folded = self._folded()
        if not folded:
            return [self.summary()]
        line = f"Not listed: {len(folded)} sites that pad nothing, and become plain ops."
        if copied := Report(folded).copied_bytes:
            line += f" Their copied bytes: {_before_and_after(copied)}."
        return [line, self.summary()]

    def _folded(self) -> tuple[Row, ...]:
        rows = tuple(row for row in self.rows if row.pads_nothing)
        return rows if len(rows) > 1 else ()

    def _counts(self) -> dict[str, int]:
        """An ONNX file has outcomes of its own."""
        return dict.fromkeys(_OUTCOMES, 0) | Counter(row.becomes for row in self.rows)

    def _tables(self, style: str, widest: int | None = None) -> Iterator[str]:
        from tabulate import tabulate  # slow to import, and only needed for display

        for table in filter(None, (self._site_table(), self._flip_table())):
            widths = [None] + [widest] * (len(table[0]) - 1) if widest else None
            yield str(tabulate(table, "keys", style, disable_numparse=True, maxcolwidths=widths))

    def _site_table(self) -> list[dict[str, str]]:
        rows = [row for row in self.rows if not row.pads_nothing] if self._folded() else self.rows
        table = []
        for row in rows:
            cells = {"site": row.name, "op": row.op, "k/s/d": _geometry(row), "was": row.was}
            cells |= {"becomes": row.becomes, "padding": _per_axis(row.padding)}
            cells |= {"pads": row.pads or "-", "holds for": row.holds_for}
            cells["copied bytes"] = _before_and_after(row.copied_bytes) if row.copied_bytes else "-"
            cells |= {"mirrored": _dims(row), "reason": row.reason or "-"}
            table.append(cells | {"advice": row.advice or "-"})
        unused = [key for key in _OPTIONAL if all(cells[key] == "-" for cells in table)]
        return [{key: cells[key] for key in cells if key not in unused} for cells in table]

    def _flip_table(self) -> list[dict[str, str]]:
        return [
            {"flip of": row.name, "dims": _dims(row), "cells": str(row.copied[1])}
            | {"forced by": row.reason}
            for row in self.flips
            if row.copied
        ]


def _as_dict(row: Row) -> dict[str, object]:
    values = {entry.name: getattr(row, entry.name) for entry in fields(row) if entry.compare}
    return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}


def _before_and_after(counts: tuple[int, int]) -> str:
    return " -> ".join(f"{count:,}" for count in counts)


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
    """For instance `n%2=0: (0,1), n%2=1: (1,1)`, once if every axis reads alike."""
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


def guard_for(name: str, residues: tuple[Residue, ...]) -> RemainderGuard:
    return RemainderGuard(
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
