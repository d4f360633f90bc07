"""Quicker spellings of some ops for a CPU's chunks. Each gives the op's result, rounding aside.

oneDNN copies each tensor into a layout of its own and back, unless it is channels-last. So a conv
makes its chunks channels-last, and the ops between two convs leave them so. The user never sees
that: a whole tensor is put together in the layout that the model gave it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.geometry import Window
from ..graph.nodes.calls import CAT_NAMES, function_of
from ..graph.nodes.dialects import Call
from .sizes import TensorMeta

_ONEDNN_DTYPES = (torch.float32, torch.bfloat16)
_LEAST_CHANNELS, _LEAST_WINDOWS_IN_A_ROW = 16, 4
_MOST_FOR_LINEAR = 32  # positions of a result
_HEAVY_BYTES, _WEIGHT_BYTES = 2**17, 4 * 2**20
_LANES = 64  # oneDNN is quickest on a multiple of this many outputs


def faster_function(name: str, result: TensorMeta, portable: bool) -> Callable[..., Tensor] | None:
    """A function that takes the arguments of the op of this name; None if the op is best.

    A `portable` one does not depend on how its operands lie in memory.
    """
    is_usual = result.device.type == "cpu" and result.dtype in _ONEDNN_DTYPES
    if portable:
        return _elu if is_usual and name == "elu" else None
    return _FASTER_FUNCTIONS.get(name) if is_usual else None


def cat_keeping_layout(
    tensors: Sequence[Tensor], dim: int = 0, *, axis: int | None = None
) -> Tensor:
    """`torch.cat`, in the layout of the largest tensor. torch's own knows only a few layouts."""
    if len(tensors) == 1:
        return tensors[0]
    largest = max(tensors, key=Tensor.numel)
    order = sorted(range(largest.dim()), key=largest.stride, reverse=True)
    place = order.index((dim if axis is None else axis) % len(order))
    result = torch.cat([tensor.permute(order) for tensor in tensors], place)
    return result.permute([order.index(each) for each in range(len(order))])


def _identity(x: Tensor, *_args: object, **_kwargs: object) -> Tensor:
    return x


def _elu(input: Tensor, alpha: float = 1.0, *others: Any, **named: Any) -> Tensor:
    """ELU through `tanh`, which is as precise as torch's `expm1` and five times as quick."""
    if any(not isinstance(other, bool) for other in others) or named.keys() - {"inplace"}:
        return torch.ops.aten.elu(input, alpha, *others, **named)  # ATen's has two more scales
    # ExecuTorch would cast a Python number at each call, outside its delegate.
    below = input.clamp(max=0)
    half = (below if below.dtype is torch.float32 else below.float()).mul_(_scalar(0.5)).tanh_()
    negative = half.div_(_scalar(1.0) - half).mul_(_scalar(2.0 * alpha))
    result = negative.add_(input.relu())
    return result if result.dtype is input.dtype else result.to(input.dtype)


@functools.cache
def _scalar(value: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.float32, device="cpu")


_FASTER_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(CAT_NAMES, cat_keeping_layout),
    "contiguous": _identity,
    "elu": _elu,
}


def laid_out_for_short_inputs(call: Call, x: TensorMeta, weight: Tensor) -> Tensor:
    """The same weight, with its channels innermost if that makes a 1-D conv quicker.

    On a few positions torch's own kernel then takes a third of the time, and a transposed conv an
    eighth. A batch could lead into the oneDNN kernels that `_is_safe_for_onednn` keeps away.
    """
    is_dilated = call.per_axis("dilation") != (1,)
    is_plain = call.rank == 1 and call.arguments["groups"] == 1
    is_plain &= not (is_dilated and call.kind.is_transposed)
    is_one_sound = x.shape[:-2] == (1,) and weight.is_cpu and weight.dtype is torch.float32
    has_gaps = weight.shape[-1] < (call.per_axis("stride") or (1,))[0]
    is_heavy = weight.nbytes >= _HEAVY_BYTES and min(weight.shape[:2]) >= _LEAST_CHANNELS
    gains = is_plain and is_one_sound and is_heavy and not has_gaps and x.shape[1] % 2 == 0
    return _channels_last(weight) if gains else weight


