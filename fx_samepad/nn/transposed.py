"""Transposed convolution layers."""

from typing import Any, ClassVar

import torch
from torch import Tensor, fx, nn

from ..core.geometry import Window, table_for
from ..core.plan import Plan
from . import adjoint, script
from .arguments import Ints, Padding, extended, forbid, geometry_of, per_axis
from .base import Replanned


class _ConvTranspose(Replanned):
    _rank: ClassVar[int]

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
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        chosen = extended(padding, self._rank)
        super().__init__(
            *(in_channels, out_channels, kernel_size, stride, 0 if chosen else padding),
            *(output_padding, groups, bias, dilation, padding_mode, device, dtype),
        )
        self.padding: Any = chosen or self.padding
        self.replan()

    def replan(self) -> None:
        rank = self._rank
        geometry = geometry_of(self.kernel_size, self.stride, self.dilation, rank)
        extra = per_axis(self.output_padding, rank, "output_padding")
        chosen = extended(self.padding, rank)
        if chosen:
            forbid("output_padding", any(extra), chosen)
            plans = adjoint.plans_for(geometry, chosen)
        else:
            plans = per_axis(self.padding, rank, "padding"), extra, (0,) * rank, (0,) * rank
        self._native = not chosen
        self._pads = chosen or tuple((cells, cells) for cells in plans[0])
        self._plans = [list(values) for values in plans]
        self._windows = [list(values) for values in geometry]
        table = table_for(self._pads, list(map(Window, *geometry)))
        self._script = script.to_script(Plan((), table))[0]

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        kernel, stride, dilation = self._windows
        weight, bias, plans = self.weight, self.bias, self._plans
        if not torch.jit.is_scripting():
            output_size = _unless_defaulted(output_size)
        if output_size is not None and self._native:
            extra = self._output_padding(
                input, output_size, stride, plans[0], kernel, len(kernel), dilation
            )
            plans = [plans[0], extra, plans[2], plans[3]]
        elif output_size is not None:
            if torch.jit.is_scripting():
                sizes = output_size[-len(kernel) :]
                amounts = script.amounts_at(self._script, sizes)
                amounts += [0 for _ in range(2 * len(kernel) - len(amounts))]
            else:
                sizes = adjoint.spatial_part(output_size, len(kernel))
                windows = list(map(Window, kernel, stride, dilation))
                amounts = adjoint.forward_amounts(windows, self._pads, sizes)
            return adjoint.resized(
                input, weight, bias, stride, self.groups, dilation, sizes, amounts
            )
        return adjoint.planned(input, weight, bias, stride, self.groups, dilation, plans)


def _unless_defaulted(output_size: Any) -> Any:
    """Tracing a layer on its own turns the optional argument into a proxy. Trace the default."""
    node = output_size.node if isinstance(output_size, fx.Proxy) else None
    if node is None or (node.op, node.args) != ("placeholder", (None,)):
        return output_size
    torch._assert(output_size == None, "this graph was traced without output_size")  # noqa: E711
    return None


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`; with a name or a pair, the adjoint of `Conv1d` with the same."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`; with a name or pairs, the adjoint of `Conv2d` with the same."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`; with a name or pairs, the adjoint of `Conv3d` with the same."""

    _rank = 3
