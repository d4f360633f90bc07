"""A module that is called more than once has one padding for all of its calls.

Each call stays a call of that module. As a function it would be missed by all that hooks or swaps
modules: Opacus, pruning, adapters, observers and FLOP counters.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import fx, nn

from ..nodes.dialects import Call, is_pinned, module_calls, read_call
from ..nodes.leaves import Settings
from ..site import LonePad
from .steps import Step


def modules_in_conflict(root: nn.Module, graph: fx.Graph, steps: Iterable[Step]) -> set[str]:
    """The paths of the modules whose calls would need different settings under these steps."""
    changes = {
        step.site.node: step.site.settings(step.plan)
        for step in steps
        if not isinstance(step.site, LonePad)
    }
    calls = module_calls(graph)
    conflicts = set()
    for path in {str(node.target) for node in changes if node.op == "call_module"}:
        call = read_call(root, calls[path][0])
        assert call is not None
        wanted = [changes.get(node, {}) for node in calls[path]]
        if is_pinned(path, calls):  # the leaf that holds it calls it as it is
            wanted.append({})
        first, *others = (_settings_after(call, change) for change in wanted)
        if any(other != first for other in others):
            conflicts.add(path)
    return conflicts


def _settings_after(call: Call, change: Settings) -> Settings:
    settings = {name: value for name, value in call.arguments.items() if name != "input"}
    for name in settings.keys() & {"padding", "output_padding"}:
        settings[name] = call.per_axis(name)
    return settings | change
