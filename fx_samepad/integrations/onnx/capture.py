"""The first half of `torch.onnx.export`: reading its arguments, and capturing a module.

The pass has to run between that half and the second, and torch has no hook there. So this file
calls the exporter's private helpers, and no other file does. They are imported late, since they
need onnxscript.
"""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from ...trees import leaves_of
from ...verification.inputs import Args, Inputs

Axes = Mapping[int, str] | Sequence[int] | None

_DEFERS_GUARDS = "PREFER_DEFERRED_RUNTIME_ASSERTS_OVER_GUARDS"
_LOOPS_RNNS = "_patch_dynamic_shape_rnn_decompositions"


class Request(NamedTuple):
    """What to capture. An axis in `shapes` may be a name."""

    inputs: Inputs
    shapes: Any


def is_exportable_module(model: object) -> bool:
    """Whether it is a `torch.onnx.ExportableModule`, which older releases of torch lack."""
    return isinstance(model, getattr(torch.onnx, "ExportableModule", ()))


def with_own_examples(
    model: Any, args: Args, options: dict[str, Any]
) -> tuple[Args, dict[str, Any]]:
    """Fill in the inputs, names and shapes of an ExportableModule that is given no inputs."""
    if not is_exportable_module(model) or args or options.get("kwargs"):
        return args, options
    args, kwargs = model.example_arguments()
    filled = options | {"kwargs": kwargs}
    for name in ("input_names", "output_names", "dynamic_shapes"):
        if filled.get(name) is None:
            filled[name] = getattr(model, name)()
    return args, filled


def read_request(model: nn.Module, args: Args, options: dict[str, Any]) -> Request:
    """Read the inputs and their dynamic shapes from the arguments of `torch.onnx.export`."""
    from torch.onnx._internal.exporter._compat import _get_torch_export_args

    signature, given = inspect.signature(model.forward), options.get("kwargs") or {}
    positional, keywords = _get_torch_export_args(args, given)
    kwargs = keywords or {}
    try:
        signature.bind(*positional, **kwargs)
    except TypeError:  # torch read a trailing dict as keywords, and it is an input
        positional, kwargs = args, given
    if options.get("dynamic_shapes") is None and options.get("dynamic_axes"):
        return _with_dynamic_axes(model, positional, kwargs, options)
    return Request((positional, kwargs), options.get("dynamic_shapes"))


def _with_dynamic_axes(
    model: nn.Module, args: Args, given: dict[str, Any], options: dict[str, Any]
) -> Request:
    from torch.onnx._internal.exporter._dynamic_shapes import from_dynamic_axes_to_dynamic_shapes

    # The shapes will go by position, so the keywords have to be in the order of the parameters.
    inputs = inspect.signature(model.forward).bind(*args, **given).arguments
    kwargs = {name: given[name] for name in inputs if name in given}
    output_names = set(options.get("output_names") or ())
    input_names = list(options.get("input_names") or ())
    axes = {
        name: _named_axes(name, dims)
        for name, dims in options["dynamic_axes"].items()
        if name not in output_names
    }
    # torch pairs these entries with the inputs in order, whatever their names are.
    names = _names_of_leaves(inputs, input_names)
    if axes.keys() <= set(names):
        axes, input_names = {name: axes.get(name) for name in names}, names
    try:
        shapes, _, _ = from_dynamic_axes_to_dynamic_shapes(
            model, args, kwargs, dynamic_axes=axes, input_names=input_names, output_names=set()
        )
    except Exception as error:
        raise RuntimeError(
            f"Failed to convert 'dynamic_axes' to 'dynamic_shapes': it names {list(axes)}, "
            f"and the inputs are {names}. Correct the names, or pass 'dynamic_shapes'."
        ) from error
    # torch also makes the keywords positional, which would misplace one that follows a default.
    return Request((args, kwargs | given), shapes)


def _named_axes(input_name: str, axes: Axes) -> dict[int, str] | None:
    if axes is None:
        return None
    if isinstance(axes, Mapping):
        return dict(axes)
    return {axis: f"{input_name}_{axis}" for axis in axes}


def _names_of_leaves(inputs: Mapping[str, object], input_names: list[str]) -> list[str]:
    """A name for each leaf. `input_names` may stop early, and may pass over flags and numbers."""
    if len(input_names) >= len(leaves_of(list(inputs.values()))):
        return input_names
    unused, names = iter(input_names), []
    for parameter, value in inputs.items():
        for index, leaf in enumerate(leaves_of(value)):
            default = parameter if leaf is value else f"{parameter}_{index}"
            if default in input_names:
                default = f"unnamed {default}"
            names.append(next(unused, default) if isinstance(leaf, torch.Tensor) else default)
    return names


def capture_as_exporter(module: nn.Module, inputs: Inputs, shapes: Any) -> ExportedProgram:
    """Try each of the exporter's strategies. If none works, raise the first one's error."""
    from torch.onnx._internal.exporter._capture_strategies import CAPTURE_STRATEGIES
    from torch.onnx._internal.exporter._dynamic_shapes import convert_str_to_export_dim
    from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

    shapes, _ = convert_str_to_export_dim(shapes)
    errors = []
    for strategy in CAPTURE_STRATEGIES:
        # A model may ask `torch.onnx.is_in_onnx_export()`.
        run: Callable[..., Any] = set_onnx_exporting_flag(strategy())
        with _keeping_guards(shapes), _keeping_recurrent_rules():
            result = run(module, *inputs, shapes)
        if result.exported_program is not None:
            return result.exported_program
        errors.append(result.exception)
    raise errors[0]


def _keeping_guards(shapes: Any) -> contextlib.AbstractContextManager[object]:
    """Stop the exporter from deferring guards to assertions, which hide whose code made them.

    With a named Dim they stay deferred, since it tolerates no guard.
    """
    from unittest import mock

    from torch.onnx import _flags

    if any(isinstance(axis, Dim) for axis in leaves_of(shapes)):
        return contextlib.nullcontext()
    return mock.patch.object(_flags, _DEFERS_GUARDS, False, create=True)


def _keeping_recurrent_rules() -> contextlib.AbstractContextManager[object]:
    """Keep our rule for an LSTM: the exporter has its own, which rejects a batch of 1."""
    from unittest import mock

    from torch.onnx._internal.exporter import _capture_strategies

    return mock.patch.object(_capture_strategies, _LOOPS_RNNS, contextlib.nullcontext, create=True)


def warn_if_training(model: nn.Module, stacklevel: int) -> None:
    """Give torch's warning on a module in training mode, since torch sees only the program."""
    if model.training:
        warnings.warn(
            "Exporting a model while it is in training mode. "
            "Call model.eval() first, unless that is intended.",
            UserWarning,
            stacklevel=stacklevel + 1,
        )
