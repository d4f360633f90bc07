"""The key under which a proof is reused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from ..copies import is_observed
from ..nn.layout import Layout

_MODULE_STATE = frozenset(vars(nn.Module()))


def configuration(module: nn.Module) -> Hashable:
    """Equal for modules whose `forward` does the same, whatever their weights and mode."""
    tensors: dict[int, int] = defaultdict(lambda: len(tensors))

    def key(value: Any, depth: int = 0) -> Any:
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
            return "tensor", tensors[id(value)], value.shape, value.dtype
        if isinstance(value, bool | int | float | str | None):
            return type(value), value
        if type(value) in (tuple, list, dict) and depth < 4:
            items = value.items() if isinstance(value, dict) else value
            return type(value), *(key(item, depth + 1) for item in items)
        if isinstance(value, Layout):
            return value.task, value.guard
        return _Same(value)

    def parts() -> Iterator[Any]:
        for path, part in module.named_modules(remove_duplicate=False):
            state = {k: v for k, v in vars(part).items() if k not in _MODULE_STATE}
            yield path, type(part), is_observed(part), key([state, part._parameters, part._buffers])

    return tuple(parts())


class _Same:
    """Equal by identity. It keeps the object alive, so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value
