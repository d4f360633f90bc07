"""`export_onnx`: the arguments and the result of `torch.onnx.export`, around the driver."""

from __future__ import annotations

import os
from typing import IO, TYPE_CHECKING, Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ... import pipeline
from ...copying.copies import check_convertible, is_compiled
from ...core.decision import refused_model
from ...errors import SamePadError, describe, require
from ...locking import TRACER_LOCK
from ...options import Options
from ...verification.inputs import Args, Inputs
from ..export.driver import COMPILED, Exported, converted_copy, export_for
from .capture import (
    Request,
    capture_as_exporter,
    is_exportable_module,
    read_request,
    warn_if_training,
    with_own_examples,
)

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram

Model = nn.Module | ExportedProgram | torch.jit.ScriptFunction
File = str | os.PathLike[str] | IO[bytes] | None
Written = Exported["ONNXProgram | None"]  # TorchScript's exporter returns no program


class _NotCaptured(SamePadError):
    """The error where none of the exporter's strategies can capture the module."""

    def __init__(self, module: nn.Module, error: Exception) -> None:
        super().__init__(describe(error))
        self.module = module


def export_onnx(
    model: Model,
    args: Args | torch.Tensor = (),
    f: File = None,
    *,
    mirror: bool = False,
    **torch_onnx_export_kwargs: Any,
) -> Any:
    """`torch.onnx.export`, with `auto_pad` or `pads` on each op in place of Pad nodes.

    It needs the `onnx` extra. At each input size, the file is right or fails in its runtime.

    Args:
        model: A module or an ExportedProgram.
        args: Example inputs.
        f: The file to write, if any.
        mirror: As in `transform`.
        **torch_onnx_export_kwargs: The other arguments of `torch.onnx.export`, such as
            `dynamic_shapes` and `input_names`. They mean what they mean there.

    Returns:
        A `torch.onnx.ONNXProgram`, or None with `dynamo=False`, as from torch.

    Raises:
        SamePadError: The file could not be made to reject a size at which it is wrong, as when
            `dynamo=False` would freeze a dynamic size. Or it cannot be written in `opset_version`.
        ImportError: The `onnx` extra is not installed.

    Warns:
        SamePadWarning: Some padding code stays as it was, or the file rejects some of the sizes
            that you made dynamic.

    Example:
        >>> model = torch.nn.Sequential(fx_samepad.nn.Conv2d(3, 8, 3, 2, "same")).eval()
        >>> x, sizes = torch.randn(1, 3, 32, 32), ({2: "height", 3: "width"},)
        >>> program = fx_samepad.export_onnx(model, (x,), dynamic_shapes=sizes)
        >>> [node.op_type for node in program.model_proto.graph.node]
        ['Conv']
    """
    options = Options(mirror=mirror)
    with TRACER_LOCK:
        written = write_onnx(model, args, f, options, torch_onnx_export_kwargs)
    options.announce(written.decisions, notes=written.notes)
    return written.program


def write_onnx(
    model: Model,
    args: Args | torch.Tensor,
    f: File,
    options: Options,
    exporter_options: dict[str, Any],
) -> Written:
    """Convert and export as `export_onnx` does, but leave the warnings to the caller."""
    if not exporter_options.get("dynamo", True) and not hasattr(torch.jit, "trace"):
        raise SamePadError(
            f"dynamo=False needs TorchScript, which torch {torch.__version__} no longer has. "
            "Leave that option out."
        )
    require("onnx", "onnx", "onnxscript")
    settings = {"verbose": False, **exporter_options}
    if isinstance(model, ExportedProgram):
        request = Request(((), {}), settings.get("dynamic_shapes"))
        written = _write(model, request, f, options, settings)
        return _noting_ignored_axes(written, settings, "the model is an ExportedProgram already")
    if _is_scripted_or_compiled(model):
        return Exported(
            _write_unconverted(model, args, f, settings), [refused_model(model, COMPILED)]
        )
    check_convertible(model)
    assert isinstance(model, nn.Module)
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    if settings.get("dynamo", True) is not True and not is_exportable_module(model):
        return _write_traced(model, args, f, options, settings)
    return _write_module(model, args, f, options, settings)


