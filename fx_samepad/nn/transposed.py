"""Transposed convolution layers."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from ..core.geometry import PadTable, Window
from ..core.plan import Plan
from . import adjoint
from .arguments import Ints, Padding, extended, integers, reject_if_given
from .base import Replanned
from .flat_plan import flatten


class _ConvTranspose(Replanned):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        chosen = extended(padding, self._rank)
        super().__init__(
            *(in_channels, out_channels, kernel_size, stride, 0 if chosen else padding),
            *(output_padding, groups, bias, dilation, padding_mode, device, dtype),
        )
        self.padding: Any = chosen or self.padding
        self.replan()

    def replan(self, weight: Tensor | None = None) -> None:
        state, rank, geometry = vars(self), self._rank, self._geometry(weight)
        extra = integers(self.output_padding, rank, "output_padding")
        chosen = extended(self.padding, rank)
        if chosen:
            reject_if_given("output_padding", any(extra), chosen)
            flat_plan = adjoint.default_plan(geometry, chosen)
        else:
            padding = integers(self.padding, rank, "padding")
            plan = Plan(padding, PadTable(()), output_padding=extra)
            flat_plan = flatten(list(map(Window, *geometry)), plan)
        state["_flat_plan"] = flat_plan

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.jit.is_scripting():
            self._replan_if_resized(weight)
            output_size = _unless_defaulted(output_size)
        plan = self._flat_plan
        if output_size is None:
            return adjoint.planned(input, plan, weight, bias, self.groups)
        kernel, stride, dilation = plan.kernel, plan.stride, plan.dilation
        if len(plan.pads) == 0:  # integer padding, where torch's rule for the size holds
            extra = self._output_padding(
                input, output_size, stride, plan.padding, kernel, len(kernel), dilation
            )
            return adjoint.conv_transpose(
                input, weight, bias, stride, plan.padding, extra, self.groups, dilation
            )
        if torch.jit.is_scripting():
            sizes = output_size[-len(kernel) :]
        else:
            sizes = adjoint.spatial_part(output_size, len(kernel))
        amounts = adjoint.amounts_around(sizes, plan)
        slack = adjoint.slack_of(plan)
        return adjoint.conv_transpose_to_size(
            input, weight, bias, stride, self.groups, dilation, sizes, amounts, slack
        )


def _unless_defaulted(output_size: Any) -> Any:
    """`output_size`, or None for the proxy that tracing a lone layer makes of its default."""
    node = output_size.node if isinstance(output_size, fx.Proxy) else None
    if node is None or (node.op, node.args) != ("placeholder", (None,)):
        return output_size
    torch._assert(output_size == None, "this graph was traced without output_size")  # noqa: E711
    return None


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: As in `Conv1d`. This layer is the adjoint of that one with the same padding.

    Example:
        >>> layer = fx_samepad.nn.ConvTranspose1d(3, 8, 3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 8)).shape
        torch.Size([1, 8, 16])
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: As in `Conv2d`. This layer is the adjoint of that one with the same padding.

    Example:
        >>> layer = fx_samepad.nn.ConvTranspose2d(3, 8, 3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 8, 8)).shape
        torch.Size([1, 8, 16, 16])
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` with more choices of padding. Its other arguments are torch's.

    Args:
        padding: As in `Conv3d`. This layer is the adjoint of that one with the same padding.

    Example:
        >>> layer = fx_samepad.nn.ConvTranspose3d(3, 8, 3, stride=2, padding="same")
        >>> layer(torch.randn(1, 3, 4, 8, 8)).shape
        torch.Size([1, 8, 8, 16, 16])
    """

    _rank = 3
