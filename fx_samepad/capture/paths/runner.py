"""One run of a `forward`: from its arguments, down one path, to its result or its error."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from ...core.refusal import Refusal
from ...core.sizes import Case, Region
from .. import refusals
from ..guards.checks import GuardSet
from ..guards.sources import SELF, Source
from ..guards.tree import Tree
from ..introspection import bytecode
from ..symbolic.config import CaptureConfig
from ..symbolic.pad_usage import PadUsage
from ..symbolic.recorder import Recorder
from ..symbolic.shape_env import SizeHints, evaluate
from ..symbolic.state import Budget, RunState, Stop
from ..variables.builder import VariableBuilder
from .arguments import Argument, ArgumentKind, CallKind

_SETUP_UNITS = 10


class Run(NamedTuple):
    recorder: Recorder
    error: Exception | None  # what the code raised

    @property
    def region(self) -> Region:
        """The sizes and modes that take this path."""
        return self.recorder.state.region

    @property
    def refusal(self) -> Refusal | None:
        return self.recorder.state.refusal

    def transcript(self, hints: SizeHints | None = None) -> list[object]:
        """Its steps as data that can be compared. A pad is written out inside its user."""
        steps = self.recorder.steps

        def operand(value: Any) -> Any:
            if not isinstance(value, fx.Node):
                return evaluate(value, hints) if hints else value
            return ("step", steps[value]) if value in steps else entry(value)

        def entry(node: fx.Node) -> object:
            return node.op, node.target, fx.node.map_aggregate((node.args, node.kwargs), operand)

        return [entry(node) for node in steps]


@dataclass(frozen=True)
class Runner:
    """One kind of call of one module's `forward`, and what its runs add to."""

    tree: Tree
    forward: Callable[..., object]
    forward_source: Source | None
    call_kind: CallKind
    guards: GuardSet
    usage: PadUsage
    budget: Budget
    config: CaptureConfig

    def run(self, region: Region) -> tuple[Run, list[Region]]:
        """Follow one path through `region`. Also returns the parts that take other paths."""
        others: list[Any] = []
        return self._record(Recorder(self.tree.root, self._state(region, others))), others

    def replay(self, run: Run, hints: SizeHints) -> Run:
        """Follow the same path with real sizes."""
        state = self._state(run.region, [])
        return self._record(Recorder(self.tree.root, state, hints, list(run.recorder.steps)))

    def _state(self, region: Region, others: list[Any]) -> RunState:
        return RunState(Case(dict(region), others), self.usage, self.budget, self.config)

    def _record(self, recorder: Recorder) -> Run:
        builder = VariableBuilder(self.tree, recorder, self.guards)
        error = None
        with contextlib.suppress(Stop):
            recorder.state.spend(_SETUP_UNITS)
            receiver = builder.wrap_root(self.tree.root, SELF)
            forward = builder.wrap(self.forward, self.forward_source)
            args, kwargs = _arguments(self.call_kind, builder)
            try:
                with recorder, contextlib.closing(builder.identity_watch):
                    result = forward(receiver, *args, **kwargs)
            except Exception as raised:
                error = raised
            recorder.shape_env.refuse_unspecialized()
            builder.side_effects.refuse_writes()
            if error is None:
                recorder.finish(result)
        return Run(recorder, error)


def needs_real_value(error: Exception) -> Refusal:
    """For an error that real values would not cause. Only its line means anything to the user."""
    return refusals.NEEDS_REAL_VALUE.at(bytecode.location_of(error))


def _arguments(
    call_kind: CallKind, builder: VariableBuilder
) -> tuple[list[object], dict[str, object]]:
    args, kwargs = [], {}
    for argument in call_kind:
        kind = argument.parameter.kind
        if kind is inspect.Parameter.KEYWORD_ONLY:
            kwargs[argument.name] = _argument(argument, builder)
        elif kind not in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
            args.append(_argument(argument, builder))
    return args, kwargs


def _argument(argument: Argument, builder: VariableBuilder) -> object:
    example: Any = argument.example
    if argument.kind is ArgumentKind.TENSOR:
        return builder.recorder.argument(argument.name)
    if argument.kind is ArgumentKind.NUMBER:
        return builder.recorder.number(argument.name, example)
    return builder.wrap(example, builder.guards.constant(example)) if example is not None else None
