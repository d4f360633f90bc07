"""The tensor that stands for a pad or a `cat` until something needs its cells.

Once it is built, the very same Python object becomes the plain tensor. So code that has stored it
holds what it would have held without fx_samepad.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import SamePadError
from ..trees import map_leaves
from .borders import Box, Description, Lazy, Slice
from .saved import Watch
from .state import saved_tensor_hooks, without_autocast

_PROPERTIES = "shape dtype device ndim layout requires_grad is_cuda is_cpu is_nested is_sparse"
_METHODS = "size dim ndimension numel element_size is_floating_point is_complex __len__"
_NEED_NO_CELLS = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
)

# The deferred tensors that are alive and not built, by their ids.
Waiting = dict[int, "weakref.ref[Deferred]"]


class Promise:
    """How to build one deferred tensor. A slice of another is a view of that `base`."""

    def __init__(
        self, lazy: Lazy, waiting: Waiting, operands: Sequence[object], base: Deferred | None
    ) -> None:
        self.lazy, self.waiting, self.base = lazy, waiting, base
        self.built: Tensor | None = None
        # For this tensor and each deferred one that it is made from: the plain one, once built.
        self.lineage: list[list[Tensor]] = [[]]
        for operand in operands:
            self.lineage += operand.promise.lineage if type(operand) is Deferred else []
        self._watches = list(map(Watch, lazy.inputs))
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def checked(self) -> Lazy:
        if any(watch.is_written for watch in self._watches):
            raise SamePadError(
                "code outside of torch wrote to a tensor whose pad was put off. "
                "Clone the tensor before you pad it."
            )
        return self.lazy

    def build(self) -> Tensor:
        if self.built is None:
            inference, grad = self._modes
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                self.built = self._view() if self.base is not None else self._copy()
            del self.lazy
        return self.built

    def _view(self) -> Tensor:
        assert isinstance(self.lazy.description, Slice)
        return built(self.base)[self.lazy.description.box]

    def _copy(self) -> Tensor:
        with without_autocast(self.lazy.inputs[0]), _saving_only_shapes():
            return self.checked().build()


def _saving_only_shapes() -> contextlib.AbstractContextManager[object]:
    """A checkpoint counts what is saved, and may not build a tensor at the same point twice.

    A pad's backward needs only the shape of its input, so the checkpoint is not told of it.
    """
    if saved_tensor_hooks() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.new_empty(()).expand(x.shape), lambda x: x
    )


class Deferred(Tensor):
    promise: Promise

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_CELLS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return _call_on_built(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """TorchScript and C++ extensions come this way. Autograd has seen the call already."""
        args, kwargs = map_leaves(_cells_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def _cells_of(value: Any) -> Any:
    return built(value).detach() if type(value) is Deferred else value


def _call_on_built(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves(built, (args, kwargs or {}))
    return func(*args, **kwargs)


def lazy_of(x: Tensor) -> Lazy | None:
    """None for a tensor that has its cells, or is a view of one that does."""
    if type(x) is not Deferred or x.promise.built is not None:
        return None
    base = x.promise.base
    return x.promise.checked() if base is None or lazy_of(base) else None


def defer(
    lazy: Lazy, waiting: Waiting, operands: Sequence[object], base: Deferred | None = None
) -> Deferred:
    if not torch.is_grad_enabled():
        detached = (x.detach() if x.requires_grad else x for x in lazy.inputs)
        lazy = Lazy(lazy.description, tuple(detached))
    needs_grad = any(input.requires_grad for input in lazy.inputs)
    x = (_WithHistory.apply if needs_grad else _without_cells)(lazy.description, *lazy.inputs)
    x.promise, key = Promise(lazy, waiting, operands, base), id(x)
    waiting[key] = weakref.ref(x, lambda _: waiting.pop(key, None))
    return x


def view_of(x: Deferred, box: Box) -> Deferred:
    lazy = x.promise.lazy
    return defer(Lazy(Slice(lazy.description, box), lazy.inputs), x.promise.waiting, [x], base=x)


def built(value: Any) -> Any:
    """The plain tensor for a deferred one, and any other value as it is."""
    if type(value) is not Deferred:
        return value
    promise = value.promise
    real = promise.build()
    promise.waiting.pop(id(value), None)
    try:
        with torch._C.DisableTorchFunction():
            torch.utils.swap_tensors(value, real)
    except RuntimeError:  # C++ holds one of them, so it goes on as a wrapper of the plain tensor
        value = real
    else:
        delattr(real, "promise")
        vars(value).update(vars(real))  # what the user's code has set on it
    promise.lineage[0].append(value)
    return value


def _without_cells(description: Description, like: Tensor, *_others: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(
        Deferred, description.shape, dtype=like.dtype, device=like.device
    )


class _WithHistory(torch.autograd.Function):
    """An `autograd.Function` takes its inputs' history without a call that anything could see."""

    @staticmethod
    def forward(ctx: Any, description: Description, *inputs: Tensor) -> Any:
        ctx.description, ctx.shapes = description, [input.shape for input in inputs]
        return _without_cells(description, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad(), without_autocast(grad):
            # Padding is linear, so any values serve.
            inputs = [grad.new_zeros(shape, requires_grad=True) for shape in ctx.shapes]
            padded = ctx.description.build(inputs)
        return None, *torch.autograd.grad(padded, inputs, grad, create_graph=is_recorded)
