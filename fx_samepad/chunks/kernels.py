"""Computing a range of an op's result. A kernel says which cells it reads, and then gets those."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..axes.reach import (
    Blockwise,
    Border,
    Concatenated,
    Expanded,
    Interpolated,
    Padded,
    Reach,
    Recurrent,
    Reshaped,
    Sliced,
    Uniform,
)
from ..graph.nodes.calls import function_of
from . import cpu
from .cuts import Cut
from .sizes import ConcreteSizes

R = TypeVar("R", bound=Reach)
Values = Mapping[fx.Node, Any]


def narrowed(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x if length == x.shape[dim] else x.narrow(dim, start, length)


class Kernel(Generic[R]):
    """Computes one op in one call, for consecutive ranges of its result from the first on.

    `values` has the op's other arguments. An op that works in place gets a copy of `overwritten`.
    A `portable` kernel runs only ops that any device and runtime have, so that it can be recorded.
    """

    reach: R

    def __init__(
        self,
        cut: Cut,
        sizes: ConcreteSizes,
        values: Values,
        overwritten: fx.Node | None = None,
        portable: bool = False,
    ) -> None:
        self.cut, self.values, self.dim = cut, dict(values), cut.result.dim
        self.reach = cut.reach  # type: ignore[assignment]
        self.result = sizes.tensors[cut.result.tensor]
        self.lengths = [sizes.tensors[tensor].shape[dim] for tensor, dim in cut.operands]
        self._overwritten, self._portable = overwritten, portable
        self._function = cpu.faster_function(cut.name, self.result, portable) or function_of(cut.op)

    def reads(self, cells: range) -> Sequence[range]:
        """The cells of each operand that these cells of the result need: by default, the same."""
        return [cells]

    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        """Make these cells of the result from what `reads` asked for, less any empty range."""
        return self.call(chunks)

    def rounded(self, stop: int) -> int:
        """The next place at which a chunk can end with no work done twice."""
        return stop

    def call(self, chunks: Sequence[Tensor]) -> Tensor:
        """Run the op as the model does, on chunks in place of its operands."""
        values = self.values | {
            x.tensor: chunk for x, chunk in zip(self.cut.operands, chunks, strict=True)
        }
        if self._overwritten is not None:
            values[self._overwritten] = values[self._overwritten].clone()
        args, kwargs = fx.map_arg((self.cut.op.args, self.cut.op.kwargs), values.__getitem__)
        result = self._function(*args, **kwargs)
        return result if self.cut.item is None else result[self.cut.item]

    def arguments(self, **changes: Any) -> dict[str, Any]:
        """The op's arguments by name, without its input."""
        named = {name: value for name, value in self.cut.arguments.items() if name != "input"}
        return dict(fx.map_arg(named, self.values.__getitem__)) | changes


P = TypeVar("P", bound=Blockwise)


