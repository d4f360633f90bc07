"""Running the user's own `forward`, with each large pad or `cat` put off until an op takes it.

    p = F.pad(x, ...)       a deferred tensor: nothing is copied
    y = conv(p)             the conv reads `x`, with padding of its own or in slabs
    z = p.anything_else()   `p` is built first, and so it is before a write to `x`

Whatever is still deferred when the call ends is built then.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.slabs import LIMITS, limits_on
from . import borders, calls
from .borders import Box, Lazy
from .deferred import Deferred, Waiting, built, defer, lazy_of, view_of
from .hooks import are_all_observed, is_observed
from .saved import Saved, check_in_backward
from .state import (
    THREAD,
    autograd_context,
    is_plain,
    is_recorded,
    saved_tensor_hooks,
    without_autocast,
)
from .writes import memory_of, written_by

# A loop may go on joining to its own result. Past this many pads and joins, that is built.
_MOST_STEPS = 8


def is_small_call(arguments: Sequence[object], growth: int) -> bool:
    """The quick answer for most eager calls. A network asks this dozens of times in each."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    for value in arguments:
        if type(value) is Tensor:
            if growth * value.numel() * value.element_size() >= LIMITS["cpu"].avoided:
                return False
        elif value is not None:
            return False
    return True


def is_worthwhile(arguments: Sequence[object], growth: int) -> bool:
    """Whether an eager call may meet a large tensor. `growth` is how much it enlarges its input."""
    if is_recorded():
        return False
    for value in arguments:
        if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
            if (
                growth * value.nbytes
                >= limits_on("cpu" if value.is_cpu else value.device.type).avoided
            ):
                return True
        elif type(value) in (tuple, list, dict):
            items: Any = value
            items = items.values() if type(value) is dict else items
            if is_worthwhile([x for x in items if type(x) is Tensor], growth):
                return True
    return False


def deferring(module: nn.Module, uneven: str) -> contextlib.AbstractContextManager[object]:
    """The context for one call of `module`. A caller's context serves its children too."""
    outer = THREAD.scope
    if (outer is not None and outer.is_active) or are_all_observed() or _has_onlookers(module):
        return contextlib.nullcontext()
    return Scope(uneven)


def _has_onlookers(module: nn.Module) -> bool:
    """Hooks and compiled code get plain tensors, and torch's attention is slower under any mode."""
    for child in module._modules.values():
        if child is not None:
            is_compiled = child._compiled_call_impl is not None or "_orig_mod" in child._modules
            if is_compiled or isinstance(child, torch.jit.ScriptModule | nn.MultiheadAttention):
                return True
            if is_observed(child) or _has_onlookers(child):
                return True
    return False


