"""ONNX export in which a padded convolution or pool is one node.

convert the module -> capture it as torch would -> rewrite the program -> torch.onnx.export
-> add a check of the sizes that the program holds for
"""

from __future__ import annotations

import os
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from .. import pipeline
from ..errors import SamePadError, describe, require
from ..graph.recurrent import open_sequence_lengths
from ..modules.copies import check_convertible, is_compiled
from ..options import Options
from ..report import Row, across_export
from . import onnx_capture
from .export import COMPILED, converted_twin, refusal
from .memory_formats import compact_examples
from .onnx_capture import Args
from .open_sizes import OpenSizes
from .programs import Transformed, transform_program
from .targets import ONNX

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram

    from .limits import Limits, Origin

Model = nn.Module | ExportedProgram | torch.jit.ScriptFunction
File = str | os.PathLike[str] | IO[bytes] | None


class Written(NamedTuple):
    program: ONNXProgram | None  # the TorchScript exporter returns none
    rows: list[Row]
    notes: list[str]  # what the user has to be warned of, besides refusals


class _NotCaptured(SamePadError):
    """None of the exporter's strategies could capture the module."""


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

    If the model can be exported for only some of the open sizes, the file fails at the others, and
    a `SamePadWarning` names the constraint.
    """
    options = Options(mirror=mirror)
    written = write_onnx(model, args, f, options, torch_onnx_export_kwargs)
    options.announce(written.rows)
    options.caution(written.notes)
    return written.program


@open_sequence_lengths()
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
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    if settings.get("dynamo", True) is not True and not onnx_capture.describes_itself(model):
        if options.mirror and not isinstance(model, torch.fx.GraphModule):
            raise ValueError(
                "with dynamo=False, mirror=True needs a traced model. "
                "Export symbolic_trace(model, mirror=True), or leave dynamo=False out."
            )
        module, rows = converted_twin(model, lambda module: pipeline.convert(module, options))
        from .onnx_traced import write_traced

        return Written(None, rows, write_traced(module, args, f, settings, rows))
    return _write_module(model, args, f, options, settings)


def _write_module(
    model: nn.Module, args: Args, f: File, options: Options, settings: dict[str, Any]
) -> Written:
    from .capturing import with_fewest_limits  # it imports sympy, which is slow

    args, settings = onnx_capture.with_own_examples(model, args, settings)
    request = onnx_capture.read_request(model, args, settings)
    dense = compact_examples((request.args, request.kwargs), keep_channels_last=False)
    request = onnx_capture.Request(*dense, request.shapes)
    module, rows = converted_twin(model, pipeline.prepare_export)
    if options.strict:  # before an export that may take minutes
        options.announce(rows)

    def capture(shapes: Any) -> ExportedProgram:
        try:
            return onnx_capture.capture_as_exporter(module, request._replace(shapes=shapes))
        except Exception as error:
            raise _NotCaptured(describe(error)) from error

    def finish(program: ExportedProgram, origin: Origin) -> Written:
        return _write(program, origin, f, options, settings | {"dynamic_shapes": request.shapes})

    sizes = OpenSizes(module, dense, request.shapes)
    try:
        written = with_fewest_limits(ONNX, module, sizes, rows, capture, finish)
    except _NotCaptured:
        # torch has the last word: its own error, with the report that `report=True` asks for.
        _stock(module, args, None, settings)
        raise
    onnx_capture.warn_if_training(model, stacklevel=5)
    if settings.get("dynamic_shapes") is not None:
        written.notes.extend(_unheeded_axes(written, settings, "dynamic_shapes is given too"))
    return written._replace(rows=across_export(rows, written.rows))


def _write_program(
    given: ExportedProgram, f: File, options: Options, settings: dict[str, Any]
) -> Written:
    written = _write(given, None, f, options, settings)
    written.notes.extend(
        _unheeded_axes(written, settings, "the model is an ExportedProgram already")
    )
    return written


def _write(
    captured: ExportedProgram,
    origin: Origin | None,
    f: File,
    options: Options,
    settings: dict[str, Any],
) -> Written:
    from .limits import limits_after_lowering, read_guards

    program, rows = _rewritten(captured, options, settings)
    guards = read_guards(program, origin)
    translated = _translate(program, settings)
    assert translated.exported_program is not None
    limits = limits_after_lowering(guards, translated.exported_program, origin)
    _add_check(translated, program, limits)
    if f is not None:
        _save(translated, f, settings)
    return Written(translated, rows, ONNX.will_reject(limits.narrowed(origin)))


def _add_check(translated: ONNXProgram, program: ExportedProgram, limits: Limits) -> None:
    from .onnx_check import add_check, declare_fixed_sizes

    # An input that is a constant has no place in the file.
    specs = [s for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    leaves = [leaf for leaf, s in enumerate(specs) if not isinstance(s.arg, ConstantArgument)]
    inputs = dict(zip(leaves, translated.model.graph.inputs, strict=False))
    declare_fixed_sizes(limits, inputs)
    add_check(translated.model, limits, inputs)


def _save(translated: ONNXProgram, f: Any, settings: dict[str, Any]) -> None:
    """As `torch.onnx.export` would have."""
    if not isinstance(f, str | os.PathLike):
        f.write(translated.model_proto.SerializeToString())
        return
    translated.save(
        f,
        include_initializers=settings.get("export_params", True),
        keep_initializers_as_inputs=settings.get("keep_initializers_as_inputs", False),
        external_data=settings.get("external_data", True),
    )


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
    writer = onnx_ops.Writer()
    program, rows = transform_program(program, options, writer.claim, writer.finish, ONNX)
    return Transformed(program, writer.as_written(rows))


def _translate(program: ExportedProgram, settings: dict[str, Any]) -> ONNXProgram:
    """Of `dynamic_shapes`, torch now reads only the names of the axes."""
    from . import onnx_ops

    table = {
        onnx_ops.WINDOW: onnx_ops.translate,
        **(settings.get("custom_translation_table") or {}),
    }
    written = _stock(program, (), None, settings | {"custom_translation_table": table})
    assert written is not None
    return written


def _stock(model: Model, args: Any, f: Any, settings: dict[str, Any]) -> ONNXProgram | None:
    return torch.onnx.export(model, args, f, **settings)


def _unheeded_axes(written: Written, settings: dict[str, Any], why: str) -> list[str]:
    """Where torch ignores `dynamic_axes`, say which of those axes are fixed in the file."""
    asked = settings.get("dynamic_axes") or {}
    fixed = []
    assert written.program is not None
    for value in written.program.model.graph.inputs:
        for axis in asked.get(value.name) or ():
            if value.shape is not None and isinstance(value.shape[axis], int):
                fixed.append(f"{value.name}.size({axis}) == {value.shape[axis]}")
    if not fixed:
        return []
    return [f"dynamic_axes is ignored, since {why}. The ONNX file needs {', '.join(fixed)}."]
