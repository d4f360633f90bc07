"""Capturing a module so that the program's limits are known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import sympy
from torch import nn
from torch.export import ExportedProgram

from ...core.decision import Decision
from ...errors import SamePadError
from ...graph.sizes.fakes import sizes_may_be_one
from ..sizes.branches import without_needless_guards
from ..sizes.declared import OpenSizes, Origin
from ..sizes.guards import SizeGuards, Sizes, violates_constraints
from ..sizes.limits import admits_example, narrowed_in_torch, restore_ranges
from ..sizes.mismatch import Unchecked
from ..sizes.trials import differs, holds, takes, with_sizes
from .target import Target

Artefact = TypeVar("Artefact")


def with_fewest_limits(
    target: Target,
    module: nn.Module,
    sizes: OpenSizes,
    decisions: Iterable[Decision],
    capture: Callable[[Any], ExportedProgram],
    finish: Callable[[ExportedProgram, Origin], Artefact],
) -> Artefact:
    """`finish` a capture without the limits of the Dims, or else one as `sizes` declares them.

    The first is right at every size that its guards admit. The second needs a check of each limit.
    """
    if _gains_without_limits(target, sizes, decisions):
        program = sizes.capture_without_limits(capture)
        if program is not None and admits_example(program):
            origin = Origin(module, sizes, is_as_declared=False)
            # `finish` tries the guards of torch's ops, and drops those that are harmless.
            program = without_needless_guards(program, origin, capture, only_own=True)
            try:
                return finish(program, origin)
            except Unchecked:
                if not sizes.has_limits:
                    raise
    return finish(capture(sizes.shapes), Origin(module, sizes, is_as_declared=True))


def _gains_without_limits(target: Target, sizes: OpenSizes, decisions: Iterable[Decision]) -> bool:
    if not sizes.declared or target.checks.ranges:
        return False
    return not (sizes.has_multiples and (target.forms.multiples or _has_refusal(decisions)))


def _has_refusal(decisions: Iterable[Decision]) -> bool:
    """Padding code that was refused can take minutes to export at sizes of any remainder."""
    return any(decision.is_refusal for decision in decisions)


def capture_for_torch(
    module: nn.Module,
    sizes: OpenSizes,
    decisions: Iterable[Decision],
    capture: Callable[[Any], ExportedProgram],
) -> tuple[ExportedProgram, list[str]]:
    """A program, with the limits by which it rejects sizes that were left open.

    Export takes every size on the way to be two or more, and guards on that: a network with a
    total stride of 32 then rejects 32x32. A wary capture, which does not assume it, has no such
    guard. It is taken only where it is needed, since its graph has more arithmetic.
    """
    if not sizes.declared:
        return capture(sizes.shapes), []
    origin = Origin(module, sizes, is_as_declared=True)
    made: dict[str, ExportedProgram] = {}

    def capture_anew(shapes: Any) -> ExportedProgram:
        with sizes_may_be_one(True):
            return capture(shapes)

    def capture_warily(shapes: Any) -> ExportedProgram:
        if repr(shapes) not in made:
            made[repr(shapes)] = capture_anew(shapes)
        return made[repr(shapes)]

    @functools.cache
    def widened() -> ExportedProgram | None:
        """A wary capture without the guards that it does not need. None if there are none."""
        if (narrow := _without_limits(sizes, decisions, capture_warily)) is None:
            return None
        wide = without_needless_guards(narrow, origin, capture_anew, only_own=False)
        return None if wide is narrow else _with_declared_ranges(wide, sizes)

    program = _as_declared(origin, decisions, capture, widened)
    program = _right_at_one(program, module, sizes, decisions, capture_warily)
    limits = narrowed_in_torch(program, origin)
    if limits and (wary := _wary_with_fewer(limits, origin, capture_warily)):
        program, limits = _right_at_one(wary[0], module, sizes, decisions, capture_warily), wary[1]
    if limits and (wide := widened()):
        return wide, narrowed_in_torch(wide, origin)
    return program, limits


def _wary_with_fewer(
    limits: list[str], origin: Origin, capture_warily: Callable[[Any], ExportedProgram]
) -> tuple[ExportedProgram, list[str]] | None:
    """A wary capture with its limits, if those are an improvement."""
    try:
        wary = capture_warily(origin.sizes.shapes)
    except Exception:  # a named Dim tolerates no guard that the first capture did without
        return None
    fewer = narrowed_in_torch(wary, origin)
    return None if fewer == limits or len(fewer) > len(limits) else (wary, fewer)


def _without_limits(
    sizes: OpenSizes, decisions: Iterable[Decision], capture: Callable[[Any], ExportedProgram]
) -> ExportedProgram | None:
    """A capture without the limits of the Dims. None if that fails, or could take minutes."""
    if sizes.has_multiples and _has_refusal(decisions):
        return None
    return sizes.capture_without_limits(capture)


def _with_declared_ranges(program: ExportedProgram, sizes: OpenSizes) -> ExportedProgram:
    restore_ranges(program, SizeGuards(program, is_as_declared=False).axes, sizes.declared)
    return program


def _as_declared(
    origin: Origin,
    decisions: Iterable[Decision],
    capture: Callable[[Any], ExportedProgram],
    widened: Callable[[], ExportedProgram | None],
) -> ExportedProgram:
    """A named Dim tolerates no guard, not even one that holds at every size.

    torch cannot see that a SAME conv and a 1x1 conv of stride 2 give one size, and guards on that
    where a residual adds them. Such a model is captured without its Dims, and gets their ranges.
    """
    sizes = origin.sizes
    try:
        return capture(sizes.shapes)
    except Exception as error:
        may_help = violates_constraints(error) and not _has_refusal(decisions)
        program = sizes.capture_without_limits(capture) if may_help else None
        if program is None:
            raise
        if not narrowed_in_torch(_with_declared_ranges(program, sizes), origin):
            return program
        if (wide := widened()) is None or narrowed_in_torch(wide, origin):
            raise
        return wide


def _right_at_one(
    program: ExportedProgram,
    module: nn.Module,
    sizes: OpenSizes,
    decisions: Iterable[Decision],
    capture_warily: Callable[[Any], ExportedProgram],
) -> ExportedProgram:
    """The program, or one with a guard if the model takes another branch where a Dim is 1.

    `if n > 1` leaves no guard in the usual capture, yet torch runs the program at one.
    """
    guards = SizeGuards(program, is_as_declared=False)
    unchecked = [each for each in _sizes_at_one(program, guards) if _admits(guards, each)]
    if not unchecked:
        return program
    wary = _without_limits(sizes, decisions, capture_warily)
    if wary is None:
        _try_each(unchecked, program, module, sizes, guards)
        return program
    wary_guards = SizeGuards(wary, is_as_declared=False)
    if all(_admits(wary_guards, each) for each in unchecked):
        return program
    return _with_declared_ranges(wary, sizes)


def _sizes_at_one(program: ExportedProgram, guards: SizeGuards) -> Iterator[Sizes]:
    """The example's sizes with each Dim at 1, and with all at 1, where their ranges let that by."""
    one = sympy.Integer(1)
    example = {size: sympy.Integer(axis.example) for size, axis in guards.axes.items()}
    changes: dict[sympy.Symbol, Sizes] = {}
    for size, axis in guards.axes.items():
        for symbol in axis.exported.free_symbols:
            least = axis.exported.xreplace(dict.fromkeys(axis.exported.free_symbols, one))
            stated = program.range_constraints.get(axis.exported)
            # torch checks no lower bound of 2 or less.
            if least >= 1 and (stated is None or stated.lower <= max(least, 2)):
                changes.setdefault(symbol, {})[size] = least
    yield from (example | change for change in changes.values())
    if len(changes) > 1:
        yield example | {size: n for change in changes.values() for size, n in change.items()}


def _admits(guards: SizeGuards, sizes: Sizes) -> bool:
    """Whether the model's own code goes the example's way at these sizes."""
    return all(holds(each, sizes) for each, is_own in guards.conditions.items() if is_own)


def _try_each(
    trials: Iterable[Sizes],
    program: ExportedProgram,
    module: nn.Module,
    sizes: OpenSizes,
    guards: SizeGuards,
) -> None:
    """Where there is no second capture, the outputs have to show the branch."""
    for trial in trials:
        inputs = with_sizes(sizes.inputs, guards.axes, trial)
        if takes(program.module(), sizes.inputs, guards.axes, trial) and differs(
            module, program, inputs, is_certain=False
        ):
            changed = [
                f"{size} = {n}" for size, n in trial.items() if n != guards.axes[size].example
            ]
            raise SamePadError(
                f"the model computes something else at {', '.join(changed)}, and torch would not "
                "check that. Give that Dim a min of 3 or more, or export at a fixed size."
            )
