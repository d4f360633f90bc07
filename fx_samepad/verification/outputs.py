"""Comparing what two models returned. Whatever cannot be compared raises, and never passes."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import SamePadError

# The largest difference allowed, as a share of a value's scale.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4}
_LOW_PRECISION = 3e-2
# A value's scale is at least that of its neighbours: this many times their median magnitude.
_SPREAD = 32
# Where rounding alone is seen to move an output, this many times as much is allowed.
_NOISE_MARGIN = 4
_LABELS = (str, bytes, enum.Enum, torch.dtype, torch.device)


class Leaf(NamedTuple):
    path: tuple[str, ...]  # indices as "[0]", and keys or fields as ".name"
    value: object

    @property
    def name(self) -> str:
        return "output" + "".join(self.path)


# How far rounding alone moves the leaf at each path, as a share of its values' scales.
Noise = Mapping[tuple[str, ...], float]


def leaves_in(output: object, path: tuple[str, ...] = ()) -> Iterator[Leaf]:
    """Flatten an output. Tensors, numbers and arrays come as tensors on the CPU."""
    if isinstance(output, Mapping):
        for key, item in output.items():
            yield from leaves_in(item, (*path, f".{key}" if isinstance(key, str) else f".{key!r}"))
    elif dataclasses.is_dataclass(output) and not isinstance(output, type):
        for field in dataclasses.fields(output):
            yield from leaves_in(getattr(output, field.name), (*path, f".{field.name}"))
    elif isinstance(output, tuple | list) or (isinstance(output, Tensor) and output.is_nested):
        for index, item in enumerate(output.unbind() if isinstance(output, Tensor) else output):
            yield from leaves_in(item, (*path, f"[{index}]"))
    elif output is None or isinstance(output, _LABELS):
        yield Leaf(path, output)
    else:
        yield Leaf(path, _as_tensor(Leaf(path, output)))


def _as_tensor(leaf: Leaf) -> Tensor:
    value = leaf.value
    if isinstance(value, Tensor):
        dense = (value.dequantize() if value.is_quantized else value).to_dense()
        return dense.to("cpu", copy=True)  # the next run may write to the same memory
    if isinstance(value, float | complex):  # such as `y.item()`, which is as exact as `y` was
        dtype = torch.float32 if isinstance(value, float) else None
        return torch.tensor(value, dtype=dtype, device="cpu")
    if isinstance(value, np.ndarray | np.generic | numbers.Integral):
        array = np.array(value)
        if array.dtype.kind in "biufc":
            return torch.from_numpy(array)
    raise SamePadError(
        f"{leaf.name} is a {type(value).__name__}, which cannot be compared. Pass functions that "
        "return tensors, arrays or numbers, alone or in tuples, lists, mappings or dataclasses."
    )


def nothing_to_compare(leaves: list[Leaf]) -> str:
    """Why agreeing with this output would show nothing; empty if it would show something."""
    tensors = {leaf.name: leaf.value for leaf in leaves if isinstance(leaf.value, Tensor)}
    arrays = [tensor for tensor in tensors.values() if tensor.dim()] or tensors.values()
    if not any(tensor.numel() for tensor in arrays):
        return "the original's output is empty"
    for name, tensor in tensors.items():
        if tensor.numel() and not tensor.isfinite().any():
            return f"the original's {name} is all NaN or infinite"
    return ""


def difference(expected: list[Leaf], actual: list[Leaf], noise: Noise | None = None) -> str:
    """How the outputs differ; empty if they agree."""
    by_path = {leaf.path: leaf for leaf in actual if leaf.value is not None}
    wanted = [leaf for leaf in expected if leaf.value is not None]
    if by_path.keys() == {leaf.path for leaf in wanted}:
        got = [by_path[leaf.path] for leaf in wanted]
    elif (_is_flat(actual) or _is_flat(expected)) and len(by_path) == len(wanted):
        got = list(by_path.values())  # a runtime returns one list, whatever the model did
    else:
        names = {leaf.name for leaf in wanted} ^ {leaf.name for leaf in by_path.values()}
        return f"only one of the two has {min(names)}"
    for want, have in zip(wanted, got, strict=True):
        if problem := _leaf_difference(want.value, have.value, (noise or {}).get(want.path, 0.0)):
            return f"{want.name} is {problem}"
    return ""


def _is_flat(leaves: list[Leaf]) -> bool:
    """Whether the output is one value or one sequence of values, with no names."""
    return all(
        leaf.value is not None and leaf.path in ((), (f"[{index}]",))
        for index, leaf in enumerate(leaves)
    )


def noise_among(runs: Sequence[list[Leaf]]) -> Noise:
    """How far the later outputs are from the first, which they would equal but for rounding."""
    noise: dict[tuple[str, ...], float] = {}
    for run in runs[1:]:
        for (path, want), (_, got) in zip(runs[0], run, strict=False):
            if isinstance(want, Tensor) and isinstance(got, Tensor) and want.shape == got.shape:
                want, got = _as_real(want), _as_real(got)
                if want.is_floating_point() and want.numel():
                    shares = (_gap(want, got) / _scales(want)).nan_to_num(0.0, posinf=0.0)
                    noise[path] = max(noise.get(path, 0.0), float(shares.max()))
    return noise


def capped(noise: Noise) -> Noise:
    """Limit the noise to the tolerance of 16 bits, since more could hide a fault."""
    return {path: min(share, _LOW_PRECISION / _NOISE_MARGIN) for path, share in noise.items()}


def _leaf_difference(want: object, got: object, noise: float) -> str:
    if not (isinstance(want, Tensor) and isinstance(got, Tensor)):
        same = type(want) is type(got) and want == got
        return "" if same else f"{_describe(got)}, not {_describe(want)}"
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return f"{_describe(got)}, not {_describe(want)}"
    want, got = _as_real(want), _as_real(got)
    gap, agrees = _gap(want, got), want == got
    if want.is_floating_point():
        agrees |= (want.isnan() & got.isnan()) | (want.isfinite() & (gap <= _allowed(want, noise)))
    return "" if agrees.all() else f"off by up to {gap[~agrees].max():.3g}"


def _describe(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _as_real(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _widened(values: Tensor) -> Tensor:
    """The same numbers, in a type that can hold their differences."""
    if not values.is_floating_point():
        return values.long()
    return values if values.dtype is torch.float64 else values.float()


def _gap(want: Tensor, got: Tensor) -> Tensor:
    return (_widened(want) - _widened(got)).abs()


def _allowed(want: Tensor, noise: float) -> Tensor:
    """The error allowed at each cell."""
    tolerance = max(_TOLERANCES.get(want.dtype, _LOW_PRECISION), _NOISE_MARGIN * noise)
    scales = _scales(want)
    largest = float(scales.nan_to_num(0.0, posinf=0.0).max()) if want.numel() else 0.0
    floor = torch.finfo(want.dtype).eps * min(largest, 1.0)  # as in the tail of a softmax
    return tolerance * scales + floor


def _scales(want: Tensor) -> Tensor:
    """The magnitude against which the error at each cell is measured.

    Rounding errors follow the size of the values around, so a small value has to be given some
    room. Their median decides how much: the largest, such as a mask's -1e9, would hide anything.
    """
    magnitudes = _widened(want).abs()
    distinct = magnitudes[magnitudes.isfinite()].unique()  # a mask repeats its value
    if distinct.numel() == 0:
        return magnitudes
    return magnitudes.clamp(min=min(float(distinct.max()), _SPREAD * float(distinct.median())))
