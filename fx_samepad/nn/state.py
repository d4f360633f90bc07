"""What torch is doing around a call. It has no public way to ask all of this."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad


def is_eager(x: object) -> bool:
    """Whether `x` is one real tensor, and not a stand-in for tensors of other sizes."""
    return type(x) is Tensor and not is_recorded()


def is_recorded() -> bool:
    """Whether a compiler, an exporter or `torch.jit.trace` is running the code."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode autograd or `make_fx` is running the code."""
    if _functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0:
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0
