"""One conversion for the command line, and the check of its result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram

from .. import pipeline
from ..copying.copies import check_convertible, sandbox, shared_copy
from ..copying.rehearsal import run_example
from ..core.decision import Decision
from ..errors import SamePadError, require
from ..explaining.explain import measured, with_advice
from ..graph.sizes.fakes import sizes_may_be_one
from ..integrations.export.driver import export_for, transform_program
from ..integrations.export.target import Target
from ..integrations.onnx.export import write_onnx
from ..integrations.sizes.declared import Inputs
from ..options import Options
from ..report import Report
from ..trees import map_leaves
from ..verification.variations import Axis, open_axes_of
from ..verification.verify import Coverage, Terms, compare
from .files import drafted, in_onnxruntime
from .inputs import Examples
from .progress import Progress

if TYPE_CHECKING:
    from ..integrations.sizes.limits import Limits

Model = nn.Module | ExportedProgram


class Result(NamedTuple):
    run: Callable[..., Any] | None  # on all the examples' values
    decisions: list[Decision]
    notes: list[str]
    flipped_bytes: int = 0
    limits: Limits | None = None  # of an exported program

    @property
    def report(self) -> Report:
        return Report.of(self.decisions, self.flipped_bytes)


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

    def run(self, output: Path | None, on_result: Callable[[Result], None]) -> Checked:
        """The file appears under its name only after it has been read back and verified."""
        self.progress.show("converting and exporting" if output or self.target else "converting")
        if output is None:
            return self._checked(self._convert(None), on_result, is_exported=bool(self.target))
        with drafted(output) as draft:
            return self._checked(self._convert(draft), on_result, is_exported=True)

    def _convert(self, path: Path | None) -> Result:
        if self.examples and self.target:
            return self._to_program(self.examples, self.target, path)
        if self.examples and path:
            return self._to_onnx(self.examples, path)
        converted, decisions = self._transformed()
        decisions = with_advice(decisions, self.options)
        if self.examples is None:
            return Result(None, decisions, [])
        inputs = self.examples.split(self.examples.values)
        decisions, flipped_bytes = measured(decisions, self.model, converted, inputs)
        return Result(self.examples.caller(converted), decisions, [], flipped_bytes)

    def _transformed(self) -> tuple[Model, list[Decision]]:
        if isinstance(self.model, ExportedProgram):
            exported = transform_program(self.model, self.options)
            return exported.program, exported.decisions
        check_convertible(self.model)
        module = shared_copy(self.model)
        if self.options.mirror and not isinstance(module, fx.GraphModule):
            return pipeline.trace(module, self.options, None)
        return module, pipeline.convert(module, self.options)

    def _to_program(self, examples: Examples, target: Target, path: Path | None) -> Result:
        from ..integrations.sizes.limits import limits_in_torch  # it imports sympy, which is slow

        values, larger, export = examples.values, _with_larger_batch(examples), _capture
        # A runtime's converter traces the program again, and would fix a batch of one.
        if (
            larger
            and not target.checks.keeps_guards
            and _takes(examples.caller(self.model), larger)
        ):
            values, export = larger.values, functools.partial(_capture, may_be_one=False)
        request = examples.split(values), examples.dynamic_shapes()
        exported = export_for(target, self.model, *request, self.options, export)
        program = exported.program
        limits = exported.limits or limits_in_torch(program)
        if path:
            self.progress.show("writing the file and reading it back")
            torch.export.save(program, path)
            program = torch.export.load(path)
        return Result(examples.caller(program), exported.decisions, exported.notes, limits=limits)

    def _to_onnx(self, examples: Examples, path: Path) -> Result:
        require("onnx", "onnxruntime")
        args, kwargs = examples.split(examples.values)
        settings: dict[str, Any] = {"kwargs": kwargs, "dynamic_shapes": examples.dynamic_shapes()}
        settings |= {"opset_version": self.opset, "external_data": False}
        if any(examples.names):
            names = [name or f"input{index}" for index, name in enumerate(examples.names)]
            settings["input_names"] = names
        written = write_onnx(self.model, args, path, self.options, settings)
        self.progress.show("loading the file in onnxruntime")
        return Result(in_onnxruntime(path), written.decisions, written.notes, limits=written.limits)

    def _checked(
        self, result: Result, on_result: Callable[[Result], None], is_exported: bool
    ) -> Checked:
        on_result(result)
        self.options.announce(result.decisions)
        self.options.caution(result.notes)
        examples = self.examples
        if examples is None:
            return Checked(Coverage(), [])
        assert result.run is not None
        model, terms = examples.caller(self.model), self._terms(examples, is_exported)
        coverage = compare(model, self._counting(sandbox(result.run)), examples.values, terms)
        if result.limits is None:
            return Checked(coverage, [])
        from . import limits  # it imports sympy, which is slow

        self.progress.show("checking which sizes the result rejects")
        sentences = [limits.fixed_sizes_in_words(examples, terms.open_axes or ())]
        sentences += limits.check_limits(result.limits, examples, model, result.run)
        sentences += limits.check_rejected_trials(coverage, result.limits)
        return Checked(coverage, sentences)

    def _counting(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run`, which shows each of its calls as progress."""
        numbers, show = itertools.count(1), self.progress.show

        def counted(*inputs: Any) -> Any:
            show(f"verifying input size {next(numbers)}")
            return run(*inputs)

        return counted

    def _terms(self, examples: Examples, is_exported: bool) -> Terms:
        # Each runtime has errors of its own for a size outside a file's limits.
        limits = (Exception,) if is_exported else ()
        if isinstance(self.model, ExportedProgram):
            # What is made of a program may be right at more sizes than its guards allow.
            return Terms(open_axes_of(self.model), limits)
        asked = {Axis(index, dim) for index, dims in enumerate(examples.open_axes) for dim in dims}
        return Terms(asked if is_exported else None, limits, rejects_alike=True)


def _capture(
    module: nn.Module, inputs: Inputs, shapes: Any, may_be_one: bool = True
) -> ExportedProgram:
    """An open axis has a name here, as ONNX wants it, and may be 1 long in the example."""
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


def _takes(run: Callable[..., Any], examples: Examples) -> bool:
    try:
        run_example(sandbox(run), examples.values)
    except SamePadError:
        return False
    return True
