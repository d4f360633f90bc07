"""The ONNX target. Its last stage translates the program, and adds a check of its limits."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind

from ...core.forms import Forms, Objection
from ...core.kinds import Kind
from ..export.target import Job, Target
from ..sizes.limits import limits_after_lowering, read_guards
from . import ops
from .check import add_check, declare_fixed_sizes

# The keywords of `torch.onnx.export`.
Settings = dict[str, Any]
# The planner gives an average no padding. `ops.fuse_sites` gives it the pads that are safe.
_AVERAGES = Objection("older onnxruntime gets an average wrong unless all of its pads are equal")


def onnx_target(settings: Settings, mirror: bool = False) -> Target:
    return Target(
        "ONNX",
        Forms(objections={Kind.AVG_POOL: _AVERAGES}, multiples=False, in_torch=False),
        spell=functools.partial(_spell, settings),
        enforce_limits=functools.partial(_translate_with_check, settings),
        mirror=mirror,
        has_divisor=False,
        loops_over_sequences=True,
    )


def _spell(settings: Settings, job: Job) -> None:
    """Fuse the sites, unless that would bypass the user's own translation of a conv or pool."""
    names = [str(op) for op in settings.get("custom_translation_table") or ()]
    if not any(name.startswith("aten.") and ("conv" in name or "pool" in name) for name in names):
        ops.fuse_sites(job)


def _translate_with_check(settings: Settings, job: Job) -> None:
    guards = read_guards(job.program, job.origin)
    table = {ops.WINDOW: ops.translate, **(settings.get("custom_translation_table") or {})}
    # Of `dynamic_shapes`, torch now reads only the names of the axes.
    settings = settings | {"custom_translation_table": table}
    translated = torch.onnx.export(job.program, **settings)
    assert translated is not None and translated.exported_program is not None
    limits = limits_after_lowering(guards, translated.exported_program, job.origin)

    # An input that is a constant has no place in the file.
    specs = [s for s in job.program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    leaves = [leaf for leaf, s in enumerate(specs) if not isinstance(s.arg, ConstantArgument)]
    inputs = dict(zip(leaves, translated.model.graph.inputs, strict=False))
    declare_fixed_sizes(limits, inputs)
    add_check(translated.model, limits, inputs)
    job.translated, job.limits = translated, limits
