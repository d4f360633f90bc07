"""Stand-ins for sizes and shapes. Arithmetic is written down; only a decision splits a case."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import fx

from ..core.expr import Expr, Size
from .bytecode import caller_unpacks

if TYPE_CHECKING:
    from .record import Recorder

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


class _StandIn:
    @classmethod
    def __torch_function__(cls, *_args: object, **_kwargs: object) -> object:
        """Having this makes torch's argument parser accept the object; the recorder acts first."""
        return NotImplemented


class Symbol(_StandIn):
    """A number that depends on sizes. `kind` is the type that it would have."""

    def __init__(self, recorder: Recorder, expr: Size, kind: type = int, depth: int = 0) -> None:
        self.recorder, self.expr, self.kind, self.depth = recorder, expr, kind, depth

    def apply(self, op: str, *operands: object) -> Symbol:
        args, kinds, depth = [], set(), 0
        for value in operands:
            if isinstance(value, Symbol):
                args.append(value.expr)
                kinds.add(value.kind)
                depth = max(depth, value.depth + 1)
            elif isinstance(value, numbers.Real):
                args.append(int(value) if isinstance(value, numbers.Integral) else float(value))
                kinds.add(type(args[-1]))
            else:
                return NotImplemented
        if op not in _COMPARISONS:  # those trace; only deciding one does not
            self.recorder.questions.note_arithmetic(op, depth)
        if op in _ROUNDINGS and kinds == {int} and len(args) == 1:
            return self
        return Symbol(self.recorder, Expr(op, tuple(args)), _result_type(op, kinds), depth)

    def __bool__(self) -> bool:
        return self.recorder.questions.truth(self.expr)

    def __index__(self) -> int:
        if self.kind is float:
            raise TypeError("'float' object cannot be interpreted as an integer")
        return int(self)

    def __int__(self) -> int:
        return int(self.recorder.questions.pin(self.apply("int", self).expr))

    def __float__(self) -> float:
        return float(self.recorder.questions.pin(self.expr))

    def __hash__(self) -> int:
        return hash(self.recorder.questions.pin(self.expr))

    def __divmod__(self, other: object) -> tuple[Symbol, Symbol]:
        return self.apply("floordiv", self, other), self.apply("mod", self, other)

    def __rdivmod__(self, other: object) -> tuple[Symbol, Symbol]:
        return self.apply("floordiv", other, self), self.apply("mod", other, self)

    def __pos__(self) -> Symbol:
        return self

    def __repr__(self) -> str:
        return "a size"

    def __format__(self, _spec: str) -> str:
        return "a size"

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS:
            return self.recorder.guess_value(f"it applies numpy's {ufunc.__name__} to a size")
        op = _UFUNCS[ufunc.__name__]
        if any(getattr(value, "ndim", 0) for value in operands):
            return self.recorder.guess_value("it combines a size with a numpy array")
        scalars = [value.item() if hasattr(value, "item") else value for value in operands]
        result = self.apply(op, *scalars)
        stays_float = op in ("ceil", "floor", "round") and self.kind is float
        return result.apply("float", result) if stays_float else result

    def item(self) -> Symbol:
        return self

    def astype(self, dtype: object) -> Symbol:
        return self.apply("int" if "int" in str(dtype).lower() else "float", self)


def _result_type(op: str, operands: set[type]) -> type:
    if op in _COMPARISONS:
        return bool
    if op in _ROUNDINGS:
        return int
    return float if float in operands or op in ("truediv", "float") else int


def _operator(op: str, reflected: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: object) -> Symbol:
        return self.apply(op, *((*others, self) if reflected else (self, *others)))

    return method


for _op in (*_BINARY, *_COMPARISONS, "neg", "abs", "ceil", "floor", "round"):
    setattr(Symbol, f"__{_op.rstrip('_')}__", _operator(_op))
for _op in _BINARY:
    setattr(Symbol, f"__r{_op.rstrip('_')}__", _operator(_op, reflected=True))
Symbol.__trunc__ = _operator("int")  # type: ignore[attr-defined]


class Shape(_StandIn):
    """`tensor.shape[start:stop]`. The rank stays open until the code needs it."""

    def __init__(
        self, recorder: Recorder, tensor: fx.Node, start: int = 0, stop: int | None = None
    ) -> None:
        self.recorder, self.tensor, self.start, self.stop = recorder, tensor, start, stop

    def length(self) -> Symbol | int:
        self.recorder.questions.note_arithmetic("len")
        whole = (self.start, self.stop) == (0, None)
        return self.recorder.questions.rank(self.tensor) if whole else len(self)

    def __len__(self) -> int:
        return len(self._sizes())

    def __iter__(self) -> Iterator[Symbol | int]:
        count = caller_unpacks()
        if count is not None and self.stop is None:
            self.recorder.questions.assume_rank(self.tensor, self.start + count)
        self.recorder.questions.untraceable |= count is None
        return iter(self._sizes())

    def __getitem__(self, index: Any) -> Any:
        size, whole = self.recorder.questions.size, (self.start, self.stop) == (0, None)
        if isinstance(index, slice):
            ends = [
                end if end is None else operator.index(end) for end in (index.start, index.stop)
            ]
            start, stop = ends[0] or 0, ends[1]
            if not whole or index.step is not None or (start < 0 and (stop or -1) >= 0):
                return self._sizes()[index]
            if start < 0:
                self.recorder.questions.untraceable = (
                    True  # a loop over this tuple would go unnoticed
                )
                return tuple(size(self.tensor, dim) for dim in range(start, stop or 0))
            return Shape(self.recorder, self.tensor, start, stop)
        index = operator.index(index)
        if whole or (index < 0 and self.stop is None and self.start == 0):
            return size(self.tensor, index)
        if index >= 0 and (self.stop is None or self.start + index < self.stop):
            return size(self.tensor, self.start + index)
        return self._sizes()[index]

    def _sizes(self) -> tuple[Symbol | int, ...]:
        dims = range(-self.recorder.questions.pin_rank(self.tensor), 0)[self.start : self.stop]
        return tuple(self.recorder.questions.size(self.tensor, dim) for dim in dims)

    def __eq__(self, other: object) -> bool:
        return self._sizes() == (other._sizes() if isinstance(other, Shape) else other)

    def __add__(self, other: Iterable[object]) -> tuple[object, ...]:
        return (*self, *other)

    def __radd__(self, other: Iterable[object]) -> tuple[object, ...]:
        return (*other, *self)

    def __hash__(self) -> int:
        return hash(self._sizes())

    def __repr__(self) -> str:
        return "a shape"


class Opaque(_StandIn):
    """A dtype, a device or the like. It may be passed on to torch, but not looked at."""

    def __init__(self, recorder: Recorder, node: fx.Node, name: str) -> None:
        self.recorder, self.node, self._name = recorder, node, name

    @property
    def is_device(self) -> bool:
        return self._name == "device"

    def refuse(self, *_other: object) -> bool:
        return self.recorder.guess(f"it depends on a tensor's {self._name}")

    __bool__ = __eq__ = __ne__ = __hash__ = refuse

    def __getattr__(self, name: str) -> Opaque:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()
        return self

    def __repr__(self) -> str:
        self.refuse()
        return self._name
