"""What keeps the user's model whole: casts that reach all shared tensors, and undos."""

from __future__ import annotations

import collections
import contextlib
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..capture.references import walk
from .copies import copy_graph, is_compiled


def cast_together(root: nn.Module) -> None:
    """Have `.to()` on a result treat its shared buffers as it does its shared parameters.

    torch casts a parameter in place, but puts a new tensor in a buffer's place. That would leave
    the original with the new parameters and the old buffers.
    """
    pending = [root]
    while pending:
        module = pending.pop()
        if is_compiled(module):
            continue
        pending += module.children()
        if isinstance(module, fx.GraphModule):  # it has a class of its own, which is not stored
            type(module)._apply = _apply  # type: ignore[method-assign]
        elif module._buffers:
            vars(module)["_apply"] = types.MethodType(_apply, module)


def _apply(
    self: nn.Module, fn: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool
) -> nn.Module:
    """pickle stores a bound method by its name, so a stored model gets torch's own `_apply`."""
    shared = dict(self._buffers)
    inherited = next(vars(kind)["_apply"] for kind in type(self).__mro__ if _defines_apply(kind))
    inherited(self, fn, *args, **kwargs)
    if torch.__future__.get_overwrite_module_params_on_conversion():
        return self
    for name, old in shared.items():
        new = self._buffers.get(name)
        if old is not None and new is not None and new is not old:
            # Where this fails, as for the meta device, the parameters are parted as well.
            with contextlib.suppress(RuntimeError):
                old.data = new
                self._buffers[name] = old
    return self


def _defines_apply(kind: type) -> bool:
    return vars(kind).get("_apply", _apply) is not _apply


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


@contextlib.contextmanager
def proxies_taken_out(root: nn.Module) -> Iterator[None]:
    """A traced `forward` may store a proxy in a cache object, which the original has too."""
    kinds = (dict, list, collections.deque)
    containers: list[Any] = [value for value, _ in walk([root]) if type(value) in kinds]
    saved = [(container, container.copy()) for container in containers]
    try:
        yield
    finally:
        for container, before in saved:
            known = set(map(id, _items(before)))
            added = [item for item in _items(container) if id(item) not in known]
            if any(isinstance(v, fx.Proxy) for v, _ in walk(added, through=(*kinds, tuple))):
                container.clear()
                (container.update if type(container) is dict else container.extend)(before)


def _items(container: Any) -> list[object]:
    return list(container.values() if type(container) is dict else container)
