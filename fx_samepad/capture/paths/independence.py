"""Which paths need no run, because they only combine what other runs have shown.

    for conv in self.convs:
        x = conv(pad_same(x))

With ten convolutions and a `pad_same` that branches on two remainders, that has 4**10 paths. But a
helper that only pads hands nothing else on. If no other code uses the sizes that it branched on,
its branches cannot change what other code does, and each call of it is explored alone.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ...core.expr import Var
from ...core.sizes import Progression, Region, span
from .runner import Run


class Path(NamedTuple):
    """Sizes that have no run yet, and those of them at which they left the path of a run."""

    region: Region
    turns: frozenset[Var] = frozenset()

    def leaving(self, run: Run, region: Region) -> Path:
        """Return the path for a region that the run of this path has split off."""
        taken = {var: span(run.region, var).start for var in region}
        turns = {var for var in region if not _contains(region[var], taken[var])}
        return Path(region, self.turns | turns)


class Independence:
    def __init__(self) -> None:
        self._users: dict[Var, set[int | None]] = defaultdict(set)  # see `ShapeEnv.uses`
        self._measures_a_pad = False

    def add(self, run: Run) -> None:
        self._measures_a_pad |= run.recorder.shape_env.derives_a_size
        for var, helper_call in run.recorder.shape_env.uses:
            self._users[var].add(helper_call)

    def implies(self, path: Path) -> bool:
        """Whether the path turns off in two calls of helpers, each of which has had its runs."""
        users = [self._users[var] for var in path.turns if isinstance(var.dim, int)]
        helper_calls = {call for each in users if len(each) == 1 for call in each} - {None}
        return len(helper_calls) > 1 and not self._measures_a_pad

    @property
    def may_imply(self) -> bool:
        return self.implies(Path({}, frozenset(self._users)))


def _contains(values: Progression, number: int) -> bool:
    index, rest = divmod(number - values.start, values.step)
    return rest == 0 and index >= 0 and (values.length is None or index < values.length)
