"""The tripwire: the code must do with real sizes what it did with symbolic ones."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from ...core.expr import Size, Var, rank_of, size_of
from ...core.refusal import Refused
from ...core.sizes import Region, span
from .. import refusals
from ..introspection import bytecode
from ..symbolic.shape_env import SizeHints, evaluate
from ..symbolic.state import Budget
from .arguments import ArgumentKind, CallKind
from .runner import Run, Runner, needs_real_value

_MOST_REPLAYS = 12
_NEAR, _FAR = 5, 1000  # how far into a run's region its real sizes lie


def replay_some(runner: Runner, runs: Sequence[Run]) -> None:
    """Run an even sample again. Each replay has a budget of its own."""
    for run in runs[:: 1 + len(runs) // _MOST_REPLAYS]:
        _replay(replace(runner, budget=Budget(runner.budget.units)), run)


def _replay(runner: Runner, run: Run) -> None:
    is_checked = False
    for distance in (_NEAR, _FAR):
        hints = functools.partial(_hint, runner.call_kind, run.region, distance)
        if _takes_same_path(run, hints):
            _compare(run, runner.replay(run, hints), hints)
            is_checked = True
    if run.error is not None and not is_checked and not bytecode.was_raised_on_purpose(run.error):
        raise Refused(needs_real_value(run.error))


def _takes_same_path(run: Run, hints: SizeHints) -> bool:
    branches = run.recorder.shape_env.unproved
    return all(bool(evaluate(condition, hints)) == truth for condition, truth in branches)


def _compare(run: Run, real: Run, hints: SizeHints) -> None:
    if real.refusal:
        raise Refused(real.refusal)
    if run.error is not None and type(real.error) is not type(run.error):
        raise Refused(needs_real_value(run.error))
    same = real.transcript(hints) == run.transcript(hints)
    if run.error is None and (real.error or not same):
        raise Refused(refusals.NOT_CONFIRMED)


def _hint(call_kind: CallKind, region: Region, distance: int, var: Var) -> Size:
    if var.dim == "value":  # the arguments are the first steps
        traced = [a for a in call_kind if a.kind in (ArgumentKind.TENSOR, ArgumentKind.NUMBER)]
        return traced[var.owner].example
    # Once the rank is known, an axis has two names, and both must give one size.
    ranks = span(region, rank_of(var.owner))
    if isinstance(var.dim, int) and ranks.length == 1 and var not in region:
        axis = var.dim % ranks.start
        from_back, from_front = size_of(var.owner, axis - ranks.start), size_of(var.owner, axis)
        var = from_front if from_front in region else from_back
    return span(region, var).member(distance)
