"""The path and the source of each module and tensor under a root."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import nn

from ..introspection.references import names_assigned, within_reach
from .sources import SELF, Source

STORES = ("_parameters", "_buffers", "_modules")


class Member(NamedTuple):
    path: str
    source: Source
    holder: nn.Module


class Tree:
    """Where each module and tensor under a root is. Generated code names them by these paths."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.places = {id(root): Member("", SELF, root)}
        self.within_reach = functools.cache(within_reach)
        self.names_assigned = functools.cache(names_assigned)
        for module in root.modules():
            path, source, _ = self.places[id(module)]
            prefix = f"{path}." if path else ""
            members = [
                (name, value, source.member(store, name))
                for store in STORES
                for name, value in getattr(module, store).items()
            ]
            for name, value in vars(module).items():
                if issubclass(type(value), torch.Tensor):
                    members.append((name, value, source.attribute(name)))
            for name, value, its_source in members:
                self.places.setdefault(id(value), Member(prefix + name, its_source, module))
