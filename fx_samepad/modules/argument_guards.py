"""The guards on arguments, which a generated `forward` checks before it trusts its proof."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from ..capture.guards.checks import shape_of
from ..nn.dynamo import is_exporting
from ..nn.state import is_recorded


def is_tensor(value: object) -> bool:
    """A tensor, or one of torch's proxies for it. A user's subclass may act in any way."""
    if type(value) is Tensor or isinstance(value, fx.Proxy):
        return True
    return isinstance(value, Tensor) and type(value).__module__.startswith("torch.")


def holds_tensors(value: object) -> bool:
    if type(value) is dict:
        return all(map(is_tensor, value.values()))
    if type(value) is tuple or type(value) is list:
        return all(map(is_tensor, value))
    return is_tensor(value)


def is_number(value: object, kind: type) -> bool:
    return type(value) is kind or isinstance(value, fx.Proxy)


def is_empty(starred: object) -> bool:
    """torch.fx passes a root's `*args` as one proxy, which has no truth value."""
    return not isinstance(starred, fx.Proxy) and not starred


def is_within(x: Tensor, dim: int, least: int, most: int | None, complaint: str) -> bool:
    """Whether a size is one that was proved. A graph cannot fall back, so it gets an assertion."""
    if isinstance(x, fx.Proxy):
        size = x.size(dim)
        for holds in _comparisons(size, least, most):
            torch._assert(holds, complaint)
        return True
    shape = shape_of(x)
    if not -len(shape) <= dim < len(shape):
        return False
    comparisons = _comparisons(shape[dim], least, most)
    # Export takes each size to be two or more, but a program does not check that.
    return all(passes(holds, complaint, trusts_ranges=least != 2) for holds in comparisons)


def passes(holds: bool, complaint: str, trusts_ranges: bool = False) -> bool:
    """Whether a condition on sizes holds. An export that leaves it open gets an assertion."""
    if not is_exporting():
        return bool(holds)
    from torch.fx.experimental import symbolic_shapes  # slow to import

    if symbolic_shapes.statically_known_false(holds) or _fails_for_the_example(holds):
        return False
    is_settled = trusts_ranges or isinstance(holds, bool)
    if not (is_settled and symbolic_shapes.statically_known_true(holds)):
        _assert_without_guard(holds, complaint)
    return True


def _fails_for_the_example(holds: Any) -> bool:
    """A program that rejected its own example would be of no use."""
    is_readable = not torch.compiler.is_dynamo_compiling() and isinstance(holds, torch.SymBool)
    return is_readable and holds.node.has_hint() and not holds.node.hint


def _assert_without_guard(holds: Any, complaint: str) -> None:
    """A guard would narrow the sizes that the user left open, which export rejects."""
    if torch.compiler.is_dynamo_compiling():
        torch._assert_scalar(holds, complaint)
        return
    with holds.node.shape_env.suppress_guards():
        torch._assert_scalar(holds, complaint)


def _comparisons(size: int, least: int, most: int | None) -> list[bool]:
    comparisons = [size >= least] if least else []
    return comparisons if most is None else [*comparisons, size <= most]


def is_eager_call(*arguments: object) -> bool:
    """Whether no tracer of any kind is running the call. Plain tensors get the quickest answer."""
    if is_recorded():
        return False
    for value in arguments:
        if type(value) is not Tensor:
            return not is_traced(*arguments)
    return True


def is_traced(*arguments: object) -> bool:
    """Whether torch.fx is tracing the call."""
    for value in arguments:
        if isinstance(value, dict):
            value = tuple(value.values())
        if isinstance(value, fx.Proxy):
            return True
        # Dynamo in torch 2.9 cannot trace `tuple | list`.
        if isinstance(value, (tuple, list)) and is_traced(*value):
            return True
    return False
