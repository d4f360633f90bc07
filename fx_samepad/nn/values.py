"""Reading the numbers in a small integer tensor, whoever is running or tracing the call."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from .dynamo import constant_result

_CHANGED = "an integer tensor that the padding follows was changed after compiling or exporting"


def has_values(
    tensor: Tensor, dtype: torch.dtype, values: tuple[int, ...], in_state_dict: bool
) -> bool:
    if tensor.dtype is not dtype or not _equals(tensor, values):
        return False
    # Dynamo has no guard on a tensor's values, and a program can be given another `state_dict`.
    if torch.compiler.is_dynamo_compiling() or (in_state_dict and torch.compiler.is_exporting()):
        for index, value in enumerate(values):
            torch._assert_async(tensor.reshape(-1)[index] == value, _CHANGED)
    return True


@constant_result
def _equals(tensor: Tensor, values: tuple[int, ...]) -> bool:
    if not torch.compiler.is_compiling() and not isinstance(tensor, FakeTensor):
        return _listed(tensor) == values
    real = _real_tensor(tensor) if isinstance(tensor, FakeTensor) else tensor
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return real is not None and _listed(real) == values


def _listed(tensor: Tensor) -> tuple[int, ...]:
    values = tensor.tolist()
    return tuple(values) if isinstance(values, list) else (values,)


def _real_tensor(fake: FakeTensor) -> Tensor | None:
    """Export swaps a module's buffers for fake ones. Only its converter knows the real ones."""
    converter = fake.fake_mode.fake_tensor_converter
    for real, number in converter.meta_converter.describer.lookup_tensor.items():
        if converter.tensor_memo.get(number) is fake:
            return real
    return None
