"""ONNX export in which a padded convolution or pool is one node."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config

from .. import pipeline
from ..errors import require
from ..modules.copies import check_convertible, twin
from ..options import Options
from ..report import REFUSED, Row
from ..trees import leaves_of, map_leaves
from .programs import transform_program


def export_onnx(
    model: nn.Module | ExportedProgram,
    args: tuple[Any, ...] = (),
    f: Any = None,
    **torch_onnx_export_kwargs: Any,
) -> Any:
    """`torch.onnx.export` after `transform`, with `auto_pad` or `pads` in place of Pad nodes.

    Returns the `torch.onnx.ONNXProgram`, and writes it to `f` if that is given.
    """
    options: dict[str, Any] = {"verbose": False, **torch_onnx_export_kwargs}
    rows: list[Row] = []
    if not options.pop("dynamo", True):
        raise ValueError(
            "export_onnx needs dynamo=True; else use torch.onnx.export(transform(model))"
        )
    require("onnx", "onnx", "onnxscript")
    from . import onnx_ops

    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if not isinstance(model, ExportedProgram):
        check_convertible(model)
        module = twin(model)
        rows = pipeline.convert(module, Options())
        if axes := options.pop("dynamic_axes", None):
            options.setdefault("dynamic_shapes", _shapes_of(axes, options.get("input_names"), args))
        model = capture(module, args, options.get("kwargs"), options.get("dynamic_shapes"))
    program, later = transform_program(model, Options(), onnx_ops.claim, onnx_ops.fuse_shares)
    Options().announce(rows if any(row.becomes == REFUSED for row in rows) else later)
    table = {onnx_ops.WINDOW: onnx_ops.translate} | (
        options.pop("custom_translation_table", None) or {}
    )
    return torch.onnx.export(
        program, args, f, dynamo=True, custom_translation_table=table, **options
    )


def capture(module: nn.Module, args: tuple[Any, ...], kwargs: Any, shapes: Any) -> ExportedProgram:
    """`torch.export` as the ONNX exporter calls it: an axis may be a name, and may be 1 long."""
    shapes = map_leaves(lambda axis: Dim.DYNAMIC if isinstance(axis, str) else axis, shapes)
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)


def _shapes_of(axes: dict[str, Any], names: list[str] | None, args: tuple[Any, ...]) -> Any:
    """`dynamic_axes`, which goes by name, as `dynamic_shapes`, which goes by position."""
    if not names:
        raise ValueError("dynamic_axes needs input_names; or pass dynamic_shapes")
    tensors = [leaf for leaf in leaves_of(args) if isinstance(leaf, torch.Tensor)]
    by_tensor = {}
    for tensor, name in zip(tensors, names, strict=False):
        given = axes.get(name, {})
        by_tensor[id(tensor)] = (
            given if isinstance(given, dict) else {d: f"{name}_{d}" for d in given}
        )
    return map_leaves(lambda leaf: by_tensor.get(id(leaf)) or None, args)
