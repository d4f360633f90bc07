"""A `Plan` in plain numbers, which TorchScript compiles and Dynamo keeps constant.

An eager call gets a plan that was made for its size, and a traced or scripted one gets a plan whose
pads are still tables.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, fx

from ..core.expr import Var
from ..core.geometry import AxisPad, Window
from ..core.plan import Plan
from ..core.specialize import RemainderGuard
from ..core.spell import spell_axis

# TorchScript has no sequence type but `list`. The values are tuples, as in torch's own layers.
if TYPE_CHECKING:
    Numbers = tuple[int, ...]
else:
    Numbers = list[int]

# Stands among the axes for the input's rank, which no axis of a tensor can be mistaken for.
RANK = 99


class AxisPads(NamedTuple):
    """One (left, right) for each combination of the remainders of `dims` modulo `periods`."""

    dims: Numbers
    periods: Numbers
    lefts: Numbers
    rights: Numbers


class Remainder(NamedTuple):
    """What `specialize_for` declared of one size."""

    dim: int
    period: int
    value: int


if TYPE_CHECKING:
    Pads = tuple[AxisPads, ...]
    Remainders = tuple[Remainder, ...]
else:
    Pads = list[AxisPads]
    Remainders = list[Remainder]


class FlatPlan(NamedTuple):
    """Check `required`, pad by `pads`, run the op with `padding`, then crop its output."""

    kernel: Numbers
    stride: Numbers
    dilation: Numbers
    pads: Pads  # last axis first, as `F.pad` has them; empty for no pad
    mode: str
    fill: float | None  # None for zero: with dynamic=True, a stored float makes Dynamo start over
    padding: Numbers
    output_padding: Numbers
    ceil_mode: bool
    crop: Numbers  # amounts for `F.pad`, none positive; empty for no crop
    required: Remainders
    complaint: str


class SizedPlan(NamedTuple):
    """An eager plan, with the amounts that its pad comes to at the one size that it is for."""

    plan: FlatPlan
    amounts: list[int]


def flatten(windows: Sequence[Window], plan: Plan, guard: RemainderGuard | None = None) -> FlatPlan:
    kernel, stride, dilation = zip(*windows, strict=True)
    crop: list[int] = []
    for cut in reversed(plan.crops):
        assert cut.back is not None, "a crop is planned for one size"
        crop += [-cut.front, -cut.back]
    required = []
    for residue in guard.residues if guard else ():
        required.append(Remainder(_dim(residue.size), residue.period, residue.remainder))
    return FlatPlan(
        kernel=kernel,
        stride=stride,
        dilation=dilation,
        pads=() if plan.outer.is_empty else flatten_pads(plan.outer.axes),
        mode=plan.outer.mode,
        fill=float(plan.outer.fill) if plan.outer.fill else None,
        padding=plan.inner,
        output_padding=plan.output_padding,
        ceil_mode=plan.ceil_mode,
        crop=tuple(crop),
        required=tuple(required),
        complaint=guard.complaint if guard else "",
    )


def flatten_pads(axes: Sequence[AxisPad]) -> tuple[AxisPads, ...]:
    encoded = []
    for axis in reversed(axes):
        lefts, rights = zip(*axis.values, strict=True)
        encoded.append(AxisPads(tuple(map(_dim, axis.variables)), axis.periods, lefts, rights))
    return tuple(encoded)


def _dim(var: Var) -> int:
    return RANK if var.dim == "rank" else int(var.dim)


def _size(x: Tensor, dim: int, rank: int = RANK) -> int:  # TorchScript reads no global number
    return x.dim() if dim == rank else x.size(dim)


def amounts_for(x: Tensor, plan: FlatPlan) -> list[int]:
    """What `F.pad` is to add around `x`."""
    amounts: list[int] = []
    for axis in plan.pads:
        amounts += sides_at(axis, [_size(x, dim) for dim in axis.dims])
    return amounts


def sides_at(axis: AxisPads, sizes: list[int]) -> list[int]:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
        if len(sizes) > 0:
            # A tracer has to see arithmetic: it would freeze a lookup at the example's size.
            return spell_axis(axis.lefts, axis.rights, axis.periods, sizes)
    index = 0
    for position, period in enumerate(axis.periods):
        index = index * period + sizes[position] % period
    return [axis.lefts[index], axis.rights[index]]


def check_remainders(x: Tensor, plan: FlatPlan) -> Tensor:
    """`x`, if it has the remainders that the plan was specialized for."""
    if len(plan.required) == 0:
        return x
    mismatch = 0
    for wanted in plan.required:
        mismatch += (_size(x, wanted.dim) + (wanted.period - wanted.value)) % wanted.period
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _is_fixed_at_zero(mismatch):
            return x
    return require_zero(x, mismatch, plan.complaint)


def _is_fixed_at_zero(mismatch: int) -> bool:
    """Whether an export or a compile is for these remainders alone, and so needs no check."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(mismatch == 0)


def require_zero(x: Tensor, mismatch: int, complaint: str) -> Tensor:
    """Fail unless `mismatch` is zero.

    jit.trace, ONNX and OpenVINO drop the assertion, but keep a view that cannot be taken. Two of
    its sizes are wrong, since OpenVINO would work out a single one from the others. The batch
    stays in front: behind the new axis, export would rule out a batch of one.
    """
    torch._assert(mismatch == 0, complaint)
    first = x.size(0)
    return x.unflatten(0, [first + mismatch, 1 + mismatch]).select(1, 0).narrow(0, 0, first)


def fill_for(x: Tensor, fill: float | None) -> float:
    """The value to pad `x` with. Integers have no -inf, so they take their lowest value."""
    if fill is None:
        return 0.0
    if not torch.jit.is_scripting():  # noqa: SIM102
        if isinstance(x, fx.Proxy):  # its dtype is not known
            return fill
    if fill != -math.inf:
        return fill
    if x.is_floating_point() or x.is_quantized:
        return -math.inf
    return 0.0 if x.dtype == torch.uint8 else -(2.0 ** (8 * x.element_size() - 1))
