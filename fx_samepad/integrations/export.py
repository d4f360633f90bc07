"""From a model to the program that one runtime wants: convert, export, and run the graph pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from .. import pipeline
from ..errors import SamePadError
from ..graph.recurrent import open_sequence_lengths
from ..modules.copies import blaming_depth, check_convertible, is_compiled, twin
from ..options import Options
from ..report import REFUSED, Row, across_export
from .memory_formats import compact_examples, computing_contiguously
from .onnx_capture import Args, Kwargs
from .open_sizes import OpenSizes
from .programs import transform_program
from .targets import Target, target_named

if TYPE_CHECKING:
    from .limits import Origin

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
    notes: list[str]  # on what the runtime will reject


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

    Raises:
        SamePadError: The program holds for only some of the sizes that the runtime would accept,
            and that runtime cannot be made to check them.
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
    if isinstance(model, ExportedProgram):
        return _for_target(target, model, None, options, [])
    module, rows = converted_twin(model, pipeline.prepare_export)
    if options.strict:  # before an export that may take minutes
        options.announce(rows)
    args, kwargs = inputs
    if not target.keeps_guards:
        args, kwargs = compact_examples(inputs, keep_channels_last=target.has_dim_order)

    def capture_with(shapes: Any) -> ExportedProgram:
        # Another runtime's converter may unroll the layer after all, and has to find it fixed.
        lengths = open_sequence_lengths() if target.keeps_guards else contextlib.nullcontext()
        with _blaming(rows), lengths:
            return capture(module, args, kwargs, shapes)

    def finish(program: ExportedProgram, origin: Origin | None) -> Exported:
        return _for_target(target, program, origin, options, rows)

    from .capturing import capture_for_torch, with_fewest_limits  # it imports sympy, which is slow

    sizes = OpenSizes(module, (args, kwargs), shapes)
    if target.keeps_guards:
        program, limits = capture_for_torch(module, sizes, rows, capture_with)
        return finish(program, None)._replace(notes=target.will_reject(limits))
    return with_fewest_limits(target, module, sizes, rows, capture_with, finish)


def _for_target(
    target: Target,
    program: ExportedProgram,
    origin: Origin | None,
    options: Options,
    earlier: list[Row],
) -> Exported:
    if target.decomposed:
        program = program.run_decompositions({})
    options = replace(options, mirror=target.mirror)
    program, later = transform_program(program, options, target=target, earlier=earlier)
    exported = Exported(program, across_export(earlier, later), target.cannot_express(later))
    if target.keeps_guards:
        return exported
    checked = _right_or_failing(exported, target, origin)
    # With `specialize_for` it is the user who has narrowed the sizes.
    return checked if options.specialize_for is None else checked._replace(notes=exported.notes)


def _right_or_failing(exported: Exported, target: Target, origin: Origin | None) -> Exported:
    """See to it that the runtime fails at each size for which the program does not hold."""
    from .limits import find_limits, restore_ranges
    from .size_check import with_check

    program, rows, notes = exported
    if notes and origin and origin.sizes.has_multiples and not target.takes_check:
        # Its converter is given the multiples again, and would settle the pads by them.
        raise SamePadError("\n".join([f"{target.title} checks no multiples.", *notes]))
    if target.refuse:
        target.refuse(program)
    limits = find_limits(program, origin)
    program = with_check(program, limits, target, origin)
    if target.has_dim_order:
        program = computing_contiguously(program)
    if origin and not origin.is_as_declared:
        restore_ranges(program, limits.axes, origin.sizes.declared)
    return Exported(program, rows, notes + target.will_reject(limits.narrowed(origin)))


def converted_twin(
    model: nn.Module, convert: Callable[[nn.Module], list[Row]]
) -> tuple[nn.Module, list[Row]]:
    """Where no twin can be made, the model itself and a refusal: torch can still export it."""
    if isinstance(model, nn.Module) and is_compiled(model):
        return model, [refusal(model, COMPILED)]
    check_convertible(model)
    with blaming_depth(model):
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
