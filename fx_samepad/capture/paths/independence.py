"""Which paths need no run, because they only combine what other runs have shown.

Ten convolutions that each branch on two remainders have 4**10 paths. But if the code is in the same
state at a convolution whichever way it branched before, then what it does afterwards cannot depend
on those branches. Such a convolution is a *join*, and each block between joins is explored alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...core.expr import Var
from ...core.sizes import Progression, Region, span
from .runner import Run


class _Blocks(NamedTuple):
    """One run. Its block `i` ends with the call at which the code was in `states[i]`."""

    region: Region
    states: list[object]
    steps: list[list[object]]
    has_returned: bool


class Independence:
    def __init__(self) -> None:
        # A rank reaches over the whole run, so only runs that agree on such things are compared.
        self._groups: dict[frozenset[tuple[Var, Progression]], _Group] = defaultdict(_Group)

    def add(self, run: Run) -> None:
        calls, ends = run.transcript(), [snapshot.steps for snapshot in run.snapshots]
        steps = [calls[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)]
        states = [snapshot.state() for snapshot in run.snapshots]
        shared = frozenset(item for item in run.region.items() if not isinstance(item[0].dim, int))
        blocks = _Blocks(run.region, states, steps, has_returned=run.error is None)
        self._groups[shared].add(blocks, run.recorder.shape_env.used_sizes)

    @property
    def may_imply(self) -> bool:
        """Whether some join has sizes that were decided on both sides of it."""
        return any(group.may_imply for group in self._groups.values())

    def implies(self, region: Region) -> bool:
        groups = [
            group
            for shared, group in self._groups.items()
            if all(_contains(span(region, var), values.start) for var, values in shared)
        ]
        return bool(groups) and all(group.implies(region) for group in groups)


class _Group:
    """Compares its runs with the first one that returned, and keeps the joins that all agree on."""

    def __init__(self) -> None:
        self._first: _Blocks | None = None
        self._waiting: list[_Blocks] = []
        self._joins: set[int] = set()
        self._users: dict[Var, set[int]] = defaultdict(set)  # the blocks that used each size

    def add(self, run: _Blocks, used_sizes: dict[Var, set[int]]) -> None:
        if self._first is None and run.has_returned:
            self._first, self._joins = run, set(range(len(run.states)))
        for var, blocks in used_sizes.items():
            if isinstance(var.dim, int):
                self._users[var] |= blocks
        for blocks in self._users.values():
            self._joins -= set(range(min(blocks), max(blocks)))
        self._waiting.append(run)
        while self._first is not None and self._waiting:
            self._compare(self._waiting.pop(), self._first)

    def _compare(self, run: _Blocks, first: _Blocks) -> None:
        last_turn = max(self._turns(run.region), default=0)
        for join in list(self._joins):
            if join >= len(run.states):
                is_same = not run.has_returned  # the original rejects those sizes
            else:
                is_same = run is first or run.states[join] == first.states[join]
                if last_turn <= join:
                    is_same &= run.steps[join + 1 :] == first.steps[join + 1 :]
            if not is_same:
                self._joins.remove(join)

    def _turns(self, region: Region) -> Iterator[int]:
        """Yield the blocks in which the region turns off the path of the first run."""
        assert self._first is not None
        for var, blocks in self._users.items():
            if not _contains(span(region, var), span(self._first.region, var).start):
                yield min(blocks)

    @property
    def may_imply(self) -> bool:
        return self._has_join_between([min(blocks) for blocks in self._users.values()])

    def implies(self, region: Region) -> bool:
        return self._first is not None and self._has_join_between(list(self._turns(region)))

    def _has_join_between(self, blocks: list[int]) -> bool:
        return bool(blocks) and any(min(blocks) <= join < max(blocks) for join in self._joins)


def _contains(values: Progression, number: int) -> bool:
    index, rest = divmod(number - values.start, values.step)
    return rest == 0 and index >= 0 and (values.length is None or index < values.length)
