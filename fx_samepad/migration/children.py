"""Giving a module's children the padding that they had before format 1 moved its pads into them.

A file has only the sum of the parent's pad and the child's own padding. So each child is tried as
it was stored, and then with each smaller padding, until the user's code is proved to put the same
windows over its input as the stored code did.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence

from torch import fx, nn

from ..core.geometry import PadTable
from ..core.ops import padded_op
from ..core.sizes import Unprovable
from ..graph.nodes.dialects import fetch, module_calls
from ..graph.nodes.leaves import (
    WINDOW_MODULES,
    Settings,
    become_torch,
    layer_base,
    own_copy,
    planner_of,
    torch_class,
    window_module,
)
from ..graph.site import Site, crops_of, pads_of
from ..introspection.references import walk
from ..nn.arguments import integers
from ..nn.base import Padded
from .outline import is_helper
from .trial import Trial, border_steps, copy_for_proof, has_windows_of

# Two stored parents may share a child, and their pad is to be taken out of it only once.
_RESTORED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def restore_children(module: nn.Module, outline: fx.Graph) -> None:
    children = [
        _Child(module, path, calls)
        for path, calls in module_calls(outline).items()
        if not is_helper(path) and _may_hold_a_pad(fetch(module, path))
    ]
    _search(module, outline, children).check_same_work(module, outline)
    for child in children:
        if child.guess is not None:
            child.apply_guess(_own_child(module, child.path))


def _may_hold_a_pad(child: nn.Module) -> bool:
    is_ours = isinstance(child, Padded) and layer_base(child) and planner_of(child)
    return bool(window_module(child) or is_ours) and child not in _RESTORED


def _search(module: nn.Module, outline: fx.Graph, children: list[_Child]) -> Trial:
    """Leaves each child at the guess that fits, and returns the trial that showed it."""
    while True:
        copy = copy_for_proof(module, outline)
        for child in children:
            child.apply_guess(fetch(copy, child.path))
        trial = Trial(copy, {child.path for child in children if child.guess is not None})
        misfits = [child for child in children if not child.fits(trial)]
        if not misfits:
            return trial
        # These go first, since they can spoil the trial for the others: the user's code may fail
        # on a padding string, and a crop behind a transposed conv may stand before another child.
        first = [c for c in misfits if (c.has_string if trial.refusal else c.crops)]
        for child in first or misfits:
            if not child.guess_again():
                changed = "the class or the child has changed since the conversion"
                cause = trial.refusal.cause if trial.refusal else changed
                raise Unprovable(f"the padding of its child {child.path} is not known ({cause})")


def _own_child(module: nn.Module, path: str) -> nn.Module:
    """The child to edit. A traced graph in the same file may call it and rely on its padding.

    So it is replaced by a copy, unless the module also refers to it in some other place.
    """
    child = fetch(module, path)
    holders = [held for _, held in walk([module]) if any(part is child for part in held)]
    if len(holders) == 1:
        child = own_copy(child)
        module.set_submodule(path, child)
    _RESTORED.add(child)
    return child


class _Child:
    """A conv or pool that the stored code calls. A `guess` of None leaves it as it was stored."""

    def __init__(self, module: nn.Module, path: str, calls: list[fx.Node]) -> None:
        self.path, self._stored = path, fetch(module, path)
        self._layer = next(
            layer for base, layer in WINDOW_MODULES.items() if isinstance(self._stored, base)
        )
        self.crops = self._layer.kind.is_transposed
        self._steps_left = {border_steps(module, call, self.crops) for call in calls}
        self.guess: Settings | None = None
        self._guesses = self._smaller_paddings()

    @property
    def has_string(self) -> bool:
        return self.guess is None and planner_of(self._stored) is not None

    def guess_again(self) -> bool:
        self.guess = next(self._guesses, None)
        return self.guess is not None

    def apply_guess(self, child: nn.Module) -> None:
        if self.guess is not None:
            become_torch(child, torch_class(*self._layer), self.guess)

    def fits(self, trial: Trial) -> bool:
        """Whether the user's code, with this guess, pads as the stored code did."""
        calls = trial.calls(self.path)
        if not calls:
            return self.guess is None and not self.crops and self._is_unpadded()
        for call in calls:
            steps = border_steps(trial.module, call, self.crops, trial.folded_crops)
            if self.guess is not None:
                site = trial.sites.get(call)
                if site is None or not self._pads_as(site):
                    return False
                steps -= len(crops_of(site)) + sum(any(pad.amounts) for pad in pads_of(site))
            if steps not in self._steps_left:
                return False
        return True

    def _is_unpadded(self) -> bool:
        return not self.has_string and (self._stored.padding == "valid" or self._table().is_empty)

    def _pads_as(self, site: Site) -> bool:
        if planner := planner_of(self._stored):
            return has_windows_of(planner.op, planner.guard, site)
        if self.crops:
            return site.op.table == self._table()
        return has_windows_of(padded_op(site.op.kind, site.op.windows, self._table()), None, site)

    def _table(self) -> PadTable:
        """All that the stored child pads. For a transposed conv, all that it crops."""
        if planner := planner_of(self._stored):
            return planner.op.table
        state, (kind, rank) = vars(self._stored), self._layer
        padding = integers(state["padding"], rank, "padding")
        given_back = integers(state.get("output_padding", 0), rank, "output_padding")
        pairs = [(side, side - back) for side, back in zip(padding, given_back, strict=True)]
        return PadTable.of_pairs(pairs, fill=kind.fill)

    def _smaller_paddings(self) -> Iterator[Settings]:
        """The likeliest first: no padding, then the same on each axis."""
        state, rank = vars(self._stored), self._layer.rank
        if window_module(self._stored) and isinstance(state["padding"], str):
            return  # format 1 left no string on a child that it changed
        limits = [max(axis.values[0][0], 0) for axis in self._table().axes]
        choices: dict[str, Sequence[object]] = {"padding": _up_to(limits)}
        if self.crops:
            strides = integers(state["stride"], rank, "stride")
            choices["output_padding"] = _up_to([stride - 1 for stride in strides])
        if "ceil_mode" in state:
            choices["ceil_mode"] = [False, True]
        for values in itertools.product(*choices.values()):
            yield dict(zip(choices, values, strict=True))


def _up_to(limits: list[int]) -> list[tuple[int, ...]]:
    every = itertools.product(*(range(limit + 1) for limit in limits))
    return sorted(every, key=lambda amounts: len(set(amounts)))
