"""Converting a tree of modules in place, children first.

A module is left alone, becomes a layer (`layers`), or gets a subclass (`converted`).
No choice changes what a child computes. `callers` says what other modules' code relies on.
"""

from __future__ import annotations

import types
from dataclasses import replace

import torch
from torch import fx, nn

from ..capture.arguments import NONE, TENSOR, Argument, Call, likely_calls, parameters_of
from ..capture.proof import Proof, Question
from ..capture.refusals import AlwaysFails, SkipsPad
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
    CALL_PATH,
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
from ..introspection.library import is_library
from ..introspection.user_code import forward_location, forward_of, user_class
from ..nn.arguments import extended
from ..nn.base import Padded, Replanned
from ..nn.hooks import wrapper_of
from ..nn.pad import Pad
from ..nn.planner import Planner
from ..options import in_eager_calls, in_graphs
from . import refusals
from .callers import Callers
from .conversion import Conversion, conversion_of
from .converted import install, uninstall
from .layers import adopt, become_layer, exports_at_any_size, op_of_string, suits_torch
from .programs import Program, program_of
from .proof_cache import ProofCache, outline_of
from .results import LayerOrigin, Results, decisions_of
from .scan import CodeScan, is_pad

_MOST_OTHER_CALLS = 8


class Converter:
    """Converts modules, and keeps the `results`.

    `for_tracing` leaves alone what torch.fx can trace, since the graph pass will fold that.
    With `by_keyword` the root keeps the names of its arguments, which a layer would not.
    """

    def __init__(
        self,
        root: nn.Module,
        uneven: str | None,
        for_tracing: bool = False,
        by_keyword: bool = False,
    ) -> None:
        self.results = Results()
        self.callers = Callers(root)
        self._uneven, self.is_for_tracing = uneven, for_tracing
        self._keeps_signature = root if by_keyword else None
        self._seen: set[nn.Module] = set()
        known = filter(None, map(conversion_of, root.modules()))
        self.proofs = next((conversion.proofs for conversion in known), None) or ProofCache()
        self._pad_returners: dict[nn.Module, bool] = {}  # see `PadReturners`
        self._returned: dict[nn.Module, list[Decision]] = {}  # on constant pads, if they matter

    def convert(self, module: nn.Module, path: str = "") -> None:
        with own_forwards(module.modules()):
            self._convert(module, path)
            self._give_one_class(module)

    def _convert(self, module: nn.Module, path: str) -> None:
        if module in self._seen or is_compiled(module):
            return
        self._seen.add(module)
        if isinstance(module, fx.GraphModule):
            self.results.graphs[path] = module
            return
        for name, child in list(module.named_children()):
            self._convert(child, f"{path}.{name}" if path else name)
        if vars(module).get("forward") == types.MethodType(type(module).forward, module):
            del module.forward  # accelerate leaves this behind when it removes a hook
        try:
            if is_layer(module):
                self._convert_layer(module)
            elif not self._convert_string(module):
                self._convert_code(module)
        except Unprovable as why:
            self.results.refused[module] = refusal_of(why).at(forward_location(module))

    def convert_leaf(self, module: nn.Module, path: str) -> None:
        """Convert a module that a graph calls. The graph pass deals with torch's own convs."""
        if not window_module(module):
            self.convert(module, path)

    def _convert_layer(self, layer: nn.Module) -> None:
        """Turn one of our own layers into torch's, where that can hold its padding."""
        assert isinstance(layer, Replanned)
        layer.replan()
        base, planner = layer_base(layer), planner_of(layer)
        if self.callers.need_class(layer) or self.callers.use_padding(layer):
            base = None
        if base and not exports_at_any_size(base):
            base = None
        if planner is None:
            if base and extended(layer.padding, len(vars(layer)["_flat_plan"].stride)) is None:
                become_torch(layer, base, {"padding": layer.padding})
            return
        padding = vars(layer).get("padding")
        was = repr(str(padding)) if isinstance(padding, str) else "layer"
        is_set = self._uneven not in (None, "pad")
        uneven = in_graphs(self._uneven) if is_set else planner.uneven
        self.results.layers[layer] = LayerOrigin(was, planner.op, uneven)
        planned = native_plan(layer, planner.op)
        if base and suits_torch(Planner(planner.op, uneven, planner.guard), planned):
            become_torch(layer, base, {"padding": planned.inner})
        elif is_set and isinstance(layer, Padded) and not isinstance(layer, Pad):
            layer.use(Planner(planner.op, uneven, planner.guard))
            if "uneven" in vars(layer):
                vars(layer)["uneven"] = uneven

    def _convert_string(self, conv: nn.Module) -> bool:
        """Convert a conv of torch's with a padding string. False if it is none, or has to stay."""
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
        self.results.layers[conv] = origin
        return True

    def _convert_code(self, module: nn.Module) -> None:
        """Prove the likely calls of a module that may pad, and see what is gained."""
        is_stock = is_library(user_class(module)) and vars(module).keys().isdisjoint(CALL_PATH)
        is_stock &= not conversion_of(module)
        if is_pad(module) or (is_stock and not (_has_string(module) or _is_sequential(module))):
            return
        if conversion_of(module) and wrapper_of(module):
            return  # the hook calls the converted `forward`
        scan, pad_returners = CodeScan(module), self._pad_returners
        gets_returned_pads = not pad_returners.keys().isdisjoint(scan.children)
        pads = scan.pads or any(map(pad_returners.get, scan.children))
        if not (pads or scan.calls_windows or scan.may_crop or scan.sets_padding):
            if (scan.joins_frames or scan.may_chomp) and not _obstacle(module):
                self._convert_cats(module, scan)
            if gets_returned_pads and scan.has_windows and not _obstacle(module):
                self._report_returned_pads(module, self.likely_proofs(module)[0])
            return
        if obstacle := _obstacle(module):
            self._give_up(module, obstacle, matters=_may_have_sites(scan))
            return
        proofs = self.likely_proofs(module)
        proof, usage = proofs[0], proofs[0].usage
        self._report_returned_pads(module, proof)
        self._report_wrapped_ops(module, proof)
        try:
            if proof.refusal:
                raise Refused(proof.refusal)
            if not self._become_layer(module, proof, scan):
                self._install(module, proofs, scan, pads)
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
        """Convert code that pads only with `cat` or a chomp. It traces, so no refusal matters."""
        proofs = self.likely_proofs(module)
        try:
            if proofs[0].refusal:
                raise Refused(proofs[0].refusal)
            if any(proof.usage.joined or proof.usage.chomped for proof in proofs):
                self._install(module, proofs, scan, pads=False)
        except Unprovable as why:
            self._keep_as_written(proofs[0], scan, _located(why, module, proofs[0]))

    def likely_proofs(self, module: nn.Module) -> list[Proof]:
        """Return the proof of the usual call, and those of other calls and modes that succeed."""
        forward = forward_of(module)
        assert isinstance(forward, types.FunctionType)
        returners = tuple(
            (path, self._pad_returners[part])
            for path, part in (module.named_modules() if self._pad_returners else ())
            if part in self._pad_returners
        )

        def prove(call: Call, is_exact: bool = False) -> Proof:
            return self.proofs.proof_of(module, Question(forward, call, is_exact, returners))

        usual, *others = likely_calls(forward)
        first = prove(usual)
        if first.refusal and first.may_need_exact_call:
            exact = prove(next(likely_calls(forward, _likely_tensor(module))), is_exact=True)
            # A trace has no real tensor to ask.
            if exact.graph and not (self.is_for_tracing and first.usage.asks_about_tensors):
                first = exact
        if first.refusal and not isinstance(first.refusal, AlwaysFails):
            return [first]
        found = [first, *map(prove, others[:_MOST_OTHER_CALLS])]
        found += filter(None, self.proofs.in_other_modes(module, first))
        return [proof for proof in found if proof.graph] or [first]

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
            self.results.kept[scan.module] = decisions

    def _give_up(self, module: nn.Module, refusal: Refusal, matters: bool) -> None:
        (self.results.refused if matters else self.results.passed_over)[module] = refusal

    def _report_returned_pads(self, module: nn.Module, proof: Proof) -> None:
        """Report each pad that a child returns, if it goes on to a convolution or pool."""
        for path in proof.usage.feeding_pad_returners:
            child = fetch(module, path)
            if child in self.results.passed_over:
                self.results.refused[child] = self.results.passed_over.pop(child)
            if child in self._returned:
                self.results.returned[child] = self._returned[child]

    def _report_wrapped_ops(self, module: nn.Module, proof: Proof) -> None:
        """Report each op that a hook stands in front of, so that no pad can go into it."""
        for path in () if proof.refusal else proof.usage.worth_inlining:
            child = fetch(module, path)
            is_op = issubclass(type(child), tuple(WINDOW_MODULES))
            if is_op and (wrapper := wrapper_of(child)):
                self.results.refused[child] = refusals.wrapped(wrapper)

    def _become_layer(self, module: nn.Module, proof: Proof, scan: CodeScan) -> bool:
        callers, forward = self.callers, proof.question.forward
        if conversion_of(module) or module is self._keeps_signature:
            return False
        if proof.question.call != ((TENSOR,), ()) or len(parameters_of(forward)) != 1:
            return False
        if hasattr(forward, "__wrapped__") or parameters_of(forward)[0].default is None:
            return False  # it takes more than a tensor
        if proof.config.inlined or proof.usage.reads_integers or proof.bounds:
            return False  # a layer would check none of these
        if is_library(plain_class(module)) or callers.need_class(module):
            return False
        if callers.use_padding(module) or callers.set_attributes(module):
            return False
        with_none = self.proofs.proof_of(module, replace(proof.question, call=((NONE,), ())))
        if with_none.graph or not self.proofs.is_same_in_other_modes(module, proof):
            return False
        assert proof.graph is not None
        was = type(module).__name__
        op = become_layer(module, proof.graph, in_eager_calls(self._uneven), scan.pads)
        if op is not None:
            self.results.layers[module] = LayerOrigin(was, op, in_graphs(self._uneven))
            self._forget_inlined_pads(module, proof)
        return op is not None

    def _install(self, module: nn.Module, proofs: list[Proof], scan: CodeScan, pads: bool) -> None:
        """Have a tracer's calls of the module proved, if that gains anything."""
        first, before = proofs[0], conversion_of(module)
        own_pads = pads or any(map(_has_cat_pads, proofs))
        conversion = Conversion(self._uneven, own_pads, self.proofs, first.question.pad_returners)
        if before:
            uneven = self._uneven or before.uneven
            conversion = replace(
                conversion, uneven=uneven, path=before.path, examples=before.examples
            )
        programs = [program_of(module, proof, conversion) for proof in proofs]
        if programs[0].refusal:
            raise Refused(programs[0].refusal)
        if not (before or any(self._is_needed(program, scan) for program in programs)):
            pads_matter = first.usage.feeds_window or first.usage.joined
            decisions = decisions_of(programs)
            kept = [each for each in decisions if pads_matter or each.subject is not Subject.PAD]
            self.results.kept[module] = kept
            return
        if self.callers.test_exact_class(module):
            raise Refused(refusals.EXACT_CLASS_TESTED)
        install(module, conversion)
        if first.usage.reads_own_class:
            with_subclass = self.proofs.proof_of(module, first.question)
            if outline_of(with_subclass) != outline_of(first):
                uninstall(module)
                raise Refused(refusals.READS_OWN_CLASS)
        self.results.programs[module] = programs
        self._forget_inlined_pads(module, first)

    def _is_needed(self, program: Program, scan: CodeScan) -> bool:
        proof = program.proof
        is_about_padding = scan.has_windows or proof.usage.has_padding
        is_about_padding |= proof.config.propagates_sizes
        if program.stops_tracers and (is_about_padding or not scan.children):
            return True
        has_string = _has_string(scan.module)  # torch's class would be a leaf, string and all
        is_leaf = has_string or (is_library(type(scan.module)) and not _is_sequential(scan.module))
        return program.gains and (is_leaf or not self.is_for_tracing)

    def _give_one_class(self, root: nn.Module) -> None:
        """Give the subclass to the other modules of each class too. FSDP looks for one class."""
        converted = {user_class(module) for module in self.results.programs}
        for module in root.modules():
            kind = plain_class(module)
            is_left = kind in converted and not is_library(kind) and "forward" not in vars(module)
            if is_left and not (self.callers.test_exact_class(module) or _names_a_class(module)):
                install(module, None)

    def _forget_inlined_pads(self, module: nn.Module, proof: Proof) -> None:
        """Drop the rows of the pad layers that a graph runs itself. Its own rows speak for them."""
        for path in proof.usage.pad_layers:
            self.results.layers.pop(fetch(module, path), None)