class Scope(TorchFunctionMode):
    def __init__(self, uneven: str) -> None:
        super().__init__()
        self._uneven = uneven
        self._waiting: Waiting = {}
        self._saved: list[Saved] = []
        self._context = autograd_context()

    @property
    def is_active(self) -> bool:
        """A checkpoint is run again without this mode, and a Function's result must be plain."""
        return THREAD.scope is self and autograd_context() == self._context and not is_recorded()

    def __enter__(self) -> Scope:
        self._outer, THREAD.scope = THREAD.scope, self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        THREAD.scope = self._outer
        self._saved.clear()
        for x in self._deferred():
            built(x)

    def _deferred(self) -> list[Deferred]:
        """The latest first. No weak reference is kept, since one would stop `built`."""
        alive = [reference() for reference in reversed(list(self._waiting.values()))]
        return [x for x in alive if x is not None]

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        handler = _HANDLERS.get(func)
        if handler is not None and args and not (kwargs and "out" in kwargs) and self.is_active:
            result = handler(self, func, args, kwargs or {})
            if result is not None:
                return result
        if self._waiting or self._saved:
            self._before_writes(written_by(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _before_writes(self, targets: list[Tensor]) -> None:
        memory = {memory_of(target) for target in targets if type(target) is not Deferred}
        if not memory:
            return
        for x in self._deferred():
            lazy = lazy_of(x)
            if lazy and not memory.isdisjoint(map(memory_of, lazy.inputs)):
                built(x)
        for saved in self._saved:
            if memory_of(saved.alias) in memory:
                saved.move_to_copy()

    def _operand(self, x: object) -> Lazy | None:
        """numpy writes unseen to memory that it shares, and such memory cannot be resized."""
        if type(x) is Deferred:
            return lazy_of(x) if len(x.promise.lineage) < _MOST_STEPS else None
        if not isinstance(x, Tensor) or not is_plain(x) or x.dim() < 3 or x.numel() == 0:
            return None
        return Lazy.of(x) if x.untyped_storage().resizable() else None

    def _is_large(self, tensors: Sequence[object], may_fold: bool) -> bool:
        """Slabs need a larger tensor to pay than an op's own padding does."""
        if any(type(x) is Deferred for x in tensors):
            return True
        plain = [x for x in tensors if type(x) is Tensor and x.layout is torch.strided]
        if not plain or not (may_fold or self._uneven == "auto"):
            return False
        limits = limits_on(plain[0].device.type)
        return sum(x.nbytes for x in plain) >= (limits.avoided if may_fold else limits.sliced)

    def _pad(self, _func: object, args: Any, kwargs: Any) -> Tensor | None:
        x, given, mode, value = _pad_arguments(*args, **kwargs)
        if not isinstance(value, int | float | None) or not all(
            hasattr(n, "__index__") for n in given
        ):
            return None
        amounts = list(map(operator.index, given))
        is_large = self._is_large([x], may_fold=mode == "constant" or not any(amounts))
        input = self._operand(x) if is_large else None
        lazy = input and input.padded(amounts, mode, value)
        return lazy and defer(lazy, self._waiting, [x])

    def _cat(self, _func: object, args: Any, kwargs: Any) -> Tensor | None:
        tensors, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        if type(dim) is not int or dim in (0, 1) or not self._is_large(tensors, may_fold=False):
            return None
        parts = [part for part in map(self._operand, tensors) if part is not None]
        rank = len(parts[0].description.shape) if parts else 0
        if len(parts) != len(tensors) or not -rank <= dim < rank or dim % rank < 2:
            return None
        lazy = borders.joined(parts, dim % rank)
        return lazy and defer(lazy, self._waiting, tensors)

    def _getitem(self, _func: object, args: Any, _kwargs: Any) -> Tensor | None:
        x, index = args
        lazy = self._operand(x) if type(x) is Deferred else None
        box = lazy and _box_of(index, lazy.description.shape)
        return view_of(x, box) if box else None

    def _clone(self, _func: object, args: Any, kwargs: Any) -> Tensor | None:
        """A cache of the last frames needs only those."""
        lazy = lazy_of(args[0])
        if lazy is None or kwargs or not isinstance(lazy.description, borders.Slice):
            return None
        with without_autocast(lazy.inputs[0]):
            cells = lazy.description.read(borders.whole_box(lazy.description.shape), lazy.inputs)
        return cells.clone(memory_format=lazy.description.memory_format)

    def _cast(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """One that changes nothing returns the tensor itself."""
        x, *others = args
        lazy = lazy_of(x)
        if lazy is None or "memory_format" in kwargs or Deferred in map(type, others):
            return None
        empty = lazy.inputs[0].new_empty(0)
        return x if func(empty, *others, **kwargs) is empty else None

    def _window(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        lazy = lazy_of(args[0])
        call = lazy and calls.read(func, args, kwargs)
        if not (lazy and call):
            return None
        if not call.needs_grad(lazy):
            return call.run(lazy, self._uneven)
        if any(input.is_inference() for input in lazy.inputs):
            return None
        saved = list(map(Saved, lazy.inputs))
        result = call.run(lazy._replace(inputs=tuple(s.alias for s in saved)), self._uneven)
        if result is not None:
            check_in_backward(result, [input.watch for input in saved], args[0].promise.lineage)
            if saved_tensor_hooks() is None:  # a hook has the alias's memory, which cannot be moved
                self._saved += saved
        return result


def _pad_arguments(
    input: Tensor, pad: Sequence[Any], mode: str = "constant", value: float | None = None
) -> tuple[Tensor, Sequence[Any], str, float | None]:
    return input, pad, mode, value


def _box_of(index: object, shape: Sequence[int]) -> Box | None:
    """None unless the index is made of plain slices, and leaves some cells."""
    parts: list[Any] = list(index) if type(index) is tuple else [index]
    if not all(part is ... or type(part) is slice for part in parts):
        return None
    if ... not in parts:
        parts.append(...)
    if parts.count(...) > 1 or len(parts) - 1 > len(shape):
        return None
    at = parts.index(...)
    parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + 1)
    ranges = [range(size)[part] for size, part in zip(shape, parts, strict=True)]
    if not all(cells and cells.step == 1 for cells in ranges):
        return None
    return tuple(slice(cells.start, cells.stop) for cells in ranges)


CATS = (torch.cat, torch.concat, torch.concatenate)
_HANDLERS: dict[object, Callable[[Scope, Any, Any, Any], Tensor | None]] = {
    F.pad: Scope._pad,
    Tensor.__getitem__: Scope._getitem,
    **dict.fromkeys(CATS, Scope._cat),
    **dict.fromkeys((Tensor.clone, torch.clone), Scope._clone),
    **dict.fromkeys((Tensor.to, Tensor.type_as, Tensor.float), Scope._cast),
    **dict.fromkeys(calls.FUNCTIONS, Scope._window),
}
