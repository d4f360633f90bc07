"""Running a `forward` down each of its paths, until those cover every size and mode."""

from __future__ import annotations

from collections import deque

from ...core.refusal import Refusal, Refused
from ...core.sizes import Region
from ...graph.nodes.dialects import read_call
from .. import refusals
from ..introspection import bytecode
from ..symbolic.pad_usage import PadUsage
from ..symbolic.recorder import Recorder
from .independence import Independence
from .replay import replay_some
from .runner import Run, Runner, needs_real_value

# Up to this many runs, every path has one, and the proof rests on no reading of frames.
_EXHAUSTIVE_RUNS = 24
# A module that has shown no padding after this many runs and this much work is left alone.
_GLANCE_RUNS, _GLANCE_UNITS = 8, 4000
# How code rejects a size without a `raise` of its own. Any other error is the proxies' fault.
_REJECTIONS = (IndexError, KeyError, ValueError, ZeroDivisionError)


class AlwaysRaises(Refused):
    """The original itself raises for every input, in this kind of call."""

    def __init__(self, error: Exception | None) -> None:
        location = bytecode.location_of(error) if error else None
        super().__init__(refusals.always_fails(error).at(location))
        self.on_purpose = error is not None and bytecode.was_raised_on_purpose(error)


def run_every_path(runner: Runner) -> list[Run]:
    """The runs that together cover every input. Those that raised come last."""
    runs = _explore(runner)
    accepted = [run for run in runs if run.error is None]
    rejected = [run for run in runs if run.error is not None]
    replay_some(runner, accepted)
    replay_some(runner, rejected)
    if not accepted:
        raise AlwaysRaises(rejected[0].error if rejected else None)
    return accepted + rejected


def _explore(runner: Runner) -> list[Run]:
    usage, budget = runner.usage, runner.budget
    pending: deque[Region] = deque([{}])
    independence = Independence()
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
        # Without a cut each pending region needs a run, so there is no use in starting on too many.
        is_too_much = budget.spent + len(pending) * work // tried > budget.units
        if is_too_much and not independence.has_cuts:
            refusal = refusal or refusals.TOO_MANY_PATHS
        # After a refusal, further runs only look for a pad that reaches an op.
        has_glanced = tried >= _GLANCE_RUNS and work > _GLANCE_UNITS
        has_learnt_all = usage.feeds_window or usage.as_data or budget.is_spent
        if refusal and (has_glanced or has_learnt_all):
            break
        if has_glanced and pending and not usage.has_padding:
            raise Refused(refusals.NO_PADDING)
        if not pending:  # a later run may have spoiled the cut that implied a region
            pending += (region for region in implied if not independence.implies(region))
            implied = [region for region in implied if independence.implies(region)]
    if refusal:
        raise Refused(refusal)
    return runs


def _refusal_in(run: Run, usage: PadUsage) -> Refusal | None:
    if run.error is None or not _is_possible(run.recorder):
        return run.refusal
    rejects = isinstance(run.error, _REJECTIONS) or bytecode.was_raised_on_purpose(run.error)
    if run.refusal or not rejects:  # after a guess, even a `raise` says nothing of the original
        usage.missed_code = True
        return run.refusal or needs_real_value(run.error)
    return None


def _is_possible(recorder: Recorder) -> bool:
    for node in recorder.steps:
        call = read_call(recorder.shapes.root, node)
        if call and call.per_axis("padding") is None:
            return False
        if recorder.shapes.family(node) is node and not recorder.shape_env.rank_is_possible(node):
            return False
    return True
