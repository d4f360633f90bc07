"""What torch is doing around an eager call. It has no public way to ask most of this."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd import forward_ad


class _Thread(threading.local):
    scope: Any = None  # the innermost `deferring.Scope`


THREAD = _Thread()


@contextlib.contextmanager
def nothing_deferred() -> Iterator[None]:
    scope, THREAD.scope = THREAD.scope, None
    try:
        yield
    finally:
        THREAD.scope = scope


def is_eager(x: object) -> bool:
    """Whether `x` is one real tensor, and not a stand-in for tensors of other sizes."""
    return type(x) is Tensor and not is_recorded()


def is_recorded() -> bool:
    """Whether a compiler, an exporter or `torch.jit.trace` is running the code."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_plain(x: Tensor) -> bool:
    """Whether ops on `x` do nothing but compute floats and record them for backward."""
    if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided:
        return False
    if not x.is_floating_point() or x.is_nested or x.is_meta:
        return False
    return not (is_transformed() or _functorch.is_legacy_batchedtensor(x))


def is_transformed() -> bool:
    """By `torch.func`, forward-mode autograd or `make_fx`."""
    if _functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0:
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def saved_tensor_hooks() -> object:
    """The hooks that checkpointing or offloading has set; None if there are none."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def autograd_context() -> object:
    """It changes inside a checkpoint, and inside the `forward` of an `autograd.Function`."""
    return saved_tensor_hooks(), torch._C._is_fwd_grad_enabled()


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager[object]:
    device = like.device.type
    is_on = torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()