def run_window(call: Call, x: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Run a convolution or a pool on a chunk. `arguments` has all others by name, in order."""
    if not _suits_onednn(call, x, arguments):
        return run_portably(call, x, arguments)
    weight, bias, groups = (arguments[name] for name in call.kind.operands)
    geometry = _geometry(replace(call, arguments=arguments))
    planes = x.unsqueeze(2) if call.rank == 1 else x  # there is no channels-last in one dim
    weight = weight.unsqueeze(2) if call.rank == 1 else weight
    if not _is_safe_for_onednn(call, planes, weight, geometry):
        y = run_portably(call, x, arguments)
        return _channels_last(y) if y.shape[1] >= _LEAST_CHANNELS else y

    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its stride
    convolution = _convolution(call, planes)
    convolve = functools.partial(convolution, _channels_last(planes), groups=groups, **geometry)
    # oneDNN copies the weight in each call, so a large one is taken a few outputs at a time.
    outputs_dim = int(call.kind.is_transposed)
    outputs = weight.shape[outputs_dim]
    at_once = max(outputs * _WEIGHT_BYTES // weight.nbytes // _LANES, 1) * _LANES
    if at_once >= outputs or groups > 1:
        y = convolve(weight, bias)
    else:
        biases = itertools.repeat(None) if bias is None else bias.split(at_once)
        y = cat_keeping_layout(list(map(convolve, weight.split(at_once, outputs_dim), biases)), 1)
    return y.squeeze(2) if call.rank == 1 else y


def _convolution(call: Call, x: Tensor) -> Callable[..., Tensor]:
    """The conv function for a chunk. In float32, torch would leave oneDNN on few rows."""
    is_float32 = x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    if call.kind.is_plain_conv and is_float32:
        return torch.mkldnn_convolution
    return getattr(F, f"{call.kind.function}{x.dim() - 2}d")


def _is_safe_for_onednn(
    call: Call, x: Tensor, weight: Tensor, geometry: dict[str, list[int]]
) -> bool:
    """Whether a conv is of the common shape on which oneDNN's channels-last kernels are right.

    They can crash, or read memory that nothing has written, on few channels with one window in a
    row, on a window that lies in the padding or is longer than a padded axis, and on a transposed
    conv that leaves gaps.
    """
    windows = list(map(Window, weight.shape[2:], geometry["stride"], geometry["dilation"]))
    axes = zip(x.shape[2:], windows, geometry["padding"], strict=True)
    fits = all(not padding or padding < window.extent <= size for size, window, padding in axes)
    is_wide = x.shape[-1] >= windows[-1].spread(_LEAST_WINDOWS_IN_A_ROW)
    has_gaps = any(window.kernel < window.stride or window.dilation > 1 for window in windows)
    has_channels = x.shape[1] >= _LEAST_CHANNELS and x.shape[1] % 2 == 0
    return fits and is_wide and has_channels and not (call.kind.is_transposed and has_gaps)


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _suits_onednn(call: Call, x: Tensor, arguments: dict[str, Any]) -> bool:
    if not (x.is_cpu and x.dtype in _ONEDNN_DTYPES and call.kind.has_weight):
        return False
    is_usual = x.dim() == call.rank + 2 and not isinstance(arguments["padding"], str)
    return is_usual and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _geometry(call: Call) -> dict[str, list[int]]:
    """A conv's arguments by axis. A 1-D conv runs as a 2-D one, with a neutral first axis."""
    neutral = {"stride": 1, "padding": 0, "dilation": 1}
    if call.kind.is_transposed:
        neutral["output_padding"] = 0
    return {
        name: [value] * (call.rank == 1) + list(call.per_axis(name) or ())
        for name, value in neutral.items()
    }


def run_portably(call: Call, x: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Run a conv or pool with ops that any runtime has. A pool's indices are never in use."""
    if not call.kind.has_weight:
        arguments = {name: value for name, value in arguments.items() if name != "return_indices"}
        return getattr(F, call.type.name)(x, **arguments)
    if call.rank == 1 and (dilation := (call.per_axis("dilation") or (1,))[0]) > 1:
        if _suits_linear(call, x, arguments, dilation):
            return _conv_as_linear(x, arguments["weight"], arguments["bias"], dilation)
        if arguments["padding"] != [0]:  # see `_is_safe_for_onednn`
            arguments = arguments | {"weight": arguments["weight"].contiguous()}
    return function_of(call.node)(x.contiguous() if x.is_cpu else x, *arguments.values())


def _suits_linear(call: Call, x: Tensor, arguments: dict[str, Any], dilation: int) -> bool:
    """Whether a dilated 1-D conv has few positions, and a weight that is laid out for those."""
    if not (call.kind.is_plain_conv and x.is_cpu and x.dim() == 3):
        return False
    weight = arguments["weight"]
    is_plain = arguments["padding"] == [0] and call.per_axis("stride") == (1,)
    is_short = x.shape[-1] - (weight.shape[-1] - 1) * dilation <= _MOST_FOR_LINEAR
    is_laid_out = weight.stride(1) == 1 and arguments["groups"] == 1
    return is_plain and is_short and is_laid_out


def _conv_as_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """A dilated conv as a linear layer on the cells under each tap, six times as quick."""
    taps = weight.shape[-1]
    length = x.shape[-1] - (taps - 1) * dilation
    cells = torch.cat([x.narrow(-1, tap * dilation, length) for tap in range(taps)], 1)
    return F.linear(cells.transpose(1, 2), weight.transpose(1, 2).flatten(1), bias).transpose(1, 2)
