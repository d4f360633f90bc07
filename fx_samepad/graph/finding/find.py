"""The finder: each op with its pads and crops, and each pad that no op can take in.

All that makes a rewrite legal is checked here, and each check that fails gives its reason.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from torch import fx, nn

from ...core.decision import Decision, Subject, refused
from ...core.forms import Forms
from ...core.geometry import PadTable, Window
from ...core.ops import PaddedOp, bare_pad, padded_op
from ...core.plan import Outcome, make_plan, without_ceil_mode
from ...core.refusal import Refusal
from ...core.sizes import Unprovable
from ..analysis import Analysis
from ..nodes.dialects import (
    FIXED,
    WAS,
    Call,
    PadCall,
    is_pinned,
    location_of,
    module_calls,
    read_call,
    read_pad,
    site_name,
)
from ..nodes.uses import outputs_of
from ..site import Findings, LonePad, PaddedSite, Site, Untabled
from ..sizes.arithmetic import is_size_arithmetic
from ..sizes.propagation import PropagatedSizes
from .cats import read_cat
from .chomps import find_chomp
from .crops import find_cropped, uncropped_site
from .leftovers import obstacle_to_op, padding_mode_decision, untabled
from .tables import CannotFold, TableReader, is_computed


def find(
    root: nn.Module,
    graph: fx.Graph,
    *,
    recorded: bool = False,
    forms: Forms | None = None,
    converted: Container[fx.Node] = (),
    every_op: bool = False,
    shared: Container[object] = (),
) -> Findings:
    """The sites of a graph, in its order.

    `recorded` says that the sizes recorded on the nodes hold for every input. An op with plain
    padding is a site too with `every_op`. So is a transposed convolution among `converted`, if
    `forms` objects to its padding. The modules at the paths in `shared` take in no pad or crop,
    since their calls would not agree on one.
    """
    forms = forms or Forms()
    analysis = Analysis(root, graph, recorded, forms.multiples)
    return _Finder(analysis, every_op, shared, forms).run(converted)


class _Finder:
    def __init__(
        self, analysis: Analysis, every_op: bool, shared: Container[object], forms: Forms
    ) -> None:
        self._every_op, self._shared, self._forms = every_op, shared, forms
        self._root, self._graph = analysis.root, analysis.graph
        self._shapes, self._effects = analysis.shapes, analysis.effects
        self._recorded, self._sizes = analysis.recorded, analysis.sizes
        self._found = Findings(analysis)
        self._sites: dict[fx.Node, Site] = {}
        self._crops: set[fx.Node] = set()
        self._why_not_folded: dict[fx.Node, str] = {}  # why the op behind a pad did not take it in

    def run(self, converted: Container[fx.Node]) -> Findings:
        for node in self._graph.nodes:
            call = read_call(self._root, node)
            if call and call.kind.is_transposed:
                self._find_cropped(call)
                if node in converted and node not in self._sites:
                    self._find_unsupported(call)
            elif call:
                self._find_padded(call)
        vanishing = self._absorbed()
        for node in self._graph.nodes:
            pad = read_pad(self._root, node)
            if pad and pad.amounts and (node in self._why_not_folded or node not in vanishing):
                self._find_alone(pad)
        sites = [self._sites[node] for node in self._graph.nodes if node in self._sites]
        return replace(self._found, sites=sites, as_written=self._as_written())

    def _as_written(self) -> dict[fx.Node, Decision]:
        """Rows for the ops that are no site, and are padded all the same."""
        decisions = {}
        traced = self._recorded or PropagatedSizes(self._shapes)
        for node in self._graph.nodes:
            if call := read_call(self._root, node):
                if chomp := find_chomp(call, traced):
                    decisions[node] = chomp.decision()
                elif call.module is not None and (
                    decision := padding_mode_decision(site_name(node), call.module)
                ):
                    decisions[node] = decision
            if cat := read_cat(node, self._sizes, self._effects):
                # A site's decision covers the frames of a cache, but not a second pad.
                is_second = cat.unpadded is not None and cat.reader.node in self._sites
                decisions[node if is_second else cat.reader.node] = cat.decision()
        return {node: decision for node, decision in decisions.items() if node not in self._sites}

    def _sites_with_pads(self) -> list[PaddedSite]:
        return [site for site in self._sites.values() if isinstance(site, PaddedSite) and site.pads]

    def _absorbed(self) -> set[fx.Node]:
        """The pads and crops that nothing will read once the ops have taken them in."""
        pads = {pad.node for site in self._sites_with_pads() for pad in site.pads}
        served = self._crops | {site.node for site in self._sites_with_pads()}
        for node in reversed(self._graph.nodes):
            if node in pads:
                other_users = node.users.keys() - served - pads
                if not all(map(is_size_arithmetic, other_users)):
                    pads.remove(node)
        return pads | self._crops

    def _find_cropped(self, call: Call) -> None:
        if call.is_observed or call.node.target in self._shared or FIXED in call.node.meta:
            return
        if site := find_cropped(call, self._sizes, self._effects):
            self._sites[call.node] = site
            self._crops.update(site.crops)

    def _find_padded(self, call: Call) -> None:
        """Take in the longest run of pads that the op can."""
        windows = self._sizes.windows(call)
        pads: list[PadCall] = []
        while pad := read_pad(self._root, pads[-1].input if pads else call.input):
            if pad.node in self._crops:  # the transposed convolution before it has taken it in
                break
            pads.append(pad)
        while pads:
            try:
                if pads[-1].amounts:  # a run does not begin with an Identity
                    self._sites[call.node] = self._site(call, windows, pads)
                    return
            except (CannotFold, Unprovable) as why:
                self._why_not_folded[pads[-1].node] = str(why)
            pads.pop()

        computed = is_computed(call.per_axis("padding") or ())
        unresolved = computed or isinstance(call.arguments["padding"], str)
        try:
            if unresolved or self._every_op or self._needs_explicit_pad(call):
                self._sites[call.node] = self._site(call, windows, ())
        except (CannotFold, Unprovable) as why:
            if unresolved:
                self._refuse(call, _describe(call, (), computed), why)

    def _find_unsupported(self, call: Call) -> None:
        """Add a transposed conv whose padding the runtime does not take."""
        site = uncropped_site(call, self._sizes)
        if site and FIXED not in call.node.meta and self._forms.objection_to(site.op):
            self._sites[call.node] = site

    def _site(
        self, call: Call, known: tuple[Window, ...] | None, pads: Sequence[PadCall]
    ) -> PaddedSite:
        unpadded = pads[-1].input if pads else call.input
        tables = TableReader(self._shapes, self._recorded, unpadded)
        own = tables.of_op(call, known)
        if pads:
            self._check_movable(call, pads, own)
        path = call.node.target
        if path in self._shared and is_pinned(str(path), module_calls(self._graph)):
            raise CannotFold("a leaf of the graph may call the same module")
        # With an unknown kernel, treat every cell as read: then only equal pads are equal.
        windows = known or (Window(1, 1),) * call.rank
        table = PadTable.of_pairs([(0, 0)] * call.rank)
        for pad in reversed(pads):
            spatial = tables.of_pad(pad, windows).on_last(call.rank)
            if spatial is None:
                raise CannotFold("it pads the batch or the channels")
            table = _joined(table, spatial)
        op = padded_op(call.kind, windows, _joined(table, own))
        if own.mode != "constant" and not own.is_empty and not self._needs_explicit_pad(call):
            op = replace(op, fold="whole")
        if call.arguments.get("ceil_mode"):
            op = _with_ceil_mode_as_pad(op, own, known is not None)
        self._check_worthwhile(call, pads, op)

        computed = any(is_computed(pad.amounts) for pad in pads) or not own.is_constant
        was = _describe(call, pads, computed)
        # torch pads a copy for an uneven 'same', so the input was free to be overwritten.
        overwritten = self._effects.disturbs(unpadded, call.node, call.node)
        return PaddedSite(
            call,
            unpadded,
            op,
            was,
            tuple(pads),
            kernel_known=known is not None,
            needs_copy=overwritten,
        )

    def _check_movable(self, call: Call, pads: Sequence[PadCall], own: PadTable) -> None:
        if call.is_observed:
            raise CannotFold("a hook on the op relies on it")
        if call.node.target in self._shared:
            raise CannotFold("another call of the same module needs another padding")
        if own.mode != "constant" and not own.is_empty:
            raise CannotFold("the op pads in a mode of its own")
        if outputs_of(call) is None:
            raise CannotFold("the pool's indices count its cells")
        for pad in pads:
            if FIXED in pad.node.meta:
                raise CannotFold("it crosses the boundary of a module whose call is preserved")
            if any(user.op == "output" for user in pad.node.users):
                raise CannotFold("it is returned, so the op's gradient has to pass through it")
            if self._effects.changes_mode(pad.node, call.node):
                raise CannotFold("it runs in another grad or autocast mode than the op")
            for tensor in (pad.input, pad.node):
                if self._effects.disturbs(tensor, pad.node, call.node):
                    raise CannotFold("its input or its result may be changed in place")

    def _check_worthwhile(self, call: Call, pads: Sequence[PadCall], op: PaddedOp) -> None:
        """Raise if a pad has to stay that would be a second one, or one that a hook sees."""
        if make_plan(self._forms.restricted(op)).outer.is_empty:
            return
        if call.is_observed:
            raise CannotFold("a hook on it would see a padded input")
        path = {call.node, *(pad.node for pad in pads)}
        for pad in pads:
            for user in pad.node.users.keys() - path:
                if not is_size_arithmetic(user) and not read_call(self._root, user):
                    raise CannotFold("it has another user")

    def _needs_explicit_pad(self, call: Call) -> bool:
        """Whether a converted conv has a `padding_mode` that quantized convs reject."""
        is_converted = WAS in call.node.meta or isinstance(call.arguments["padding"], str)
        is_rejected = call.arguments.get("padding_mode") in ("replicate", "circular")
        return is_converted and is_rejected and not call.is_observed

    def _find_alone(self, pad: PadCall) -> None:
        reason = self._why_not_folded.get(pad.node) or obstacle_to_op(pad.node, self._shapes)
        tables = TableReader(self._shapes, self._recorded, pad.input)
        try:
            table = tables.of_pad(pad)
        except CannotFold as why:
            if reason:
                name, outcome = site_name(pad.node), Outcome.CONSTANT_PAD
                self._found.unresolved[pad.node] = Decision(
                    name, Subject.PAD, "pad", outcome, str(why)
                )
            return
        except Unprovable as why:
            if reason:
                self._note_untabled(pad.node, untabled(pad, self._shapes, why))
            return
        computed = is_computed(pad.amounts)
        needs_respelling = computed and (table.is_constant or not tables.is_portable(pad))
        if reason or computed:
            was = pad.node.meta.get(WAS, "computed pad" if computed else "pad")
            self._sites[pad.node] = LonePad(
                pad, pad.input, bare_pad(table), was, reason, needs_respelling
            )

    def _note_untabled(self, pad: fx.Node, verdict: Untabled) -> None:
        """Record a pad with no table, in the decision of any op that took its other axes."""
        sites = [site for site in self._sites_with_pads() if site.unpadded is pad]
        for site in sites:
            self._sites[site.node] = replace(site, untabled=verdict)
        if not sites:
            alone = Decision(site_name(pad), Subject.PAD, "pad", verdict.outcome)
            self._found.unresolved[pad] = verdict.noted_in(alone)
        if sites or verdict.is_expected:
            self._found.untabled.add(pad)

    def _refuse(self, call: Call, was: str, why: Exception) -> None:
        remedy = "Give the op integer padding, and write the rest as F.pad in front of it"
        refusal = Refusal(str(why), remedy, location_of(call.node))
        self._found.unresolved[call.node] = refused(site_name(call.node), call.type, was, refusal)


def _joined(first: PadTable, second: PadTable) -> PadTable:
    table = first.then(second)
    if table is None:
        raise CannotFold("it does not add up with the padding after it")
    return table


def _with_ceil_mode_as_pad(op: PaddedOp, own: PadTable, kernel_known: bool) -> PaddedOp:
    """The op with `ceil_mode`'s extra window as more padding on the right."""
    table = None
    if kernel_known and own.is_constant:
        table = without_ceil_mode(op, [axis.values[0][0] for axis in own.axes])
    if table is None:
        raise CannotFold("ceil_mode would treat its cells differently")
    return replace(op, table=table)


def _describe(call: Call, pads: Sequence[PadCall], computed: bool) -> str:
    parts = []
    if origins := [pad.node.meta[WAS] for pad in pads if WAS in pad.node.meta]:
        parts.append(origins[0])
    elif pads or computed:
        parts.append("computed pad" if computed else "pad")
    if isinstance(call.arguments["padding"], str):
        parts.append(repr(call.arguments["padding"]))
    return call.node.meta.get(WAS) or " + ".join(parts)
