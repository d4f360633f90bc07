"""Assertions at the start of a traced graph, on what the trace took for granted.

Loading a pickled graph traces its code again, which keeps only the ops that have a proxy among
their operands. So each check goes through one.
"""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, fx, nn

# An empty child. It has the graph's mode, and no node can name the graph's own module.
_HELPER = "trace_check"


def recorded_copy(gm: fx.GraphModule, tensor: fx.Node) -> fx.Node:
    """A copy of a stored tensor. Quantizers would observe any module that made it a proxy."""
    zero = _recorded_getattr(gm.graph.get_attr(_helper(gm)), "zero")
    return gm.graph.call_function(torch.roll, (tensor, [zero]))


def _helper(gm: fx.GraphModule) -> str:
    if not hasattr(gm, _HELPER):
        helper = nn.Module().train(gm.training)
        vars(helper)["zero"] = 0
        gm.add_module(_HELPER, helper)
    return _HELPER


def _recorded_getattr(module: fx.Node, name: str) -> fx.Node:
    """The default is never used. It is an input, so that a trace records the call."""
    default = module.graph.find_nodes(op="placeholder")[:1]
    value = module.graph.call_function(getattr, (module, name, *default))
    value.meta["is_wrapped"] = True
    return value


@contextlib.contextmanager
def _at_the_start(graph: fx.Graph) -> Iterator[None]:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        yield


def check_modes(gm: fx.GraphModule, modes: Mapping[str, bool]) -> None:
    """`modes` has the `training` flags by the modules' paths."""
    graph, name = gm.graph, type(gm).__name__
    complaint = (
        f"this graph holds the code that {name} runs in the mode in which it was traced; "
        "call train() or eval() on the model first, and trace it once for each mode"
    )
    with _at_the_start(graph):
        for training in set(modes.values()):
            paths = [path for path in modes if modes[path] == training]
            holders = [_holder(gm, path or _helper(gm), training) for path in paths]
            flags = [_recorded_getattr(holder, "training") for holder in holders]
            combine = operator.and_ if training else operator.or_
            combined = flags[0]
            for flag in flags[1:]:
                combined = graph.call_function(combine, (combined, flag))
            is_same = graph.call_function(operator.eq, (combined, training))
            graph.call_function(torch._assert, (is_same, complaint))


def _holder(gm: fx.GraphModule, path: str, training: bool) -> fx.Node:
    try:
        gm.get_submodule(path)
    except AttributeError:  # tracing drops a module with no state
        gm.add_submodule(path, nn.Module().train(training))
    return gm.graph.get_attr(path)


def check_given(gm: fx.GraphModule, argument: str) -> None:
    graph = gm.graph
    (placeholder,) = graph.find_nodes(op="placeholder", target=argument)
    complaint = (
        f"this graph was traced with {argument} given; "
        f"to leave it out, trace with concrete_args={{{argument!r}: None}}"
    )
    with _at_the_start(graph):
        is_given = graph.call_function(operator.ne, (placeholder, None))
        graph.call_function(torch._assert, (is_given, complaint))


def check_values(gm: fx.GraphModule, path: str, tensor: Tensor) -> None:
    graph = gm.graph
    complaint = f"this graph holds the values that {path} had; load them first, and trace after"
    with _at_the_start(graph):
        flat = graph.call_function(torch.ravel, (recorded_copy(gm, graph.get_attr(path)),))
        for index, value in enumerate(tensor.flatten().tolist()):
            item = graph.call_function(torch.select, (flat, 0, index))
            is_same = graph.call_function(operator.eq, (item, value))
            graph.call_function(torch._assert_async, (is_same, complaint))
    # The class is this graph's own, and is not stored with it.
    type(gm).__prepare_scriptable__ = _for_script  # type: ignore[attr-defined]


def _for_script(gm: fx.GraphModule) -> fx.GraphModule:
    """Export takes only the one kind of assertion on a tensor, and TorchScript only the other."""
    graph = copy.deepcopy(gm.graph)
    for node in graph.find_nodes(op="call_function", target=torch._assert_async):
        node.target = torch._assert
    scriptable = fx.GraphModule(gm, graph, type(gm).__name__)
    vars(scriptable).update(
        {name: vars(gm)[name] for name in ("_parameters", "_buffers", "_modules")}
    )
    return scriptable
