"""What a module's `forward` does with its descendants, other than calling them."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from torch import nn

from .reach import Reach, codes_in, instructions

_PADDING = frozenset({"padding", "padding_mode", "ceil_mode", "count_include_pad", "_conv_forward"})
_WALKS = frozenset({"children", "named_children", "modules", "named_modules", "_modules"})


class Caller:
    """Read from bytecode, so each answer errs towards yes."""

    def __init__(self, module: nn.Module) -> None:
        reach = Reach(module)
        self.functions = reach.functions
        self.walks = not _WALKS.isdisjoint(reach.names)
        self.keywords: set[str] = set()
        self.tested_classes: list[type] = []
        # (attribute, holder): the holder is None where the code keeps it in a variable.
        self._reads: set[tuple[str, str | None]] = set()
        self._writes: set[tuple[str, str | None]] = set()
        for function in reach.functions:
            for before, step in itertools.pairwise(instructions(function.__code__)):
                own = "LOAD" in before.opname and before.argval in function.__code__.co_varnames[:1]
                if own and "." in function.__qualname__.rpartition("<locals>.")[2]:
                    continue
                holder = before.argval if before.opname == "LOAD_ATTR" else None
                if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    self._reads.add((step.argval, holder))
                elif step.opname == "STORE_ATTR":
                    self._writes.add((step.argval, holder))
            for code in codes_in(function.__code__):
                tuples = (value for value in code.co_consts if isinstance(value, tuple))
                self.keywords.update(n for names in tuples for n in names if isinstance(n, str))
        if reach.names & {"isinstance", "type", "__class__"}:
            classes = (value for value in reach.values.values() if isinstance(value, type))
            self.tested_classes = [kind for kind in classes if issubclass(kind, nn.Module)]

    def reads_padding(self, name: str) -> bool:
        """Whether it may read the padding of a descendant that is held under `name`."""
        return _touches(self._reads | self._writes, name, _PADDING)

    def writes(self, name: str, attributes: Collection[str]) -> bool:
        return _touches(self._writes, name, attributes)


def _touches(uses: set[tuple[str, str | None]], name: str, attributes: Collection[str]) -> bool:
    return any(attribute in attributes and holder in (name, None) for attribute, holder in uses)
