"""The path and the source of each module and tensor under a root."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import nn

from ...introspection.references import within_reach
from .reads import SELF, Source

STORES = ("_parameters", "_buffers", "_modules")


class Member(NamedTuple):
    path: str
    source: Source
    holder: nn.Module


class Tree:
    """Where each module and tensor under a root is. A graph names them by these paths."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.places = {id(root): Member("", SELF, root)}
        self.within_reach = functools.cache(within_reach)
        self._add_members(root, "", SELF)

    def _add_members(self, module: nn.Module, prefix: str, source: Source) -> None:
        """Read the dictionaries themselves, since a tracer intercepts a module's attributes."""
        state = vars(module)
        members = [
            (name, value, source.member(store, name))
            for store in STORES
            for name, value in state[store].items()
        ]
        tensors = [name for name, value in state.items() if issubclass(type(value), torch.Tensor)]
        members += [(name, state[name], source.attribute(name)) for name in tensors]
        children = []
        for name, value, its_source in members:
            if value is not None and id(value) not in self.places:
                self.places[id(value)] = Member(prefix + name, its_source, module)
                if isinstance(value, nn.Module):
                    children.append((value, f"{prefix}{name}.", its_source))
        for child in children:
            self._add_members(*child)
