"""A norm over the axis, in two passes: its statistics, and then a pointwise op."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..axes.reach import Normalized
from .kernels import Kernel


class NormKernel(Kernel[Normalized]):
    """Runs a norm. `measure` has to see each cell of the operand once before any `compute`."""

    _count = 0
    _mean: Tensor
    _squares: Tensor  # the sum of the squared distances from the mean

    @property
    def _precise(self) -> torch.dtype:
        """The dtype to compute in: float32 at least, as in torch's own norms."""
        return torch.promote_types(self.result.dtype, torch.float32)

    def measure(self, chunk: Tensor) -> None:
        """Merge a chunk's moments into the others. Sums of raw squares would cancel."""
        dims, chunk = self.reach.dims, chunk.to(self._precise)
        count = math.prod(chunk.shape[dim] for dim in dims)
        mean = chunk.mean(dims, keepdim=True)
        if not self.reach.subtracts_mean:
            mean.zero_()
        squares = (chunk - mean).square_().sum(dims, keepdim=True)
        if self._count:
            share, distance = count / (self._count + count), mean - self._mean
            squares += self._squares + distance.square() * (self._count * share)
            mean = self._mean + distance * share
        self._count, self._mean, self._squares = self._count + count, mean, squares

    @functools.cached_property
    def _mean_and_scale(self) -> tuple[Tensor, Tensor]:
        mean, variance = self._mean, self._squares / self._count
        if self.reach.groups:
            of_groups = self._over_groups(mean)
            mean, variance = of_groups, self._over_groups(variance + (mean - of_groups).square())
        eps = torch.finfo(self._precise).eps if self.reach.eps is None else self.reach.eps
        return mean, (variance + eps).rsqrt()

    def _over_groups(self, per_channel: Tensor) -> Tensor:
        grouped = per_channel.reshape(len(per_channel), self.reach.groups or 1, -1)
        return grouped.mean(-1, keepdim=True).expand_as(grouped).reshape(per_channel.shape)

    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        mean, scale = self._mean_and_scale
        result = chunks[0].to(self._precise, copy=True).sub_(mean)
        if self.reach.weight is not None:
            scale = scale * self._part_of(self.values[self.reach.weight], cells)
        result *= scale
        if self.reach.bias is not None:
            result += self._part_of(self.values[self.reach.bias], cells)
        return result.to(self.result.dtype)

    def _part_of(self, parameter: Tensor, cells: range) -> Tensor:
        if self.reach.groups:
            return parameter.reshape(-1, *[1] * len(self.reach.dims)).to(self._precise)
        return parameter.narrow(self.dim, cells.start, len(cells)).to(self._precise)
