"""The rules for ops that compute: pointwise ops, norms, linears and reductions."""

from __future__ import annotations

from dataclasses import replace

import torch.nn.functional as F

from .passage import NoPassage, Op, Passage, each_cell
from .reach import EACH_CELL, Normalized, Reach, Recurrent


def pointwise(op: Op) -> Passage:
    """An op on single cells, whose operands are broadcast against each other."""
    if op.name == "where" and len(op.node.args) + len(op.node.kwargs) < 3:  # it gives indices
        raise NoPassage
    return Passage(tuple(op.node.all_input_nodes), (op.node,), op.rank, reach=each_cell())


def unary(op: Op) -> Passage:
    """An op on each cell of one operand, such as a cast. Any other tensor only lends its type."""
    return op.passage(reach=each_cell())


def orderless(op: Op) -> Passage:
    """An op with one operand, which treats the cells of any dim alike."""
    return op.passage()


def softmax(op: Op) -> Passage:
    """An op that mixes the cells of some dims in any order, as a softmax does."""
    given = op.listed("dim")
    if not given or not all(type(dim) is int for dim in given) or op.rank == 0:
        return op.passage()
    return op.passage(reach=each_cell(but=[dim % op.rank - op.rank for dim in given]))


def dropout(op: Op) -> Passage:
    """Dropout that is off, or a mask would fall on other cells. A module may be switched on."""
    is_off = op.node.op != "call_module" and op.arguments["training"] is False
    if not (is_off or op.arguments["p"] == 0):
        raise NoPassage
    return unary(op)


def per_channel(op: Op) -> Passage:
    """An op that treats all dims alike but 0 and 1, the batch and the channels."""
    blocked = frozenset(op.dims[:2])
    return op.passage(blocked=blocked, per_channel=True)


def along_channels(op: Op) -> Passage:
    """An op that mixes the channels or has a parameter for each, and mixes no other dim."""
    return replace(per_channel(op), reach=each_cell(but=op.dims[1:2]))


def batch_norm(op: Op) -> Passage:
    """Batch norm, which in training takes statistics over the batch and updates its buffers."""
    return along_channels(op) if op.arguments["training"] is False else per_channel(op)


def group_norm(op: Op) -> Passage:
    return _norm_of_groups(op, op.arguments["num_groups"])


def instance_norm(op: Op) -> Passage:
    """Instance norm. Only `F`'s has a reach, since the builtin orders its tensors otherwise."""
    if op.node.target is not F.instance_norm:
        return per_channel(op)
    if op.arguments["use_input_stats"] is False:
        return along_channels(op)
    updates = op.arguments["running_mean"] or op.arguments["running_var"]
    return per_channel(op) if updates else _norm_of_groups(op, None)


def _norm_of_groups(op: Op, groups: int | None) -> Passage:
    """A norm over groups of channels. None stands for a group for each channel."""

    def reach(dim: int) -> Reach | None:
        if dim in op.dims[:2]:
            return EACH_CELL if dim == op.dims[0] else None
        weight, bias, eps = (op.arguments[name] for name in ("weight", "bias", "eps"))
        return Normalized(tuple(op.dims[2:]), groups or op.lengths()[1], weight, bias, eps)

    return replace(per_channel(op), reach=reach)


def native_norm(op: Op) -> Passage:
    """One of ATen's norms, which also return statistics with no spatial dims."""
    results = tuple(part for index, part in op.parts() if index == 0)
    return replace(per_channel(op), results=results)


def instance_norm_module(op: Op) -> Passage:
    """An instance norm module, which counts its dims from the end."""
    return op.passage(blocked=frozenset(op.dims[: -op.spatial_rank]))


def linear(op: Op) -> Passage:
    """A linear layer. `F.linear` is one only with a 2-D weight and a 1-D bias."""
    if op.node.op != "call_module":
        for name, rank in (("weight", 2), ("bias", 1)):
            tensor = op.arguments[name]
            if tensor is not None and len(op.shape_of(tensor) or ()) != rank:
                raise NoPassage
    return op.passage(blocked=frozenset({-1}), reach=each_cell(but=[-1]))


def matmul(op: Op) -> Passage:
    """A product with one matrix, which is a linear layer."""
    if len(op.shape_of(op.arguments["other"]) or ()) != 2:
        raise NoPassage
    sizes = {-1: op.result_shape()[-1]}
    return op.passage(blocked=frozenset({-1}), sizes=sizes, reach=each_cell(but=[-1]))


def cdist(op: Op) -> Passage:
    """The distances from each row to those of one matrix, such as a codebook."""
    codebook = op.shape_of(op.arguments["x2"]) or ()
    if not 2 <= len(codebook) <= op.rank or any(size != 1 for size in codebook[:-2]):
        raise NoPassage
    return op.passage(blocked=frozenset({-1}), sizes={-1: codebook[-2]}, reach=each_cell(but=[-1]))


def embedding(op: Op) -> Passage:
    """`F.embedding` without `max_norm`, which writes to the table. ATen's takes that first."""
    if op.node.target is not F.embedding or op.arguments["max_norm"] is not None:
        raise NoPassage
    return op.reordered(
        [*op.dims, None], sizes={-1: op.result_shape()[-1]}, blocked=frozenset(op.dims)
    )


def layer_norm(op: Op) -> Passage:
    """A norm with parameters for its last dims."""
    shape = op.arguments["normalized_shape"]
    if not isinstance(shape, tuple | list):
        raise NoPassage
    blocked = frozenset(range(-len(shape), 0))
    if op.name == "native_layer_norm":
        return op.passage(blocked=blocked, results=op.first_outputs())

    def over_them(dim: int) -> Reach:
        weight, bias, eps = (op.arguments.get(name) for name in ("weight", "bias", "eps"))
        return Normalized(tuple(sorted(blocked)), None, weight, bias, eps, op.name != "rms_norm")

    return op.passage(blocked=blocked, reach=each_cell(but=blocked, there=over_them))


def reduce(op: Op) -> Passage:
    """A sum, a mean or the like over whole dims."""
    if isinstance(op.arguments["dim"], bool):  # `x.std(False)` says whether it is unbiased
        raise NoPassage
    given = [dim for dim in op.listed("dim") if dim is not None]
    dims = {op.dim(dim) for dim in given} or set(op.dims)
    if op.arguments["keepdim"] is True:
        return op.passage(sizes=dict.fromkeys(dims, 1), reach=each_cell(but=dims))
    if op.arguments["keepdim"] is not False:
        raise NoPassage
    return op.reordered([dim for dim in op.dims if dim not in dims])


def max_or_min(op: Op) -> Passage:
    """`max` or `min` over a dim, whose indices must go unused."""
    if type(op.arguments["dim"]) is not int:
        raise NoPassage
    return replace(reduce(op), results=op.first_outputs())


def arg_reduce(op: Op) -> Passage:
    """`argmax` or `argmin` over a dim. A flip of that dim would change the indices."""
    return replace(reduce(op), blocked=frozenset({op.dim(op.arguments["dim"])}))


def recurrent(op: Op) -> Passage:
    """An LSTM, GRU or RNN whose last state goes unused. Packed sequences have other arguments."""
    arguments = op.arguments
    if op.rank != 3 or not isinstance(arguments["has_biases"], bool):
        raise NoPassage
    draws = arguments["training"] and arguments["dropout"]
    time = -2 if arguments["batch_first"] else -3

    def reach(dim: int) -> Reach | None:
        return Recurrent() if dim == time and not (arguments["bidirectional"] or draws) else None

    return op.passage(results=op.first_outputs(), blocked=frozenset(op.dims), reach=reach)
