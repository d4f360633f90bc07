"""A task as it looks in a mirror.

The last window of the original is the first of the mirrored op. So the new left pad is the number
of cells by which that window passes the end, and the new right pad is the old left one:

    TensorFlow, k=3, s=2     n even (0, 1), n odd (1, 1)
    in the mirror            n even (1, 0), n odd (1, 1), which is torch's padding=1
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from .expr import Var
from .geometry import own_sizes
from .plan import Task, plan, snug_pads


def mirrored(task: Task, dims: Collection[int], known: Mapping[Var, int]) -> Task | None:
    """The task that gives the flipped output, from the input and the kernel flipped along `dims`.

    `known` holds those of the input's own sizes that are known, up to the stride. The result is
    None if the mirrored op would have to drop cells of its input.
    """
    is_transposed = task.kind == "conv_transpose"
    sides = task.table.axes if is_transposed else snug_pads(task, known)
    axes = list(task.table.axes)
    for dim in dims:
        if min(map(min, sides[dim].values)) < 0:
            return None
        axes[dim] = sides[dim].map(lambda pair: (pair[1], pair[0]))
    result = replace(task, table=replace(task.table, axes=tuple(axes)))
    if is_transposed:
        return result

    # What is known goes into the table, since a later plan may not be told of it.
    tidy = plan(replace(result, fold="none"), known).outer.axes
    for dim in dims:
        if own_sizes(len(axes))[dim] in known:
            axes[dim] = tidy[dim]
    return replace(task, table=replace(task.table, axes=tuple(axes)))
