"""One step of a stream as a module of plain torch, with fixed shapes and its state as arguments."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ..axes import reach
from ..chunks.cuts import Cut
from ..chunks.kernels import RecurrentKernel, narrowed
from ..core.kinds import Kind
from ..core.refusal import Refused
from . import refusals
from .constants import Constants, Values
from .flow import Flow
from .fronts import COUNTER, LeftPadder, ReadRange
from .module import step_module
from .schedule import Schedule

State = tuple[Tensor, ...]
Key = tuple[fx.Node, int | None]  # the `node` and the `part` of a slot


class Slot(NamedTuple):
    """A part of the state: the history of a tensor, or one tensor of a recurrent layer's state."""

    node: fx.Node
    part: int | None  # None for a history
    shape: tuple[int, ...]
    dtype: torch.dtype


def slots_of(flow: Flow, schedule: Schedule, values: Values) -> list[Slot]:
    slots = []
    for node in (flow.captured.chunk, *flow.cuts):
        meta = flow.endless.tensors[node]
        if node in flow.cuts and isinstance(flow.cuts[node].reach, reach.Recurrent):
            kernel: Any = flow.kernel(node, values, flow.endless)
            slots += [Slot(node, i, tuple(x.shape), x.dtype) for i, x in enumerate(kernel.state)]
        if cells := schedule.histories.get(node):
            slots.append(Slot(node, None, meta.chunk_shape(flow.dims[node], cells), meta.dtype))
    return slots


