"""How large a chunk is, and which tensors are large enough to cut."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import fx

from ..axes.reach import Normalized, Sliced
from .cuts import Cut
from .sizes import ConcreteSizes

_MB = 2**20
# A CPU's chunk should stay in its cache. No accelerator was measured: there a chunk has to be
# large enough to hide the launch of each kernel.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2 * _MB, 64 * _MB
# A tensor of fewer chunks is not worth cutting.
_LEAST_CHUNKS = 2
# oneDNN lays a weight out anew in each call, which takes as long as some 100 positions do.
# To make up for it, such an op may take chunks of several times the usual size.
_POSITIONS_FOR_WEIGHTS, _OVERSIZE = 1024, 4
# Where a norm holds whole tensors anyway, larger chunks add little to the peak.
_POSITIONS_BETWEEN_NORMS = 4096


class ChunkLength(NamedTuple):
    """The number of cells that an op makes at a time."""

    least: int
    most: int


class Budget:
    """Sizes the chunks of one call. `chunk_bytes` is the user's choice, if any."""

    def __init__(self, graph: fx.Graph, sizes: ConcreteSizes, chunk_bytes: int | None) -> None:
        self._tensors, self._chunk_bytes = sizes.tensors, chunk_bytes
        # What is computed from parameters alone, such as a weight norm, is never cut.
        weights = set(sizes.parameters)
        for node in graph.nodes:
            if node.all_input_nodes and weights.issuperset(node.all_input_nodes):
                weights.add(node)
        self.activations = sizes.tensors.keys() - weights

    def chunk_for(self, node: fx.Node) -> int:
        is_cpu = self._tensors[node].device.type == "cpu"
        return self._chunk_bytes or (_CPU_CHUNK if is_cpu else _ACCELERATOR_CHUNK)

    def is_large(self, node: fx.Node) -> bool:
        return self._tensors[node].nbytes > _LEAST_CHUNKS * self.chunk_for(node)

    def steps_for(self, cuts: dict[fx.Node, Cut]) -> dict[fx.Node, ChunkLength]:
        has_norms = any(isinstance(cut.reach, Normalized) for cut in cuts.values())
        least_positions = _POSITIONS_BETWEEN_NORMS if has_norms else _POSITIONS_FOR_WEIGHTS
        return {node: self._step_for(cut, least_positions) for node, cut in cuts.items()}

    def _step_for(self, cut: Cut, least_positions: int) -> ChunkLength:
        node, dim = cut.result
        meta, chunk = self._tensors[node], self.chunk_for(node)
        cell_bytes = meta.cell_bytes(dim)
        for operand in cut.operands:
            source = self._tensors[operand.tensor]
            is_scaled = not isinstance(cut.reach, Sliced)
            read = source.nbytes // meta.shape[dim] if is_scaled else source.cell_bytes(operand.dim)
            cell_bytes = max(cell_bytes, read)
        # An op that makes more than it is asked for has all in front of it run ahead.
        least, most = 1, max(chunk // cell_bytes, 1)
        if positions := self._positions_with_weights(cut):
            wanted = math.ceil(least_positions * meta.shape[dim] / positions)
            least = max(least, min(wanted, _OVERSIZE * chunk // cell_bytes))
        return ChunkLength(least, max(least, most))

    def _positions_with_weights(self, cut: Cut) -> int:
        """At how many positions the op applies its weights; 0 if it has none."""
        result, operand = (self._tensors[x.tensor].shape for x in (cut.result, cut.operands[0]))
        if cut.window and cut.window.kind.has_weight:
            shape = operand if cut.window.kind.is_transposed else result
            return math.prod(shape) // shape[-cut.window.rank - 1]
        return math.prod(result[:-1]) if cut.has_weights else 0
