"""Noticing, and undoing, what a probed `forward` writes."""

from __future__ import annotations

import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from .reach import is_library

_DEPTH = 3


class Snapshot:
    """The contents of every container and plain object within a few steps of `roots`."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._random = random.getstate(), np.random.get_state()
        for root in roots:
            self._save(root, _DEPTH)

    def _save(self, value: Any, depth: int) -> None:
        if id(value) in self._saved or isinstance(value, torch.Tensor | types.ModuleType):
            return
        if isinstance(value, dict | list | set):
            contents = _contents(value)
        elif isinstance(value, type):
            contents = {} if is_library(value) else _contents(value)
            depth = 0
        elif isinstance(getattr(value, "__dict__", None), dict):
            ours = isinstance(value, nn.Module | types.SimpleNamespace | types.FunctionType)
            if ours or not is_library(type(value)):
                self._save(vars(value), depth)
            return
        else:
            return
        if contents or not isinstance(value, type):
            self._saved[id(value)] = value, contents
        for item in (
            (contents.values() if isinstance(contents, dict) else contents) if depth else ()
        ):
            self._save(item, depth - 1)

    def restore(self) -> bool:
        """Put everything back, and say whether anything had changed."""
        changed = [pair for pair in self._saved.values() if not _same(_contents(pair[0]), pair[1])]
        for holder, contents in changed:
            if isinstance(holder, type):
                for name in vars(holder).keys() - contents.keys():
                    delattr(holder, name)
                for name in (
                    n for n, value in contents.items() if vars(holder).get(n) is not value
                ):
                    setattr(holder, name, contents[name])
            else:
                holder.clear()
                (holder.extend if isinstance(holder, list) else holder.update)(contents)
        return bool(changed)

    def restore_random(self) -> bool:
        python, numpy = self._random
        now: Any = np.random.get_state()
        drew = random.getstate() != python or now[2] != numpy[2] or (now[1] != numpy[1]).any()  # type: ignore[index]
        random.setstate(python)
        np.random.set_state(numpy)
        return bool(drew)


def _contents(holder: Any) -> Any:
    if isinstance(holder, type):
        return dict(vars(holder))
    return dict(holder) if isinstance(holder, dict) else list(holder)


def _same(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        now, before = [*now, *now.values()], [*before, *before.values()]
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))
