"""Values that repeat with the input size, and how a proof becomes one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .expr import Var
from .sizes import CASE_BUDGET, Region, Undecidable, Unprovable, explore, span

T = TypeVar("T")
U = TypeVar("U")
Cell = tuple[Region, tuple[int, ...]]

_MOST_SOURCES = 4


@dataclass(frozen=True)
class Periodic(Generic[T]):
    """One value for each combination of `variable % period`, in row-major order."""

    variables: tuple[Var, ...]
    periods: tuple[int, ...]
    values: tuple[T, ...]

    @staticmethod
    def constant(value: U) -> Periodic[U]:
        return Periodic((), (), (value,))

    @staticmethod
    def build(
        cycles: Iterable[tuple[Var, int]], value_at: Callable[[dict[Var, int]], U]
    ) -> Periodic[U]:
        """Tabulate `value_at`, with the shortest periods and only the variables that matter."""
        periods = common_periods(cycles)
        if math.prod(periods.values()) > 4 * CASE_BUDGET:
            raise Unprovable(f"its pad repeats only after more than {4 * CASE_BUDGET} sizes")
        full = _tabulated(periods, value_at)
        shortest = {variable: full._shortest_period(variable) for variable in periods}
        needed = {variable: period for variable, period in shortest.items() if period > 1}
        unused = dict.fromkeys(periods, 0)
        return _tabulated(needed, lambda sizes: full.at({**unused, **sizes}))

    @property
    def is_constant(self) -> bool:
        return not self.variables

    @property
    def cycles(self) -> list[tuple[Var, int]]:
        return list(zip(self.variables, self.periods, strict=True))

    def at(self, sizes: Mapping[Var, int]) -> T:
        index = 0
        for variable, period in zip(self.variables, self.periods, strict=True):
            index = index * period + sizes[variable] % period
        return self.values[index]

    def entries(self) -> Iterator[tuple[dict[Var, int], T]]:
        return zip(_residues(dict(self.cycles)), self.values, strict=True)

    def map(self, function: Callable[[T], U]) -> Periodic[U]:
        return Periodic.build(self.cycles, lambda sizes: function(self.at(sizes)))

    def combine(self, other: Periodic[Any], function: Callable[[T, Any], U]) -> Periodic[U]:
        cycles = self.cycles + other.cycles
        return Periodic.build(cycles, lambda sizes: function(self.at(sizes), other.at(sizes)))

    def renamed(self, names: Mapping[Var, Var]) -> Periodic[T]:
        new = {variable: names.get(variable, variable) for variable in self.variables}
        return Periodic.build(
            [(new[variable], period) for variable, period in self.cycles],
            lambda sizes: self.at({variable: sizes[name] for variable, name in new.items()}),
        )

    def _shortest_period(self, variable: Var) -> int:
        period = self.periods[self.variables.index(variable)]
        return next(
            step
            for step in range(1, period + 1)
            if period % step == 0
            and all(self.at({**at, variable: at[variable] + step}) == v for at, v in self.entries())
        )


def common_periods(cycles: Iterable[tuple[Var, int]]) -> dict[Var, int]:
    """For each variable, the least common multiple of its periods."""
    periods: dict[Var, int] = {}
    for variable, period in cycles:
        periods[variable] = math.lcm(period, periods.get(variable, 1))
    return periods


def _residues(periods: Mapping[Var, int]) -> Iterator[dict[Var, int]]:
    for residues in itertools.product(*map(range, periods.values())):
        yield dict(zip(periods, residues, strict=True))


def _tabulated(periods: Mapping[Var, int], value_at: Callable[[dict[Var, int]], U]) -> Periodic[U]:
    values = tuple(value_at(sizes) for sizes in _residues(periods))
    return Periodic(tuple(periods), tuple(periods.values()), values)


def cells(values: Sequence[Any], region: Region | None = None) -> list[Cell]:
    """Split `region` until each of `values` is one whole number in every part."""
    found: list[Cell] = []
    for case in explore(region):
        numbers = [case.constant(value) for value in values]
        if any(number.denominator != 1 for number in numbers):
            raise Undecidable("it is not a whole number")
        found.append((case.region, tuple(int(number) for number in numbers)))
    return found


def fit(parts: Sequence[Cell]) -> Periodic[tuple[int, ...]]:
    """The table on the fewest sizes that agrees with every part.

    Sizes that no part covers are those that the original code rejects, so any value serves.
    """
    split = dict.fromkeys(var for region, _ in parts for var in region if var.dim != "flag")
    periods = {var: period for var in split if (period := _period(var, parts)) > 1}
    for count in range(min(len(periods), _MOST_SOURCES) + 1):
        for variables in itertools.combinations(periods.items(), count):
            table = _fill(dict(variables), parts)
            if table is not None:
                return table
    raise Undecidable("it is not the same for all sizes with one remainder")


def _period(var: Var, parts: Sequence[Cell]) -> int:
    spans = [span(region, var) for region, _ in parts]
    if var.dim == "rank":
        ends = [s.start + s.step * ((s.length or 1) - 1) for s in spans]
        return max(ends) - min(s.start for s in spans) + 1
    return math.lcm(*(s.step for s in spans))


def _fill(periods: dict[Var, int], parts: Sequence[Cell]) -> Periodic[tuple[int, ...]] | None:
    if math.prod(periods.values()) > CASE_BUDGET:
        return None
    table: dict[tuple[int, ...], tuple[int, ...]] = {}
    for region, value in parts:
        met = []
        for var, period in periods.items():
            start, step, length = span(region, var)
            cycle = period // math.gcd(period, step)
            met.append([(start + step * q) % period for q in range(min(length or cycle, cycle))])
        if any(table.setdefault(key, value) != value for key in itertools.product(*met)):
            return None
    return Periodic.build(periods.items(), lambda at: table.get(tuple(at.values()), parts[0][1]))
