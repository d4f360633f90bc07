"""The `forward` of a chunked module, which decides whether a call can run in chunks."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..errors import SamePadWarning
from ..nn.hooks import are_all_observed, wrapper_in
from ..nn.state import has_dispatch_mode, is_transformed
from ..trees import leaves_of
from .report import ChunkReport, report_on

if TYPE_CHECKING:
    from .capture import Capture, Request
    from .plan import ChunkPlan

_GRADIENTS = "it records gradients"
_NO_GRAPH = "Dynamo is switched off, or found no op"
_OBSERVED = "a hook is registered for every module"
_WRAPPED = "a hook had wrapped its forward already, and Dynamo cannot capture that hook"
_WRAPPED_INSIDE = "hooks wrap its layers one by one, and a chunk passes through all layers at once"
_REMEDIES = {
    _WRAPPED: "Call fx_samepad.chunked first, and add offloading or other hooks after that",
    _WRAPPED_INSIDE: (
        "Call fx_samepad.chunked first, and after that offload the module only as a whole, as "
        "enable_model_cpu_offload does, or leave it out of offloading and layerwise casting"
    ),
    _GRADIENTS: "Call it under torch.no_grad(), or train with fx_samepad.compile",
    _OBSERVED: "Remove that hook, or register it on single modules",
}
_FOR_CAPTURE = "Pass the parts of the model that hold no such code to fx_samepad.chunked"
_MOST_KINDS = 64
_FRAMES_OF_A_CALL = 2  # between `module(x)` and its `forward`


@dataclass(frozen=True)
class ChunkOptions:
    """The options of `chunked`. Pickles name this and `ChunkedForward`: keep paths and fields."""

    dim: int | None = None
    chunk_bytes: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        for name in ("dim", "chunk_bytes"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, numbers.Integral | None):
                raise TypeError(f"{name} must be an integer or None, not {value!r}")
        if self.chunk_bytes is not None and self.chunk_bytes < 1:
            raise ValueError(f"chunk_bytes must be at least 1, not {self.chunk_bytes}")
        if not isinstance(self.progress, bool):
            raise TypeError(f"progress must be True or False, not {self.progress!r}")


class _Inputs(NamedTuple):
    """The arguments of one call. Two calls of one `kind` differ only in their `sizes`.

    It keeps no tensor but the first, so that the model can free a cache which it replaces.
    """

    first: Tensor | None
    need_gradients: bool
    kind: Hashable
    sizes: tuple[int, ...]
    are_real: bool  # no tracer has put stand-ins in their place

    @staticmethod
    def of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Inputs:
        leaves: list[Any] = []
        for argument in (*args, *kwargs.values()):
            leaves += [argument] if type(argument) is Tensor else leaves_of(argument)
        tensors = [leaf for leaf in leaves if type(leaf) in (Tensor, nn.Parameter)]
        kind = module.training, *kwargs, *map(_kind_of, leaves)
        sizes = tuple(size for tensor in tensors for size in tensor.shape)
        stand_ins = sum(isinstance(leaf, Tensor | fx.Proxy) for leaf in leaves) - len(tensors)
        need_gradients = any(tensor.requires_grad for tensor in tensors)
        return _Inputs(next(iter(tensors), None), need_gradients, kind, sizes, stand_ins == 0)


def _kind_of(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.dim(), leaf.dtype, leaf.device
    return leaf if isinstance(leaf, int | float | str) else type(leaf)


class _Whole(NamedTuple):
    """The sizes up to which calls gain nothing, and so go straight to the model's code."""

    sizes: tuple[int, ...]
    outcome: ChunkPlan | str


