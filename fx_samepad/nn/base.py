"""What every padded layer has: a plan that follows its attributes."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, fx, nn

from ..core.geometry import Window
from ..core.kinds import Kind
from ..core.plan import Plan
from ..options import check_uneven
from .arguments import Extended, Geometry, Padding, extended, geometry_of, integers
from .flat_plan import FlatPlan, flatten
from .planner import Custom, Planner

_GEOMETRY = frozenset(
    {"kernel_size", "stride", "dilation", "padding", "padding_mode", "output_padding"}
    | {"ceil_mode", "count_include_pad", "divisor_override", "uneven", "weight"}
)

State = dict[str, Any]
# What a layer's stored state goes through as it loads. `migration` adds to this.
STATE_UPGRADES: list[Callable[[State], State]] = []


class Replanned(nn.Module):
    """A layer that plans again when an attribute is set, since users edit layers in place."""

    # TorchScript takes the type from the first `__annotations__` that an instance finds. From
    # Python 3.14 on, an annotation in the class body no longer makes one.
    __annotations__ = {"_flat_plan": FlatPlan}
    _flat_plan: FlatPlan
    _rank: ClassVar[int]

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        vars(cls).get("__annotations__", {}).setdefault("_flat_plan", FlatPlan)

    def replan(self, weight: Tensor | None = None) -> None:
        """Derive `_flat_plan` from the attributes, or raise if they do not go together."""
        raise NotImplementedError

    def _geometry(self, weight: Tensor | None) -> Geometry:
        """The layer's geometry. As in torch, the weight overrules `kernel_size`."""
        state = vars(self)
        weight = self._parameters.get("weight") if weight is None else weight
        is_whole = weight is not None and weight.dim() == self._rank + 2  # FSDP keeps it flat
        kernel = weight.shape[2:] if weight is not None and is_whole else state["kernel_size"]
        return geometry_of(kernel, state["stride"], state.get("dilation", 1), self._rank)

    def _replan_if_resized(self, weight: Tensor | None) -> None:
        """Plan again if `weight.data` or a parametrization has changed the kernel's size."""
        if isinstance(weight, fx.Proxy):
            weight = self._parameters.get("weight")
        if weight is None:
            return
        kernel: tuple[int, ...] = weight.shape[2:]
        if torch.jit.is_tracing():  # which makes a tensor of each size
            kernel = tuple(map(operator.index, kernel))
        if kernel != self._flat_plan.kernel:
            self.replan(weight)

    def __prepare_scriptable__(self) -> nn.Module:
        """Bring the plan up to date, since TorchScript keeps the one that it finds."""
        self._replan_if_resized(self._parameters.get("weight"))
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        before: Any = self._parameters.get(name) if name == "weight" else vars(self).get(name)
        super().__setattr__(name, value)
        is_plain_tensor = name == "weight" and name not in self._parameters  # a hook sets those
        if name in _GEOMETRY and "_flat_plan" in vars(self) and not is_plain_tensor:
            try:
                self.replan()
            except (TypeError, ValueError):
                super().__setattr__(name, before)
                raise

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        state.pop("_flat_plan", None)  # so that its fields are no part of the stored format
        return state

    def __setstate__(self, state: State) -> None:
        for upgrade in STATE_UPGRADES:
            state = upgrade(state)
        super().__setstate__(state)
        self.replan()


class Padded(Replanned):
    """A conv or pool. It has no `_planner` where its padding is an integer, as in torch."""

    _kind: ClassVar[Kind]

    def _planner_for(self, geometry: Geometry, padding: Extended) -> Planner:
        raise NotImplementedError

    def _integer_plan(self, padding: tuple[int, ...]) -> Plan:
        raise NotImplementedError

    def _own_padding(self, padding: Padding) -> Extended | None:
        """`padding` in its normal form, unless it is one that torch's class takes."""
        return padding if isinstance(padding, Custom) else extended(padding, self._rank)

    def replan(self, weight: Tensor | None = None) -> None:
        state = vars(self)
        uneven, padding = state["uneven"], state["padding"]
        check_uneven(uneven)
        geometry = self._geometry(weight)
        if isinstance(padding, Custom):
            self.use(padding.with_geometry(self._kind, geometry, uneven))
        elif chosen := extended(padding, self._rank):
            self.use(self._planner_for(geometry, chosen))
        else:
            plan = self._integer_plan(integers(padding, self._rank, "padding"))
            state.update(_planner=None, _flat_plan=flatten(list(map(Window, *geometry)), plan))

    def use(self, planner: Planner) -> None:
        vars(self).update(_planner=planner, _flat_plan=planner.portable)

    def _plan_for(self, x: Tensor, weight: Tensor | None = None) -> FlatPlan:
        if not torch.jit.is_scripting():
            planner = self.__dict__["_planner"]
            if planner is not None:
                return planner.plan_for(x, weight)
        return self._flat_plan
