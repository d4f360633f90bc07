"""Running a `forward` in every case of sizes and modes, and checking each case with real sizes."""

from __future__ import annotations

import dis
import functools
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import parametrize

from ..copies import intercept_calls, is_compiled, is_observed, twin, watch_training
from ..core.expr import Var, rank_of, size_of
from ..core.sizes import Case, Region, Unprovable, explore, span
from ..core.spell import spell_pads
from ..errors import describe
from ..graph.dialects import read_call
from ..nn.helpers import Pad
from ..nn.layout import measure
from .reach import Reach, instructions, is_pad
from .record import Recorder, evaluate
from .shadow import Shadows
from .state import Snapshot

_AMBIENT = ("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled", "environ")
_FAR = 1000


class Run(NamedTuple):
    region: Region
    recorder: Recorder


def probe(reach: Reach) -> list[Run]:
    """The runs that together cover every input that the module accepts."""
    _check_code(reach)
    shadowed, untouched = _Stage(reach, shadowed=True), _Stage(reach, shadowed=False)
    snapshot = Snapshot([*shadowed.modules, *untouched.modules, *reach.values.values()])
    runs, rejection = [], None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for case in explore():
                recorder, error = shadowed.run(case, snapshot)
                if not _is_possible(case.region, recorder):
                    continue
                _replay(untouched, snapshot, case, recorder, error)
                rejection = error or rejection
                if error is None:
                    runs.append(Run(case.region, recorder))
    finally:
        drew = snapshot.restore_random()
    if drew:
        raise Unprovable("it draws random numbers in Python")
    if not runs:
        cause = f" ({describe(rejection)})" if rejection else ""
        raise Unprovable(f"it fails on every input that was tried{cause}")
    return runs


def _check_code(reach: Reach) -> None:
    module = reach.module
    forward = vars(module).get("forward")
    if forward is not None and getattr(forward, "__self__", None) is not module:
        raise Unprovable("its forward was replaced on the instance")
    if type(module).__call__ is not nn.Module.__call__:
        raise Unprovable("it overrides __call__")
    if any(map(is_compiled, module.modules())):
        raise Unprovable("it holds a scripted or compiled module")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise Unprovable("it has lazy parameters; run it once first")
    for name in reach.names.intersection(_AMBIENT):
        raise Unprovable(f"it depends on {name}")
    for function in reach.functions:
        for step in instructions(function.__code__):
            outer = step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
            if outer or step.opname == "STORE_GLOBAL":
                raise Unprovable(f"it writes to the outer variable {step.argval}")
    forward = getattr(module.forward, "__func__", module.forward)
    read = {step.argval for step in instructions(forward.__code__) if "LOAD" in step.opname}
    for name, parameter in inspect.signature(forward, follow_wrapped=False).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name in read:
            raise Unprovable(f"it takes any number of arguments as {name}")


