"""The modules that a graph calls as leaves: what they run as, and how their padding is set."""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ... import nn as layers
from ...core.geometry import PadTable
from ...core.kinds import Kind, OpType
from ...core.ops import PaddedOp
from ...core.plan import Plan, make_plan
from ...core.spell import both_sides
from ...nn.base import Replanned
from ...nn.hooks import is_observed
from ...nn.pad import Pad
from ...nn.planner import Planner

# An op's arguments or a layer's attributes, by name.
Settings = dict[str, Any]

_KNOWN_FAMILIES = frozenset(
    "activation batchnorm channelshuffle conv dropout flatten instancenorm linear normalization "
    "padding pixelshuffle pooling upsampling".split()
)


def torch_class(kind: Kind, rank: int) -> type[nn.Module]:
    return getattr(nn, f"{kind.layer}{rank}d")


WINDOW_MODULES = {
    torch_class(kind, rank): OpType(kind, rank) for kind in Kind for rank in (1, 2, 3)
}
_PAD_STEMS = {
    "Constant": "constant",
    "Reflection": "reflect",
    "Replication": "replicate",
    "Circular": "circular",
}
PAD_MODULES: dict[type[nn.Module], str] = {
    getattr(nn, f"{stem}Pad{rank}d"): mode
    for stem, mode in _PAD_STEMS.items()
    for rank in (1, 2, 3)
}
# The methods through which a call of one of torch's layers goes.
CALL_PATH = ("__call__", "forward", "_conv_forward", "_output_padding")


def our_class(base: type[nn.Module]) -> type[nn.Module]:
    return getattr(layers, base.__name__)


def runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` runs `kind`'s code and no other."""
    own_class = type(module)
    if not issubclass(own_class, kind) or not vars(module).keys().isdisjoint(CALL_PATH):
        return False
    if any(_is_patched(getattr(kind, name, None)) for name in CALL_PATH[1:]):
        return False
    return own_class is kind or all(
        getattr(own_class, name, None) is getattr(kind, name, None) for name in CALL_PATH
    )


def _is_patched(method: object) -> bool:
    """Whether other code has taken the place of a method in torch's class or in ours."""
    home = getattr(method, "__globals__", {}).get("__name__", "")
    return method is not None and not home.startswith(("torch.", "fx_samepad."))


def window_module(module: nn.Module) -> OpType | None:
    """The kind and rank of a module that runs as one of torch's convolutions or pools."""
    for base in type(module).__mro__:
        if base in WINDOW_MODULES and runs_as(module, base):
            return WINDOW_MODULES[base]
    return None


def pad_module_mode(module: nn.Module) -> str | None:
    """The mode of a module that runs as one of torch's pads."""
    for base in type(module).__mro__:
        if base in PAD_MODULES and runs_as(module, base):
            return PAD_MODULES[base]
    return None


def layer_base(module: nn.Module) -> type[nn.Module] | None:
    """torch's class for one of the layers of `fx_samepad.nn`; None for any other module."""
    if not isinstance(module, Replanned):
        return None
    return next((base for base in WINDOW_MODULES if runs_as(module, our_class(base))), None)


def is_layer(module: nn.Module) -> bool:
    """Whether the module is one of this package's, with no code of the user's."""
    return runs_as(module, Pad) or layer_base(module) is not None


def planner_of(module: nn.Module) -> Planner | None:
    return vars(module).get("_planner") if isinstance(module, Replanned) else None


def family(module: nn.Module) -> str | None:
    """The file of `torch.nn.modules` whose code is all that the module runs, as in "conv"."""
    if is_layer(module):
        return "conv"  # like a conv, each of them returns a new tensor of another size
    if runs_as(module, nn.Identity):
        return "dropout"  # like dropout, and unlike the others in its file, it may return its input
    for base in type(module).__mro__:
        home, _, name = base.__module__.rpartition(".")
        if home == "torch.nn.modules" and "forward" in vars(base):
            return name if runs_as(module, base) else None
    return None


def is_known_layer(module: nn.Module) -> bool:
    """Whether it is a layer that returns a tensor, and changes nothing but its own tensors."""
    if isinstance(module, nn.MultiheadAttention) or is_observed(module):
        return False
    return family(module) in _KNOWN_FAMILIES


def plain_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that the module has apart from its parametrizations."""
    return type(module).__bases__[0] if parametrizations_of(module) else type(module)


def parametrizations_of(module: nn.Module) -> dict[str, Any]:
    """Return them by the name of their tensor. A tracer would intercept torch's own lookup."""
    holder = vars(module).get("_modules", {})
    is_there = isinstance(holder, dict) and isinstance(
        holder.get("parametrizations"), nn.ModuleDict
    )
    return vars(holder["parametrizations"])["_modules"] if is_there else {}


def subclass(name: str, bases: tuple[type, ...], members: Mapping[str, object]) -> type[nn.Module]:
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(members))


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Make the module an instance of `kind`, keeping its parametrizations."""
    if parametrizations_of(module):
        # torch keeps them as properties of a class that it makes for that one module.
        kind = subclass(f"Parametrized{kind.__name__}", (kind,), vars(type(module)))
    module.__class__ = kind


def own_copy(module: nn.Module) -> nn.Module:
    """A leaf to edit. Tracing shares the leaves between a graph and the model that it came from."""
    new = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(new)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    change_class(new, plain_class(module))
    return new


def become_torch(module: nn.Module, base: type[nn.Module], settings: Settings) -> None:
    change_class(module, base)
    for name in ("_planner", "_flat_plan", "uneven"):
        vars(module).pop(name, None)
    configure(module, settings)


def configure(module: nn.Module, settings: Settings) -> None:
    """Set integer padding, and other arguments, on one of torch's convolutions or pools."""
    vars(module).update(settings)
    if isinstance(module, nn.modules.conv._ConvNd):
        # A padding_mode other than zeros reads this, and not `padding`.
        module._reversed_padding_repeated_twice = both_sides(settings["padding"])


def stored_pads(conv: nn.Module) -> PadTable:
    """What torch pads in a `padding_mode` other than zeros. It works that out only once."""
    state = vars(conv)
    amounts = list(map(int, state["_reversed_padding_repeated_twice"]))
    return PadTable.of_amounts(amounts, state["padding_mode"])


def native_plan(module: nn.Module, op: PaddedOp) -> Plan:
    """A conv may keep a padding_mode of its own. An explicit pad never turns into one."""
    own_mode = getattr(module, "padding_mode", "zeros") == op.table.mode
    return make_plan(replace(op, fold="whole") if own_mode else op)
