"""Pooling layers."""

from typing import Any

from torch import Tensor, nn

from ..core.geometry import PadTable
from ..core.kinds import Kind
from ..core.plan import Plan
from . import ops
from .arguments import Extended, Geometry, Ints, Padding, counts_pad, reject_if_given
from .base import Padded
from .planner import Custom, Planner, planner_for


class _Pool(Padded):
    def _init_padding(self, padding: Padding, uneven: str) -> None:
        self.padding: Any = self._own_padding(padding) or self.padding
        self.uneven = uneven
        self.replan()

    def _integer_plan(self, padding: tuple[int, ...]) -> Plan:
        return Plan(padding, PadTable(()), bool(self.ceil_mode))


class _MaxPool(_Pool):
    _kind = Kind.MAX_POOL

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        uneven: str = "auto",
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, return_indices, ceil_mode)
        self._init_padding(padding, uneven)

    def _planner_for(self, geometry: Geometry, padding: Extended) -> Planner:
        reject_if_given("ceil_mode", bool(self.ceil_mode), padding)
        return planner_for(Kind.MAX_POOL, geometry, padding, self.uneven)

    # TorchScript infers the return type from the constant `return_indices`.
    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        plan = self._plan_for(input)
        if self.return_indices:
            return ops.max_pool_with_indices(input, plan)
        else:
            return ops.max_pool(input, plan)


class _AvgPool(_Pool):
    _kind = Kind.AVG_POOL

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool | None = None,
        divisor_override: int | None = None,
        *,
        uneven: str = "auto",
    ) -> None:
        counted = counts_pad(count_include_pad, padding)
        if isinstance(padding, Custom):  # it was planned for one way of counting
            counted = not padding.planner.op.clips
        super().__init__(kernel_size, stride, padding, ceil_mode, counted)
        self.divisor_override = divisor_override
        self._init_padding(padding, uneven)

    def _planner_for(self, geometry: Geometry, padding: Extended) -> Planner:
        reject_if_given("ceil_mode", bool(self.ceil_mode), padding)
        counted = bool(self.count_include_pad) or self.divisor_override is not None
        return planner_for(Kind.AVG_POOL, geometry, padding, self.uneven, "zeros", counted)

    def forward(self: Any, input: Tensor) -> Tensor:
        plan = self._plan_for(input)
        return ops.avg_pool(input, plan, self.count_include_pad, self.divisor_override)


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    """`torch.nn.MaxPool1d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: What torch takes, one (before, after) pair for each axis, or "same", "same_lower",
            "same_fixed", "causal" or "valid".
        uneven: How to run a pad that the op cannot hold, as in `fx_samepad.transform`.

    Example:
        >>> layer = fx_samepad.nn.MaxPool1d(3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 15)).shape
        torch.Size([1, 3, 8])
    """

    _rank = 1


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    """`torch.nn.MaxPool2d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: What torch takes, one (before, after) pair for each axis, or "same", "same_lower",
            "same_fixed", "causal" or "valid".
        uneven: How to run a pad that the op cannot hold, as in `fx_samepad.transform`.

    Example:
        >>> layer = fx_samepad.nn.MaxPool2d(3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 15, 16)).shape
        torch.Size([1, 3, 8, 8])
    """

    _rank = 2


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    """`torch.nn.MaxPool3d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: What torch takes, one (before, after) pair for each axis, or "same", "same_lower",
            "same_fixed", "causal" or "valid".
        uneven: How to run a pad that the op cannot hold, as in `fx_samepad.transform`.

    Example:
        >>> layer = fx_samepad.nn.MaxPool3d(3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 7, 15, 16)).shape
        torch.Size([1, 3, 4, 8, 8])
    """

    _rank = 3


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    """`torch.nn.AvgPool1d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: What torch takes, one (before, after) pair for each axis, or "same", "same_lower",
            "same_fixed", "causal" or "valid".
        count_include_pad: By default false for a string, as in TensorFlow, and true otherwise.
        uneven: How to run a pad that the op cannot hold, as in `fx_samepad.transform`.

    Example:
        >>> layer = fx_samepad.nn.AvgPool1d(3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 15)).shape
        torch.Size([1, 3, 8])
    """

    _rank = 1

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool | None = None,
        *,
        uneven: str = "auto",
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad, uneven=uneven)


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    """`torch.nn.AvgPool2d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: What torch takes, one (before, after) pair for each axis, or "same", "same_lower",
            "same_fixed", "causal" or "valid".
        count_include_pad: By default false for a string, as in TensorFlow, and true otherwise.
        uneven: How to run a pad that the op cannot hold, as in `fx_samepad.transform`.

    Example:
        >>> layer = fx_samepad.nn.AvgPool2d(3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 15, 16)).shape
        torch.Size([1, 3, 8, 8])
    """

    _rank = 2


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    """`torch.nn.AvgPool3d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: What torch takes, one (before, after) pair for each axis, or "same", "same_lower",
            "same_fixed", "causal" or "valid".
        count_include_pad: By default false for a string, as in TensorFlow, and true otherwise.
        uneven: How to run a pad that the op cannot hold, as in `fx_samepad.transform`.

    Example:
        >>> layer = fx_samepad.nn.AvgPool3d(3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 7, 15, 16)).shape
        torch.Size([1, 3, 4, 8, 8])
    """

    _rank = 3
