"""One conversion for the command line, and the check of its result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from ..copying.copies import check_convertible, sandbox, shared_copy
from ..errors import require
from ..explaining.explain import Model, convert_copy, report_of
from ..graph.sizes.fakes import sizes_may_be_one
from ..integrations.export.driver import Exported, export_for
from ..integrations.export.target import Target
from ..integrations.onnx.export import write_onnx
from ..options import Options
from ..report import Report
from ..trees import map_leaves
from ..verification.inputs import InputDim, Inputs, accepts, dynamic_sizes
from ..verification.verify import Contract, Coverage, compare
from .files import atomic_output, in_onnxruntime
from .inputs import Examples
from .progress import Progress

Result = Exported[Any]  # its `program` is a function of all the examples' values


class Checked(NamedTuple):
    coverage: Coverage
    limits: list[str]  # sentences on the sizes that an exported result rejects


@dataclass(frozen=True)
class Command:
    model: Model
    examples: Examples | None
    options: Options
    target: Target | None  # None where nothing is exported, or where ONNX is
    opset: int | None
    progress: Progress

    def run(
        self, output: Path | None, on_report: Callable[[Report, Sequence[str]], None]
    ) -> Checked:
        """Convert, hand on the report and the notes, and verify. Only then does the file appear."""
        is_exported = bool(output or self.target)
        self.progress.show("converting and exporting" if is_exported else "converting")
        with atomic_output(output) as draft:
            result, report = self._convert(draft)
            on_report(report, result.notes)
            self.options.announce(result.decisions, notes=result.notes)
            if self.examples is None:
                return Checked(Coverage(), [])
            return self._verify(result, self.examples, is_exported)

    def _convert(self, path: Path | None) -> tuple[Result, Report]:
        model, examples, options = self.model, self.examples, self.options
        if examples and self.target:
            result = self._to_program(examples, self.target, path)
        elif examples and path:
            result = self._to_onnx(examples, path)
        else:
            converted, decisions = convert_copy(model, options, _checked_copy)
            report = report_of(
                model, converted, decisions, options, examples.inputs if examples else None
            )
            return Exported(examples and examples.caller(converted), decisions), report
        return result, Report.of(result.decisions)

    def _to_program(self, examples: Examples, target: Target, path: Path | None) -> Result:
        from ..integrations.sizes.limits import limits_in_torch  # it imports sympy, which is slow

        inputs, capture = examples.inputs, _capture
        # A runtime's converter traces the program again, and would fix a batch of one.
        larger = None if target.checks.keeps_guards else _with_larger_batch(examples)
        if larger and accepts(examples.caller(self.model), (larger.values, {})):
            inputs, capture = larger.inputs, functools.partial(_capture, may_be_one=False)
        shapes = examples.dynamic_shapes()
        exported = export_for(target, self.model, inputs, shapes, self.options, capture)
        program = exported.program
        limits = exported.limits or limits_in_torch(program)
        if path:
            self.progress.show("writing the file and reading it back")
            torch.export.save(program, path)
            program = torch.export.load(path)
        return exported._replace(program=examples.caller(program), limits=limits)

    def _to_onnx(self, examples: Examples, path: Path) -> Result:
        require("onnx", "onnxruntime")
        args, kwargs = examples.inputs
        settings: dict[str, Any] = {"kwargs": kwargs, "dynamic_shapes": examples.dynamic_shapes()}
        settings |= {"opset_version": self.opset, "external_data": False}
        if any(examples.names):
            names = [name or f"input{index}" for index, name in enumerate(examples.names)]
            settings["input_names"] = names
        written: Result = write_onnx(self.model, args, path, self.options, settings)
        self.progress.show("loading the file in onnxruntime")
        return written._replace(program=in_onnxruntime(path))

    def _verify(self, result: Result, examples: Examples, is_exported: bool) -> Checked:
        model, contract = examples.caller(self.model), self._contract(examples, is_exported)
        rewritten = self._counting(sandbox(result.program))
        coverage = compare(model, rewritten, examples.values, contract)
        if result.limits is None:
            return Checked(coverage, [])
        from . import limits  # it imports sympy, which is slow

        self.progress.show("checking which sizes the result rejects")
        sentences = [limits.fixed_sizes_in_words(examples, contract.open_axes or ())]
        sentences += limits.check_limits(result.limits, examples, model, result.program)
        sentences += limits.check_rejected_trials(coverage, result.limits)
        return Checked(coverage, sentences)

    def _counting(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `run` so that each of its calls shows as progress."""
        numbers, show = itertools.count(1), self.progress.show

        def counted(*inputs: Any) -> Any:
            show(f"verifying input size {next(numbers)}")
            return run(*inputs)

        return counted

    def _contract(self, examples: Examples, is_exported: bool) -> Contract:
        # Each runtime has errors of its own for a size outside a file's limits.
        limits = (Exception,) if is_exported else ()
        if isinstance(self.model, ExportedProgram):
            # What is made of a program may be right at more sizes than its guards allow.
            return Contract(dynamic_sizes(self.model), limits)
        asked = {
            InputDim(index, dim) for index, dims in enumerate(examples.open_axes) for dim in dims
        }
        return Contract(asked if is_exported else None, limits, rejects_alike=True)


def _checked_copy(model: nn.Module) -> nn.Module:
    check_convertible(model)
    return shared_copy(model)


def _capture(
    module: nn.Module, inputs: Inputs, shapes: Any, may_be_one: bool = True
) -> ExportedProgram:
    """Export with `Dim.DYNAMIC` for each named axis, which may be 1 long in the example."""
    shapes = map_leaves(lambda axis: Dim.DYNAMIC if isinstance(axis, str) else axis, shapes)
    with sizes_may_be_one(may_be_one):
        return torch.export.export(module, *inputs, dynamic_shapes=shapes)


def _with_larger_batch(examples: Examples) -> Examples | None:
    """The examples with one more row."""
    if not any(0 in axes for axes in examples.open_axes):
        return None
    pairs = zip(examples.values, examples.open_axes, strict=True)
    values = tuple(torch.cat([x, x[:1].flip(-1)]) if 0 in axes else x for x, axes in pairs)
    return replace(examples, values=values)
