"""Getting one graph of a model that holds for every length of its input."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..chunks.capture import CaptureFailed, compile_afresh, why_not_captured
from ..chunks.sizes import SymbolicSizes
from ..chunks.writes import Writes
from ..copying.copies import shared_copy
from ..core.refusal import Refusal, Refused
from ..graph.sizes.fakes import sizes_may_be_one
from ..rewrite import prepare
from ..trees import leaves_of, map_leaves
from .lengths import LengthGuard, length_guards_of
from .pools import open_pooled_lengths
from .refusals import NOT_ALONG_AXIS

# The input of the capture is long, so that it takes no branch for short ones. It is never filled.
_LEAST_CHUNKS, _LEAST_CELLS, _MOST_BYTES = 32, 8192, 2**26
_ONE_INPUT = (
    "Stream the parts that hold no such code. Only the first argument grows along the axis, so "
    "join any other that does to its channels"
)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """The same nested value, with these tensors in place of its own."""
    given = iter(tensors)
    return map_leaves(lambda leaf: next(given) if isinstance(leaf, Tensor) else leaf, tree)


@dataclass(frozen=True)
class Call:
    """A converted model with an example. All tensors in the call but `chunk` are conditions."""

    module: nn.Module
    chunk: Tensor
    dim: int  # negative
    others: tuple[tuple[Any, ...], dict[str, Any]]  # the further arguments

    @staticmethod
    def of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int) -> Call:
        """Check the example, and copy its tensors, which the caller may go on using."""
        if not args or not isinstance(args[0], Tensor):
            raise TypeError("args must start with a tensor, which is one chunk of the input")
        if isinstance(dim, bool) or not isinstance(dim, numbers.Integral):
            raise TypeError(f"dim must be an integer, not {dim!r}")
        rank = args[0].dim()
        if not -rank <= dim < rank:
            raise IndexError(f"dim={dim} is out of range: the chunk has {rank} dims")
        if not args[0].numel():
            raise ValueError(f"the chunk is empty: its shape is {tuple(args[0].shape)}")
        with torch.inference_mode(False):
            (chunk, *others), kwargs = map_leaves(_copied, (args, kwargs))
        return Call(module, chunk, int(dim) % rank - rank, (tuple(others), kwargs))

    @property
    def conditions(self) -> list[Tensor]:
        return tensors_in(self.others)

    def empty(self, length: int) -> Tensor:
        shape = list(self.chunk.shape)
        shape[self.dim] = length
        return self.chunk.new_empty(shape)

    def run_whole(self, x: Tensor, conditions: Sequence[Tensor]) -> Any:
        """Run the model's own code. A cache that it keeps goes with the copy."""
        args, kwargs = with_tensors(self.others, conditions)
        return shared_copy(self.module)(x, *args, **kwargs)


@dataclass
class Captured:
    gm: fx.GraphModule
    formulas: SymbolicSizes
    writes: Writes
    limits: list[LengthGuard]
    length: int = 0  # of the input that it was captured with
    symbol: str = ""  # for that length in the formulas
    inputs: dict[fx.Node, Any] = field(default_factory=dict)  # each placeholder's value
    chunk: fx.Node = field(init=False)
    outputs: list[fx.Node] = field(default_factory=list)  # in the order of the result's tensors
    result: Any = None  # what the model returns, with tokens for those

    def result_with(self, tensors: Sequence[Tensor]) -> Any:
        """The model's kind of result, around these tensors."""
        return tensors[0] if isinstance(self.result, Tensor) else with_tensors(self.result, tensors)


def capture(call: Call) -> Captured:
    """Capture the model's graph, if possible without assuming that sizes are two or more.

    That assumption holds the first results back, but `x[..., :1].expand(...)` needs it.
    """
    try:
        with contextlib.suppress(CaptureFailed):
            return _capture(call, may_be_short=True)
        return _capture(call, may_be_short=False)
    except CaptureFailed as error:
        raise Refused(Refusal(why_not_captured(error), _ONE_INPUT)) from error


