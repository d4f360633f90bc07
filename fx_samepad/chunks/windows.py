"""The kernels of convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from ..axes.reach import Batched, Reach, Transposed, Windowed
from . import cpu
from .kernels import Kernel, clipped, narrowed

R = TypeVar("R", bound=Reach)


class _SlidingKernel(Kernel[R]):
    def call_with(self, chunk: Tensor, **on_the_axis: int) -> Tensor:
        """Run the op with other values for some arguments on the axis, such as its `padding`."""
        call = self.cut.window
        assert call is not None
        changes: dict[str, Any] = {}
        for name, value in on_the_axis.items():
            changes[name] = list(call.per_axis(name) or ())
            changes[name][self.dim] = value
        run = cpu.run_portably if self._portable else cpu.run_window
        return run(call, chunk, self.arguments(**changes))


class BatchKernel(_SlidingKernel[Batched]):
    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        return self.call_with(chunks[0])


class WindowKernel(_SlidingKernel[Windowed]):
    """Runs a conv or pool. An inner chunk has all its windows' cells, and gets no padding.

    One at an end is run just as the model does it. That keeps every rule of the op about its own
    padding, and `ceil_mode`. It also pads the chunk's other end, and those outputs are dropped.
    """

    def _covered(self, cells: range) -> range:
        window, padding = self.reach.window, self.reach.padding
        return range(cells.start * window.stride - padding, window.spread(cells.stop) - padding)

    def _is_inner(self, covered: range) -> bool:
        has_string = isinstance(self.cut.arguments["padding"], str)
        return covered.start >= 0 and covered.stop <= self.lengths[0] and not has_string

    def reads(self, cells: range) -> Sequence[range]:
        covered = self._covered(cells)
        if self._is_inner(covered):
            return [covered]
        (length,), window = self.lengths, self.reach.window
        start = max(min(covered.start, length - window.extent), 0)
        start -= start % window.stride  # so that the chunk's windows lie where the tensor's do
        return [clipped(start, max(covered.stop, start + self._shortest_chunk), length)]

    @property
    def _shortest_chunk(self) -> int:
        """The fewest cells to run on. avg_pool3d rejects fewer than its kernel has."""
        call = self.cut.window
        return self.reach.window.extent if call and call.kind.unpadded_rank == call.rank else 1

    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        if self._is_inner(self._covered(cells)):
            return self.call_with(chunks[0], padding=0)
        first = self.reads(cells)[0].start // self.reach.window.stride
        return narrowed(self.call_with(chunks[0]), self.dim, cells.start - first, len(cells))


class TransposedKernel(_SlidingKernel[Transposed]):
    """Runs a transposed conv with no padding on the axis, and slices its result."""

    def reads(self, cells: range) -> Sequence[range]:
        (length,), window = self.lengths, self.reach.window
        start, stop = cells.start + self.reach.padding, cells.stop + self.reach.padding
        # A kernel that is shorter than its stride leaves gaps, which get the bias alone.
        first = min(-((window.extent - 1 - start) // window.stride), start // window.stride)
        return [clipped(min(first, length - 1), (stop - 1) // window.stride + 1, length)]

    def rounded(self, stop: int) -> int:
        return stop + -(stop + self.reach.padding) % self.reach.window.stride

    def compute(self, cells: range, chunks: Sequence[Tensor]) -> Tensor:
        (read,), window = self.reads(cells), self.reach.window
        start = cells.start + self.reach.padding - read.start * window.stride
        missing = max(start + len(cells) - window.spread(len(read)), 0)
        result = self.call_with(chunks[0], padding=0, output_padding=missing)
        return narrowed(result, self.dim, start, len(cells))
