"""Proving that two captures of one model compute the same, at some of its sizes.

They do if they run the same ops on the same operands, apart from those that are no-ops there:

    y[..., :n]  where n >= y.size(-1)        pad(y, [0, n])  where n == 0
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from ...graph.nodes.dialects import aten, bind, fetch, read_pad, recorded
from ...graph.nodes.effects import Effects
from .guards import Condition

Proves = Callable[[Condition], bool]

_SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)
_ATTENTION = dict.fromkeys(("query", "key", "value", "attn_mask"))
_ATTENTION |= {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}


def same_results(first: ExportedProgram, second: ExportedProgram, proves: Proves) -> bool:
    """Whether the two compute the same. `proves` decides a condition at the sizes in question."""
    return (
        first.call_spec == second.call_spec
        and _interface(first) == _interface(second)
        and all(_same_constant(x, second.constants[name]) for name, x in first.constants.items())
        and _Comparison(functools.cache(proves)).graphs(first.graph_module, second.graph_module)
    )


def _interface(program: ExportedProgram) -> list[object]:
    signature = program.graph_signature
    inputs = [(spec.kind, spec.target) for spec in signature.input_specs]
    return [inputs, [(spec.kind, spec.target) for spec in signature.output_specs]]


def _same_constant(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return first is second


class _Comparison:
    def __init__(self, proves: Proves) -> None:
        self._proves = proves
        self._partners: dict[fx.Node, fx.Node] = {}  # from the first graph's nodes to the second's
        self._no_ops: dict[fx.Node, fx.Node] = {}  # to the node whose value they pass on

    def graphs(self, first: fx.GraphModule, second: fx.GraphModule) -> bool:
        """Whether two graphs agree node by node. Where they differ, one node has to be a no-op."""
        ours, theirs = _steps(first), _steps(second)
        a, b = next(ours), next(theirs)
        while True:
            if self._nodes(a, b):
                if a.op == "output":
                    return True
                self._partners[a] = b
                a, b = next(ours), next(theirs)
            elif self._skip_if_no_op(a):
                a = next(ours)
            elif self._skip_if_no_op(b):
                b = next(theirs)
            else:
                return False

    def _nodes(self, a: fx.Node, b: fx.Node) -> bool:
        if a.op == b.op == "get_attr":
            first, second = (fetch(_owner(node), node.target) for node in (a, b))
            are_graphs = isinstance(first, fx.GraphModule) and isinstance(second, fx.GraphModule)
            return self.graphs(first, second) if are_graphs else _same_constant(first, second)
        if a.op != b.op or (a.op != "placeholder" and a.target != b.target):
            return False
        # Later stages trust the recorded shapes, so those have to agree too.
        return self._values([self._operands(a), recorded(a)], [self._operands(b), recorded(b)])

    def _operands(self, node: fx.Node) -> object:
        if node.target is not aten.scaled_dot_product_attention.default:
            return node.args, node.kwargs
        # A causal mask hides nothing where there is one key, and transformers leaves it out there.
        operands = bind(node, _ATTENTION)
        if self._proves(sympy.Eq(_operand(recorded(operands["key"]).size(-2)), 1)):
            del operands["is_causal"]
        return operands

    def _values(self, a: Any, b: Any) -> bool:
        a, b = _operand(a), _operand(b)
        if isinstance(a, fx.Node) and isinstance(b, fx.Node):
            return self._partners.get(self._no_ops.get(a, a)) is self._no_ops.get(b, b)
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return a.dtype == b.dtype and self._values(a.shape, b.shape)
        if isinstance(a, Mapping) and isinstance(b, Mapping):
            return a.keys() == b.keys() and all(self._values(a[k], b[k]) for k in a)
        if isinstance(a, tuple | list) and isinstance(b, tuple | list):
            pairs = zip(a, b, strict=True)
            return len(a) == len(b) and all(self._values(x, y) for x, y in pairs)
        if _is_size(a) and _is_size(b):
            return bool(a == b) or self._proves(sympy.Eq(a, b))
        return type(a) is type(b) and repr(a) == repr(b)

    def _skip_if_no_op(self, node: fx.Node) -> bool:
        """Whether the node is a no-op. If so, its readers are taken to read its input."""
        conditions = _no_op_conditions(node)
        if conditions is None or not all(map(self._proves, conditions)):
            return False
        for source in node.all_input_nodes[:1]:
            self._no_ops[node] = self._no_ops.get(source, source)
        return True


def _steps(gm: fx.GraphModule) -> Iterator[fx.Node]:
    """The graph's nodes but for arithmetic on sizes, which is compared where an op reads it."""
    for node in gm.graph.nodes:
        if node.op != "call_function" or not _is_on_sizes(node):
            yield node


def _is_on_sizes(node: fx.Node) -> bool:
    value = recorded(node)
    return isinstance(value, (*_SYMBOLIC, int)) and "unbacked_bindings" not in node.meta


def _operand(value: Any) -> Any:
    """A size as its formula."""
    if isinstance(value, fx.Node) and _is_on_sizes(value):
        value = recorded(value)
    return value.node.expr if isinstance(value, _SYMBOLIC) else value


def _is_size(value: object) -> bool:
    return type(value) is int or (isinstance(value, sympy.Expr) and bool(value.is_integer))


def _owner(node: fx.Node) -> fx.GraphModule:
    assert node.graph.owning_module is not None
    return node.graph.owning_module


def _no_op_conditions(node: fx.Node) -> list[Condition] | None:
    """The conditions under which the node does nothing. None if there are no such."""
    gm = _owner(node)
    if node.target is aten.alias.default:
        return []
    if node.target is aten._assert_scalar.default:
        return [sympy.S(_operand(node.args[0]))]
    if node.target in (aten.slice.Tensor, aten.narrow.default):
        cut = bind(node, {"input": None, "dim": 0, "start": None, "end": None, "step": 1})
        before, after = (_operand(recorded(x).size(cut["dim"])) for x in (cut["input"], node))
        start, end = _operand(cut["start"] or 0), _operand(cut["end"])  # or a narrow's length
        reaches_end = sympy.true if end in (None, sys.maxsize) else sympy.Ge(end, before)
        return [sympy.Eq(start, 0), reaches_end, sympy.Eq(after, before)]
    pad = read_pad(gm, node)
    # A pad copies even then, and a write in place could tell the copy from the input.
    if pad is None or any(map(Effects(gm, gm.graph).may_change, (node, node.all_input_nodes[0]))):
        return None
    return [sympy.Eq(_operand(amount), 0) for amount in pad.amounts]