def _capture(call: Call, may_be_short: bool) -> Captured:
    long = call.empty(_long_length(call))
    torch._dynamo.maybe_mark_dynamic(long, long.dim() + call.dim)
    backend = _Backend(may_be_short)
    args, kwargs = call.others
    try:
        with sizes_may_be_one(may_be_short), open_pooled_lengths(), torch.no_grad():
            compiled = compile_afresh(backend, dynamic=False)
            result = compiled(_call, shared_copy(call.module), (long, *args), kwargs)
    finally:
        captured, tokens = backend.captured, backend.tokens
        backend.captured, backend.tokens = None, []  # Dynamo keeps a backend for good
    chunks = [node for node, x in captured.inputs.items() if x is long] if captured else []
    if captured is None or not chunks:
        raise Refused(Refusal("it runs no op on its first argument, or Dynamo is switched off"))
    symbols = captured.formulas.symbols_at(list(captured.inputs.values()))
    if len(symbols) != 1:
        cause = "its code needs the length as a number, as a loop over it does"
        raise Refused(Refusal(cause, "Stream the part that runs inside that code"))
    ((captured.symbol, captured.length),), (captured.chunk,) = symbols, chunks
    nodes = {id(token): node for token, node in [*tokens, (long, captured.chunk)]}
    leaves = [leaf for leaf in leaves_of(result) if leaf is not None]
    if not leaves or not all(id(leaf) in nodes for leaf in leaves):
        raise Refused(NOT_ALONG_AXIS)
    captured.outputs = [nodes[id(leaf)] for leaf in leaves]
    captured.result = with_tensors(result, (torch.empty(0) for _ in leaves))
    del captured.inputs[captured.chunk]
    return captured


def _copied(value: object) -> object:
    if isinstance(value, Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value


def _long_length(call: Call) -> int:
    cells = call.chunk.shape[call.dim]
    wanted = min(_LEAST_CELLS, _MOST_BYTES * cells // call.chunk.nbytes)
    return _LEAST_CHUNKS * cells * max(math.ceil(wanted / (_LEAST_CHUNKS * cells)), 1)


def _call(module: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Call the model on a copy, which an in-place activation in front may write to."""
    return module(x.clone(), *args, **kwargs)


def _drop_copy(graph: fx.Graph, writes: Writes) -> None:
    """Erase the copy that `_call` made. A kernel copies a chunk itself before it writes."""
    copy = graph.find_nodes(op="call_method", target="clone")[0]
    (chunk,) = copy.all_input_nodes
    copy.replace_all_uses_with(chunk)
    writes.functionalized.update(
        {op: chunk for op, x in writes.functionalized.items() if x is copy}
    )
    graph.erase_node(copy)


class _Backend:
    """Keeps the graph. In place of its results it returns tokens, to see where each one goes."""

    __name__ = "samepad_stream"

    def __init__(self, may_be_short: bool) -> None:
        self._may_be_short = may_be_short
        self.captured: Captured | None = None
        self.tokens: list[tuple[Tensor, fx.Node]] = []  # each with the output that it stands for

    def __call__(self, gm: fx.GraphModule, _example_inputs: list[Any]) -> Callable[..., Any]:
        limits = length_guards_of(gm, self._may_be_short)
        prepare(gm, recorded=True)  # it makes pads of the borders that `cat` joins
        writes = Writes(gm)
        _drop_copy(gm.graph, writes)
        self.captured = Captured(gm, SymbolicSizes(gm.graph), writes, limits)
        return self._tokens

    def _tokens(self, *inputs: Any) -> list[Tensor]:
        assert self.captured is not None
        graph = self.captured.gm.graph
        self.captured.inputs = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.tokens = [(torch.empty(0), node) for node in leaves_of(graph.output_node().args)]
        return [token for token, _ in self.tokens]
