"""One proved module on its way to being converted, and the record of what has changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from ..core.geometry import PadTable
from ..core.plan import Plan, Task
from ..graph.find import Site
from ..nn.layout import Layout
from ..nn.plain import adopt
from ..report import Row
from .ownership import Family
from .reach import Reach


@dataclass
class Changes:
    """`layers` holds what each planned module was. Its row is written once sizes are known."""

    rows: list[Row] = field(default_factory=list)
    layers: dict[nn.Module, tuple[str, Task]] = field(default_factory=dict)
    rewritten: set[nn.Module] = field(default_factory=set)
    refused: set[nn.Module] = field(default_factory=set)


@dataclass(frozen=True)
class Job:
    path: str
    reach: Reach
    family: Family
    uneven: str
    changes: Changes

    @property
    def module(self) -> nn.Module:
        return self.reach.module

    @property
    def was(self) -> str:
        return type(self.module).__name__

    def name(self, node: fx.Node) -> str:
        child: Any = (
            node.target if node.op == "call_module" else min(vias(node) - {None}, default="")
        )
        return ".".join(filter(None, (self.path, child))) or self.was

    def adopt(self, module: Any, site: Site, was: str) -> None:
        """Have `module` do all of the site's padding."""
        settings = site.settings(Plan((), site.task.table))
        vars(module).update({name: settings[name] for name in settings.keys() - {"padding"}})
        adopt(module, Layout(site.task, self.uneven))
        self.changes.layers[module] = was, site.task


def vias(pad: fx.Node) -> frozenset[Any]:
    """The paths of the pad modules that make a pad. None stands for a direct call."""
    return pad.meta.get("via", frozenset())


def is_own(table: PadTable) -> bool:
    """Whether a layer could work the pads out from its input alone."""
    return all(var.owner is None for var, _ in table.cycles)
