"""What all parts of one run share: its region of sizes, its budget, and its refusal.

A refusal does not end the run. It is noted, and the run goes on with a guess, because the report
has to know whether any pad reaches a convolution at all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from ...core.expr import flag
from ...core.refusal import Refusal
from ...core.sizes import Case, Region
from .. import frames, refusals
from ..modes import Modes
from .config import CaptureConfig
from .pad_usage import PadUsage

_MOST_GUESSES = 8
UNPACK_COUNTS: dict[frames.Position | None, int | None] = {}


class Stop(BaseException):
    """The run cannot go on. It is no `Exception`, so that the user's code does not catch it."""


class Budget:
    """Work is counted and not timed, so that a model converts alike on every machine."""

    def __init__(self, units: int) -> None:
        self.units, self.spent = units, 0

    @property
    def is_spent(self) -> bool:
        return self.spent > self.units


class RunState:
    """`prover` narrows the run's region of sizes at each branch, and queues the rest."""

    def __init__(
        self, prover: Case, usage: PadUsage, budget: Budget, config: CaptureConfig, modes: Modes
    ) -> None:
        self.prover, self.usage, self.config, self.modes = prover, usage, config, modes
        self.unknown_unpacking: frames.Position | None = None  # see `unpack_count`
        self.refusal: Refusal | None = None  # the first one
        self.is_paused = False
        self._budget = budget
        self._guesses = 0
        self._doubt: tuple[frames.Position | None, Refusal] | None = None

    @property
    def region(self) -> Region:
        return self.prover.region

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal.at(frames.current_location())
        self.spend()

    def guess(self, refusal: Refusal) -> bool:
        """Refuse, and take a branch one way. A later run takes the other."""
        self.refuse(refusal)
        self._guesses += 1
        # A loop on a tensor's value has to end.
        return self._guesses <= _MOST_GUESSES and self.prover.truth(flag(self._guesses))

    def doubt(self, refusal: Refusal) -> None:
        """Refuse, unless torch reports a call before the code has moved on.

        torch's argument parser tries a size as an integer, and tests the class of each argument.
        """
        self._doubt = frames.current_position(), refusal.at(frames.current_location())

    def settle_doubt(self, is_torchs_call: bool = False) -> None:
        if self._doubt is None:
            return
        position, refusal = self._doubt
        has_moved_on = position is None or position != frames.current_position()
        if has_moved_on or is_torchs_call:
            self._doubt = None
        if has_moved_on:
            self.refuse(refusal)

    def unpack_count(self, position: frames.Position | None) -> int | None:
        """Return how many items the code wants of what it iterates over; None for a loop.

        Python does not tell an iterable that. So the first time it gets no item, and the runner
        reads the number off its complaint and starts the run again.
        """
        if position is not None and position not in UNPACK_COUNTS:
            self.unknown_unpacking = position
            return 0
        return UNPACK_COUNTS.get(position)

    def give_up(self, refusal: Refusal) -> NoReturn:
        self._stop(refusal.at(frames.current_location()))

    def spend(self, units: int = 1) -> None:
        if self.unknown_unpacking:
            raise Stop
        self._budget.spent += units
        if self._budget.is_spent:
            self._stop(refusals.TOO_MANY_PATHS)  # which is no fault of the line that is running
        if self.refusal and self.usage.feeds_window:
            raise Stop  # there is nothing more to learn

    def _stop(self, refusal: Refusal) -> NoReturn:
        self.refusal = self.refusal or refusal
        self.usage.missed_code = True
        raise Stop

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let this package's own calls of torch through, unrecorded."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before
