"""Following the axis from the input to the results, and refusing each op that it cannot pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, fx

from ..axes import arithmetic, reach
from ..axes.table import look_up
from ..chunks.cuts import Axis, Cut, possible_cuts
from ..chunks.kernels import Kernel
from ..chunks.run import KERNELS
from ..chunks.sizes import ConcreteSizes
from ..chunks.strides import uses_rng
from ..chunks.writes import producing_op
from ..core.expr import ENDLESS
from ..core.refusal import Refusal, Refused
from ..graph.nodes.dialects import op_name
from ..graph.nodes.uses import reads_cells
from . import refusals
from .capture import Captured
from .lengths import Lengths

# With these reaches an argument may follow the length, since the kernel works it out for a chunk.
_SPELL_LENGTHS = (reach.Padded, reach.Sliced, reach.Reshaped, reach.Expanded, reach.Interpolated)
_UNIFORM = frozenset(
    "expand expand_as broadcast_to repeat tile ones zeros full new_ones new_zeros new_full".split()
)
# Dynamo also records other calls with no tensor, such as a note that a module was made.
_SWITCHES = ("autocast", "grad", "inference")


class Flow:
    """The tensors that grow with the input, each with the cut that makes it.

    A `rate` is a tensor's cells for each cell of the input. A slice of the first cells has none.
    """

    def __init__(self, captured: Captured, dim: int) -> None:
        self.captured, self._formulas = captured, captured.formulas
        self.lengths = Lengths(captured.symbol, captured.limits, captured.length)
        self.dims = {captured.chunk: dim}
        self.rates = {captured.chunk: Fraction(1)}
        self.cuts: dict[fx.Node, Cut] = {}  # in the order of the graph
        self.constants: list[fx.Node] = []  # the nodes that no cell of the input feeds, in order
        self.endless = self.sizes_at(ENDLESS // captured.length * captured.length)

        self._possible = possible_cuts(captured.gm, self.sizes_at(captured.length))
        self._blocked: dict[fx.Node, Refusal] = {}
        self._follow_graph()
        self._keep_what_is_needed()
        self.stride = math.lcm(*self._strides())
        self._check_lengths()

    def sizes_at(self, length: int) -> ConcreteSizes:
        return ConcreteSizes(self._formulas, ((self.captured.symbol, length),))

    def length_of(self, node: fx.Node) -> Any:
        """The formula for a tensor's cells along the axis."""
        return self._formulas.tensors[node].shape[self.dims[node]]

    def empty_result(self, node: fx.Node) -> Tensor:
        meta = self.endless.tensors[node]
        shape = meta.chunk_shape(self.dims[node], 0)
        return torch.empty(shape, dtype=meta.dtype, device=meta.device)

    def kernel(
        self, node: fx.Node, values: Mapping[fx.Node, Any], sizes: ConcreteSizes
    ) -> Kernel[Any]:
        """A node's portable kernel, which a step needs, and which is quicker on short pieces."""
        cut = self.cuts[node]
        if isinstance(cut.reach, reach.Padded):
            (operand,) = cut.operands
            added = sizes.tensors[node].shape[operand.dim]
            added -= sizes.tensors[operand.tensor].shape[operand.dim]
            cut = replace(cut, reach=replace(cut.reach, after=added - cut.reach.before))
        own = {x: values[x] for x in (cut.op, *cut.op.all_input_nodes) if x in values}
        overwritten = self.captured.writes.functionalized.get(node)
        return KERNELS[type(cut.reach)](cut, sizes, own, overwritten, portable=True)

    def lengths_at(self, cut: Cut, lengths: Iterable[int]) -> Iterator[tuple[int, int]]:
        """The cells of a cut's first operand and of its result, at these lengths of the input."""
        operand, result = self.length_of(cut.operands[0].tensor), self.length_of(cut.result.tensor)
        for value in map(self.lengths.at, lengths):
            yield value(operand), value(result)

    def _follow_graph(self) -> None:
        writes = self.captured.writes
        for node in self.captured.gm.graph.nodes:
            if node.op == "output" or node in self.dims or node in self._formulas.numbers:
                continue
            if node in writes.mode_switches:
                if not any(word in node.name for word in _SWITCHES):
                    continue
                raise Refused(refusals.of_op(node, refusals.MODE_SWITCH))
            if node in writes.written and node not in writes.functionalized:
                is_training = "norm" in op_name(node)
                why = refusals.TRAINING if is_training else refusals.VISIBLE_WRITE
                raise Refused(refusals.of_op(node, why))
            try:
                self._follow(node)
            except Refused as why:  # it matters only if a result needs the node
                self._blocked[node] = why.refusal

    def _follow(self, node: fx.Node) -> None:
        op = producing_op(node)
        read = [x for x in op.all_input_nodes if reads_cells(op, x)]
        for operand in (operand for operand in read if operand in self._blocked):
            raise Refused(self._blocked[operand])
        flowing = {Axis(x, self.dims[x]) for x in read if x in self.dims}
        if flowing and node not in self._formulas.tensors and self._are_items(node.users):
            return  # it gives a tuple, and each item has a cut
        if flowing:
            self._add(self._cut_for(node, flowing))
            return
        if uses_rng(op) and node not in self._possible:  # dropout in eval mode has a cut
            raise Refused(refusals.of_op(op, self._why_no_cut(op)))
        if self._varies(node) or any(map(self._varies, read)):
            self._add(self._uniform_cut(node))
        self.constants.append(node)

    @staticmethod
    def _are_items(users: Mapping[fx.Node, None]) -> bool:
        return all(producing_op(user) is not user for user in users)

    def _varies(self, node: fx.Node) -> bool:
        """Whether a number, or the shape of a tensor, follows the input's length."""
        formulas = self._formulas
        shape = formulas.tensors[node].shape if node in formulas.tensors else None
        return self.lengths.varies(formulas.numbers.get(node, shape))

    def _cut_for(self, node: fx.Node, flowing: set[Axis]) -> Cut:
        op = producing_op(node)
        for cut in self._possible.get(node, ()):
            in_chunks = {x for x in cut.operands if x.tensor in self.dims}
            if in_chunks == flowing:
                return self._checked(cut)
        raise Refused(refusals.of_op(op, self._why_no_cut(op)))

    def _why_no_cut(self, op: fx.Node) -> Refusal:
        found = look_up(self.captured.gm, op)
        if found and found.rule is arithmetic.recurrent:
            x, time = found.arguments["input"], -2 if found.arguments["batch_first"] else -3
            if self.dims.get(x) != time or len(self._formulas.tensors[x].shape) != 3:
                return refusals.WHOLE_AXIS
            if found.arguments["bidirectional"]:
                return refusals.BACKWARD
            is_random = found.arguments["training"] and found.arguments["dropout"]
            return refusals.TRAINING if is_random else refusals.LAST_STATE
        if "attention" in op_name(op) or "transformer" in op_name(op):
            return refusals.ATTENTION
        if uses_rng(op):
            return refusals.TRAINING if "dropout" in op_name(op) else refusals.RANDOM
        return refusals.WHOLE_AXIS

    def _checked(self, cut: Cut) -> Cut:
        """The cut, if the first cells of its result follow without the end of the input."""
        numbers = [x for x in cut.op.all_input_nodes if x in self._formulas.numbers]
        has_varying_number = any(map(self._varies, numbers))
        if cut.name in ("pad", "constant_pad_nd") and has_varying_number:
            # It may add nothing at the length of the capture.
            pad = reach.Padded(0, 0, cut.arguments.get("mode", "constant"))
            cut = replace(cut, reach=pad) if cut.reach == reach.EACH_CELL else cut
        if why := self._obstacle(cut, has_varying_number):
            raise Refused(refusals.of_op(cut.op, why))
        return cut

    def _obstacle(self, cut: Cut, has_varying_number: bool) -> Refusal | None:
        if isinstance(cut.reach, reach.Normalized):
            return refusals.NORM
        if isinstance(cut.reach, reach.Padded) and cut.reach.mode == "circular":
            return refusals.CIRCULAR
        endless = sum(bool(self.rates.get(x.tensor)) for x in cut.operands)
        most_endless = {reach.Border: 0, reach.Concatenated: 1}.get(type(cut.reach), endless)
        if endless > most_endless:
            return refusals.WHOLE_AXIS
        if self._has_varying_front(cut):
            return refusals.VARYING_FRONT
        if has_varying_number and not isinstance(cut.reach, _SPELL_LENGTHS):
            return refusals.WHOLE_LENGTH
        other_dims = list(self._formulas.tensors[cut.result.tensor].shape)
        del other_dims[cut.result.dim]
        return refusals.WHOLE_LENGTH if self.lengths.varies(tuple(other_dims)) else None

    def _has_varying_front(self, cut: Cut) -> bool:
        if not isinstance(cut.reach, reach.Padded | reach.Sliced):
            return False
        found = look_up(self.captured.gm, cut.op)
        assert found is not None
        numbers = self._formulas.numbers
        if isinstance(cut.reach, reach.Padded):
            fronts = list(found.arguments["pad"])
            del fronts[-2 * cut.result.dim - 1]
            return any(self._is_unsteady(numbers[x]) for x in fronts if isinstance(x, fx.Node))
        index = found.arguments.get("index", slice(found.arguments.get("start"), None))
        parts = index if isinstance(index, tuple) else (index,)
        slices = [part for part in parts if isinstance(part, slice)]
        moving = [
            numbers[x]
            for part in slices
            for x in (part.start, part.step)
            if x in numbers and self._varies(x)
        ]
        (operand,) = cut.operands
        if not moving:  # a start that counts from the end is far from any that the code spells
            starts = [self.endless.numbers.get(part.start, part.start) or 0 for part in slices]
            return cut.reach.start not in starts and bool(self.rates.get(operand.tensor))
        # In `x[..., -y.size(-1):]`, the start is steady if the two lengths differ by a constant.
        for value in map(self.lengths.at, self.lengths.samples()):
            from_the_end = cut.reach.start - value(self.length_of(operand.tensor))
            if len(moving) > 1 or value(moving[0]) not in (cut.reach.start, from_the_end):
                return True
        return False

    def _is_unsteady(self, formula: Any) -> bool:
        """Whether a formula takes several values. It may name the length and yet have one."""
        lengths = self.lengths.samples() if self.lengths.varies(formula) else ()
        return len({self.lengths.at(length)(formula) for length in lengths}) > 1

    def _uniform_cut(self, node: fx.Node) -> Cut:
        """The cut of a constant, such as an embedding, that is expanded along the axis."""
        shape = self._formulas.tensors[node].shape if node in self._formulas.tensors else ()
        dims = [dim for dim in range(-len(shape), 0) if self.lengths.varies(shape[dim])]
        if op_name(node) in _UNIFORM and len(dims) == 1:
            (dim,) = dims
            sources = [x for x in node.all_input_nodes if x in self._formulas.tensors]
            shapes = [self._formulas.tensors[x].shape for x in sources if reads_cells(node, x)]
            has_one_cell = all(len(each) < -dim or each[dim] == 1 for each in shapes)
            fill = node.kwargs.get("fill_value", node.args[-1] if "full" in op_name(node) else None)
            is_uniform = has_one_cell and not (isinstance(fill, fx.Node) and self._varies(fill))
            for pace in self.dims if is_uniform else ():
                if self.length_of(pace) == shape[dim]:
                    operands = (Axis(pace, self.dims[pace]),)
                    return Cut(Axis(node, dim), operands, reach.Uniform(), node, op_name(node), {})
        raise Refused(refusals.of_op(node, refusals.WHOLE_LENGTH))

    def _add(self, cut: Cut) -> None:
        node = cut.result.tensor
        self.cuts[node], self.dims[node] = cut, cut.result.dim
        rate = max(self.rates.get(x.tensor, Fraction(0)) for x in cut.operands) * cut.reach.rate
        long, endless = self.captured.length, self._length_at_endless(self.captured.chunk)
        growth = self._length_at_endless(node) - self.lengths.at(long)(self.length_of(node))
        self.rates[node] = rate if growth else Fraction(0)
        if growth and not math.isclose(growth, rate * (endless - long), rel_tol=1e-6):
            raise Refused(refusals.of_op(cut.op, refusals.WHOLE_LENGTH))

    def _length_at_endless(self, node: fx.Node) -> int:
        return self.endless.tensors[node].shape[self.dims[node]]

    def _keep_what_is_needed(self) -> None:
        needed = set(self.captured.outputs)
        for node in self.captured.outputs:
            if node in self._blocked:
                raise Refused(self._blocked[node])
            if not self.rates.get(node):
                raise Refused(refusals.NOT_ALONG_AXIS)
        for node in reversed(self.cuts):
            if node in needed:
                needed.update(operand.tensor for operand in self.cuts[node].operands)
        self.cuts = {node: cut for node, cut in self.cuts.items() if node in needed}

    def _strides(self) -> Iterator[int]:
        """For each tensor, the cells of the input that give it a whole number of periods."""
        for node, cut in self.cuts.items():
            period = cut.reach.outputs if isinstance(cut.reach, reach.Blockwise) else 1
            yield (self.rates[node] / period).denominator

    def _check_lengths(self) -> None:
        """Refuse an interpolation to a size that is out of proportion at some length."""
        for node, cut in self.cuts.items():
            if isinstance(cut.reach, reach.Interpolated) and not cut.reach.by_factor:
                taken = (n for n in self.lengths.samples() if not self.lengths.failed_guard(n))
                pairs = self.lengths_at(cut, taken if self.rates[node] else ())
                if any(before * cut.reach.rate != after for before, after in pairs):
                    raise Refused(refusals.of_op(cut.op, refusals.WHOLE_LENGTH))
