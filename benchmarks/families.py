"""The sweep's table of model families: what each copies in order to pad, and whether it exports.

The copies are those that a real run makes. The report is only checked against them.
"""

import copy
import signal
import time
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

import fx_samepad
from fx_samepad.explaining.explain import site_of
from fx_samepad.explaining.watch import watch

from .family_zoo import FAMILIES, Family

TOLERANCE = 1e-4
_EXPORT_SECONDS = 120
_OTHER_SIZES = (1, 2, 5)  # in steps


class _Timeout(BaseException):
    """torch's exporter would catch an `Exception`."""


def _error(model: nn.Module, result: nn.Module, x: torch.Tensor) -> float:
    """The largest difference, relative to the output's largest value."""
    leaves = torch.utils._pytree.tree_leaves
    pairs = zip(leaves(model(x)), leaves(result(x)), strict=True)
    floats = [(a, b) for a, b in pairs if isinstance(a, torch.Tensor) and a.is_floating_point()]
    return max(float((a - b).abs().max() / a.abs().max().clamp(min=1e-30)) for a, b in floats)


def _eager_error(model: nn.Module, converted: nn.Module, x: torch.Tensor) -> float:
    """With random weights a deep network blows float32's rounding up, in the original too."""
    error = _error(model, converted, x)
    if error <= TOLERANCE:
        return error
    precise = [copy.deepcopy(form).double() for form in (model, converted)]
    return _error(*precise, x.double() if x.is_floating_point() else x)


def _exported(model: nn.Module, family: Family, x: torch.Tensor) -> ExportedProgram:
    def stop(*_: object) -> None:
        raise _Timeout

    shapes = (dict.fromkeys(family.open_dims, Dim.DYNAMIC),)
    signal.signal(signal.SIGALRM, stop)
    signal.alarm(_EXPORT_SECONDS)
    try:
        return fx_samepad.export(model, (x,), dynamic_shapes=shapes)
    finally:
        signal.alarm(0)


def _export(model: nn.Module, family: Family, x: torch.Tensor) -> tuple[str, float]:
    """Whether it exports with open sizes, and its error at those that the program takes."""
    try:
        program = _exported(model, family, x).module()
    except _Timeout:
        return f"over {_EXPORT_SECONDS} s", 0.0
    except Exception:
        return "no", 0.0
    errors = []
    for other in map(family.example, _OTHER_SIZES):
        try:
            program(other)
        except (AssertionError, RuntimeError):  # a guard
            continue
        errors.append(_error(model, program, other))
    return "yes" if len(errors) == len(_OTHER_SIZES) else "some sizes", max(errors, default=0.0)


@torch.no_grad()
def examine(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    family = FAMILIES[name]
    model, x = family.build().eval(), family.example()
    start = time.perf_counter()
    converted = fx_samepad.transform(model)
    seconds = time.perf_counter() - start
    report, copies = fx_samepad.explain(model), watch(model, (x,)).copies
    errors = [_eager_error(model, converted, each) for each in (x, family.example(1))]
    exports, export_error = _export(model, family, x)
    rows = [site_of(made, report.rows, type(model).__name__) for made in copies]
    return {
        "family": name,
        "sites": len(report),
        "refused": report.to_dict()["counts"]["unchanged"],
        "seconds": round(seconds, 1),
        "copies": len(copies),
        "no row": rows.count(None),
        "error": float(f"{max(*errors, export_error):.0e}"),
        "exports": exports,
    }
