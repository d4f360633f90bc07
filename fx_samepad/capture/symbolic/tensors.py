"""Proxies for tensors. An operation on one is recorded, and not run."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx
from torch.fx.node import Target

from ...core.expr import is_symbolic
from ...core.refusal import Refusal
from .. import refusals
from ..frames import caller_position
from .floats import Item
from .shape_env import ShapeEnv
from .state import RunState

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_OTHER_OPERATORS = "lt le gt ge eq ne neg pos invert abs getitem setitem".split()

# torch's parser takes a symbol in `x.expand(n, -1)` for the whole list, and rejects the rest.
_TAKE_LOOSE_SIZES = "expand repeat tile new_zeros new_ones new_empty".split()


class Certainty(enum.Enum):
    """What is known of the value behind a proxy."""

    TENSOR = enum.auto()
    SOMETHING = enum.auto()  # an op's result: it may be a tuple or a number, but is not None
    ANYTHING = enum.auto()  # the result of code that the proof did not see


@dataclass
class KnownValues:
    """The numbers in an integer tensor. `example` has its dtype and its shape."""

    example: Tensor
    items: list[Item]
    origins: frozenset[str]  # the paths of the tensors that it was computed from
    is_shared: bool = False  # with the module or with a view, which a write would reach
    on_use: Callable[[], None] = field(default=lambda: None)

    @property
    def is_constant(self) -> bool:
        return not any(is_symbolic(item.value) for item in self.items)


class OpRecorder(Protocol):
    """What a proxy needs of the `Recorder` that made it."""

    state: RunState
    shape_env: ShapeEnv

    def call(
        self,
        op: str,
        target: Target,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> TensorProxy: ...

    def proxy(self, info: TensorInfo) -> TensorProxy: ...

    def unknown(self, refusal: Refusal, *operands: object) -> TensorProxy: ...

    def length(self, tensor: TensorProxy) -> Any: ...


class TensorInfo(NamedTuple):
    """The value behind a proxy is that of a node or, where that is a path, an attribute."""

    recorder: OpRecorder
    node: fx.Node | str | None  # None: a value that a graph could not name
    certainty: Certainty
    holder: object = None  # the module of an attribute
    known: KnownValues | None = None  # its numbers, if it may hold sizes
    dtype: torch.dtype | None = None  # these two are known only in an exact call
    device: torch.device | None = None


def unpacked(iterable: Iterable[object], count: int) -> tuple[object, ...]:
    """Do `a, b = iterable`. Indexing would differ for a generator or a mapping."""
    if isinstance(iterable, fx.Proxy):  # torch.fx indexes there too
        return tuple(iterable[index] for index in range(count))  # type: ignore[index]
    items = tuple(iterable)
    if len(items) != count:
        raise ValueError(f"wrong number of values to unpack (expected {count}, got {len(items)})")
    return items


class TensorProxy(torch.Tensor):
    """torch's functions and methods reach the recorder through its mode, and operators from here.

    torch would report `a * b` as `a.mul(b)`, which is no good if `a` turns out to be a number.
    """

    samepad: TensorInfo

    def __getattr__(self, name: str) -> Any:
        if not caller_position() or name.startswith("__"):
            raise AttributeError(name)
        return self.samepad.recorder.unknown(refusals.unknown_attribute(name), self)

    def __setattr__(self, name: str, value: object) -> None:
        self.samepad.recorder.state.refuse(refusals.SETS_TENSOR_ATTRIBUTE)

    def __iter__(self) -> Iterator[Any]:
        items, known, recorder = self, self.samepad.known, self.samepad.recorder
        count = len(self) if known else recorder.state.unpack_count(caller_position())
        if count == 0:
            return iter(())
        if count is None:
            recorder.state.refuse(refusals.LOOPS_OVER_TENSOR)
        elif self.samepad.certainty is Certainty.ANYTHING:
            items = recorder.call("call_function", unpacked, (self, count))
        return iter([items[index] for index in range(count or 1)])

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return "a tensor"

    def __format__(self, _spec: str) -> str:
        return repr(self)


@Sequence.register
class UnseenResult(TensorProxy):
    """What unseen code returned. A `match` takes its length or tests its class, and so refuses."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if caller_position():
            self.samepad.recorder.state.doubt(refusals.UNKNOWN_TYPE)
        return type(self)


class UnknownValue(TensorProxy):
    """What a run goes on with after a refusal, to see whether a pad reaches a convolution."""

    def __call__(self, *args: object, **kwargs: object) -> TensorProxy:
        return self.samepad.recorder.unknown(refusals.NEEDS_REAL_VALUE, self, *args)

    def __enter__(self) -> UnknownValue:
        return self

    def __exit__(self, *_error: object) -> None:
        pass


def known_values(value: object) -> KnownValues | None:
    return value.samepad.known if isinstance(value, TensorProxy) else None


class TorchOperand:
    """The base of the proxies that are no tensors."""

    @classmethod
    def __torch_function__(cls, *_args: object, **_kwargs: object) -> object:
        """Having this makes torch's argument parser accept the object; the recorder acts first."""
        return NotImplemented


class MetadataProxy(TorchOperand):
    """A tensor's dtype or device. It may be passed on to torch, but not looked at."""

    def __init__(self, recorder: OpRecorder, node: fx.Node, name: str) -> None:
        self.recorder, self.node, self._name = recorder, node, name

    @property
    def is_device(self) -> bool:
        return self._name == "device"

    def refuse(self, *_other: object) -> bool:
        self.recorder.state.usage.asks_about_tensors = True
        return self.recorder.state.guess(refusals.reads_metadata(self._name))

    __bool__ = __eq__ = __ne__ = __hash__ = refuse

    def __getattr__(self, name: str) -> MetadataProxy:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()
        return self

    def __repr__(self) -> str:
        self.refuse()
        return self._name


def _recording(function: Callable[..., object], reflected: bool = False) -> Callable[..., Any]:
    def method(self: TensorProxy, *others: object) -> TensorProxy:
        operands = (*others, self) if reflected else (self, *others)
        return self.samepad.recorder.call("call_function", function, operands)

    return method


def _recording_method(name: str) -> Callable[..., Any]:
    def method(self: TensorProxy, *args: object, **kwargs: object) -> TensorProxy:
        recorder = self.samepad.recorder
        if len(args) > 1:
            # Under torch.fx a buffer is a real tensor, whose parser does the same with a proxy.
            is_stored = isinstance(self.samepad.node, str)
            recorder.shape_env.untraceable |= is_stored and not isinstance(args[0], int)
            args = (list(args),)
        return recorder.call("call_method", name, (self, *args), kwargs)

    return method


for _name in _TAKE_LOOSE_SIZES:
    setattr(TensorProxy, _name, _recording_method(_name))
for _name in (*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC), *_OTHER_OPERATORS):
    setattr(TensorProxy, f"__{_name}__", _recording(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(
        TensorProxy, f"__r{_name}__", _recording(getattr(operator, f"__{_name}__"), reflected=True)
    )
