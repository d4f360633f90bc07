"""Loading a module of format 1, which stored the source of its generated `forward`."""

from __future__ import annotations

import functools
import math
import operator
import re
import typing

import torch
from torch import nn

from ..capture.assumptions import define
from ..graph.leaves import subclass
from ..modules.generated import READS_TRAINING


def revive(base: type, source: str) -> nn.Module:
    """Stored models name this function. Keep its path, its arguments and the source's globals."""
    return object.__new__(_subclass(base, source))


@functools.lru_cache(maxsize=1024)
def _subclass(base: type, source: str) -> type[nn.Module]:
    names = {"torch": torch, "math": math, "operator": operator, "Optional": typing.Optional}
    forward = define(source, names)["forward"]
    forward.__module__ = __name__

    def reduce(self: nn.Module, _protocol: int) -> tuple[object, ...]:
        return revive, (base, source), self.__getstate__()

    branches_on_mode = re.search(r"(?m)^ +if .*\.training:$", source) is not None
    members = {"forward": forward, "__reduce_ex__": reduce, READS_TRAINING: branches_on_mode}
    return subclass(base.__name__, (base,), members | {"__module__": __name__})
