"""The two graphs that are written from a proved one. No child is changed.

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

from ..core.decision import Decision, as_run_eagerly
from ..core.ops import PaddedOp
from ..core.plan import make_plan
from ..core.refusal import Refusal, Refused
from ..graph.emitting.apply import apply
from ..graph.emitting.emit import emitter_at, redirect
from ..graph.emitting.steps import Context, Step, plan_step
from ..graph.finding.find import find
from ..graph.nodes.dialects import UNTABLED, set_input
from ..graph.site import CroppedSite, LonePad, PaddedSite, Site, pads_of
from ..nn.fold import CropFold, PadFold
from ..nn.planner import Planner


@dataclass(frozen=True)
class Rewriter:
    """Without `own_pads`, a pad in the graph is that of torch's own `padding_mode`, and stays."""

    graph: fx.Graph
    context: Context
    uneven: str
    own_pads: bool

    def decide(self, module: nn.Module) -> tuple[list[Decision], bool]:
        """Return the decisions, and whether the folded graph pads less or loses a string."""
        steps, decisions = self._plan(module, self.graph)
        has_open_axis = any(UNTABLED in node.meta for node in self.graph.nodes)
        return decisions, has_open_axis or any(_gains(step, self.uneven) for step in steps)

    def spelled(self, module: nn.Module) -> fx.Graph:
        graph = _copy(self.graph)
        apply(module, graph, _unsettled(self._plan(module, graph)[0]), _keep_child)
        return graph

    def folded(self, module: nn.Module) -> fx.Graph:
        graph = _copy(self.graph)
        steps, _ = self._plan(module, graph)
        apply(module, graph, steps, lambda step: _fold(step, self.uneven) or _keep_child(step))
        return graph

    def _plan(self, module: nn.Module, graph: fx.Graph) -> tuple[list[Step], list[Decision]]:
        """Plan the sites for a traced call. Only a specialized module runs them eagerly too."""
        found, context = find(module, graph), self.context
        steps, decisions = [], []
        for node, decision in [*found.unresolved.items(), *found.as_written.items()]:
            if isinstance(decision.reason, Refusal):
                raise Refused(decision.reason)
            decisions.append(replace(decision, name=context.name(node)))
        for site in found.sites:
            if pads_of(site) and not self.own_pads:
                continue
            if site.node.op != "call_module":
                site = replace(site, was=type(module).__name__)
            steps.append(plan_step(site, found.shapes, context))
            if context.examples and _can_fold(site) and not isinstance(site, LonePad):
                eager = plan_step(site, found.shapes, replace(context, uneven=self.uneven))
                decisions.append(as_run_eagerly(eager.decision, self.uneven))
            else:
                decisions.append(steps[-1].decision)
        return steps, decisions


def _copy(graph: fx.Graph) -> fx.Graph:
    new = fx.Graph()
    new.output(new.graph_copy(graph, {}))
    return new


def _unsettled(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if not step.settled]


def _gains(step: Step, uneven: str) -> bool:
    site = step.site
    if isinstance(site, LonePad) or (site.call.module is not None and not _can_fold(site)):
        return False
    if uneven != "pad" or not site.op.table.is_constant:
        return True  # once it is specialized, an eager call picks its plan by its size
    takes_more_in = step.plan.inner != site.call.per_axis("padding") or step.plan.outer.is_empty
    return takes_more_in or len(pads_of(site)) != 1


def _can_fold(site: Site) -> bool:
    """Whether a fold can run it: that pads by its own input's sizes, and has no `padding_mode`."""
    if isinstance(site, PaddedSite):
        return site.is_self_contained and site.op.fold != "whole"
    return site.op.table.follows_own_input


def _keep_child(step: Step) -> bool:
    """Leave a child's own padding as it is, and only respell the pad in front of it."""
    site, op = step.site, step.decision.op
    if isinstance(site, LonePad) or site.call.module is None:
        return False
    adds_nothing = site.call.per_axis("padding") == (0,) * site.call.rank
    if pads_of(site) and adds_nothing and not site.call.arguments.get("ceil_mode"):
        outside = make_plan(replace(op, fold="none")).outer
        set_input(site.node, emitter_at(site).padded(outside, step.guard))
    return True


def _fold(step: Step, uneven: str) -> bool:
    site, graph = step.site, step.site.node.graph
    if not _can_fold(site):
        return False
    fold = _fold_for(step, uneven)
    with graph.inserting_before(site.node):
        if isinstance(site, LonePad):
            assert isinstance(fold, PadFold)
            redirect(site.node, graph.call_function(fold.pad, (site.unpadded,)))
            return True  # the old pad goes with the other orphans
        call = site.call
        if call.module is not None and call.kind.has_weight:
            child = graph.get_attr(str(site.node.target))
            new = graph.call_function(fold.child, (site.unpadded, child))
        else:
            operands = [call.arguments.get(name) for name in call.kind.operands]
            new = graph.call_function(getattr(fold, call.kind.function), (site.unpadded, *operands))
    if isinstance(site, CroppedSite) and site.crops:
        redirect(site.result, new)
    redirect(site.node, new)
    graph.erase_node(site.node)
    return True


def _fold_for(step: Step, uneven: str) -> PadFold | CropFold:
    site, op = step.site, step.decision.op
    if not isinstance(op, PaddedOp):
        return CropFold(op)
    may_crop = isinstance(site, PaddedSite) and not site.needs_copy
    return PadFold(Planner(op, uneven if may_crop else "pad", step.guard))
