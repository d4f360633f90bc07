"""All the ways in which each node of a graph could be made in chunks, at the sizes of one call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import fx

from ..axes.passage import NoPassage, Op, Passage, WrongRank
from ..axes.reach import Batched, Normalized, Reach, Recurrent, Reshaped, Transposed, Windowed
from ..axes.table import look_up
from ..core.geometry import Window
from ..graph.nodes.dialects import Call, read_call
from ..graph.nodes.leaves import Settings
from ..graph.nodes.uses import argument_nodes, is_passed_twice, outputs_of, reads_cells
from .sizes import ConcreteSizes


class Axis(NamedTuple):
    tensor: fx.Node
    dim: int  # negative


@dataclass(frozen=True)
class Cut:
    """One way to make a tensor in chunks. The op's other tensors are needed whole."""

    result: Axis
    operands: tuple[Axis, ...]
    reach: Reach
    op: fx.Node  # the result's own node, or the one that returns a tuple with it
    name: str
    arguments: Settings  # with numbers in place of the nodes that compute them
    window: Call | None = None

    @property
    def item(self) -> int | None:
        """The result's index in the op's tuple."""
        node = self.result.tensor
        return None if node is self.op else node.args[1]  # type: ignore[return-value]

    @property
    def has_weights(self) -> bool:
        """Whether the op applies weights, which makes a short chunk slow."""
        if self.window:
            return self.window.kind.has_weight
        return self.name in ("linear", "matmul") or isinstance(self.reach, Recurrent)

    @property
    def whole_operands(self) -> list[fx.Node]:
        in_chunks = {operand.tensor for operand in self.operands}
        operands = [each for each in self.op.all_input_nodes if each not in in_chunks]
        return [each for each in operands if reads_cells(self.op, each)]


def possible_cuts(gm: fx.GraphModule, sizes: ConcreteSizes) -> dict[fx.Node, list[Cut]]:
    """Every cut of each node, by the node of its result. The outermost dim comes first."""
    cuts = defaultdict(list)
    for node in gm.graph.nodes:
        operands = node.all_input_nodes
        if not all(each in sizes.tensors or each in sizes.numbers for each in operands):
            continue
        if not all(sizes.tensors[each].nbytes for each in operands if each in sizes.tensors):
            continue
        call = read_call(gm, node)
        try:
            found = list(_window_cuts(call, sizes) if call else _table_cuts(gm, node, sizes))
        except (NoPassage, WrongRank):
            continue
        for cut in found:
            in_chunks = [operand.tensor for operand in cut.operands]
            if sizes.tensors[cut.result.tensor].nbytes and not is_passed_twice(node, in_chunks):
                cuts[cut.result.tensor].append(cut)
    return dict(cuts)


def _table_cuts(gm: fx.GraphModule, node: fx.Node, sizes: ConcreteSizes) -> Iterator[Cut]:
    found = look_up(gm, node)
    if found is None:
        return
    arguments = sizes.with_numbers(found.arguments)
    op = Op(node, found.name, arguments, 0, sizes.shape_of)
    ranked = node if found.is_pointwise else op.inputs[0]
    if ranked not in sizes.tensors:
        return
    rank = len(sizes.tensors[ranked].shape)
    passage = found.rule(replace(op, rank=rank))
    if not all(result in sizes.tensors for result in passage.results):
        return
    for dim in range(-rank, 0):
        reach = passage.reach(dim)
        moved = reach.dim if isinstance(reach, Reshaped) else passage.after(dim)
        if found.is_pointwise:
            operands = _not_broadcast(node, dim, sizes)
        else:
            operands = _alike(passage, dim, sizes)
        if isinstance(reach, Normalized) and not _has_usual_dtypes(reach, ranked, sizes):
            continue
        if reach and moved and operands:
            for result in passage.results:
                yield Cut(Axis(result, moved), operands, reach, node, found.name, arguments)


def _has_usual_dtypes(norm: Normalized, operand: fx.Node, sizes: ConcreteSizes) -> bool:
    """Whether a norm's dtypes go together. torch rejects most others only at run time."""
    dtype = sizes.tensors[operand].dtype
    others = {sizes.tensors[each].dtype for each in (norm.weight, norm.bias) if each}
    return others <= {dtype} or (others == {torch.float32} and dtype.itemsize == 2)


def _not_broadcast(node: fx.Node, dim: int, sizes: ConcreteSizes) -> tuple[Axis, ...]:
    """The operands of a pointwise op that are as long as its result, once for each mention."""
    length = sizes.tensors[node].shape[dim]
    shapes = [(operand, sizes.shape_of(operand) or ()) for operand in argument_nodes(node)]
    return tuple(Axis(x, dim) for x, shape in shapes if len(shape) >= -dim and shape[dim] == length)


def _alike(passage: Passage, dim: int, sizes: ConcreteSizes) -> tuple[Axis, ...]:
    ranks = {len(sizes.shape_of(operand) or ()) for operand in passage.operands}
    return tuple(Axis(operand, dim) for operand in passage.operands) if len(ranks) == 1 else ()


def _window_cuts(call: Call, sizes: ConcreteSizes) -> Iterator[Cut]:
    """The cuts of a convolution or a pool: along its batch, and along each spatial axis."""
    call = replace(call, arguments=sizes.with_numbers(call.arguments))
    results = outputs_of(call)
    if not results or not all(result in sizes.tensors for result in results):
        return
    if call.kind.has_weight:
        kernel = sizes.tensors[call.arguments["weight"]].shape[2:]
    else:
        kernel = call.per_axis("kernel_size") or ()
    strides, dilations = call.per_axis("stride"), call.per_axis("dilation")
    paddings = call.per_axis("padding")
    if not (strides and dilations and paddings) or len(kernel) != call.rank:
        return
    reaches: dict[int, Reach] = {}
    if len(sizes.tensors[call.input].shape) == call.rank + 2:
        reaches[-call.rank - 2] = Batched()
    for dim in range(-call.rank, 0):
        window, padding = Window(kernel[dim], strides[dim], dilations[dim]), paddings[dim]
        if isinstance(padding, str):
            padding = (window.extent - 1) // 2 if padding == "same" else 0
        reaches[dim] = (Transposed if call.kind.is_transposed else Windowed)(window, padding)
    for dim, reach in reaches.items():
        for result in results:
            operands, name = (Axis(call.input, dim),), call.type.name
            yield Cut(Axis(result, dim), operands, reach, call.node, name, call.arguments, call)
