"""`--stream`: writing a model's step, and checking it over many chunks against the whole run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..api import stream
from ..copying.copies import sandbox
from ..errors import SamePadError, require
from ..integrations.export.driver import export
from ..integrations.onnx.export import export_onnx
from ..streams.stream import Stream
from ..trees import leaves_of
from ..verification.inputs import tensors_in
from ..verification.outputs import Leaf, difference, nothing_to_compare
from .files import atomic_output, in_onnxruntime
from .inputs import Examples, random_input
from .progress import Progress
from .usage import UsageError

_LEAST_CHUNKS = 32

# A step with flat inputs and outputs: the chunk and the state, and the results and the next state.
FlatStep = Callable[..., list[Tensor]]


@dataclass
class StreamCommand:
    model: nn.Module
    examples: Examples
    dim: int
    target: str | None
    opset: int | None
    progress: Progress

    @functools.cached_property
    def stream(self) -> Stream:
        self.progress.show("making the stream")
        args, kwargs = self.examples.inputs
        if not args:
            raise UsageError("with --stream, the first --input must be the model's first argument")
        try:
            return stream(self.model, args, kwargs, dim=self.dim)
        except IndexError as error:
            raise UsageError(f"--dim: {error}") from error

    @property
    def input_names(self) -> list[str]:
        return ["chunk", *self.stream.state_names]

    @property
    def output_names(self) -> list[str]:
        count = len(leaves_of(self.stream.delay))
        results = ["result"] if count == 1 else [f"result_{place}" for place in range(count)]
        return results + [f"next_{name}" for name in self.stream.state_names]

    def run(self, output: Path | None) -> int:
        """Write the step if asked to, verify it, and return the number of chunks compared."""
        with atomic_output(output) as draft:
            return self._verify(self._written(draft) if draft else _flat(self.stream.step))

    def _written(self, path: Path) -> FlatStep:
        step, inputs = self.stream.step, (self.examples.values[0], self.stream.initial_state())
        self.progress.show("exporting the step")
        if path.suffix == ".pt2":
            torch.export.save(export(step, inputs, target=self.target or "torch"), path)
            return _flat(torch.export.load(path).module())
        require("onnx", "onnxruntime")
        names: dict[str, Any] = {"input_names": self.input_names, "output_names": self.output_names}
        export_onnx(step, inputs, path, opset_version=self.opset, external_data=False, **names)
        return in_onnxruntime(path)

    @torch.no_grad()
    def _verify(self, step: FlatStep) -> int:
        chunk, *conditions = self.examples.values
        count, delays = self._chunks_to_try(), leaves_of(self.stream.delay)
        chunks = [random_input(chunk.shape, chunk.dtype) for _ in range(count)]
        state, steps = list(self.stream.initial_state()), []
        for number, piece in enumerate(chunks, 1):
            self.progress.show(f"verifying chunk {number} of {count}")
            outputs = step(piece, *state)
            steps.append(outputs[: len(delays)])
            state = outputs[len(delays) :]

        def whole_run(pieces: list[Tensor]) -> list[Tensor]:
            model = sandbox(self.examples.caller(self.model))
            return tensors_in(model(torch.cat(pieces, self.dim), *conditions))

        expected, actual, others = [], [], []
        redrawn = [random_input(chunk.shape, chunk.dtype) for _ in chunks]
        results = zip(whole_run(chunks), whole_run(redrawn), self._result_dims(), strict=True)
        for place, (whole, other, dim) in enumerate(results):
            joined = torch.cat([outputs[place] for outputs in steps], dim)
            cells, path = joined.shape[dim] - delays[place], (f"[{place}]",) * (len(delays) > 1)
            actual.append(Leaf(path, joined.narrow(dim, delays[place], cells)))
            expected.append(Leaf(path, whole.narrow(dim, 0, cells)))
            others.append(Leaf(path, other.narrow(dim, 0, cells)))
        if problem := difference(expected, actual):
            raise SamePadError(
                f"over {count} chunks the step differs from the whole run: {problem}"
            )
        if nothing_to_compare(expected) or not difference(expected, others):
            raise SamePadError(
                "there is nothing to compare: the model's output does not depend on its input, so "
                "a fault would not show. Pass --weights."
            )
        return count

    def _chunks_to_try(self) -> int:
        """Enough chunks for the start to pass through every layer, twice."""
        report = self.stream.report
        field = report.receptive_field if math.isfinite(report.receptive_field) else 0
        return max(_LEAST_CHUNKS, math.ceil(2 * (field + (report.latency or 0)) / report.chunk))

    def _result_dims(self) -> list[int]:
        nothing = self.stream.copy().push(self.examples.values[0].narrow(self.dim, 0, 0))
        return [leaf.shape.index(0) for leaf in tensors_in(nothing)]

    def in_words(self) -> list[str]:
        """How to call the step."""
        shape, delay = tuple(self.examples.values[0].shape), self.stream.delay
        lines = [
            f"It takes {', '.join(self.input_names)}, and gives {', '.join(self.output_names)}.",
            f"Each chunk has the shape {shape}. Start each history and the steps at zero.",
        ]
        if any(leaves_of(delay)):
            lines.append(f"Drop the first {delay} cells of the joined results.")
        return lines


def _flat(step: Callable[..., Any]) -> FlatStep:
    return lambda chunk, *state: leaves_of(step(chunk, state))
