"""What a convolution or a pool costs in each mirror. The planner decides, so no op needs a rule."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from ..core.expr import Var, size_of
from ..core.mirror import mirrored, mirrored_crop
from ..core.orient import UPRIGHT, Frame, Mirroring
from ..core.plan import Outcome, make_plan
from ..core.specialize import Residue, guard_for
from ..graph.emitting.steps import Context, Step, plan_step
from ..graph.nodes.dialects import FIXED, Call
from ..graph.nodes.uses import outputs_of
from ..graph.site import CroppedSite, OpSite, PaddedSite
from .facts import Facts

# A mirror may not leave a site with a pad that is harder to export than the one it has.
_DIFFICULTY = {
    Outcome.SYMMETRIC: 0,
    Outcome.CEIL_MODE: 0,
    Outcome.CROP: 1,
    Outcome.CONSTANT_PAD: 1,
    Outcome.VARYING_PAD: 2,
}


class WindowCall:
    """Plans and prices one conv or pool in each mirror. `upright` is its step with no mirror.

    `site` is None where its padding is not known. For a transposed convolution it has all the
    crops behind the op, and not only those that the op could take in as it stands. With
    `keeps_padding`, it is mirrored only where that needs no other padding than it has upright.
    """

    def __init__(
        self,
        call: Call,
        site: OpSite | None,
        upright: Step | None,
        facts: Facts,
        context: Context,
        keeps_padding: bool,
    ) -> None:
        self.call, self.site, self.upright = call, site, upright
        self._facts, self._context, self._keeps_padding = facts, context, keeps_padding
        self.frame: Frame = tuple(range(-1, -1 - call.rank, -1))
        self.unpadded = site.unpadded if site else call.input
        self.pads = site.pads if isinstance(site, PaddedSite) else ()
        self.crops = site.crops if isinstance(site, CroppedSite) else ()
        self.results = self.crops[-1:] or outputs_of(call)
        self._planned = functools.cache(self._plan)
        # The geometry, and the input's sizes modulo the strides, where a program's guards fix them.
        self._windows = facts.recorded.windows(call) if facts.recorded else None
        self._remainders: dict[Var, int] = {}
        if facts.recorded and self._windows and not call.kind.is_transposed:
            self._remainders = facts.recorded.stride_remainders(self.unpadded, self._windows)

    @functools.cached_property
    def axes(self) -> Mirroring:
        """The axes on which the op may be mirrored at all."""
        is_fixed = any(
            FIXED in n.meta for n in (self.call.node, *self.crops, *(self.results or ()))
        )
        is_resized = self.call.arguments.get("output_size") is not None
        if self.call.is_observed or self.results is None or is_fixed or is_resized:
            return UPRIGHT
        lacks_kernel = isinstance(self.site, PaddedSite) and not self.site.kernel_known
        if self.site is None or lacks_kernel or self._keeps_padding:
            return self._symmetric_axes
        return frozenset(range(self.call.rank))

    @functools.cached_property
    def _symmetric_axes(self) -> Mirroring:
        """The axes on which a plain op is its own mirror image, given the mirrored kernel."""
        call = self.call
        if self.upright or self.crops or isinstance(call.arguments["padding"], str):
            return UPRIGHT
        if call.kind.is_transposed:
            extras = reversed(call.per_axis("output_padding") or ())
            return frozenset(axis for axis, extra in enumerate(extras) if extra == 0)
        return frozenset(axis for axis in range(call.rank) if self._ends_evenly(-1 - axis))

    def _ends_evenly(self, dim: int) -> bool:
        """Whether the last window ends just where the padding does."""
        strides, paddings = self.call.per_axis("stride"), self.call.per_axis("padding")
        if strides and strides[dim] == 1:
            return True
        remainder = self._remainders.get(size_of(None, dim))
        if remainder is None or not (paddings and self._windows):
            return False
        window, padding = self._windows[dim], paddings[dim]
        if type(padding) is not int:
            return False
        return (remainder + 2 * padding - window.extent) % window.stride == 0

    def step(self, mirroring: Mirroring) -> Step | None:
        """The op's step under a mirroring; None if it stays as it is written."""
        return self.upright if mirroring <= self._symmetric_axes else self._planned(mirroring)

    def price(self, mirroring: Mirroring) -> int | None:
        """What the op's pad or crop costs under a mirroring; None if it cannot run so."""
        if not mirroring <= self._symmetric_axes:
            step = self._planned(mirroring)
            if step is None or (self.crops and step.plan.crops):
                return None
            before = self.upright.plan.outcome if self.upright else Outcome.SYMMETRIC
            if _DIFFICULTY[step.plan.outcome] > _DIFFICULTY[before]:
                return None
        return self._price_of(self.step(mirroring), self.copied_cells(mirroring))

    def _price_of(self, step: Step | None, cells: int) -> int:
        prices = self._context.forms.prices
        copy = cells and cells + 1  # a pad also adds cells, so it loses a tie with a flip
        if step and (step.guard or not step.plan.outer.is_constant):
            return prices.varying_pad + copy
        return prices.constant_pad + copy if copy and prices.constant_pad is not None else 0

    def copied_cells(self, mirroring: Mirroring) -> int:
        if self.site and self.crops and not mirroring:
            return self._facts.cells(self.crops[-1]) if make_plan(self.site.op).crops else 0
        step = self.step(mirroring)
        if step and step.plan.crops:
            return self._facts.cells(self.call.node)
        return self._facts.cells(self.unpadded) if step and not step.plan.outer.is_empty else 0

    def best_mirroring(self) -> Mirroring:
        """The fewest axes that bring its price lowest."""
        best, lowest = UPRIGHT, self.price(UPRIGHT) or 0
        for mirroring in _subsets(self.axes):
            if lowest == 0:
                break
            price = self.price(mirroring)
            if price is not None and price < lowest:
                best, lowest = mirroring, price
        return best

    def why_upright(self) -> str:
        if not self.axes:
            return "the op has to run as it is"
        if not self.best_mirroring():
            return "its mirror image needs a pad too"
        return "the flips around it would cost more than its pad"

    def _plan(self, mirroring: Mirroring) -> Step | None:
        dims = [-1 - axis for axis in mirroring]
        if isinstance(self.site, PaddedSite):
            return self._plan_padded(self.site, dims)
        if self.site and (op := mirrored_crop(self.site.op, dims)):
            return self._plan_anew(replace(self.site, op=op))
        return None

    def _plan_anew(self, site: OpSite) -> Step:
        return replace(plan_step(site, self._facts.shapes, self._context), settled=False)

    def _plan_padded(self, site: PaddedSite, dims: list[int]) -> Step | None:
        known = dict(self._remainders)
        declared: tuple[Residue, ...] = ()
        op = mirrored(site.op, dims, known)
        if op is None:  # it may have a mirror image at the remainders of `specialize_for`
            declared = self._declared(site, dims)
            known |= {residue.size: residue.remainder for residue in declared}
            op = mirrored(site.op, dims, known)
        if op is None:
            return None
        step = self._plan_anew(replace(site, op=op, was=site.was or "padding"))
        residues = tuple(dict.fromkeys((*declared, *(step.guard.residues if step.guard else ()))))
        guard = guard_for(step.decision.name, residues)
        under_guards = step.decision.under_guards or bool(known)
        return replace(
            step, decision=replace(step.decision, guard=guard, under_guards=under_guards)
        )

    def _declared(self, site: PaddedSite, dims: list[int]) -> tuple[Residue, ...]:
        residues = []
        for dim in sorted(dims):
            stride = site.op.windows[dim].stride
            met = {example(self.unpadded)[dim] % stride for example in self._context.examples}
            if stride > 1 and len(met) == 1:
                residues.append(Residue(size_of(None, dim), stride, met.pop()))
        return tuple(residues)


def _subsets(axes: Mirroring) -> Iterator[Mirroring]:
    """Each non-empty subset of the axes, the smallest first."""
    for count in range(1, len(axes) + 1):
        yield from map(frozenset, itertools.combinations(sorted(axes), count))
