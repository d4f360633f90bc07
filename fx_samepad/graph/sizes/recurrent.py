"""Keeping the length of a recurrent layer's input open, as a codec's LSTM needs.

torch works out the shape of such a layer's result by running it step by step, which fixes the
length. No public API replaces that rule, so this changes the two tables that hold it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..nodes.dialects import aten

_OPS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

Kernel = Callable[..., tuple[Tensor, ...]]


@contextlib.contextmanager
def open_sequence_lengths() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for op in _OPS:
            kernel = functools.partial(_shapes_only, decomposition_table[op])
            stack.callback(op._dispatch_cache.clear)
            stack.callback(op.py_kernels.__setitem__, _COMPOSITE, op.py_kernels[_COMPOSITE])
            stack.callback(decomposition_table.__setitem__, op, decomposition_table[op])
            op.py_kernels[_COMPOSITE] = decomposition_table[op] = kernel
            op._dispatch_cache.clear()
        yield


def unrolling_rules() -> dict[Any, Callable[..., Any]]:
    """The decompositions that write each recurrent layer out cell by cell."""
    return {op: decomposition_table[op] for op in _OPS}


def _shapes_only(unrolled: Kernel, x: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    """A recurrent op's shapes, from one step. A tracer that looks inside gets all steps."""
    batch_first = operands[-1]
    length = x.size(1 if batch_first else 0)
    if isinstance(length, int) or get_proxy_mode() is not None:
        return unrolled(x, *operands)
    batch = x.size(0 if batch_first else 1)
    step, *state = unrolled(x.new_empty(1, batch, x.size(2)), *operands[:-1], False)
    result = step.new_empty(length, batch, step.size(2))
    return result.transpose(0, 1) if batch_first else result, *state
