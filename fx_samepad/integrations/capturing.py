"""Capturing a module for a runtime that drops guards, so that the program's limits are known."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn
from torch.export import ExportedProgram

from ..report import REFUSED, Row
from .limits import Origin, admits_example
from .mismatch import Unchecked
from .open_sizes import OpenSizes
from .targets import Target

Artefact = TypeVar("Artefact")


def with_fewest_limits(
    target: Target,
    module: nn.Module,
    sizes: OpenSizes,
    rows: Iterable[Row],
    capture: Callable[[Any], ExportedProgram],
    finish: Callable[[ExportedProgram, Origin], Artefact],
) -> Artefact:
    """`finish` a capture without the limits of the Dims, or else one as `sizes` declares them.

    The first is right at every size that its guards admit. The second needs a check of each limit.
    """
    if _gains_without_limits(target, sizes, rows):
        program = sizes.capture_without_limits(capture)
        if program is not None and admits_example(program):
            try:
                return finish(program, Origin(module, sizes, is_as_declared=False))
            except Unchecked:
                if not sizes.has_limits:
                    raise
    return finish(capture(sizes.shapes), Origin(module, sizes, is_as_declared=True))


def _gains_without_limits(target: Target, sizes: OpenSizes, rows: Iterable[Row]) -> bool:
    if not sizes.declared or target.checks_ranges:
        return False
    # Padding code that was refused can take minutes to export at sizes of any remainder.
    needs_multiples = target.uses_multiples or any(row.becomes == REFUSED for row in rows)
    return not (sizes.has_multiples and needs_multiples)
