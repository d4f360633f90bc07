"""Converting a tree of modules in place, children first.

A module is left alone, becomes a layer (`layers`), or gets a generated `forward` (`generated`).
Each choice looks at that module only, and none changes what a child computes.
"""

from __future__ import annotations

import types
from dataclasses import replace

from torch import fx, nn

from ..capture.introspection.library import is_library
from ..capture.introspection.user_code import forward_location, forward_of
from ..capture.paths.arguments import ArgumentKind
from ..capture.proof import Proof
from ..capture.refusals import SkipsPad
from ..chunks.module import own_forwards
from ..copying.copies import is_compiled
from ..core.decision import Decision, Subject, on_pad
from ..core.geometry import PadTable
from ..core.kinds import Kind, OpType
from ..core.plan import Outcome
from ..core.refusal import Refusal, Refused, refusal_of
from ..core.sizes import Unprovable
from ..graph.finding.cats import CAT
from ..graph.finding.tables import is_computed
from ..graph.nodes.dialects import WAS, fetch, read_pad
from ..graph.nodes.leaves import (
    WINDOW_MODULES,
    become_torch,
    configure,
    is_layer,
    layer_base,
    native_plan,
    plain_class,
    planner_of,
    window_module,
)
from ..nn.arguments import extended
from ..nn.base import Padded, Replanned
from ..nn.hooks import wrapper_of
from ..nn.pad import Pad
from ..nn.planner import Planner
from ..options import in_eager_calls, in_graphs
from . import refusals
from .callers import Callers
from .changes import Changes, LayerOrigin
from .generated import (
    Conversion,
    Recipe,
    conversion_of,
    generate_class,
    install,
    plan_conversion,
    uninstall,
)
from .layers import adopt, become_layer, op_of_string, suits_torch
from .proof_cache import ProofCache
from .scan import CodeScan, is_pad


