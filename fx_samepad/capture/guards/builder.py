"""How one run adds its guards to those of the proof."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import nn

from ..introspection.user_code import user_class
from .checks import Guard, GuardSet
from .sources import Source


class GuardBuilder:
    """A source of None belongs to a value that cannot change, and so gets no guard."""

    def __init__(self, guards: GuardSet) -> None:
        self.constants = guards.constants
        self.is_late = False  # the run has called a child whose code it did not see
        self._guards = guards

    def add(self, test: str, *sources: Source | None) -> None:
        known = tuple(source for source in sources if source is not None)
        if len(known) == len(sources):
            self._guards.add(Guard(test, known), late=self.is_late)

    def equal(self, value: object, source: Source | None) -> None:
        if source is not None:
            self.add(self.constants.equality(value), source)

    def same_class(self, value: Any, source: Source | None) -> None:
        name = self.constants.name
        if issubclass(type(value), nn.Module) and user_class(value) is not type(value):
            # Such a class is made anew for each copy of the module.
            self.add(f"isinstance({{0}}, {name(user_class(value))})", source)
        else:
            self.add(f"type({{0}}) is {name(type(value))}", source)

    def is_first_time(self, topic: Hashable) -> bool:
        """Whether no earlier run has added the guards on something."""
        return self._guards.is_new((topic, self.is_late))

    def constant(self, value: object) -> Source:
        """The source of an object that the guards keep for themselves, such as a class."""
        return Source(None, self.constants.name(value))
