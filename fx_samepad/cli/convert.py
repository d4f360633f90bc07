"""One conversion for the command line, and the check of its result."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from .. import pipeline
from ..errors import SamePadError, require
from ..integrations.export import export_for
from ..integrations.onnx import write_onnx
from ..integrations.onnx_capture import capture
from ..integrations.programs import transform_program
from ..integrations.targets import Target
from ..modules.copies import check_convertible, sandbox, twin
from ..modules.rehearsal import run_example
from ..options import Options
from ..report import Row
from ..verify import Shape, verify
from .inputs import Examples

Model = nn.Module | ExportedProgram


class Result(NamedTuple):
    run: Callable[..., Any] | None  # on all the examples' values
    rows: list[Row]
    notes: list[str]


@dataclass(frozen=True)
class Job:
    model: Model
    examples: Examples | None
    options: Options
    target: Target | None  # None where nothing is exported, or where ONNX is
    opset: int | None

    def run(self, output: Path | None, on_result: Callable[[Result], None]) -> list[Shape]:
        """The file appears under its name only after it has been read back and verified."""
        if output is None:
            return self._checked(self._convert(None), on_result, is_exported=bool(self.target))
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as folder:
            draft = Path(folder, output.name)
            compared = self._checked(self._convert(draft), on_result, is_exported=True)
            os.replace(draft, output)
        return compared

    def _convert(self, path: Path | None) -> Result:
        if self.examples and self.target:
            return self._to_program(self.examples, self.target, path)
        if self.examples and path:
            return self._to_onnx(self.examples, path)
        converted, rows = self._transformed()
        return Result(self.examples.caller(converted) if self.examples else None, rows, [])

    def _transformed(self) -> tuple[Model, list[Row]]:
        if isinstance(self.model, ExportedProgram):
            return transform_program(self.model, self.options)
        check_convertible(self.model)
        module = twin(self.model)
        if self.options.mirror and not isinstance(module, fx.GraphModule):
            return pipeline.trace(module, self.options, None)
        return module, pipeline.convert(module, self.options)

    def _to_program(self, examples: Examples, target: Target, path: Path | None) -> Result:
        values, larger, export = examples.values, _with_larger_batch(examples), capture
        # A runtime's converter traces the program again, and would fix a batch of one.
        if larger and not target.keeps_guards and _takes(examples.caller(self.model), larger):
            values, export = larger.values, functools.partial(capture, may_be_one=False)
        request = examples.split(values), examples.dynamic_shapes()
        program, rows, notes = export_for(target, self.model, *request, self.options, export)
        if path:
            torch.export.save(program, path)
            program = torch.export.load(path)
        return Result(examples.caller(program), rows, notes)

    def _to_onnx(self, examples: Examples, path: Path) -> Result:
        require("onnx", "onnxruntime")
        import onnxruntime

        args, kwargs = examples.split(examples.values)
        settings: dict[str, Any] = {"kwargs": kwargs, "dynamic_shapes": examples.dynamic_shapes()}
        settings |= {"opset_version": self.opset, "external_data": False}
        if any(examples.names):
            names = [name or f"input{index}" for index, name in enumerate(examples.names)]
            settings["input_names"] = names
        written = write_onnx(self.model, args, path, self.options, settings)
        assert written.program is not None
        opset = written.program.model.opset_imports[""]
        if self.opset not in (None, opset):  # torch only logs that
            raise SamePadError(
                f"torch could not convert the model from opset {opset} to {self.opset}"
            )
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(*inputs: Tensor) -> list[Tensor]:
            entries = zip(session.get_inputs(), inputs, strict=True)
            feed = {entry.name: x.numpy() for entry, x in entries}
            return [torch.as_tensor(y) for y in session.run(None, feed)]

        return Result(run, written.rows, written.notes)

    def _checked(
        self, result: Result, on_result: Callable[[Result], None], is_exported: bool
    ) -> list[Shape]:
        on_result(result)
        self.options.announce(result.rows)
        self.options.caution(result.notes)
        examples = self.examples
        if examples is None:
            return []
        original = examples.caller(self.model)
        if not is_exported or has_open_sizes(self.model):
            return verify(original, result.run, examples.values)
        compared = verify(_only_at(original, examples), result.run, examples.values)
        # `verify` does not vary the batch.
        larger = _with_larger_batch(examples)
        if larger and _takes(original, larger):
            compared += verify(_only_at(original, larger), result.run, larger.values)
        return compared


def has_open_sizes(model: Model) -> bool:
    return isinstance(model, ExportedProgram) and bool(model.range_constraints)


def _with_larger_batch(examples: Examples) -> Examples | None:
    """The examples with one more row, and with no axis open."""
    if not any(0 in axes for axes in examples.open_axes):
        return None
    pairs = zip(examples.values, examples.open_axes, strict=True)
    values = tuple(torch.cat([x, x[:1].flip(-1)]) if 0 in axes else x for x, axes in pairs)
    return replace(examples, values=values, open_axes=())


def _takes(run: Callable[..., Any], examples: Examples) -> bool:
    try:
        run_example(sandbox(run), examples.values)
    except SamePadError:
        return False
    return True


def _only_at(run: Callable[..., Any], examples: Examples) -> Callable[..., Any]:
    """The model, rejecting the sizes that the file does not take, so that `verify` skips them."""
    open_axes = examples.open_axes or [set()] * len(examples.values)

    def fixed_sizes(values: tuple[Any, ...]) -> list[int]:
        return [
            size
            for x, axes in zip(values, open_axes, strict=True)
            for axis, size in enumerate(getattr(x, "shape", ()))
            if axis not in axes
        ]

    def checked(*values: Any) -> Any:
        if fixed_sizes(values) != fixed_sizes(examples.values):
            raise ValueError("another size")
        return run(*values)

    return checked
