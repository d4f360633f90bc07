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

from .copies import rehearsal, run_example, sandbox
from .errors import SamePadError, describe
from .graph.dialects import WINDOW_OPS
from .report import SPECIALIZED
from .trees import leaves_of, map_leaves

Shape = tuple[int, ...]

# The largest difference allowed, as a share of the output's largest magnitude.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.complex64: 2e-4}
_LOW_PRECISION = 3e-2
_MOST_RESIDUES = 64


def verify(original: Any, rewritten: Any, args: tuple[Any, ...]) -> list[Shape]:
    """Raise `SamePadError` unless both give the same outputs. Returns the shapes compared.

    Either may be a module, an ExportedProgram or any callable; neither is changed. Sizes that
    the original rejects are skipped, and so are those outside what `specialize_for` declared.
    """
    if not isinstance(args, tuple):
        raise TypeError(
            f"args must be a tuple of example inputs such as (x,), not {type(args).__name__}"
        )
    # Exporting a module may narrow its sizes, but the pass may not narrow a program's.
    narrowed = isinstance(rewritten, ExportedProgram) and not isinstance(original, ExportedProgram)
    first, second = _runnable(original, "original"), _runnable(rewritten, "rewritten")
    with _Strides() as strides:
        run_example(first, args)
    compared = []
    for inputs in _variations(args, strides.seen):
        shape = _leading(inputs)
        try:
            expected = _run(first, inputs)
        except Exception:
            continue
        try:
            actual = _run(second, inputs)
        except Exception as error:
            guarded = SPECIALIZED in str(error) or (narrowed and isinstance(error, AssertionError))
            if guarded and inputs is not args:
                continue
            raise SamePadError(
                f"at input shape {shape} the rewritten model fails: {describe(error)}"
            ) from error
        if problem := _difference(expected, actual):
            raise SamePadError(f"at input shape {shape} the outputs differ: {problem}")
        compared.append(shape)
    return compared


def _runnable(model: Any, role: str) -> Callable[..., Any]:
    model = model.module() if isinstance(model, ExportedProgram) else model
    if not callable(model):
        raise TypeError(f"{role} must be a model or a callable, not {type(model).__name__}")
    return sandbox(model)


def _run(model: Callable[..., Any], inputs: tuple[Any, ...]) -> list[Any]:
    with rehearsal():  # both models start from one random state, so that dropout agrees
        return [leaf for leaf in leaves_of(model(*sandbox(inputs))) if leaf is not None]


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


def _leading(inputs: tuple[Any, ...]) -> Shape:
    """The shape of the input with the most axes."""
    tensors = [leaf for leaf in leaves_of(inputs) if isinstance(leaf, Tensor)]
    return max((tuple(tensor.shape) for tensor in tensors), key=len, default=())


def _variations(
    args: tuple[Any, ...], strides: set[tuple[Shape, int]]
) -> Iterator[tuple[Any, ...]]:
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


def _grown(leaf: Any, shape: Shape, growth: dict[int, int], generator: torch.Generator) -> Any:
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


def _difference(expected: list[Any], actual: list[Any]) -> str:
    if len(expected) != len(actual):
        return f"{len(actual)} values in place of {len(expected)}"
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if not isinstance(want, Tensor):
            if isinstance(want, int | float | str) and want != got:
                return f"output {index} is {got!r}, not {want!r}"
        elif not isinstance(got, Tensor) or (want.shape, want.dtype) != (got.shape, got.dtype):
            found = (
                f"{got.dtype} {tuple(got.shape)}" if isinstance(got, Tensor) else type(got).__name__
            )
            return f"output {index} is {found}, not {want.dtype} {tuple(want.shape)}"
        elif want.numel() and not _is_close(want, got):
            gap = (want * 1.0 - got * 1.0).abs().max()
            return f"output {index} is off by up to {gap:.3g}"
    return ""


def _is_close(want: Tensor, got: Tensor) -> bool:
    if not (want.is_floating_point() or want.is_complex()):
        return torch.equal(want, got)
    scale = float(want.abs().nan_to_num(0, 0, 0).max())
    tolerance = _TOLERANCES.get(want.dtype, _LOW_PRECISION) * scale
    return torch.allclose(got, want, rtol=0, atol=tolerance, equal_nan=True)
