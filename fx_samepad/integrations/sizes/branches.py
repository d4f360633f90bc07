"""Dropping the guard of a branch on a size where one side is right for both.

    if y.size(-1) > n:      ->      y = y[..., :n]
        y = y[..., :n]

Export keeps the example's side of such a branch, and rejects all sizes on the other. So the model
is captured on each path through its branches. A capture that is proved to stand for the others
needs none of those guards.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
from torch.export import ExportedProgram

from ...core.sizes import Unprovable
from ...graph.finding.tables import is_computed
from ...graph.nodes.dialects import read_pad
from .cases import follows, is_provable, regions_by_truth, truth_in
from .declared import Origin
from .guards import Condition, SizeGuards, evaluating_guards_with
from .limits import excluded_sizes
from .same_results import same_results
from .trials import takes

_MOST_BRANCHES = 6
_MOST_PATHS = 12  # since each costs a capture

Path = tuple[bool, ...]  # for each branch, whether it goes the example's way


def without_needless_guards(
    program: ExportedProgram,
    origin: Origin,
    capture: Callable[[Any], ExportedProgram],
    only_own: bool,
) -> ExportedProgram:
    """The program, or a capture with fewer guards that is proved right wherever those hold.

    `capture` made the program, without the limits of its Dims. With `only_own`, the guards of
    torch's ops stay.
    """
    guards = SizeGuards(program)
    branches = _costly_branches(guards, origin, only_own)
    if not 0 < len(branches) <= _MOST_BRANCHES:
        return program
    recapture = functools.partial(origin.sizes.capture_without_limits, capture)
    with contextlib.suppress(Unprovable):
        paths = _Paths(branches, guards, recapture)
        if len(paths.regions) <= _MOST_PATHS:
            return next(paths.general_captures(), program)
    return program


def _costly_branches(guards: SizeGuards, origin: Origin, only_own: bool) -> list[Condition]:
    """The branches that the prover can follow, and that rule out an open size the model takes."""
    model_takes = functools.partial(takes, origin.module, origin.sizes.inputs, guards.axes)
    return [
        branch
        for branch in guards.branches(only_own)
        if excluded_sizes([branch], guards.axes, origin.sizes.declared, model_takes)
        and is_provable(branch)
    ]


def _can_be_lowered(program: ExportedProgram) -> bool:
    """Whether no op gives up on a size for lack of a guard, as a decomposed circular pad does."""
    pads = filter(None, (read_pad(program.graph_module, node) for node in program.graph.nodes))
    if any(pad.mode == "circular" and is_computed(pad.amounts) for pad in pads):
        return False
    return not any(node.meta.get("unbacked_bindings") for node in program.graph.nodes)


class _Paths:
    """The paths that some size takes through `branches`, each with its sizes and its capture."""

    def __init__(
        self,
        branches: Sequence[Condition],
        guards: SizeGuards,
        recapture: Callable[[], ExportedProgram | None],
    ) -> None:
        self._branches, self._guards, self._recapture = branches, guards, recapture
        self.regions = regions_by_truth(branches)
        self._captures: dict[Path, ExportedProgram | None] = {}
        self._stands_for = functools.cache(self._compare)

    def general_captures(self) -> Iterator[ExportedProgram]:
        """Captures that need no guard for some of the branches: for the most of them first."""
        indices = range(len(self._branches))
        for count in reversed(indices):
            for dropped in itertools.combinations(indices, count + 1):
                kept = [index for index in indices if index not in dropped]
                paths = [path for path in self.regions if all(path[index] for index in kept)]
                general = self._general_among(paths)
                if general and (program := self._with_guards(general, dropped, paths)):
                    yield program

    def _general_among(self, paths: Sequence[Path]) -> Path | None:
        """The path whose capture stands for all of these, if they are several."""
        for path in paths if len(paths) > 1 else ():
            if all(self._stands_for(self._captured(path), other) for other in paths):
                return path
        return None

    def _with_guards(
        self, path: Path, dropped: Sequence[int], paths: Sequence[Path]
    ) -> ExportedProgram | None:
        """A capture of the path that takes only `paths`, by guards on the other branches."""
        if len(paths) == len(self.regions):
            return self._captured(path)
        fewer = _Paths([self._branches[i] for i in dropped], self._guards, self._recapture)
        program = fewer._captured(tuple(path[i] for i in dropped))
        if program is None or not all(self._stands_for(program, each) for each in paths):
            return None
        others = [r for other, found in self.regions.items() if other not in paths for r in found]
        conditions = SizeGuards(program).conditions
        return program if follows(sympy.false, others, conditions) else None

    def _captured(self, path: Path) -> ExportedProgram | None:
        if path not in self._captures:
            answer = functools.cache(functools.partial(self._answer, path))
            with evaluating_guards_with(answer), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the first capture gave them
                program = self._recapture()
            self._captures[path] = program if program and _can_be_lowered(program) else None
        return self._captures[path]

    def _answer(self, path: Path, question: Condition) -> bool | None:
        """A question's value on this path, if it tells paths apart. Ops spell one in many ways."""
        question = self._guards.on_axes(question)
        samples = {truth_in(question, regions[:1]) for regions in self.regions.values()}
        return truth_in(question, self.regions[path]) if len(samples) > 1 else None

    def _compare(self, general: ExportedProgram | None, path: Path) -> bool:
        """Whether `general` is right at all the sizes of this path that its guards admit."""
        special = self._captured(path)
        if general is None or special is None:
            return False
        if general is special:
            return True
        guards = SizeGuards(general)

        def proves(claim: Condition) -> bool:
            return follows(guards.on_axes(claim), self.regions[path], guards.conditions)

        # The special capture shows what the model does only where its own guards hold.
        needed = SizeGuards(special).conditions
        return same_results(general, special, proves) and all(map(proves, needed))
