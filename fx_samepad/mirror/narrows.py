"""The crops with which a transposed convolution meets an `output_size`. They vary with that size.

Any other slice is a border. These are mirrored, so that a decoder can stay with its encoder:

    y = z.narrow(-1, start, length)   ->   y = z.narrow(-1, z.size(-1) - start - length, length)
"""

from __future__ import annotations

from torch import fx

from ..core.expr import Expr
from ..core.sizes import always_holds
from ..graph.emitting.emit import Emitter, Value
from ..graph.nodes.dialects import aten, is_aten, op_name, read_call
from ..graph.sizes.arithmetic import Sizes


def is_output_size_crop(node: fx.Node, sizes: Sizes) -> bool:
    if op_name(node) not in ("narrow", "slice") or len(node.args) != 4 or node.kwargs:
        return False
    tensor, dim, start, last = node.args
    if not isinstance(tensor, fx.Node) or type(dim) is not int:
        return False
    call = read_call(sizes.shapes.root, tensor)
    if not (call.kind.is_transposed if call else is_output_size_crop(tensor, sizes)):
        return False
    # A negative start counts from the end, and a slice may stop short of where it is told to.
    claims = [Expr("ge", (sizes.value(start), 0))]
    if op_name(node) == "slice":
        if not (is_aten(node.target) and isinstance(start, fx.Node | int) and last):
            return False
        asked = Expr("sub", (sizes.value(last), sizes.value(start)))
        claims.append(Expr("eq", (sizes.of(node, dim), asked)))
    return always_holds(*claims)


def mirror_crop(node: fx.Node) -> None:
    emitter = Emitter(node, node)
    operands: Value = fx.map_arg(node.args, emitter.proxy)
    tensor, dim, start, last = operands
    with emitter.before(node):
        is_atens = is_aten(node.target)
        size = emitter.call(aten.sym_size.int, tensor, dim) if is_atens else tensor.size(dim)
        is_slice = op_name(node) == "slice"
        ends = [size - last, size - start] if is_slice else [size - start - last, last]
    node.args = (*node.args[:2], *(end.node if isinstance(end, fx.Proxy) else end for end in ends))
