"""Which paths need no run, because they only combine what other runs have shown.

Ten convolutions that each branch on two remainders have 4**10 paths. But if the code is in the same
state at a convolution whichever way it branched before, then what it does afterwards cannot depend
on those branches. Such a convolution is a *cut*, and each stretch between cuts is explored alone.

The state is each frame's position and live variables. A computed value that waits on Python's own
stack cannot be read, so there is no cut where one does.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx

from ...core.expr import Var
from ...core.sizes import Progression, Region, span
from ..guards.constants import is_plain
from ..symbolic.recorder import Recorder, Snapshot
from ..symbolic.sizes import SymbolicShape, SymbolicSize
from ..symbolic.tensors import MetadataProxy, TensorProxy
from ..variables.objects import ProxyTarget
from .runner import Run


class _Trail(NamedTuple):
    """One run. Stretch `i` ends with the call at which the code was in `states[i]`."""

    region: Region
    states: list[object]
    stretches: list[list[object]]
    completed: bool


class Independence:
    def __init__(self) -> None:
        # Ranks and modes reach over the whole run, so only runs that agree on them are compared.
        self._groups: dict[frozenset[tuple[Var, Progression]], _Group] = {}

    def add(self, run: Run) -> None:
        recorder = run.recorder
        calls, ends = run.transcript(), [snapshot.steps for snapshot in recorder.snapshots]
        stretches = [calls[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)]
        states = [_state_at(snapshot, recorder) for snapshot in recorder.snapshots]
        trail = _Trail(run.region, states, stretches, completed=run.error is None)
        group = self._groups.setdefault(frozenset(_modes(run.region)), _Group())
        group.add(trail, recorder.shape_env.used_sizes)

    @property
    def has_cuts(self) -> bool:
        """Whether some cut has sizes that were decided on both sides of it."""
        return any(group.has_cuts for group in self._groups.values())

    def implies(self, region: Region) -> bool:
        groups = [
            group
            for modes, group in self._groups.items()
            if all(_contains(span(region, var), values.start) for var, values in modes)
        ]
        return bool(groups) and all(group.implies(region) for group in groups)


class _Group:
    """Runs are compared with the first that completed."""

    def __init__(self) -> None:
        self._first: _Trail | None = None
        self._waiting: list[_Trail] = []
        self._cuts: set[int] = set()
        self._stretches: dict[Var, set[int]] = {}  # those in which each size was used

    def add(self, trail: _Trail, used_sizes: dict[Var, set[int]]) -> None:
        if self._first is None and trail.completed:
            self._first, self._cuts = trail, set(range(len(trail.states)))
        for var, stretches in used_sizes.items():
            if isinstance(var.dim, int):
                self._stretches.setdefault(var, set()).update(stretches)
        for stretches in self._stretches.values():
            self._cuts -= set(range(min(stretches), max(stretches)))
        self._waiting.append(trail)
        while self._first is not None and self._waiting:
            self._compare(self._waiting.pop(), self._first)

    def _compare(self, trail: _Trail, first: _Trail) -> None:
        last_departure = max(self._departures(trail.region), default=0)
        for cut in list(self._cuts):
            if cut >= len(trail.states):
                same = not trail.completed  # the original rejects those sizes
            else:
                same = trail is first or trail.states[cut] == first.states[cut]
                if last_departure <= cut:
                    same = same and trail.stretches[cut + 1 :] == first.stretches[cut + 1 :]
            if not same:
                self._cuts.remove(cut)

    def _departures(self, region: Region) -> Iterator[int]:
        """The stretches in which the region leaves the way of the first run."""
        assert self._first is not None
        for var, stretches in self._stretches.items():
            if not _contains(span(region, var), span(self._first.region, var).start):
                yield min(stretches)

    @property
    def has_cuts(self) -> bool:
        return self._separates([min(stretches) for stretches in self._stretches.values()])

    def implies(self, region: Region) -> bool:
        return self._first is not None and self._separates(list(self._departures(region)))

    def _separates(self, stretches: list[int]) -> bool:
        return bool(stretches) and any(min(stretches) <= cut < max(stretches) for cut in self._cuts)


def _modes(region: Region) -> Iterator[tuple[Var, Progression]]:
    return ((var, values) for var, values in region.items() if not isinstance(var.dim, int))


def _contains(values: Progression, number: int) -> bool:
    index, rest = divmod(number - values.start, values.step)
    return rest == 0 and index >= 0 and (values.length is None or index < values.length)


def _state_at(snapshot: Snapshot, recorder: Recorder) -> object:
    is_hidden = any(position.hides_values for position in snapshot.positions)
    return object() if is_hidden else _fingerprint(snapshot.positions, recorder)


def _fingerprint(value: Any, recorder: Recorder) -> object:
    """Equal between two runs only if the value is the same in both."""
    kind = type(value)
    if target := ProxyTarget.of(value):
        return ("object", id(target.real)) if target.source else object()
    if issubclass(kind, TensorProxy) or kind is MetadataProxy:
        node = value.node if kind is MetadataProxy else value.samepad.node
        # A pad is no step. One that is still to be read differs between the runs.
        return ("tensor", recorder.steps.get(node, object()) if isinstance(node, fx.Node) else node)
    if kind is SymbolicSize:
        return "size", value.expr
    if kind is SymbolicShape:
        return "shape", recorder.steps.get(value.tensor, object()), value.start, value.stop
    if issubclass(kind, list | tuple):
        return kind, *(_fingerprint(item, recorder) for item in value)
    if issubclass(kind, dict):
        return kind, *(_fingerprint(item, recorder) for item in value.items())
    if kind is types.FunctionType and value.__closure__:
        # Its cells are variables of a frame, or else of a function that has returned.
        return value.__code__, *(
            _fingerprint(cell.cell_contents, recorder) for cell in value.__closure__
        )
    if kind is types.FunctionType:
        return value.__code__, _fingerprint(value.__defaults__, recorder)
    is_code = issubclass(kind, type | types.CodeType | types.BuiltinFunctionType)
    return (kind, value) if is_code or is_plain(value) else object()
