"""Capturing a module so that the program's limits are known, and as few as they can be.

Export takes every size on the way to be two or more, and guards on that: a network with a total
stride of 32 then rejects 32x32. A size-oblivious capture has no such guard. It is taken only where
it is needed, since its graph has more arithmetic.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import nn
from torch.export import ExportedProgram

from ...errors import SamePadError
from ...graph.sizes.fakes import sizes_may_be_one
from ..sizes.branches import without_needless_guards
from ..sizes.declared import OpenSizes, Origin
from ..sizes.guards import SizeGuards, Sizes, example_sizes, holds, violates_constraints
from ..sizes.limits import narrowed_in_torch, restore_ranges
from ..sizes.mismatch import UncheckableLimit
from ..sizes.trials import differs, sizes_that_break, takes, with_sizes
from .target import Target

Result = TypeVar("Result")
Capture = Callable[[Any], ExportedProgram]  # takes `dynamic_shapes`


class Capturer:
    """Captures one module as often as it takes. `has_refusal`: some padding code was refused."""

    def __init__(
        self, module: nn.Module, sizes: OpenSizes, capture: Capture, has_refusal: bool
    ) -> None:
        self._sizes, self._capture, self._has_refusal = sizes, capture, has_refusal
        self._origin = Origin(module, sizes, is_as_declared=True)
        self._oblivious: dict[str, ExportedProgram] = {}  # by the repr of their shapes

    def for_converter(
        self, target: Target, finish: Callable[[ExportedProgram, Origin], Result]
    ) -> Result:
        """`finish` a capture without the limits of the Dims, or else one as they are declared.

        The first is right wherever its guards hold. The second needs a check of each limit.
        """
        sizes = self._sizes
        uses_limits = target.checks.ranges or (sizes.has_multiples and target.forms.multiples)
        program = (
            self._without_limits(self._capture) if sizes.declared and not uses_limits else None
        )
        if program is not None and _admits_example(program):
            origin = self._origin._replace(is_as_declared=False)
            # `finish` tries the guards of torch's ops, and drops those that are harmless.
            program = without_needless_guards(program, origin, self._capture, only_own=True)
            try:
                return finish(program, origin)
            except UncheckableLimit:
                if not sizes.has_limits:
                    raise
        return finish(self._capture(sizes.shapes), self._origin)

    def for_torch(self) -> tuple[ExportedProgram, list[str]]:
        """A program, with the limits by which it rejects sizes that were left open."""
        if not self._sizes.declared:
            return self._capture(self._sizes.shapes), []
        program = self._guarded_at_one(self._as_declared())
        limits = self._narrowed(program)
        if not limits or _is_limited_by_assertions(program):
            return program, limits
        try:
            oblivious = self._capture_oblivious_once(self._sizes.shapes)
        except Exception:  # a named Dim tolerates no guard that the first capture did without
            pass
        else:
            fewer = self._narrowed(oblivious)
            if fewer != limits and len(fewer) <= len(limits):
                program, limits = self._guarded_at_one(oblivious), fewer
        if limits and (wide := self._widened):
            return wide, self._narrowed(wide)
        return program, limits

    def _as_declared(self) -> ExportedProgram:
        """Capture with the Dims. If a guard violates them, capture without and restore the ranges.

        A named Dim tolerates no guard, not even one that always holds: torch cannot see that a
        SAME conv and a 1x1 conv of stride 2 give one size, and guards on that at a residual.
        """
        try:
            return self._capture(self._sizes.shapes)
        except Exception as error:
            may_help = violates_constraints(error) and not self._has_refusal
            program = self._without_limits(self._capture) if may_help else None
            if program is None:
                raise
            if not self._narrowed(self._with_declared_ranges(program)):
                return program
            if (wide := self._widened) is None or self._narrowed(wide):
                raise
            return wide

    @functools.cached_property
    def _widened(self) -> ExportedProgram | None:
        """A size-oblivious capture without its needless guards. None if it has no such guard."""
        if (narrow := self._without_limits(self._capture_oblivious_once)) is None:
            return None
        wide = without_needless_guards(
            narrow, self._origin, self._capture_oblivious, only_own=False
        )
        return None if wide is narrow else self._with_declared_ranges(wide)

    def _guarded_at_one(self, program: ExportedProgram) -> ExportedProgram:
        """The program, or one with a guard if the model takes another branch where a Dim is 1.

        `if n > 1` leaves no guard in the usual capture, yet torch runs the program at one.
        """
        guards = SizeGuards(program)
        unchecked = [each for each in _sizes_at_one(guards) if holds(guards.own, each)]
        if not unchecked:
            return program
        oblivious = self._without_limits(self._capture_oblivious_once)
        if oblivious is None:
            self._require_same_outputs(guards, unchecked)
            return program
        own = SizeGuards(oblivious).own
        is_right = all(holds(own, each) for each in unchecked)
        return program if is_right else self._with_declared_ranges(oblivious)

    def _require_same_outputs(self, guards: SizeGuards, trials: Iterable[Sizes]) -> None:
        """Raise if the program takes one of these sizes, and differs from the module there."""
        program, axes, inputs = guards.program, guards.axes, self._sizes.inputs
        for trial in trials:
            if takes(program.module(), inputs, axes, trial) and differs(
                self._origin.module, program, with_sizes(inputs, axes, trial), is_certain=False
            ):
                changed = [f"{size} = {n}" for size, n in trial.items() if n != axes[size].example]
                raise SamePadError(
                    f"the model computes something else at {', '.join(changed)}, and torch would "
                    "not check that. Give that Dim a min of 3 or more, or export at a fixed size."
                )

    def _capture_oblivious(self, shapes: Any) -> ExportedProgram:
        with sizes_may_be_one(True):
            return self._capture(shapes)

    def _capture_oblivious_once(self, shapes: Any) -> ExportedProgram:
        if repr(shapes) not in self._oblivious:
            self._oblivious[repr(shapes)] = self._capture_oblivious(shapes)
        return self._oblivious[repr(shapes)]

    def _without_limits(self, capture: Capture) -> ExportedProgram | None:
        """A capture without the limits of the Dims. None if that fails, or could take minutes."""
        if self._sizes.has_multiples and self._has_refusal:  # such code is slow at any remainder
            return None
        return self._sizes.capture_without_limits(capture)

    def _with_declared_ranges(self, program: ExportedProgram) -> ExportedProgram:
        restore_ranges(program, SizeGuards(program).axes, self._sizes.declared)
        return program

    def _narrowed(self, program: ExportedProgram) -> list[str]:
        return narrowed_in_torch(program, self._origin)


def _admits_example(program: ExportedProgram) -> bool:
    """Whether the example passes the guards. A proof's bound is asserted even if it does not."""
    guards = SizeGuards(program)
    return holds(guards.conditions, example_sizes(guards.axes))