class Converter:
    """`for_tracing` leaves alone what torch.fx can trace, since the graph pass will fold that.

    With `by_keyword` the root keeps the names of its arguments, which a layer would not.
    """

    def __init__(
        self,
        root: nn.Module,
        uneven: str | None,
        for_tracing: bool = False,
        by_keyword: bool = False,
    ) -> None:
        self.changes = Changes()
        self.callers = Callers(root)
        self._uneven, self._for_tracing = uneven, for_tracing
        self._keeps_signature = root if by_keyword else None
        self._seen: set[nn.Module] = set()
        self._proofs = ProofCache()
        self._returned: dict[nn.Module, list[Decision]] = {}  # on constant pads, if they matter
        self._planned: dict[tuple[int, bool], tuple[Conversion, type[nn.Module] | None]] = {}

    def convert(self, module: nn.Module, path: str = "") -> None:
        with own_forwards(module.modules()):
            self._convert(module, path)

    def _convert(self, module: nn.Module, path: str) -> None:
        if module in self._seen or is_compiled(module):
            return
        self._seen.add(module)
        if isinstance(module, fx.GraphModule):
            self.changes.graphs[path] = module
            return
        for name, child in list(module.named_children()):
            self._convert(child, f"{path}.{name}" if path else name)
        if vars(module).get("forward") == types.MethodType(type(module).forward, module):
            del module.forward  # accelerate leaves this behind when it removes a hook
        try:
            if is_layer(module):
                self._convert_layer(module)
            elif not self._convert_string(module) and not self._keep_converted(module):
                self._convert_code(module)
        except Unprovable as why:
            self.changes.refused[module] = refusal_of(why).at(forward_location(module))

    def convert_leaf(self, module: nn.Module, path: str) -> None:
        """A module that a graph calls. The graph pass deals with torch's own convolutions."""
        if not window_module(module):
            self.convert(module, path)

    def _convert_layer(self, layer: nn.Module) -> None:
        """One of our own layers becomes torch's where that can hold its padding."""
        assert isinstance(layer, Replanned)
        layer.replan()
        base, planner = layer_base(layer), planner_of(layer)
        if self.callers.need_class(layer) or self.callers.use_padding(layer):
            base = None
        if base is nn.MaxPool1d:  # torch's own fixes the length of its input in export
            base = None
        if planner is None:
            if base and extended(layer.padding, len(vars(layer)["_flat_plan"].stride)) is None:
                become_torch(layer, base, {"padding": layer.padding})
            return
        padding = vars(layer).get("padding")
        was = repr(str(padding)) if isinstance(padding, str) else "layer"
        is_set = self._uneven not in (None, "pad")
        uneven = in_graphs(self._uneven) if is_set else planner.uneven
        self.changes.layers[layer] = LayerOrigin(was, planner.op, uneven)
        planned = native_plan(layer, planner.op)
        if base and suits_torch(Planner(planner.op, uneven, planner.guard), planned):
            become_torch(layer, base, {"padding": planned.inner})
        elif is_set and isinstance(layer, Padded) and not isinstance(layer, Pad):
            layer.use(Planner(planner.op, uneven, planner.guard))
            if "uneven" in vars(layer):
                vars(layer)["uneven"] = uneven

    def _convert_string(self, conv: nn.Module) -> bool:
        """One of torch's convolutions with a padding string. False if it is not, or has to stay."""
        if not _has_string(conv) or not window_module(conv):
            return False
        assert isinstance(conv, nn.modules.conv._ConvNd)
        origin = LayerOrigin(repr(conv.padding), op_of_string(conv), in_graphs(self._uneven))
        if self.callers.use_padding(conv):
            return False
        planned = native_plan(conv, origin.op)
        if not self.callers.need_class(conv) and not _is_lazy(conv):
            # torch pads a symmetric string inside the conv already, so there is no plan to choose.
            uneven = "pad" if planned.outer.is_empty else in_eager_calls(self._uneven)
            adopt(conv, Planner(origin.op, uneven))
        elif planned.outer.is_empty:
            configure(conv, {"padding": planned.inner})
        else:
            return False
        self.changes.layers[conv] = origin
        return True

    def _keep_converted(self, module: nn.Module) -> bool:
        """A module that was edited since its conversion is proved anew, from the user's class."""
        conversion = conversion_of(module)
        if conversion is None:
            return False
        if wrapper_of(module):  # it calls the generated `forward`, whose guards still apply
            return True
        if "forward" in vars(module):
            raise Refused(refusals.REPLACED_FORWARD)
        if not conversion.proof.holds(module):
            uninstall(module, conversion.recipe)
            return False
        if self._uneven not in (None, conversion.recipe.uneven):
            recipe = replace(conversion.recipe, uneven=self._uneven)
            install(module, generate_class(plan_conversion(module, conversion.proof, recipe)))
        self._forget_inlined_pads(module, conversion.proof)
        return True

    def _convert_code(self, module: nn.Module) -> None:
        is_stock = is_library(plain_class(module)) and "forward" not in vars(module)
        if is_pad(module) or (is_stock and not (_has_string(module) or _is_sequential(module))):
            return
        scan = CodeScan(module)
        pad_returners = self._proofs.pad_returners
        gets_returned_pads = not pad_returners.keys().isdisjoint(scan.children)
        pads = scan.pads or any(map(pad_returners.get, scan.children))
        if not (pads or scan.calls_windows or scan.may_crop or scan.sets_padding):
            if (scan.joins_frames or scan.may_chomp) and not _obstacle(module):
                self._convert_cats(module, scan)
            if gets_returned_pads and scan.has_windows and not _obstacle(module):
                self._report_returned_pads(module, self._proofs.of(module))
            return
        if obstacle := _obstacle(module):
            self._give_up(module, obstacle, matters=_may_have_sites(scan))
            return
        proof = self._proofs.of(module)
        self._report_returned_pads(module, proof)
        self._report_wrapped_ops(module, proof)
        usage = proof.usage
        try:
            if proof.refusal:
                raise Refused(proof.refusal)
            if not self._become_layer(module, proof, scan):
                self._generate(module, proof, scan, pads or _has_cat_pads(proof))
                if returned := _returned_pads(module, proof):
                    self._returned[module] = returned
                    pad_returners[module] = False
                elif usage.returns_pad and any(map(pad_returners.get, scan.children)):
                    pad_returners[module] = not conversion_of(module)
        except Unprovable as why:
            refusal = _located(why, module, proof)
            matters = usage.feeds_window or (usage.missed_code and _may_have_sites(scan))
            self._give_up(module, refusal, matters or _has_string(module))
            self._keep_as_written(proof, scan, refusal)
            if usage.returns_pad and not matters:
                pad_returners[module] = isinstance(refusal, SkipsPad)

    def _convert_cats(self, module: nn.Module, scan: CodeScan) -> None:
        """Code that pads only with `cat` or a chomp traces and exports, so no refusal matters."""
        proof = self._proofs.of(module)
        try:
            if proof.refusal:
                raise Refused(proof.refusal)
            if proof.usage.joined or proof.usage.chomped:
                self._generate(module, proof, scan, _has_cat_pads(proof))
        except Unprovable as why:
            self._keep_as_written(proof, scan, _located(why, module, proof))

    def _keep_as_written(self, proof: Proof, scan: CodeScan, why: Refusal) -> None:
        usage = proof.usage
        decisions = usage.decisions_without_proof(why)
        if usage.missed_code and not decisions:
            reason = (
                f"its padding adds outputs, and code that may trim them was not followed: {why}"
            )
            for path, conv in scan.module.named_children():
                if conv in scan.likely_chomped:
                    op = OpType(Kind.CONV, len(vars(conv)["stride"]))
                    decisions.append(Decision(path, op, "output crop", Outcome.CROP, reason))
        if decisions:
            self.changes.kept[scan.module] = decisions

    def _give_up(self, module: nn.Module, refusal: Refusal, matters: bool) -> None:
        (self.changes.refused if matters else self.changes.passed_over)[module] = refusal

    def _report_returned_pads(self, module: nn.Module, proof: Proof) -> None:
        """A pad that a child returns matters after all if it goes on to a convolution or pool."""
        for path in proof.usage.feeding_pad_returners:
            child = fetch(module, path)
            if child in self.changes.passed_over:
                self.changes.refused[child] = self.changes.passed_over.pop(child)
            if child in self._returned:
                self.changes.returned[child] = self._returned[child]

    def _report_wrapped_ops(self, module: nn.Module, proof: Proof) -> None:
        """A pad cannot go into an op that a hook stands in front of."""
        for path in () if proof.refusal else proof.usage.worth_inlining:
            child = fetch(module, path)
            is_op = issubclass(type(child), tuple(WINDOW_MODULES))
            if is_op and (wrapper := wrapper_of(child)):
                self.changes.refused[child] = refusals.wrapped(wrapper)

    def _become_layer(self, module: nn.Module, proof: Proof, scan: CodeScan) -> bool:
        (first, *_), callers = proof.proved, self.callers
        takes_one_tensor = [argument.kind for argument in first.call_kind] == [ArgumentKind.TENSOR]
        if len(proof.graphs) > 1 or not (takes_one_tensor and proof.covers_all):
            return False
        if proof.config.inlined or proof.usage.reads_integers:  # a layer would check neither
            return False
        if is_library(plain_class(module)) or callers.need_class(module):
            return False
        if callers.use_padding(module) or callers.set_attributes(module):
            return False
        if module is self._keeps_signature:
            return False
        was = type(module).__name__
        op = become_layer(module, proof.graphs[0], in_eager_calls(self._uneven), scan.pads)
        if op is not None:
            self.changes.layers[module] = LayerOrigin(was, op, in_graphs(self._uneven))
            self._forget_inlined_pads(module, proof)
        return op is not None

    def _generate(self, module: nn.Module, proof: Proof, scan: CodeScan, pads: bool) -> None:
        key = id(proof), pads
        if key not in self._planned or self._planned[key][0].proof is not proof:
            own_forward = proof.forward if "forward" in vars(module) else None
            recipe = Recipe(plain_class(module), self._uneven, pads, own_forward)
            conversion = plan_conversion(module, proof, recipe)
            is_needed = self._is_needed(conversion, scan)
            self._planned[key] = conversion, generate_class(conversion) if is_needed else None
        conversion, generated = self._planned[key]
        if generated is None:
            pads_matter = proof.usage.feeds_window or proof.usage.joined
            self.changes.kept[module] = [
                each
                for each in conversion.decisions
                if pads_matter or each.subject is not Subject.PAD
            ]
            return
        if self.callers.test_exact_class(module):
            raise Refused(refusals.EXACT_CLASS_TESTED)
        install(module, generated)
        if not proof.holds(module):
            uninstall(module, conversion.recipe)
            raise Refused(refusals.READS_OWN_CLASS)
        self._forget_inlined_pads(module, proof)

    def _is_needed(self, conversion: Conversion, scan: CodeScan) -> bool:
        usage = conversion.proof.usage
        is_about_padding = scan.has_windows or usage.has_padding
        is_about_padding |= conversion.proof.config.propagates_sizes
        if conversion.hides_from_tracing and (is_about_padding or not scan.children):
            return True
        has_string = _has_string(scan.module)  # torch's class would be a leaf, string and all
        return conversion.gains and (has_string or not self._for_tracing)

    def _forget_inlined_pads(self, module: nn.Module, proof: Proof) -> None:
        """The module's own decisions speak for the pad layers that it no longer calls."""
        for path in proof.usage.pad_layers:
            self.changes.layers.pop(fetch(module, path), None)


