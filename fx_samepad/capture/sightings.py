"""What the runs of a proof have seen of padding, whether or not the proof succeeds.

A refusal is worth a warning only if a pad reaches a convolution or a pool. Most modules that call
`F.pad` pad a mask, a window of attention or a list of images.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from torch import fx, nn

from ..core.expr import is_symbolic
from ..graph.dialects import Call, fetch, op_name, read_call, read_pad
from ..graph.leaves import layer_base

_CROPS = ("getitem", "narrow", "pad")


class Sightings:
    """`padders` are the children that are known to return a pad, though their proofs failed."""

    def __init__(self, module: nn.Module, padders: Collection[nn.Module]) -> None:
        self.feeds_window = False  # a pad, or padding that is no constant, reaches an op
        self.returns_pad = False
        self.passes_pad_on = False  # to a child
        self.crops = False  # the output of a transposed convolution
        self.calls_pad = False  # in its own code, and not through a pad module
        self.computes_pads = False  # from sizes, likewise
        self.runs_pad_module = False  # at this moment
        self.missed_code = False  # a run ended early, or skipped code
        self.feeding_padders: set[str] = set()
        self.pad_layers: set[str] = set()  # the paths of those that were run, and not called
        self._module, self._padders = module, padders
        self._padded_by: dict[fx.Node, fx.Node] = {}

    @contextlib.contextmanager
    def inside_pad_module(self) -> Iterator[None]:
        self.runs_pad_module = True
        try:
            yield
        finally:
            self.runs_pad_module = False

    @property
    def has_padding(self) -> bool:
        return self.feeds_window or self.returns_pad or self.passes_pad_on or self.crops

    def see(self, node: fx.Node) -> None:
        operands = [operand for operand in node.all_input_nodes if operand.op != "get_attr"]
        child = fetch(self._module, node.target) if node.op == "call_module" else None
        call, pad = read_call(self._module, node), read_pad(self._module, node)
        origin = self._padded_by.get(operands[0]) if operands else None
        if op_name(node) in _CROPS and operands:
            before = read_call(self._module, operands[0])
            self.crops |= before is not None and before.kind == "conv_transpose"

        if call or (child is not None and layer_base(child)):
            self._see_window(call, origin)
        elif (pad and pad.amounts) or child in self._padders:
            self._padded_by[node] = node
            if pad and not self.runs_pad_module:
                self.calls_pad = True
                self.computes_pads |= _is_computed(pad.amounts)
        elif node.op == "output":
            self.returns_pad |= any(self._padded_by.get(part) is part for part in operands)
        elif origin is not None and _only_reworks(node, operands):
            self._padded_by[node] = origin
        if child is not None:
            self.passes_pad_on |= any(self._padded_by.get(part) is part for part in operands)

    def _see_window(self, call: Call | None, origin: fx.Node | None) -> None:
        if origin is not None and origin.op == "call_module":
            self.feeding_padders.add(str(origin.target))
        elif origin is not None:
            self.feeds_window = True
        if call and call.module is None:
            padding = call.arguments["padding"]
            computed = any(map(is_symbolic, call.per_axis("padding") or ()))
            self.feeds_window |= computed or isinstance(padding, str)


def _is_computed(amounts: object) -> bool:
    return not isinstance(amounts, tuple | list) or any(map(is_symbolic, amounts))


def _only_reworks(node: fx.Node, operands: list[fx.Node]) -> bool:
    """Whether the node is an activation, a cast or a slice, whose result may still have the pad."""
    tensors = [operand for operand in operands if operand.target is not getattr]
    is_slice = op_name(node) in _CROPS  # its ends may be tensors too
    return (len(tensors) == 1 or is_slice) and node.target is not getattr
