"""An op that reads a pad's input saves that for backward, and not the padded copy.

The user's code is free to overwrite the input afterwards, as in `x += conv(F.pad(x, ...))`. So the
op gets an alias with a version of its own, which can be moved to a copy before such a write.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import SamePadError
from .hooks import has_gradient_hooks

_OVERWRITTEN = (
    "the input of a padded convolution or pool was modified by an inplace operation, and backward "
    "needs it. Write `x = x + ...` for `x += ...`, or convert the model with uneven='pad'"
)
_BYPASSED = (
    "a convolution or pool read a large padded tensor in pieces, so that tensor gets no gradient. "
    "Register the hook, or call retain_grad(), before the op that reads it"
)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, x: Tensor) -> Tensor:
        return x.data

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Watch:
    """Tells whether a tensor has been written to, and keeps none of its memory alive."""

    def __init__(self, x: Tensor) -> None:
        self._counter: Tensor | None = None
        if not x.is_inference():  # such a tensor has no version
            self._counter, self._version = x.detach(), x._version
            with torch.inference_mode(False):
                self._counter.data = x.new_empty(0)

    @property
    def is_written(self) -> bool:
        return self._counter is not None and self._counter._version != self._version

    def stop(self) -> None:
        self._counter = None


class Saved:
    def __init__(self, input: Tensor) -> None:
        self.alias: Tensor = _Alias.apply(input)
        self.watch = Watch(input)

    def move_to_copy(self) -> None:
        if not self.watch.is_written:
            self.alias.data = self.alias.data.clone()
            self.watch.stop()


def check_in_backward(
    result: Tensor, watches: Sequence[Watch], bypassed: Sequence[list[Tensor]] = ()
) -> None:
    """torch checks no version of an alias, nor any under checkpointing.

    `bypassed` gets the padded tensors if they are built later. The op's gradient goes past them.
    """

    def check(_grads: object) -> None:
        if any(watch.is_written for watch in watches):
            raise SamePadError(_OVERWRITTEN)
        for padded in itertools.chain.from_iterable(bypassed):
            if padded.retains_grad or has_gradient_hooks(padded):
                raise SamePadError(_BYPASSED)

    if result.grad_fn is not None:
        result.grad_fn.register_prehook(check)
