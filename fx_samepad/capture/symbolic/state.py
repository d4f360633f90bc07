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
from .. import refusals
from ..introspection import bytecode
from .config import CaptureConfig
from .pad_usage import PadUsage

_MOST_GUESSES = 8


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
        self, prover: Case, usage: PadUsage, budget: Budget, config: CaptureConfig
    ) -> None:
        self.prover, self.usage, self.config = prover, usage, config
        self.refusal: Refusal | None = None  # the first one
        self.is_paused = False
        self._budget = budget
        self._guesses = 0

    @property
    def region(self) -> Region:
        return self.prover.region

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal.at(bytecode.current_location())
        self.spend()

    def guess(self, refusal: Refusal) -> bool:
        """Refuse, and take a branch one way. A later run takes the other."""
        self.refuse(refusal)
        self._guesses += 1
        # A loop on a tensor's value has to end.
        return self._guesses <= _MOST_GUESSES and self.prover.truth(flag(self._guesses))

    def give_up(self, refusal: Refusal) -> NoReturn:
        self._stop(refusal.at(bytecode.current_location()))

    def spend(self, units: int = 1) -> None:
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
