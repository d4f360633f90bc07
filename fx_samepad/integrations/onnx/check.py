"""Writing a program's limits into its ONNX model, as a reshape that does not fit outside them.

    x   ->   Squeeze(Reshape(x, [*Shape(x), 1 + mismatch, 1 + mismatch]), [-2, -1])

That copies nothing. It is added to the finished model, because the exporter's optimizer would
work out the sizes from the shapes that it knows. Importing this file needs the ONNX packages.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import sympy

from ..sizes.guards import as_python, inputs_named
from ..sizes.limits import Limits
from ..sizes.mismatch import UncheckableLimit, mismatch


def declare_fixed_sizes(limits: Limits, inputs: Mapping[int, ir.Value]) -> None:
    """Put a number for the name of each open axis that export fixed: runtimes check only those."""
    for axis in limits.axes.values():
        leaf, dim = axis.place
        if axis.exported.is_Integer and (shape := inputs[leaf].shape) is not None:
            inputs[leaf].shape = ir.Shape([*shape[:dim], int(axis.exported), *shape[dim + 1 :]])


def add_check(model: ir.Model, limits: Limits, inputs: Mapping[int, ir.Value]) -> None:
    """Make the model fail outside its limits. `inputs` go by their flattened index."""
    graph, conditions = model.graph, limits.conditions
    if not conditions:
        return
    named = inputs_named(conditions, limits.axes)
    # A reshape that nothing reads would be dropped.
    read = [leaf for leaf in named if leaf in inputs and inputs[leaf].uses()]
    if not read or named - inputs.keys():
        raise UncheckableLimit(
            f"the model holds only where {as_python(*conditions)}, and its ONNX "
            "graph does not read that input. Export it at a fixed size."
        )
    uses = {inputs[leaf]: list(inputs[leaf].uses()) for leaf in read}
    writer = _Writer(model.opset_imports[""])

    def size(symbol: sympy.Symbol) -> _Size:
        leaf, dim = limits.axes[symbol].place
        return _Size(writer, writer.op("Gather", writer.op("Shape", inputs[leaf]), [dim]))

    extent = (mismatch(conditions, size) + 1).value
    for x, users in uses.items():
        assert x.shape is not None
        checked = writer.checked(x, extent, [len(x.shape), len(x.shape) + 1])
        for user, position in users:
            user.replace_input_with(position, checked)
    graph.insert_before(graph[0], writer.nodes)


def check_by_last_output(model: ir.Model) -> None:
    """Take away the last output, an integer, and have the others fail unless it is zero."""
    graph, writer = model.graph, _Writer(model.opset_imports[""], "trace_check")
    extent = writer.op("Add", graph.outputs.pop(), [1])
    for index, y in enumerate(list(graph.outputs)):
        if isinstance(y.type, ir.TensorType):
            checked = writer.checked(y, extent, [-2, -1])
            checked.type, checked.shape = y.type, y.shape
            if not (y.is_graph_input() or y.is_initializer()):
                checked.name, y.name = y.name, checked.name
            graph.outputs[index] = checked
    graph.extend(writer.nodes)


class _Writer:
    """Collects new nodes, which it names for the check, since a runtime's error gives the name."""

    def __init__(self, opset: int, name: str = "size_check") -> None:
        self.nodes: list[ir.Node] = []
        self._opset, self._name, self._numbers = opset, name, itertools.count()

    def op(self, kind: str, *operands: ir.Value | list[int], **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self._constant(x) for x in operands]
        name = f"{self._name}_{next(self._numbers)}"
        self.nodes.append(ir.node(kind, values, attributes, name=name))
        (result,) = self.nodes[-1].outputs
        result.name = f"{name}_result"
        return result

    def checked(self, x: ir.Value, extent: ir.Value, axes: list[int]) -> ir.Value:
        """Pass `x` through a reshape that fails unless `extent` is 1. `axes` follow its own."""
        # Two sizes are wrong, since a converter would work out a single one from the others.
        shape = self.op("Concat", self.op("Shape", x), extent, extent, axis=0)
        x = self.op("Reshape", x, shape)
        if self._opset < 13:
            return self.op("Squeeze", x, axes=axes)
        return self.op("Squeeze", x, axes)

    def _constant(self, numbers: list[int]) -> ir.Value:
        return self.op("Constant", value=ir.tensor(numbers, dtype=ir.DataType.INT64))


def _operator(kind: str, reflected: bool = False) -> Callable[[_Size, _Size | int], _Size]:
    def method(self: _Size, other: _Size | int) -> _Size:
        operands = [self.value, other.value if isinstance(other, _Size) else [other]]
        return _Size(self.writer, self.writer.op(kind, *operands[:: -1 if reflected else 1]))

    return method


@dataclass(frozen=True)
class _Size:
    """A tensor of one integer. No operand is negative, so ONNX's `Div` is `//`."""

    writer: _Writer
    value: ir.Value

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("Div"), _operator("Div", reflected=True)
