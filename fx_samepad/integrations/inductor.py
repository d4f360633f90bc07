"""Keeping negative pads out of inductor's kernels. Importing this file imports inductor.

Inductor fuses a pad with the ops that feed it. If the pad is negative, the fused loop may stop
early or fail to compile, and a slice with a copy fares no better. The gradient of any pad is a
negative pad, so this works on inductor's own graphs, which include the backward pass.

    y = constant_pad_nd(x, [0, -400])      ->      y = fx_samepad.unfused_pad(x, [0, -400])
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph.nodes.dialects import aten, read_pad, recorded

_HOOK = "post_grad_custom_pre_pass"
_NAME = "fx_samepad::unfused_pad"
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_SOURCE = Path(__file__).read_bytes()


def _pad(x: Tensor, amounts: Sequence[int], fill: float = 0) -> Tensor:
    # Inductor checks the strides, on which a real pad and a fake one can disagree.
    return torch.constant_pad_nd(x, amounts, fill).contiguous()


torch.library.define(_NAME, "(Tensor x, SymInt[] amounts, Scalar fill=0) -> Tensor")
torch.library.impl(_NAME, "default", _pad)
torch.library.register_fake(_NAME, _pad)
_UNFUSED_PAD = torch.ops.fx_samepad.unfused_pad.default


def with_negative_pads_unfused(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Add our pass to inductor's options. One that the user has set still runs, before ours."""
    given = dict(options or {})
    return given | {_HOOK: _UnfuseNegativePads(given.get(_HOOK, getattr(config, _HOOK)))}


def split_circular_crops(gm: fx.GraphModule) -> None:
    """Give the negative sides of each circular pad in Dynamo's graph to a constant pad before it.

    torch turns a circular pad into slices and copies before inductor's passes can see it.
    """
    graph = gm.graph
    pads = [pad for node in graph.nodes if (pad := read_pad(gm, node)) and pad.mode == "circular"]
    for pad in (pad for pad in pads if _may_be_negative(pad.amounts)):
        with graph.inserting_before(pad.node):
            cuts = [graph.call_function(torch.sym_min, (side, 0)) for side in pad.amounts]
            wraps = [graph.call_function(torch.sym_max, (side, 0)) for side in pad.amounts]
            cropped = graph.call_function(F.pad, (pad.input, cuts))
            wrapped = graph.call_function(F.pad, (cropped, wraps, "circular"))
        pad.node.replace_all_uses_with(wrapped, propagate_meta=True)
        graph.erase_node(pad.node)
        gm.recompile()


@dataclass(frozen=True)
class _UnfuseNegativePads(CustomGraphPass):
    users_pass: Any

    @property
    def _earlier_passes(self) -> list[Any]:
        if isinstance(self.users_pass, list | tuple):
            return list(self.users_pass)
        return [] if self.users_pass is None else [self.users_pass]

    def __call__(self, graph: fx.Graph) -> None:
        for earlier in self._earlier_passes:
            earlier(graph)
        for node in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
            source: Any = node.args[0]
            if _may_be_negative(node.args[1]) and not _is_in_memory(source):
                with graph.inserting_before(node):
                    unfused = graph.call_function(_UNFUSED_PAD, node.args)
                node.replace_all_uses_with(unfused, propagate_meta=True)
                graph.erase_node(node)

    def uuid(self) -> tuple[object, ...] | None:
        """Identify the pass to inductor's cache. None turns the cache off."""
        parts = [getattr(earlier, "uuid", lambda: None)() for earlier in self._earlier_passes]
        return None if None in parts else (_SOURCE, *parts)


def _may_be_negative(amounts: Any) -> bool:
    return not all(statically_known_true(amount >= 0) for amount in fx.map_arg(amounts, recorded))


def _is_in_memory(node: Any) -> bool:
    """Whether inductor has nothing to fuse into a reader of this tensor."""
    maker = node.args[0] if node.target is operator.getitem else node
    return maker.op == "placeholder" or maker.target in _CONVOLUTIONS
