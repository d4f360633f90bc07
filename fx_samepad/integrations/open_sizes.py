"""The sizes that the user left open, and what a program assumes of them, in the user's names.

    dynamic_shapes = ({2: "h"},),  guard Eq(Mod(s53, 2), 0)    ->    Eq(Mod(h, 2), 0)

Importing this file imports sympy, which is slow.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from ..graph.dialects import aten, recorded
from ..trees import leaves_of, map_leaves

Inputs = tuple[tuple[object, ...], dict[str, object]]
Sizes = dict[sympy.Symbol, sympy.Integer]

_SIZE_IN_GUARD = re.compile(r"L\['(\w+)'\]\.size\(\)\[(\d+)\]")
_REMAINDER_GUARD = re.compile(r"([\d\s()+*/%_-]*%[\d\s()+*/%_-]*)(==|!=)\s*(\d+)")


class Axis(NamedTuple):
    leaf: int  # among the flattened inputs
    dim: int
    input_name: str
    asked: sympy.Expr  # in the user's symbols: `h`, or `2*d` for a derived Dim
    exported: sympy.Expr  # in the program's symbols; a number if it came out fixed


class OpenSizes:
    def __init__(
        self, module: nn.Module | None, program: ExportedProgram, inputs: Inputs, shapes: Any
    ) -> None:
        self.axes: list[Axis] = []
        self.example: Sizes = {}
        self._limits: list[sympy.Basic] = []
        self._program = program
        self._shape_env: Any = None

        nodes = program.graph.find_nodes(op="placeholder")
        specs = zip(nodes, program.graph_signature.input_specs, strict=True)
        given = [node for node, spec in specs if spec.kind is InputKind.USER_INPUT]
        requests = _requests(module, inputs, shapes)
        for index, (node, leaf) in enumerate(zip(given, leaves_of(inputs), strict=True)):
            for dim in range(leaf.dim() if isinstance(leaf, Tensor) else 0):
                size, request = recorded(node).shape[dim], requests.get((index, dim))
                exported = sympy.Integer(size) if isinstance(size, int) else size.node.expr
                if isinstance(size, torch.SymInt):
                    self._shape_env = size.node.shape_env
                if _is_open(request) or exported.free_symbols:
                    asked = self._declare(request, f"{node.name}.size({dim})", leaf.shape[dim])
                    self.axes.append(Axis(index, dim, node.name, asked, exported))

    def _declare(self, request: Any, fallback: str, size: int) -> sympy.Expr:
        """Note an axis's symbol, its example value and the limits that the user put on it."""
        root = getattr(request, "root", request)  # a derived Dim is a function of its root
        name = root if isinstance(root, str) else getattr(root, "__name__", fallback)
        symbol = sympy.Symbol(name, integer=True)
        asked = symbol if root is request else request.fn(symbol)
        value = _solve(asked, symbol, sympy.Integer(size))
        if self.example.setdefault(symbol, value) != value:  # one name for two sizes
            return self._declare(None, fallback, size)
        if isinstance(lowest := getattr(root, "min", None), int):
            self._limits.append(symbol >= lowest)
        if isinstance(highest := getattr(root, "max", None), int):
            self._limits.append(symbol <= highest)
        return asked

    def were_asked_for(self, sizes: Sizes) -> bool:
        is_empty = any(axis.asked.xreplace(sizes) < 1 for axis in self.axes)
        return not is_empty and all(limit.xreplace(sizes) for limit in self._limits)

    def conditions(self) -> list[sympy.Basic]:
        """All that the program assumes of these sizes, and that they do not satisfy anyway."""
        solved: dict[sympy.Symbol, sympy.Expr] = {}
        found = []
        for axis in sorted(self.axes, key=lambda axis: not axis.exported.is_Symbol):
            unknown = axis.exported.free_symbols - solved.keys()
            if len(unknown) == 1 and sympy.diff(axis.exported, *unknown).is_Integer:
                (symbol,) = unknown
                # An axis that came out as 2*s + 1 takes only odd sizes.
                step, offset = sympy.diff(axis.exported, symbol), axis.exported.subs(symbol, 0)
                offset = offset.xreplace(solved)
                solved[symbol] = sympy.floor((axis.asked - offset) / step)
                found.append(sympy.Eq(sympy.Mod(axis.asked, step), offset % step))
            else:
                found.append(sympy.Eq(axis.asked, axis.exported.xreplace(solved)))
        found += [condition.xreplace(solved) for condition in self._assumed()]
        found += self._stored_guards()
        # What depends on data is no matter of sizes.
        return [
            condition
            for condition in dict.fromkeys(found)
            if condition.free_symbols and condition.free_symbols <= self.example.keys()
        ]

    def _assumed(self) -> Iterator[sympy.Basic]:
        for symbol, limits in self._program.range_constraints.items():
            if limits.lower == limits.upper:
                yield sympy.Eq(symbol, limits.lower)
                continue
            if isinstance(limits.lower, sympy.Integer):
                yield symbol >= limits.lower
            if isinstance(limits.upper, sympy.Integer):
                yield symbol <= limits.upper
        if self._shape_env is None:
            return
        checks = [guard.expr for guard in self._shape_env.guards]
        for deferred in self._shape_env.deferred_runtime_asserts.values():
            checks += [check.expr for check in deferred]
        target = aten._assert_scalar.default
        for node in self._program.graph.find_nodes(op="call_function", target=target):
            holds = [recorded(operand) for operand in node.all_input_nodes]
            checks += [value.node.expr for value in holds if isinstance(value, torch.SymBool)]
        for check in checks:
            yield check.xreplace(self._shape_env.replacements)

    def _stored_guards(self) -> Iterator[sympy.Basic]:
        """A loaded program has its guards only as code. Those on a remainder are read back."""
        if self._shape_env is None or self._shape_env.guards:
            return
        sizes = {(axis.input_name, str(axis.dim)): axis.asked for axis in self.axes}
        for code in self._program._guards_code:
            named = set(_SIZE_IN_GUARD.findall(code))
            parts = _REMAINDER_GUARD.fullmatch(_SIZE_IN_GUARD.sub("_", code))
            if parts and len(named) == 1 and named <= sizes.keys():
                remainder = sympy.parse_expr(parts[1].strip(), {"_": sizes[named.pop()]})
                yield sympy.Rel(remainder, int(parts[3]), parts[2])


