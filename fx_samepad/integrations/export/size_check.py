"""Writing a program's limits into it, in a form that its runtime keeps.

Converters drop assertions and guards. They keep a view of an input, which copies nothing, lies in
front of any delegate, and cannot be taken if its sizes are too large:

    x   ->   view(x, [n, c, h + mismatch, w + mismatch])
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
from torch import Tensor, fx
from torch.export import ExportedProgram

from ...graph.nodes.dialects import aten, recorded
from ...verification.inputs import user_inputs
from ..sizes.declared import Origin
from ..sizes.guards import Axes, Condition, as_python, inputs_named
from ..sizes.limits import Limits, find_limits, restore_ranges
from ..sizes.mismatch import UncheckableLimit, mismatch
from ..sizes.trials import needed_among
from .programs import with_graph
from .target import FixedSizes, Job, Target


def add_size_check(job: Job) -> None:
    """Find the program's limits, and write a check of them into it."""
    origin = job.origin
    limits = job.limits = find_limits(job.program, origin)
    job.program = _with_check(job.program, limits, job.target, origin)
    if origin and not origin.is_as_declared:
        restore_ranges(job.program, limits.axes, origin.sizes.declared)


def _with_check(
    program: ExportedProgram, limits: Limits, target: Target, origin: Origin | None
) -> ExportedProgram:
    """Add to the program a check of what the target would not check itself, and return it."""
    limits = replace(limits, ranges=dict(limits.ranges))
    if target.checks.ranges:
        limits.hand_ranges_to(program)
    fixed = _unchecked_fixed_sizes(program, limits, target, origin)
    conditions = limits.conditions + fixed
    if not conditions:
        return program
    if not target.checks.takes_view:
        raise UncheckableLimit(
            f"{target.title} checks no sizes, and the program holds only where "
            f"{as_python(*conditions)}. Export at a fixed size, such as "
            f"{_example(conditions, limits.axes)}."
        )
    _add_views(program, conditions, limits.axes, target)
    return with_graph(program, program.graph_module)


def _example(conditions: list[Condition], axes: Axes) -> str:
    named = [size for size in axes if any(each.has(size) for each in conditions)]
    return ", ".join(f"{size} = {axes[size].example}" for size in named)


def _unchecked_fixed_sizes(
    program: ExportedProgram, limits: Limits, target: Target, origin: Origin | None
) -> list[Condition]:
    """A condition for each fixed size that matters, and that the runtime would not check."""
    axes = limits.axes
    fixed = {sympy.Eq(size, a.exported): a for size, a in axes.items() if a.exported.is_Integer}
    fixed = {condition: axis for condition, axis in fixed.items() if axis.example > 0}
    if target.checks.fixed_sizes is not FixedSizes.CHECKED_IF_ALL_ARE:
        return list(fixed) if target.checks.fixed_sizes is FixedSizes.UNCHECKED else []
    open_inputs = {axis.place.input for axis in axes.values() if axis.exported.free_symbols}
    loose = [condition for condition, axis in fixed.items() if axis.place.input in open_inputs]
    # Pads follow the spatial sizes. Few programs depend on the batch, and the weights fix channels.
    if origin is None or any(fixed[condition].place.dim >= 2 for condition in loose):
        return loose
    return needed_among(loose, limits.conditions, program, axes, origin)


def _add_views(
    program: ExportedProgram, conditions: list[Condition], axes: Axes, target: Target
) -> None:
    graph, inputs = program.graph, user_inputs(program)
    named = [inputs[leaf] for leaf in inputs_named(conditions, axes)]
    tensors = [x for x in inputs if isinstance(recorded(x), Tensor) and recorded(x).dim() > 0]
    users = {x: list(x.users) for x in tensors if x.users}
    # A view that nothing reads would be dropped.
    viewed = [x for x in named if x in users] or list(users)[:1]
    if not viewed:
        raise UncheckableLimit("no input is read, so none can be checked. Export at a fixed size.")
    if target.checks.fixed_sizes is FixedSizes.CHECKED_IF_ALL_ARE:
        # ExecuTorch puts a number for each fixed size, so the view's own sizes check those.
        is_open = {size for size, axis in axes.items() if axis.exported.free_symbols}
        conditions = [each for each in conditions if each.free_symbols & is_open]
    tracer = _RecordingTracer(graph)

    def size_of(x: fx.Node, dim: int) -> Any:
        return tracer.call(aten.sym_size.int, fx.Proxy(x, tracer), dim)

    def axis_size(symbol: sympy.Symbol) -> Any:
        leaf, dim = axes[symbol].place
        size = size_of(inputs[leaf], dim)
        # ExecuTorch traces the program again, and would put 0 for the remainder of a multiple.
        # torch cannot see that this quotient is 0, so it knows nothing of the sum.
        return size + size // (size + 1) if axes[symbol].exported.free_symbols else size

    with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next):
        excess = mismatch(conditions, axis_size)
        for x in viewed:
            shape = recorded(x).shape
            sizes = [n if isinstance(n, int) else size_of(x, dim) for dim, n in enumerate(shape)]
            for dim in _dims_to_offset(x, target) if conditions else ():
                sizes[dim] = excess + sizes[dim]
            view = tracer.call(aten.view.default, fx.Proxy(x, tracer), sizes, name="size_check")
            for user in users[x]:
                user.replace_input_with(x, view.node)
    program.graph_module.recompile()


def _dims_to_offset(x: fx.Node, target: Target) -> list[int]:
    """The dims that get the mismatch: open ones first, and last the channels, which ops need."""
    shape = recorded(x).shape
    dims = sorted(range(len(shape)), key=lambda dim: (isinstance(shape[dim], int), dim == 1, -dim))
    if not target.checks.infers_one_size:
        return dims[:1]
    if len(dims) < 2 and target.checks.ranges:
        raise UncheckableLimit(
            f"{target.title} keeps no check on {x.name}, which has one axis. Export at a fixed "
            "size, or give that input a batch axis."
        )
    return dims[:2]


class _RecordingTracer(fx.proxy.GraphAppendingTracer):
    """Gives each node its value. The view keeps its input's, so later shapes stay as short."""

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        operands: Any = fx.map_arg(node.args, recorded)
        if node.target is aten.view.default:
            node.meta["val"] = operands[0]
        elif node.target is aten.sym_size.int:
            node.meta["val"] = operands[0].shape[operands[1]]
        else:
            assert callable(node.target)
            node.meta["val"] = node.target(*operands)
        return node

    def call(self, target: fx.node.Target, *args: object, name: str | None = None) -> fx.Proxy:
        return self.create_proxy("call_function", target, args, {}, name=name)
