"""All that proved code can touch comes from here, so nothing is read unnoticed or written at all.

Plain data is handed over as it is, a container as a copy, and a tensor or any other object as a
proxy. So the code has no side effect, however often it runs, and all that it reads is noted.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ...core.refusal import Refusal
from ...introspection.library import home_of, is_library
from ...introspection.references import walk
from ...introspection.user_code import owner_behind
from .. import frames, refusals
from ..allowed import is_followed, is_harmless
from ..modes import DYNAMO, query_name
from ..symbolic.recorder import Recorder
from ..symbolic.sizes import SizeArgument
from . import polyfills
from .attributes import Attributes
from .calls import Calls
from .children import Children
from .objects import ProxyTarget, class_attribute, proxy_for, written_to
from .reads import Reads, Source, is_plain, then, unpatched
from .records import record_classes_in, watch_methods
from .side_effects import SideEffects
from .tree import Tree

_SEQUENCES = (list, tuple, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)


class _Variable(NamedTuple):
    real: object  # kept alive, so that its id stays its own
    source: Source | None  # by which it was first reached
    wrapped: object


class VariableBuilder:
    """Serves one run. A `source` of None means that the value cannot change."""

    def __init__(self, tree: Tree, recorder: Recorder, reads: Reads) -> None:
        self.recorder = recorder
        self.reads = reads
        reads.is_late = False
        self.side_effects = SideEffects(tree, recorder.state, reads)
        self._children = Children(self, tree)
        self._attributes = Attributes(self, self._children)
        self._calls = Calls(self, self._children)
        self._root = tree.root
        self._containers: list[object] = []
        self._record_classes: set[type] = set()  # see `records`
        self._variables: dict[int, _Variable] = {}
        self._polyfills: dict[int, object] = {
            id(isinstance): polyfills.is_instance,
            id(issubclass): polyfills.is_subclass,
            id(torch.is_tensor): polyfills.is_tensor,
            id(callable): polyfills.is_callable,
            id(hasattr): polyfills.has_attribute,
            id(type): self.type_of,
            id(super): self._attributes.super_view,
            **(polyfills.FOR_SYMBOLIC_SIZES if recorder.shape_env.hints is None else {}),
        }
        recorder.on_attribute_use = self.side_effects.note_tensor_use

    # What the proxies ask.

    def read(self, proxy: object, target: ProxyTarget, name: str) -> object:
        return self._attributes.read(proxy, target, name)

    def method(self, proxy: object, target: ProxyTarget, name: str) -> Any:
        return self._attributes.method(proxy, target, name)

    def call(
        self,
        proxy: object,
        target: ProxyTarget,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        return self._calls.call(proxy, target, args, kwargs)

    def type_of(self, value: object) -> object:
        return self._attributes.type_of(value)

    def note_write(self, target: ProxyTarget, name: str) -> None:
        kind = type(target.real)
        setter = class_attribute(kind, "__setattr__")
        has_own_setter = type(setter) is types.FunctionType and not is_library(setter)
        member = class_attribute(kind, name)
        is_slot = type(member) is types.MemberDescriptorType
        if target.source is not None:
            self.side_effects.note_write()
        elif has_own_setter or (hasattr(type(member), "__set__") and not is_slot):
            self.recorder.state.refuse(refusals.unfollowed_call(f"the setter of {name}"))

    def note_class(self, target: ProxyTarget) -> None:
        if issubclass(type(target.real), nn.Module):  # `same_class` leaves room for a subclass
            self.reads.require(
                f"type({{0}}) is {self.reads.name(type(target.real))}", target.source
            )
            self.recorder.state.usage.reads_own_class |= target.real is self._root

    # Wrapping.

    def wrap(self, value: Any, source: Source | None) -> Any:
        self.recorder.state.spend()
        value = unpatched(value)
        kind = type(value)
        if kind is object or issubclass(kind, enum.Enum | torch.dtype):
            self.recorder.state.usage.singletons[id(value)] = value
        for record_class in set(record_classes_in(value)) - self._record_classes:
            self._record_classes.add(record_class)
            watch_methods(self, record_class)
        if issubclass(kind, torch.Tensor) and source and not source.is_default:
            self.reads.tensors[source] = None
        if is_plain(value):
            self.reads.equal(value, source)
            return value
        if _is_fixed(value):
            if not (kind is types.ModuleType and is_library(value)):
                self.reads.identical(value, source)
            source = self.reads.constant(value)
        if id(value) not in self._variables:
            self._variables[id(value)] = _Variable(value, source, None)  # it may hold itself
            self._variables[id(value)] = _Variable(value, source, self._wrap_once(value, source))
        variable = self._variables[id(value)]
        if source != variable.source:
            self.reads.require("{0} is {1}", source, variable.source)
        return variable.wrapped

    def refuse_shared(self, operands: list[object], why: Callable[[type], Refusal]) -> None:
        """Refuse to hand on a container that others hold. A graph would build another one."""
        reached = walk(operands, through=(list, tuple, dict))
        passed = {id(value) for value, _ in reached if type(value) in (list, dict, SizeArgument)}
        if not passed:
            return
        machinery = (ProxyTarget, VariableBuilder, Recorder)
        held_by_code = [value for value, _ in walk(frames.live_values(), ends=machinery)]
        for value in (*self._containers, *held_by_code):
            if id(value) in passed:
                self.recorder.state.refuse(why(polyfills.real_type(value)))

    def note_code(self, code: types.CodeType) -> None:
        """Note a function of the user's that is about to run."""
        self.recorder.state.usage.code.add(code)
        for kind in list(self._record_classes):
            watch_methods(self, kind)

    def wrap_root(self, module: nn.Module, source: Source) -> Any:
        """Wrap the module whose `forward` is proved. Its class is about to change."""
        self._variables[id(module)] = _Variable(module, source, self.proxy(module, source))
        return self.wrap(module, source)

    def _wrap_once(self, value: Any, source: Source | None) -> object:
        kind = type(value)
        if id(value) in self._polyfills:
            return self._polyfills[id(value)]
        if query := query_name(value):
            return functools.partial(self._ask, query)
        if owner := owner_behind(value):  # the `forward` of a converted module
            return self.field(owner, self.reads.constant(owner), "forward")
        if issubclass(kind, torch.Tensor):
            return self._children.tensor(value, source)
        if kind in (*_SEQUENCES, *_MAPPINGS, set, np.ndarray) or hasattr(kind, "_fields"):
            return self.copy(value, source)
        if kind is types.MethodType:
            function = self.wrap(value.__func__, then(source, "{}.__func__"))
            return types.MethodType(
                function, self.wrap(value.__self__, then(source, "{}.__self__"))
            )
        if kind is functools.partial:
            parts = ("func", "args", "keywords")
            function, args, keywords = (self.field(value, source, name) for name in parts)
            return functools.partial(function, *args, **keywords)
        if _is_fixed(value):
            return value if _needs_no_watching(value) else self.proxy(value, source)
        if kind is types.FunctionType:  # a closure, which a copy of the model may hold a copy of
            self.reads.require(f"{{0}}.__code__ is {self.reads.name(value.__code__)}", source)
        else:
            self.reads.same_class(value, source)
        return self.proxy(value, source)

    def _ask(self, query: str, *args: object) -> bool:
        """Answer a question such as `torch.is_grad_enabled()`, as the real call would."""
        mode, state = f"{query}({', '.join(map(repr, args))})", self.recorder.state
        if mode not in state.modes or self.recorder.open_switches:
            return state.guess(refusals.unfollowed_call(query))
        state.usage.modes[mode] = state.modes[mode]
        # Only Dynamo needs this check. Elsewhere the proof is picked by its modes.
        self.reads.require(f"not {DYNAMO} or {mode} == {state.modes[mode]}")
        return state.modes[mode]

    def field(self, holder: object, source: Source | None, name: str) -> Any:
        return self.wrap(getattr(holder, name), source and source.attribute(name))

    def proxy(self, value: object, source: Source | None) -> object:
        proxy = proxy_for(ProxyTarget(self, value, source or self.reads.constant(value)))
        self.side_effects.expect(lambda: not written_to(proxy))
        return proxy

    def copy(self, container: Any, source: Source | None) -> object:
        name, kind = self.reads.name, type(container)
        if not isinstance(container, tuple):
            self.side_effects.note_container(container)
        if kind is np.ndarray or kind is set:
            if container.dtype.hasobject if kind is np.ndarray else not is_plain(tuple(container)):
                self.recorder.state.refuse(refusals.container_of_objects(kind))
            same = np.array_equal if kind is np.ndarray else set.__eq__
            if kind is set:  # Dynamo cannot call `set.__eq__`
                has_all = (
                    f"all([item in {{0}} for item in {self.reads.snapshot(container, tuple)}])"
                )
                self.reads.require(f"len({{0}}) == {len(container)} and {has_all}", source)
            else:
                self.reads.require(f"{name(same)}({{0}}, {self.reads.snapshot(container)})", source)
            private = container.copy()
            self.side_effects.expect(lambda: bool(same(private, container)))
            return private

        self.reads.require(
            f"type({{0}}) is {name(kind)} and len({{0}}) == {len(container)}", source
        )
        keys = tuple(container) if kind in _MAPPINGS else tuple(range(len(container)))
        items = [self.wrap(container[key], then(source, f"{{}}[{name(key)}]")) for key in keys]
        if isinstance(container, tuple):
            return tuple(items) if kind is tuple else kind._make(items)
        private = copy.copy(container)
        private.clear()
        if kind in _MAPPINGS:
            self.reads.require(f"tuple({{0}}) == {self.reads.snapshot(container, tuple)}", source)
            private.update(zip((self.wrap(key, None) for key in keys), items, strict=True))
        else:
            private.extend(items)
        self.expect_unchanged(private)
        return private

    def expect_unchanged(self, container: Any) -> None:
        """Refuse if the code changes a container that others can see, or hands it to a child."""
        before = copy.copy(container)
        self._containers.append(container)
        self.side_effects.expect(lambda: _identities(container) == _identities(before))


def _is_fixed(value: object) -> bool:
    """Whether the value is code, which copies of a model share, so that its identity says all."""
    kind = type(value)
    if type(value) is types.FunctionType:
        is_closure = not set(value.__code__.co_freevars) <= {"__class__"}
        is_autocast = home_of(value) == torch.autocast.__module__  # Dynamo cannot read into it
        return (
            is_autocast
            or not (is_closure and is_followed(value))
            or owner_behind(value) is not None
        )
    if kind is object or issubclass(kind, type | types.ModuleType):
        return True
    is_callable = class_attribute(kind, "__call__") is not None
    binds = issubclass(kind, (types.MethodType, functools.partial, nn.Module))
    return is_callable and not is_followed(kind) and not binds


def _needs_no_watching(value: object) -> bool:
    if isinstance(value, type) and issubclass(value, BaseException | enum.Enum | tuple):
        return True
    if type(value) is object:
        return True
    if isinstance(value, types.ModuleType) or hasattr(type(value), "cache_info"):
        return False
    is_users = isinstance(value, type | types.FunctionType) and is_followed(value)
    return not is_users and is_harmless(value)


def _identities(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]
