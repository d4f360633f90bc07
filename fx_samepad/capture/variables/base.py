"""What the parts of `VariableBuilder` need of it. Whatever they read is wrapped in turn."""

from __future__ import annotations

from typing import Any, Protocol

from ..guards.builder import GuardBuilder
from ..guards.sources import Source
from ..introspection.bytecode import IdentityWatch
from ..symbolic.recorder import Recorder
from .objects import Handler
from .side_effects import SideEffects


class Builder(Handler, Protocol):
    recorder: Recorder
    guards: GuardBuilder
    side_effects: SideEffects
    identity_watch: IdentityWatch

    def wrap(self, value: Any, source: Source | None) -> Any: ...

    def field(self, holder: object, source: Source | None, name: str) -> Any: ...

    def proxy(self, value: object, source: Source | None) -> object: ...

    def copy(self, container: Any, source: Source | None) -> object: ...

    def wrapped_values(self) -> list[object]: ...
