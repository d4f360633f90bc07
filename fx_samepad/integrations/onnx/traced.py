"""`export_onnx(dynamo=False)`. TorchScript's exporter traces, and keeps no branch on a size.

So the module is captured by `torch.export` as well, only to learn what the file has to check.
What only the trace turns into a number is found by `frozen_sizes`.
Importing this file needs the ONNX packages.
"""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from ...copying.copies import sandbox
from ...core.decision import Decision
from ...errors import SamePadError, describe
from ...graph.sizes.recurrent import open_sequence_lengths
from ...report import sizes_in_words
from ...trees import leaves_of, map_leaves
from ...verification.inputs import Args
from ..export.divisors import DivisorOverrideMode
from ..sizes.declared import OpenSizes, Origin
from ..sizes.guards import axes_of
from ..sizes.limits import Limits, limits_of_a_trace
from .capture import capture_as_exporter, read_request
from .check import add_check, check_by_last_output
from .frozen_sizes import FrozenSizes, refuse_if_they_vary
from .target import onnx_target


def write_traced(
    module: nn.Module, args: Args, f: Any, settings: dict[str, Any], decisions: Sequence[Decision]
) -> list[str]:
    """Trace the module into a file that checks its sizes, and return the warnings on those."""
    if not settings.get("dynamic_axes"):
        _trace(module, args, f, settings)
        return []
    with open_sequence_lengths():
        limits, origin = _limits(module, args, settings, decisions)
    if origin is not None:
        refuse_if_they_vary(origin.module, origin.sizes, limits)
    # A model that is too large for one file has its weights beside it, so it is drafted in place.
    draft = f if isinstance(f, str | os.PathLike) else io.BytesIO()
    with FrozenSizes() as frozen, module.register_forward_hook(frozen.with_mismatch):
        _trace(module, args, draft, settings)
    if isinstance(draft, io.BytesIO):
        draft.seek(0)
    model = ir.from_proto(onnx.load(draft, load_external_data=False))
    if not isinstance(draft, io.BytesIO):
        os.remove(draft)  # no file without the check may be left
    if frozen.numbers:
        check_by_last_output(model)
    if origin is not None:
        add_check(model, limits, _inputs(model, origin, settings))
    onnx.save(ir.to_proto(model), f)
    return onnx_target(settings).will_reject(limits.narrowed(origin))


class _FloorDivisionMode(TorchFunctionMode):
    """Runs `//` as `div`. The exporter rounds `//` towards zero, which spoils `-(-n // s)`."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.__floordiv__, Tensor.floor_divide, torch.floor_divide):
            return torch.div(*args, **kwargs, rounding_mode="floor")
        if func in (Tensor.__ifloordiv__, Tensor.floor_divide_):
            return Tensor.div_(*args, **kwargs, rounding_mode="floor")
        if func is Tensor.__rfloordiv__:
            return torch.div(args[1], args[0], rounding_mode="floor")
        return func(*args, **kwargs)


def _trace(module: nn.Module, args: Any, f: Any, settings: dict[str, Any]) -> None:
    with DivisorOverrideMode(), _FloorDivisionMode():
        torch.onnx.export(module, args, f, **settings)


def _limits(
    module: nn.Module, args: Args, settings: dict[str, Any], decisions: Sequence[Decision]
) -> tuple[Limits, Origin | None]:
    """Find the limits by `torch.export`. There is no origin if it cannot read the arguments."""
    origin = None
    try:
        inputs, asked = read_request(module, args, settings | {"dynamic_shapes": None})
        shapes = map_leaves(lambda axis: axis and Dim.AUTO, asked)
        trial = _as_traced(module, settings)
        origin = Origin(trial, OpenSizes(module, inputs, shapes), is_as_declared=False)
        program = capture_as_exporter(trial, inputs, shapes)
    except Exception as error:
        if bounded := next((decision for decision in decisions if decision.bounds), None):
            raise SamePadError(
                f"{bounded.name} holds only for {sizes_in_words(bounded)}, and the file cannot "
                f"check that, since torch.export fails on the model ({describe(error)}). "
                "Export at a fixed size."
            ) from error
        return Limits(axes_of(origin.sizes.inputs) if origin else {}, {}), origin
    return limits_of_a_trace(program, origin), origin


def _as_traced(module: nn.Module, settings: dict[str, Any]) -> nn.Module:
    """A copy in the mode that the exporter traces in, which by default is eval."""
    trial = sandbox(module)
    if settings.get("training", torch.onnx.TrainingMode.EVAL) is torch.onnx.TrainingMode.EVAL:
        trial.eval()
    return trial


def _inputs(model: ir.Model, origin: Origin, settings: dict[str, Any]) -> dict[int, ir.Value]:
    """The file's inputs by flattened index. They are found by name, since it lacks unread ones."""
    leaves = enumerate(leaves_of(origin.sizes.inputs))
    given = [index for index, leaf in leaves if not isinstance(leaf, str | None)]
    named = dict(zip(settings.get("input_names") or (), given, strict=False))
    return {named[value.name]: value for value in model.graph.inputs if value.name in named}
