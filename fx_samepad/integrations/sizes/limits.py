"""The limits of a program: the conditions on its inputs' sizes that a runtime has to check."""

from __future__ import annotations

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import sympy
from torch import fx
from torch.export import ExportedProgram

from ...core.expr import ENDLESS
from ...errors import SamePadError
from ...verification.inputs import InputDim
from .declared import Declared, Origin
from .guards import (
    Axes,
    Condition,
    SizeGuards,
    Sizes,
    adopt_ranges,
    as_python,
    limit_range,
    truth_over,
)
from .trials import MOST_TRIES, needed_among, sizes_that_break, takes


@dataclass
class Limits:
    """The conditions to check. One that only bounds a size is in `ranges`, the rest in `others`."""

    axes: Axes
    exported_with: Mapping[InputDim, Declared]  # the open axes, as the program itself declares them
    ranges: dict[sympy.Symbol, tuple[int, int]] = field(default_factory=dict)
    others: list[Condition] = field(default_factory=list)

    @property
    def conditions(self) -> list[Condition]:
        bounds = []
        for size, (least, most) in self.ranges.items():
            if least == most:
                bounds.append(sympy.Eq(size, least))
            else:
                bounds += [size >= least] * (least > 1) + [size <= most] * (most < ENDLESS)
        return bounds + self.others

    def add(self, condition: Condition) -> None:
        if truth_over(condition, dict.fromkeys(condition.free_symbols, (1, ENDLESS))):
            return
        size, *more = condition.free_symbols
        ends = None if more else _as_range(condition, size, self.axes[size].example)
        if ends is None:
            self.others.append(condition)
            return
        least, most = self.ranges.get(size, ends)
        self.ranges[size] = max(least, ends[0]), min(most, ends[1])

    def hand_ranges_to(self, program: ExportedProgram) -> None:
        """Leave it to the program's `range_constraints` to state the ranges that they can."""
        for size in list(self.ranges):
            if (symbol := self.axes[size].exported).is_Symbol:
                least, most = self.ranges.pop(size)
                limit_range(program, symbol, least, most if most < ENDLESS else None)

    def narrowed(self, origin: Origin | None) -> list[str]:
        """A line on each limit that excludes a size which was left open and the model takes."""
        if origin is not None:
            return self.ruled_out(origin.sizes.declared, _model_takes(origin, self.axes))
        # Nearly every program takes each size on its way to be more than one.
        others = [c for c in self.others if not (isinstance(c, sympy.Ne) and c.rhs == 1)]
        return replace(self, others=others).ruled_out(self.exported_with, lambda sizes: True)

    def ruled_out(
        self, declared: Mapping[InputDim, Declared], is_wanted: Callable[[Sizes], bool]
    ) -> list[str]:
        """A line on each limit that excludes some declared sizes for which `is_wanted` holds."""
        conditions = self.conditions + _fixed_against(declared, self.axes)
        found = excluded_sizes(conditions, self.axes, declared, is_wanted)
        return [self._describe(each, sizes, declared) for each, sizes in found.items()]

    def _describe(
        self, condition: Condition, sizes: Sizes, declared: Mapping[InputDim, Declared]
    ) -> str:
        """A condition in the user's names, as in "h % 2 == 0, which rules out h=9"."""
        names = {size: declared.get(a.place, Declared()).name for size, a in self.axes.items()}
        own = [size for size in condition.free_symbols if names[size]]
        if len({names[size] for size in own}) < len(own):  # `h == h` would say nothing
            own = []
        renamed = {size: sympy.Symbol(names[size], integer=True, positive=True) for size in own}
        example = ", ".join(f"{renamed.get(size, size)}={n}" for size, n in sizes.items())
        return f"{as_python(condition.xreplace(renamed))}, which rules out {example}"


def excluded_sizes(
    conditions: Collection[Condition],
    axes: Axes,
    declared: Mapping[InputDim, Declared],
    is_wanted: Callable[[Sizes], bool],
) -> dict[Condition, Sizes]:
    """The conditions that exclude declared sizes for which `is_wanted` holds, each with one."""
    found: dict[Condition, Sizes] = {}
    tries: Counter[Condition] = Counter()
    for sizes, broken in sizes_that_break(conditions, axes):
        changed = {size: n for size, n in sizes.items() if n != axes[size].example}
        asked = {size: declared.get(axes[size].place) for size in changed}
        if not all(axis and axis.admits(changed[size]) for size, axis in asked.items()):
            continue
        if found.keys() & broken or min(tries[each] for each in broken) >= MOST_TRIES:
            continue
        tries.update(broken)
        if is_wanted(sizes):
            found |= dict.fromkeys(broken, changed)
    return found


def _model_takes(origin: Origin, axes: Axes) -> Callable[[Sizes], bool]:
    if isinstance(origin.module, fx.GraphModule):  # it rejects sizes that its own model took
        return lambda sizes: True
    return functools.partial(takes, origin.module, origin.sizes.inputs, axes)


def find_limits(program: ExportedProgram, origin: Origin | None) -> Limits:
    return _needed_limits(read_guards(program, origin), origin)


