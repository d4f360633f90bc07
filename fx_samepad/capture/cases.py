"""Running a `forward` in every case of sizes and modes, and checking the cases with real sizes."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from ..core.expr import Size, Var, rank_of, size_of
from ..core.sizes import Case, Region, Unprovable, span
from ..errors import describe
from ..graph.dialects import read_call
from . import bytecode
from .arguments import Argument, Kind, Situation
from .assumptions import SELF, Assumptions, Source
from .children import Tree
from .lender import Lender
from .outlook import Outlook
from .questions import Witness, evaluate
from .record import TOO_MANY_CASES, Budget, Recorder, Stop
from .sightings import Sightings

# A module that has shown no padding after this many runs and this much work is left alone.
_GLANCE_RUNS, _GLANCE_UNITS = 8, 4000
_MOST_REPLAYS = 12
_NEAR, _FAR = 5, 1000
# How code rejects a size without a `raise` of its own. Any other error is the stand-ins' fault.
_REJECTIONS = (IndexError, KeyError, ValueError, ZeroDivisionError)


class Rejected(Unprovable):
    """The original itself raises for every input of this situation."""

    def __init__(self, error: Exception | None) -> None:
        cause = f" ({describe(error)})" if error else ""
        super().__init__(f"it fails on every input that was tried{cause}")
        self.on_purpose = error is not None and bytecode.was_raised_on_purpose(error)


class Run(NamedTuple):
    recorder: Recorder
    error: Exception | None

    @property
    def region(self) -> Region:
        return self.recorder.case.region


@dataclass(frozen=True)
class Subject:
    """One situation of one module's `forward`, and what its runs add to."""

    tree: Tree
    forward: Callable[..., object]
    forward_source: Source | None
    situation: Situation
    assumptions: Assumptions
    sightings: Sightings
    budget: Budget
    outlook: Outlook

    def run(
        self, case: Case, witness: Witness | None = None, replayed: Sequence[fx.Node] = ()
    ) -> Run:
        recorder = Recorder(
            self.tree.root, case, self.sightings, self.budget, self.outlook, witness, replayed
        )
        lender = Lender(self.tree, recorder, self.assumptions)
        error = None
        try:
            recorder.spend(10)  # what it costs to set a run up
            receiver = lender.lend_root(self.tree.root, SELF)
            forward = lender.lend(self.forward, self.forward_source)
            args, kwargs = _arguments(self.situation, lender)
            try:
                with recorder, contextlib.closing(lender.identity_watch):
                    result = forward(receiver, *args, **kwargs)
            except Exception as raised:
                error = raised
            recorder.questions.settle_unpinned()
            lender.refuse_writes()
            if error is None:
                recorder.finish(result)
        except Stop:
            pass
        return Run(recorder, error)


def _arguments(situation: Situation, lender: Lender) -> tuple[list[object], dict[str, object]]:
    args, kwargs = [], {}
    for argument in situation:
        kind = argument.parameter.kind
        if kind is inspect.Parameter.KEYWORD_ONLY:
            kwargs[argument.name] = _stand_in(argument, lender)
        elif kind not in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
            args.append(_stand_in(argument, lender))
    return args, kwargs


def _stand_in(argument: Argument, lender: Lender) -> object:
    example: Any = argument.example
    if argument.kind is Kind.TENSOR:
        return lender.recorder.argument(argument.name)
    if argument.kind is Kind.NUMBER:
        return lender.recorder.number(argument.name, example)
    return lender.lend(example, lender.constant(example)) if example is not None else None


def cover(subject: Subject) -> list[Run]:
    """The runs that together cover every input of this situation. Some may have raised."""
    runs = _explore(subject)
    accepted = [run for run in runs if run.error is None]
    rejected = [run for run in runs if run.error is not None]
    for run in _sample(accepted) + _sample(rejected):
        _replay(replace(subject, budget=Budget(subject.budget.units)), run)
    if not accepted:
        raise Rejected(rejected[0].error if rejected else None)
    return accepted + rejected


