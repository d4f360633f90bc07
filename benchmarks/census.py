"""The pads that a real run executes, to check a report against. No code of the pass is used."""

from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_OPS = ("conv", "max_pool", "avg_pool")
_KEEP_THE_PAD = ("__getitem__", "to", "contiguous", "float", "type_as")


class Census(NamedTuple):
    fed: set[str]  # the modules whose convolution or pool was given the result of a pad
    copies: list[tuple[str, int]]  # the mode of each pad, or "crop", and the cells of its result


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.census = Census(set(), [])
        self.running: list[tuple[str, nn.Module]] = []
        self._padded: dict[int, torch.Tensor] = {}  # holding them keeps their ids apart

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        path, module = self.running[-1]
        is_padded = bool(args) and id(args[0]) in self._padded
        is_padding_mode = getattr(module, "padding_mode", "zeros") != "zeros"
        if name == "pad" and not is_padding_mode:
            mode = args[2] if len(args) > 2 else kwargs.get("mode", "constant")
            amounts = args[1] if len(args) > 1 else kwargs["pad"]
            is_crop = min(amounts) < 0 and max(amounts) <= 0
            self.census.copies.append(("crop" if is_crop else mode, result.numel()))
            if not is_crop:
                self._padded[id(result)] = result
        elif is_padded and name in _KEEP_THE_PAD:
            self._padded[id(result)] = result
        elif is_padded and name.startswith(_OPS):
            self.census.fed.add(path)
        return result


def take_census(model: nn.Module, *inputs: object) -> Census:
    """A hook would send a converted module to its own code, so this watches `_call_impl`."""
    watch, paths = _Watch(), {module: path for path, module in model.named_modules()}
    call = nn.Module._call_impl

    def watched(module: nn.Module, *args: object, **kwargs: object) -> object:
        watch.running.append((paths.get(module, ""), module))
        try:
            return call(module, *args, **kwargs)
        finally:
            watch.running.pop()

    with mock.patch.object(nn.Module, "_call_impl", watched), torch.no_grad(), watch:
        model(*inputs)
    return watch.census


def without_a_row(model: nn.Module, fed: set[str], names: list[str]) -> set[str]:
    """The fed modules that no row names. A row may be that of the module which holds the pad."""
    rows = {"" if name == type(model).__name__ else name for name in names}
    others = rows - fed

    def is_named(path: str) -> bool:
        parent = path.rpartition(".")[0]
        holders = [name for name in others if not name or path.startswith(f"{name}.")]
        siblings = [name for name in others if name.rpartition(".")[0] == parent]
        return bool(path in rows or holders or siblings)

    return {path for path in fed if not is_named(path)}