def _write_traced(
    model: nn.Module, args: Args, f: File, options: Options, settings: dict[str, Any]
) -> Written:
    """Export with TorchScript's exporter, which takes no program and so bypasses the driver."""
    from .traced import write_traced  # it needs the ONNX packages

    if options.mirror and not isinstance(model, torch.fx.GraphModule):
        raise ValueError(
            "with dynamo=False, mirror=True needs a traced model. "
            "Export symbolic_trace(model, mirror=True), or leave dynamo=False out."
        )
    module, decisions = converted_copy(model, lambda module: pipeline.convert(module, options))
    return Exported(None, decisions, write_traced(module, args, f, settings, decisions))


def _write_module(
    model: nn.Module, args: Args, f: File, options: Options, settings: dict[str, Any]
) -> Written:
    args, settings = with_own_examples(model, args, settings)
    try:
        written = _write(model, read_request(model, args, settings), f, options, settings)
    except _NotCaptured as failure:
        # torch has the last word: its own error, with the report that `report=True` asks for.
        try:
            torch.onnx.export(failure.module, args, None, **settings)
        except Exception as error:
            for note in getattr(failure, "__notes__", ()):
                error.add_note(note)
            raise
        raise
    warn_if_training(model, stacklevel=4)
    if settings.get("dynamic_shapes") is None:
        return written
    return _noting_ignored_axes(written, settings, "dynamic_shapes is given too")


def _write(
    model: nn.Module | ExportedProgram,
    request: Request,
    f: File,
    options: Options,
    settings: dict[str, Any],
) -> Written:
    from .target import onnx_target  # it needs the ONNX packages

    target = onnx_target(settings | {"dynamic_shapes": request.shapes}, options.mirror)
    exported = export_for(target, model, *request, options, _capture)
    _finish(exported.program, f, settings)
    return exported


def _capture(module: nn.Module, inputs: Inputs, shapes: Any) -> ExportedProgram:
    try:
        return capture_as_exporter(module, inputs, shapes)
    except Exception as error:
        raise _NotCaptured(module, error) from error


def _finish(translated: ONNXProgram, f: Any, settings: dict[str, Any]) -> None:
    """Check the opset, and save as `torch.onnx.export` would have."""
    asked, opset = settings.get("opset_version"), translated.model.opset_imports[""]
    if asked not in (None, opset):  # torch only logs that
        raise SamePadError(
            f"opset {asked} cannot be written: torch could not convert this model to it from "
            f"opset {opset}. Ask for opset {opset}, or for none."
        )
    if f is None:
        return
    if not isinstance(f, str | os.PathLike):
        f.write(translated.model_proto.SerializeToString())
        return
    translated.save(
        f,
        include_initializers=settings.get("export_params", True),
        keep_initializers_as_inputs=settings.get("keep_initializers_as_inputs", False),
        external_data=settings.get("external_data", True),
    )


def _is_scripted_or_compiled(model: object) -> bool:
    if isinstance(model, nn.Module):
        return is_compiled(model)
    return isinstance(model, torch.jit.ScriptFunction)


def _write_unconverted(
    model: Model, args: Any, f: Any, settings: dict[str, Any]
) -> ONNXProgram | None:
    """Export a model as it is. TorchScript's exporter checks the opset and saves by itself."""
    is_traced = settings.get("dynamo", True) is not True
    translated = torch.onnx.export(model, args, f if is_traced else None, **settings)
    if translated is not None:
        _finish(translated, f, settings)
    return translated


def _noting_ignored_axes(written: Written, settings: dict[str, Any], why: str) -> Written:
    """Where torch ignores `dynamic_axes`, say which of those axes are fixed in the file."""
    asked = settings.get("dynamic_axes") or {}
    fixed = []
    assert written.program is not None
    for value in written.program.model.graph.inputs:
        for axis in asked.get(value.name) or ():
            if value.shape is not None and isinstance(value.shape[axis], int):
                fixed.append(f"{value.name}.size({axis}) == {value.shape[axis]}")
    if not fixed:
        return written
    note = f"dynamic_axes is ignored, since {why}. The ONNX file needs {', '.join(fixed)}."
    return written._replace(notes=[*written.notes, note])
