"""The sizes that a program's limits rule out, in words.

length < 1920 + 1920*((length - 1) // 1920)    ->    every length that is a multiple of 1,920
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import sympy

from ...core.expr import ENDLESS
from ...core.sizes import Progression, span
from ...verification.inputs import InputDim
from .cases import is_provable, regions_by_truth, variable
from .guards import Condition, Sizes, as_python, example_sizes
from .limits import Limits
from .trials import MOST_TRIES, sizes_that_break

_MOST_SHOWN = 6


class Rejected(NamedTuple):
    words: str  # as in "a length below 961"
    samples: Sequence[Sizes] = ()  # a few of them, if they recur inside the range


def rejected_by(limits: Limits, name: Callable[[InputDim], str]) -> list[Rejected]:
    """Describe the sizes that the limits rule out. `name` gives an axis a noun, as "height"."""
    by_axis: dict[sympy.Symbol, list[Condition]] = defaultdict(list)
    joint: list[Condition] = []  # on several axes, or beyond the prover
    for condition in limits.others:
        size, *more = condition.free_symbols
        (joint if more or not is_provable(condition) else by_axis[size]).append(condition)
    found: list[Rejected] = []
    for size, axis in limits.axes.items():
        found += _on_one_axis(size, by_axis[size], limits, name(axis.place))
    return found + list(_by_formula(joint, limits, name))


def _on_one_axis(
    size: sympy.Symbol, conditions: Sequence[Condition], limits: Limits, noun: str
) -> Iterator[Rejected]:
    least, most = limits.ranges.get(size, (1, ENDLESS))
    gaps = _gaps(size, conditions, least)
    recurring = [gap for gap in gaps if gap.length is None and gap.member(1) <= most]
    single = {
        n
        for gap in gaps
        if gap not in recurring
        for n in map(gap.member, range(gap.length or 1))
        if n <= most and not any((n - each.start) % each.step == 0 for each in recurring)
    }
    while least in single:
        single.remove(least)
        least += 1
    if least > 1:
        yield Rejected(f"a {noun} below {least:,}")
    if most < ENDLESS:
        yield Rejected(f"a {noun} above {most:,}")
    if single:
        yield Rejected(f"a {noun} of {_listed(single)}")
    if recurring:
        example = limits.axes[size].example
        later = (gap.member(max(0, (example - gap.start) // gap.step + 1)) for gap in recurring)
        nearest = [example_sizes(limits.axes) | {size: n} for n in sorted(later)[:MOST_TRIES]]
        samples = _samples(conditions, limits, nearest)
        yield Rejected(f"every {noun} that {_remainders(recurring)}", samples)


def _gaps(size: sympy.Symbol, conditions: Sequence[Condition], least: int) -> list[Progression]:
    """The sizes from `least` on at which some condition fails."""
    within = {variable(size): Progression(least, 1, None)}
    regions = (regions_by_truth([condition], within).get((False,), []) for condition in conditions)
    return list({span(region, variable(size)): None for region in itertools.chain(*regions)})


def _remainders(gaps: Sequence[Progression]) -> str:
    period = math.lcm(*(gap.step for gap in gaps))
    hit = {n for gap in gaps for n in range(gap.start % gap.step, period, gap.step)}
    period = next(d for d in sympy.divisors(period) if {(n + d) % period for n in hit} == hit)
    hit = {n % period for n in hit}
    missed = set(range(period)) - hit
    if not missed:
        return f"is {max(gap.start for gap in gaps):,} or more"
    if period == 2:
        return "is odd" if 1 in hit else "is even"
    if {0} in (hit, missed):
        return f"is {'not ' * (missed == {0})}a multiple of {period:,}"
    if len(missed) < len(hit):
        return f"does not leave {_listed(missed)} when divided by {period:,}"
    return f"leaves {_listed(hit)} when divided by {period:,}"


def _listed(numbers: Collection[int]) -> str:
    """The numbers in words, as in "3, 8 to 11 or 40"."""
    runs = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    parts = []
    for run in ([n for _, n in members] for _, members in runs):
        parts += [f"{run[0]:,} to {run[-1]:,}"] if len(run) > 2 else [f"{n:,}" for n in run]
    if len(parts) > _MOST_SHOWN:
        parts[_MOST_SHOWN:] = ["others"]
    return " or ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _by_formula(
    conditions: Sequence[Condition], limits: Limits, name: Callable[[InputDim], str]
) -> Iterator[Rejected]:
    """Quote each condition that some sample breaks. torch leaves many that hold at every size."""
    for condition in conditions:
        if not (samples := _samples([condition], limits)):
            continue
        nouns = {size: name(a.place) for size, a in limits.axes.items() if condition.has(size)}
        if isinstance(condition, sympy.Eq) and set(condition.args) == nouns.keys():
            yield Rejected("a {} that differs from the {}".format(*nouns.values()), samples)
            continue
        sample = " with ".join(f"a {noun} of {samples[0][n]:,}" for n, noun in nouns.items())
        named = {size: sympy.Symbol(noun, integer=True) for size, noun in nouns.items()}
        with sympy.evaluate(False):
            formula = as_python(condition.xreplace(named))
        yield Rejected(f"{sample}, and all other sizes that break {formula}", samples)


def _samples(
    conditions: Collection[Condition], limits: Limits, first: Sequence[Sizes] = ()
) -> list[Sizes]:
    """Sizes inside the ranges that break one of the conditions, starting with those in `first`."""
    found = [*first, *(sizes for sizes, _ in sizes_that_break(conditions, limits.axes))]
    ranges = limits.ranges.items()
    return [sizes for sizes in found if all(a <= sizes[n] <= b for n, (a, b) in ranges)]
