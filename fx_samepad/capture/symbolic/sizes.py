"""Symbolic sizes and shapes. Arithmetic is written down, and a comparison splits the run."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import fx

from ...core.expr import Expr, Size, is_symbolic
from .. import refusals
from ..frames import caller_position
from .tensors import OpRecorder, TorchOperand

_BINARY = "add sub mul truediv floordiv mod pow rshift lshift and_ or_".split()
_COMPARISONS = "gt lt ge le eq ne".split()
_ROUNDINGS = ("int", "ceil", "floor", "round")
_UFUNCS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"},
    **{"floor_divide": "floordiv", "remainder": "mod", "negative": "neg", "absolute": "abs"},
    **{"maximum": "max", "minimum": "min", "ceil": "ceil", "floor": "floor", "rint": "round"},
    **{"greater": "gt", "less": "lt", "greater_equal": "ge", "less_equal": "le"},
    **{"equal": "eq", "not_equal": "ne"},
}


class SymbolicSize(TorchOperand):
    """A number that depends on sizes. `kind` is the type that it would have."""

    def __init__(self, recorder: OpRecorder, expr: Size, kind: type = int, depth: int = 0) -> None:
        self.recorder, self.expr, self.kind, self.depth = recorder, expr, kind, depth

    def apply(self, op: str, *operands: object) -> Any:
        args, kinds, depth = [], set(), 0
        for value in operands:
            if isinstance(value, SymbolicSize):
                args.append(value.expr)
                kinds.add(value.kind)
                depth = max(depth, value.depth + 1)
            elif isinstance(value, numbers.Real):
                args.append(int(value) if isinstance(value, numbers.Integral) else float(value))
                kinds.add(type(args[-1]))
            else:
                return NotImplemented
        if op in _COMPARISONS:  # a real bool, since no object can answer `is True`
            return self.recorder.shape_env.decide(Expr(op, tuple(args)))
        self.recorder.shape_env.note_arithmetic(op, depth)
        if op in _ROUNDINGS and kinds == {int} and len(args) == 1:
            return self
        return SymbolicSize(self.recorder, Expr(op, tuple(args)), _result_type(op, kinds), depth)

    def __bool__(self) -> bool:
        return self.recorder.shape_env.decide(self.expr)

    def __index__(self) -> int:
        if self.kind is float:
            raise TypeError("'float' object cannot be interpreted as an integer")
        return int(self)

    def __int__(self) -> int:
        return int(self.recorder.shape_env.specialize(self.apply("int", self).expr))

    def __float__(self) -> float:
        return float(self.recorder.shape_env.specialize(self.expr))

    def __hash__(self) -> int:
        return hash(self.recorder.shape_env.specialize(self.expr))

    def __divmod__(self, other: object) -> tuple[SymbolicSize, SymbolicSize]:
        return self.apply("floordiv", self, other), self.apply("mod", self, other)

    def __rdivmod__(self, other: object) -> tuple[SymbolicSize, SymbolicSize]:
        return self.apply("floordiv", other, self), self.apply("mod", other, self)

    def __pos__(self) -> SymbolicSize:
        return self

    def __repr__(self) -> str:
        return "a size"

    def __format__(self, _spec: str) -> str:
        return "a size"

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS:
            return self.recorder.unknown(refusals.numpy_on_a_size(ufunc.__name__))
        op = _UFUNCS[ufunc.__name__]
        if any(getattr(value, "ndim", 0) for value in operands):
            return self.recorder.unknown(refusals.SIZE_AND_ARRAY)
        scalars = [value.item() if hasattr(value, "item") else value for value in operands]
        result = self.apply(op, *scalars)
        stays_float = op in ("ceil", "floor", "round") and self.kind is float
        return result.apply("float", result) if stays_float else result

    def item(self) -> SymbolicSize:
        return self

    def astype(self, dtype: object) -> SymbolicSize:
        return self.apply("int" if "int" in str(dtype).lower() else "float", self)


def symbolic(recorder: OpRecorder, size: Size) -> SymbolicSize | int:
    """A size as the proved code gets it."""
    return SymbolicSize(recorder, size) if is_symbolic(size) else size


def _result_type(op: str, operands: set[type]) -> type:
    if op in _ROUNDINGS:
        return int
    return float if float in operands or op in ("truediv", "float") else int


def _operator(op: str, reflected: bool = False) -> Callable[..., SymbolicSize]:
    def method(self: SymbolicSize, *others: object) -> SymbolicSize:
        return self.apply(op, *((*others, self) if reflected else (self, *others)))

    return method


for _op in (*_BINARY, *_COMPARISONS, "neg", "abs", "ceil", "floor", "round"):
    setattr(SymbolicSize, f"__{_op.rstrip('_')}__", _operator(_op))
for _op in _BINARY:
    setattr(SymbolicSize, f"__r{_op.rstrip('_')}__", _operator(_op, reflected=True))
SymbolicSize.__trunc__ = _operator("int")  # type: ignore[attr-defined]


class SizeArgument(tuple[Any, ...]):
    """A `torch.Size` that the call passes. A real one cannot hold symbols."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return SizeArgument(part) if isinstance(index, slice) else part