class _Stage:
    """A twin of the module whose children report their calls instead of running."""

    def __init__(self, reach: Reach, shadowed: bool) -> None:
        self._original, self._module = reach.module, twin(reach.module)
        self._parameters = inspect.signature(reach.module.forward, follow_wrapped=False).parameters
        self._tested = _identity_tests(reach)
        self._attributes: dict[int, str] = {}
        self._recorder: Recorder
        self._computed: set[str] = set()
        self.modules = list(self._module.modules())
        for path, part in self._module.named_modules():
            prefix = f"{path}." if path else ""
            for name, value in (part._parameters | part._buffers | vars(part)).items():
                if isinstance(value, torch.Tensor):
                    self._attributes.setdefault(id(value), prefix + name)
            if path:
                intercept_calls(part, functools.partial(self._call_child, path, part))
            watch_training(part, functools.partial(self._training, prefix))
        if shadowed:
            Shadows(lambda value: self._recorder.is_argument(value)).install(self._module, reach)

    def run(
        self, case: Case, snapshot: Snapshot, witness: Callable[[Var], int] | None = None
    ) -> tuple[Recorder, Exception | None]:
        recorder = self._recorder = Recorder(self._original, self._attributes, case, witness)
        self._computed.clear()
        arguments = {
            name: self._argument(parameter)
            for name, parameter in self._parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        error = None
        try:
            recorder.run(self._forward, arguments)
        except Exception as raised:
            error = raised
        if snapshot.restore():
            raise Unprovable("its forward writes to the module or to other state")
        if isinstance(error, Unprovable):
            raise error
        return recorder, error

    def _forward(self, arguments: dict[str, Any]) -> Any:
        named = {n for n, p in self._parameters.items() if p.kind is p.KEYWORD_ONLY}
        positional = [value for name, value in arguments.items() if name not in named]
        return self._module.forward(*positional, **{name: arguments[name] for name in named})

    def _argument(self, parameter: inspect.Parameter) -> Any:
        name, token = parameter.name, self._recorder.argument(parameter.name)
        if isinstance(parameter.default, bool):
            return self._recorder.mode(name)
        optional = parameter.default is None or "None" in str(parameter.annotation)
        optional = optional or "Optional" in str(parameter.annotation)
        if self._tested.get(name, {None}) != {None}:
            raise Unprovable(f"its argument {name} is compared with `is`, but has no such default")
        optional = optional or name in self._tested
        if not optional and not isinstance(parameter.default, int | float | type):
            raise Unprovable(f"its argument {name} is not a tensor, a number or a flag")
        return None if optional and self._recorder.mode(f"{name} is None") else token

    def _training(self, prefix: str) -> bool:
        return self._recorder.mode(f"{source_path(prefix)}.training")

    def _call_child(self, path: str, child: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if isinstance(child, parametrize.ParametrizationList):
            if path in self._computed and next(child.buffers(), None) is not None:
                raise Unprovable("it reads a parametrized weight twice, and each read updates it")
            self._computed.add(path)
            return recorder.call("get_attr", "".join(path.rsplit("parametrizations.", 1)))
        guarded = type(child) is Pad and child._layout.guard is not None
        if not is_pad(child) or is_observed(child) or guarded:
            return recorder.call("call_module", path, args, kwargs)
        (x,) = *args, *kwargs.values()
        recorder.via = path
        try:
            if type(child) is not Pad:
                return child.forward(x)
            table = child._layout.task.table
            amounts = spell_pads(table.axes, functools.partial(measure, x))
            return F.pad(x, amounts, table.mode, table.fill)
        finally:
            recorder.via = None


def _identity_tests(reach: Reach) -> dict[str, set[Any]]:
    """The constants that each variable is compared with by `is`, which no stand-in can notice."""
    tests: dict[str, set[Any]] = {}
    for function in reach.functions:
        steps = instructions(function.__code__)
        for load, second, third in zip(steps, steps[1:], steps[2:], strict=False):
            if load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
                if second.opname.endswith("_NONE"):
                    tests.setdefault(load.argval, set()).add(None)
                elif (second.opname, third.opname) == ("LOAD_CONST", "IS_OP"):
                    tests.setdefault(load.argval, set()).add(second.argval)
    return tests


def source_path(path: str) -> str:
    """How source code gets from `self` to a submodule or attribute."""
    text = "self"
    for name in filter(None, path.split(".")):
        text = f"{text}.{name}" if name.isidentifier() else f"getattr({text}, {name!r})"
    return text


def _replay(
    stage: _Stage, snapshot: Snapshot, case: Case, recorder: Recorder, error: Exception | None
) -> None:
    """The tripwire: the untouched code must do with real sizes what the stand-ins showed."""
    checked = False
    for distance in (5, _FAR):
        witness = functools.partial(_witness, case.region, distance)
        if any(bool(evaluate(expr, witness)) != way for expr, way in recorder.choices):
            continue
        checked = True
        real, real_error = stage.run(Case(dict(case.region), []), snapshot, witness)
        if error is not None and type(real_error) is not type(error):
            raise Unprovable(f"it cannot run on symbolic sizes ({describe(error)})")
        if error is None and (real_error or _calls(real, witness) != _calls(recorder, witness)):
            raise Unprovable("it acts differently on real sizes than on symbolic ones")
    if error is not None and not checked and not _was_raised_on_purpose(error):
        raise Unprovable(f"it cannot run on symbolic sizes ({describe(error)})")


def _witness(region: Region, distance: int, var: Var) -> int:
    """Once the rank is known, an axis has two names, and both must give one size."""
    ranks = span(region, rank_of(var.owner))
    if isinstance(var.dim, int) and ranks.length == 1:
        axis = var.dim % ranks.start
        names = size_of(var.owner, axis - ranks.start), size_of(var.owner, axis)
        var = var if var in region else next((n for n in names if n in region), names[0])
    return span(region, var).member(distance)


def _calls(recorder: Recorder, witness: Callable[[Var], int]) -> list[Any]:
    order = {node: index for index, node in enumerate(recorder.graph.nodes)}

    def plain(value: Any) -> Any:
        return ("node", order[value]) if isinstance(value, fx.Node) else evaluate(value, witness)

    return [(n.op, n.target, fx.node.map_aggregate((n.args, n.kwargs), plain)) for n in order]


def _was_raised_on_purpose(error: Exception) -> bool:
    trace: Any = error.__traceback__
    while isinstance(trace.tb_next, types.TracebackType):
        trace = trace.tb_next
    return bool(trace.tb_frame.f_code.co_code[trace.tb_lasti] == dis.opmap["RAISE_VARARGS"])


def _is_possible(region: Region, recorder: Recorder) -> bool:
    """A case may suppose a rank that a later convolution rejects."""
    for node in recorder.steps:
        call = read_call(recorder.shapes.root, node)
        if call and call.per_axis("padding") is None:
            return False
        if recorder.shapes.family(node) is node:
            values = span(region, recorder.rank_var(node))
            ranks = recorder.shapes.ranks(node)
            if not any(values.member(q) in ranks for q in range(values.length or 1)):
                return False
    return True