class StepBuilder:
    """Runs a step in Python, in order to record it.

    The state is one flat tensor for each dtype, then the count of steps if the first ones differ
    from the others, and then the conditions. All but the conditions start as zeros.
    """

    def __init__(
        self, flow: Flow, schedule: Schedule, constants: Constants, conditions: Sequence[Tensor]
    ) -> None:
        self._flow, self._schedule, self._constants = flow, schedule, constants
        self._weights = constants.of_weights()
        self._slots: dict[torch.dtype, list[Slot]] = defaultdict(list)
        for slot in slots_of(flow, schedule, constants.with_conditions(self._weights, conditions)):
            self._slots[slot.dtype].append(slot)
        self._device = flow.endless.tensors[flow.captured.chunk].device
        self._fronts = LeftPadder(self._device)
        self._conditions, self._has_counter = conditions, True

    def build(self, chunk: Tensor) -> fx.GraphModule:
        # The first run makes the tables of `LeftPadder`, which the second one finds as constants.
        self._step(chunk, *self.initial_state(self._conditions))
        self._has_counter = self._fronts.last_special_step >= 0
        state = self.initial_state(self._conditions)
        recorded = make_fx(lambda *inputs: self._step(*inputs), pre_dispatch=True)(chunk, *state)
        return step_module(recorded, chunk, len(state), torch.is_tensor(self._flow.captured.result))

    def initial_state(self, conditions: Sequence[Tensor]) -> State:
        state = []
        for dtype, slots in self._slots.items():
            cells = sum(math.prod(slot.shape) for slot in slots)
            state.append(torch.zeros(cells, dtype=dtype, device=self._device))
        if self._has_counter:
            state.append(torch.zeros(1, dtype=COUNTER, device=self._device))
        return (*state, *(condition.clone() for condition in conditions))

    def names(self) -> list[str]:
        """The names of the state's tensors in front of the conditions."""
        names = [f"history_{str(dtype).removeprefix('torch.')}" for dtype in self._slots]
        return (["history"] if len(names) == 1 else names) + ["steps"] * self._has_counter

    def _step(self, chunk: Tensor, *state: Tensor) -> list[Tensor]:
        flow, flats = self._flow, len(self._slots)
        conditions = state[flats + self._has_counter :]
        self._values = self._constants.with_conditions(self._weights, conditions)
        self._fronts.begin_step(state[flats] if self._has_counter else None)
        self._old = self._unpacked(state[:flats])
        self._new: dict[Key, Tensor] = {}
        self._buffers: dict[fx.Node, Tensor] = {}

        self._store(flow.captured.chunk, chunk)
        for node in self._schedule.reads:
            self._store(node, self._compute(node))
        wanted = zip(flow.captured.outputs, self._schedule.results, strict=True)
        results = [self._read(node, cells, cells) for node, cells in wanted]

        packed = [
            torch.cat([self._new[slot.node, slot.part].flatten() for slot in slots])
            for slots in self._slots.values()
        ]
        if self._has_counter:  # it stops, so that it cannot overflow
            packed.append((state[flats] + 1).clamp(max=self._fronts.last_special_step + 1))
        return [*results, *packed, *(condition.clone() for condition in conditions)]

    def _unpacked(self, flats: Sequence[Tensor]) -> dict[Key, Tensor]:
        parts = {}
        for flat, slots in zip(flats, self._slots.values(), strict=True):
            start = 0
            for slot in slots:
                cells = math.prod(slot.shape)
                parts[slot.node, slot.part] = narrowed(flat, 0, start, cells).reshape(slot.shape)
                start += cells
        return parts

    def _store(self, node: fx.Node, cells: Tensor) -> None:
        """Put a step's cells behind the tensor's history, and note the next history."""
        dim, kept = self._flow.dims[node], self._schedule.histories.get(node, 0)
        if kept:
            cells = torch.cat([self._old[node, None], cells], dim)
            self._new[node, None] = cells.narrow(dim, cells.shape[dim] - kept, kept)
        self._buffers[node] = cells

    def _compute(self, node: fx.Node) -> Tensor:
        schedule = self._schedule
        kernel = self._flow.kernel(node, self._values, self._flow.endless)
        made, chunks, places = schedule.made(node), [], []
        for (operand, dim), cells in zip(kernel.cut.operands, schedule.reads[node], strict=True):
            places.append(ReadRange.of(cells, schedule.counts[operand], made, dim))
            chunk = self._read(operand, cells, made)
            chunks.append(self._with_own_edge(kernel.cut, chunk, operand, places[-1]))
        if isinstance(kernel, RecurrentKernel):
            return self._recur(kernel, chunks[0])
        result = kernel.compute(schedule.far(node, made), chunks)
        if _averages_real_cells(kernel.cut) and places[0].in_front:
            is_real = self._fronts.pad_constant(torch.ones_like(chunks[0]), places[0], 0)
            result = result / kernel.compute(schedule.far(node, made), [is_real])
        return result

    def _read(self, node: fx.Node, cells: range, made: range) -> Tensor:
        """Cells of a tensor, for an op that makes the cells `made`."""
        schedule, dim = self._schedule, self._flow.dims[node]
        if node not in schedule.fronts:
            buffer = self._buffers[node]
            start = buffer.shape[dim] - (schedule.made(node).stop - cells.start)
            return narrowed(buffer, dim, start, len(cells))
        front, cut = schedule.fronts[node], self._flow.cuts[node]
        own = range(cells.start - front.cells, cells.stop - front.cells)
        place = ReadRange.of(own, schedule.counts[node], made, dim)
        if front.is_made_of_source:
            all_there = range(own.start, schedule.made(front.source).stop)
            x = self._fronts.pad_from_edge(
                self._read(front.source, all_there, made), place, front.mode
            )
        else:
            x = self._read(front.source, own, made)
        if front.mode == "joined" and front.cells:
            x = self._fronts.prepend([self._values[each] for each in front.prefix], x, place)
        x = _cast(x, self._flow.endless.tensors[node].dtype)
        if not isinstance(cut.reach, reach.Padded):
            return x
        kernel: Any = self._flow.kernel(node, self._values, self._flow.endless)
        if front.mode == "constant" and front.cells > 0 and not self._is_zero_in_front(node):
            x = self._fronts.pad_constant(x, place, kernel.arguments()["value"] or 0)
        return kernel.padded(x, 0, 0)  # on the other axes

    def _is_zero_in_front(self, node: fx.Node) -> bool:
        """Whether the cells in front of the input are the zeros that a history starts with."""
        front = self._schedule.fronts.get(node)
        if front is None:
            return self._schedule.delays[node] == 0
        is_zero_pad = front.mode == "constant" and not self._flow.cuts[node].arguments["value"]
        return is_zero_pad and front.cells >= 0 and self._is_zero_in_front(front.source)

    def _with_own_edge(self, cut: Cut, x: Tensor, operand: fx.Node, place: ReadRange) -> Tensor:
        """Put the op's own padding in place of the cells in front of its operand."""
        if isinstance(cut.reach, reach.Interpolated) and cut.reach.halo:
            if cut.arguments["antialias"]:
                raise Refused(refusals.of_op(cut.op, refusals.OWN_EDGE))
            return self._fronts.pad_from_edge(x, place, "replicate")
        has_edge = isinstance(cut.reach, reach.Windowed) and (
            cut.reach.padding or isinstance(cut.reach, reach.Transposed)
        )
        if not has_edge or cut.window is None:
            return x
        kind = cut.window.kind
        if kind.fill == 0 and self._is_zero_in_front(operand):
            return x
        return self._fronts.pad_constant(x, place, kind.fill)

    def _recur(self, kernel: RecurrentKernel, x: Tensor) -> Tensor:
        """Run a recurrent layer. Its state starts at the first true cell, even mid-step."""
        node, schedule = kernel.cut.result.tensor, self._schedule
        first_step, meaningless = divmod(schedule.delays[node], schedule.counts[node])
        given, cells = kernel.state, schedule.far(node, schedule.made(node))
        kernel.state = [self._old[node, part] for part in range(len(given))]
        results = []
        if meaningless:
            head = x.narrow(kernel.dim, 0, meaningless)
            results.append(kernel.compute(cells[:meaningless], [head]))
            # While torch 2.9 records an LSTM, it gives the state one dim too many.
            kernel.state = [
                new.reshape(x.shape) for new, x in zip(kernel.state, given, strict=True)
            ]
        if schedule.delays[node] or not self._starts_at_zero(kernel):
            is_first = self._fronts.is_step(first_step)
            pairs = zip(given, kernel.state, strict=True)
            kernel.state = [torch.where(is_first, start, old) for start, old in pairs]
        rest = narrowed(x, kernel.dim, meaningless, len(cells) - meaningless)
        results.append(kernel.compute(cells[meaningless:], [rest]))
        self._new |= {(node, part): tensor for part, tensor in enumerate(kernel.state)}
        return torch.cat(results, kernel.dim) if meaningless else results[0]

    def _starts_at_zero(self, kernel: RecurrentKernel) -> bool:
        given = kernel.cut.arguments["hx"]
        nodes = given if isinstance(given, tuple | list) else [given]
        return all(node.target is torch.zeros for node in nodes)


def _averages_real_cells(cut: Cut) -> bool:
    """Whether the op leaves its own padding out of its divisor."""
    if not (cut.window and cut.window.kind is Kind.AVG_POOL and type(cut.reach) is reach.Windowed):
        return False
    return not (cut.arguments["count_include_pad"] or cut.arguments.get("divisor_override"))


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)
