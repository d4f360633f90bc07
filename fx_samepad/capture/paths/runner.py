"""One run of a `forward`: from its arguments, down one path, to its result or its error."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from ...core.refusal import Refusal
from ...core.sizes import Case, Region
from .. import frames, refusals
from ..arguments import Argument, Call, defaults_of, parameters_of
from ..modes import Modes
from ..symbolic.config import CaptureConfig
from ..symbolic.pad_usage import PadUsage
from ..symbolic.recorder import ITS_OPERAND, Recorder, Trial
from ..symbolic.shape_env import SizeHints, evaluate
from ..symbolic.sizes import SizeArgument
from ..symbolic.state import UNPACK_COUNTS, Budget, RunState, Stop
from ..symbolic.tensors import Certainty, TensorInfo, UnknownValue
from ..variables.builder import VariableBuilder
from ..variables.reads import SELF, Reads
from ..variables.tree import Tree
from .states import Snapshot, take_snapshot

_SETUP_UNITS = 10


class Run(NamedTuple):
    recorder: Recorder
    error: Exception | None  # what the code raised
    snapshots: list[Snapshot]

    @property
    def region(self) -> Region:
        """The sizes that take this path."""
        return self.recorder.state.region

    @property
    def refusal(self) -> Refusal | None:
        return self.recorder.state.refusal

    def transcript(
        self, hints: SizeHints | None = None, results: Mapping[int, object] | None = None
    ) -> list[object]:
        """Return its steps as data that can be compared, with a pad written out inside its user.

        The sizes are those of `hints`, and the steps in `results` give those values.
        """
        steps = self.recorder.steps

        def operand(value: Any) -> Any:
            if not isinstance(value, fx.Node):
                return evaluate(value, hints) if hints else value
            if value not in steps:
                return entry(value)
            result = (results or {}).get(steps[value], ("step", steps[value]))
            return operand(value.args[0]) if result is ITS_OPERAND else result

        def entry(node: fx.Node) -> object:
            return node.op, node.target, fx.node.map_aggregate((node.args, node.kwargs), operand)

        return [entry(node) for node in steps]


@dataclass(frozen=True)
class Runner:
    """One call of one module's `forward`, and what its runs add to."""

    tree: Tree
    forward: types.FunctionType
    call: Call
    modes: Modes
    config: CaptureConfig
    reads: Reads
    usage: PadUsage
    budget: Budget

    def run(self, region: Region, trial: Trial | None = None) -> tuple[Run, list[Region]]:
        """Follow one path through `region`. Also return the parts that take other paths."""
        others: list[Any] = []
        prover = Case(dict(region), others)
        state = RunState(prover, self.usage, self.budget, self.config, self.modes)
        run = self._record(Recorder(self.tree.root, state, trial or Trial()))
        if position := state.unknown_unpacking:
            UNPACK_COUNTS[position] = frames.targets_wanted(run.error, position)
            return self.run(region, trial)
        return run, others

    def _record(self, recorder: Recorder) -> Run:
        builder = VariableBuilder(self.tree, recorder, self.reads)
        error, snapshots = None, list[Snapshot]()
        has_writes = builder.side_effects.has_writes
        recorder.on_window = lambda: snapshots.append(take_snapshot(recorder, has_writes()))
        with contextlib.suppress(Stop):
            recorder.state.spend(_SETUP_UNITS)
            receiver = builder.wrap_root(self.tree.root, SELF)
            forward = builder.wrap(self.forward, self.reads.constant(self.forward))
            args, kwargs = _Arguments(self.forward, builder).of(self.call)
            try:
                with recorder:
                    result = forward(receiver, *args, **kwargs)
            except Exception as raised:
                error = raised
            recorder.shape_env.check_context()
            builder.side_effects.refuse_writes()
            if error is None:
                builder.refuse_shared([result], refusals.returns_container)
                recorder.finish(result)
        return Run(recorder, error, snapshots)


def needs_real_value(error: Exception) -> Refusal:
    """Refuse for an error that real values would not cause. Only its line means anything."""
    return refusals.NEEDS_REAL_VALUE.at(frames.location_of(error))


class _Arguments:
    """Makes the arguments that a call describes. Each of its inputs becomes a placeholder."""

    def __init__(self, forward: types.FunctionType, builder: VariableBuilder) -> None:
        self._forward, self._builder, self._recorder = forward, builder, builder.recorder
        self._inputs: list[object] = []

    def of(self, call: Call) -> tuple[list[object], dict[str, object]]:
        by_position, by_keyword = call
        last_kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [each.name for each in parameters_of(self._forward) if each.kind <= last_kind]
        names += [f"args[{index}]" for index in range(len(by_position))]
        args = list(map(self._value, names, by_position))
        return args, {name: self._value(name, argument) for name, argument in by_keyword}

    def _value(self, name: str, argument: Argument) -> object:
        usage = self._recorder.state.usage
        usage.has_container_argument |= argument[0] in ("sequence", "dict")
        match argument:
            case "constant", _, value:
                return value
            case "tensor", *known:
                return self._add_input(self._recorder.argument(name, *known))
            case ("traced",):
                return self._add_input(self._recorder.argument(name, certainty=Certainty.SOMETHING))
            case ("result of a leaf",):
                return self._add_input(self._recorder.argument(name, certainty=Certainty.ANYTHING))
            case "number", kind:
                usage.has_number_argument = True
                self._inputs.append(self._recorder.number(name, int if kind == "int" else float))
                return self._inputs[-1]
            case "again", index:
                return self._inputs[index]
            case "default", index:
                default = defaults_of(self._forward)[index]
                return self._builder.wrap(default, self._builder.reads.constant(default))
            case "sequence", kind, items:
                values = [self._value(f"{name}[{i}]", item) for i, item in enumerate(items)]
                if kind == "Size":
                    return self._unchanged(SizeArgument(values))
                return self._unchanged(values) if kind == "list" else tuple(values)
            case "dict", items:
                return self._unchanged({k: self._value(f"{name}[{k!r}]", v) for k, v in items})
        usage.has_object_argument = True
        info = TensorInfo(self._recorder, None, Certainty.ANYTHING)
        return self._recorder.proxy(info, UnknownValue)

    def _add_input(self, proxy: object) -> object:
        """Keep an input that may be a tensor, and note whether a tensor came before it."""
        follows_a_tensor = any(map(torch.is_tensor, self._inputs))
        self._recorder.state.usage.has_several_tensor_arguments |= follows_a_tensor
        self._inputs.append(proxy)
        return proxy

    def _unchanged(self, container: Any) -> object:
        """The caller would see a write to its list or dict, and a graph makes none."""
        self._builder.expect_unchanged(container)
        return container
