"""Writing the flips into a graph, and finding the op that made each one necessary."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import fx

from ..core.orient import UPRIGHT, Choice, Mirroring, Orientation
from ..graph.emitting.emit import Emitter
from ..graph.nodes.dialects import aten, is_aten, recorded, site_name
from ..graph.nodes.uses import data_users
from .narrows import mirror_crop
from .problem import FlipProblem, Read
from .returned import forbid_autograd
from .strides import swap_with_batch


class Flip(NamedTuple):
    node: fx.Node
    tensor: fx.Node
    dims: Orientation
    blocker: fx.Node


class Flips:
    def __init__(
        self,
        graph: fx.Graph,
        problem: FlipProblem,
        mirrorings: Mapping[Choice, Mirroring],
        for_inference: bool,
    ) -> None:
        self._graph, self._problem, self._mirrorings = graph, problem, mirrorings
        self._for_inference = for_inference
        self._shared: dict[Hashable, fx.Node] = {}
        self._is_aten = any(is_aten(node.target) for node in graph.nodes)
        self.made: list[Flip] = []
        self._needed: dict[Read, Orientation] = {}
        for read in problem.reads:
            given = problem.makers[read.tensor].orientation(mirrorings)
            if dims := given ^ read.end.orientation(mirrorings):
                self._needed[read] = dims

    def insert(self) -> dict[tuple[fx.Node, fx.Node], fx.Node]:
        """Add the flips. Returns the flip that each user takes in place of each tensor."""
        blockers = {read: self._blocker(read) for read in self._needed}
        returned = {
            read.tensor: read
            for read in self._needed
            if read.user.op == "output" and read.tensor in self._problem.returned
        }
        taken = {}
        for read in self._problem.reads:
            tensor, dims = read.tensor, self._needed.get(read, UPRIGHT)
            # Every user of a returned tensor starts from the flip that is returned.
            if (output := returned.get(tensor)) and not self._for_inference:
                tensor = self._flip_once(tensor, self._needed[output], read, blockers[output])
                dims ^= self._needed[output]
            if dims:
                blocker = blockers.get(read) or self._graph.output_node()
                tensor = self._flip_once(tensor, dims, read, blocker)
            if tensor is not read.tensor:
                taken[read.tensor, read.user] = tensor
        for read in returned.values() if self._for_inference else ():
            forbid_autograd(taken[read.tensor, read.user], site_name(read.tensor))
        for (tensor, user), flip in taken.items():
            if tensor in user.all_input_nodes:  # else the user reads it through a pad
                user.replace_input_with(tensor, flip)
        for crop, dim in self._problem.crops.items():
            if self._problem.is_mirrored(crop, dim, self._mirrorings):
                mirror_crop(crop)
        return taken

    def _flip_once(
        self, tensor: fx.Node, dims: Orientation, read: Read, blocker: fx.Node
    ) -> fx.Node:
        """A flip of `tensor`, which is the one that is read, or its returned flip."""
        channel_dim = self._problem.expanded.channel_dim(tensor, read.user)
        if channel_dim is not None and min(dims) <= channel_dim:
            channel_dim = None
        key = tensor, read.version, dims, channel_dim
        if key not in self._shared:
            self._shared[key] = self._flip(tensor, dims, read, channel_dim)
            self.made.append(Flip(self._shared[key], read.tensor, dims, blocker))
        return self._shared[key]

    def _flip(
        self, tensor: fx.Node, dims: Orientation, read: Read, channel_dim: int | None
    ) -> fx.Node:
        # An output says nothing of the module that it is in.
        emitter = Emitter(read.tensor if read.user.op == "output" else read.user, tensor)
        value = recorded(read.tensor)
        rank = value.dim() if self._is_aten and value is not None else 0
        target = aten.flip.default if self._is_aten else torch.flip
        with emitter.before(read.user):
            x = swap_with_batch(emitter, emitter.proxy(tensor), channel_dim, rank)
            x = emitter.call(target, x, [rank + dim for dim in sorted(dims)])
            return swap_with_batch(emitter, x, channel_dim, rank).node

    def _blocker(self, read: Read) -> fx.Node:
        """The nearest op, on the less mirrored side of the flip, that cannot follow the other."""
        given = self._problem.makers[read.tensor].mirroring(self._mirrorings)
        wanted = read.end.mirroring(self._mirrorings)
        is_behind = len(given) > len(wanted)
        mirroring = given if is_behind else wanted
        reached = [read.user if is_behind else read.tensor]
        seen = set(reached)
        for node in reached:
            if not self._can_follow(node, mirroring):
                return node
            for neighbour in self._neighbours(node, is_behind):
                if neighbour not in seen:
                    seen.add(neighbour)
                    reached.append(neighbour)
        return reached[0]

    def _can_follow(self, node: fx.Node, mirroring: Mirroring) -> bool:
        maker = self._problem.makers.get(node)
        choice = self._problem.choices.get(node) or (maker.choice if maker else None)
        return (
            choice is not None and mirroring <= choice.axes and choice.price(mirroring) is not None
        )

    def _neighbours(self, node: fx.Node, is_behind: bool) -> Iterator[fx.Node]:
        for neighbour in data_users(node) if is_behind else node.all_input_nodes[:1]:
            if neighbour in self._problem.absorbed:
                yield from self._neighbours(neighbour, is_behind)
            else:
                yield neighbour
