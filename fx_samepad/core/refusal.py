"""Why code was left as it is: the cause, the user's line, and what to change there."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from .sizes import Unprovable


class Location(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Refusal:
    """Why code stays as it is. To tell one from others, test for a subclass, and never its text.

    `cause` is a clause about the module, and `remedy` a sentence. Neither ends in a full stop:

        it loops over a tensor (model.py:12). Index the tensor instead
    """

    cause: str
    remedy: str = ""
    location: Location | None = None

    def at(self, location: Location | None) -> Refusal:
        """The same refusal, placed at `location` unless it has a place already."""
        return self if self.location else replace(self, location=location)

    def __str__(self) -> str:
        place = f" ({self.location})" if self.location else ""
        remedy = f". {self.remedy}" if self.remedy else ""
        return f"{self.cause}{place}{remedy}"


class Refused(Unprovable):
    """An `Unprovable` that also knows what to change, and perhaps where."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.cause)
        self.refusal = refusal


def refusal_of(why: Unprovable) -> Refusal:
    """An error as a refusal. One that names no remedy gets the one that always works."""
    if isinstance(why, Refused):
        return why.refusal
    return Refusal(str(why), "Write the padding with a layer from fx_samepad.nn")
