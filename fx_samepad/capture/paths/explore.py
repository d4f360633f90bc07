"""Running a `forward` down each of its paths, until those cover every size."""

from __future__ import annotations

import itertools
from collections import deque

from ...core.refusal import Refusal, Refused
from ...core.sizes import Region
from ...graph.nodes.dialects import read_call
from .. import frames, refusals
from ..symbolic.pad_usage import PadUsage
from ..symbolic.recorder import Recorder
from .checks import check_runs
from .independence import Independence
from .runner import Run, Runner, needs_real_value

# Up to this many runs, every path has one, and the proof rests on no reading of frames.
_EXHAUSTIVE_RUNS = 24
# A module that has shown no padding after this many runs and this much work is left alone.
_GLANCE_RUNS, _GLANCE_UNITS = 8, 4000


def run_every_path(runner: Runner) -> list[Run]:
    """Return the runs that together cover every input. Those that raised come last."""
    runs = _explore(runner)
    accepted = [run for run in runs if run.error is None]
    rejected = [run for run in runs if run.error is not None]
    check_runs(runner, accepted, rejected)
    if not accepted:
        error = rejected[0].error if rejected else None
        raise Refused(refusals.always_fails(error).at(frames.location_of(error) if error else None))
    return accepted + rejected


def _explore(runner: Runner) -> list[Run]:
    usage, budget = runner.usage, runner.budget
    pending, independence = deque[Region]([{}]), Independence()
    implied: list[Region] = []
    runs: list[Run] = []
    refusal: Refusal | None = None
    tried, start = 0, budget.spent
    while pending:
        region = pending.popleft()
        if len(runs) >= _EXHAUSTIVE_RUNS and independence.implies(region):
            implied.append(region)
        else:
            run, others = runner.run(region)
            pending += others
            tried += 1
            refusal = refusal or _refusal_in(run, usage)
            if not refusal and _is_possible(run.recorder):
                runs.append(run)
                independence.add(run)

        work = budget.spent - start
        # If each pending path needs a run, there is no use in starting on too many.
        is_too_much = budget.spent + len(pending) * work // tried > budget.units
        if is_too_much and not independence.may_imply:
            refusal = refusal or refusals.TOO_MANY_PATHS
        # After a refusal, further runs only look for a pad that reaches an op.
        has_glanced = tried >= _GLANCE_RUNS and work > _GLANCE_UNITS
        has_learnt_all = usage.feeds_window or usage.as_data or budget.is_spent
        if refusal and (has_glanced or has_learnt_all):
            break
        if has_glanced and pending and not usage.has_padding:
            raise Refused(refusals.NO_PADDING)
        if not pending:  # a later run may have spoiled the join that implied a region
            pending += itertools.filterfalse(independence.implies, implied)
            implied = list(filter(independence.implies, implied))
    if refusal:
        raise Refused(refusal)
    return runs


def _refusal_in(run: Run, usage: PadUsage) -> Refusal | None:
    if run.error is None or not _is_possible(run.recorder):
        return run.refusal
    # After a guess, even a `raise` says nothing of the original.
    if run.refusal or not frames.is_rejection(run.error):
        usage.missed_code = True
        return run.refusal or needs_real_value(run.error)
    return None


def _is_possible(recorder: Recorder) -> bool:
    """Whether the ranks that the run supposed are ones that its ops take."""
    for node in recorder.steps:
        call = read_call(recorder.shapes.root, node)
        if call and call.per_axis("padding") is None:
            return False
        if recorder.shapes.family(node) is node and not recorder.shape_env.rank_is_possible(node):
            return False
    return True
