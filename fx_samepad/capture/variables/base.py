"""What the parts of `VariableBuilder` need of it. Whatever they read is wrapped in turn."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any, Protocol

from ...core.refusal import Refusal
from ..symbolic.recorder import Recorder
from .objects import Handler
from .reads import Reads, Source
from .side_effects import SideEffects


class Builder(Handler, Protocol):
    recorder: Recorder
    reads: Reads
    side_effects: SideEffects

    def wrap(self, value: Any, source: Source | None) -> Any: ...

    def field(self, holder: object, source: Source | None, name: str) -> Any: ...

    def proxy(self, value: object, source: Source | None) -> object: ...

    def copy(self, container: Any, source: Source | None) -> object: ...

    def note_code(self, code: CodeType) -> None: ...

    def refuse_shared(self, operands: list[object], why: Callable[[type], Refusal]) -> None: ...
