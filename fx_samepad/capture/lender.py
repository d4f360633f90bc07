"""All that captured code can touch comes from here, so nothing is read unnoticed or written at all.

Plain data is lent as it is, a container as a copy, a tensor as a token, and any other object as a
proxy, for which `attributes` and `calls` answer. Each value that is lent adds the assumption that
it will be the same when the module is called.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from . import shadow
from .assumptions import Assumption, Assumptions, Source, is_plain, then
from .attributes import Attributes
from .bytecode import IdentityWatch
from .calls import Calls
from .children import Children, Tree
from .library import is_harmless, is_library, tracing_question
from .loans import Loan, class_attribute, proxy_for, written_to
from .record import Recorder

_WRITES = "its forward writes to the module or to other state"
_SEQUENCES = (list, tuple, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)


class Lender:
    """Serves one run. A `source` of None means that the value needs no assumption."""

    def __init__(self, tree: Tree, recorder: Recorder, assumptions: Assumptions) -> None:
        self.recorder, self.constants = recorder, assumptions.constants
        self._assumptions = assumptions
        self.children = Children(self, tree)
        self.attributes, self.calls = Attributes(self), Calls(self)
        self.identity_watch = IdentityWatch(functools.partial(shadow.check_identity, recorder))
        self._lent: dict[int, tuple[object, Source | None, object]] = {}  # real, source, stand-in
        self._unchanged: list[Callable[[], bool]] = []
        self._shadows: dict[int, object] = {
            id(isinstance): shadow.is_instance,
            id(issubclass): shadow.is_subclass,
            id(torch.is_tensor): shadow.is_tensor,
            id(type): self.attributes.type_of,
            id(super): self.attributes.super_view,
            **(shadow.FOR_SYMBOLS if recorder.witness is None else {}),
        }

    def assume(self, test: str, *sources: Source | None) -> None:
        known = tuple(source for source in sources if source is not None)
        if len(known) == len(sources):
            self._assumptions.add(Assumption(test, known), late=self.children.ran_unseen_code)

    def assume_equal(self, value: object, source: Source | None) -> None:
        if source is not None:
            self.assume(self.constants.equality(value), source)

    def is_first_time(self, topic: Hashable) -> bool:
        """Whether no earlier run has made the assumptions about something."""
        return self._assumptions.is_new(topic)

    def constant(self, value: object) -> Source:
        return Source(None, self.constants.name(value))

    def expect(self, unchanged: Callable[[], bool]) -> None:
        """Ask, once the run has ended, whether a stand-in is still as it was lent."""
        self._unchanged.append(unchanged)

    def refuse_writes(self) -> None:
        if not all(unchanged() for unchanged in self._unchanged):
            self.recorder.refuse(_WRITES)

    def lend(self, value: Any, source: Source | None) -> Any:
        self.recorder.spend()
        kind = type(value)
        if is_plain(value):
            self.assume_equal(value, source)
            return value
        if _is_fixed(value):
            if not (kind is types.ModuleType and is_library(value)):
                self.assume(self.constants.identity(value), source)
            source = self.constant(value)
        if id(value) not in self._lent:
            self._lent[id(value)] = value, source, None  # a container may hold itself
            self._lent[id(value)] = value, source, self._stand_in(value, source)
        _, first_source, stand_in = self._lent[id(value)]
        if source != first_source:
            self.assume("{0} is {1}", source, first_source)
        return stand_in

    def stand_ins(self) -> list[object]:
        return [stand_in for _, _, stand_in in self._lent.values()]

    def lend_root(self, module: nn.Module, source: Source) -> Any:
        """The module's own class is about to change, so nothing is assumed of it."""
        self._lent[id(module)] = module, source, self.proxy(module, source)
        return self.lend(module, source)

    def _stand_in(self, value: Any, source: Source | None) -> object:
        kind = type(value)
        if id(value) in self._shadows:
            return self._shadows[id(value)]
        if condition := tracing_question(value):
            return functools.partial(self._is_traced, value, condition)
        if issubclass(kind, torch.Tensor):
            return self.children.tensor(value, source)
        if kind in (*_SEQUENCES, *_MAPPINGS, set, np.ndarray) or hasattr(kind, "_fields"):
            return self.copy(value, source)
        if kind is types.MethodType:
            function = self.lend(value.__func__, then(source, "{}.__func__"))
            return types.MethodType(
                function, self.lend(value.__self__, then(source, "{}.__self__"))
            )
        if kind is functools.partial:
            parts = ("func", "args", "keywords")
            function, args, keywords = (self.field(value, source, name) for name in parts)
            return functools.partial(function, *args, **keywords)
        if _is_fixed(value):
            return value if _needs_no_watching(value) else self.proxy(value, source)
        if kind is types.FunctionType:  # a closure, which a copy of the model may hold a copy of
            self.assume(f"{{0}}.__code__ is {self.constants.name(value.__code__)}", source)
        else:
            self.children.assume_class(value, source)
        return self.proxy(value, source)

    def _is_traced(self, question: object, condition: str) -> bool:
        """A tracer is a mode like `training`, unless the code that it leads to has no proof."""
        self.recorder.sightings.asks_about_tracing = True
        if not self.recorder.outlook.is_untraced:
            return self.recorder.questions.mode(condition)
        self.assume("not {0}()", self.constant(question))
        return False

    def field(self, holder: object, source: Source | None, name: str) -> Any:
        return self.lend(getattr(holder, name), source and source.attribute(name))

    def proxy(self, value: object, source: Source | None) -> object:
        proxy = proxy_for(Loan(self, value, source or self.constant(value)))
        self.expect(lambda: not written_to(proxy))
        return proxy

    def copy(self, container: Any, source: Source | None) -> object:
        name, kind = self.constants.name, type(container)
        if not isinstance(container, tuple):
            self.children.note_container(container)
        if kind is np.ndarray or kind is set:
            if container.dtype.hasobject if kind is np.ndarray else not is_plain(tuple(container)):
                self.recorder.refuse(f"it uses a {kind.__name__} of objects")
            same = np.array_equal if kind is np.ndarray else set.__eq__
            self.assume(f"{name(same)}({{0}}, {self.constants.snapshot(container)})", source)
            private = container.copy()
            self.expect(lambda: bool(same(private, container)))
            return private

        self.assume(f"type({{0}}) is {name(kind)} and len({{0}}) == {len(container)}", source)
        keys = tuple(container) if kind in _MAPPINGS else tuple(range(len(container)))
        items = [self.lend(container[key], then(source, f"{{}}[{name(key)}]")) for key in keys]
        if isinstance(container, tuple):
            return tuple(items) if kind is tuple else kind._make(items)
        private = copy.copy(container)
        private.clear()
        if kind in _MAPPINGS:
            self.assume(f"tuple({{0}}) == {self.constants.snapshot(container, tuple)}", source)
            private.update(zip((self.lend(key, None) for key in keys), items, strict=True))
        else:
            private.extend(items)
        before = copy.copy(private)
        self.expect(lambda: _identities(private) == _identities(before))
        return private


def _is_fixed(value: object) -> bool:
    """Whether the value is code, which copies of a model share, so that its identity says all."""
    kind = type(value)
    if type(value) is types.FunctionType:
        return is_library(value) or set(value.__code__.co_freevars) <= {"__class__"}
    if issubclass(kind, type | types.ModuleType):
        return True
    is_callable = class_attribute(kind, "__call__") is not None
    binds = issubclass(kind, (types.MethodType, functools.partial, nn.Module))
    return is_callable and is_library(kind) and not binds


def _needs_no_watching(value: object) -> bool:
    if isinstance(value, type) and issubclass(value, BaseException | enum.Enum | tuple):
        return True
    if isinstance(value, types.ModuleType) or hasattr(type(value), "cache_info"):
        return False
    is_users = isinstance(value, type | types.FunctionType) and not is_library(value)
    return not is_users and is_harmless(value)


def _identities(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]
