"""What a module's `forward` may reach, read from its code without running it.

This picks the modules that are worth a proof. What it misses stays unconverted, and so right.
"""

from __future__ import annotations

import ast
import enum
import functools
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn

from ..graph.nodes.dialects import CATS, PAD_OPS, WINDOW_OPS
from ..graph.nodes.leaves import PAD_MODULES, WINDOW_MODULES, pad_module_mode, runs_as
from ..introspection.library import home_of, is_library
from ..introspection.mentions import Access, Mentions, mentions_of
from ..introspection.references import globals_named, own_attributes
from ..introspection.user_code import forward_of, owner_behind, user_class
from ..nn.pad import Pad

_PADS = frozenset(map(id, (*PAD_OPS, *PAD_MODULES)))
_WINDOWS = frozenset(map(id, WINDOW_OPS))
_TRANSPOSED = frozenset(id(op) for op, entry in WINDOW_OPS.items() if entry.kind.is_transposed)
_LARGEST_CONTAINER = 256
_LARGEST_BLOCK = 24  # modules, in the children of one that may crop
# Past this many functions the scan has walked into a framework, where it would find everything.
_MOST_FUNCTIONS = 150


def is_pad(module: object) -> bool:
    if not issubclass(type(module), nn.Module):
        return False
    return runs_as(module, Pad) or pad_module_mode(module) is not None  # type: ignore[arg-type]


