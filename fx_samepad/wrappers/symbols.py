"""Stand-ins for sizes and shapes. Arithmetic is written down; only a decision splits a case."""

from __future__ import annotations

import dis
import numbers
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import fx

from ..core.expr import Expr
from ..core.sizes import Unprovable

if TYPE_CHECKING:
    from .record import Recorder

_BINARY = "add sub mul truediv floordiv mod pow rshift lshift and_ or_".split()
_COMPARISONS = "gt lt ge le eq ne".split()
_UFUNCS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"},
    **{"floor_divide": "floordiv", "remainder": "mod", "negative": "neg", "absolute": "abs"},
    **{"maximum": "max", "minimum": "min", "ceil": "ceil", "floor": "floor", "rint": "round"},
    **{"greater": "gt", "less": "lt", "greater_equal": "ge", "less_equal": "le"},
    **{"equal": "eq", "not_equal": "ne"},
}


class _StandIn:
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Having this makes torch's argument parser accept the object; the recorder acts first."""
        return NotImplemented


class Symbol(_StandIn):
    """A number that depends on sizes. `kind` is the type that it would have."""

    def __init__(self, recorder: Recorder, expr: Any, kind: type = int) -> None:
        self.recorder, self.expr, self.kind = recorder, expr, kind

    def apply(self, op: str, *operands: Any) -> Any:
        if not all(isinstance(value, Symbol | numbers.Real) for value in operands):
            return NotImplemented
        plain = [value if isinstance(value, Symbol) else _plain(value) for value in operands]
        kinds = {value.kind if isinstance(value, Symbol) else type(value) for value in plain}
        if op not in _COMPARISONS:  # those trace; only deciding one does not
            self.recorder.note_arithmetic(op)
        if op in ("int", "ceil", "floor", "round") and kinds == {int}:
            return self
        kind: type = float if float in kinds or op in ("truediv", "float") else int
        kind = bool if op in _COMPARISONS else kind
        kind = int if op in ("int", "ceil", "floor", "round") else kind
        args = tuple(value.expr if isinstance(value, Symbol) else value for value in plain)
        return Symbol(self.recorder, Expr(op, args), kind)

    def __bool__(self) -> bool:
        return self.recorder.truth(self.expr)

    def __index__(self) -> int:
        if self.kind is float:
            raise TypeError("'float' object cannot be interpreted as an integer")
        return int(self)

    def __int__(self) -> int:
        return int(self.recorder.pin(self.apply("int", self).expr))

    def __float__(self) -> float:
        return float(self.recorder.pin(self.expr))

    def __hash__(self) -> int:
        return hash(self.recorder.pin(self.expr))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self.apply("floordiv", self, other), self.apply("mod", self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return self.apply("floordiv", other, self), self.apply("mod", other, self)

    def __pos__(self) -> Symbol:
        return self

    def __format__(self, _: str) -> str:
        return "a size"

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS:
            raise Unprovable(f"it applies numpy's {ufunc.__name__} to a size")
        op = _UFUNCS[ufunc.__name__]
        result = self.apply(
            op, *(getattr(value, "item", lambda v=value: v)() for value in operands)
        )
        stays_float = op in ("ceil", "floor", "round") and self.kind is float
        return result.apply("float", result) if stays_float else result

    def item(self) -> Symbol:
        return self

    def astype(self, dtype: Any) -> Any:
        return self.apply("int" if "int" in str(dtype).lower() else "float", self)


def _plain(number: Any) -> int | float:
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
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

    def length(self) -> Any:
        self.recorder.note_arithmetic("len")
        whole = (self.start, self.stop) == (0, None)
        return self.recorder.rank(self.tensor) if whole else len(self)

    def __len__(self) -> int:
        return len(self._sizes())

    def __iter__(self) -> Iterator[Any]:
        count = unpack_count(sys._getframe(1))
        if count is not None and self.stop is None:
            self.recorder.assume_rank(self.tensor, self.start + count)
        self.recorder.untraceable |= count is None
        return iter(self._sizes())

    def __getitem__(self, index: Any) -> Any:
        size, whole = self.recorder.size, (self.start, self.stop) == (0, None)
        if isinstance(index, slice):
            ends = [
                end if end is None else operator.index(end) for end in (index.start, index.stop)
            ]
            start, stop = ends[0] or 0, ends[1]
            if not whole or index.step is not None or (start < 0 and (stop or -1) >= 0):
                return self._sizes()[index]
            if start < 0:
                self.recorder.untraceable = True  # a loop over this tuple would go unnoticed
                return tuple(size(self.tensor, dim) for dim in range(start, stop or 0))
            return Shape(self.recorder, self.tensor, start, stop)
        index = operator.index(index)
        if whole or (index < 0 and self.stop is None and self.start == 0):
            return size(self.tensor, index)
        if index >= 0 and (self.stop is None or self.start + index < self.stop):
            return size(self.tensor, self.start + index)
        return self._sizes()[index]

    def _sizes(self) -> tuple[Any, ...]:
        dims = range(-self.recorder.pin_rank(self.tensor), 0)[self.start : self.stop]
        return tuple(self.recorder.size(self.tensor, dim) for dim in dims)

    def __eq__(self, other: object) -> bool:
        return self._sizes() == (other._sizes() if isinstance(other, Shape) else other)

    def __add__(self, other: Any) -> tuple[Any, ...]:
        return (*self, *other)

    def __radd__(self, other: Any) -> tuple[Any, ...]:
        return (*other, *self)

    def __hash__(self) -> int:
        return hash(self._sizes())


class Opaque(_StandIn):
    """A dtype, a device or the like. It may be passed on to torch, but not looked at."""

    def __init__(self, node: fx.Node, name: str) -> None:
        vars(self).update(node=node, _name=name)

    def _refuse(self, *_: Any) -> Any:
        raise Unprovable(f"it depends on a tensor's {vars(self)['_name']}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = _refuse


def unpack_count(frame: types.FrameType) -> int | None:
    """The number of targets, if `frame` is running `a, b = ...`."""
    code = frame.f_code.co_code
    return code[frame.f_lasti + 1] if code[frame.f_lasti] == dis.opmap["UNPACK_SEQUENCE"] else None
