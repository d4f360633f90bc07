"""Undoing a failed conversion, and what tracing wrote to the user's model."""

from __future__ import annotations

import collections
import contextlib
import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..introspection.references import walk
from .copies import copy_graph

_CONTAINERS = (dict, list, collections.deque)


@contextlib.contextmanager
def undone_on_error(root: nn.Module) -> Iterator[None]:
    """For `inplace=True`: put every module back as it was if the conversion raises."""
    saved = []
    for module in root.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            attributes = dict(vars(module))
            contents = {name: copy.copy(v) for name, v in attributes.items() if type(v) is dict}
            graph = copy_graph(module.graph) if isinstance(module, fx.GraphModule) else None
            saved.append((module, type(module), attributes, contents, graph))
    try:
        yield
    except BaseException:
        for module, kind, attributes, contents, graph in reversed(saved):
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
            for name, items in contents.items():
                attributes[name].clear()
                attributes[name].update(items)
            if graph is not None:
                module.graph = graph
        raise


@contextlib.contextmanager
def buffers_put_back(root: nn.Module) -> Iterator[list[Tensor]]:
    """Undo the block's writes to buffers. The list holds those once the block has ended."""
    buffers = [
        buffer for buffer in root.buffers() if type(buffer) is Tensor and not buffer.is_inference()
    ]
    saved = [(buffer, buffer._version, buffer.detach().clone()) for buffer in buffers]
    changed: list[Tensor] = []
    try:
        yield changed
    finally:
        for buffer, version, values in saved:
            if buffer._version != version:
                buffer.detach().copy_(values)
                changed.append(buffer)


class SavedState:
    """The containers that a model can reach, such as its modules' attributes, as they are now."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self._owners: dict[int, nn.Module] = {}
        containers: dict[int, Any] = {}
        for module in self._modules:
            self._owners |= dict.fromkeys(map(id, _attributes(module)), module)
        for value, _ in walk([root]):
            if type(value) in _CONTAINERS:
                containers[id(value)] = value
        self._saved = [(container, container.copy()) for container in containers.values()]

    def _changed(self) -> Iterator[tuple[Any, Any]]:
        """What lies further away may be another thread's, unless a proxy was put there."""
        for container, before in self._saved:
            if len(container) == len(before) and all(
                map(operator.is_, _items(container), _items(before))
            ):
                continue
            known = set(map(id, _items(before)))
            added = [item for item in _items(container) if id(item) not in known]
            reached = walk(added, through=(*_CONTAINERS, tuple))
            if id(container) in self._owners or any(isinstance(v, fx.Proxy) for v, _ in reached):
                yield container, before

    def changed_modules(self) -> list[nn.Module]:
        """Children after their parents. torch.fx itself adds constants to the root."""
        changed = {
            id(container)
            for container, before in self._changed()
            if not _only_gained_constants(container, before)
        }
        if not changed:
            return []
        return [
            module
            for module in self._modules
            if any(
                id(value) in changed for value, _ in walk(_attributes(module), ends=(nn.Module,))
            )
        ]

    def numbers(self) -> list[object]:
        """The counters that the modules may keep."""
        values = [value for module in self._modules for value in vars(module).values()]
        return [value for value in values if type(value) in (int, float, bool)]

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """A traced `forward` may store a proxy in a cache object, which the original has too."""
        try:
            yield
        finally:
            for container, before in list(self._changed()):
                container.clear()
                (container.update if type(container) is dict else container.extend)(before)


def _only_gained_constants(container: Any, before: Any) -> bool:
    if type(container) is not dict:
        return False
    kept = {
        key: value
        for key, value in container.items()
        if not str(key).startswith("_tensor_constant") or key in before
    }
    return kept.keys() == before.keys() and all(kept[key] is before[key] for key in kept)


def _items(container: Any) -> list[object]:
    return list(container.values() if type(container) is dict else container)


def _attributes(module: nn.Module) -> list[object]:
    """The values too: from Python 3.13 on, the collector does not find them through the dict."""
    return [vars(module), *vars(module).values()]
