"""The chunks of one tensor that have been made, and that some op still has to read."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Hashable

from torch import Tensor

from .cpu import joined
from .kernels import narrowed


class ChunkQueue:
    """It has the cells up to `stop`, from the first one that any reader will still ask for.

    A tensor that is needed whole has its chunks copied into `whole`, and is read from there.
    """

    def __init__(self, dim: int, whole: Tensor | None = None, stop: int = 0) -> None:
        self.dim, self.whole, self.stop = dim, whole, stop
        self.readers: dict[Hashable, int] = {}  # each with the first cell that it may ask for
        self._chunks: deque[Tensor] = deque()
        self._start = 0
        self._dropped = 0  # cells in front of the first chunk that its memory still holds

    def copy(self) -> ChunkQueue:
        new = copy.copy(self)
        new.readers, new._chunks = dict(self.readers), deque(self._chunks)
        return new

    def append(self, chunk: Tensor) -> None:
        cells = chunk.shape[self.dim]
        if self.whole is None:
            self._chunks.append(chunk)
        else:
            self.whole.narrow(self.dim, self.stop, cells).copy_(chunk)
        self.stop += cells
        self.trim()

    def read(self, cells: range) -> Tensor:
        if self.whole is not None:
            return narrowed(self.whole, self.dim, cells.start, len(cells))
        # A norm's first pass reads at the end of a long queue, and all other ops near its front.
        parts, stop = [], self.stop
        if cells.start - self._start < self.stop - cells.stop:
            chunks, start = iter(self._chunks), self._start
            while start < cells.stop:
                chunk = next(chunks)
                parts.append((start, chunk))
                start += chunk.shape[self.dim]
        else:
            chunks = reversed(self._chunks)
            while stop > cells.start:
                chunk = next(chunks)
                stop -= chunk.shape[self.dim]
                parts.insert(0, (stop, chunk))
        wanted = []
        for start, chunk in parts:
            first, last = max(cells.start, start), min(cells.stop, start + chunk.shape[self.dim])
            if first < last:
                wanted.append(narrowed(chunk, self.dim, first - start, last - first))
        return joined(wanted, self.dim)

    def trim(self) -> None:
        """Let go of the cells that every reader has passed."""
        keep_from = min(self.readers.values(), default=self.stop)
        while self._chunks and self._start < keep_from:
            chunk = self._chunks.popleft()
            length, passed = chunk.shape[self.dim], keep_from - self._start
            self._start += min(length, passed)
            if passed >= length:
                self._dropped = 0
                continue
            rest, self._dropped = (
                chunk.narrow(self.dim, passed, length - passed),
                self._dropped + passed,
            )
            if self._dropped > length - passed:  # a view of a few cells would keep the whole chunk
                rest, self._dropped = rest.clone(), 0
            self._chunks.appendleft(rest)
