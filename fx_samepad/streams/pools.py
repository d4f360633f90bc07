"""Rules for the length of a pool's result that hold at every length of its input.

torch's rule for `max_pool1d` fixes the length, and the one for `ceil_mode` branches on a remainder.
No public API replaces either.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..core.geometry import Window
from ..graph.nodes.dialects import aten


@contextlib.contextmanager
def open_pooled_lengths() -> Iterator[None]:
    op, composite = aten.max_pool1d.default, torch._C.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        stack.callback(op._dispatch_cache.clear)
        stack.enter_context(mock.patch.dict(op.py_kernels, {composite: _max_pool1d}))
        rule = "torch._meta_registrations.pooling_output_shape_pad_lr"
        stack.enter_context(mock.patch(rule, _pooled_length))
        op._dispatch_cache.clear()
        yield


def _max_pool1d(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return aten.max_pool1d_with_indices(x, *args, **kwargs)[0]


def _pooled_length(
    length: int, kernel: int, before: int, after: int, stride: int, dilation: int, ceil_mode: bool
) -> int:
    spare = before + after - Window(kernel, stride, dilation).extent
    if ceil_mode:  # a last window may reach past the end, but has to start in front of it
        spare = min(spare + stride - 1, before - 1)
    return (length + spare) // stride + 1
