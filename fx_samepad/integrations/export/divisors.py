"""An average pool with `divisor_override`, for the converters that ignore that argument.

avg_pool2d(x, 3, 2, divisor_override=2)   ->   avg_pool2d(x, 3, 2) * (9 / 2)
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import fx
from torch.overrides import TorchFunctionMode

from ...graph.emitting.emit import Emitter, redirect
from ...graph.nodes.dialects import WINDOW_OPS, aten, read_call, set_input, write_call
from ...graph.nodes.leaves import Settings
from ...nn.arguments import per_axis


class _PlainPool(NamedTuple):
    """Pad with zeros by `amounts`, pool with `settings`, and multiply by `factor`."""

    amounts: list[int]
    settings: Settings
    factor: float


def _without_divisor(arguments: Settings, rank: int) -> _PlainPool:
    """The pad, pool and factor that equal an average with a divisor.

    Each window has to count all of its cells, so the zeros that `ceil_mode` adds are a pad.
    """
    arguments = arguments | {"stride": arguments["stride"] or arguments["kernel_size"]}
    kernel, stride, padding = (
        list(per_axis(arguments[name], rank, name)) for name in ("kernel_size", "stride", "padding")
    )
    amounts = []
    for size, step, cells in reversed(list(zip(kernel, stride, padding, strict=True))):
        # The last window must start before the right pad does.
        amounts += [cells, min(cells + step, size) - 1 if arguments["ceil_mode"] else cells]
    settings = {"kernel_size": kernel, "stride": stride, "padding": [0] * rank}
    settings_of_count = {"ceil_mode": False, "count_include_pad": True, "divisor_override": None}
    factor = math.prod(kernel) / arguments["divisor_override"]
    return _PlainPool(amounts, {**settings, **settings_of_count}, factor)


def spell_out_divisors(gm: fx.GraphModule) -> bool:
    """Replace each `divisor_override` by a factor, and return whether there was any."""
    found = False
    for node in list(gm.graph.nodes):
        pool = read_call(gm, node)
        if pool is None or not pool.arguments.get("divisor_override"):
            continue
        found = True
        unpadded, users = pool.input, list(node.users)
        plain, emitter = _without_divisor(pool.arguments, pool.rank), Emitter(node, unpadded)
        write_call(node, plain.settings)
        if any(plain.amounts):
            with emitter.before(node):
                pad = aten.constant_pad_nd.default
                set_input(node, emitter.call(pad, emitter.proxy(unpadded), plain.amounts, 0.0).node)
        with emitter.before(node.next):
            scaled = emitter.call(aten.mul.Tensor, emitter.proxy(node), plain.factor)
        redirect(node, scaled.node, users)
    return found


class DivisorOverrideMode(TorchFunctionMode):
    """Replaces each `divisor_override` for TorchScript's exporter, which traces the calls."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = WINDOW_OPS.get(func), kwargs or {}
        if op is None or "divisor_override" not in op.parameters or op.rank is None:
            return func(*args, **kwargs)
        arguments = op.parameters | dict(zip(op.parameters, args, strict=False)) | kwargs
        if not arguments.get("divisor_override"):
            return func(*args, **kwargs)
        plain, x = _without_divisor(arguments, op.rank), arguments["input"]
        x = F.pad(x, plain.amounts) if any(plain.amounts) else x
        return func(x, **plain.settings) * plain.factor
