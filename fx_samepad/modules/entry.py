"""The checks on arguments that a generated `forward` makes before it trusts its proof."""

from __future__ import annotations

from torch import Tensor, fx


def is_tensor(value: object) -> bool:
    """A tensor, or one of torch's stand-ins for it. A user's subclass may act in any way."""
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