def _located(why: Unprovable, module: nn.Module, proof: Proof) -> Refusal:
    """Give a refusal with no line of its own that of the pad, or else that of `def forward`."""
    return refusal_of(why).at(proof.usage.pad_location or forward_location(module))


def _returned_pads(module: nn.Module, proof: Proof) -> list[Decision]:
    """Decide on the constant pads among the results. A computed one has its decision already."""
    assert proof.graph is not None
    decisions: list[Decision] = []
    for result in proof.graph.output_node().all_input_nodes:
        pad = read_pad(module, result)
        if pad and any(pad.amounts) and not is_computed(pad.amounts) and len(result.users) == 1:
            table = PadTable.of_amounts(pad.amounts, pad.mode, pad.fill)
            decision = on_pad("", "pad", table, "its op is outside the module that pads")
            decisions.append(replace(decision, bounds=proof.bounds))
    return decisions


def _has_cat_pads(proof: Proof) -> bool:
    return proof.graph is not None and any(node.meta.get(WAS) == CAT for node in proof.graph.nodes)


def _likely_tensor(module: nn.Module) -> Argument:
    """Guess a module's input from its weights: a batch for its convolutions."""
    like = next(module.parameters(), torch.empty(0))
    ranks = {op.rank + 2 for kind, op in WINDOW_MODULES.items() if _holds(module, kind)}
    return "tensor", ranks.pop() if len(ranks) == 1 else None, like.dtype, like.device, ()


def _holds(module: nn.Module, kind: type) -> bool:
    return any(isinstance(part, kind) for part in module.modules())


def _names_a_class(module: nn.Module) -> bool:
    """Whether its code may ask for its own class, which no proof has checked."""
    return not CodeScan(module).names.isdisjoint({"type", "__class__"})


def _has_string(module: nn.Module) -> bool:
    is_conv = isinstance(module, nn.modules.conv._ConvNd) and not isinstance(module, Padded)
    return is_conv and isinstance(module.padding, str)


def _is_sequential(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential)


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.parameters()))


def _obstacle(module: nn.Module) -> Refusal | None:
    """Return why no proof can be tried, if none can."""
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
    """Whether the scan suspects a site, in a module whose code could not be followed."""
    pads_an_op = scan.pads and scan.has_windows
    if hasattr(forward_of(scan.module), "__wrapped__"):  # a decorator leads the scan far afield
        pads_an_op = pads_an_op and scan.pads_beside_an_op
    suspect = pads_an_op or scan.spells_padding or scan.sets_padding
    return _has_string(scan.module) or (suspect and scan.is_complete)
