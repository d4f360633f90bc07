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

from ..capture.arguments import parameters_of
from ..graph.nodes.leaves import WINDOW_MODULES
from ..introspection.library import is_library
from ..introspection.mentions import Access, Mentions, mentions_of
from ..introspection.user_code import forward_of, user_class
from ..nn.hooks import hooks_of
from .scan import CodeScan

_PADDING = frozenset({"padding", "padding_mode", "ceil_mode", "count_include_pad", "_conv_forward"})
_REPLACED_BY_A_LAYER = frozenset({"forward", "_conv_forward", "extra_repr", "__init__", "__repr__"})
_IN_EVERY_CLASS = frozenset(vars(type("Empty", (), {}))) | {
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__constants__"),
    *("__firstlineno__", "__static_attributes__", "__slotnames__"),
}


class _Caller:
    """What one ancestor's `forward` mentions."""

    def __init__(self, module: nn.Module) -> None:
        scan = CodeScan(module)
        self.mentions = scan.mentions
        self.asks_exact_types = any(each.reads_global("type") for each in scan.mentions)
        self.asks_exact_types |= any(use.holder != "self" for use in scan.accesses(["__class__"]))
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

    def _forwards(self, module: nn.Module) -> list[Mentions]:
        return [mentions for caller in self._callers(module) for mentions in caller.mentions]

    def _all_code(self, module: nn.Module) -> list[Mentions]:
        """Return the ancestors' code, and the hooks that are handed the module or an ancestor."""
        ancestors = self._ancestors(module)
        hooks = [hook for part in (module, *ancestors) for hook in hooks_of(part)]
        in_hooks = _mentions_of_all(getattr(hook, "__func__", hook) for hook in hooks)
        kinds: list[type] = [user_class(ancestor) for ancestor in ancestors]
        in_methods = [mentions for kind in kinds for mentions in _mentions_in_methods(kind)]
        return [*self._forwards(module), *in_hooks, *in_methods]

    def _uses(
        self, module: nn.Module, code: Iterable[Mentions], attributes: Collection[str]
    ) -> list[Access]:
        """Return the uses of these attributes that may be the module's."""
        holders = {None, *(name for _, name in self._holders[module])}
        return [use for each in code for use in each.accesses(attributes) if use.holder in holders]

    def use_padding(self, module: nn.Module) -> bool:
        """Whether an ancestor may read or set the attributes that say how the module pads."""
        return bool(self._uses(module, self._all_code(module), _PADDING))

    def set_attributes(self, module: nn.Module) -> bool:
        """Whether an ancestor's `forward` may set one of the module's attributes."""
        return any(use.is_write for use in self._uses(module, self._forwards(module), vars(module)))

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
        return self._needs_wrapper(self._all_code(module), module, members)

    def _needs_wrapper(self, code: list[Mentions], module: nn.Module, members: set[str]) -> bool:
        """Whether the code may use a helper of the wrapper, a setting or its argument's name."""
        forward = forward_of(module)
        arguments = {p.name for p in parameters_of(forward)} if callable(forward) else set()
        for mentions in code:
            if members & mentions.strings or arguments & mentions.keywords - {"input"}:
                return True
            if any(use.holder != "self" for use in mentions.accesses(members)):
                return True
        # Frameworks keep private marks of their own on every module.
        settings = [name for name in vars(module) if name[0] != "_" and name != "training"]
        return any(use.is_write for use in self._uses(module, code, settings))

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
def _mentions_in_methods(kind: type) -> list[Mentions]:
    """Return those of the functions of a user's class that can run after construction."""
    functions = []
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if name not in ("__init__", "reset_parameters", "extra_repr", "__repr__"):
                functions += [member.fget, member.fset] if type(member) is property else [member]
    return list(_mentions_of_all(functions))


def _mentions_of_all(values: Iterable[object]) -> Iterator[Mentions]:
    """Yield those of the values that are functions of the user's."""
    for value in values:
        function = inspect.unwrap(value) if type(value) is types.FunctionType else None
        if type(function) is types.FunctionType and not is_library(function):
            yield mentions_of(function.__code__)
