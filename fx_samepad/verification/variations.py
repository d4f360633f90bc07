"""The sizes at which `verify` compares two models, and inputs of those sizes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..graph.nodes.dialects import WINDOW_OPS
from ..trees import leaves_of, map_leaves
from .inputs import Args, InputDim, is_constant_float, resized, sizes_in, tensors_in

Shape = tuple[int, ...]

_MOST_RESIDUES = 64
_USUAL_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128)


Sizes = dict[InputDim, int]  # of the axes that differ from the example's
Group = frozenset[InputDim]  # axes that change together


def leading_shape(inputs: Args) -> Shape:
    """The shape of the input with the most axes."""
    return max((tuple(x.shape) for x in tensors_in(inputs)), key=len, default=())


class Strides(TorchFunctionMode):
    """Notes the input size and the strides of each convolution and pool that has any."""

    def __init__(self) -> None:
        super().__init__()
        self._by_size: dict[Shape, set[int]] = defaultdict(set)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = WINDOW_OPS.get(func)
        if op and args and not op.kind.is_transposed:
            given = dict(zip(op.parameters, args, strict=False)) | (kwargs or {})
            strides = given.get("stride") or given.get("kernel_size") or 1
            size = tuple(args[0].shape[-(op.rank or args[0].dim() - 2) :])
            for stride in strides if isinstance(strides, tuple | list) else [strides]:
                if stride > 1:
                    self._by_size[size].add(stride)
        return func(*args, **(kwargs or {}))

    def offsets(self, shape: Shape) -> list[int]:
        """The amounts by which to grow the input, so that each site meets each remainder.

        A site's input grows by one cell when the model's grows by the strides before it.
        """
        steps, offsets = {1}, {1, 2, 3}
        for size in sorted(self._by_size, key=math.prod, reverse=True):
            most = min(max(self._by_size[size]), _MOST_RESIDUES)
            offsets |= {step * count for step in steps for count in range(1, most + 1)}
            steps = {step * stride for step in steps for stride in self._by_size[size]}
            steps = {step for step in steps if step <= 4 * max(shape, default=1)} or {1}
        return sorted(offsets)


class Variations:
    """The sizes to try around an example. Only `open_axes` change, or any axis if that is None."""

    def __init__(
        self, args: Args, open_axes: Collection[InputDim] | None, strides: Strides
    ) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._args = map_leaves(self._noise_if_constant, args)
        self._offsets = strides.offsets(leading_shape(args))
        leaves = self._leaves = leaves_of(args)
        sizes = sizes_in(leaves)
        if open_axes is None:
            tensors = {i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.numel()}
            axes = [axis for axis in sizes if axis.input in tensors]
        else:
            axes = sorted(open_axes)
        self.example: Sizes = {axis: sizes[axis] for axis in axes}

        has_batch = len(leading_shape(args)) > 1
        batch = [axis for axis in axes if axis.dim == 0 and has_batch]
        self._batches = self._grouped(batch)
        self._others = self._grouped(axis for axis in axes if axis not in batch)
        # Axis 1 is spatial in an unbatched or channels-last input, and else the model rejects it.
        self._spatial = [
            group
            for group in self._others
            if open_axes is not None or any(axis.dim > 1 for axis in group)
        ]

    @property
    def spatial_axes(self) -> set[InputDim]:
        return {axis for group in self._spatial for axis in group}

    def _grouped(self, axes: Iterable[InputDim]) -> list[Group]:
        """Axes of one size that would broadcast together, as an image's do with its mask's."""
        groups: dict[tuple[int, int], set[InputDim]] = defaultdict(set)
        for axis in axes:
            from_end = axis.dim - self._leaves[axis.input].dim() if axis.dim else 0
            groups[from_end, self.example[axis]].add(axis)
        return list(map(frozenset, groups.values()))

    def _grown(self, axes: Iterable[InputDim], offset: int) -> Sizes:
        return {axis: self.example[axis] + offset for axis in axes}

    def remainders(self) -> Iterator[Sizes]:
        """Each axis grown alone through every remainder at every stride, then all together."""
        offsets = self._offsets
        for group, offset in itertools.product(self._others, offsets):
            yield self._grown(group, offset)
        for shift, index in itertools.product((0, 1), range(len(offsets))):
            sizes: Sizes = {}
            for number, group in enumerate(self._spatial):
                sizes |= self._grown(group, offsets[(index + shift * number) % len(offsets)])
            yield sizes

    def batches(self) -> Iterator[Sizes]:
        for group, offset in itertools.product(self._batches, (1, 2)):
            yield self._grown(group, offset)

    def smaller(self) -> Iterator[Sizes]:
        """A batch of one, and the other axes halved again and again."""
        for group in self._batches:
            yield dict.fromkeys(group, 1)
        sizes = {axis: self.example[axis] for axis in self.spatial_axes}
        while any(size > 1 for size in sizes.values()):
            sizes = {axis: max(size // 2, 1) for axis, size in sizes.items()}
            yield sizes

    def fallbacks(self, axis: InputDim) -> Iterator[Sizes]:
        """Further sizes, for an axis that takes only multiples, has limits, or is tied to others.

        A slightly smaller size is not tried. Strides round it up to the example's feature maps, so
        even a model with one fixed size may take it.
        """
        size = self.example[axis]
        offsets = [step for step in _USUAL_MULTIPLES if step <= size]
        offsets += [-step for step in offsets if 4 * step >= size]
        peers = self.spatial_axes if axis in self.spatial_axes else set().union(*self._batches)
        broadcast = next(group for group in self._batches + self._others if axis in group)
        alike = {peer for peer in peers if self.example[peer] == size}
        for axes in ({axis}, broadcast, alike, peers):
            yield {member: 2 * self.example[member] for member in axes}
            for offset in offsets:
                yield self._grown(axes, offset)

    def inputs(self, sizes: Sizes, redraw: bool = False) -> Args:
        return resized(self._args, sizes, self._generator, redraw)

    def _noise_if_constant(self, x: Any) -> Any:
        """Replace zeros and the like by values of both signs, which a wrong fill shows against."""
        if not is_constant_float(x):
            return x
        return torch.randn(x.shape, generator=self._generator, device="cpu").to(x)
