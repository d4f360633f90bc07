"""Mending the cells that lie in front of the input in the first steps, by ops of fixed shapes.

Each method compares the count of steps with a small table, and changes nothing once those steps
have passed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..chunks.kernels import narrowed

COUNTER = torch.int32  # LiteRT lacks some ops on int64


class ReadRange(NamedTuple):
    """The cells that an op reads in step 0, and how they move."""

    cells: range
    count: int  # type: ignore[assignment]
    dim: int
    in_front: int  # how many of them lie in front of the input while the op makes a true cell

    @staticmethod
    def of(cells: range, count: int, made: range, dim: int) -> ReadRange:
        """The place of `cells`, for a reader that makes the cells `made` in step 0."""
        first_true_step = -made.start // len(made)
        in_front = min(max(-cells.start - first_true_step * count, 0), len(cells))
        return ReadRange(cells, count, dim, in_front)


class LeftPadder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: dict[Hashable, Tensor] = {}
        self.last_special_step = -1

    def begin_step(self, steps: Tensor | None) -> None:
        self._steps = steps
        self._masks: dict[Hashable, Tensor] = {}

    def is_step(self, number: int) -> Tensor:
        return self._counter(number) == number

    def pad_constant(self, x: Tensor, place: ReadRange, fill: float) -> Tensor:
        """Fill the cells in front of the input. They may be NaN, so no product would do."""
        if not place.in_front:
            return x
        if fill == -torch.inf and not x.is_floating_point():
            fill = torch.iinfo(x.dtype).min
        value = self._table((fill, x.dtype), lambda: torch.full((1,), fill, dtype=x.dtype))
        return torch.where(self._is_in_front(place), value, x)

    def pad_from_edge(self, x: Tensor, place: ReadRange, mode: str) -> Tensor:
        """Reflect or replicate at the first cell. `x` may go on behind the cells of `place`."""
        dim, mended, length = place.dim, place.in_front, len(place.cells)
        if not mended:
            return narrowed(x, dim, 0, length)
        moved, positions = self._positions(place)
        sources = positions.abs() if mode == "reflect" else positions.clamp(min=0)
        indices = (sources - moved - place.cells.start).clamp(0, x.shape[dim] - 1)
        front = x.index_select(dim, indices)
        if mended == length:
            return front
        return torch.cat([front, x.narrow(dim, mended, length - mended)], dim)

    def prepend(self, parts: Sequence[Tensor], x: Tensor, place: ReadRange) -> Tensor:
        """Put tensors in front of the input, as `cat` does."""
        if not place.in_front:
            return x
        joined = parts[0] if len(parts) == 1 else torch.cat(list(parts), place.dim)
        _, positions = self._positions(place._replace(in_front=len(place.cells)))
        length = joined.shape[place.dim]
        front = joined.index_select(place.dim, (positions + length).clamp(0, length - 1))
        return torch.where(self._is_in_front(place), front, x)

    def _counter(self, last_special_step: int) -> Tensor:
        assert self._steps is not None
        self.last_special_step = max(self.last_special_step, last_special_step)
        return self._steps

    def _counter_for(self, place: ReadRange) -> Tensor:
        return self._counter((-place.cells.start - 1) // place.count)

    def _positions(self, place: ReadRange) -> tuple[Tensor, Tensor]:
        """How far the cells have moved, and where those that may lie in front are now."""
        cells = place.cells[: place.in_front]
        moved = self._counter_for(place) * place.count
        return moved, self._table(cells, lambda: torch.tensor(cells, dtype=COUNTER)) + moved

    def _is_in_front(self, place: ReadRange) -> Tensor:
        key = place.cells, place.count, place.dim

        def first_true_steps() -> Tensor:
            steps = -(torch.tensor(place.cells, dtype=COUNTER) // place.count)
            return steps.reshape(-1, *[1] * (-1 - place.dim))

        if key not in self._masks:
            self._masks[key] = self._counter_for(place) < self._table(key, first_true_steps)
        return self._masks[key]

    def _table(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._tables:
            with torch.device(self._device):
                self._tables[key] = make()
        return self._tables[key]
