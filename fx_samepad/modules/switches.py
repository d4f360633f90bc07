"""Writing out the `with` blocks of a proved graph, which switch gradients or autocast."""

from __future__ import annotations

import ast
import re

from torch import fx, nn

from ..capture.symbolic.recorder import switch
from ..graph.emitting.no_grad import detach_region, undetachable
from ..graph.nodes.dialects import op_name
from ..graph.sizes.values import GIVE_SEQUENCES, may_be_tensor

_NO_GRAD = re.compile(
    r"torch\.(no_grad\(\)|set_grad_enabled\((mode=)?False\)|inference_mode\(((mode=)?True)?\))"
)


def with_switches(source: str) -> str:
    """Turn the calls of `switch` in a graph's code into `with` blocks."""
    lines, depth = [], 0
    call = f"_{switch.__name__}("
    for line in source.splitlines():
        if not (line.lstrip().startswith(switch.__name__) and call in line):
            lines.append("    " * depth + line)
        elif context := ast.literal_eval(line.partition(call)[2].rpartition(")")[0]):
            lines += ["    " * (depth + 1) + f"with {context}:", "    " * (depth + 2) + "pass"]
            depth += 1
        else:
            depth -= 1
    return "\n".join(lines)


def detach_instead_of_switching(module: nn.Module, graph: fx.Graph) -> bool:
    """Do without the blocks, which torch.fx would drop. Return False if that cannot be done."""
    contexts, without_grad = list[object](), list[fx.Node]()
    for node in list(graph.nodes):
        if node.target is switch:
            contexts = [*contexts, *node.args] if node.args[0] else contexts[:-1]
            graph.erase_node(node)
        elif (
            contexts
            and node.op != "get_attr"
            and (may_be_tensor(node) or op_name(node) in GIVE_SEQUENCES)
        ):
            if not all(_NO_GRAD.fullmatch(str(context)) for context in contexts):
                return False
            without_grad.append(node)
    if any(undetachable(module, graph, without_grad)):
        return False
    detach_region(module, graph, without_grad)
    return True
