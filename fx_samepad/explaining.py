"""What `explain` adds to the pass's own rows: the options that would help, and measured bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx, nn
from torch.export import ExportedProgram

from . import pipeline
from .core.geometry import NO_PAD, own_sizes
from .core.mirror import mirrored
from .core.plan import plan
from .errors import Untraced
from .integrations.programs import transform_program
from .modules.copies import lenient_copy
from .options import Options
from .report import COMPUTED, CONSTANT, FLIP, REFUSED, SIZE_DEPENDENT, SYMMETRIC, Report, Row
from .watch import Copy, watch

Model = nn.Module | ExportedProgram
Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_BY_MIRRORING = "mirror=True removes it, unless the flips cost more"
_ONLY_EAGERLY = "an eager call simply pads a tensor this small"


class _Converted(NamedTuple):
    model: Model
    rows: list[Row]


def report_on(model: Model, options: Options, inputs: Inputs | None) -> Report:
    converted, rows = _convert(model, options)
    rows = with_advice(rows, options)
    return Report.of(rows) if inputs is None else measured(rows, model, converted, inputs)


def _convert(model: Model, options: Options) -> _Converted:
    if isinstance(model, ExportedProgram):
        return _Converted(*transform_program(model, options))
    refusals = []
    if options.mirror and not isinstance(model, fx.GraphModule):
        try:
            return _Converted(*pipeline.trace(lenient_copy(model), options, None))
        except Untraced as error:
            cause = str(error).splitlines()[0].partition(". Move that code")[0]
            reason = f"mirror=True needs a graph, and {cause}. Explain an exported program instead"
            refusals = [Row(type(model).__name__, "model", "model", REFUSED, reason=reason)]
            options = replace(options, mirror=False)
    module = lenient_copy(model)
    return _Converted(module, pipeline.convert(module, options) + refusals)


def with_advice(rows: Sequence[Row], options: Options) -> list[Row]:
    """Only the mirror itself tells whether flips are worth it, and that would need a trace."""
    rows = [row.advised(_by_specializing(row)) for row in rows]
    if options.mirror:
        return rows
    return [row.advised(_BY_MIRRORING) if _is_even_in_a_mirror(row) else row for row in rows]


def _by_specializing(row: Row) -> str:
    task = row.task
    if row.becomes != SIZE_DEPENDENT or task is None or row.pads == COMPUTED:
        return ""
    period = math.lcm(*(cycle for _, cycle in task.table.cycles))
    sizes = [*own_sizes(len(task.windows)), *(size for size, _ in task.table.cycles)]
    even = []
    for remainder in range(period):
        known = dict.fromkeys(sizes, remainder)
        if plan(replace(task, table=task.table.at(known)), known).outer.is_empty:
            even.append(str(remainder))
    if not even:
        return "specialize_for makes it constant"
    return f"specialize_for removes it at n%{period}={','.join(even)}"


def _is_even_in_a_mirror(row: Row) -> bool:
    task = row.task
    if task is None or not row.has_pad:
        return False
    axes = plan(task).outer.axes
    image = mirrored(task, [dim for dim in range(-len(axes), 0) if axes[dim] != NO_PAD], {})
    return image is not None and plan(image).outer.is_empty


def measured(rows: Sequence[Row], original: Model, converted: Model, inputs: Inputs) -> Report:
    """A copy that no row accounts for gets a row of its own."""
    before, after = watch(original, *inputs), watch(converted, *inputs)
    root = type(original).__name__
    sites = [row for row in rows if row.op != FLIP]
    owned: dict[int, tuple[list[Copy], list[Copy]]] = defaultdict(lambda: ([], []))
    for when, watched in enumerate((before, after)):
        for copy in watched.copies:
            index = row_of(copy, sites, root)
            if index is None:
                index = len(sites)
                sites.append(_row_for(copy, root))
            owned[index][when].append(copy)
    sites = [
        replace(row, copied_bytes=(_size(owned[index][0]), _size(owned[index][1])))
        for index, row in enumerate(sites)
    ]
    sites = [row.advised(_ONLY_EAGERLY) if _still_copies(row) else row for row in sites]
    flips = [row for row in rows if row.op == FLIP]
    return Report.of(sites + flips, max(0, after.flipped - before.flipped) if flips else 0)


def _still_copies(row: Row) -> bool:
    is_folded = row.becomes == SYMMETRIC and not row.reason
    return is_folded and row.copied_bytes is not None and row.copied_bytes[1] > 0


def row_of(copy: Copy, rows: Sequence[Row], root: str) -> int | None:
    """The index of the row on the copy's op, on its maker, or else on a module around the op."""
    names = ["" if row.name == root else row.name for row in rows]
    for path in (copy.op, copy.maker, *_ancestors(copy.op)):
        found = [index for index, name in enumerate(names) if name == path]
        if path not in (copy.op, copy.maker):  # the row of an op there is that op's own
            found = [index for index in found if rows[index].kernel is None]
        if found:
            return next((i for i in found if rows[i].kernel == copy.kernel), found[0])
    # A generated `forward` may run a child's op itself.
    inside = [i for i, name in enumerate(names) if copy.op in _ancestors(name)[:2]]
    return next((i for i in inside if rows[i].kernel == copy.kernel), None)


def _ancestors(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:end]) for end in reversed(range(len(parts)))]


def _row_for(copy: Copy, root: str) -> Row:
    op = f"conv{len(copy.kernel)}d" if copy.kernel else "pool"
    was, becomes = ("output crop", "crop") if copy.is_crop else ("pad", CONSTANT)
    return Row(copy.op or root, op, was, becomes, reason="only the example's run shows it")


def _size(copies: Sequence[Copy]) -> int:
    """Slabs are made one after the other, so only the largest counts."""
    whole = sum(copy.size for copy in copies if not copy.is_slab)
    return whole + max((copy.size for copy in copies if copy.is_slab), default=0)
