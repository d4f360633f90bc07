"""Following a size back through convolutions and elementwise ops.

That settles `x.size(-1) - block(x).size(-1)`, the crop of a residual. It is not the usual way, as a
pad is best tabled by the size of its own input.
"""

from __future__ import annotations

from torch import Tensor, fx

from ...core.expr import Size, Var
from ..nodes.dialects import op_name, read_call
from ..nodes.effects import is_library_call
from .arithmetic import Sizes
from .shapes import ELEMENTWISE, shape_read, spelled_shape


class PropagatedSizes(Sizes):
    def derived(self, tensor: fx.Node, dim: int) -> Size:
        if dim >= 0 or self.shapes.fixed_value(tensor) is not None:
            return super().derived(tensor, dim)
        for rule in (super().derived, self._convolved, self._reshaped, self._broadcast):
            size = rule(tensor, dim)
            if size is not None:
                return size
        return None

    def _convolved(self, tensor: fx.Node, dim: int) -> Size:
        call = read_call(self.shapes.root, tensor)
        if call is None or not call.kind.is_plain_conv or call.is_observed or dim < -call.rank:
            return None
        windows, padding = self.windows(call), call.per_axis("padding")
        if not windows or not padding or windows[dim].stride != 1:
            return None
        before, own = self.of(call.input, dim), padding[dim]
        if own == "same":
            return before
        if type(own) is not int:
            return None
        growth = 2 * own - (windows[dim].extent - 1)
        return before + growth if growth else before

    def _reshaped(self, tensor: fx.Node, dim: int) -> Size:
        if op_name(tensor) not in ("view", "reshape"):
            return None
        if len(tensor.args) == 2 and (read := shape_read(tensor.args[1])):
            other, part = read
            return self.of(other, dim) if not part.start and part.stop is None else None
        sizes = spelled_shape(tensor) or ()
        is_spelled = -dim <= len(sizes)
        return sizes[dim] if is_spelled and _is_a_size(sizes[dim]) else None

    def _broadcast(self, tensor: fx.Node, dim: int) -> Size:
        if op_name(tensor) not in ELEMENTWISE or not is_library_call(tensor):
            return None
        sizes = set()
        for operand in tensor.all_input_nodes:
            stored = self.shapes.fixed_value(operand)
            if not isinstance(stored, Tensor) or -dim <= stored.dim():
                sizes.add(self.of(operand, dim))
        sizes.discard(1)
        return sizes.pop() if len(sizes) == 1 else None


def _is_a_size(value: Size) -> bool:
    """Whether the value is a tensor's size. Arithmetic could come to a reshape's -1."""
    return isinstance(value, Var) and value.dim != "value"