class CodeScan:
    """The user's functions that `forward` may call, and the values that they name.

    Values are told apart by `type`: `isinstance` or `hasattr` would wake a lazy proxy.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.mentions: list[Mentions] = []
        self._by_function: list[tuple[str, Mentions]] = []
        self.names: set[str] = set()
        self.values: dict[int, Any] = {}
        self._holders: list[object] = [*user_class(module).__mro__, module]
        self._pending: list[object] = [forward_of(module)]
        if isinstance(module, nn.modules.conv._ConvNd):
            self.names.add("_conv_forward")  # torch's own `forward` calls it
        while self._pending and self.is_complete:
            while self._pending and self.is_complete:
                self._visit(self._pending.pop(0))
            # A name may be an attribute of anything met so far.
            for holder in self._holders:
                attributes = own_attributes(holder)
                self._queue(attributes[name] for name in sorted(self.names & attributes.keys()))
        self.children = list(self._named_children())

    @property
    def is_complete(self) -> bool:
        return len(self.mentions) < _MOST_FUNCTIONS

    def _queue(self, values: Iterable[object]) -> None:
        self._pending += [value for value in values if id(value) not in self.values]

    def _visit(self, value: Any) -> None:
        if id(value) in self.values:
            return
        self.values[id(value)] = value
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif kind in (types.MethodType, staticmethod, classmethod):
            self._queue([value.__func__])
        elif kind in (property, functools.partial, functools.cached_property):
            self._queue([value.fget if kind is property else value.func])
        elif kind in (list, tuple, dict):
            if len(value) <= _LARGEST_CONTAINER:
                self._queue(value.values() if kind is dict else value)
        elif issubclass(kind, types.ModuleType):
            if not is_library(value) or home_of(value).startswith("torch"):
                self._holders.append(value)
        elif hasattr(kind, "cache_info"):
            self._queue([own_attributes(value).get("__wrapped__")])
        else:
            self._visit_object(value, value if issubclass(kind, type) else kind)

    def _visit_object(self, value: object, kind: type) -> None:
        if not is_library(kind):
            self._holders += [*kind.__mro__, value]
            self._queue(
                vars(base).get(name) for base in kind.__mro__ for name in ("forward", "__call__")
            )

    def _visit_function(self, function: types.FunctionType) -> None:
        if is_library(function) or owner_behind(function):
            self._queue([vars(function).get("__wrapped__")])
            return
        mentions = mentions_of(function.__code__)
        self.mentions.append(mentions)
        self._by_function.append((function.__name__, mentions))
        self.names |= mentions.names
        self._queue(value for _, value in sorted(globals_named(function).items()))
        self._queue(sys.modules.get(name) for name in sorted(mentions.names))  # for imports
        self._queue(function.__defaults__ or ())
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name != "__class__" and cell != types.CellType():
                self._queue([cell.cell_contents])

    def _named_children(self) -> Iterator[nn.Module]:
        """The children that the code may call, with the elements of those that are lists."""
        is_container = isinstance(self.module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        for name, child in self.module._modules.items():
            if child is not None and (is_container or name in self.names):
                yield from _with_elements(child)

    def enum_members(self) -> Iterator[enum.Enum]:
        """The members of enums that the code names, on their own or through their class."""
        for value in self.values.values():
            if issubclass(type(value), enum.Enum):
                yield value
            elif issubclass(type(value), enum.EnumMeta):
                yield from (value[name] for name in sorted(self.names & value.__members__.keys()))

    @property
    def pads(self) -> bool:
        met: list[Any] = [*self.values.values(), *self.children]
        for value in met:
            makers = value.__mro__ if issubclass(type(value), type) else [value]
            if is_pad(value) or not _PADS.isdisjoint(map(id, makers)):
                return True
        return False

    @property
    def joins_frames(self) -> bool:
        """Whether it may pad with `cat`. Code whose only numbers are 0 and 1 joins channels."""
        if not self.has_windows or not any(id(cat) in self.values for cat in CATS):
            return False
        names = {cat.__name__ for cat in CATS}
        users = [mentions for mentions in self.mentions if mentions.names & names]
        return not users or any(mentions.has_number_besides((0, 1)) for mentions in users)

    @property
    def may_chomp(self) -> bool:
        """Whether it, or a child with no parts, may trim the output of a padded convolution."""
        convs = [part for part in (self.module, *self.children) if _is_padded_conv(part)]
        if not convs and not self.calls_windows:
            return False
        if self._slices:  # long code is worth a proof only for a convolution that gains cells
            return len(self.mentions) == 1 or bool(self.likely_chomped)
        plain = [part for part in self.children if not (part._modules or is_library(type(part)))]
        return bool(convs) and any(CodeScan(part)._slices for part in plain)

    @property
    def likely_chomped(self) -> list[nn.Module]:
        """The convolutions whose padding lengthens their output, if the code slices anything."""
        convs = [part for part in (self.module, *self.children) if _is_padded_conv(part)]
        return list(filter(_gains_cells, convs)) if convs and self._slices else []

    @property
    def pads_beside_an_op(self) -> bool:
        """Whether one function names both a convolution or pool and a pad, or a helper with one."""
        children = self.module._modules
        pads = {"pad", "constant_pad_nd"} | {name for name in children if is_pad(children[name])}
        pads |= {name for name, mentions in self._by_function if mentions.names & pads}
        windows = tuple(WINDOW_MODULES)
        ops = {getattr(op, "__name__", "") for op in WINDOW_OPS} | {"_conv_forward"}
        ops |= {name for name, child in children.items() if isinstance(child, windows)}
        if isinstance(self.module, windows):
            ops.add("forward")  # that of its base class
        return any(mentions.names & pads and mentions.names & ops for mentions in self.mentions)

    @property
    def _slices(self) -> bool:
        return "narrow" in self.names or any(mentions.has(ast.Slice) for mentions in self.mentions)

    @property
    def calls_windows(self) -> bool:
        """Whether the module runs a convolution or a pool itself, and not through a child."""
        return not _WINDOWS.isdisjoint(self.values) or isinstance(
            self.module, tuple(WINDOW_MODULES)
        )

    @property
    def has_windows(self) -> bool:
        windows = tuple(WINDOW_MODULES)
        return self.calls_windows or any(isinstance(child, windows) for child in self.children)

    @property
    def spells_padding(self) -> bool:
        """Whether the module's own convolution may be given a padding string."""
        strings = {value for value in self.values.values() if type(value) is str}
        strings.update(*(mentions.strings for mentions in self.mentions))
        return not _WINDOWS.isdisjoint(self.values) and not strings.isdisjoint({"same", "valid"})

    @property
    def sets_padding(self) -> bool:
        return self.has_windows and any(access.is_write for access in self.accesses(["padding"]))

    def accesses(self, attributes: Collection[str]) -> set[Access]:
        return {access for each in self.mentions for access in each.accesses(attributes)}

    @property
    def may_crop(self) -> bool:
        """Whether it may cut a transposed convolution's output, or cut a residual to size."""
        transposed = nn.modules.conv._ConvTransposeNd
        if not _TRANSPOSED.isdisjoint(self.values) or any(
            isinstance(module, transposed) for module in (self.module, *self.children)
        ):
            return self._slices
        parts = [part for child in self.children for part in child.modules()]
        if len(parts) > _LARGEST_BLOCK or self.names.isdisjoint({"shape", "size"}):
            return False
        return any(isinstance(part, nn.modules.conv._ConvNd) for part in parts) and self._slices


def _is_padded_conv(module: nn.Module) -> bool:
    is_conv = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
    padding = vars(module).get("padding")
    return is_conv and isinstance(padding, tuple) and any(padding)


def _gains_cells(conv: Any) -> bool:
    axes = zip(conv.padding, conv.kernel_size, conv.dilation, strict=False)
    return any(type(pad) is int and 2 * pad > (kernel - 1) * step for pad, kernel, step in axes)


def _with_elements(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        for element in module.children():
            yield from _with_elements(element)