class ChunkedForward:
    """A `forward` in chunks. It is set on the instance, so the class and the hooks stay.

    `own_forward` is one that stood there before.
    """

    def __init__(
        self, module: nn.Module, options: ChunkOptions, own_forward: Callable[..., Any] | None
    ) -> None:
        self.module, self.options, self.own_forward = module, options, own_forward
        self._forget()

    def _forget(self) -> None:
        self._capture: Capture | None = None
        self._whole: dict[Hashable, _Whole] = {}
        self._warned: set[str] = set()
        self._latest: ChunkPlan | str | None = None  # a plan, or why there was none

    def __getstate__(self) -> tuple[object, ...]:
        return self.module, self.options, self.own_forward

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.module, self.options, self.own_forward = state
        self._forget()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own `forward`. Frameworks read its signature."""
        return self.own_forward or functools.partial(type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `is_compiling` would also be true while another thread captures.
        if torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing():
            return self.__wrapped__(*args, **kwargs)
        inputs = _Inputs.of(self.module, args, kwargs)
        if not inputs.are_real or is_transformed() or has_dispatch_mode():
            self._latest = "it is traced or runs under a mode, or its tensors are no ordinary ones"
            return self.__wrapped__(*args, **kwargs)
        request = self._request(inputs)
        known = self._whole.get(inputs.kind)
        if known and all(
            size <= most for size, most in zip(inputs.sizes, known.sizes, strict=True)
        ):
            self._latest = known.outcome
            return self.__wrapped__(*args, **kwargs)
        if self._records_gradients(inputs):
            self._warn_whole(_GRADIENTS)
        elif are_all_observed():  # Dynamo has no guard on such hooks
            self._warn_whole(_OBSERVED)
        else:
            return self._try_chunks(request, inputs, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _try_chunks(
        self, request: Request, inputs: _Inputs, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a call in chunks, or else whole. A capture that fails has run nothing."""
        from .capture import CaptureFailed, RecordsGradients, has_raised  # slow to import

        try:
            result = self._captured(request, args, kwargs)
        except RecordsGradients:
            reason, may_be_bad_input = _GRADIENTS, False
        except CaptureFailed as error:
            reason, may_be_bad_input = self._why_not_captured(error), has_raised(error)
        else:
            self._latest = request.plan or _NO_GRAPH
            if request.plan is not None and not request.plan.cuts:
                self._remember(inputs.kind, _Whole(inputs.sizes, request.plan))
            return result
        # A whole run may be killed for its memory, so the warning comes first. A bad input gets
        # the model's own error, and no warning.
        if not may_be_bad_input:
            self._warn_whole(reason, depth=2)
        result = self.__wrapped__(*args, **kwargs)
        self._warn_whole(reason, depth=2)
        if reason is not _GRADIENTS:  # a much larger input may take another branch
            self._remember(inputs.kind, _Whole(tuple(2 * size for size in inputs.sizes), reason))
        return result

    def explain(self, args: tuple[Any, ...] | None, kwargs: dict[str, Any]) -> ChunkReport:
        """Plan a call without running it. With no arguments, report on the latest call."""
        from .capture import CaptureFailed, PlanReady

        outcome = self._latest
        if args is not None or kwargs:
            request = self._request(_Inputs.of(self.module, args or (), kwargs))
            request.only_plans = True
            try:
                with torch.no_grad(), contextlib.suppress(PlanReady):
                    self._captured(request, args or (), kwargs)
                outcome = request.plan or _NO_GRAPH
            except CaptureFailed as error:
                outcome = self._why_not_captured(error)
        if outcome is None:
            raise ValueError("this module has not been called yet, so pass example inputs")
        return ChunkReport(why_whole=outcome) if isinstance(outcome, str) else report_on(outcome)

    def _request(self, inputs: _Inputs) -> Request:
        from .capture import Request

        first, dim = inputs.first, self.options.dim
        if dim is not None:
            rank = 0 if first is None else first.dim()
            if not -rank <= dim < rank:
                raise IndexError(
                    f"dim={dim} is out of range: the first tensor that "
                    f"{type(self.module).__name__} was called with has {rank} dims"
                )
            dim = int(dim) % rank - rank
        chunk_bytes = self.options.chunk_bytes and int(self.options.chunk_bytes)
        return Request(chunk_bytes, first, dim, self.options.progress)

    def _captured(self, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from .capture import Capture

        self._capture = self._capture or Capture()
        forward = _call_own_forward if self.own_forward else type(self.module).forward
        arguments = (self.own_forward, *args) if self.own_forward else args
        return self._capture(request, forward, self.module, arguments, kwargs)

    def _why_not_captured(self, error: Exception) -> str:
        from .capture import stack_of, why_not_captured

        files = [frame.filename for frame in stack_of(error)]
        layers = list(self.module.modules())[1:]
        if any(_is_wrapped_from(files, vars(layer).get("forward")) for layer in layers):
            return _WRAPPED_INSIDE
        if _is_wrapped_from(files, self.own_forward):
            return _WRAPPED
        return why_not_captured(error)

    def _records_gradients(self, inputs: _Inputs) -> bool:
        trainable = (parameter.requires_grad for parameter in self.module.parameters())
        return torch.is_grad_enabled() and (inputs.need_gradients or any(trainable))

    def _remember(self, kind: Hashable, whole: _Whole) -> None:
        if len(self._whole) >= _MOST_KINDS:
            self._whole.clear()
        self._whole[kind] = whole

    def _warn_whole(self, reason: str, depth: int = 1) -> None:
        """Warn, once for each remedy, that a call runs whole. `depth` counts our own frames."""
        self._latest = reason
        remedy = _REMEDIES.get(reason, _FOR_CAPTURE)
        if remedy not in self._warned:
            self._warned.add(remedy)
            name = type(self.module).__name__
            message = f"{name} runs whole, and not in chunks: {reason}. {remedy}."
            warnings.warn(message, SamePadWarning, stacklevel=depth + 2 + _FRAMES_OF_A_CALL)


@contextlib.contextmanager
def own_forwards(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Give chunked modules their own `forward` for a while, so that it can be converted."""
    forwards = [vars(module).get("forward") for module in modules]
    chunked = [forward for forward in forwards if isinstance(forward, ChunkedForward)]
    for forward in chunked:
        del forward.module.forward
        if forward.own_forward:
            forward.module.forward = forward.own_forward
    try:
        yield
    finally:
        for forward in chunked:
            install(forward.module, forward.options)


def install(module: nn.Module, options: ChunkOptions) -> None:
    own = vars(module).get("forward")
    own = own.own_forward if isinstance(own, ChunkedForward) else own
    module.forward = ChunkedForward(module, options, own)


def _call_own_forward(
    _module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return forward(*args, **kwargs)


def _is_wrapped_from(files: list[str], forward: object) -> bool:
    """Whether `forward` wraps another one, and the wrapper's code is in one of the files."""
    code = getattr(wrapper_in(forward), "__code__", None)
    return code is not None and code.co_filename in files


def chunked_forward_of(module: nn.Module) -> ChunkedForward | None:
    """The module's `ChunkedForward`, even behind hooks that have wrapped it since."""
    forward = inspect.unwrap(module.forward, stop=lambda f: isinstance(f, ChunkedForward))
    return forward if isinstance(forward, ChunkedForward) else None
