"""The tensors that a graph stores, and how a mirrored one takes the place of each.

A mirrored tensor has a key of its own, so that the original's checkpoint cannot be loaded into it:

    conv_stem.weight   ->   conv_stem_mirrored_hw.weight      the module moves, with its bias
    position           ->   position_mirrored_hw
"""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..core.orient import Orientation
from ..graph.nodes.dialects import Call, fetch, module_calls
from ..graph.nodes.leaves import own_copy, window_module
from ..nn.hooks import hooks_of
from .ownership import can_be_copied, flipped, take_copies, tensors_of

# In the `meta` of a program's placeholder: the dims along which its tensor is to be flipped.
MIRRORED = "samepad_mirrored"

_LETTERS = {-3: "d", -2: "h", -1: "w"}
_MIRRORED_NAME = re.compile(r"(.+)_mirrored_([dhw]+)_*")


class ConvWeight(NamedTuple):
    """The weight of a conv module."""

    size: tuple[int, ...]  # on the spatial axes
    tensor: Tensor | None  # None if it cannot be stored mirrored


class StoredTensors:
    """Finds and replaces the tensors that a graph stores.

    `lifted` has the tensors of a program's placeholders. With None, nothing may be replaced.
    """

    def __init__(self, root: nn.Module, graph: fx.Graph, lifted: Mapping[fx.Node, Tensor] | None):
        self._root, self._graph = root, graph
        # A hook on the root may look anything up, unless it is torch's own check of the inputs.
        homes = [str(getattr(hook, "__module__", "")) for hook in hooks_of(root)]
        is_free = lifted is not None and all(home.startswith("torch.export.") for home in homes)
        self._lifted = lifted if is_free and can_be_copied(root, (lifted or {}).values()) else None
        # A leaf reads its tensors where the graph does not show it.
        self._hidden: set[Tensor] = set()
        for path in module_calls(graph):
            module = fetch(root, path)
            can_move = window_module(module) and not module._modules
            kernel = module._parameters.get("weight") if can_move else None
            for part in module.modules():
                self._hidden.update(t for t in tensors_of(part).values() if t is not kernel)

    def tensor_at(self, node: fx.Node) -> Tensor | None:
        """The stored tensor that a node stands for, if it may be replaced."""
        if node.op == "get_attr":
            owner, name = self._owner(str(node.target))
            return self._replaceable(tensors_of(owner).get(name))
        return self._replaceable((self._lifted or {}).get(node))

    def kernel_of(self, call: Call) -> ConvWeight | None:
        conv = call.module
        if conv is None or not call.kind.has_weight:
            return None
        weight = self._replaceable(conv._parameters.get("weight"))
        return ConvWeight(tuple(call.arguments["kernel_size"]), weight)

    def _replaceable(self, tensor: Tensor | None) -> Tensor | None:
        if self._lifted is None or tensor is None or type(tensor) not in (Tensor, nn.Parameter):
            return None
        is_dense = tensor.layout is torch.strided and not tensor.is_quantized
        return tensor if is_dense and tensor not in self._hidden else None

    def _owner(self, path: str) -> tuple[nn.Module, str]:
        parent, _, name = path.rpartition(".")
        return fetch(self._root, parent) if parent else self._root, name

    def mirror(self, orientations: Mapping[Tensor, Orientation]) -> None:
        """Replace these tensors. A program's are only marked, for its signature to follow."""
        for node, tensor in (self._lifted or {}).items():
            if tensor in orientations:
                node.meta[MIRRORED] = orientations[tensor]
        if self._lifted or not orientations:
            return
        copies = take_copies(self._root)
        orientations = {copies[tensor]: dims for tensor, dims in orientations.items()}
        mirrored = {tensor: flipped(tensor, dims) for tensor, dims in orientations.items()}
        named = [node for node in self._graph.nodes if node.op in ("call_module", "get_attr")]
        moved: dict[str, str] = {}
        for path in module_calls(self._graph):
            weight = fetch(self._root, path)._parameters.get("weight")
            if weight in mirrored:
                moved[path] = self._move_module(path, mirrored[weight], orientations[weight])
        for node in named:
            path = str(node.target)
            parent, _, name = path.rpartition(".")
            if path not in moved and parent in moved:
                moved[path] = f"{moved[parent]}.{name}"
            elif (
                path not in moved and (old := self.tensor_at(node)) is not None and old in mirrored
            ):
                moved[path] = self._move_tensor(path, mirrored[old], orientations[old])
            node.target = moved.get(path, path)

    def _move_module(self, path: str, weight: Tensor, dims: Orientation) -> str:
        owner, name = self._owner(path)
        conv = own_copy(fetch(owner, name))  # another path may lead to it too
        conv._parameters["weight"] = weight  # type: ignore[assignment]
        new_name = mirrored_name(name, dims, dir(owner))
        _rename(owner._modules, name, new_name, conv)
        return path.removesuffix(name) + new_name

    def _move_tensor(self, path: str, tensor: Tensor, dims: Orientation) -> str:
        owner, name = self._owner(path)
        if owner is not self._root:  # another path may lead to it too
            owner = own_copy(owner)
            self._root.set_submodule(path.rpartition(".")[0], owner)
        new_name = mirrored_name(name, dims, dir(owner))
        for holder in (owner._parameters, owner._buffers, vars(owner)):
            if name in holder:
                _rename(holder, name, new_name, tensor)
        if name in owner._non_persistent_buffers_set:
            owner._non_persistent_buffers_set.add(new_name)
        return path.removesuffix(name) + new_name


def _rename(holder: dict[str, Any], old: str, new: str, value: object) -> None:
    """Rename an entry in place, so that `parameters()` keeps its order."""
    items = [(new, value) if name == old else (name, item) for name, item in holder.items()]
    holder.clear()
    holder.update(items)


def mirrored_name(name: str, dims: Orientation, taken: Container[str]) -> str:
    name += "_mirrored_" + "".join(_LETTERS[dim] for dim in sorted(dims))
    while name in taken:
        name += "_"
    return name


def unmirrored_name(name: str) -> tuple[str, Orientation] | None:
    """What `mirrored_name` was given, if it made this name."""
    found = _MIRRORED_NAME.fullmatch(name)
    if found is None:
        return None
    return found[1], frozenset(dim for dim, letter in _LETTERS.items() if letter in found[2])
