"""Which operands a call of torch may write to, or hand to code that writes unseen."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..trees import leaves_of

_ASSIGNMENTS = frozenset(
    f"__{name}__"
    for name in "iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift "
    "setitem set setstate".split()
)
_GIVE_MEMORY = frozenset(
    "numpy __array__ __dlpack__ data_ptr storage untyped_storage __cuda_array_interface__".split()
)


def written_by(func: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> list[Tensor]:
    name = getattr(func, "__name__", "")
    is_foreign = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    is_foreign |= not (getattr(func, "__module__", None) or "torch").startswith("torch")
    targets: object
    if is_foreign or name in _GIVE_MEMORY:
        targets = args, kwargs
    elif kwargs.get("out") is not None:
        targets = kwargs["out"]
    elif name in _ASSIGNMENTS or kwargs.get("inplace") or _is_in_place(name):
        targets = args[0] if args else kwargs
    else:
        return []
    return [x for x in leaves_of(targets) if isinstance(x, Tensor)]


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def memory_of(x: Tensor) -> int:
    """The same for a tensor and all of its views."""
    try:
        return x.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # it is sparse, or wraps other tensors
        return 0
