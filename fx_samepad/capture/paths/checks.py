"""Checking a run by running it again with one thing changed.

Python lets no proxy know of an `is` or of a `try` around it, and a proxy may pass for a number less
well than it seems to. So the code has to take the same steps:

- with real sizes in place of symbols;
- with `None`, `True` and the like in place of a value that might be one;
- when an op hands back its operand, as `x.contiguous()` may.

And if an op fails, the code has to fail too.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx

from ...core.expr import Size, Var, rank_of
from ...core.refusal import Location, Refused
from ...core.sizes import Region, span
from ...graph.nodes.effects import Effects
from ...introspection.mentions import IdentityTest, mentions_of
from .. import refusals
from ..symbolic.pad_usage import LOCATION, PadUsage
from ..symbolic.recorder import ITS_OPERAND, Trial
from ..symbolic.shape_env import evaluate
from ..symbolic.state import Budget
from .runner import Run, Runner, needs_real_value

_MOST_REPLAYS = 12
_NEAR, _FAR = 5, 1000  # how far into a run's region its real sizes lie

Results = Mapping[int, object]


def check_runs(runner: Runner, accepted: Sequence[Run], rejected: Sequence[Run]) -> None:
    """Raise `Refused` unless the runs show all that the code would do."""
    for runs in (accepted, rejected):
        for run in runs[:: 1 + len(runs) // _MOST_REPLAYS]:
            _check_with_real_sizes(runner, run)
    _check_identity_of_arguments(runner)
    handlers_tried: set[object] = set()
    for run in accepted:
        for results in _other_results(run, runner.usage):
            _check_with_results(runner, run, results)
        for handlers, op in run.recorder.handled_ops.items():
            if handlers not in handlers_tried:
                handlers_tried.add(handlers)
                _check_that_it_fails(runner, run, op)
    for code in runner.usage.code:
        if mentions_of(code).catches_errors:  # it might hide where a stand-in has failed it
            raise Refused(
                refusals.HANDLES_ERRORS.at(Location(code.co_filename, code.co_firstlineno))
            )


def _again(runner: Runner, run: Run, trial: Trial) -> Run:
    """Follow the same path. That has a budget of its own, and says nothing of where pads go."""
    usage = PadUsage(runner.tree.root, ())
    return replace(runner, budget=Budget(runner.budget.units), usage=usage).run(run.region, trial)[
        0
    ]


def _check_with_real_sizes(runner: Runner, run: Run) -> None:
    for distance in (_NEAR, _FAR):
        hints = functools.partial(_hint, run.region, distance)
        branches = run.recorder.shape_env.unproved
        if any(bool(evaluate(condition, hints)) != truth for condition, truth in branches):
            continue  # these sizes take another path
        real = _again(runner, run, Trial(list(run.recorder.steps), hints))
        if real.refusal:
            raise Refused(real.refusal)
        if run.error is not None and type(real.error) is not type(run.error):
            raise Refused(needs_real_value(run.error))
        if run.error is None and (real.error or real.transcript(hints) != run.transcript(hints)):
            raise Refused(refusals.NOT_CONFIRMED)


def _hint(region: Region, distance: int, var: Var) -> Size:
    if var.dim == "value":
        return 2 + distance % 2
    # Once the rank is known, an axis has two names, and both must give one size.
    ranks = span(region, rank_of(var.owner))
    if isinstance(var.dim, int) and ranks.length == 1 and var not in region:
        names = {var.dim % ranks.start, var.dim % ranks.start - ranks.start}
        aliases = (each for each in region if each.owner == var.owner and each.dim in names)
        var = next(aliases, replace(var, low=1))
    return span(region, var).member(distance)


def _identity_tests(usage: PadUsage) -> set[IdentityTest]:
    return {test for code in usage.code for test in mentions_of(code).identity_tests}


def _check_identity_of_arguments(runner: Runner) -> None:
    """Rule out that an `is` finds an argument to be an object which the code also has otherwise.

    The stand-in for the argument would not be that object.
    """
    usage = runner.usage
    may_be_shared = usage.has_container_argument or usage.has_several_tensor_arguments
    if not (usage.has_object_argument or may_be_shared or runner.reads.tensors):
        return
    tests = _identity_tests(usage)
    if usage.has_object_argument and IdentityTest.OTHER in tests:
        raise Refused(refusals.OBJECT_ARGUMENT)
    if may_be_shared and IdentityTest.LOCAL in tests:
        raise Refused(refusals.IDENTITY_OF_ARGUMENT)
    if tests & {IdentityTest.LOCAL, IdentityTest.NO_SOURCE}:
        runner.reads.no_tensor_is_an_input()


def _other_results(run: Run, usage: PadUsage) -> Iterator[Results]:
    """Yield what some steps could really give, and an `is` could tell from their proxies."""
    recorder = run.recorder
    unseen = [recorder.steps[node] for node in recorder.unseen_results]
    flags = [recorder.steps[node] for node in recorder.flags]
    dtypes = [step for node, step in recorder.steps.items() if _is_dtype(node)]
    measured = {var.owner for var in (*run.region, *recorder.shape_env.used_sizes)}
    effects = Effects(recorder.shapes.root, recorder.graph)
    may_alias = [
        step
        for node, step in recorder.steps.items()
        if _may_return_operand(run, effects, node, is_measured=step in measured)
    ]
    if not (unseen or flags or dtypes or may_alias):
        return
    tests = _identity_tests(usage)
    if IdentityTest.NONE in tests:
        yield from ({step: None} for step in unseen)
    if IdentityTest.OTHER not in tests:
        return
    known_dtypes = [value for value in usage.singletons.values() if type(value) is torch.dtype]
    others = [value for value in usage.singletons.values() if type(value) is not torch.dtype]
    yield from ({step: value} for step in unseen for value in (True, False, *others))
    yield from ({step: value} for step in flags for value in (True, False))
    if dtypes:
        yield from (dict.fromkeys(dtypes, dtype) for dtype in {torch.float32, *known_dtypes})
    if may_alias:
        yield dict.fromkeys(may_alias, ITS_OPERAND)


def _is_dtype(node: fx.Node) -> bool:
    return node.target is getattr and node.args[1:] == ("dtype",)


def _may_return_operand(run: Run, effects: Effects, node: fx.Node, is_measured: bool) -> bool:
    """An unseen child counts only if its result is not measured, which would change the sizes."""
    first = next(iter(node.args), None)
    if not isinstance(first, fx.Node) or first.op == "get_attr":
        return False
    is_unseen_call = node.op == "call_module" and node in run.recorder.unseen_results
    is_write = effects.written_by(node) == [first]
    keeps_shape = run.recorder.shapes.same_shape_as(node) is first
    return keeps_shape or is_write or (is_unseen_call and not is_measured)


def _check_with_results(runner: Runner, run: Run, results: Results) -> None:
    other = _again(runner, run, Trial(results=results))
    expected, actual = run.transcript(results=results), other.transcript(results=results)
    # Code that takes `None` for a tensor fails, and then the graph fails as well.
    has_failed = isinstance(other.error, TypeError | AttributeError) or other.refusal is not None
    if actual == (expected[: len(actual)] if has_failed else expected):
        return
    first = list(run.recorder.steps)[min(results)]
    runner.usage.asks_about_tensors |= _is_dtype(first)
    raise Refused(refusals.IDENTITY_TEST.at(first.meta.get(LOCATION)))


def _check_that_it_fails(runner: Runner, run: Run, op: int) -> None:
    """No op is run in a proof, so the errors that a handler is there for never come."""
    failing = _again(runner, run, Trial(failing_op=op))
    if failing.error is None:
        raise Refused(refusals.HANDLES_ERRORS.at(failing.recorder.failed_at))
