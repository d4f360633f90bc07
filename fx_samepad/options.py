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


def in_graphs(uneven: str | None) -> str:
    """By default a graph has plain pads."""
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
        if not isinstance(self.specialize_for, tuple | None):
            raise TypeError(
                "specialize_for must be a tuple of example inputs such as (x,), "
                f"not {type(self.specialize_for).__name__}"
            )

    @staticmethod
    def of(keywords: dict[str, Any]) -> Options:
        known = [field.name for field in fields(Options)]
        for name in keywords.keys() - known:
            raise TypeError(f"unknown option {name!r}; choose from {', '.join(known)}")
        return Options(**keywords)

    def announce(self, decisions: Iterable[Decision], depth: int = 1) -> None:
        """Raise or warn, once, about padding code that stays as it was.

        `depth` counts the frames of this package between here and the user's call.
        """
        refused = [(each.name, str(each.reason)) for each in decisions if each.is_refusal]
        if not refused:
            return
        listing = "".join(f"\n  {names}: {reason}" for names, reason in by_cause(refused))
        if self.strict:
            raise SamePadError(
                f"padding code could not be converted:{listing}\n"
                "With strict=False it is kept as it is."
            )
        message = f"padding code was left as it is:{listing}"
        warnings.warn(message, SamePadWarning, stacklevel=depth + 2)

    def caution(self, notes: Iterable[str]) -> None:
        """Raise or warn, once, about what a runtime will reject."""
        message = "\n".join(dict.fromkeys(notes))
        if message and self.strict:
            raise SamePadError(message)
        if message:
            warnings.warn(message, SamePadWarning, stacklevel=3)
