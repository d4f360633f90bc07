"""What every padded layer has: a layout that follows its attributes."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..core.plan import Plan
from ..options import check_uneven
from . import script
from .arguments import Extended, extended, geometry_of, per_axis
from .layout import Layout, Native
from .ops import Route

# The `padding` of a converted wrapper whose pads follow no convention.
CUSTOM = "custom"

_GEOMETRY = frozenset(
    {"kernel_size", "stride", "dilation", "padding", "padding_mode", "output_padding"}
    | {"ceil_mode", "count_include_pad", "divisor_override", "uneven"}
)


class Replanned(nn.Module):
    """torch's layers read their attributes at each call, and users do edit them in place."""

    def replan(self) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        before: Any = vars(self).get(name)
        super().__setattr__(name, value)
        if name in _GEOMETRY and "_script" in vars(self):
            try:
                self.replan()
            except (TypeError, ValueError):
                super().__setattr__(name, before)
                raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.replan()


class Padded(Replanned):
    """A conv or pool. Its `_layout` is `Native` where the padding is an integer."""

    _rank: ClassVar[int]

    def _layout_of(self, geometry: tuple[tuple[int, ...], ...], padding: Extended) -> Layout:
        raise NotImplementedError

    def _native_plan(self, padding: tuple[int, ...]) -> Plan:
        raise NotImplementedError

    def replan(self) -> None:
        state = vars(self)
        check_uneven(state["uneven"])
        sizes = state["kernel_size"], state["stride"], state.get("dilation", 1)
        geometry = geometry_of(*sizes, self._rank)
        if state["padding"] == CUSTOM and isinstance(state.get("_layout"), Layout):
            self.use(state["_layout"].moved(geometry, state["uneven"]))
        elif padding := extended(state["padding"], self._rank):
            self.use(self._layout_of(geometry, padding))
        else:
            plan = self._native_plan(per_axis(state["padding"], self._rank, "padding"))
            self.use(Native(plan))
        state["_windows"] = geometry

    def use(self, layout: Layout | Native) -> None:
        vars(self).update(_layout=layout, _script=script.to_script(layout.portable, layout.guard))

    def _enter(self: Any, x: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Route]:
        if torch.jit.is_scripting():
            return script.enter(x, self._script)
        else:
            return self._layout.enter(x, weight)
