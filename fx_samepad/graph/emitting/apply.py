"""The one place that applies planned steps to a graph.

An op takes in what its own padding can hold, and the rest is respelled in front of it:

    p = pad(x, [2, 3, 2, 3])                p = pad(x, [0, 1, 0, 1])
    y = conv2d(p, w, padding=0)      ->     y = conv2d(p, w, padding=2)

With `uneven="crop"` it pads too far instead, and drops the windows that it gained:

    p = pad(x, [1, 2, 1, 2])                z = conv2d(x, w, padding=2)
    y = conv2d(p, w, padding=0)      ->     y = z[..., 1:, 1:].clone()

A transposed convolution takes in the crop behind it:

    z = conv_transpose2d(x, w, padding=0)
    y = z[..., 1:-1, 1:-1]           ->     y = conv_transpose2d(x, w, padding=1)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import fx, nn

from ..nodes.dialects import fetch, is_pinned, module_calls, set_input, write_call
from ..nodes.leaves import Settings, configure, own_copy
from ..site import LonePad, PaddedSite, crops_of
from .emit import emitter_at, erase_orphans, redirect
from .steps import Step

# A caller's own way to write a site. It returns False to leave that one to the usual way.
Claim = Callable[[Step], bool]


def apply(
    root: nn.Module, graph: fx.Graph, steps: Sequence[Step], claim: Claim | None = None
) -> None:
    """Carry the steps out. A step that is claimed changes no module of `root`."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    settings: dict[fx.Node, Settings] = {}
    orphans: list[fx.Node] = []
    crops: list[fx.Node] = []
    # Last first: an earlier change then redirects the nodes that a later one has added.
    for step in sorted(steps, key=lambda step: -position[step.site.node]):
        site = step.site
        orphans += [site.node] if isinstance(site, LonePad) else site.node.all_input_nodes
        crops += crops_of(site)
        if claim and claim(step):
            continue
        _emit(step)
        if not isinstance(site, LonePad):
            settings[site.node] = site.settings(step.plan)
    _apply_settings(root, graph, settings)
    erase_orphans(root, orphans + crops, also=crops)


def _emit(step: Step) -> None:
    site, plan = step.site, step.plan
    emitter = emitter_at(site)
    if isinstance(site, LonePad):
        redirect(site.node, emitter.padded(plan.outer, step.guard))
    elif isinstance(site, PaddedSite):
        set_input(site.node, emitter.padded(plan.outer, step.guard))
    elif site.crops:
        redirect(site.result, site.node)
    if plan.crops:
        emitter.crop_output(plan.crops, site.op.windows)


def _apply_settings(root: nn.Module, graph: fx.Graph, settings: dict[fx.Node, Settings]) -> None:
    """Write each op's new arguments. A module changes only if all of its calls do."""
    for node in settings:
        if node.op == "call_function":
            write_call(node, settings[node])
    calls = module_calls(graph)
    for path, nodes in calls.items():
        if all(node in settings for node in nodes) and not is_pinned(path, calls):
            root.set_submodule(path, own_copy(fetch(root, path)))
            configure(fetch(root, path), settings[nodes[0]])
