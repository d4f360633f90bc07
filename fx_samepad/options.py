"""The options that every entry point shares, and what `strict` does with refusals."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from .core.decision import Decision
from .core.wording import by_cause
from .errors import SamePadError, SamePadWarning

UNEVEN = ("pad", "crop", "auto")


def check_uneven(uneven: object) -> None:
    if not isinstance(uneven, str) or uneven not in UNEVEN:
        raise ValueError(f"uneven must be 'pad', 'crop' or 'auto', not {uneven!r}")


def check_example_inputs(name: str, value: object) -> None:
    if not isinstance(value, tuple):
        kind = type(value).__name__
        raise TypeError(f"{name} must be a tuple of example inputs such as (x,), not {kind}")


def refusals_by_cause(decisions: Iterable[Decision]) -> list[tuple[str, str]]:
    """The names of the modules that were refused for each reason, with that reason."""
    return by_cause((each.name, str(each.reason)) for each in decisions if each.is_refusal)


def in_graphs(uneven: str | None) -> str:
    """The value of `uneven` for a graph, which by default has plain pads."""
    return uneven or "pad"


def in_eager_calls(uneven: str | None) -> str:
    return uneven or "auto"


@dataclass(frozen=True)
class Options:
    specialize_for: tuple[Any, ...] | None = None
    uneven: str | None = None
    strict: bool = False
    inplace: bool = False
    mirror: bool = False

    def __post_init__(self) -> None:
        if self.uneven is not None:
            check_uneven(self.uneven)
        for name in ("strict", "inplace", "mirror"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if self.specialize_for is not None:
            check_example_inputs("specialize_for", self.specialize_for)

    @staticmethod
    def of(keywords: dict[str, Any]) -> Options:
        known = [field.name for field in fields(Options)]
        for name in keywords.keys() - known:
            raise TypeError(f"unknown option {name!r}; choose from {', '.join(known)}")
        return Options(**keywords)

    def announce(
        self, decisions: Iterable[Decision], depth: int = 1, notes: Iterable[str] = ()
    ) -> None:
        """Raise or warn about refused padding code, and then about what a runtime will reject.

        `depth` counts the frames of this package between here and the user's call.
        """
        listing = "".join(f"\n  {names}: {why}" for names, why in refusals_by_cause(decisions))
        if listing and self.strict:
            raise SamePadError(
                f"padding code could not be converted:{listing}\n"
                "With strict=False it is kept as it is."
            )
        refused = listing and f"padding code was left as it is:{listing}"
        for message in filter(None, (refused, "\n".join(dict.fromkeys(notes)))):
            if self.strict:
                raise SamePadError(message)
            warnings.warn(message, SamePadWarning, stacklevel=depth + 2)
