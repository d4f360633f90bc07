"""The numbers that `torch.jit.trace` takes from sizes and keeps as constants.

In a trace a size is a tensor. Python's `max`, `math.ceil` or `if` takes its value, and the tracer
only warns. Here each such tensor is compared with that value in the graph, so that the file fails
wherever the two differ. If that happens at sizes near the example's, no file is written.
"""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...copying.copies import sandbox
from ...errors import SamePadError
from ...graph.nodes.dialects import is_model_file
from ...trees import leaves_of
from ...verification.inputs import Inputs, outputs_on
from ..sizes.declared import OpenSizes
from ..sizes.guards import Sizes, example_sizes, holds
from ..sizes.limits import Limits
from ..sizes.trials import with_sizes

_READS_A_SIZE = (Tensor.size, Tensor.shape.__get__, Tensor.numel, torch.numel)  # type: ignore[attr-defined]


def _count_of_chunks(input: Tensor, chunks: Any, dim: int = 0) -> Any:
    return _count_of_splits(input, (input.size(dim) + chunks - 1) // chunks, dim)


def _count_of_splits(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> Any:
    if isinstance(step := split_size_or_sections, tuple | list):
        return None
    return (tensor.size(dim) + step - 1) // step


def _count_of_rows(input: Tensor, dim: int = 0) -> Any:
    return input.size(dim)


# The parameters have torch's names. Its Python functions hand the size of a split on by position.
_COUNTS_OF_PIECES: dict[object, Callable[..., Any]] = {
    **dict.fromkeys([torch.chunk, Tensor.chunk], _count_of_chunks),
    **dict.fromkeys([torch.split, Tensor.split], _count_of_splits),
    **dict.fromkeys([torch.unbind, Tensor.unbind], _count_of_rows),
}


class Number(NamedTuple):
    value: object
    line: str  # of the model's code


class FrozenSizes(TorchFunctionMode):
    """While a trace runs, follows what is computed from sizes, and notes what leaves the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: list[Number] = []
        self._mismatches: list[Tensor] = []
        self._sizes: dict[int, Tensor] = {}  # kept alive, so that no id is used again

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sizes = [x for x in _tensors((args, kwargs)) if id(x) in self._sizes]
        if func is Tensor.__len__ and torch.jit.is_tracing():
            sizes = [args[0].size(0)]
        if not sizes:
            result = func(*args, **kwargs)
        else:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", torch.jit.TracerWarning)
                result = func(*args, **kwargs)
                warned = any(each.category is torch.jit.TracerWarning for each in caught)
                if warned and not isinstance(result, str):  # a message computes nothing
                    for size in sizes:
                        self._freeze(size)
        if func in _COUNTS_OF_PIECES and torch.jit.is_tracing():
            self._freeze_count(_COUNTS_OF_PIECES[func](*args, **kwargs))
        if sizes or func in _READS_A_SIZE:
            # What has more axes is a feature map that was only shaped by a size.
            self._sizes |= {id(x): x for x in _tensors(result) if x.dim() <= 1}
        return result

    def with_mismatch(self, module: nn.Module, args: object, output: object) -> object:
        """As a forward hook, add an output that counts the sizes which differ from frozen ones."""
        return (output, sum(self._mismatches)) if self.numbers else output

    def _freeze_count(self, count: Tensor | None) -> None:
        """Note the length of a list of tensors, which the tracer freezes with no warning."""
        if count is not None:
            with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
                self._freeze(count)

    def _freeze(self, size: Tensor) -> None:
        if not size.is_floating_point():
            size = size.long()
        value = size.tolist()
        self.numbers.append(Number(value, _line_of_the_model()))
        self._mismatches.append((size != size.new_tensor(value)).long().sum())


def _tensors(value: object) -> Iterator[Tensor]:
    for leaf in leaves_of(value):
        if isinstance(leaf, slice):
            yield from _tensors([leaf.start, leaf.stop, leaf.step])
        elif isinstance(leaf, torch.Size):
            yield from _tensors(list(leaf))
        elif isinstance(leaf, Tensor):
            yield leaf


def _line_of_the_model() -> str:
    frames = [frame for frame in traceback.extract_stack() if is_model_file(frame.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "an unknown line"


def refuse_if_they_vary(module: nn.Module, sizes: OpenSizes, limits: Limits) -> None:
    """Raise if a frozen number is another at a nearby size that `limits` do not rule out."""
    expected = _frozen_at(module, sizes.inputs)
    if not expected:
        return
    for size, trial in _nearby(sizes, limits):
        found = _frozen_at(module, with_sizes(sizes.inputs, limits.axes, trial))
        for number, other in zip(expected, found, strict=False):
            if number.value != other.value:
                raise SamePadError(
                    f"with dynamo=False, the trace keeps a value that {number.line} takes from a "
                    f"size, and that value is another at {size} = {trial[size]}. Leave out "
                    "dynamo=False, or export at a fixed size, such as "
                    f"{size} = {limits.axes[size].example}."
                )


def _nearby(sizes: OpenSizes, limits: Limits) -> Iterator[tuple[sympy.Symbol, Sizes]]:
    for size, axis in limits.axes.items():
        for n in (axis.example + 1, axis.example * 2) if axis.place in sizes.declared else ():
            trial = example_sizes(limits.axes) | {size: n}
            if holds(limits.conditions, trial):
                yield size, trial


class _Call(nn.Module):
    """A call with any inputs and outputs, in a form that `torch.jit.trace` takes."""

    def __init__(self, module: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.module, self.inputs = module, inputs

    def forward(self, token: Tensor) -> Tensor:
        args, kwargs = self.inputs
        self.module(*args, **kwargs)
        return token


def _frozen_at(module: nn.Module, inputs: Inputs) -> list[Number]:
    """The numbers that a trace on these inputs freezes; none if the model rejects them."""
    frozen, trial = FrozenSizes(), sandbox(module)

    def trace(*args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), frozen:
            torch.jit.trace(_Call(trial, (args, kwargs)), torch.zeros(()), check_trace=False)

    return [] if outputs_on(trace, inputs) is None else frozen.numbers
