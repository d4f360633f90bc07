"""A converted module for TorchScript, which makes no call and cannot fall back on the user's code.

So each call that the types of its arguments admit is proved, in training and in evaluation:

    def forward(self, x, mask: Optional[Tensor] = None):
        if self.training:
            if mask is None:
                return self.samepad_case_0(x)
            ...
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import math
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..capture.arguments import NONE, TENSOR, Argument, annotation_of, call_with, parameters_of
from ..capture.modes import SCRIPTING, is_training_flag
from ..capture.proof import Proof, Question
from ..capture.symbolic.recorder import switch
from ..capture.symbolic.tensors import unpacked
from ..capture.variables.reads import attribute_of
from ..core.sizes import Unprovable
from ..graph.nodes.dialects import fetch
from ..introspection.library import is_library
from ..introspection.user_code import FORWARD_OWNER, owner_behind, user_class
from ..nn.dynamo import define
from .conversion import Conversion, conversion_of
from .programs import program_of

_OPTIONAL = "Optional[torch.Tensor]"
_WRITTEN_OPTIONAL = ("Optional[Tensor]", "Tensor|None", "None|Tensor", "Union[Tensor,NoneType]")
_NUMBERS = {"int": int, "float": float}
_SCALARS = (bool, int, float, str)
_IGNORED = "__jit_ignored_attributes__"
_STATE_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MOST_CASES = 32
_FORWARD = """\
def forward(self, {signature}):
    if not torch.jit.is_scripting():
        return samepad_eager(self, {names})
{cases}
"""


def members_to_script(
    module: nn.Module, eager: types.FunctionType
) -> dict[str, types.FunctionType]:
    """Return the methods to compile. `forward` is the user's if some call has no proof."""
    forward = owner_behind(eager).forward  # type: ignore[attr-defined]
    try:
        return _Writer(module, forward).members(eager)
    except Unprovable:
        return {"forward": forward}


class _Writer:
    """It raises `Unprovable` where a script would need the user's code."""

    def __init__(self, module: nn.Module, forward: types.FunctionType) -> None:
        conversion = conversion_of(module)
        if conversion is None or hasattr(forward, "__wrapped__"):
            raise Unprovable("its signature says too little")
        self._module, self._forward = module, forward
        self._conversion: Conversion = conversion
        self._parameters = parameters_of(forward)
        self._types = list(map(_script_type, self._parameters))
        self._cases: dict[str, types.FunctionType] = {}

    def members(self, eager: types.FunctionType) -> dict[str, types.FunctionType]:
        signature = [
            f"{each.name}: {kind}" + ("" if each.default is each.empty else f" = {each.default!r}")
            for each, kind in zip(self._parameters, self._types, strict=True)
        ]
        code = _FORWARD.format(
            signature=", ".join(signature),
            names=", ".join(parameter.name for parameter in self._parameters),
            cases="\n".join(_indented(self._branches([], {SCRIPTING: True}))),
        )
        names = {"torch": torch, "Optional": typing.Optional, "samepad_eager": eager}
        forward = define("forward", code, names)
        setattr(forward, FORWARD_OWNER, owner_behind(eager))
        return {"forward": forward, **self._cases}

    def _branches(self, chosen: list[Argument], modes: dict[str, bool]) -> list[str]:
        """Write the code that tells the next argument's cases apart, and in the end the modes."""
        if len(chosen) == len(self._parameters):
            return self._case(chosen, modes)
        name, kind = self._parameters[len(chosen)].name, self._types[len(chosen)]
        if kind == "bool":
            test, sides = name, [("constant", "bool", True), ("constant", "bool", False)]
        elif kind == _OPTIONAL:
            test, sides = f"{name} is None", [NONE, TENSOR]
        else:
            return self._branches(
                [*chosen, ("number", kind) if kind in _NUMBERS else TENSOR], modes
            )
        return _if_else(test, *(self._branches([*chosen, side], modes) for side in sides))

    def _case(self, arguments: list[Argument], modes: dict[str, bool]) -> list[str]:
        module, conversion = self._module, self._conversion
        call = call_with(self._forward, arguments)
        question = Question(self._forward, call, pad_returners=conversion.pad_returners)
        proof = conversion.proofs.proof_of(module, question, modes)
        for mode in sorted(proof.usage.modes.keys() - modes.keys()):
            sides = [self._case(arguments, modes | {mode: value}) for value in (True, False)]
            if sides[0] == sides[1]:
                return sides[0]
            if not is_training_flag(mode):
                raise Unprovable("a script cannot ask for this mode")
            return _if_else(_spelled(mode), *sides)
        program = program_of(module, proof, conversion)
        if program.refusal or proof.bounds or proof.usage.reads_integers:
            raise Unprovable("it holds only for some inputs")
        graph = program.spelled(module)
        inputs = graph.find_nodes(op="placeholder")
        passed = ", ".join(str(node.target) for node in inputs)
        kinds = dict(zip((each.name for each in self._parameters), self._types, strict=True))
        for node in inputs:
            node.type = _NUMBERS.get(kinds[str(node.target)])
        return [*self._checks(proof), f"return self.{self._method_for(graph)}({passed})"]

    def _checks(self, proof: Proof) -> Iterator[str]:
        """Write checks on the attributes that the proof read, which a script lets its user set."""
        for index, path in enumerate(proof.usage.attributes):
            holder_path, _, name = path.rpartition(".")
            holder, value = self._module.get_submodule(holder_path), fetch(self._module, path)
            if name in getattr(holder, _IGNORED, ()) or name in _STATE_OF_EVERY_MODULE:
                continue
            if value is not None and _is_declared_optional(holder, name):
                raise Unprovable("a script has to test it for None before it uses it")
            local = f"samepad_read_{index}"  # only the type of a local variable can be narrowed
            if conditions := " and ".join(_conditions(local, value)):
                complaint = f"{path} has changed since the converted module was scripted"
                is_given = "" if value is None else f"{local} is not None and "
                yield f"{local} = {_spelled(path)}"
                yield f"assert {is_given}{conditions}, {complaint!r}"

    def _method_for(self, graph: torch.fx.Graph) -> str:
        if any(node.target in (switch, unpacked) for node in graph.nodes):
            raise Unprovable("TorchScript cannot compile its graph")
        code = graph.python_code("self")
        name = f"samepad_case_{hashlib.sha256(code.src.encode()).hexdigest()[:8]}"
        source = code.src.strip().replace("def forward(", f"def {name}(", 1)
        self._cases[name] = define(name, source, code.globals)
        if len(self._cases) > _MOST_CASES:
            raise Unprovable("it has too many cases")
        return name


