"""Correcting what a rewritten graph says of where its nodes came from.

Export hands that on, and PT2E quantizers go by it: they skip a conv that came from a wrapper, and
fail on a pad that seems to be part of a conv.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import fx

from ..graph.nodes.dialects import fetch, read_call
from ..nn.provenance import KEY, label


def record_origins(gm: fx.GraphModule) -> None:
    """Correct the module stack and the source function of each converted conv and its pad."""
    for node in gm.graph.nodes:
        stack = node.meta.get("nn_module_stack")
        if not stack or not node.op.startswith("call"):
            continue
        key, (path, kind) = list(stack.items())[-1]
        if node.op == "call_module":
            if path == node.target:
                node.meta["nn_module_stack"] = stack | {key: (path, type(fetch(gm, path)))}
        elif (call := read_call(gm, node)) and call.kind.is_plain_conv:
            node.meta.setdefault(KEY, label(node.name, call.rank))
        elif "torch.nn.modules.conv." in str(kind):
            node.meta.setdefault(KEY, [(node.name, F.pad)])
