"""Giving ops their new arguments, whether they are functions or modules."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch.nn.functional as F
from torch import fx

from ..copies import twin
from ..nn.plain import configure
from .dialects import WINDOW_OPS, fetch, read_call, write_call
from .find import is_pinned


def apply_settings(gm: fx.GraphModule, settings: dict[fx.Node, dict[str, Any]]) -> None:
    calls: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in gm.graph.nodes:
        if node.op == "call_module":
            calls[node.target].append(node)
        elif node in settings:
            write_call(node, settings[node])
    for path, nodes in calls.items():
        changed = [node for node in nodes if node in settings]
        # One module has one padding. A call that needs another becomes a functional one.
        if changed == nodes and not is_pinned(path, calls):
            gm.set_submodule(path, module := twin(fetch(gm, path)))
            configure(module, settings[nodes[0]])
        for node in changed:
            state = vars(fetch(gm, path))
            if any(state.get(name) != value for name, value in settings[node].items()):
                _make_functional(gm, node, settings[node])


def _make_functional(gm: fx.GraphModule, node: fx.Node, settings: dict[str, Any]) -> None:
    call = read_call(gm, node)
    assert call is not None and call.module is not None
    arguments = call.arguments | settings
    with gm.graph.inserting_before(node):
        for name in ("weight", "bias") if call.kind.startswith("conv") else ():
            absent = call.module._parameters.get(name, name) is None
            arguments[name] = None if absent else gm.graph.get_attr(f"{node.target}.{name}")
        mode = arguments.get("padding_mode", "zeros")
        if mode != "zeros":
            amounts = [n for n in reversed(arguments["padding"]) for _ in range(2)]
            arguments["input"] = gm.graph.call_function(F.pad, (call.input, amounts, mode))
            arguments["padding"] = 0
        target = getattr(F, call.op)
        values = tuple(arguments[name] for name in WINDOW_OPS[target].parameters)
        functional = gm.graph.call_function(target, values)
    functional.meta.update(node.meta)
    node.replace_all_uses_with(functional)
    gm.graph.erase_node(node)
