"""Having a compiled backward pass make each padded copy again, so that only its input is saved."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.nodes.dialects import CATS, read_call, read_pad, recorded

# As torch's checkpointing marks a node. torch 2.9 needs the number of a region too.
_MARK = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


@contextlib.contextmanager
def recomputing_pads(graphs: Sequence[fx.GraphModule]) -> Iterator[None]:
    """Mark the pads in front of convolutions and pools, for a compiler that runs in this block.

    torch's caches do not see the marks, so their keys get a tag that lists the marked nodes.
    """
    marked = []
    for number, gm in enumerate(graphs):
        for node in _padded_copies(gm):
            if "recompute" not in node.meta:
                node.meta.update(_MARK)
                marked.append(f"{number}.{node.name}")
    config = torch.compiler.config
    tag = f"samepad recomputes {' '.join(marked)}" if marked else ""
    with config.patch(cache_key_tag=config.cache_key_tag + tag):  # type: ignore[attr-defined]
        yield


def _padded_copies(gm: fx.GraphModule) -> Iterator[fx.Node]:
    """The inputs of the graph's ops that are padded or joined, and those that they are made of."""
    pending = [call.input for node in gm.graph.nodes if (call := read_call(gm, node))]
    while pending:
        node = pending.pop()
        if pad := read_pad(gm, node):
            sources = [pad.input]
        elif _joins_frames(node):
            sources = node.all_input_nodes
        else:
            continue
        if _is_no_smaller(node, sources):
            yield node
            pending += sources


def _joins_frames(node: fx.Node) -> bool:
    """Whether the node is a `cat` that keeps the batch and the channels, as with a cache."""
    if node.op != "call_function" or node.target not in CATS:
        return False
    joined, parts = recorded(node), list(map(recorded, node.all_input_nodes))
    if not all(isinstance(tensor, torch.Tensor) for tensor in (joined, *parts)):
        return False
    return all(
        _is_known(ours == theirs)
        for part in parts
        for ours, theirs in zip(joined.shape[:2], part.shape[:2], strict=False)
    )


def _is_no_smaller(node: fx.Node, sources: Sequence[fx.Node]) -> bool:
    """Whether the result may be as large as its sources. A crop's input takes more memory."""
    values = [recorded(each) for each in (node, *sources)]
    if any(value is None for value in values):
        return True
    result, *inputs = values
    return not _is_known(result.numel() < sum(input.numel() for input in inputs))


def _is_known(condition: bool) -> bool:
    """Whether a condition on sizes holds at every size. Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)