def _spelled(path: str) -> str:
    return functools.reduce(attribute_of, path.split("."), "self")


def _is_declared_optional(module: nn.Module, name: str) -> bool:
    """Whether a class of the user's annotates the attribute as one that may be None."""
    users_classes = [kind for kind in user_class(module).__mro__ if not is_library(kind)]
    declared = [str(inspect.get_annotations(kind).get(name, "")) for kind in users_classes]
    return any("Optional" in annotation or "None" in annotation for annotation in declared)


def _conditions(source: str, value: Any) -> Iterator[str]:
    """Write that `source` still is this value, if that is of a type which a script can hold."""
    kind = type(value)
    if value is None:
        yield f"{source} is None"
    elif kind is float and not math.isfinite(value):
        yield f"str({source}) == str(float('{value}'))"
    elif kind in _SCALARS:
        yield f"{source} == {value!r}"
    elif isinstance(value, enum.Enum) and type(value.value) in _SCALARS:
        yield f"{source}.name == {value.name!r}"
    elif isinstance(value, torch.Tensor):
        yield (
            f"list({source}.shape) == {list(value.shape)}"
            if value.dim()
            else f"{source}.dim() == 0"
        )
    elif kind in (tuple, list, dict) and _has_script_type(value):
        yield f"len({source}) == {len(value)}"
        for key in value if kind is dict else range(len(value)):
            yield from _conditions(f"{source}[{key!r}]", value[key])


def _has_script_type(container: object) -> bool:
    """Whether a script holds it. It leaves out a list of mixed types, for one."""
    return torch._C._jit_try_infer_type(container).success()


def _script_type(parameter: inspect.Parameter) -> str:
    """Return the annotation that TorchScript is to see."""
    written, default = annotation_of(parameter), parameter.default
    is_literal = default is parameter.empty or type(default) in (type(None), bool, int, float)
    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and is_literal:
        if written in _WRITTEN_OPTIONAL or (default is None and written in ("", "Tensor")):
            return _OPTIONAL
        if default is parameter.empty and written in ("", "Tensor"):
            return "torch.Tensor"
        kind = written or type(default).__name__
        if kind in ("bool", *_NUMBERS) and default is not None:
            return kind
    raise Unprovable(f"TorchScript has no type for {parameter.name}")


def _if_else(test: str, then: Sequence[str], otherwise: Sequence[str]) -> list[str]:
    return [f"if {test}:", *_indented(then), "else:", *_indented(otherwise)]


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
