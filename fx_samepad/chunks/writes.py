"""Which of a captured graph's tensors share memory, and which ops write to it.

A chunk is computed later than the model would have computed it, and into other memory. That shows
only through a write. Most writes are harmless, since nothing reads the old values afterwards:

    y = conv(x);  y.relu_();  z = y + 1      ->      y = conv(x);  r = y.relu_();  z = r + 1

Here `r` may be made from a copy of each chunk of `y`. Any other write is *visible*.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable

import torch.nn.functional as F
from torch import Tensor, fx, strided

from ..graph.nodes.dialects import bind, op_name, recorded
from ..graph.nodes.effects import Effects, is_library_call
from ..graph.sizes.shapes import RESHAPE_IN_PLACE
from ..trees import leaves_of

# A caller may pass one tensor twice, or a view of a weight, and Dynamo has no guard on that.
_INPUTS = "inputs"
# These may return their operand on real tensors, and yet copy it on fake ones.
_MAY_COPY = frozenset(
    "contiguous reshape reshape_as flatten ravel to dropout dropout1d dropout2d dropout3d "
    "alpha_dropout feature_alpha_dropout".split()
)
# These may update running statistics, or rescale an embedding.
_UPDATE_PARAMETERS = ("batch_norm", "instance_norm", "embedding")


class Writes:
    """Finds a graph's writes, and rewrites it as above. A `memory` is a storage, or may be one."""

    def __init__(self, gm: fx.GraphModule) -> None:
        nodes = list(gm.graph.nodes)
        effects = Effects(gm, gm.graph)
        self._storages = _storages(nodes)
        self.memories = _memories(nodes, self._storages)
        self.written: dict[fx.Node, set[Hashable]] = {}  # what each op may write to
        self.functionalized: dict[fx.Node, fx.Node] = {}  # each harmless write, with its target
        self.exposed: set[Hashable] = set()  # its views have to be the model's own
        self.mode_switches = {node for node in nodes if _switches_mode(node)}
        self.is_shape_known = not any(map(_reshapes_in_place, nodes))

        holders: dict[Hashable, list[fx.Node]] = defaultdict(list)
        for node in nodes:
            targets = effects.written_by(node)
            if len(targets) == 1 and self._functionalize(node, targets[0], holders):
                self.functionalized[node] = targets[0]
            else:
                targets = targets or _may_write_unseen(node)
                self.exposed |= self._of(targets)
            if targets:
                self.written[node] = self._of(targets)
            if op_name(node).startswith("as_strided"):  # it reads past its operand's own cells
                self.exposed |= self.memories[node]
            for memory in self.memories[node]:
                holders[memory].append(node)

    def _of(self, nodes: list[fx.Node]) -> set[Hashable]:
        return {memory for node in nodes for memory in self.memories[node]}

    def is_view(self, node: fx.Node) -> bool:
        """Whether the node's result lies in the memory of an operand."""
        operands = producing_op(node).all_input_nodes
        shares = any(self._storages[node] & self._storages[operand] for operand in operands)
        return shares and node not in self.functionalized

    def may_be_alias(self, node: fx.Node) -> bool:
        """Whether the model's own op may return its operand, or a view of it."""
        return self.is_view(node) or node in self.functionalized or op_name(node) in _MAY_COPY

    def _functionalize(
        self, write: fx.Node, target: fx.Node, holders: dict[Hashable, list[fx.Node]]
    ) -> bool:
        """Have all later readers of `target` read `write`, unless one of them reads a view."""
        tensor = recorded(target)
        if not isinstance(tensor, Tensor) or recorded(write) is not tensor:
            return False
        (memory,) = self.memories[target]
        later = [(old, user) for old in holders[memory] for user in old.users if user > write]
        if memory == _INPUTS or any(recorded(old) is not tensor for old, _ in later):
            return False
        for old, user in later:
            user.replace_input_with(old, write)
        return True


def producing_op(node: fx.Node) -> fx.Node:
    """The node itself, or the op out of whose tuple it takes an item."""
    if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
        return node.args[0] if isinstance(recorded(node.args[0]), tuple | list) else node
    return node


def _storages(nodes: list[fx.Node]) -> dict[fx.Node, set[Hashable]]:
    """The storages of each node's tensors. Fake tensors share them just as real ones do."""
    tensors = {
        node: [leaf for leaf in leaves_of(recorded(node)) if isinstance(leaf, Tensor)]
        for node in nodes
    }
    inputs = [node for node in nodes if node.op in ("placeholder", "get_attr")]
    of_inputs = {_storage(tensor) for node in inputs for tensor in tensors[node]}
    storages = {node: set(map(_storage, tensors[node])) for node in nodes}
    return {
        node: {_INPUTS if storage in of_inputs else storage for storage in storages[node]}
        for node in nodes
    }


def _memories(
    nodes: list[fx.Node], storages: dict[fx.Node, set[Hashable]]
) -> dict[fx.Node, set[Hashable]]:
    """Each node's storages, where one that may be only a copy is taken for its original."""
    original: dict[Hashable, Hashable] = {}
    for node in nodes:
        if op_name(node) in _MAY_COPY and len(storages[node]) == 1:
            (new,), (old, *_) = storages[node], storages[node.all_input_nodes[0]]
            keeps_dtype = recorded(node).dtype == recorded(node.all_input_nodes[0]).dtype
            original.setdefault(new, original.get(old, old) if keeps_dtype else new)
    return {node: {original.get(each, each) for each in storages[node]} for node in nodes}


def _storage(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage()._cdata if tensor.layout is strided else id(tensor)


def _may_write_unseen(node: fx.Node) -> list[fx.Node]:
    """The operands that an op may write to, though nothing in its name says so."""
    if not node.op.startswith("call"):
        return []
    name, home = op_name(node), str(getattr(node.target, "__module__", ""))
    if any(part in name for part in _UPDATE_PARAMETERS):
        is_in_eval = "norm" in name and node.args[5:6] == (False,)
        is_lookup = node.target is F.embedding and _max_norm_of(node) is None
        return [] if is_in_eval or is_lookup else node.all_input_nodes[1:]
    # A custom op, or one that holds a graph, could do anything.
    is_custom = home.startswith(("torch._ops", "torch.ops")) and not home.endswith(".aten")
    is_unknown = is_custom or not is_library_call(node) or name.startswith("__i")
    return node.all_input_nodes if is_unknown else []


def _max_norm_of(embedding: fx.Node) -> object:
    parameters = dict.fromkeys(("input", "weight", "padding_idx", "max_norm"))
    return bind(embedding, parameters)["max_norm"]


def _switches_mode(node: fx.Node) -> bool:
    """Whether the node is an end of Dynamo's `with autocast():`, a call with no tensor."""
    if node.op != "call_function":
        return False
    return all(recorded(each) is None for each in (node, *node.all_input_nodes))


def _reshapes_in_place(node: fx.Node) -> bool:
    return op_name(node) in RESHAPE_IN_PLACE or node.kwargs.get("out") is not None
