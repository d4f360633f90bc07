"""The one driver of export: convert the module, capture it, and take the program through `STAGES`.

`export`, `export_onnx` and the command line differ only in the target and the capture that they
give it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn
from torch.export import ExportedProgram

from ... import pipeline
from ...copying.copies import blaming_depth, check_convertible, is_compiled, shared_copy
from ...core.combine import across_export
from ...core.decision import Decision, refused_model
from ...core.refusal import Refusal
from ...errors import NotCopied
from ...graph.sizes.recurrent import open_sequence_lengths
from ...locking import TRACER_LOCK
from ...nn.hooks import wrapper_of
from ...options import Options, refusals_by_cause
from ...verification.inputs import Inputs
from ..optimizers import Original
from ..sizes.declared import OpenSizes, Origin
from .memory_formats import compact_examples, compact_weights
from .stages import STAGES
from .target import Job, Target
from .targets import TORCH, target_named

if TYPE_CHECKING:
    from ..sizes.limits import Limits

Program = TypeVar("Program")
# Captures a module on example inputs, with `dynamic_shapes`.
Capture = Callable[[nn.Module, Inputs, Any], ExportedProgram]

# The keywords that go to `torch.export.export`, with its names for them.
_FOR_TORCH = {
    "strict_capture": "strict",
    "preserve_module_call_signature": "preserve_module_call_signature",
    "prefer_deferred_runtime_asserts_over_guards": "prefer_deferred_runtime_asserts_over_guards",
}
COMPILED = Refusal("it is scripted or compiled already", "Export the original")


class Exported(NamedTuple, Generic[Program]):
    """The result of an export, with all that there is to tell the user about it."""

    program: Program  # in the target's own format, if a stage has translated it
    decisions: list[Decision]
    notes: Sequence[str] = ()  # what the user has to be warned of, besides refusals
    limits: Limits | None = None  # None where the program has only the guards that it came with


def export(
    model: nn.Module | ExportedProgram,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    target: str = "torch",
    **options: Any,
) -> ExportedProgram:
    """`torch.export.export`, with the padding in the form that a runtime takes best.

    It converts a copy of the model before it exports, so padding code neither fixes a dynamic size
    nor slows the export down. At each input size, the result is right or raises an error, in the
    target's own runtime too.

    Args:
        model: A module, or an ExportedProgram to prepare for `target`.
        args: A tuple of example inputs.
        kwargs: Example inputs by keyword.
        dynamic_shapes: As in `torch.export.export`.
        target: `"torch"`, `"executorch"`, `"coreml"`, `"openvino"` or `"litert"`.
        **options: Those of `transform` except `inplace`, and the other keywords of
            `torch.export.export`, whose own `strict` is called `strict_capture` here. By default
            the target decides on `mirror`.

    Returns:
        An ExportedProgram that holds only torch's ops. Hand it to the target's own converter.

    Raises:
        SamePadError: The runtime could not be made to reject a size at which the program is wrong,
            or `strict` is set and there is something to warn of.
        ValueError: The target is unknown, or `model` is a program and has `dynamic_shapes`.

    Warns:
        SamePadWarning: Some padding code stays as it was, the target's converter will reject a
            layer, or the program rejects some of the sizes that you made dynamic.

    Example:
        >>> model = torch.nn.Sequential(fx_samepad.nn.Conv2d(3, 8, 3, 2, "same")).eval()
        >>> sizes = ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)
        >>> program = fx_samepad.export(model, (torch.randn(1, 3, 32, 32),), dynamic_shapes=sizes)
        >>> program.module()(torch.randn(1, 3, 45, 38)).shape
        torch.Size([1, 8, 23, 19])
    """
    for_torch = {name: options.pop(ours) for ours, name in _FOR_TORCH.items() if ours in options}
    settings, runtime = Options.of(options), target_named(target)
    if settings.inplace:
        raise ValueError("inplace does not apply: export returns a new program")
    if "mirror" in options:
        runtime = runtime.with_mirror(settings.mirror)
    if isinstance(model, ExportedProgram) and (dynamic_shapes is not None or for_torch):
        raise ValueError("an ExportedProgram is exported already, and its sizes cannot be changed")

    def capture(module: nn.Module, inputs: Inputs, shapes: Any) -> ExportedProgram:
        return torch.export.export(module, *inputs, dynamic_shapes=shapes, **for_torch)

    inputs = (args, kwargs or {})
    with TRACER_LOCK:
        exported = export_for(runtime, model, inputs, dynamic_shapes, settings, capture)
    Original(model).guard_optimizers(exported.program)
    settings.announce(exported.decisions, notes=exported.notes)
    return exported.program


def export_for(
    target: Target,
    model: nn.Module | ExportedProgram,
    inputs: Inputs,
    shapes: Any,
    options: Options,
    capture: Capture,
) -> Exported[Any]:
    """Convert and capture a module, and run the stages. A program needs only the stages."""
    from ..sizes.limits import limits_in_torch  # these import sympy, which is slow
    from .capturing import Capturer

    with open_sequence_lengths() if target.loops_over_sequences else contextlib.nullcontext():
        if isinstance(model, ExportedProgram):
            return _run_stages(Job(target, options, model, None, []))
        module, decisions = converted_copy(model, pipeline.prepare_export)
        if options.strict:  # before a capture that may take minutes
            options.announce(decisions)
        if not target.checks.keeps_guards:
            inputs = compact_examples(inputs, keep_channels_last=target.has_dim_order)
            if module is not model:
                compact_weights(module)

        def capture_with(shapes: Any) -> ExportedProgram:
            try:
                return capture(module, inputs, shapes)
            except Exception as error:
                _add_likely_causes(error, module, decisions)
                raise

        def run(program: ExportedProgram, origin: Origin | None) -> Exported[Any]:
            return _run_stages(Job(target, options, program, origin, decisions))

        has_refusal = any(decision.is_refusal for decision in decisions)
        capturer = Capturer(module, OpenSizes(module, inputs, shapes), capture_with, has_refusal)
        if not target.checks.keeps_guards:
            return capturer.for_converter(target, run)
        program, narrowed = capturer.for_torch()
        exported = run(program, None)
        notes = [*exported.notes, *target.will_reject(narrowed)]
        return exported._replace(notes=notes, limits=limits_in_torch(program))


def transform_program(program: ExportedProgram, options: Options) -> Exported[ExportedProgram]:
    """Run `transform` on a program, which is to export it for torch."""
    return _run_stages(Job(TORCH.with_mirror(options.mirror), options, program, None, []))


def _run_stages(job: Job) -> Exported[Any]:
    for stage in STAGES:
        stage(job)
    decisions, notes = across_export(job.of_module, list(job.decisions.values())), job.inexpressible
    if job.limits and job.options.specialize_for is None:  # else the user has narrowed the sizes
        notes += job.target.will_reject(job.limits.narrowed(job.origin))
    return Exported(job.translated or job.program, decisions, notes, job.limits)


def converted_copy(
    model: nn.Module, convert: Callable[[nn.Module], list[Decision]]
) -> tuple[nn.Module, list[Decision]]:
    """Convert a copy. Without one, return the model and a refusal: torch can still export it."""
    if isinstance(model, nn.Module) and is_compiled(model):
        return model, [refused_model(model, COMPILED)]
    check_convertible(model)
    with blaming_depth(model):
        try:
            module = shared_copy(model)
        except NotCopied as error:
            remedy = "Export transform(model, inplace=True) instead"
            return model, [refused_model(model, Refusal(error.cause, remedy))]
        return module, convert(module)


def _add_likely_causes(error: Exception, module: nn.Module, decisions: Sequence[Decision]) -> None:
    """Note on the error of a failed capture the hooks and the refused code that may explain it."""
    if any(map(wrapper_of, module.modules())):
        error.add_note("Hooks wrap this model. Export it first, and add offloading after that.")
    for names, reason in refusals_by_cause(decisions):
        error.add_note(f"The padding code of {names} was not converted: {reason}")
