"""Reading a checkpoint in torch's format from before 1.6, with none of its code run.

torch 2.16 reads that format only by running the file's code. It is five pickles in a row, of which
the fourth is the checkpoint and the fifth lists its storages. The bytes of those follow.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

_HEADERS = 3
_LENGTH_BYTES = 8  # in front of each storage
_DTYPES = {
    **{"Half": torch.float16, "Float": torch.float32, "Double": torch.float64},
    **{"Char": torch.int8, "Short": torch.int16, "Int": torch.int32, "Long": torch.int64},
    **{"Byte": torch.uint8, "Bool": torch.bool, "BFloat16": torch.bfloat16},
    **{"ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
}
_KNOWN: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "__builtin__.set": set,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    **dict.fromkeys(
        ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"),
        lambda cells, offset, shape, strides, *_: cells.as_strided(shape, strides, offset),
    ),
    **{f"torch.{name}Storage": dtype for name, dtype in _DTYPES.items()},
    **{f"torch.cuda.{name}Storage": dtype for name, dtype in _DTYPES.items()},
}


class _Reader(pickle.Unpickler):
    """Unpickles tensors and containers, and builds a placeholder for any other name."""

    def __init__(self, file: IO[bytes], placeholder_for: Callable[[str], type]) -> None:
        super().__init__(file, encoding="latin1")
        self._placeholder_for = placeholder_for
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        return _KNOWN.get(path) or self._placeholder_for(path)

    def persistent_load(self, pid: Any) -> object:
        if pid[0] == "module":  # a class, beside its source
            return pid[1]
        _, dtype, key, _device, length, view = pid
        if view is not None:
            raise ValueError("it holds a view of a storage")
        if key not in self.storages:
            self.storages[key] = torch.empty(length, dtype=dtype, device="cpu")
        return self.storages[key]


def read_old_format(file: IO[bytes], placeholder_for: Callable[[str], type]) -> object:
    magic, *_ = [_Reader(file, placeholder_for).load() for _ in range(_HEADERS)]
    if magic != torch.serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError("it is no file of torch.save")
    reader = _Reader(file, placeholder_for)
    stored = reader.load()
    for key in _Reader(file, placeholder_for).load():
        memory = reader.storages.pop(key).view(torch.uint8).numpy()
        file.read(_LENGTH_BYTES)
        if file.readinto(memory) != memory.nbytes:  # type: ignore[attr-defined]
            raise pickle.UnpicklingError("it ends too early")
    if reader.storages:
        raise pickle.UnpicklingError("it lacks the values of a tensor")
    return stored
