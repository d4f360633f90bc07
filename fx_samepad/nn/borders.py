"""A padded or joined tensor as a description, from which any box of its cells can be read.

    F.pad(torch.cat([cache, x], 2), ...)      is      LazyPad(LazyCat([Whole, Whole], 2), ...)

A description holds no tensor, so that autograd alone decides how long its inputs live. Each method
takes the inputs, in order.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ..core.geometry import Pair

# A start and a stop on every dim.
Box = tuple[slice, ...]
# Tensors, or whatever else gives a tensor for a box.
Tensors = Sequence[Any]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def with_range(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], slice(start, stop), *box[dim + 1 :])


@dataclass(frozen=True)
class Whole:
    """One of the inputs."""

    shape: tuple[int, ...]
    memory_format: torch.memory_format
    input_count = 1

    def build(self, inputs: Tensors) -> Tensor:
        return inputs[0]

    def read(self, box: Box, inputs: Tensors) -> Tensor:
        return inputs[0][box]


@dataclass(frozen=True)
class Slice:
    inner: Description
    box: Box

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.box)

    @property
    def memory_format(self) -> torch.memory_format:
        return self.inner.memory_format

    @property
    def input_count(self) -> int:
        return self.inner.input_count

    def build(self, inputs: Tensors) -> Tensor:
        return self.inner.build(inputs)[self.box]

    def read(self, box: Box, inputs: Tensors) -> Tensor:
        pairs = zip(self.box, box, strict=True)
        moved = tuple(slice(own.start + part.start, own.start + part.stop) for own, part in pairs)
        return self.inner.read(moved, inputs)


@dataclass(frozen=True)
class LazyCat:
    parts: tuple[Description, ...]
    dim: int

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        sizes = list(self.parts[0].shape)
        sizes[self.dim] = sum(part.shape[self.dim] for part in self.parts)
        return tuple(sizes)

    @property
    def memory_format(self) -> torch.memory_format:
        formats = {part.memory_format for part in self.parts}
        return formats.pop() if len(formats) == 1 else torch.contiguous_format

    @property
    def input_count(self) -> int:
        return sum(part.input_count for part in self.parts)

    def _with_inputs(self, inputs: Tensors) -> Iterator[tuple[Description, Tensors]]:
        for part in self.parts:
            yield part, inputs[: part.input_count]
            inputs = inputs[part.input_count :]

    def build(self, inputs: Tensors) -> Tensor:
        return torch.cat([part.build(own) for part, own in self._with_inputs(inputs)], self.dim)

    def read(self, box: Box, inputs: Tensors) -> Tensor:
        start, stop = box[self.dim].start, box[self.dim].stop
        pieces = []
        for part, own in self._with_inputs(inputs):
            size = part.shape[self.dim]
            if start < size and stop > 0:
                inside = with_range(box, self.dim, max(start, 0), min(stop, size))
                pieces.append(part.read(inside, own))
            start, stop = start - size, stop - size
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)


@dataclass(frozen=True)
class LazyPad:
    """`pairs` has (before, after) for the last dims, in their order. No amount is negative."""

    inner: Description
    pairs: tuple[Pair, ...]
    mode: str
    value: float | None
    memory_format: torch.memory_format

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        sizes = list(self.inner.shape)
        for dim, pair in enumerate(self.pairs, self._first_dim):
            sizes[dim] += sum(pair)
        return tuple(sizes)

    @property
    def input_count(self) -> int:
        return self.inner.input_count

    @property
    def _first_dim(self) -> int:
        return len(self.inner.shape) - len(self.pairs)

    def _padded(self, x: Tensor, pairs: Sequence[Pair]) -> Tensor:
        return F.pad(x, [side for pair in reversed(pairs) for side in pair], self.mode, self.value)

    def build(self, inputs: Tensors) -> Tensor:
        return self._padded(self.inner.build(inputs), self.pairs)

    def read(self, box: Box, inputs: Tensors) -> Tensor:
        if self.mode == "circular":
            return self._as_cat().read(box, [*inputs] * 3 ** len(self.pairs))
        inside, pairs, kept = box, [], whole_box([part.stop - part.start for part in box])
        for dim, (before, _) in enumerate(self.pairs, self._first_dim):
            start, stop = box[dim].start - before, box[dim].stop - before
            size = self.inner.shape[dim]
            left, right = max(-start, 0), max(stop - size, 0)
            # A border is made from the cells beside it, also where the box leaves those out.
            first = min(max(start, 0), size - self._cells_for(right))
            last = max(min(stop, size), self._cells_for(left))
            inside = with_range(inside, dim, first, last)
            kept = with_range(kept, dim, start - first + left, stop - first + left)
            pairs.append((left, right))
        cells = self.inner.read(inside, inputs)
        return (self._padded(cells, pairs) if any(map(any, pairs)) else cells)[kept]

    def _cells_for(self, amount: int) -> int:
        return amount + 1 if self.mode == "reflect" else 1

    def _as_cat(self) -> Description:
        """A wrap is the tensor between its own two ends, on one dim after another."""
        joined = self.inner
        for dim, (before, after) in enumerate(self.pairs, self._first_dim):
            box, size = whole_box(joined.shape), joined.shape[dim]
            end = Slice(joined, with_range(box, dim, size - before, size))
            beginning = Slice(joined, with_range(box, dim, 0, after))
            joined = LazyCat((end, joined, beginning), dim)
        return joined


Description = Whole | Slice | LazyCat | LazyPad


class Lazy(NamedTuple):
    """A description with its inputs. They have one dtype and one device."""

    description: Description
    inputs: tuple[Tensor, ...]

    @staticmethod
    def of(x: Tensor) -> Lazy:
        return Lazy(Whole(tuple(x.shape), suggest_memory_format(x)), (x,))

    def build(self) -> Tensor:
        return self.description.build(self.inputs)

    def padded(self, amounts: Sequence[int], mode: str, value: float | None) -> Lazy | None:
        """As `F.pad`. None for a crop, and wherever torch would raise or cast."""
        inner, like = self.description, self.inputs[0]
        pairs = tuple(zip(amounts[::2], amounts[1::2], strict=False))[::-1]
        if not pairs or len(amounts) % 2 or min(amounts) < 0 or len(pairs) > len(inner.shape):
            return None
        if mode != "constant" and value:
            return None
        for pair, size in zip(pairs, inner.shape[-len(pairs) :], strict=True):
            if max(pair) > {"reflect": size - 1, "circular": size}.get(mode, max(pair)):
                return None
        kind = len(inner.shape), inner.memory_format, like.dtype, like.device
        is_cast = torch.is_autocast_enabled(like.device.type)
        memory_format = _format_of_pad(*kind, len(pairs), mode, is_cast)
        if memory_format is None:
            return None
        return Lazy(LazyPad(inner, pairs, mode, value, memory_format), self.inputs)


def joined(parts: Sequence[Lazy], dim: int) -> Lazy | None:
    """As `torch.cat`. None wherever torch would raise or cast."""
    kinds = set()
    for description, (like, *_) in parts:
        shape = description.shape
        kinds.add((len(shape), shape[:dim], shape[dim + 1 :], like.dtype, like.device))
    if len(kinds) != 1:
        return None
    inputs = tuple(input for part in parts for input in part.inputs)
    return Lazy(LazyCat(tuple(part.description for part in parts), dim), inputs)


@functools.lru_cache(maxsize=256)
def _format_of_pad(
    rank: int,
    memory_format: torch.memory_format,
    dtype: torch.dtype,
    device: torch.device,
    dims: int,
    mode: str,
    _is_cast: bool,
) -> torch.memory_format | None:
    """It differs by mode, device and release, so torch is asked. Autocast is part of the key."""
    small = torch.empty((2,) * rank, dtype=dtype, device=device, memory_format=memory_format)
    try:
        padded = F.pad(small, (1, 1) * dims, mode)
    except (RuntimeError, NotImplementedError):
        return None
    return suggest_memory_format(padded) if padded.dtype == dtype else None
