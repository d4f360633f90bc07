"""Reading a tensor's shape, or the numbers in a small one, whoever runs or traces the call."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from .dynamo import constant_result

_CHANGED = "an integer tensor that the padding follows was changed after compiling or exporting"


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    if torch.jit.is_tracing():  # there `shape` gives traced sizes, which warn when compared
        return tuple(torch.ops.aten.sym_size(tensor))
    return tensor.shape


def has_values(
    tensor: Tensor, dtype: torch.dtype, values: tuple[int, ...], in_state_dict: bool, in_call: bool
) -> bool:
    """Whether the tensor holds these numbers. In a call, a graph also gets assertions of that."""
    if tensor.dtype is not dtype or not _equals(tensor, values):
        return False
    # Dynamo has no guard on a tensor's values, and a program can be given another `state_dict`.
    is_exported = in_state_dict and torch.compiler.is_exporting()
    if in_call and (torch.compiler.is_dynamo_compiling() or is_exported):
        for index, value in enumerate(values):
            torch._assert_async(tensor.reshape(-1)[index] == value, _CHANGED)
    return True


@constant_result
def _equals(tensor: Tensor, values: tuple[int, ...]) -> bool:
    if not torch.compiler.is_compiling() and not isinstance(tensor, FakeTensor):
        return _listed(tensor) == values
    real = real_tensor(tensor)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return real is not None and _listed(real) == values


def _listed(tensor: Tensor) -> tuple[int, ...]:
    values = tensor.tolist()
    return tuple(values) if isinstance(values, list) else (values,)


def real_tensor(fake: Tensor) -> Tensor | None:
    """Return the tensor that export has swapped for a fake one. Only its converter knows that."""
    if not isinstance(fake, FakeTensor):
        return fake
    converter = fake.fake_mode.fake_tensor_converter
    for real, number in converter.meta_converter.describer.lookup_tensor.items():
        if converter.tensor_memo.get(number) is fake:
            return real
    return None
