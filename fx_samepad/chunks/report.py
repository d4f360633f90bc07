"""Where chunks had to stop, as users get it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..graph.nodes.dialects import location_of, op_name, site_name
from ..tabulated import Tabulated

if TYPE_CHECKING:
    from .plan import ChunkPlan  # it imports sympy, which is slow


@dataclass(frozen=True)
class Stop:
    """An op that needs all of a tensor, or makes a large one at once.

    Attributes:
        name: The path of the module that runs the op, or else the name of the graph's node.
        op: What runs there, such as `group_norm`.
        location: The file and line of the model's code, if the graph records them.
        held_bytes: The size of those tensors. Others may be alive too, such as a residual.
        reason: Why it cannot take them chunk by chunk.
    """

    name: str
    op: str
    location: str
    held_bytes: int
    reason: str


@dataclass(frozen=True, repr=False)
class ChunkReport(Tabulated):
    """The result of `explain_chunks`. It prints as a table, and iterates over its stops.

    Attributes:
        stops: A `Stop` for each op that holds whole tensors, in the order of the model.
        chunked_ops: The number of ops that run in chunks.
        dim: The dim of the first of those ops along which it is cut, counted from the end.
        largest_bytes: The size of the largest tensor that the model would make without chunks.
        why_whole: Why no op runs in chunks, if none does.
    """

    stops: tuple[Stop, ...] = ()
    chunked_ops: int = 0
    dim: int | None = None
    largest_bytes: int = 0
    why_whole: str = ""

    def __len__(self) -> int:
        return len(self.stops)

    def __iter__(self) -> Iterator[Stop]:
        return iter(self.stops)

    def summary(self) -> str:
        """One line on what runs in chunks, and on the largest stop."""
        if self.why_whole:
            return f"The call runs whole: {self.why_whole}."
        ops_run = "1 op runs" if self.chunked_ops == 1 else f"{self.chunked_ops} ops run"
        line = f"{ops_run} in chunks along dim {self.dim}"
        line += f", on tensors of up to {_in_megabytes(self.largest_bytes)}."
        if not self.stops:
            return f"{line} Nothing stops them."
        most = max(stop.held_bytes for stop in self)
        times = "once" if len(self) == 1 else f"{len(self)} times"
        return f"{line} They stop {times}, and hold up to {_in_megabytes(most)} there."

    def _rows(self) -> list[dict[str, object]]:
        return [
            {"stop": stop.name, "op": stop.op, "holds": _in_megabytes(stop.held_bytes)}
            | {"reason": stop.reason, "line": stop.location or "-"}
            for stop in self
        ]


def _in_megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count:,} bytes"


def report_on(plan: ChunkPlan) -> ChunkReport:
    made = [meta.nbytes for node, meta in plan.sizes.tensors.items() if node.op.startswith("call")]
    stops = tuple(
        Stop(site_name(node), op_name(node), str(location_of(node) or ""), *held)
        for node, held in plan.stops.items()
    )
    if not plan.cuts:
        return ChunkReport(stops, largest_bytes=max(made, default=0), why_whole=plan.why_whole)
    return ChunkReport(stops, len(plan.cuts), next(iter(plan.cuts.values())).result.dim, max(made))
