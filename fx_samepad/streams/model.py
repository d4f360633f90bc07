"""All that the copies of one stream share: the graph, its flow, the weights and the step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..core.refusal import Refused
from ..errors import SamePadError
from .capture import Call, capture, tensors_in
from .constants import Constants, Values
from .flow import Flow
from .measures import report_on
from .refusals import OpRefusal
from .report import StreamReport
from .schedule import Schedule
from .session import Session, cells_to_keep
from .step import StepBuilder


class BuiltStep(NamedTuple):
    module: fx.GraphModule
    builder: StepBuilder
    weights: Values  # those that it was built from


class StreamedModel:
    def __init__(self, call: Call, original: nn.Module) -> None:
        self.call, self._name = call, type(original).__name__
        self.check_autocast()
        self._chunk = call.chunk.shape[call.dim]
        with self._refusing("cannot stream", original):
            captured = capture(call)
            self.flow = Flow(captured, call.dim)
            self.least_length = self.flow.lengths.least(self._is_rejected)
        self._check_chunk()
        self.constants = Constants(self.flow, call.conditions)
        self._kept = {node: cells_to_keep(self.flow, cut) for node, cut in self.flow.cuts.items()}
        self._schedule: Schedule | None = None
        self._step: BuiltStep | None = None

    @contextlib.contextmanager
    def _refusing(self, verdict: str, original: nn.Module | None = None) -> Iterator[None]:
        try:
            yield
        except Refused as why:
            refusal = why.refusal
            if original is not None and isinstance(refusal, OpRefusal):
                refusal = refusal.in_code_of(original, self.call.module)
            raise SamePadError(f"{self._name} {verdict}: {refusal}.") from why.__cause__

    def _is_rejected(self, length: int) -> bool:
        try:
            with torch.no_grad():
                self.call.run_whole(self.call.empty(length).zero_(), self.call.conditions)
        except Exception:
            return True
        return False

    def _check_chunk(self) -> None:
        stride = self.flow.stride
        if self._chunk % stride:
            below = self._chunk // stride * stride
            nearest = " or ".join(str(size) for size in (below, below + stride) if size)
            raise SamePadError(
                f"the example has {self._chunk} cells along dim {self.call.dim}, which is no "
                f"multiple of {self._name}'s total stride of {stride}. Use {nearest}."
            )

    def check_autocast(self) -> None:
        device = self.call.chunk.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            raise SamePadError(
                "a stream does not run under autocast, since its state has fixed dtypes. Cast the "
                "model and the example, and make the stream from those."
            )

    def check_piece(self, piece: object) -> None:
        example, dim = self.call.chunk, self.call.dim
        if not isinstance(piece, Tensor):
            raise TypeError(f"push takes a tensor, not {type(piece).__name__}")
        shape: list[Any] = list(example.shape)
        shape[dim] = piece.shape[dim] if piece.dim() == example.dim() else "n"
        if (list(piece.shape), piece.dtype, piece.device) != (shape, example.dtype, example.device):
            shape[dim] = "n"
            raise ValueError(
                f"push takes a {example.dtype} tensor of shape ({', '.join(map(str, shape))}) on "
                f"{example.device}, not a {piece.dtype} one of shape {tuple(piece.shape)} on "
                f"{piece.device}"
            )

    def check_length(self, length: int) -> None:
        if limit := self.flow.lengths.failed_guard(length):
            raise SamePadError(
                f"{self._name} rejects an input of length n = {length}: it needs {limit.words}"
            )

    def session(self, weights: Values, conditions: Sequence[Tensor]) -> Session:
        return Session(self.flow, self._kept, self.constants.with_conditions(weights, conditions))

    def rest_of_whole_run(
        self, pieces: list[Tensor], conditions: Sequence[Tensor], returned: list[int]
    ) -> Any:
        """Run the model's own code, and drop the cells that the caller has already."""
        captured = self.flow.captured
        whole = self.call.run_whole(torch.cat(pieces, self.call.dim), conditions)
        rests = []
        for node, result, count in zip(captured.outputs, tensors_in(whole), returned, strict=True):
            dim = self.flow.dims[node]
            rests.append(result.narrow(dim, count, result.shape[dim] - count))
        return captured.result_with(rests)

    def empty_result(self) -> Any:
        flow = self.flow
        return flow.captured.result_with(
            [flow.empty_result(node) for node in flow.captured.outputs]
        )

    def _example_values(self) -> Values:
        return self.constants.with_conditions(self.constants.of_weights(), self.call.conditions)

    def schedule(self) -> Schedule:
        if self._schedule is None:
            with self._refusing("has no step"):
                self._schedule = Schedule(self.flow, self._example_values(), self._chunk)
        return self._schedule

    def step(self) -> BuiltStep:
        """The step, which is built at its first use and again after the weights change."""
        weights = self.constants.of_weights(by_checksum=self._step is None)
        if self._step is None or self._step.weights is not weights:
            with self._refusing("has no step"), torch.inference_mode(False), torch.no_grad():
                builder = StepBuilder(
                    self.flow, self.schedule(), self.constants, self.call.conditions
                )
                self._step = BuiltStep(builder.build(self.call.chunk), builder, weights)
        return self._step

    def report(self) -> StreamReport:
        schedule = None
        with contextlib.suppress(SamePadError):
            schedule = self.schedule()
        return report_on(self.flow, schedule, self._example_values(), self._chunk)