def _sample(runs: list[Run]) -> list[Run]:
    return runs[:: 1 + len(runs) // _MOST_REPLAYS]


def _explore(subject: Subject) -> list[Run]:
    sightings = subject.sightings
    pending: deque[Region] = deque([{}])
    runs: list[Run] = []
    refusal, tried, start = "", 0, subject.budget.spent
    while pending:
        queue: list[Any] = []
        run = subject.run(Case(dict(pending.popleft()), queue))
        pending += queue
        tried += 1
        refusal = refusal or _refusal_in(run, sightings)
        if not refusal and _is_possible(run.recorder):
            runs.append(run)

        glanced = tried >= _GLANCE_RUNS and subject.budget.spent - start > _GLANCE_UNITS
        # Each pending case needs a run, so there is no use in starting on too many.
        foreseen = len(pending) * (subject.budget.spent - start) // tried
        if subject.budget.spent + foreseen > subject.budget.units:
            refusal = refusal or TOO_MANY_CASES
        has_learnt_all = sightings.feeds_window or sightings.as_data or subject.budget.is_spent
        if refusal and (glanced or has_learnt_all):
            break
        if glanced and pending and not sightings.has_padding:
            raise Unprovable("it shows no padding in front of a convolution or pool")
    if refusal:
        raise Unprovable(refusal)
    return runs


def _refusal_in(run: Run, sightings: Sightings) -> str:
    refusal, error = run.recorder.refusal, run.error
    if error is None or not _is_possible(run.recorder):
        return refusal
    rejects = isinstance(error, _REJECTIONS) or bytecode.was_raised_on_purpose(error)
    if refusal or not rejects:  # after a guess, even a `raise` says nothing of the original
        sightings.missed_code = True
        return refusal or _cannot_follow(error)
    return ""


def _cannot_follow(error: Exception) -> str:
    """The error is the stand-ins' fault, and would mean nothing to the user. Its place does."""
    place = bytecode.place_of(error)
    return f"{place or 'its code'} needs a real size or tensor, where the proof has only a symbol"


def _is_possible(recorder: Recorder) -> bool:
    for node in recorder.steps:
        call = read_call(recorder.shapes.root, node)
        if call and call.per_axis("padding") is None:
            return False
        if recorder.shapes.family(node) is node and not recorder.questions.rank_is_possible(node):
            return False
    return True


def _replay(subject: Subject, run: Run) -> None:
    """The tripwire: the code must do with real sizes what it did with symbols."""
    checked = False
    for distance in (_NEAR, _FAR):
        witness = functools.partial(_witness, subject.situation, run.region, distance)
        if any(
            bool(evaluate(expr, witness)) != way for expr, way in run.recorder.questions.choices
        ):
            continue
        checked = True
        real = subject.run(Case(dict(run.region), []), witness, list(run.recorder.steps))
        if real.recorder.refusal:
            raise Unprovable(real.recorder.refusal)
        if run.error is not None and type(real.error) is not type(run.error):
            raise Unprovable(_cannot_follow(run.error))
        same = transcript(real.recorder, witness) == transcript(run.recorder, witness)
        if run.error is None and (real.error or not same):
            raise Unprovable("a run with real sizes did not confirm its proof")
    if run.error is not None and not checked and not bytecode.was_raised_on_purpose(run.error):
        raise Unprovable(_cannot_follow(run.error))


def _witness(situation: Situation, region: Region, distance: int, var: Var) -> Size:
    if var.dim == "value":  # the arguments are the first steps
        return [a for a in situation if a.kind in (Kind.TENSOR, Kind.NUMBER)][var.owner].example
    # Once the rank is known, an axis has two names, and both must give one size.
    ranks = span(region, rank_of(var.owner))
    if isinstance(var.dim, int) and ranks.length == 1 and var not in region:
        axis = var.dim % ranks.start
        from_back, from_front = size_of(var.owner, axis - ranks.start), size_of(var.owner, axis)
        var = from_front if from_front in region else from_back
    return span(region, var).member(distance)


def transcript(recorder: Recorder, witness: Witness | None = None) -> list[object]:
    """A run's steps as data that can be compared. A pad is written out inside its user."""

    def operand(value: Any) -> Any:
        if not isinstance(value, fx.Node):
            return evaluate(value, witness) if witness else value
        return ("step", recorder.steps[value]) if value in recorder.steps else entry(value)

    def entry(node: fx.Node) -> object:
        return node.op, node.target, fx.node.map_aggregate((node.args, node.kwargs), operand)

    return [entry(node) for node in recorder.steps]
