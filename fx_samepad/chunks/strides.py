"""Mending the strides that Dynamo recorded, where a real call would have others.

A whole tensor has to lie as the model's own would: a random op fills it in that order, and a caller
may `view` it. A fake reshape gives a dim of size 1 another stride than a real one does. That stride
addresses nothing, but a conv chooses between channels-last and contiguous by it.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode

from ..graph.dialects import op_name
from .kernels import function_of
from .sizes import Sizes, TensorMeta
from .writes import MAY_COPY, Writes


def mend_strides(graph: fx.Graph, sizes: Sizes, writes: Writes) -> None:
    """Take each view again on the meta device, and then all ops behind one that differs."""
    mended: dict[fx.Node, Any] = {}  # a `TensorMeta`, or a list of them
    fake_mode = FakeTensorMode()
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        shape = sizes.shape_of(node) or ()
        is_view = writes.is_view(node) or op_name(node) in MAY_COPY
        is_in_doubt = is_view and len(shape) >= 4 and 1 in shape
        if not is_in_doubt and mended.keys().isdisjoint(node.all_input_nodes):
            continue
        values = {
            x: mended.get(x, sizes.tensors.get(x, sizes.numbers.get(x)))
            for x in node.all_input_nodes
        }
        is_on_meta = is_view and op_name(node) != "to"
        try:
            with contextlib.nullcontext() if is_on_meta else fake_mode:
                result = _without_data(node, values, is_on_meta)
        except Exception:  # it needs the data, so the recorded strides are all that is known
            continue
        if isinstance(result, tuple | list) and all(isinstance(x, Tensor) for x in result):
            device = next(x.device for x in values.values() if isinstance(x, TensorMeta))
            mended[node] = [TensorMeta(x.shape, x.stride(), x.dtype, device) for x in result]
        elif node in sizes.tensors and result.stride() != sizes.tensors[node].strides:
            mended[node] = sizes.tensors[node] = sizes.tensors[node]._replace(
                strides=result.stride()
            )


def _without_data(node: fx.Node, values: dict[fx.Node, Any], is_on_meta: bool) -> Any:
    def made(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(made, value))
        if not isinstance(value, TensorMeta):
            return value
        return (value._replace(device=torch.device("meta")) if is_on_meta else value).empty()

    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: made(values[operand]))
    return function_of(node)(*args, **kwargs)
