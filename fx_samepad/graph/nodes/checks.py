"""Assertions at the start of a traced graph, on what the trace took for granted.

Loading a pickled graph traces its code again, which keeps only the ops that have a proxy among
their operands. So each check goes through one.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import Function

# An empty child. It has the graph's mode, and no node can name the graph's own module.
_HELPER = "trace_check"
# In a graph's signature, it stands for a default that code cannot spell, such as a tensor.
OMITTED = "<default>"


def recorded_copy(gm: fx.GraphModule, tensor: fx.Node) -> fx.Node:
    """A copy of a stored tensor. Quantizers would observe any module that made it a proxy."""
    zero = _recorded_getattr(gm.graph.get_attr(_helper(gm)), "zero")
    return gm.graph.call_function(torch.roll, (tensor, [zero]))


def function_called_by(node: fx.Node) -> type[Function] | None:
    """The `autograd.Function` whose `apply` is the node's target, if any."""
    owner = getattr(node.target, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, Function) else None


def keep_function_calls(gm: fx.GraphModule) -> None:
    """Fetch each `autograd.Function` through a proxy, so that no later trace runs through it.

    Before:  y = Reverse.apply(x)
    After:   function = getattr(self.trace_check, "function_0", x);  y = function.apply(x)
    """
    names: dict[type[Function], str] = {}
    for node in list(gm.graph.nodes):
        if function := function_called_by(node):
            name = names.setdefault(function, f"function_{len(names)}")
            vars(gm.get_submodule(_helper(gm)))[name] = function
            with gm.graph.inserting_before(node):
                fetched = _recorded_getattr(gm.graph.get_attr(_HELPER), name)
                call = gm.graph.call_method("apply", (fetched, *node.args), node.kwargs)
            call.meta = node.meta
            node.replace_all_uses_with(call)
            gm.graph.erase_node(node)


def _helper(gm: fx.GraphModule) -> str:
    if not hasattr(gm, _HELPER):
        helper = nn.Module().train(gm.training)
        vars(helper)["zero"] = 0
        gm.add_module(_HELPER, helper)
    return _HELPER


def _recorded_getattr(module: fx.Node, name: str) -> fx.Node:
    """Add a `getattr` that a later trace records, since its unused default is an input."""
    default = module.graph.find_nodes(op="placeholder")[:1]
    value = module.graph.call_function(getattr, (module, name, *default))
    value.meta["is_wrapped"] = True
    return value


@contextlib.contextmanager
def _at_the_start(graph: fx.Graph) -> Iterator[None]:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        yield


def check_modes(gm: fx.GraphModule, modes: Mapping[str, bool]) -> None:
    """Raise unless each module, by its path, has the `training` flag that `modes` gives."""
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


def check_excluded(gm: fx.GraphModule, argument: str, value: object, by_identity: bool) -> None:
    """Raise where the argument has this value. Only `by_identity` tells 1 from `True`."""
    if value is None:
        complaint = f"this graph was traced with {argument} given; to leave it out, "
    else:
        complaint = f"this graph does not hold for {argument}={value!r}; for that, "
    complaint += f"trace with concrete_args={{{argument!r}: {value!r}}}"
    comparison = operator.is_not if by_identity else operator.ne
    _check_argument(gm, argument, comparison, value, complaint)


def check_fixed(
    gm: fx.GraphModule, argument: str, value: object, is_default: bool, by_identity: bool
) -> None:
    """Raise unless the argument has this value. Only `by_identity` tells 1 from `True`."""
    (placeholder,) = gm.graph.find_nodes(op="placeholder", target=argument)
    what = f"the default of {argument}" if is_default else f"{argument}={value!r}"
    complaint = f"this graph holds only for {what}; for another value, name it in concrete_args"
    if is_default and placeholder.args:  # it may be spelled as `OMITTED`
        (value,) = placeholder.args
    comparison = operator.is_ if by_identity and type(value) is bool else operator.eq
    _check_argument(gm, argument, comparison, value, complaint)


def _check_argument(
    gm: fx.GraphModule,
    argument: str,
    comparison: Callable[[Any, Any], object],
    value: Any,
    complaint: str,
) -> None:
    graph = gm.graph
    (given,) = graph.find_nodes(op="placeholder", target=argument)
    with _at_the_start(graph):
        if argument.startswith("*"):  # `fx.Interpreter` gives a list for either kind
            given, value = graph.call_function(len, (given,)), 0
            given.meta["is_wrapped"] = True
        holds = graph.call_function(comparison, (given, value))
        if comparison in (operator.is_, operator.is_not):  # a proxy cannot overload these
            holds.meta["is_wrapped"] = True
        graph.call_function(torch._assert, (holds, complaint))


def check_values(gm: fx.GraphModule, path: str, tensor: Tensor) -> None:
    graph = gm.graph
    complaint = f"this graph holds the values that {path} had; load them first, and trace after"
    with _at_the_start(graph):
        flat = graph.call_function(torch.ravel, (recorded_copy(gm, graph.get_attr(path)),))
        for index, value in enumerate(tensor.flatten().tolist()):
            item = graph.call_function(torch.select, (flat, 0, index))
            _assert_tensor(graph.call_function(operator.eq, (item, value)), complaint)


def _assert_tensor(holds: fx.Node, complaint: str) -> None:
    """Assert on a tensor of one cell, in a way that both export and TorchScript keep.

    Export takes only `_assert_async`, which TorchScript drops. There the lookup in the next line
    fails, so the error still quotes the complaint. The assertion on its size keeps that lookup.
    """
    graph = holds.graph
    index = graph.call_method("long", (graph.call_function(torch.logical_not, (holds,)),))
    graph.call_function(torch._assert_async, (holds, complaint))
    size = graph.call_method("numel", (graph.call_function(torch.take, (holds, index)),))
    graph.call_function(torch._assert, (graph.call_function(operator.eq, (size, 1)), complaint))
