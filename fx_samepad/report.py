"""The pass's decisions as users get them: rows of plain data, and tables of those.

Nothing in the package reads a row back. It works with `core.decision.Decision`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .core.decision import CatPads, Decision, NoTable, Planned, Subject
from .core.plan import Outcome
from .core.wording import describe_pads

_IN_ONNX = (Outcome.ONNX_PADS, Outcome.ONNX_AUTO_PAD)
_ALWAYS_COUNTED = [each.value for each in Outcome if each not in (*_IN_ONNX, Outcome.FLIP)]
_OPTIONAL = ("copied bytes", "mirrored", "reason", "advice")  # columns


@dataclass(frozen=True)
class Row:
    """One site: a convolution or pool with the padding around it, or a pad that stands alone.

    Attributes:
        name: The path of the module, or else the name of the graph's node.
        op: What runs there, such as `conv2d`.
        was: The padding string, the wrapper's class, or the kind of pad, such as `cat`,
            `padding_mode` or `output crop`.
        becomes: `symmetric`, `ceil_mode`, `crop`, `constant pad`, `size-dependent pad` or
            `unchanged`. For an ONNX file the command line also shows `ONNX auto_pad` and
            `ONNX pads`, where the op's node holds the pad.
        kernel: The kernel's size on each axis.
        stride: The stride on each axis.
        dilation: The dilation on each axis.
        padding: The padding that the op itself takes.
        pads: If the op cannot take all of the padding, what your code pads, as (before, after) by
            the remainder of the size `n`. It is `computed` if the amounts follow no such rule.
            In a graph it may count a last cell that no window reads.
        holds_for: `every size`, the remainders that `specialize_for` declared, a least or greatest
            size, or `under this program's guards`.
        reason: Why a pad is left. For `unchanged`, it says what to change, and names your file
            and line unless the graph that you passed does not record them.
        mirrored: The dims on which the op runs flipped, counted from the end.
        copied: With `mirror=True`, the cells that the site copies without and with the mirror.
        advice: What `specialize_for` or `mirror=True` would do to the pad.
        copied_bytes: Given example inputs, the bytes that the site copies before and after the
            conversion.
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
    holds_for: str = "every size"
    reason: str = ""
    mirrored: tuple[int, ...] = ()
    copied: tuple[int, int] | None = None
    advice: str = ""
    copied_bytes: tuple[int, int] | None = None
    _pads_nothing: bool = field(default=False, compare=False, repr=False)


def _row_for(decision: Decision) -> Row:
    subject = decision.subject
    row = Row(
        decision.name,
        subject.value if isinstance(subject, Subject) else subject.name,
        decision.was,
        decision.outcome.value,
        pads=pads_in_words(decision),
        holds_for=sizes_in_words(decision),
        reason=str(decision.reason),
        mirrored=decision.mirrored,
        copied=_plain_pair(decision.copied_cells),
        advice="; ".join(decision.advice),
        copied_bytes=_plain_pair(decision.copied_bytes),
    )
    if not isinstance(decision, Planned) or subject is Subject.PAD:
        return row
    if decision.outcome not in _IN_ONNX:
        row = replace(row, padding=decision.plan.inner, _pads_nothing=_pads_nothing(decision))
    if not decision.kernel_known:
        return row
    kernel, stride, dilation = zip(*decision.op.windows, strict=True)
    return replace(row, kernel=kernel, stride=stride, dilation=dilation)


def _plain_pair(pair: tuple[int, int] | None) -> tuple[int, int] | None:
    return pair and (pair[0], pair[1])


def _pads_nothing(decision: Planned) -> bool:
    plan = decision.plan
    if decision.outcome is not Outcome.SYMMETRIC or any(plan.inner) or any(plan.output_padding):
        return False
    return not (decision.reason or decision.bounds or decision.guard)