def _located(why: Unprovable, module: nn.Module, proof: Proof) -> Refusal:
    """A refusal with no line of its own gets that of the pad, or else that of `def forward`."""
    return refusal_of(why).at(proof.usage.pad_location or forward_location(module))


def _returned_pads(module: nn.Module, proof: Proof) -> list[Decision]:
    """On the constant pads among the results. A computed one has its decision already."""
    decisions: list[Decision] = []
    for result in proof.graphs[0].output_node().all_input_nodes:
        pad = read_pad(module, result)
        if pad and any(pad.amounts) and not is_computed(pad.amounts) and len(result.users) == 1:
            table = PadTable.of_amounts(pad.amounts, pad.mode, pad.fill)
            decision = on_pad("", "pad", table, "its op is outside the module that pads")
            decisions.append(replace(decision, bounds=proof.proved[0].bounds))
    return decisions


def _has_cat_pads(proof: Proof) -> bool:
    return any(node.meta.get(WAS) == CAT for graph in proof.graphs for node in graph.nodes)


def _has_string(module: nn.Module) -> bool:
    is_conv = isinstance(module, nn.modules.conv._ConvNd) and not isinstance(module, Padded)
    return is_conv and isinstance(module.padding, str)


def _is_sequential(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential)


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.parameters()))


def _obstacle(module: nn.Module) -> Refusal | None:
    """Why no proof can be tried, if none can."""
    if wrapper := wrapper_of(module):
        return refusals.wrapped(wrapper)  # with no line, since the user's code is not at fault
    location = forward_location(module)
    if not isinstance(forward_of(module), types.FunctionType):
        return refusals.NOT_A_METHOD.at(location)
    if "forward" in vars(module) and not isinstance(module.forward, types.MethodType):
        return refusals.REPLACED_FORWARD.at(location)
    if _is_lazy(module):
        return refusals.LAZY_PARAMETERS.at(location)
    return None


def _may_have_sites(scan: CodeScan) -> bool:
    """What the scan says, for a module whose code could not be followed."""
    pads_an_op = scan.pads and scan.has_windows
    if hasattr(forward_of(scan.module), "__wrapped__"):  # a decorator leads the scan far afield
        pads_an_op = pads_an_op and scan.pads_beside_an_op
    suspect = pads_an_op or scan.spells_padding or scan.sets_padding
    return _has_string(scan.module) or (suspect and scan.is_complete)
