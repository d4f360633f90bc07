"""Whether a model's own code relies on the class or the `padding` of one of its modules.

A converted module computes what it did for every caller. What it cannot keep is what it *is*: a
wrapper that becomes a layer has another class, another `padding` and another name for its argument.
This scan of the ancestors' code and of the hooks errs towards yes, and the module then keeps those.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from torch import nn

from ..capture.introspection.bytecode import Access, Summary, summarize
from ..capture.introspection.library import is_library
from ..capture.introspection.user_code import forward_of, user_class
from ..capture.paths.arguments import parameters_of
from ..graph.nodes.leaves import WINDOW_MODULES
from ..nn.hooks import hooks_of
from .scan import CodeScan

_PADDING = frozenset({"padding", "padding_mode", "ceil_mode", "count_include_pad", "_conv_forward"})
_REPLACED_BY_A_LAYER = frozenset({"forward", "_conv_forward", "extra_repr", "__init__", "__repr__"})
_IN_EVERY_CLASS = frozenset(vars(type("Empty", (), {}))) | {
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__constants__"),
    *("__firstlineno__", "__static_attributes__", "__slotnames__"),
}


class _Mentions:
    """What some functions say of objects other than their own `self`."""

    def __init__(self, summaries: Iterable[Summary]) -> None:
        self.reads: set[Access] = set()
        self.writes: set[Access] = set()
        self.keywords: set[str] = set()
        self.strings: set[str] = set()  # `getattr` and `hasattr` take these
        for summary in summaries:
            self.reads |= summary.reads
            self.writes |= summary.writes
            self.keywords |= summary.keywords
            self.strings |= summary.strings


class _Caller(_Mentions):
    """What one ancestor's `forward` mentions."""

    def __init__(self, module: nn.Module) -> None:
        scan = CodeScan(module)
        super().__init__(scan.summaries)
        self.asks_exact_types = any(read.attribute == "__class__" for read in self.reads)
        self.asks_exact_types |= any("type" in summary.globals for summary in scan.summaries)
        self.asks_type_names = self.asks_exact_types and "__name__" in scan.names
        self.tested_classes: list[type] = []
        if self.asks_exact_types or "isinstance" in scan.names:
            classes = [value for value in scan.values.values() if issubclass(type(value), type)]
            self.tested_classes = [kind for kind in classes if issubclass(kind, nn.Module)]


class Callers:
    def __init__(self, root: nn.Module) -> None:
        self._holders: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)
        self._caller = functools.cache(_Caller)
        for parent in root.modules():
            for name, child in parent._modules.items():
                if child is not None:
                    self._holders[child].append((parent, name))

    def _ancestors(self, module: nn.Module) -> list[nn.Module]:
        ancestors = [module]
        for part in ancestors:
            ancestors += [holder for holder, _ in self._holders[part] if holder not in ancestors]
        return ancestors[1:]

    def _callers(self, module: nn.Module) -> Iterator[_Caller]:
        return map(self._caller, self._ancestors(module))

    def _other_code(self, module: nn.Module) -> list[_Mentions]:
        """The ancestors' methods, and the hooks that are handed the module or an ancestor."""
        ancestors = self._ancestors(module)
        hooks = [hook for part in (module, *ancestors) for hook in hooks_of(part)]
        functions = [getattr(hook, "__func__", hook) for hook in hooks]
        kinds: list[type] = [user_class(ancestor) for ancestor in ancestors]
        return [_Mentions(_summaries_of(functions)), *map(_mentions_in_methods, kinds)]

    def _touches(self, module: nn.Module, uses: set[Access], attributes: Collection[str]) -> bool:
        names = {None, *(name for _, name in self._holders[module])}
        return any(use.attribute in attributes and use.holder in names for use in uses)

    def use_padding(self, module: nn.Module) -> bool:
        """Whether an ancestor may read or set the attributes that say how the module pads."""
        code = [*self._callers(module), *self._other_code(module)]
        return any(self._touches(module, c.reads | c.writes, _PADDING) for c in code)

    def set_attributes(self, module: nn.Module) -> bool:
        """Whether an ancestor's `forward` may set one of the module's attributes."""
        return any(self._touches(module, c.writes, vars(module)) for c in self._callers(module))

    def test_exact_class(self, module: nn.Module) -> bool:
        """Whether an ancestor may ask `type(child) is ...`, which even a subclass would fail."""
        callers = self._callers(module)
        return any(c.asks_exact_types and type(module) in c.tested_classes for c in callers)

    def need_class(self, module: nn.Module) -> bool:
        """Whether the module's class does more than a layer's would, for torch or an ancestor."""
        if any(self._notices_a_layer(caller, module) for caller in self._callers(module)):
            return True
        members = _own_members(user_class(module))
        if any(hasattr(nn.Module, name) or name.startswith("__") for name in members):
            return True
        code = [*self._callers(module), *self._other_code(module)]
        return any(self._needs_wrapper(mentions, module, members) for mentions in code)

    def _needs_wrapper(self, code: _Mentions, module: nn.Module, members: set[str]) -> bool:
        """Whether the code may use a helper of the wrapper, a setting or its argument's name."""
        if not members.isdisjoint(code.strings | {access.attribute for access in code.reads}):
            return True
        # Frameworks keep private marks of their own on every module.
        settings = [name for name in vars(module) if name[0] != "_" and name != "training"]
        if self._touches(module, code.writes, settings):
            return True
        forward = forward_of(module)
        names = {p.name for p in parameters_of(forward)} if callable(forward) else set()
        return bool(names & code.keywords - {"input"})

    @staticmethod
    def _notices_a_layer(caller: _Caller, module: nn.Module) -> bool:
        if caller.asks_type_names and not is_library(user_class(module)):
            return True
        windows = tuple(WINDOW_MODULES)
        for kind in caller.tested_classes:
            loses = isinstance(module, kind) and (caller.asks_exact_types or not is_library(kind))
            gains = issubclass(kind, windows) and (
                caller.asks_exact_types or not isinstance(module, windows)
            )
            if loses or gains:
                return True
        return False


def _own_members(kind: type) -> set[str]:
    names = {name for base in kind.__mro__ if not is_library(base) for name in vars(base)}
    return names - _IN_EVERY_CLASS - _REPLACED_BY_A_LAYER


@functools.lru_cache(maxsize=1024)
def _mentions_in_methods(kind: type) -> _Mentions:
    """Of those functions of a user's class that can run after construction."""
    functions = []
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if name not in ("__init__", "reset_parameters", "extra_repr", "__repr__"):
                functions += [member.fget, member.fset] if type(member) is property else [member]
    return _Mentions(_summaries_of(functions))


def _summaries_of(values: Iterable[object]) -> Iterator[Summary]:
    """Of those that are functions of the user's."""
    for value in values:
        function = inspect.unwrap(value) if type(value) is types.FunctionType else None
        if type(function) is types.FunctionType and not is_library(function):
            yield summarize(function.__code__)
