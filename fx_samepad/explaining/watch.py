"""The padded copies of one real call, found by watching the ATen ops that it runs.

No proof and no graph pass takes part, so this also sees the pads that those miss.
"""

from __future__ import annotations

import inspect
import traceback
import weakref
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage, fx, nn
from torch.export import ExportedProgram

# Only at this level do `padding='same'` and `padding_mode` show their pads.
from torch.utils._python_dispatch import TorchDispatchMode

from ..copying.copies import sandbox
from ..copying.rehearsal import run_example
from ..graph.nodes.dialects import site_name

_PADS = ("constant_pad_nd", "reflection_pad", "replication_pad")
_WINDOWS = ("convolution", "max_pool", "avg_pool")
_BLANKS = ("empty", "new_empty", "zeros", "new_zeros")  # a circular pad fills one in
_COPIES = ("clone", "_to_copy")


class Copy(NamedTuple):
    """A padded input of a convolution or pool, or the crop of its output."""

    op: str  # the path of the module that ran that op
    maker: str  # and of the one that made the copy
    kernel: tuple[int, ...] | None  # of a convolution
    size: int  # in bytes, with those of the copies that it was made from
    is_crop: bool = False


class Watched(NamedTuple):
    copies: list[Copy]
    flipped: int  # bytes


@dataclass
class _Padded:
    maker: str
    size: int
    stride: int | None = None  # of the axis along which `cat` made it


def watch(
    model: nn.Module | ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
) -> Watched:
    """Runs a copy of the model without gradients."""
    module = sandbox(model.module() if isinstance(model, ExportedProgram) else model)
    runs: list[Watched] = []

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        watcher = _Watcher(module)
        with watcher:
            result = watcher.call(args, kwargs)
        runs.append(Watched(watcher.copies, watcher.flipped))
        return result

    run_example(run, (args, kwargs or {}))
    return runs[0]


class _Stepper(fx.Interpreter):
    node: fx.Node | None = None

    def run_node(self, n: fx.Node) -> Any:
        self.node = n
        return super().run_node(n)


class _Watcher(TorchDispatchMode):
    """Tensors are known by their storage, so that a view of a copy counts as that copy."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.copies: list[Copy] = []
        self.flipped = 0
        self._root = root
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._stepper = _Stepper(root) if isinstance(root, fx.GraphModule) else None
        self._padded = weakref.WeakKeyDictionary[UntypedStorage, _Padded]()
        self._outputs = weakref.WeakKeyDictionary[UntypedStorage, tuple[Copy, tuple[int, ...]]]()
        self._blanks = weakref.WeakSet[UntypedStorage]()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if self._stepper is None:
            return self._root(*args, **kwargs)
        bound = inspect.signature(self._root.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return self._stepper.run(*bound.args, *bound.kwargs.values())

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name.startswith(_WINDOWS):
            self._see_window(name, args, result[0] if isinstance(result, tuple) else result)
        elif name == "constant_pad_nd" and min(args[1], default=0) < 0 and max(args[1]) <= 0:
            self._see_copy(args[0], result)
        elif name.startswith(_PADS):
            self._see_pad([args[0]], result)
        elif name == "cat" and len(args[0]) > 1:
            self._see_pad(args[0], result, result.stride(args[1] if len(args) > 1 else 0))
        elif name in _BLANKS:
            self._blanks.add(result.untyped_storage())
        elif name == "copy_":
            self._see_filling(args[0], args[1])
        elif name in _COPIES:
            self._see_copy(args[0], result)
        elif name == "flip":
            self.flipped += result.nbytes
        return result

    def _see_pad(self, operands: list[Tensor], result: Tensor, stride: int | None = None) -> None:
        earlier = [self._padded_input(operand) for operand in operands]
        size = result.untyped_storage().nbytes() + sum(pad.size for pad in earlier if pad)
        self._padded[result.untyped_storage()] = _Padded(self._place(), size, stride)

    def _see_filling(self, part: Tensor, operand: Tensor) -> None:
        storage = part.untyped_storage()
        if storage in self._blanks and part.nbytes < storage.nbytes():
            self._see_pad([operand], part)
        self._blanks.discard(storage)

    def _see_copy(self, operand: Tensor, result: Tensor) -> None:
        if pad := self._padded_input(operand):
            self._padded[result.untyped_storage()] = replace(pad, stride=None)
        elif made_by := self._outputs.get(operand.untyped_storage()):
            op, shape = made_by
            is_alike = result.dim() == len(shape) and result.shape[:2] == shape[:2]
            is_within = is_alike and all(a <= b for a, b in zip(result.shape, shape, strict=True))
            if is_within and result.shape != shape:
                self.copies.append(op._replace(size=result.nbytes, is_crop=True))

    def _see_window(self, name: str, args: tuple[Any, ...], result: Tensor) -> None:
        kernel = tuple(args[1].shape[2:]) if name == "convolution" else None
        place = self._place()
        op = Copy(place, place, kernel, 0)
        self._outputs[result.untyped_storage()] = op, tuple(result.shape)
        if pad := self._padded_input(args[0], kernel):
            self.copies.append(op._replace(maker=pad.maker, size=pad.size))
            pad.size = 0  # a second op that reads it copies nothing more

    def _padded_input(self, x: Tensor, kernel: tuple[int, ...] | None = None) -> _Padded | None:
        """A `cat` along the batch, the channels or an axis that no window spans is no pad."""
        pad = self._padded.get(x.untyped_storage())
        dims = [dim for dim in range(2, x.dim()) if kernel is None or kernel[dim - 2] > 1]
        spanned = [x.stride(dim) for dim in dims if x.size(dim) > 1]
        return pad if pad and pad.stride in (None, *spanned) else None

    def _place(self) -> str:
        """The innermost module that is running. Hooks would tell too, but change what runs."""
        for frame, _ in traceback.walk_stack(None):
            module = frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None
            if id(module) in self._paths:
                return self._paths[id(module)]
        return site_name(self._stepper.node) if self._stepper and self._stepper.node else ""
