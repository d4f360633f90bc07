"""The runtimes that take an exported program. The manual's page on runtimes has the measurements.

ONNX is one more target, in `onnx/target.py`.
"""

from __future__ import annotations

from ...core.forms import Forms, Objection, Prices
from ...core.kinds import Kind
from ...errors import SamePadError
from . import coreml, litert
from .memory_formats import with_contiguous_tensors
from .spelling import spell_out_remainders
from .target import Checks, FixedSizes, Job, Target

# More than the cells that any graph copies, so that a count of ops decides before the cells do.
_OP = 2**46


def _nothing_to_do(job: Job) -> None:
    """Leave the program as torch has it."""


def _check_in_program(job: Job) -> None:
    from .size_check import add_size_check  # it imports sympy, which is slow

    add_size_check(job)


def _check_for_executorch(job: Job) -> None:
    """Add the size check, and keep its view, like other ops, off channels-last tensors."""
    _check_in_program(job)
    job.program = with_contiguous_tensors(job.program)


def _check_for_litert(job: Job) -> None:
    if job.inexpressible and job.origin and job.origin.sizes.has_multiples:
        # Its converter is given the multiples again, and would settle the pads by them.
        raise SamePadError("\n".join(["LiteRT checks no multiples.", *job.inexpressible]))
    litert.refuse_specialized_sizes(job.program)
    _check_in_program(job)


TORCH = Target(
    "torch",
    Forms(),
    spell=_nothing_to_do,
    enforce_limits=_nothing_to_do,
    checks=Checks(keeps_guards=True),
    loops_over_sequences=True,
)
EXECUTORCH = Target(
    "ExecuTorch",
    Forms(
        objections={Kind.AVG_POOL: Objection("XNNPACK counts no padding in an average")},
        # XNNPACK takes a constant pad. A varying pad or a flip ends a delegate, unless the flip is
        # at an end of the graph. So one flip there is better than a varying pad, and two are worse.
        prices=Prices(flip=10 * _OP, outer_flip=6 * _OP, constant_pad=None, varying_pad=11 * _OP),
        in_torch=False,
    ),
    spell=_nothing_to_do,
    enforce_limits=_check_for_executorch,
    checks=Checks(fixed_sizes=FixedSizes.CHECKED_IF_ALL_ARE, infers_one_size=False),
    mirror=True,
    has_dim_order=True,
)
CORE_ML = Target(
    "Core ML",
    Forms(
        only_constant_pads=True, prices=Prices(constant_pad=None, varying_pad=_OP), in_torch=False
    ),
    spell=coreml.spell,
    enforce_limits=_check_in_program,
    checks=Checks(ranges=True),
    mirror=True,
    decomposed=True,
    takes_varying_pads=False,
    has_divisor=False,
)
OPENVINO = Target(
    "OpenVINO",
    Forms(multiples=False, prices=Prices(constant_pad=None), in_torch=False),
    spell=spell_out_remainders,
    enforce_limits=_check_in_program,
    checks=Checks(fixed_sizes=FixedSizes.UNCHECKED),
    mirror=True,
    has_divisor=False,
)
LITERT = Target(
    "LiteRT",
    Forms(
        objections={Kind.CONV_TRANSPOSE: Objection("LiteRT rejects this padding", litert.rejects)},
        whole_pads=True,  # it knows TensorFlow's pad only whole, before an unpadded op
        only_constant_pads=True,
        multiples=False,
        prices=Prices(constant_pad=None, varying_pad=_OP),
        in_torch=False,
    ),
    spell=spell_out_remainders,
    enforce_limits=_check_for_litert,
    checks=Checks(takes_view=False),
    mirror=True,
    takes_varying_pads=False,
)
TARGETS = {
    "torch": TORCH,
    "executorch": EXECUTORCH,
    "coreml": CORE_ML,
    "openvino": OPENVINO,
    "litert": LITERT,
}


def target_named(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]
