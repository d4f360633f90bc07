"""Running a conv or pool piece by piece, so that its padded input never exists as a whole.

    y = op(pad(x))      ->      for each slab:  y[..., a:b] = op(pad(x)[..., a * s : b * s + k - s])

Only those cells of `pad(x)` are made. Backward saves `x`, and makes them again.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ..core.geometry import Window
from ..core.slabs import Cut, cut_for, limits_on
from .borders import Box, Description, Lazy, LazyPad
from .state import is_plain, without_autocast

_CONVS = (F.conv1d, F.conv2d, F.conv3d)


@dataclass(frozen=True)
class Op:
    """A conv, or else a `pool`, which has no padding of its own."""

    windows: tuple[Window, ...]
    padding: tuple[int, ...]
    groups: int = 1
    pool: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.pool:
            return self.pool(x)
        _, stride, dilation = zip(*self.windows, strict=True)
        conv: Any = _CONVS[len(stride) - 1]
        return conv(x, weight, bias, stride, self.padding, dilation, self.groups)


class _Slab(NamedTuple):
    input: Box
    output: Box


@dataclass(frozen=True)
class _Job:
    """On each axis that is cut, the op's own padding is part of the description."""

    description: Description
    op: Op
    cut: Cut
    output_shape: tuple[int, ...]

    def slabs(self) -> Iterator[_Slab]:
        batch, channels, *lengths = self.output_shape
        items = [
            slice(first, min(first + self.cut.items, batch))
            for first in range(0, batch, self.cut.items)
        ]
        _, in_channels, *sizes = self.description.shape
        axes = map(_ranges, sizes, lengths, self.cut.parts, self.op.windows)
        for part, *ranges in itertools.product(items, *axes):
            inputs, outputs = zip(*ranges, strict=True)
            yield _Slab(
                (part, slice(0, in_channels), *inputs), (part, slice(0, channels), *outputs)
            )

    def read(self, slab: _Slab, inputs: Sequence[Any]) -> Tensor:
        cells = self.description.read(slab.input, inputs)
        # Unlike `contiguous`, this also resets the stride of a single channel.
        return cells.to(cells.dtype, memory_format=self.description.memory_format)


