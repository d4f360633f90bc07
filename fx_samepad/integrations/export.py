"""From a model to the program that one runtime wants: convert, export, and run the graph pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from .. import pipeline
from ..errors import SamePadError
from ..modules.copies import check_convertible, is_compiled, twin
from ..options import Options
from ..report import REFUSED, Row, across_export
from .narrowing import narrowed_sizes
from .onnx_capture import Args, Kwargs
from .programs import transform_program
from .targets import Target, target_named

# The keywords that go to `torch.export.export`, with its names for them.
_FOR_TORCH = {
    "strict_capture": "strict",
    "preserve_module_call_signature": "preserve_module_call_signature",
    "prefer_deferred_runtime_asserts_over_guards": "prefer_deferred_runtime_asserts_over_guards",
}
COMPILED = "it is scripted or compiled already; export the original"


class Exported(NamedTuple):
    program: ExportedProgram
    rows: list[Row]
    notes: list[str]  # on what the runtime will reject, or get wrong


def export(
    model: nn.Module | ExportedProgram,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    target: str = "torch",
    **options: Any,
) -> ExportedProgram:
    """`torch.export.export`, with the padding in the form that `target` runs best.

    Args:
        target: "torch", "executorch", "coreml", "openvino" or "litert".
        options: Those of `transform`, which override the target's choice, and the other keywords
            of `torch.export.export`. Its `strict` is called `strict_capture` here.
    """
    for_torch = {name: options.pop(ours) for ours, name in _FOR_TORCH.items() if ours in options}
    settings, runtime = Options.of(options), target_named(target)
    if settings.inplace:
        raise ValueError("inplace does not apply: export returns a new program")
    if "mirror" in options:
        runtime = runtime.with_mirror(settings.mirror)
    if isinstance(model, ExportedProgram) and (dynamic_shapes is not None or for_torch):
        raise ValueError("an ExportedProgram is exported already, and its sizes cannot be changed")

    def capture(module: nn.Module, args: Args, kwargs: Kwargs, shapes: Any) -> ExportedProgram:
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, **for_torch)

    exported = export_for(runtime, model, (args, kwargs or {}), dynamic_shapes, settings, capture)
    settings.announce(exported.rows)
    settings.caution(exported.notes)
    return exported.program


def export_for(
    target: Target,
    model: nn.Module | ExportedProgram,
    inputs: tuple[Args, Kwargs],
    shapes: Any,
    options: Options,
    capture: Callable[[nn.Module, Args, Kwargs, Any], ExportedProgram],
) -> Exported:
    rows: list[Row] = []
    module: nn.Module | None = None
    if isinstance(model, ExportedProgram):
        program = model
    else:
        module, rows = converted_twin(model, pipeline.prepare_export)
        if options.strict:  # before an export that may take minutes
            options.announce(rows)
        with _blaming(rows):
            program = capture(module, *inputs, shapes)
    if target.decomposed:
        program = program.run_decompositions({})
    narrowed = []
    # Before the pass, whose own guards every target keeps.
    if not target.keeps_guards and (shapes is not None or program.range_constraints):
        narrowed = narrowed_sizes(module, program, *inputs, shapes)
    options = replace(options, mirror=target.mirror)
    program, later = transform_program(program, options, target=target, earlier=rows)
    notes = target.cannot_express(later) + target.cannot_check(narrowed)
    return Exported(program, across_export(rows, later), notes)


def converted_twin(
    model: nn.Module, convert: Callable[[nn.Module], list[Row]]
) -> tuple[nn.Module, list[Row]]:
    """Where no twin can be made, the model itself and a refusal: torch can still export it."""
    if isinstance(model, nn.Module) and is_compiled(model):
        return model, [refusal(model, COMPILED)]
    check_convertible(model)
    try:
        module = twin(model)
    except SamePadError as error:
        cause = str(error).partition(". Pass inplace")[0]
        advice = "Export transform(model, inplace=True) instead"
        return model, [refusal(model, f"{cause}. {advice}")]
    return module, convert(module)


def refusal(model: object, reason: str) -> Row:
    return Row(type(model).__name__, "model", "model", REFUSED, reason=reason)


@contextlib.contextmanager
def _blaming(rows: list[Row]) -> Iterator[None]:
    """Padding code that was refused is the likeliest cause of a failed export."""
    try:
        yield
    except Exception as error:
        for row in rows:
            if row.becomes == REFUSED:
                error.add_note(f"The padding code of {row.name} was not converted: {row.reason}.")
        raise
