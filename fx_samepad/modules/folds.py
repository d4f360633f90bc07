"""The two graphs that a generated `forward` has for each proved one. No child is changed.

    proved:    p = pad(x, [w % 2, 1, h % 2, 1]);          y = self.conv(p)
    spelled:   p = pad(x, [w % 2, 2 - w % 2, ...]);       y = self.conv(p)
    folded:    y = fold.child(x, self.conv)

torch.fx and TorchScript get the spelled one, so that the graph pass finds the child still a module.
Export, compile and `specialize_for` take the folded one, which runs the child's op itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import fx, nn

from ..core.plan import plan
from ..core.sizes import Unprovable
from ..graph.apply import apply
from ..graph.dialects import UNTABLED, set_input
from ..graph.emit import emitter_at, redirect
from ..graph.find import find
from ..graph.steps import Context, Step, plan_step
from ..nn.fold import Fold
from ..nn.layout import Layout
from ..report import REFUSED, Row, as_run_eagerly


@dataclass(frozen=True)
class Rewritten:
    spelled: fx.Graph
    folded: fx.Graph
    rows: list[Row]
    gains: bool  # the folded graph pads less than the user's code, or has no padding string


def rewrite_proved(
    module: nn.Module, graph: fx.Graph, context: Context, uneven: str, own_pads: bool
) -> Rewritten:
    """Without `own_pads`, a pad in the graph is that of torch's own `padding_mode`, and stays."""
    spelled, folded = _copy(graph), _copy(graph)
    steps, rows = _plan(module, spelled, context, uneven, own_pads)
    gains = any(_gains(step, uneven) for step in steps)
    gains |= any(UNTABLED in node.meta for node in graph.nodes)
    apply(module, spelled, _unsettled(steps), _keep_child)

    steps, _ = _plan(module, folded, context, uneven, own_pads)
    apply(module, folded, steps, lambda step: _fold(step, uneven) or _keep_child(step))
    return Rewritten(spelled, folded, rows, gains)


def _copy(graph: fx.Graph) -> fx.Graph:
    new = fx.Graph()
    new.output(new.graph_copy(graph, {}))
    return new


def _plan(
    module: nn.Module, graph: fx.Graph, context: Context, uneven: str, own_pads: bool
) -> tuple[list[Step], list[Row]]:
    """The steps are those of a traced call, and the rows those of an eager one."""
    found = find(module, graph)
    steps, rows = [], []
    for node, row in found.refusals.items():
        if row.becomes == REFUSED:
            raise Unprovable(row.reason)
        rows.append(replace(row, name=context.name(node)))
    rows += [replace(row, name=context.name(node)) for node, row in found.as_written.items()]
    for site in found.sites:
        if site.pads and not own_pads:
            continue
        if site.node.op != "call_module":
            site = replace(site, was=type(module).__name__)
        steps.append(plan_step(site, found.shapes, context))
        if _can_fold(steps[-1]) and site.call:
            eager = plan_step(site, found.shapes, replace(context, uneven=uneven))
            rows.append(as_run_eagerly(eager.row, uneven))
        else:
            rows.append(steps[-1].row)
    return steps, rows


def _unsettled(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if not step.settled]


def _gains(step: Step, uneven: str) -> bool:
    site = step.site
    if site.call is None or (site.call.module is not None and not _can_fold(step)):
        return False
    if uneven != "pad" or not site.task.table.is_constant:
        return True  # an eager call picks its route by its size
    takes_more_in = step.plan.inner != site.call.per_axis("padding") or step.plan.outer.is_empty
    return takes_more_in or len(site.pads) != 1


def _can_fold(step: Step) -> bool:
    """A `Fold` pads by its own input's sizes, and has no `padding_mode` to hand a pad to."""
    return step.site.is_self_contained and step.task.fold != "whole"


def _keep_child(step: Step) -> bool:
    """Leave a child's own padding as it is, and only respell the pad in front of it."""
    site = step.site
    if site.call is None or site.call.module is None:
        return False
    adds_nothing = site.call.per_axis("padding") == (0,) * site.call.rank
    if site.pads and adds_nothing and not site.call.arguments.get("ceil_mode"):
        outside = plan(replace(step.task, fold="none")).outer
        set_input(site.node, emitter_at(site).padded(outside, step.guard))
    return True


def _fold(step: Step, uneven: str) -> bool:
    site, call = step.site, step.site.call
    if not _can_fold(step):
        return False
    may_crop = call is not None and not site.needs_copy
    fold = Fold(Layout(step.task, uneven if may_crop else "pad", step.guard))
    graph = site.node.graph
    with graph.inserting_before(site.node):
        if call is None:
            new = graph.call_function(fold.pad, (site.source,))
        elif call.kind == "max_pool":
            new = graph.call_function(fold.max_pool, (site.source,))
        elif call.kind == "avg_pool":
            divisor = call.arguments.get("divisor_override")
            new = graph.call_function(fold.avg_pool, (site.source, divisor))
        elif call.module is not None:
            child = graph.get_attr(str(site.node.target))
            new = graph.call_function(fold.child, (site.source, child))
        else:
            operands = (call.arguments[name] for name in ("weight", "bias", "groups"))
            new = graph.call_function(fold.conv, (site.source, *operands))
    if site.crops:
        redirect(site.crops[-1], new)
    redirect(site.node, new)
    if call is not None:  # a pad that stands alone goes with the other orphans
        graph.erase_node(site.node)
    return True
