"""Getting the graph of a call from Dynamo, and running it in chunks.

Dynamo is the one tracer that follows a model's caches and keyword arguments, and that notices any
later edit of the model. It makes a size symbolic once it has seen two values of it.
"""

from __future__ import annotations

import functools
import itertools
import traceback
import types
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import config, exc
from tqdm.auto import tqdm

from ..core.refusal import Location
from ..errors import describe
from ..graph.nodes.dialects import is_model_file, recorded
from ..graph.sizes.recurrent import open_sequence_lengths
from ..nn.dynamo import constant_result, turn_shortcut_off, until_compiled
from .cuts import Axis
from .plan import ChunkPlan, make_plan
from .run import Run
from .sizes import ConcreteSizes, SymbolicSizes
from .writes import Writes

CaptureFailed = exc.TorchDynamoException

_BAR = "{l_bar}{bar}| {elapsed}<{remaining}"
_PLANS_KEPT = 8
_NUMBERS = itertools.count()


@dataclass
class Request:
    """What one call asks of its graph. The graph leaves its plan here."""

    chunk_bytes: int | None
    first_input: Tensor | None
    dim: int | None  # of `first_input`, and negative
    progress: bool = False
    only_plans: bool = False
    plan: ChunkPlan | None = None
    has_captured: bool = False


class PlanReady(Exception):
    """Ends a call that only wanted the plan, before it has run or changed anything."""


# Dynamo keeps a backend for good, so the backend must not refer to a model.
_REQUEST: ContextVar[Request] = ContextVar("request")


class Capture:
    """Calls `forward(module, ...)` through graphs of its own, which no other model shares."""

    def __init__(self) -> None:
        self._compiled, self._graphs = compile_afresh(_backend), 0

    def __call__(
        self,
        request: Request,
        forward: Callable[..., Any],
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if self._graphs >= config.recompile_limit:  # Dynamo would refuse one more
            self._compiled, self._graphs = compile_afresh(_backend), 0
        token = _REQUEST.set(request)
        try:
            return self._compiled(forward, module, args, kwargs)
        finally:
            _REQUEST.reset(token)
            self._graphs += request.has_captured


def has_raised(error: Exception) -> bool:
    """Whether a capture failed because an op or the model's code raised, as on a bad input."""
    return isinstance(error, exc.TorchRuntimeError) or "Observed exception" in str(error)


def why_not_captured(error: Exception) -> str:
    frames = [frame for frame in stack_of(error) if is_model_file(frame.filename)]
    place = f" at {Location(frames[-1].filename, frames[-1].lineno or 0)}" if frames else ""
    return f"Dynamo cannot capture it{place} ({describe(error).removesuffix('.')})"


def stack_of(error: Exception) -> list[traceback.FrameSummary]:
    """The frames of the code that Dynamo was following when it failed."""
    return list(getattr(error, "real_stack", None) or ())


def _call(forward: Callable[..., Any], self: nn.Module, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # it may have been switched off
        _configure_dynamo()
    return forward(self, *args, **kwargs)


def compile_afresh(backend: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """Compile `_call` afresh. Dynamo keeps graphs by code object, and seen sizes by name."""
    code = _call.__code__.replace(co_name=f"chunked_{next(_NUMBERS)}")
    function = types.FunctionType(code, _call.__globals__)
    return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)


@constant_result
def _configure_dynamo() -> bool:
    """Set Dynamo up for the capture that is beginning, at no cost to a later call."""
    settings = config.patch(
        allow_rnn=True,
        specialize_float=True,  # an open float would become a tensor
        skip_nnmodule_hook_guards=False,  # or a hook that is added later would never run
        use_numpy_random_stream=True,  # or numpy's numbers would be drawn from torch
    )
    until_compiled(settings)
    until_compiled(open_sequence_lengths())
    return turn_shortcut_off()


def _backend(gm: fx.GraphModule, _example_inputs: list[Any]) -> Callable[..., Any]:
    _REQUEST.get().has_captured = True
    return _ChunkedGraph(gm).run


class _ChunkedGraph:
    def __init__(self, gm: fx.GraphModule) -> None:
        self._gm, self._writes, self._formulas = gm, Writes(gm), SymbolicSizes(gm.graph)
        self._plan_for = functools.lru_cache(_PLANS_KEPT)(self._plan)
        computed = [recorded(node) for node in gm.graph.nodes if node.op.startswith("call")]
        self._records_gradients = any(getattr(x, "grad_fn", None) for x in computed)

    def _plan(
        self, symbols: tuple[tuple[str, int], ...], chunk_bytes: int | None, asked: Axis | None
    ) -> ChunkPlan:
        return make_plan(
            self._gm, self._writes, ConcreteSizes(self._formulas, symbols), chunk_bytes, asked
        )

    def run(self, *inputs: Any) -> Any:
        request, asked = _REQUEST.get(), None
        if self._records_gradients:
            raise RecordsGradients
        for node, value in zip(self._gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
            if value is request.first_input and request.dim and node in self._formulas.tensors:
                asked = Axis(node, request.dim)
        symbols = self._formulas.symbols_at(inputs)
        plan = request.plan = self._plan_for(symbols, request.chunk_bytes, asked)
        if request.only_plans:
            raise PlanReady
        if not plan.cuts:
            return self._gm.forward(*inputs)
        if not request.progress:  # even a hidden bar would start a thread
            return Run(self._gm, self._writes, plan, lambda _: None)(inputs)
        total = sum(plan.sizes.tensors[node].nbytes for node in plan.cuts)
        with tqdm(desc="chunks", total=total, bar_format=_BAR) as bar:
            result = Run(self._gm, self._writes, plan, bar.update)(inputs)
            bar.update(total - bar.n)  # cells that nothing reads are never made
        return result


class RecordsGradients(Exception):
    """The graph needs autograd, though no parameter or argument of the call showed that."""
