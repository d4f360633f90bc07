"""The one form in which every contender streams, and the check of what it returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TOLERANCE = 1e-3


class Player(NamedTuple):
    """One way through one input. It keeps its own state."""

    feed: Callable[[Tensor], Tensor]  # from the next chunk to the next cells of the result
    delay: int = 0  # the cells to drop from the front of the joined results
    has_exact_start: bool = True


class Unfit(Exception):
    """A contender cannot run this model. The message says why."""


def chunks_of(signal: Tensor, size: int, dim: int) -> list[Tensor]:
    return [chunk.contiguous() for chunk in signal.split(size, dim)]


def checked_error(name: str, player: Player, chunks: Sequence[Tensor], whole: Tensor) -> str:
    """Play all the chunks, and return the greatest error against the whole run, or raise.

    The error is relative to how far the whole run moves from its mean over time, since biases
    make up most of what a model with random weights returns. Of a player whose start is not
    exact, only the last four chunks count.
    """
    played = torch.cat([player.feed(chunk) for chunk in chunks], -1)[..., player.delay :]
    expected = whole[..., : played.size(-1)]
    first = 0 if player.has_exact_start else -4 * whole.size(-1) // len(chunks)
    swing = (whole - whole.mean(-1, keepdim=True)).abs().max()
    error = float((played - expected)[..., first:].abs().max() / swing)
    if not error <= TOLERANCE:
        raise AssertionError(f"{name} is {error:.1e} off the whole run")
    return f"{error:.0e}"
