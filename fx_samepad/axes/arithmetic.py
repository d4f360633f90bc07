"""The rules for ops that compute: pointwise ops, norms, linears and reductions."""

from __future__ import annotations

from dataclasses import replace

import torch.nn.functional as F

from .passage import NoPassage, Op, Passage, each_cell
from .reach import EACH_CELL, Normalized, Reach, Recurrent


def pointwise(op: Op) -> Passage:
    """All operands are broadcast against each other."""
    if op.name == "where" and len(op.node.args) + len(op.node.kwargs) < 3:  # it gives indices
        raise NoPassage
    return Passage(tuple(op.node.all_input_nodes), (op.node,), op.rank, reach=each_cell())


def unary(op: Op) -> Passage:
    """It maps each cell of one operand, as a cast does. Any other tensor only lends its type."""
    return op.passage(reach=each_cell())


def orderless(op: Op) -> Passage:
    """It has one operand, and treats the cells of any dim alike."""
    return op.passage()


def orderless_along(op: Op) -> Passage:
    """It mixes the cells of some dims, in whatever order they come, as a softmax does."""
    given = op.listed("dim")
    if not given or not all(type(dim) is int for dim in given) or op.rank == 0:
        return op.passage()
    return op.passage(reach=each_cell(but=[dim % op.rank - op.rank for dim in given]))


def dropout(op: Op) -> Passage:
    """A random mask would fall on other cells. A module may be put into training at any time."""
    is_off = op.node.op != "call_module" and op.arguments["training"] is False
    if not (is_off or op.arguments["p"] == 0):
        raise NoPassage
    return unary(op)


def per_channel(op: Op) -> Passage:
    """Dims 0 and 1 are the batch and the channels, and the others are treated alike."""
    blocked = frozenset(op.dims[:2])
    return op.passage(blocked=blocked, per_channel=True)


def along_channels(op: Op) -> Passage:
    """It mixes the channels or has a parameter for each, and leaves the other dims apart."""
    return replace(per_channel(op), reach=each_cell(but=op.dims[1:2]))


def batch_norm(op: Op) -> Passage:
    """In training it takes statistics over the batch, and updates its buffers."""
    return along_channels(op) if op.arguments["training"] is False else per_channel(op)


def group_norm(op: Op) -> Passage:
    return _norm_of_groups(op, op.arguments["num_groups"])


def instance_norm(op: Op) -> Passage:
    """torch's builtin takes the same tensors in another order, so only `F`'s has a reach."""
    if op.node.target is not F.instance_norm:
        return per_channel(op)
    if op.arguments["use_input_stats"] is False:
        return along_channels(op)
    updates = op.arguments["running_mean"] or op.arguments["running_var"]
    return per_channel(op) if updates else _norm_of_groups(op, None)


def _norm_of_groups(op: Op, groups: int | None) -> Passage:
    """None stands for a group for each channel."""

    def reach(dim: int) -> Reach | None:
        if dim in op.dims[:2]:
            return EACH_CELL if dim == op.dims[0] else None
        weight, bias, eps = (op.arguments[name] for name in ("weight", "bias", "eps"))
        return Normalized(tuple(op.dims[2:]), groups or op.lengths()[1], weight, bias, eps)

    return replace(per_channel(op), reach=reach)


def per_channel_with_statistics(op: Op) -> Passage:
    """ATen's norms also return statistics, which have no spatial dims."""
    results = tuple(part for index, part in op.parts() if index == 0)
    return replace(per_channel(op), results=results)


def per_instance(op: Op) -> Passage:
    """torch's instance norm modules count their dims from the end."""
    return op.passage(blocked=frozenset(op.dims[: -op.spatial_rank]))


def linear(op: Op) -> Passage:
    """The function also takes a vector for a weight, and a bias with more dims than one."""
    if op.node.op != "call_module":
        for name, rank in (("weight", 2), ("bias", 1)):
            tensor = op.arguments[name]
            if tensor is not None and len(op.shape_of(tensor) or ()) != rank:
                raise NoPassage
    return op.passage(blocked=frozenset({-1}), reach=each_cell(but=[-1]))


def matmul(op: Op) -> Passage:
    """A product with one matrix is a linear layer."""
    if len(op.shape_of(op.arguments["other"]) or ()) != 2:
        raise NoPassage
    sizes = {-1: op.result_shape()[-1]}
    return op.passage(blocked=frozenset({-1}), sizes=sizes, reach=each_cell(but=[-1]))


def embedding(op: Op) -> Passage:
    """ATen's takes its table first, and `max_norm` writes to the table."""
    if op.node.target is not F.embedding or op.arguments["max_norm"] is not None:
        raise NoPassage
    return op.reordered(
        [*op.dims, None], sizes={-1: op.result_shape()[-1]}, blocked=frozenset(op.dims)
    )


def on_last_dims(op: Op) -> Passage:
    """A norm with parameters for its last dims."""
    shape = op.arguments["normalized_shape"]
    if not isinstance(shape, tuple | list):
        raise NoPassage
    blocked = frozenset(range(-len(shape), 0))
    if op.name == "native_layer_norm":
        return op.passage(blocked=blocked, results=op.first_part())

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


def extreme(op: Op) -> Passage:
    """`max` and `min` over a dim also give indices, which must go unused."""
    if type(op.arguments["dim"]) is not int:
        raise NoPassage
    return replace(reduce(op), results=op.first_part())


def recurrent(op: Op) -> Passage:
    """An LSTM, GRU or RNN whose last state goes unused. Packed sequences have other arguments."""
    arguments = op.arguments
    if op.rank != 3 or not isinstance(arguments["has_biases"], bool):
        raise NoPassage
    draws = arguments["training"] and arguments["dropout"]
    time = -2 if arguments["batch_first"] else -3

    def reach(dim: int) -> Reach | None:
        return Recurrent() if dim == time and not (arguments["bidirectional"] or draws) else None

    return op.passage(results=op.first_part(), blocked=frozenset(op.dims), reach=reach)
