"""The chunks of one tensor that have been made, and that some op still has to read."""

from __future__ import annotations

import bisect
import copy
import operator
from collections import deque
from collections.abc import Hashable

from torch import Tensor

from .cpu import cat_keeping_layout
from .kernels import clipped, narrowed

_START = operator.itemgetter(0)


class ChunkQueue:
    """Holds a tensor's cells up to `stop`, from the first that any reader will still ask for.

    A tensor that is needed whole has its chunks copied into `whole`, and is read from there.
    """

    def __init__(self, dim: int, whole: Tensor | None = None, stop: int = 0) -> None:
        self.dim, self.whole, self.stop = dim, whole, stop
        self.readers: dict[Hashable, int] = {}  # each with the first cell that it may ask for
        self._chunks: deque[tuple[int, Tensor]] = deque()  # each with the index of its first cell
        self._dropped = 0  # cells in front of the first chunk that its memory still holds

    def copy(self) -> ChunkQueue:
        new = copy.copy(self)
        new.readers, new._chunks = dict(self.readers), deque(self._chunks)
        return new

    def append(self, chunk: Tensor) -> None:
        cells = chunk.shape[self.dim]
        if self.whole is None:
            self._chunks.append((self.stop, chunk))
        else:
            self.whole.narrow(self.dim, self.stop, cells).copy_(chunk)
        self.stop += cells
        self.trim()

    def read(self, cells: range) -> Tensor:
        if self.whole is not None:
            return narrowed(self.whole, self.dim, cells.start, len(cells))
        begin = bisect.bisect_right(self._chunks, cells.start, key=_START) - 1
        end = bisect.bisect_left(self._chunks, cells.stop, key=_START)
        parts = []
        for index in range(max(begin, 0), end):
            start, chunk = self._chunks[index]
            wanted = clipped(cells.start - start, cells.stop - start, chunk.shape[self.dim])
            parts.append(narrowed(chunk, self.dim, wanted.start, len(wanted)))
        return cat_keeping_layout(parts, self.dim)

    def trim(self) -> None:
        """Let go of the cells that every reader has passed."""
        keep_from = min(self.readers.values(), default=self.stop)
        while self._chunks and self._chunks[0][0] < keep_from:
            start, chunk = self._chunks.popleft()
            passed = keep_from - start
            left = chunk.shape[self.dim] - passed
            if left <= 0:
                self._dropped = 0
                continue
            rest = chunk.narrow(self.dim, passed, left)
            self._dropped += passed
            if self._dropped > left:  # a view of a few cells would keep the whole chunk
                rest, self._dropped = rest.clone(), 0
            self._chunks.appendleft((keep_from, rest))
