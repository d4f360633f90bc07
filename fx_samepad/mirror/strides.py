"""Keeping the memory format of an input that is expanded along the batch.

A conv or pool takes such an input for contiguous, even if its one item is channels-last. A plain
flip of it is channels-last, and all that follows would be too. `flip` keeps a dim with stride 0
where it stands, so with the batch moved behind the channels it is not:

    m = flip(x)      ->      m = flip(x.transpose(0, -3)).transpose(0, -3)

For any dense input, the two are the same tensor with the same strides.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import fx

from ..graph.emitting.emit import Emitter, Value
from ..graph.emitting.steps import Context
from ..graph.nodes.calls import CAT_NAMES, STRIDE_DEPENDENT
from ..graph.nodes.dialects import aten, op_name, recorded
from ..graph.nodes.uses import data_users
from .facts import Facts
from .windows import WindowCall

_EXPANDING = ("expand", "expand_as", "broadcast_to", "broadcast_tensors", "as_strided")
_LEAST_RANK = 4  # that has a channels-last format


class ExpandedInputs:
    """Says how each user of a tensor that may be expanded can be given a flip of it."""

    def __init__(self, windows: Collection[WindowCall], facts: Facts, context: Context) -> None:
        self._facts = facts
        self._tensors = _may_be_expanded(facts, context.lifted) if context.forms.in_torch else set()
        self._channel_dims = {op.unpadded: -1 - op.call.rank for op in windows if op.call.rank > 1}
        self._window_inputs = {(op.unpadded, op.call.node) for op in windows}

    def channel_dim(self, tensor: fx.Node, user: fx.Node) -> int | None:
        """The dim to swap with the batch for a flip, if `user` picks its format as convs do."""
        picks_format = (tensor, user) in self._window_inputs or op_name(user) in CAT_NAMES
        return self._channel_dims.get(tensor) if picks_format and tensor in self._tensors else None

    def forbids_flip(self, tensor: fx.Node, user: fx.Node) -> bool:
        """Whether a flip could change the format of the result. A pointwise op keeps it."""
        if tensor not in self._tensors or (tensor, user) in self._window_inputs:
            return False
        return self.channel_dim(tensor, user) is None and not self._facts.is_pointwise(user)


def swap_with_batch(emitter: Emitter, x: Value, channel_dim: int | None, aten_rank: int) -> Value:
    """Swap dim 0 with `channel_dim`, if any. `aten_rank` is 0 in a graph that is not ATen's."""
    if channel_dim is None:
        return x
    if not aten_rank:
        return x.transpose(0, channel_dim)
    order = list(range(aten_rank))
    order[0], order[channel_dim] = order[channel_dim], 0
    return emitter.call(aten.permute.default, x, order)  # a decomposed program has no `transpose`


def _may_be_expanded(facts: Facts, lifted: Mapping[fx.Node, torch.Tensor] | None) -> set[fx.Node]:
    """The tensors that may have a batch stride of 0, where their format could show later."""
    found: set[fx.Node] = set()
    for node in facts.graph.nodes:
        if node.op == "placeholder":
            is_expanded = node not in (lifted or {}) and _may_be_given_expanded(
                node, lifted is not None
            )
        else:
            bases = facts.effects.bases(node)
            is_expanded = op_name(node) in _EXPANDING or not found.isdisjoint(bases)
        if is_expanded:
            found.add(node)
    return found & _with_visible_format(facts)


def _may_be_given_expanded(node: fx.Node, is_outermost: bool) -> bool:
    """Whether an input may be expanded. In Dynamo's graph or a nested one, its example says."""
    value = recorded(node)
    if is_outermost or not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return True
    return any(isinstance(stride, int) and stride == 0 for stride in value.stride())


def _with_visible_format(facts: Facts) -> set[fx.Node]:
    """The tensors whose format may be handed on to an output, or to a `view`."""
    visible: set[fx.Node] = set()
    for node in reversed(facts.graph.nodes):
        is_one_position = facts.size(node, -1) == facts.size(node, -2) == 1
        if facts.ranks(node)[-1] >= _LEAST_RANK and not is_one_position:
            for user in data_users(node):
                if user in visible or user.op == "output" or op_name(user) in STRIDE_DEPENDENT:
                    visible.add(node)
    return visible
