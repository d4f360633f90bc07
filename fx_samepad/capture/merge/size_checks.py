"""The sizes at which the user's code raises, as conditions that a graph can check.

    if n % 2: raise ValueError(...)      ->      torch._assert(n % 2 == 0, ...)

A run that raised took some branches on its way. The fewest of those that no accepted run could
have taken give one check.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...core.expr import Expr, Size, flag, variables_in
from ...core.refusal import Location, Refused
from ...core.sizes import Case, Region, Undecidable, explore
from ...errors import describe
from .. import frames, refusals
from ..paths.runner import Run
from ..symbolic.shape_env import BranchTaken

_OPPOSITES = {"gt": "le", "lt": "ge", "ge": "lt", "le": "gt", "eq": "ne", "ne": "eq"}


class SizeCheck(NamedTuple):
    """The code raises wherever all of the branches hold."""

    branches: tuple[BranchTaken, ...]
    complaint: str
    location: Location | None  # of the `raise`

    @property
    def last_step(self) -> int:
        """The latest step whose result it measures."""
        return max(var.owner for branch in self.branches for var in variables_in(branch.condition))

    @property
    def ways_out(self) -> list[Expr]:
        """Comparisons, of which an accepted input meets at least one."""
        return [_comparison(condition, not truth) for condition, truth in self.branches]


def size_checks(rejected: Sequence[Run], accepted: Sequence[Region]) -> list[SizeCheck]:
    """In the order in which the code checks, since a size may exist only at a checked rank."""
    found: list[SizeCheck] = []
    for run in sorted(filter(_is_a_check, rejected), key=_branch_count):
        branches = run.recorder.shape_env.branches
        if not any(set(known.branches) <= set(branches) for known in found):
            assert run.error is not None
            location = frames.location_of(run.error)
            found.append(SizeCheck(_decisive(run, accepted), describe(run.error), location))
    return found


def _branch_count(run: Run) -> int:
    return len(run.recorder.shape_env.branches)


def _is_a_check(run: Run) -> bool:
    """Whether the code meant to raise. It also trips over ranks, which are left to the ops."""
    shape_env = run.recorder.shape_env
    if shape_env.has_wrong_rank:
        return False
    assert run.error is not None
    asked = [var for branch in shape_env.branches for var in variables_in(branch.condition)]
    has_tripped = isinstance(run.error, LookupError) or "unpack" in str(run.error)
    return not has_tripped or any(var.dim != "rank" for var in asked)


def _decisive(run: Run, accepted: Sequence[Region]) -> tuple[BranchTaken, ...]:
    branches = run.recorder.shape_env.branches

    def rule_out_accepted(some: Sequence[BranchTaken]) -> bool:
        return not any(_admits(region, some) for region in accepted)

    # After the first branch that sets it apart, a run may measure steps that no graph has.
    starts = (list(branches[:count]) for count in range(1, len(branches) + 1))
    decisive = next(filter(rule_out_accepted, starts), None)
    if decisive is None:
        raise Refused(refusals.NOT_CONFIRMED)
    for branch in decisive[:-1]:
        fewer = [other for other in decisive if other != branch]
        if rule_out_accepted(fewer):
            decisive = fewer
    return tuple(decisive)


def _admits(region: Region, branches: Sequence[BranchTaken]) -> bool:
    return any(all(map(functools.partial(_gives, prover), branches)) for prover in explore(region))


def _gives(prover: Case, branch: BranchTaken) -> bool:
    try:
        return prover.truth(branch.condition) == branch.truth
    except Undecidable:
        return prover.truth(flag(branch.condition)) == branch.truth


def _comparison(condition: Size, truth: bool) -> Expr:
    if not (isinstance(condition, Expr) and condition.op in _OPPOSITES):
        condition = Expr("ne", (condition, 0))
    return condition if truth else Expr(_OPPOSITES[condition.op], condition.args)