def pads_in_words(decision: Decision) -> str:
    """What the model's code pads, where the op cannot hold it; or else the crop in its place."""
    pads = decision.pads
    if isinstance(pads, NoTable):
        return pads.value
    if isinstance(pads, CatPads):
        return f"{describe_pads(pads.table)} on dim {pads.dim}"
    if pads is None:
        return ""
    if decision.outcome in _IN_ONNX:
        return describe_pads(pads)
    if decision.has_pad:  # torch copies for a padding_mode even where that adds no cell
        return describe_pads(pads) or f"(0,0) {pads.mode}"
    assert isinstance(decision, Planned)
    plan = decision.plan
    if any(plan.output_padding):
        return f"output_padding {plan.output_padding}"
    crops = [f"({cut.front},{'rest' if cut.back is None else cut.back})" for cut in plan.crops]
    return "output crop " + " x ".join(crops) if crops else ""


def sizes_in_words(decision: Decision) -> str:
    guard = decision.guard if isinstance(decision, Planned) else None
    limits = [*decision.bounds, *(guard.residues if guard else ())]
    if limits:
        return ", ".join(map(str, limits))
    return "under this program's guards" if decision.under_guards else "every size"


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`. It prints as a table, shows as HTML, and iterates over its rows.

    In the table, the sites that pad nothing share one line.

    Attributes:
        rows: A `Row` for each site.
        flips: With `mirror=True`, a `Row` for each flip. Its `reason` is the op that forced it.
        flipped_bytes: Given example inputs, the bytes that those flips copy.
    """

    rows: tuple[Row, ...]
    flips: tuple[Row, ...] = ()
    flipped_bytes: int = 0

    @staticmethod
    def of(decisions: Sequence[Decision], flipped_bytes: int = 0) -> Report:
        sites = tuple(_row_for(decision) for decision in decisions if not decision.is_flip)
        flips = tuple(_row_for(decision) for decision in decisions if decision.is_flip)
        return Report(sites, flips, flipped_bytes)

    @property
    def copied_bytes(self) -> tuple[int, int] | None:
        """What the sites and flips copy on the example inputs, before and after conversion."""
        total = _total(row.copied_bytes for row in self.rows)
        return total and (total[0], total[1] + self.flipped_bytes)

    @property
    def copied_cells(self) -> tuple[int, int] | None:
        """What pads, crops and flips copy in one call, without and with `mirror=True`."""
        return _total(row.copied for row in self.rows + self.flips)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def summary(self) -> str:
        """One line that counts the sites by what they become."""
        if not self.rows:
            return "No padding sites found."
        counts = ", ".join(f"{count} {name}" for name, count in self._counts().items() if count)
        sentences = [f"{_counted(len(self), 'site')}: {counts}."]
        if self.copied_cells:
            mirrored = sum(bool(row.mirrored) for row in self)
            sentences.append(f"{mirrored} mirrored, with {_counted(len(self.flips), 'flip')}.")
            sentences.append(f"Copied cells: {_before_and_after(self.copied_cells)}.")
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
        rows = tuple(row for row in self.rows if row._pads_nothing)
        return rows if len(rows) > 1 else ()

    def _counts(self) -> dict[str, int]:
        """Count the sites by outcome. Those of an ONNX file are listed only where they occur."""
        return dict.fromkeys(_ALWAYS_COUNTED, 0) | Counter(row.becomes for row in self.rows)

    def _tables(self, style: str, widest: int | None = None) -> Iterator[str]:
        from tabulate import tabulate  # slow to import, and only needed for display

        for table in filter(None, (self._site_table(), self._flip_table())):
            widths = [None] + [widest] * (len(table[0]) - 1) if widest else None
            yield str(tabulate(table, "keys", style, disable_numparse=True, maxcolwidths=widths))

    def _site_table(self) -> list[dict[str, str]]:
        rows = [row for row in self.rows if not row._pads_nothing] if self._folded() else self.rows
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


def _total(pairs: Iterable[tuple[int, int] | None]) -> tuple[int, int] | None:
    known = [pair for pair in pairs if pair]
    return (sum(a for a, _ in known), sum(b for _, b in known)) if known else None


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