def _ranges(size: int, length: int, parts: int, window: Window) -> list[tuple[slice, slice]]:
    """Those of the input and of the output, for each part of one axis."""
    if parts == 1:
        return [(slice(0, size), slice(0, length))]
    ends = [part * length // parts for part in range(parts + 1)]
    return [
        (slice(start * window.stride, window.spread(stop)), slice(start, stop))
        for start, stop in itertools.pairwise(ends)
    ]


def run(x: Lazy, op: Op, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor | None:
    """None where slabs do not apply, which includes every call that torch would reject."""
    shape, rank = x.description.shape, len(op.windows)
    operands = [tensor for tensor in (weight, bias, *x.inputs) if tensor is not None]
    if len(shape) != rank + 2 or 0 in shape or not all(map(is_plain, operands)):
        return None
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    if needs_grad and any(tensor.is_inference() for tensor in operands):
        return None
    job = _job_for(x, op, weight)
    if job is None:
        return None
    if needs_grad:
        return _InSlabs.apply(job, weight, bias, *x.inputs)
    return _forward(job, weight, bias, x.inputs)


def _job_for(x: Lazy, op: Op, weight: Tensor | None) -> _Job | None:
    description, like = x.description, x.inputs[0]
    batch, channels, *sizes = description.shape
    outputs = [
        (size + 2 * padding - window.extent) // window.stride + 1
        for size, padding, window in zip(sizes, op.padding, op.windows, strict=True)
    ]
    if min(outputs) < 1:
        return None
    out_channels, weights = (channels, 0) if weight is None else (len(weight), weight.numel())
    budget = max(1, limits_on(like.device.type).slab // like.element_size())
    output_shape = batch, out_channels, *outputs
    cut = cut_for(description.shape, output_shape, weights, budget)
    explicit = [own if parts > 1 else 0 for own, parts in zip(op.padding, cut.parts, strict=True)]
    if any(explicit):
        pairs = tuple((cells, cells) for cells in explicit)
        description = LazyPad(description, pairs, "constant", None, description.memory_format)
        op = replace(op, padding=tuple(map(operator.sub, op.padding, explicit)))
    return _Job(description, op, cut, output_shape)


def _forward(
    job: _Job, weight: Tensor | None, bias: Tensor | None, inputs: Sequence[Tensor]
) -> Tensor:
    result = None
    for slab in job.slabs():
        with without_autocast(inputs[0]):
            cells = job.read(slab, inputs)
        part = job.op(cells, weight, bias)
        if part.shape == job.output_shape:
            return part
        if result is None:
            place = {"dtype": part.dtype, "device": part.device}
            result = torch.empty(
                job.output_shape, memory_format=suggest_memory_format(part), **place
            )  # type: ignore[call-overload]
        result[slab.output] = part
        del cells, part  # or they would outlive the making of the next ones
    assert result is not None
    return result


class _InSlabs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: _Job, weight: Tensor | None, bias: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(weight, *inputs)
        # Autocast would keep a parameter's cast, which has no history here, for its next use.
        weight, bias = (x if x is None else x.detach() for x in (weight, bias))
        return _forward(job, weight, bias, inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        _, needs_weight, needs_bias, *needs = ctx.needs_input_grad
        # A gradient that is differentiated again, or batched, cannot be summed in place.
        by_slab = is_plain(grad) and not torch.is_grad_enabled()
        with without_autocast(grad):
            backward = _backward_in_slabs if by_slab else _backward_at_once
            of_weight, *of_inputs = backward(
                ctx.job, grad, [weight, *inputs], [needs_weight, *needs]
            )
            of_bias = grad.sum([0, *range(2, grad.dim())]) if needs_bias else None
        return None, of_weight, of_bias, *of_inputs


def _backward_at_once(
    job: _Job, grad: Tensor, operands: list[Any], needs: list[bool]
) -> list[Tensor | None]:
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may be several operands, or lie in the history of another.
        views: list[Any] = [x if x is None else x.view_as(x) for x in operands]
        weight, *inputs = views
        padded = job.description.build(inputs).to(grad.dtype)
        y = job.op(padded, weight if weight is None else weight.to(grad.dtype), None)
    wanted = [view for view, needed in zip(views, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=is_recorded) if wanted else ())
    return [next(found) if needed else None for needed in needs]


class _Source:
    """Gives each box as a leaf of its own, so that no gradient is of the whole input's size."""

    def __init__(self, tensor: Tensor, needs_grad: bool) -> None:
        self._tensor = tensor.detach()
        self.grad = torch.zeros_like(tensor) if needs_grad else None
        self.reads: list[tuple[Tensor, Tensor]] = []  # each leaf, and its place in `grad`

    def __getitem__(self, box: Box) -> Tensor:
        cells = self._tensor[box]
        if self.grad is not None:
            self.reads.append((cells.requires_grad_(), self.grad[box]))
        return cells


def _backward_in_slabs(
    job: _Job, grad: Tensor, operands: list[Any], needs: list[bool]
) -> list[Tensor | None]:
    weight, op = operands[0], job.op
    inputs = list(map(_Source, operands[1:], needs[1:]))
    of_weight = None
    for slab in job.slabs():
        with torch.enable_grad():
            cells = job.read(slab, inputs).to(grad.dtype)
            end = op.pool(cells) if op.pool else cells
        of_end = grad[slab.output]
        if not op.pool:
            of_end, part = _conv_backward(op, of_end, cells, weight.to(grad.dtype), needs[0])
            if needs[0]:  # summed in single precision at least
                part = part.to(torch.promote_types(part.dtype, torch.float32))
                of_weight = part if of_weight is None else of_weight.add_(part)
        reads = [input.reads.pop() for input in inputs for _ in range(len(input.reads))]
        if reads:
            leaves, places = zip(*reads, strict=True)
            for place, part in zip(places, torch.autograd.grad(end, leaves, of_end), strict=True):
                place.add_(part)
    return [of_weight, *(input.grad for input in inputs)]


def _conv_backward(
    op: Op, grad: Tensor, x: Tensor, weight: Tensor, needs_weight: bool
) -> tuple[Tensor, Tensor]:
    """Autograd would have to run the conv again first."""
    _, stride, dilation = zip(*op.windows, strict=True)
    geometry = stride, op.padding, dilation, False, [0] * len(stride), op.groups
    wanted = x.requires_grad, needs_weight, False
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(
        grad, x, weight, None, *geometry, wanted
    )
    return of_x, of_weight