class SymbolicShape(TorchOperand):
    """`tensor.shape[start:stop]`. The rank stays open until the code needs it."""

    def __init__(
        self, recorder: OpRecorder, tensor: fx.Node, start: int = 0, stop: int | None = None
    ) -> None:
        self.recorder, self.tensor, self.start, self.stop = recorder, tensor, start, stop

    def length(self) -> SymbolicSize | int:
        self.recorder.shape_env.note_arithmetic("len")
        if not self._is_whole:
            return len(self)
        return symbolic(self.recorder, self.recorder.shape_env.rank(self.tensor))

    @property
    def _is_whole(self) -> bool:
        return (self.start, self.stop) == (0, None)

    def _size(self, dim: int) -> SymbolicSize | int:
        return symbolic(self.recorder, self.recorder.shape_env.size(self.tensor, dim))

    def __len__(self) -> int:
        return len(self._sizes())

    def __iter__(self) -> Iterator[SymbolicSize | int]:
        count = self.recorder.state.unpack_count(caller_position())
        if count == 0:
            return iter(())
        if count is not None and self.stop is None:
            self.recorder.shape_env.require_rank(self.tensor, self.start + count)
        self.recorder.shape_env.untraceable |= count is None
        return iter(self._sizes())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._slice(index)
        index = operator.index(index)
        if self._is_whole:
            return self._size(index)
        if index >= 0 and (self.stop is None or self.start + index < self.stop):
            return self._size(self.start + index)
        return self._sizes()[index]

    def _slice(self, index: slice) -> SymbolicShape | tuple[SymbolicSize | int, ...]:
        start = 0 if index.start is None else operator.index(index.start)
        stop = None if index.stop is None else operator.index(index.stop)
        if not self._is_whole or index.step is not None or (start < 0 and (stop or -1) >= 0):
            return self._sizes()[index]
        if start >= 0:
            return SymbolicShape(self.recorder, self.tensor, start, stop)
        self.recorder.shape_env.untraceable = True  # a loop over this tuple would go unnoticed
        return tuple(map(self._size, range(start, stop or 0)))

    def _sizes(self) -> tuple[SymbolicSize | int, ...]:
        shape_env = self.recorder.shape_env
        if self.stop is not None and self.stop > 0 and shape_env.has_axes(self.tensor, self.stop):
            return tuple(map(self._size, range(self.start, self.stop)))
        rank = shape_env.specialize_rank(self.tensor)
        return tuple(map(self._size, range(-rank, 0)[self.start : self.stop]))

    def __eq__(self, other: object) -> bool:
        return self._sizes() == (other._sizes() if isinstance(other, SymbolicShape) else other)

    def __add__(self, other: Iterable[object]) -> tuple[object, ...]:
        return (*self, *other)

    def __radd__(self, other: Iterable[object]) -> tuple[object, ...]:
        return (*other, *self)

    def __hash__(self) -> int:
        return hash(self._sizes())

    def __repr__(self) -> str:
        return "a shape"
