"""Changing a twin between torch's own classes and this package's layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from ..copies import change_class
from ..core.geometry import CONVENTIONS, table_for
from ..core.plan import Plan, Task, plan, same_windows
from . import conv, pool, transposed
from .base import CUSTOM, Padded
from .layout import Layout

_STEMS = {"conv": "Conv", "max_pool": "MaxPool", "avg_pool": "AvgPool"}
_LAYERS: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, name): getattr(home, name)
    for home, stems in ((conv, ["Conv"]), (pool, ["MaxPool", "AvgPool"]))
    for name in (f"{stem}{rank}d" for stem in stems for rank in (1, 2, 3))
} | {getattr(nn, name): getattr(transposed, name) for name in dir(nn) if name.startswith("ConvT")}
_PRIVATE = ("_layout", "_script", "_windows", "_plans", "_pads", "_native", "uneven")


def torch_class(kind: str, rank: int) -> type[nn.Module]:
    return getattr(nn, f"{_STEMS[kind]}{rank}d")


def runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` runs `kind`'s code and no other."""
    return isinstance(module, kind) and all(
        name not in vars(module) and getattr(type(module), name, None) is getattr(kind, name, None)
        for name in ("forward", "_conv_forward", "_output_padding", "__call__")
    )


def layer_base(module: nn.Module) -> type[nn.Module] | None:
    """torch's class for one of this package's layers; None for any other module."""
    if not isinstance(module, Padded | transposed._ConvTranspose):
        return None
    return next((base for base, layer in _LAYERS.items() if runs_as(module, layer)), None)


def become_torch(module: Any, base: type[nn.Module], padding: tuple[int, ...]) -> None:
    change_class(module, base)
    forget_layout(module)
    configure(module, {"padding": padding})


def forget_layout(module: nn.Module) -> None:
    for name in _PRIVATE:
        vars(module).pop(name, None)


def configure(module: Any, settings: dict[str, Any]) -> None:
    """Set integer padding, and other arguments, on one of torch's convolutions or pools."""
    vars(module).update(settings)
    padding = settings["padding"]
    if isinstance(module, nn.modules.conv._ConvNd):
        # A padding_mode other than zeros reads this, and not `padding`.
        module._reversed_padding_repeated_twice = [n for n in reversed(padding) for _ in range(2)]


def native_plan(module: Any, task: Task) -> Plan:
    """A conv may keep a padding_mode of its own. An explicit pad never turns into one."""
    own_mode = getattr(module, "padding_mode", "zeros") == task.table.mode
    return plan(replace(task, fold="whole") if own_mode else task)


def adopt(module: Any, layout: Layout) -> None:
    """Have a conv or pool do all of the layout's padding: as torch's class, if that can."""
    task = layout.task
    base = torch_class(task.kind, len(task.windows))
    if getattr(module, "padding_mode", "zeros") not in ("zeros", task.table.mode):
        vars(module)["padding_mode"] = "zeros"
    planned = native_plan(module, task)
    if planned.outer.is_empty and layout.guard is None:
        become_torch(module, base, planned.inner)
        return
    change_class(module, _LAYERS[base])
    if task.kind == "avg_pool":
        vars(module).setdefault("divisor_override", None)
    vars(module).update(padding=_name(module, layout), uneven=layout.uneven)
    module.use(layout)
    module.replan()


def _name(module: Any, layout: Layout) -> Any:
    """The `padding` argument that would build the same layer, or `CUSTOM`."""
    task = layout.task
    mode = getattr(module, "padding_mode", "zeros")
    ordinary = task.table.mode == mode if mode != "zeros" else task.fold != "none"
    if layout.guard is not None or not ordinary:
        return CUSTOM
    for name in CONVENTIONS:
        if same_windows(task, table_for(name, task.windows)):
            return name
    pairs = tuple(axis.values[0] for axis in task.table.axes)
    return pairs if task.table.is_constant and min(map(min, pairs)) >= 0 else CUSTOM