class BlockwiseKernel(Kernel[P]):
    """Pointwise ops, and all others that map whole periods to whole periods."""

    def reads(self, cells: range) -> Sequence[range]:
        inputs, outputs, halo = self.reach.inputs, self.reach.outputs, self.reach.halo
        first = max(cells.start // outputs - halo, 0)
        last = -(-cells.stop // outputs) + halo
        return [range(first * inputs, min(last * inputs, self.lengths[0]))] * len(self.lengths)

    def rounded(self, stop: int) -> int:
        return stop + -stop % self.reach.outputs

    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        outputs = self.reach.outputs
        first = max(cells.start // outputs - self.reach.halo, 0) * outputs
        return narrowed(self.periods(chunks), self.dim, cells.start - first, len(cells))

    def periods(self, chunks: Sequence[Tensor]) -> Tensor:
        return self.call(chunks)

    def shape_from(self, chunk: Tensor) -> tuple[int, ...]:
        periods = chunk.shape[self.cut.operands[0].dim] // self.reach.inputs
        return self.result.chunk_shape(self.dim, periods * self.reach.outputs)


class ReshapeKernel(BlockwiseKernel[Reshaped]):
    def periods(self, chunks: Sequence[Tensor]) -> Tensor:
        return chunks[0].reshape(self.shape_from(chunks[0]))


class ExpandKernel(BlockwiseKernel[Expanded]):
    def periods(self, chunks: Sequence[Tensor]) -> Tensor:
        return chunks[0].expand(self.shape_from(chunks[0]))


class UniformKernel(BlockwiseKernel[Uniform]):
    """Expands the one cell of its result that `values` has."""

    def periods(self, chunks: Sequence[Tensor]) -> Tensor:
        return self.values[self.cut.op].expand(self.shape_from(chunks[0]))


class InterpolateKernel(BlockwiseKernel[Interpolated]):
    def periods(self, chunks: Sequence[Tensor]) -> Tensor:
        if self.reach.by_factor:
            return self.call(chunks)
        size = self.shape_from(chunks[0])[2:]
        by_size = self.arguments(size=size, scale_factor=None, recompute_scale_factor=None)
        return F.interpolate(chunks[0], **by_size)


class SliceKernel(Kernel[Sliced]):
    def reads(self, cells: range) -> Sequence[range]:
        start, step = self.reach.start, self.reach.step
        return [range(start + cells.start * step, start + (cells.stop - 1) * step + 1)]

    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        stepped: Any = (..., slice(None, None, self.reach.step), *[slice(None)] * (-1 - self.dim))
        return chunks[0][self.reach.others][stepped]


class CatKernel(Kernel[Concatenated]):
    def reads(self, cells: range) -> Sequence[range]:
        starts = itertools.accumulate(self.lengths, initial=0)
        return [
            clipped(cells.start - start, cells.stop - start, length)
            for start, length in zip(starts, self.lengths, strict=False)
        ]

    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        return cpu.cat_keeping_layout([chunk.to(self.result.dtype) for chunk in chunks], self.dim)


class BorderKernel(Kernel[Border]):
    def reads(self, cells: range) -> Sequence[range]:
        return [range(self.lengths[0])]

    def rounded(self, stop: int) -> int:
        return self.result.shape[self.dim]


class PadKernel(Kernel[Padded]):
    """Runs a pad. Only the first chunk and the last are padded along the axis."""

    def reads(self, cells: range) -> Sequence[range]:
        (length,), before, after = self.lengths, self.reach.before, self.reach.after
        start, stop = cells.start - before, cells.stop - before
        if self.reach.mode == "circular":  # its operand is whole, so this costs nothing
            return [range(length)]
        reflects = self.reach.mode == "reflect"
        # A chunk that lies in the padding reads the cells that the padding is made from.
        least_stop = 1 + before * reflects if start < 0 else 1
        most_start = length - 1 - after * reflects if stop > length else length - 1
        return [clipped(min(start, most_start), max(stop, least_stop), length)]

    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        (chunk,), (length,), (read,) = chunks, self.lengths, self.reads(cells)
        start, stop = cells.start - self.reach.before, cells.stop - self.reach.before
        if self.reach.mode == "circular":
            indices = torch.arange(start, stop, device=chunk.device) % length
            return self.padded(chunk.index_select(self.dim, indices), 0, 0)
        before, after = max(-start, 0), max(stop - length, 0)
        padded = self.padded(chunk, before, after)
        return narrowed(padded, self.dim, start + before - read.start, len(cells))

    def padded(self, chunk: Tensor, before: int, after: int) -> Tensor:
        amounts = list(self.cut.arguments["pad"])
        place = -2 * self.dim - 2
        amounts[place : place + 2] = before, after
        if not any(amounts):
            # Autocast may have the op change the dtype.
            return chunk if chunk.dtype == self.result.dtype else chunk.to(self.result.dtype)
        return F.pad(chunk, amounts, self.reach.mode, self.arguments()["value"])


class RecurrentKernel(Kernel[Recurrent]):
    """Runs a recurrent layer. Each chunk starts from the state that the last one left."""

    @functools.cached_property
    def state(self) -> list[Tensor]:
        given = self.arguments()["hx"]
        return list(given) if self.cut.name == "lstm" else [given]

    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        _, *others = self.arguments().values()
        state = self.state if self.cut.name == "lstm" else self.state[0]
        result, *self.state = self._function(chunks[0], state, *others)
        return result


def clipped(start: int, stop: int, length: int) -> range:
    return range(min(max(start, 0), length), min(max(stop, 0), length))
