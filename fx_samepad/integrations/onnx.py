"""ONNX export in which a padded convolution or pool is one node.

convert the module -> capture it as torch would -> rewrite the program -> torch.onnx.export
"""

from __future__ import annotations

import os
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from .. import pipeline
from ..errors import require
from ..modules.copies import check_convertible, is_compiled
from ..options import Options
from ..report import Row, across_export, has_least_size
from . import onnx_capture
from .export import COMPILED, converted_twin, refusal
from .narrowing import narrowed_sizes
from .onnx_capture import Args
from .programs import Transformed, transform_program
from .targets import ONNX

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram

Model = nn.Module | ExportedProgram | torch.jit.ScriptFunction
File = str | os.PathLike[str] | IO[bytes] | None


class Written(NamedTuple):
    program: ONNXProgram | None  # the TorchScript exporter returns none
    rows: list[Row]
    notes: list[str]  # what the user has to be warned of, besides refusals


def export_onnx(
    model: Model,
    args: Args | torch.Tensor = (),
    f: File = None,
    *,
    mirror: bool = False,
    **torch_onnx_export_kwargs: Any,
) -> Any:
    """`torch.onnx.export` after `transform`, with `auto_pad` or `pads` in place of Pad nodes.

    It takes torch's arguments and returns what torch does: the `torch.onnx.ONNXProgram`, which is
    also written to `f` if that is given. `mirror` is as in `transform`.

    A `SamePadWarning` names the constraint if the file is right at only some of the open sizes.
    """
    options = Options(mirror=mirror)
    written = write_onnx(model, args, f, options, torch_onnx_export_kwargs)
    options.announce(written.rows)
    options.caution(written.notes)
    return written.program


def write_onnx(
    model: Model,
    args: Args | torch.Tensor,
    f: File,
    options: Options,
    exporter_options: dict[str, Any],
) -> Written:
    """Convert once and export."""
    require("onnx", "onnx", "onnxscript")
    settings = {"verbose": False, **exporter_options}
    if isinstance(model, ExportedProgram):
        return _write_program(model, f, options, settings)
    if _is_out_of_reach(model):
        return Written(_stock(model, args, f, settings), [refusal(model, COMPILED)], [])
    check_convertible(model)
    assert isinstance(model, nn.Module)
    if settings.get("dynamo", True) is not True and not onnx_capture.describes_itself(model):
        if options.mirror and not isinstance(model, torch.fx.GraphModule):
            raise ValueError(
                "with dynamo=False, mirror=True needs a traced model. "
                "Export symbolic_trace(model, mirror=True), or leave dynamo=False out."
            )
        module, rows = converted_twin(model, lambda module: pipeline.convert(module, options))
        bounded = filter(has_least_size, rows if settings.get("dynamic_axes") else ())
        notes = ONNX.cannot_check([f"{row.holds_for} at {row.name}" for row in bounded])
        return Written(_stock(module, args, f, settings), rows, notes)
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    return _write_module(model, args, f, options, settings)


def _write_module(
    model: nn.Module, args: Args, f: File, options: Options, settings: dict[str, Any]
) -> Written:
    args, settings = onnx_capture.with_own_examples(model, args, settings)
    request = onnx_capture.read_request(model, args, settings)
    module, rows = converted_twin(model, pipeline.prepare_export)
    if options.strict:  # before an export that may take minutes
        options.announce(rows)
    try:
        captured = onnx_capture.capture_as_exporter(module, request)
    except Exception:
        captured = None
    if captured is None:
        # torch has the last word: its own error, with the report that `report=True` asks for.
        return Written(_stock(module, args, f, settings), rows, [])
    onnx_capture.warn_if_training(model, stacklevel=4)

    program, later = _rewritten(captured, options, settings)
    notes = ONNX.cannot_check(narrowed_sizes(module, program, *request))
    written = _translate(program, f, settings | {"dynamic_shapes": request.shapes})
    if settings.get("dynamic_shapes") is not None:
        notes += _unheeded_axes(written, settings, "dynamic_shapes is given too")
    return Written(written, across_export(rows, later), notes)


def _write_program(
    given: ExportedProgram, f: File, options: Options, settings: dict[str, Any]
) -> Written:
    program, rows = _rewritten(given, options, settings)
    notes = []
    if given.example_inputs is not None:
        (args, kwargs), shapes = given.example_inputs, settings.get("dynamic_shapes")
        notes += ONNX.cannot_check(narrowed_sizes(None, program, args, kwargs, shapes))
    written = _translate(program, f, settings)
    notes += _unheeded_axes(written, settings, "the model is an ExportedProgram already")
    return Written(written, rows, notes)


def _is_out_of_reach(model: object) -> bool:
    if isinstance(model, nn.Module):
        return is_compiled(model)
    return isinstance(model, torch.jit.ScriptFunction)


def _rewritten(program: ExportedProgram, options: Options, settings: dict[str, Any]) -> Transformed:
    from . import onnx_ops

    # A claimed site would get past the user's own translation of its op.
    translated = [str(op) for op in settings.get("custom_translation_table") or ()]
    if any(name.startswith("aten.") and ("conv" in name or "pool" in name) for name in translated):
        return transform_program(program, options, target=ONNX)
    return transform_program(program, options, onnx_ops.claim, onnx_ops.fuse_shares, ONNX)


def _translate(program: ExportedProgram, f: File, settings: dict[str, Any]) -> ONNXProgram:
    """Of `dynamic_shapes`, torch now reads only the names of the axes."""
    from . import onnx_ops

    table = {
        onnx_ops.WINDOW: onnx_ops.translate,
        **(settings.get("custom_translation_table") or {}),
    }
    written = _stock(program, (), f, settings | {"custom_translation_table": table})
    assert written is not None
    return written


def _stock(model: Model, args: Any, f: Any, settings: dict[str, Any]) -> ONNXProgram | None:
    return torch.onnx.export(model, args, f, **settings)


def _unheeded_axes(written: ONNXProgram, settings: dict[str, Any], why: str) -> list[str]:
    """Where torch ignores `dynamic_axes`, say which of those axes are fixed in the file."""
    asked = settings.get("dynamic_axes") or {}
    fixed = []
    for value in written.model.graph.inputs:
        for axis in asked.get(value.name) or ():
            if value.shape is not None and isinstance(value.shape[axis], int):
                fixed.append(f"{value.name}.size({axis}) == {value.shape[axis]}")
    if not fixed:
        return []
    return [f"dynamic_axes is ignored, since {why}. The ONNX file needs {', '.join(fixed)}."]
