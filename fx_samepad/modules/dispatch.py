"""What a call of a converted module runs: under a tracer a proved graph, else the user's code.

The proof is made here, at the call, for its real arguments and the module's present attributes.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..capture.arguments import Call, Describer
from ..capture.modes import DYNAMO, Modes, current_modes
from ..capture.proof import Question
from ..introspection.user_code import CONVERSION
from ..nn.dynamo import borrow, constant_result, keep_every_guard, lend
from ..nn.hooks import are_all_observed
from ..nn.state import is_recorded
from .conversion import conversion_of
from .programs import Measure, Program, program_of
from .size_checks import is_within

# Dynamo guards on what it reaches through a global, and not on a constant result.
_FOR_DYNAMO = types.SimpleNamespace()


def proved_call(
    module: nn.Module, forward: Any, args: tuple[object, ...], kwargs: dict[str, object]
) -> Callable[[], object] | None:
    """Return a function that makes this call by its proof; None if the user's code has to run."""
    for_fx = has_proxies(args) or (len(kwargs) > 0 and has_proxies(tuple(kwargs.values())))
    conversion = conversion_of(module)
    if conversion is None:
        return None
    # A specialized module has to check its sizes, so its eager calls take the graph too.
    if not (for_fx or is_recorded() or conversion.examples or conversion.measured is not None):
        return None
    if type(forward) is not types.FunctionType or are_all_observed():
        return None
    keep_every_guard()
    found = find_program(module, forward, args, kwargs, for_fx)
    if found is None:
        return None
    program, function, inputs = found
    # Dynamo traces these checks, and so notices each later edit of what the proof read.
    if program.key != conversion.key or not program.holds(module, True, inputs):
        return None
    if program.fills_cache and not (for_fx or torch.compiler.is_compiling()):
        return None
    for index, dim, least, most, complaint in program.bounds:
        if not is_within(inputs[index], dim, least, most, complaint):
            return None
    if conversion.measured is not None:
        interpreter = Measure(module, program.proof.graph)
        conversion.measured.append(interpreter.shapes)
        return functools.partial(interpreter.run, *inputs)
    call_original = functools.partial(forward, module, *args, **kwargs)
    return functools.partial(function, module, module, program, call_original, *inputs)


class Found(NamedTuple):
    program: Program
    function: Callable[..., object] | None  # None if the user's code has to run


def find_program(
    module: nn.Module,
    forward: types.FunctionType,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    for_fx: bool,
) -> tuple[Program, Callable[..., object], list[Any]] | None:
    """Return the program for a call, with its function and its inputs."""
    for is_exact in (False, True):
        describer = Describer(forward, is_exact)
        call = describer.call(args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            lend(module)
            name, may_need_exact_call = _find_for_dynamo(forward, call, is_exact)
            program, function = getattr(_FOR_DYNAMO, name) if name else (None, None)
        else:
            program, function = _find(module, Question(forward, call, is_exact), for_fx, {})
            may_need_exact_call = program.proof.may_need_exact_call
        if program is not None and function is not None:
            return program, function, describer.inputs
        if not may_need_exact_call:
            break
    return None


def _find(module: nn.Module, question: Question, for_fx: bool, assumed: Modes) -> Found:
    """Prove a call, unless an earlier proof holds for it."""
    conversion, modes = conversion_of(module), {**current_modes(), **assumed}
    assert conversion is not None
    question = replace(question, pad_returners=conversion.pad_returners)

    def find() -> Found:
        proof = conversion.proofs.proof_of(module, question, modes)
        program = program_of(module, proof, conversion)
        return Found(program, None if program.refusal else program.function(module, for_fx))

    if not (for_fx or is_recorded()):
        return find()
    with ThreadPoolExecutor(max_workers=1) as thread:  # a new thread has none of a tracer's modes
        return thread.submit(find).result()


@constant_result
def _find_for_dynamo(forward: types.FunctionType, call: Call, is_exact: bool) -> tuple[str, bool]:
    """Return a name in `_FOR_DYNAMO` if there is a program, and whether to try an exact call."""
    module = borrow()
    program, function = _find(module, Question(forward, call, is_exact), False, {DYNAMO: True})
    if function is None:
        return "", program.proof.may_need_exact_call
    name = f"program_{program.number}"
    if not hasattr(_FOR_DYNAMO, name):
        setattr(_FOR_DYNAMO, name, (program, function))
        weakref.finalize(vars(module)[CONVERSION].proofs, delattr, _FOR_DYNAMO, name)
    return name, False


def has_proxies(values: Any) -> bool:
    """Whether torch.fx is tracing a call with these arguments."""
    for value in values:
        if type(value) is Tensor:
            continue
        if isinstance(value, fx.Proxy):
            return True
        if isinstance(value, dict) and has_proxies(tuple(value.values())):
            return True
        # Dynamo in torch 2.9 cannot trace `tuple | list`.
        if isinstance(value, (tuple, list)) and has_proxies(value):
            return True
    return False
