"""What the user's code does with one guess of its children's padding, beside the stored code."""

from __future__ import annotations

import builtins
import math
import operator
import types
from collections.abc import Container

from torch import fx, nn

from ..copying.copies import lenient_copy
from ..core.ops import PaddedOp
from ..core.plan import same_windows
from ..core.refusal import Refusal
from ..core.sizes import Unprovable
from ..core.specialize import RemainderGuard
from ..graph.finding.find import find
from ..graph.nodes.dialects import fetch, module_calls, op_name, read_pad
from ..graph.nodes.leaves import family, planner_of
from ..graph.site import Site, crops_of
from ..introspection.library import is_library
from ..introspection.user_code import forward_of
from ..modules.convert import Converter
from ..modules.refusals import NOT_A_METHOD
from ..nn.hooks import carry_observers
from ..nn.pad import Pad
from .outline import is_helper

# What a conversion adds or removes, or what two releases may spell differently.
_PADDING_WORDS = ("conv", "pool", "pad", "narrow", "size", "dim", "sym_", "div", "_assert")
_ARITHMETIC = frozenset([*dir(operator), *dir(math), *dir(builtins)])


def copy_for_proof(module: nn.Module, outline: fx.Graph) -> nn.Module:
    """A copy to prove, which shows a proof of today just what format 1 saw."""
    copy = lenient_copy(module)
    for part in copy.modules():
        carry_observers(nn.Identity(), part)  # drops them: a hook would keep a pad from its op
    for path in module_calls(outline):
        child = fetch(copy, path)
        if family(child) is None:
            # Format 1 never followed a call into a child, and no proof inlines one that is hooked.
            child.register_forward_hook(lambda *_: None)
    return copy


class Trial:
    """`guessed` has the paths of the children that are not as they were stored."""

    def __init__(self, module: nn.Module, guessed: Container[object]) -> None:
        self.module = module
        self._graphs: list[fx.Graph] = []
        self.refusal: Refusal | None = NOT_A_METHOD
        forward = forward_of(module)
        if isinstance(forward, types.FunctionType):
            proofs = Converter(module, None).likely_proofs(module)
            self._graphs = [proof.graph for proof in proofs if proof.graph]
            self.refusal = proofs[0].refusal
        found = [find(module, graph, every_op=True) for graph in self._graphs]
        self.sites = {site.node: site for findings in found for site in findings.sites}
        self.folded_crops = {
            crop
            for node, site in self.sites.items()
            if node.op != "call_module" or node.target in guessed
            for crop in crops_of(site)
        }

    def calls(self, path: str) -> list[fx.Node]:
        return [call for graph in self._graphs for call in module_calls(graph).get(path, ())]

    def check_same_work(self, stored: nn.Module, outline: fx.Graph) -> None:
        """Raise if the stored code was not written from this code.

        Format 1 did not store a `forward` that was set on the instance, nor say that there was one.
        """
        if is_library(type(stored)) and not isinstance(vars(stored).get("padding"), str):
            raise Unprovable("its forward was set on the instance, and was not stored")
        if self.refusal:
            return
        in_code = {name for graph in self._graphs for name in _other_ops(graph)}
        differences = sorted(_other_ops(outline) ^ in_code)
        for path in filter(is_helper, module_calls(outline)):
            helper = fetch(stored, path)
            planner = planner_of(helper)
            if planner and not isinstance(helper, Pad):
                sites = self.sites.values()
                if not any(has_windows_of(planner.op, planner.guard, site) for site in sites):
                    differences.append("its padding")
        if differences:
            raise Unprovable(
                f"its class differs from the code that was converted, in {differences[0]}. The "
                "class has changed, or the forward was set on the instance and was not stored"
            )


def _other_ops(graph: fx.Graph) -> set[str]:
    """The functions and methods in a graph that have nothing to do with padding."""
    names = {op_name(node) for node in graph.nodes} - _ARITHMETIC - {""}
    return {name for name in names if not any(word in name for word in _PADDING_WORDS)}


def has_windows_of(op: PaddedOp, guard: RemainderGuard | None, site: Site) -> bool:
    """Whether the site computes what a stored layer does, at the sizes that the layer takes."""
    ours, theirs = op.table, site.op.table
    if (op.kind, op.windows) != (site.op.kind, site.op.windows):
        return False
    fills_alike = ours.is_empty or (ours.mode, ours.fill) == (theirs.mode, theirs.fill)
    return fills_alike and same_windows(op, theirs, guard.sizes if guard else None)


def border_steps(
    module: nn.Module, call: fx.Node, crops: bool, ends: Container[fx.Node] = ()
) -> int:
    """How many pads stand right before a call, or with `crops`, how many crops right after it."""
    if crops:
        after = [user for user in call.users if _is_crop(module, user, call)]
        return sum(1 + border_steps(module, crop, crops) for crop in after)
    before = next(iter(call.all_input_nodes), None)
    if before is None or before in ends:
        return 0
    if pad := read_pad(module, before):
        return any(pad.amounts) + border_steps(module, before, crops, ends)
    is_layer = before.op == "call_module" and isinstance(fetch(module, before.target), Pad)
    return 1 + border_steps(module, before, crops, ends) if is_layer else 0


def _is_crop(module: nn.Module, node: fx.Node, tensor: fx.Node) -> bool:
    if pad := read_pad(module, node):
        return any(isinstance(side, int) and side < 0 for side in pad.amounts)
    return op_name(node) in ("getitem", "narrow", "slice") and node.all_input_nodes[0] is tensor
