"""What a module's `forward` can reach, read from its code without running it."""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..graph.dialects import PAD_MODULES, PAD_OPS, WINDOW_OPS, pad_module_mode, window_module
from ..nn.helpers import Pad

_LIBRARIES = frozenset({"torch", "numpy"}) | sys.stdlib_module_names
_PADS = frozenset(map(id, (*PAD_OPS, *PAD_MODULES))) - {id(nn.Identity)}
_WINDOWS = frozenset(map(id, WINDOW_OPS))
_TRANSPOSED = frozenset(
    id(op) for op, entry in WINDOW_OPS.items() if entry.kind == "conv_transpose"
)


def is_library(value: Any) -> bool:
    """Whether a function, class or Python module is torch's, numpy's, Python's or our own."""
    if isinstance(value, types.FunctionType):
        home = value.__globals__.get("__name__")
    else:
        home = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    # `exec` with bare globals labels a user's classes as builtins too.
    if home == "builtins" and isinstance(value, type):
        return not value.__flags__ & (1 << 9)  # Py_TPFLAGS_HEAPTYPE
    return str(home).partition(".")[0] in _LIBRARIES or str(home).startswith("fx_samepad.nn")


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=4096)
def instructions(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(step for part in codes_in(code) for step in dis.get_instructions(part))


def names_in(code: types.CodeType) -> set[str]:
    return {name for part in codes_in(code) for name in part.co_names}


def is_pad(module: Any) -> bool:
    if not isinstance(module, nn.Module) or isinstance(module, nn.Identity):
        return False
    return type(module) is Pad or pad_module_mode(module) is not None


class Reach:
    """The user's functions that `forward` may call, and the values that they name."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.functions: list[types.FunctionType] = []
        self.names: set[str] = set()
        self.values: dict[int, Any] = {}
        self._holders: list[Any] = [*type(module).__mro__, module]
        self._visit(module.forward)
        if isinstance(module, nn.modules.conv._ConvNd):
            self.names.add("_conv_forward")  # torch's own `forward` calls it
        # A name may be an attribute of anything met so far, so repeat until nothing is new.
        met = 0
        while met < len(self.values):
            met = len(self.values)
            for holder in list(self._holders):
                for name in self.names & vars(holder).keys():
                    self._visit(vars(holder)[name])
        named = [child for name, child in module.named_children() if name in self.names]
        children = list(module.children()) if _is_container(module) else named
        self.children = [
            part for child in children for part in (child, *_elements(child)) if part is not None
        ]

    def _visit(self, value: Any) -> None:
        if id(value) in self.values:
            return
        self.values[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._visit(value.__func__)
        elif isinstance(value, property | functools.partial):
            self._visit(value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, list | tuple | dict) and len(value) <= 256:
            for item in value.values() if isinstance(value, dict) else value:
                self._visit(item)
        elif isinstance(value, types.ModuleType):
            if not is_library(value) or value.__name__.startswith("torch"):
                self._holders.append(value)
        elif hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):
            self._visit(value.__wrapped__)
        elif not is_library(kind := value if isinstance(value, type) else type(value)):
            self._holders += [*kind.__mro__, *([value] if hasattr(value, "__dict__") else [])]
            for name in ("forward", "__call__"):
                self._visit(getattr(kind, name, None))

    def _visit_function(self, function: types.FunctionType) -> None:
        if is_library(function):
            self._visit(getattr(function, "__wrapped__", None))
            return
        self.functions.append(function)
        names = names_in(function.__code__)
        self.names |= names
        cells = [cell.cell_contents for cell in function.__closure__ or () if _is_set(cell)]
        steps = instructions(function.__code__)
        imported = [s.argval for s in steps if s.opname == "IMPORT_NAME"]
        # `self.conv` says nothing about a global named `conv`.
        outer = {s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        for value in (
            *(function.__globals__.get(name) for name in sorted(outer)),
            *(sys.modules.get(name) for name in imported),
            *cells,
            *(function.__defaults__ or ()),
        ):
            self._visit(value)

    @property
    def pads(self) -> bool:
        def makes_pads(value: Any) -> bool:
            is_class = isinstance(value, type) and value is not nn.Identity
            return id(value) in _PADS or (is_class and not _PADS.isdisjoint(map(id, value.__mro__)))

        met = [*self.values.values(), *self.children]
        return any(makes_pads(value) or is_pad(value) for value in met)

    @property
    def calls_windows(self) -> bool:
        """Whether the module runs a convolution or a pool itself, and not through a child."""
        bases = (
            nn.modules.conv._ConvNd,
            nn.modules.pooling._MaxPoolNd,
            nn.modules.pooling._AvgPoolNd,
        )
        return not _WINDOWS.isdisjoint(self.values) or isinstance(self.module, bases)

    @property
    def has_windows(self) -> bool:
        return self.calls_windows or any(window_module(child) for child in self.children)

    @property
    def spells_padding(self) -> bool:
        """Whether the module's own convolution may be given a padding string."""
        strings = [value for value in self.values.values() if isinstance(value, str)]
        strings += [
            s.argval
            for f in self.functions
            for s in instructions(f.__code__)
            if s.opname == "LOAD_CONST"
        ]
        return not _WINDOWS.isdisjoint(self.values) and any(s in ("same", "valid") for s in strings)

    @property
    def sets_padding(self) -> bool:
        steps = (s for f in self.functions for s in instructions(f.__code__))
        return any((s.opname, s.argval) == ("STORE_ATTR", "padding") for s in steps)

    @property
    def crops_transposed(self) -> bool:
        transposed = not _TRANSPOSED.isdisjoint(self.values) or any(
            isinstance(module, nn.modules.conv._ConvTransposeNd)
            for module in (self.module, *self.children)
        )
        return transposed and (
            "narrow" in self.names or self.executes("BUILD_SLICE", "BINARY_SLICE")
        )

    def executes(self, *opnames: str) -> bool:
        return any(s.opname in opnames for f in self.functions for s in instructions(f.__code__))


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)


def _elements(module: nn.Module) -> list[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return [part for c in module.children() for part in (c, *_elements(c))] if is_list else []


def _is_set(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False
