"""Writing the flips into a graph, and finding the op that made each one necessary."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import fx

from ...core.orient import Choice, Label, Orientation
from ..dialects import aten, is_aten, recorded
from ..emit import Emitter
from .narrows import mirror_crop
from .problem import Problem, Read
from .uses import data_users


class Flip(NamedTuple):
    tensor: fx.Node
    dims: Orientation
    border: fx.Node


class Flips:
    def __init__(self, graph: fx.Graph, problem: Problem, labels: Mapping[Choice, Label]) -> None:
        self._graph, self._problem, self._labels = graph, problem, labels
        self._is_aten = any(is_aten(node.target) for node in graph.nodes)
        self.made: list[Flip] = []
        self._needed: dict[Read, Orientation] = {}
        for read in problem.reads:
            given = problem.makers[read.tensor].orientation(labels)
            if dims := given ^ read.end.orientation(labels):
                self._needed[read] = dims

    def insert(self) -> dict[tuple[fx.Node, fx.Node], fx.Node]:
        """Returns the flip that each user is to take in place of each tensor."""
        borders = {read: self._border(read) for read in self._needed}
        shared: dict[tuple[fx.Node, Hashable, Orientation], fx.Node] = {}
        taken = {}
        for read, dims in self._needed.items():
            key = read.tensor, read.epoch, dims
            if key not in shared:
                shared[key] = self._flip(read.tensor, dims, read.user)
                self.made.append(Flip(read.tensor, dims, borders[read]))
            taken[read.tensor, read.user] = shared[key]
        for (tensor, user), flip in taken.items():
            if tensor in user.all_input_nodes:  # else the user reads it through a pad
                user.replace_input_with(tensor, flip)
        for crop, dim in self._problem.crops.items():
            if self._problem.is_mirrored(crop, dim, self._labels):
                mirror_crop(crop)
        return taken

    def _flip(self, tensor: fx.Node, dims: Orientation, user: fx.Node) -> fx.Node:
        # An output says nothing of the module that it is in.
        emitter = Emitter(tensor if user.op == "output" else user, tensor)
        value = recorded(tensor)
        offset = value.dim() if self._is_aten and value is not None else 0
        target = aten.flip.default if self._is_aten else torch.flip
        with emitter.before(user):
            flip = emitter.call(target, emitter.proxy(tensor), [offset + d for d in sorted(dims)])
        return flip.node

    def _border(self, read: Read) -> fx.Node:
        """The nearest op, on the less mirrored side of the flip, that cannot follow the other."""
        given = self._problem.makers[read.tensor].label(self._labels)
        wanted = read.end.label(self._labels)
        is_behind = len(given) > len(wanted)
        label = given if is_behind else wanted
        reached = [read.user if is_behind else read.tensor]
        seen = set(reached)
        for node in reached:
            if not self._can_follow(node, label):
                return node
            for neighbour in self._neighbours(node, is_behind):
                if neighbour not in seen:
                    seen.add(neighbour)
                    reached.append(neighbour)
        return reached[0]

    def _can_follow(self, node: fx.Node, label: Label) -> bool:
        maker = self._problem.makers.get(node)
        choice = self._problem.choices.get(node) or (maker.choice if maker else None)
        return choice is not None and label <= choice.axes and choice.price(label) is not None

    def _neighbours(self, node: fx.Node, is_behind: bool) -> Iterator[fx.Node]:
        for neighbour in data_users(node) if is_behind else node.all_input_nodes[:1]:
            if neighbour in self._problem.absorbed:
                yield from self._neighbours(neighbour, is_behind)
            else:
                yield neighbour
