"""The rules for ops that scale an axis: interpolation, adaptive pools and pixel shuffles."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import fx

from .passage import NoPassage, Op, Passage, WrongRank, by_dim, each_cell, nowhere
from .reach import Blockwise, Interpolated, Reach

# The periods that each mode reads to either side. Antialiasing reads one more.
_HALOS = {"nearest": 0, "nearest-exact": 0, "area": 0, "bicubic": 2}
_HALOS |= dict.fromkeys(("linear", "bilinear", "trilinear"), 1)
_LONGEST_PERIOD = 64
# Up to here, a position that float32 has rounded moves a weight by less than 2**-15.
_LONGEST_ROUNDED = 512


def adaptive_pool(op: Op) -> Passage:
    """An adaptive pool, whose windows lie alike from both ends."""
    count, size = op.spatial_rank, op.arguments["output_size"]
    sizes = by_dim(size if isinstance(size, tuple | list) else [size] * count)
    if op.arguments.get("return_indices"):
        raise NoPassage
    is_pythons = op.node.op == "call_module" or op.node.target is getattr(F, op.name, None)
    reach = each_cell(but=range(-count, 0))
    if "max" in op.name.lower() and not is_pythons:
        return op.passage(sizes=sizes, results=op.first_outputs(), reach=reach)
    return op.passage(sizes=sizes, reach=reach)


def interpolate(op: Op) -> Passage:
    """Interpolation, where the points that it samples lie alike from both ends."""
    count = op.rank - 2
    mode = op.arguments.get("mode", op.name)
    sizes = _per_dim(op.arguments["size"], count)
    factors = _per_dim(op.arguments["scale_factor"], count)
    if count < 1 or (mode in ("bilinear", "bicubic") and count != 2):
        raise WrongRank
    aligns = op.arguments.get("align_corners")
    if not isinstance(mode, str) or isinstance(aligns, fx.Node):
        raise NoPassage

    before, after = op.shape_of(op.inputs[0]), op.shape_of(op.node)
    blocked = set()
    for dim in range(-count, 0):
        factor, size = factors[dim], after[dim] if after else sizes[dim]
        if factor is None and before and type(size) is int and type(before[dim]) is int:
            factor = size / before[dim]  # type: ignore[operator]
        if "nearest" in mode:
            is_even = _is_exact_factor(factor)
        elif aligns:
            # A lone output cell is taken from the first corner.
            is_even = _is_whole(factor) or (type(size) is int and size > 1)
        else:
            is_even = mode == "area" or factors[dim] is None or _is_whole(factor)
        if not is_even or op.arguments.get("antialias"):
            blocked.add(dim)
    known = [factor for factor in factors if isinstance(factor, int | float)]
    reach = each_cell(
        but=range(-count, 0), there=functools.partial(_interpolation_reach, op, factors)
    )
    return op.passage(
        blocked=frozenset(blocked),
        sizes=by_dim(sizes),
        growth=math.prod(known),
        reach=reach if op.name == "interpolate" else nowhere,
    )


def _interpolation_reach(op: Op, factors: list[Any], dim: int) -> Reach | None:
    """The reach of an interpolation whose sample points repeat. Aligned corners prevent that."""
    mode, before, after = op.arguments["mode"], op.lengths()[dim], op.lengths(op.node)[dim]
    recomputes = op.arguments["recompute_scale_factor"] or mode == "area"
    by_factor = factors[dim] is not None and not recomputes
    if mode not in _HALOS or isinstance(factors[dim], fx.Node):
        return None
    step = 1 / Fraction(factors[dim]) if by_factor else Fraction(before, after)
    if op.arguments["align_corners"] and before != after:
        return None
    if step.numerator > _LONGEST_PERIOD or not _is_periodic_in_float32(mode, step, after):
        return None
    halo = _HALOS[mode] + bool(op.arguments["antialias"])
    if by_factor and step.numerator > 1:  # torch takes a last, partial period for a plain copy
        halo = max(halo, 1)
    return Interpolated(step.numerator, step.denominator, halo, by_factor=by_factor)


def _is_periodic_in_float32(mode: str, step: Fraction, length: int) -> bool:
    """Whether the sample points repeat when torch computes `index * step` in float32.

    A chunk counts its cells from 0, so it would miss elsewhere than the whole tensor does.
    """
    if mode == "area":
        return True
    rounded = Fraction(float(np.float32(float(step))))
    is_rounded, adds_half = rounded != step, mode != "nearest"
    if is_rounded and "nearest" not in mode:
        return length * step <= _LONGEST_ROUNDED
    return rounded >= step and length * step.numerator < 2 ** (24 - is_rounded - adds_half)


def _is_whole(factor: object) -> bool:
    return isinstance(factor, int | float) and factor >= 1 and factor == int(factor)


def _is_exact_factor(factor: Any) -> bool:
    """Whether nearest repeats every cell. In float32, 1 / factor misses one at 41, say."""
    return _is_whole(factor) and (factor <= 16 or int(factor).bit_count() == 1)


def _per_dim(value: object, count: int) -> list[Any]:
    if not isinstance(value, tuple | list):
        return [value] * max(count, 0)
    if len(value) != count:
        raise WrongRank
    return list(value)


def pixel_shuffle(op: Op) -> Passage:
    """`pixel_shuffle` or its inverse. A flip would have to reorder the channels too."""
    after = op.result_shape()
    reach = each_cell(but=(-3, -2, -1), there=lambda dim: None if dim == -3 else _scaled(op, dim))
    return op.passage(blocked=frozenset({-3, -2, -1}), sizes=by_dim(after), reach=reach)


def repeat_interleave(op: Op) -> Passage:
    if type(op.arguments["repeats"]) is not int or op.arguments.get("output_size") is not None:
        raise NoPassage
    dim = op.dim(op.arguments["dim"])
    reach = each_cell(but=[dim], there=functools.partial(_scaled, op))
    return op.passage(sizes={dim: None}, reach=reach)


def _scaled(op: Op, dim: int) -> Reach:
    step = Fraction(op.lengths()[dim], op.lengths(op.node)[dim])
    return Blockwise(step.numerator, step.denominator)
