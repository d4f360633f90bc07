"""The sizes that a proof holds for, where those are not all. Others go to the user's own code.

Short inputs often take a branch of their own. Long ones may outgrow arithmetic in float32.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence

import torch.nn.functional as F
from torch import fx, nn

from ...core.decision import Bound
from ...core.expr import Var
from ...core.refusal import Refused
from ...core.sizes import Unprovable
from ...graph.nodes.dialects import read_call, read_pad
from .. import refusals
from ..paths.runner import Run
from ..symbolic.pad_usage import PadUsage
from .graphs import Merged, merge

# An input is short if it is below this, or hardly longer than the pads. A branch further up is
# part of what the module does, and no graph should raise there.
_ALWAYS_SHORT = 32
_NEVER_SHORT = 2**16


def merge_within_bounds(
    module: nn.Module, runs: Sequence[Run]
) -> tuple[fx.Graph, tuple[Bound, ...]]:
    """Merge for every size if that works, and else for all but the short ones."""
    least: dict[Var, int] = {}
    try:
        merged = merge(module, runs)
    except Unprovable as why:
        found = _least_sizes(module, runs, open_axes=False)
        open_axes = found is None
        if open_axes:
            found = _least_sizes(module, runs, open_axes=True)
        if found is None:
            raise why from None
        least = found
        merged = merge(module, runs, least, open_axes)
        if least and not _is_about_padding(merged, runs[0].recorder.state.usage):
            raise why from None
    return merged.graph, _bounds(runs, least)


def _is_about_padding(merged: Merged, usage: PadUsage) -> bool:
    """Whether there is a site. Only that is worth a graph that raises for short inputs."""
    pads = merged.graph.find_nodes(op="call_function", target=F.pad)
    hands_pad_on = bool(pads) and (usage.returns_pad or usage.passes_pad_on)
    return usage.feeds_window or usage.crops or hands_pad_on


def _least_sizes(module: nn.Module, runs: Sequence[Run], open_axes: bool) -> dict[Var, int] | None:
    def attempt(least: Mapping[Var, int]) -> Merged | None:
        try:
            return merge(module, runs, least, open_axes)
        except Unprovable:
            return None

    least = dict.fromkeys(_spatial_sizes(module, runs), _NEVER_SHORT)
    merged = attempt(least) if least or open_axes else None
    if merged is None:
        return None
    longest = max(_ALWAYS_SHORT, 2 * merged.widest_pad + 2)
    least = dict.fromkeys(least, longest)
    if attempt(least) is None:
        return None

    def suffices(size: Var, value: int) -> bool:
        return attempt(least | {size: value}) is not None

    for size in least:
        least[size] = _first(functools.partial(suffices, size), size.low, longest)
    return {size: value for size, value in least.items() if value > size.low}


def _first(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The least number that it holds for, given that it holds from there up to `high`."""
    return low if holds(low) else low + bisect.bisect_left(range(low, high), True, key=holds)


def _spatial_sizes(module: nn.Module, runs: Sequence[Run]) -> list[Var]:
    """The sizes of arguments that the code looked at, but for those of a batch or of channels."""
    sizes, rank = set(), 1
    for recorder in (run.recorder for run in runs):
        arguments = len(recorder.graph.find_nodes(op="placeholder"))
        for size in recorder.shape_env.used_sizes:
            if isinstance(size.dim, int) and size.owner < arguments:  # they are the first steps
                sizes.add(size)
        for node in recorder.graph.nodes:
            if call := read_call(module, node):
                rank = max(rank, call.rank)
            elif (pad := read_pad(module, node)) and isinstance(pad.amounts, tuple | list):
                rank = max(rank, len(pad.amounts) // 2)
    spatial = [size for size in sizes if int(size.dim) >= 2 or -rank <= int(size.dim) < 0]
    return sorted(spatial, key=lambda size: (size.owner, size.dim))


def _bounds(runs: Sequence[Run], least: Mapping[Var, int]) -> tuple[Bound, ...]:
    most: dict[Var, int] = {}
    for recorder in (run.recorder for run in runs):
        for size, value in recorder.integers.floats.longest.items():
            most[size] = min(value, most.get(size, value))
    names = [str(node.target) for node in runs[0].recorder.graph.find_nodes(op="placeholder")]
    ranges = []
    for size in dict.fromkeys([*least, *most]):
        if size.owner >= len(names):
            raise Refused(refusals.ROUNDS_A_RESULT)
        ranges.append(Bound(names[size.owner], int(size.dim), least.get(size, 0), most.get(size)))
    return tuple(ranges)
