"""The state of proved code at a call, in a form that can be compared between two runs."""

from __future__ import annotations

import types
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import fx

from ...introspection.liveness import call_site
from .. import frames
from ..symbolic.recorder import Recorder
from ..symbolic.sizes import SymbolicShape, SymbolicSize
from ..symbolic.tensors import MetadataProxy, TensorProxy
from ..variables.objects import ProxyTarget
from ..variables.reads import is_plain

_DEEPEST_CONTAINER = 4


class Snapshot(NamedTuple):
    """A call of a convolution or pool: how far the run had come, and each frame's variables."""

    steps: int
    branched_at: Collection[frames.Position]
    variables: list[tuple[frames.Position, dict[str, object]]]
    has_writes: bool  # to what the module holds, which the code may yet undo

    def state(self) -> object:
        """Return the live variables of each frame, or else an object that equals no other."""
        state = []
        for (code, offset), variables in self.variables:
            site = call_site(code, offset)
            branches = {at for where, at in self.branched_at if where is code and at != offset}
            if site is None or site.waiting & branches or self.has_writes:
                return object()  # a value that cannot be read may differ
            live = {name: value for name, value in variables.items() if name not in site.dead}
            state.append((code, offset, live))
        return state


def take_snapshot(recorder: Recorder, has_writes: bool) -> Snapshot:
    variables = [
        (position, {name: _fingerprint(value, recorder) for name, value in values.items()})
        for position, values in frames.variables()
    ]
    branched_at = tuple(recorder.shape_env.branched_at)
    return Snapshot(len(recorder.steps), branched_at, variables, has_writes)


def _fingerprint(value: Any, recorder: Recorder, depth: int = 0) -> object:
    """Return what is equal between two runs only if the value is the same in both."""

    def of_parts(*parts: object) -> object:
        if depth == _DEEPEST_CONTAINER:
            return object()
        return kind, *(_fingerprint(part, recorder, depth + 1) for part in parts)

    kind = type(value)
    if target := ProxyTarget.of(value):
        return ("object", id(target.real)) if target.source else object()
    if issubclass(kind, TensorProxy) or kind is MetadataProxy:
        node = value.node if kind is MetadataProxy else value.samepad.node
        # A pad is no step. One that is still to be read differs between the runs.
        step = recorder.steps.get(node) if isinstance(node, fx.Node) else node
        return object() if step is None else ("tensor", step)
    if kind is SymbolicSize:
        return "size", value.expr
    if kind is SymbolicShape:
        return "shape", recorder.steps.get(value.tensor, object()), value.start, value.stop
    if kind in (list, tuple, dict):
        return of_parts(*(value.items() if kind is dict else value))
    if kind is types.MethodType:
        return of_parts(value.__func__, value.__self__)
    if kind is types.FunctionType:
        cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]
        return of_parts(value.__code__, value.__defaults__, *(cell.cell_contents for cell in cells))
    is_code = issubclass(kind, type | types.CodeType | types.BuiltinFunctionType)
    return (kind, value) if is_code or is_plain(value) else object()
