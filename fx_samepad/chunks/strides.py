"""Where the strides that Dynamo recorded may differ from those of a real call.

A tensor that is put together from chunks has to lie as the model's own would: a caller may `view`
it, and a random op fills it in that order. Fake kernels get that right for contiguous operands, and
only mostly for others.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode

from ..axes.table import look_up
from ..graph.nodes.calls import function_of
from ..graph.nodes.dialects import aten, op_name
from .sizes import ConcreteSizes, TensorMeta
from .writes import Writes

_CPU, _META = torch.device("cpu"), torch.device("meta")


def correct_strides(gm: fx.GraphModule, sizes: ConcreteSizes, writes: Writes) -> None:
    """Correct the recorded strides of dims of size 1, as behind a VAE's attention at batch 1.

    Fake reshapes and pointwise ops give a dim of size 1 another stride than real ones do. That
    stride addresses nothing, but a conv chooses its layout by it. So real kernels are asked about
    those ops, and fake ones again about all that lies behind a difference.
    """
    mended: dict[fx.Node, Any] = {}  # a `TensorMeta`, or a list of them
    known: Mapping[fx.Node, Any] = ChainMap(mended, sizes.tensors, sizes.numbers)
    fake_mode = FakeTensorMode()
    for node in gm.graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        shape, found = sizes.shape_of(node) or (), look_up(gm, node)
        is_pointwise = bool(found and found.is_pointwise and shape) and node not in writes.written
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


def ops_with_uncertain_strides(
    graph: fx.Graph, sizes: ConcreteSizes, readers: set[fx.Node]
) -> set[fx.Node]:
    """The ops that have to run whole, so that `readers` get the model's very strides."""
    in_doubt: set[fx.Node] = set()
    for node in graph.nodes if readers else ():
        operands = node.all_input_nodes
        metas = [sizes.tensors[operand] for operand in operands if operand in sizes.tensors]
        if not (in_doubt.isdisjoint(operands) and all(meta.is_contiguous for meta in metas)):
            in_doubt.add(node)
    needed = set(readers)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(in_doubt.intersection(node.all_input_nodes))
    return needed


def uses_rng(node: fx.Node) -> bool:
    """Whether an op may fill a tensor with random numbers. Attention lays out a mask of its own."""
    name = op_name(node)
    packet = getattr(aten, name, None) if name and "attention" not in name else None
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    is_seeded = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return is_seeded or "dropout" in name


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