def _needed_limits(guards: SizeGuards, origin: Origin | None) -> Limits:
    """Keep the model's own conditions, and those of torch's ops that a trial shows to matter.

    With no module to try it against, a program is held to all that torch would check.
    """
    own = guards.own
    of_ops = [each for each, is_own in guards.conditions.items() if not is_own]
    if origin is None:
        return _limits_of(own + [each for each in of_ops if not _excludes_only_one(each)], guards)
    return _limits_of(own + needed_among(of_ops, own, guards.program, guards.axes, origin), guards)


def limits_of_a_trace(program: ExportedProgram, origin: Origin) -> Limits:
    """The program's limits, with the sizes that its branches fixed, which a trace leaves open."""
    guards = read_guards(program, origin)
    limits = _needed_limits(guards, origin)
    for each in (
        _fixed_against(origin.sizes.declared, guards.axes) if guards.has_own_equation else ()
    ):
        limits.add(each)
    return limits


def limits_in_torch(program: ExportedProgram) -> Limits:
    """The limits that torch checks, with even the guards that only chose a memory layout."""
    guards = SizeGuards(program)
    return _limits_of([each for each in guards.conditions if not _excludes_only_one(each)], guards)


def narrowed_in_torch(program: ExportedProgram, origin: Origin) -> list[str]:
    """A line on each limit by which torch rejects an open size that the model takes."""
    limits = limits_in_torch(program)
    model_takes = _model_takes(origin, limits.axes)
    program_takes = functools.partial(takes, program.module(), origin.sizes.inputs, limits.axes)
    return limits.ruled_out(
        origin.sizes.declared, lambda sizes: not program_takes(sizes) and model_takes(sizes)
    )


def read_guards(program: ExportedProgram, origin: Origin | None) -> SizeGuards:
    """Read the program's guards, and raise on one that no runtime can check."""
    guards = SizeGuards(program, origin is None or origin.is_as_declared)
    if guards.on_numbers:
        raise SamePadError(
            f"the program needs {as_python(guards.on_numbers[0])} of an input that is a number, "
            "and no runtime checks that. Leave that input out of dynamic_shapes."
        )
    return guards


def limits_after_lowering(
    before: SizeGuards, lowered: ExportedProgram, origin: Origin | None
) -> Limits:
    """The limits of `lowered`, which a converter decomposed from the program behind `before`.

    A decomposition that turns a size into a number leaves an equation. That is always checked,
    since the sizes at which a trial would show it can be far apart.
    """
    guards, conditions = read_guards(lowered, origin), dict(before.conditions)
    for condition, is_own in guards.conditions.items():
        conditions.setdefault(condition, is_own or isinstance(condition, sympy.Eq))
    guards.conditions, guards.declared = conditions, before.declared
    return _needed_limits(guards, origin)


def _limits_of(conditions: Collection[Condition], guards: SizeGuards) -> Limits:
    limits = Limits(guards.axes, guards.declared)
    for condition in conditions:
        limits.add(condition)
    return limits


def _excludes_only_one(condition: Condition) -> bool:
    """Whether it holds at all sizes from 2 on. Export assumes that, and torch does not check it."""
    return bool(truth_over(condition, dict.fromkeys(condition.free_symbols, (2, ENDLESS))))


def _fixed_against(declared: Mapping[InputDim, Declared], axes: Axes) -> list[Condition]:
    return [
        sympy.Eq(size, axis.exported)
        for size, axis in axes.items()
        if axis.place in declared and axis.exported.is_Integer
    ]


def _as_range(condition: Condition, size: sympy.Symbol, example: int) -> tuple[int, int] | None:
    """The least and the greatest size at which it holds, if it holds at all those between."""

    def over(least: int, most: int) -> bool | None:
        return truth_over(condition, {size: (least, most)})

    if not over(example, example):
        return None
    below, above = range(example, 0, -1), range(example, ENDLESS + 1)
    least = below[bisect.bisect_left(below, True, key=lambda n: not over(n, example)) - 1]
    most = ENDLESS
    if not over(example, most):
        most = above[bisect.bisect_left(above, True, key=lambda n: not over(example, n)) - 1]
    outside = [ends for ends in ((1, least - 1), (most + 1, ENDLESS)) if ends[0] <= ends[1]]
    return (least, most) if all(over(*ends) is False for ends in outside) else None


def restore_ranges(
    program: ExportedProgram, axes: Axes, declared: Mapping[InputDim, Declared]
) -> None:
    """Give a program that was captured without them the `min` and `max` of its Dims."""
    for axis in axes.values():
        asked = declared.get(axis.place)
        if asked is None or not axis.exported.free_symbols:
            continue
        symbol, *more = axis.exported.free_symbols
        step, offset = sympy.diff(axis.exported, symbol), axis.exported.subs(symbol, 0)
        if not more and step.is_Integer and step > 0:
            most = asked.most and (asked.most - offset) // step
            limit_range(program, symbol, -((offset - asked.least) // step), most)
    adopt_ranges(program)
