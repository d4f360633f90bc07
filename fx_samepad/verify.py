"""Checking a rewritten model against its original, at sizes that reach every residue."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from .errors import SamePadError, describe
from .graph.dialects import WINDOW_OPS
from .modules.copies import sandbox
from .modules.rehearsal import RandomState, is_only_thread, rehearse, run_example
from .outputs import Leaf, difference, leaves_in, nothing_to_compare
from .report import SPECIALIZED
from .trees import leaves_of, map_leaves

Shape = tuple[int, ...]
Inputs = tuple[Any, ...]

_MOST_RESIDUES = 64


def verify(original: Any, rewritten: Any, args: Inputs) -> list[Shape]:
    """Raise `SamePadError` unless both give the same outputs. Returns the shapes compared.

    Either may be a module, an ExportedProgram or any callable. Each runs as a copy, so only what it
    reaches through a global can change. Sizes that the original rejects are skipped, and so are
    those outside what `specialize_for` declared.
    An output that cannot be compared, that is empty or that is all NaN raises too.
    """
    if not isinstance(args, tuple):
        raise TypeError(
            f"args must be a tuple of example inputs such as (x,), not {type(args).__name__}"
        )
    pair = _Pair(original, rewritten)
    with _Strides() as strides:  # on a copy of its own, so that the two stay in step
        run_example(_runnable(original, "original"), args)
    start, compared = RandomState.now(), []
    try:
        for inputs in _variations(args, strides.seen):
            if pair.compare(inputs, is_example=inputs is args):
                compared.append(_leading(inputs))
    finally:
        if pair.draws or is_only_thread():
            start.restore()
    return compared


class _Pair:
    def __init__(self, original: object, rewritten: object) -> None:
        self._first, self._second = (
            _runnable(original, "original"),
            _runnable(rewritten, "rewritten"),
        )
        # Exporting a module may narrow its sizes, but the pass may not narrow a program's.
        self._narrowed = isinstance(rewritten, ExportedProgram) and not isinstance(
            original, ExportedProgram
        )
        self.draws = False  # they draw random numbers, so both have to start from one state

    def compare(self, inputs: Inputs, is_example: bool) -> bool:
        """Returns whether there was anything to compare, and raises if the two differ."""
        where, before = f"at input shape {_leading(inputs)}", RandomState.now()
        try:
            output = rehearse(self._first, inputs)
        except Exception as error:
            if is_example:
                raise SamePadError(
                    f"the model rejects the example inputs: {describe(error)}"
                ) from error
            return False
        expected = list(leaves_in(output))
        if self.draws:
            before.restore()
        actual = self._run_rewritten(inputs, is_example, where)
        if actual is None:
            return False
        if emptiness := nothing_to_compare(expected):
            if is_example:
                raise SamePadError(f"{where} there is nothing to compare: {emptiness}")
            return False
        problem = difference(expected, actual)
        if problem and not self.draws and RandomState.now() != before:
            self.draws = True
            return self.compare(inputs, is_example)
        if problem:
            raise SamePadError(f"{where} the outputs differ: {problem}")
        return True

    def _run_rewritten(self, inputs: Inputs, is_example: bool, where: str) -> list[Leaf] | None:
        """None for a size that the rewritten model was told it would not meet."""
        try:
            output = rehearse(self._second, inputs)
        except Exception as error:
            excluded = SPECIALIZED in str(error) or (
                self._narrowed and isinstance(error, AssertionError)
            )
            if excluded and not is_example:
                return None
            raise SamePadError(f"{where} the rewritten model fails: {describe(error)}") from error
        return list(leaves_in(output))


def _runnable(model: object, role: str) -> Callable[..., object]:
    model = model.module() if isinstance(model, ExportedProgram) else model
    if not callable(model):
        raise TypeError(f"{role} must be a model or a callable, not {type(model).__name__}")
    return sandbox(model)


class _Strides(TorchFunctionMode):
    """Notes the input size and the strides of each convolution and pool that has any."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[tuple[Shape, int]] = set()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = WINDOW_OPS.get(func)
        if op and args and op.kind != "conv_transpose":
            given = dict(zip(op.parameters, args, strict=False)) | (kwargs or {})
            strides = given.get("stride") or given.get("kernel_size") or 1
            size = tuple(args[0].shape[-(op.rank or args[0].dim() - 2) :])
            for stride in strides if isinstance(strides, tuple | list) else [strides]:
                if stride > 1:
                    self.seen.add((size, stride))
        return func(*args, **(kwargs or {}))


def _leading(inputs: Inputs) -> Shape:
    """The shape of the input with the most axes."""
    tensors = [leaf for leaf in leaves_of(inputs) if isinstance(leaf, Tensor)]
    return max((tuple(tensor.shape) for tensor in tensors), key=len, default=())


def _variations(args: Inputs, strides: set[tuple[Shape, int]]) -> Iterator[Inputs]:
    """The example, then larger inputs: each axis grown alone, then all of them together."""
    yield args
    shape = _leading(args)
    # Axis 1 is spatial in an unbatched or channels-last input. Elsewhere the original rejects it.
    axes = range(1, len(shape))
    offsets = _offsets(shape, strides)
    growths = [{axis: offset} for axis in axes for offset in offsets]
    for shift in (0, 1):
        growths += [
            {axis: offsets[(index + shift * axis) % len(offsets)] for axis in axes[1:]}
            for index in range(len(offsets))
        ]
    generator = torch.Generator().manual_seed(0)
    for growth in {tuple(sorted(growth.items())): growth for growth in growths if growth}.values():
        yield map_leaves(lambda leaf, by=growth: _grown(leaf, shape, by, generator), args)


def _offsets(shape: Shape, strides: set[tuple[Shape, int]]) -> list[int]:
    """A site's input grows by one cell when the model's grows by the strides before it."""
    levels: dict[Shape, set[int]] = defaultdict(set)
    for size, stride in strides:
        levels[size].add(stride)
    steps, offsets = {1}, {1, 2, 3}
    for size in sorted(levels, key=math.prod, reverse=True):
        most = min(max(levels[size]), _MOST_RESIDUES)
        offsets |= {step * count for step in steps for count in range(1, most + 1)}
        steps = {step * stride for step in steps for stride in levels[size]}
        steps = {step for step in steps if step <= 4 * max(shape)} or {1}
    return sorted(offsets)


def _grown(
    leaf: object, shape: Shape, growth: dict[int, int], generator: torch.Generator
) -> object:
    """A larger input, drawn from the example's values unless those are all alike."""
    if not isinstance(leaf, Tensor) or leaf.numel() == 0:
        return leaf
    sizes = list(leaf.shape)
    for axis, offset in growth.items():
        position = axis - len(shape) + leaf.dim()
        if position > 0 and sizes[position] == shape[axis]:
            sizes[position] += offset
    values = leaf.detach().flatten()
    if leaf.is_floating_point() and bool((values == values[0]).all()):
        return torch.randn(sizes, generator=generator).to(leaf)
    if sizes == list(leaf.shape):
        return leaf
    return values[torch.randint(len(values), sizes, generator=generator).to(leaf.device)]
