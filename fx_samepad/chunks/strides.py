"""Mending the strides that Dynamo recorded, where a real call would have others.

A whole tensor has to lie as the model's own would: a random op fills it in that order, and a caller
may `view` it. On fake tensors, reshapes and pointwise ops give a dim of size 1 another stride than
on real ones. That stride addresses nothing, but a conv or a norm chooses its layout by it.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode

from ..axes.arithmetic import pointwise
from ..axes.table import look_up
from ..graph.dialects import op_name
from .kernels import function_of
from .sizes import Sizes, TensorMeta
from .writes import Writes

_CPU, _META = torch.device("cpu"), torch.device("meta")


def mend_strides(gm: fx.GraphModule, sizes: Sizes, writes: Writes) -> None:
    """Ask torch's real kernels about those ops, and fake ones about all behind a difference."""
    mended: dict[fx.Node, Any] = {}  # a `TensorMeta`, or a list of them
    known: Mapping[fx.Node, Any] = ChainMap(mended, sizes.tensors, sizes.numbers)
    fake_mode = FakeTensorMode()
    for node in gm.graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        shape, found = sizes.shape_of(node) or (), look_up(gm, node)
        is_pointwise = (
            bool(found and found.rule is pointwise and shape) and node not in writes.written
        )
        is_view = writes.may_be_alias(node) and op_name(node) != "to"  # which may name a device
        is_in_doubt = (is_view or is_pointwise) and len(shape) >= 4 and 1 in shape
        if not is_in_doubt and mended.keys().isdisjoint(node.all_input_nodes):
            continue
        try:
            if is_pointwise:
                result = _run(node, known, lambda meta: _resized(meta, _tiny(meta.shape), _CPU))
            elif is_view:
                result = _run(node, known, lambda meta: meta._replace(device=_META))
            else:
                with fake_mode:
                    result = _run(node, known, lambda meta: meta)
        except Exception:  # it needs the data, so the recorded strides are all that is known
            continue
        if node in sizes.tensors:
            recorded = sizes.tensors[node]
            real = _described(result, recorded.device)
            strides = _resized(real, shape, _CPU).strides if is_pointwise else real.strides
            if strides != recorded.strides:
                mended[node] = sizes.tensors[node] = recorded._replace(strides=strides)
        elif isinstance(result, tuple | list) and all(isinstance(x, Tensor) for x in result):
            device = next(known[x].device for x in node.all_input_nodes if x in sizes.tensors)
            mended[node] = [_described(x, device) for x in result]


def _run(
    node: fx.Node, known: Mapping[fx.Node, Any], adapt: Callable[[TensorMeta], TensorMeta]
) -> Any:
    def made(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(made, value))
        return adapt(value).empty() if isinstance(value, TensorMeta) else value

    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: made(known[operand]))
    return function_of(node)(*args, **kwargs)


def _described(x: Tensor, device: torch.device) -> TensorMeta:
    return TensorMeta(tuple(x.shape), x.stride(), x.dtype, device)


def _tiny(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(min(size, 2) for size in shape)


def _resized(meta: TensorMeta, shape: tuple[int, ...], device: torch.device) -> TensorMeta:
    """A dense tensor of another shape, whose strides compare with each other as these do."""

    def stride_like(old: int) -> int:
        inner = [size for size, other in zip(shape, meta.strides, strict=True) if 0 < other < old]
        return math.prod(inner) if old else 0

    return TensorMeta(shape, tuple(map(stride_like, meta.strides)), meta.dtype, device)