def _is_limited_by_assertions(program: ExportedProgram) -> bool:
    """Whether an assertion, as of a proof's bounds, rejects all that is rejected.

    Any other capture would make the same assertion, so none is worth its time.
    """
    guards = SizeGuards(program)
    rejected = [sizes for sizes, _ in sizes_that_break(guards.conditions, guards.axes)]
    return bool(rejected) and not any(holds(guards.asserted, sizes) for sizes in rejected)


def _sizes_at_one(guards: SizeGuards) -> Iterator[Sizes]:
    """The example's sizes with each Dim at 1, and with all at 1, where their ranges let that by."""
    example = example_sizes(guards.axes)
    changes: dict[object, Sizes] = {}  # by the Dim's symbol
    for size, axis in guards.axes.items():
        for symbol in axis.exported.free_symbols:
            least = int(axis.exported.subs(dict.fromkeys(axis.exported.free_symbols, 1)))
            stated = guards.program.range_constraints.get(axis.exported)
            # torch checks no lower bound of 2 or less.
            if least >= 1 and (stated is None or stated.lower <= max(least, 2)):
                changes.setdefault(symbol, {})[size] = least
    yield from (example | change for change in changes.values())
    if len(changes) > 1:
        yield example | {size: n for change in changes.values() for size, n in change.items()}
