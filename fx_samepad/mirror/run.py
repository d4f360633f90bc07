"""Mirroring one graph. A stride-2 SAME conv is an ordinary one in a mirror, and the flips cancel:

    p = pad(x, [w % 2, 2 - w % 2, ...])         m = flip(x)
    y = relu(conv(p, a, stride=2))              y = relu(conv(m, a_mirrored, stride=2, padding=1))
    q = pad(y, [w % 2, 2 - w % 2, ...])   ->
    z = conv(q, b, stride=2)                    z = conv(y, b_mirrored, stride=2, padding=1)
    return z.mean((2, 3))                       return z.mean((2, 3))

`facts` says what is known of each tensor. It and `windows` say how each op takes a flip,
`problem` puts that as a minimum cut, and `flips` and `kernels` write the answer into the graph.
`returned`, `strides` and `ownership` keep the original's gradients, memory format and tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from torch import fx

from ..core.decision import BeforeAfter, Decision, Subject
from ..core.orient import UPRIGHT, Mirroring, orient
from ..core.plan import Outcome
from ..graph.emitting.shared import modules_in_conflict
from ..graph.emitting.steps import Context, Step, plan_step
from ..graph.finding.crops import find_all_crops
from ..graph.finding.find import find
from ..graph.nodes.dialects import fetch, op_name, read_call, site_name
from ..graph.site import LonePad, OpSite, PaddedSite, pads_of
from .facts import Facts, RecordedFacts
from .flips import Flip, Flips
from .inferred import InferredFacts
from .kernels import StoredTensors
from .problem import FlipProblem
from .returned import is_for_inference
from .windows import WindowCall


class Mirror:
    """Chooses which ops of a graph to mirror. `steps` are the graph's with no mirror."""

    def __init__(self, gm: fx.GraphModule, steps: Sequence[Step], context: Context) -> None:
        self._gm, self._context = gm, context
        self._upright = {step.site.node: step for step in steps}
        found = find(
            gm,
            gm.graph,
            recorded=context.recorded,
            forms=context.forms,
            every_op=True,
            shared=context.shared,
        )
        sites = {site.node: site for site in found.sites if isinstance(site, PaddedSite)}
        self._facts: Facts
        if context.recorded:
            self._facts = RecordedFacts(found.analysis)
        else:
            self._facts = InferredFacts(found.analysis, sites, next(iter(context.examples), None))
        self._store = StoredTensors(gm, gm.graph, context.lifted)
        self._decide(sites, keep_padding=context.shared)
        self._flips = Flips(gm.graph, self._problem, self._mirrorings, is_for_inference(context))

    def _decide(self, sites: Mapping[fx.Node, PaddedSite], keep_padding: Set[str]) -> None:
        """Choose each op's mirroring. A module whose calls would disagree keeps its padding."""
        self._windows = {op.call.node: op for op in self._window_ops(sites, keep_padding)}
        self._problem = FlipProblem(self._windows, self._facts, self._store, self._context)
        self._mirrorings = orient(self._problem.all_choices(), self._problem.links, self._offers())
        steps = [op.step(self._mirroring(node)) for node, op in self._windows.items()]
        if conflicts := modules_in_conflict(self._gm, self._gm.graph, filter(None, steps)):
            self._decide(sites, keep_padding | conflicts)

    def _window_ops(
        self, sites: Mapping[fx.Node, PaddedSite], keep_padding: Set[str]
    ) -> Iterator[WindowCall]:
        facts = self._facts
        pads = {pad.node for step in self._upright.values() for pad in pads_of(step.site)}
        for node in self._gm.graph.nodes:
            if call := read_call(self._gm, node):
                site: OpSite | None = sites.get(node)
                if call.kind.is_transposed:
                    site = find_all_crops(call, facts.sizes, facts.effects, pads)
                keeps = node.target in keep_padding
                yield WindowCall(call, site, self._upright.get(node), facts, self._context, keeps)

    def _offers(self) -> set[Mirroring]:
        if self._facts.shapes.resized_in_place:  # then no rank or size can be trusted
            return set()
        wanted = {op.best_mirroring() for op in self._windows.values()}
        return (wanted | {UPRIGHT.union(*wanted)}) - {UPRIGHT}

    def _mirroring(self, node: fx.Node) -> Mirroring:
        choice = self._problem.choices.get(node)
        return self._mirrorings[choice] if choice else UPRIGHT

    def insert_flips(self) -> list[Step]:
        """Write the flips into the graph, and return the steps that it needs now."""
        planned = [self._step_of(op) for op in self._windows.values()]
        for step in self._upright.values():
            if isinstance(step.site, LonePad):  # it copies in any orientation
                cells = self._facts.cells(step.site.unpadded)
                decision = replace(step.decision, copied_cells=BeforeAfter(cells, cells))
                planned.append(replace(step, decision=decision))
        taken = self._flips.insert()

        steps = []
        for step in filter(None, planned):
            site = step.site
            unpadded = taken.get((site.unpadded, site.node), site.unpadded)
            # A pad that stays for another user may be mirrored along with that one.
            is_moved = unpadded is not site.unpadded or any(
                (pad.input, pad.node) in taken or self._mirroring(pad.node) for pad in pads_of(site)
            )
            settled = step.settled and not (isinstance(site, PaddedSite) and site.pads and is_moved)
            steps.append(replace(step, site=replace(site, unpadded=unpadded), settled=settled))
        return steps

    def _step_of(self, op: WindowCall) -> Step | None:
        mirroring = self._mirroring(op.call.node)
        step = op.step(mirroring)
        if step is None and op.site and op.crops and op.copied_cells(UPRIGHT):
            # The crop stays as it is written, and this step only reports it.
            step = replace(plan_step(op.site, self._facts.shapes, self._context), settled=True)
        if step is None:
            return None
        dims = tuple(sorted(-1 - axis for axis in mirroring))
        copied = BeforeAfter(op.copied_cells(UPRIGHT), op.copied_cells(mirroring))
        decision = replace(step.decision, mirrored=dims, copied_cells=copied)
        if decision.has_pad and not mirroring:
            decision = decision.advised(f"not mirrored: {op.why_upright()}")
        return replace(step, decision=decision)

    def flip_decisions(self) -> dict[fx.Node, Decision]:
        return {flip.node: self._flip_decision(flip) for flip in self._flips.made}

    def _flip_decision(self, flip: Flip) -> Decision:
        name, reason = site_name(flip.tensor), "the kernel cannot be stored mirrored"
        if flip.tensor not in self._problem.kernels:
            reason = self._describe(flip.blocker)
        cells = self._facts.cells(flip.tensor)
        dims = tuple(sorted(flip.dims))
        decision = Decision(name, Subject.FLIP, "", Outcome.FLIP, reason)
        return replace(decision, mirrored=dims, copied_cells=BeforeAfter(0, cells))

    def _describe(self, blocker: fx.Node) -> str:
        if blocker.op == "output":
            return "the output"
        if blocker.op == "placeholder":
            return "the input"
        if blocker.op == "get_attr":
            return f"the attribute {blocker.target}"
        if blocker.op == "call_module":
            return f"{type(fetch(self._gm, blocker.target)).__name__} at {blocker.target}"
        return f"{op_name(blocker)} at {site_name(blocker)}"

    def mirror_kernels(self) -> None:
        """Flip the stored tensors. Call this once the steps are applied."""
        stored = {t: end.orientation(self._mirrorings) for t, end in self._problem.stored.items()}
        self._store.mirror({tensor: dims for tensor, dims in stored.items() if dims})