def _solve(linear: sympy.Expr, symbol: sympy.Symbol, value: sympy.Integer) -> sympy.Integer:
    return (value - linear.subs(symbol, 0)) // sympy.diff(linear, symbol)


def _is_open(request: object) -> bool:
    return not (request is None or isinstance(request, int) or request == Dim.STATIC)


def _requests(
    module: nn.Module | None, inputs: Inputs, shapes: Any
) -> dict[tuple[int, int], object]:
    """What `dynamic_shapes` says of each axis, by the index of its input and its dim."""
    if module is not None and hasattr(shapes, "dynamic_shapes"):  # such as a ShapesCollection
        shapes = shapes.dynamic_shapes(module, *inputs)
    # One tensor may be given twice, so each place gets an object of its own.
    args, kwargs = map_leaves(lambda x: x.detach() if isinstance(x, Tensor) else x, inputs)
    places = {id(leaf): index for index, leaf in enumerate(leaves_of((args, kwargs)))}
    arguments: object = [*args, *kwargs.values()]
    if module is not None:
        arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    requests = {}
    for tensor, axes in _paired(arguments, shapes):
        for dim, request in axes.items() if isinstance(axes, Mapping) else enumerate(axes):
            requests[places[id(tensor)], dim] = request
    return requests


def _paired(value: object, shapes: Any) -> Iterator[tuple[Tensor, Any]]:
    """Each tensor in `value`, with the part of `shapes` that stands in its place."""
    if not isinstance(shapes, Mapping | tuple | list):
        return
    if isinstance(value, Tensor):
        yield value, shapes
    elif isinstance(value, Mapping) and isinstance(shapes, Mapping):
        for key, child in value.items():
            # The entries for `**kwargs` may stand beside those for the named parameters.
            yield from _paired(child, shapes.get(key, shapes if isinstance(child, dict) else None))
    elif not isinstance(shapes, Mapping):
        children = leaves_of(value, is_leaf=lambda part: part is not value)
        for child, part in zip(children, shapes, strict=False):
            yield from _paired(child, part)
