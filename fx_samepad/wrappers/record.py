"""One run of a `forward` on stand-ins, recorded as a graph. No tensor op is executed."""

from __future__ import annotations

import contextlib
import functools
import numbers
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from ..core.expr import Expr, Var, flag, is_symbolic, rank_of
from ..core.sizes import Case, Undecidable, Unprovable, span
from ..graph.dialects import read_pad
from ..graph.shapes import Shapes
from ..graph.sizes import FUNCTIONS, PORTABLE, Sizes
from .reach import instructions
from .symbols import Opaque, Shape, Symbol, unpack_count
from .targets import as_node

_READS_DATA = frozenset(
    "__bool__ __int__ __float__ __index__ __complex__ __array__ __contains__ item tolist numpy "
    "is_nonzero equal allclose".split()
)
_TENSOR_PROPERTIES = ("T", "mT", "H", "mH", "data", "real", "imag")
_PLUMBING = ("torch.overrides", "torch.nn.modules.module", "fx_samepad.", "contextlib")
_CONSTANTS = (type(None), bool, int, float, str, types.EllipsisType, torch.dtype, torch.device)


class _OwnedByPad(Exception):
    """A pad may be missing from other cases, so no size may be named after one."""


class Recorder(TorchFunctionMode):
    """With a `witness`, sizes are real numbers, so that the untouched code can run."""

    def __init__(
        self,
        module: nn.Module,
        attributes: dict[int, str],
        case: Case,
        witness: Callable[[Var], int] | None = None,
    ) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.shapes = Shapes(module, self.graph)
        self.steps: dict[fx.Node, int] = {}  # all nodes but pads and attributes
        self.failure: Unprovable | None = None
        self.choices: list[tuple[Any, bool]] = []
        self.untraceable = False
        self.measures_pads = False  # it reads the size of what a pad module returns
        self.via: str | None = None
        self._module, self._attributes = module, attributes
        self._case, self._witness = case, witness
        self._sizes = Sizes(self.shapes, name=self._step_of)
        self._nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        self._paused = False
        self._entry: types.FrameType | None = None

    def run(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._entry = sys._getframe()
        try:
            with torch.enable_grad(), self:
                result = forward(arguments)
        finally:
            self._entry = None
            if self.failure is not None:
                raise self.failure
        self._add("output", "output", (result,))

    def argument(self, name: str) -> torch.Tensor:
        return self._token(self._add("placeholder", name))

    def is_argument(self, value: Any) -> bool:
        return id(value) in self._nodes and self._nodes[id(value)][1].op == "placeholder"

    def call(self, op: str, target: Any, args: Any = (), kwargs: Any = None) -> torch.Tensor:
        self._check_context()
        with self._pause():
            return self._token(self._add(op, target, args, kwargs))

    def mode(self, condition: str) -> bool:
        """Decide a condition, given as source, that sizes do not determine."""
        return self._case.truth(flag(condition))

    def truth(self, expr: Any) -> bool:
        self._check_context()
        self.untraceable = True
        try:
            return self._case.truth(expr)
        except Undecidable:
            # Such as `h == w`. Follow both ways; they have to agree or fail.
            self.choices.append((expr, self._case.truth(flag(expr))))
            return self.choices[-1][1]

    def pin(self, expr: Any) -> Any:
        self._check_context()
        try:
            value = self._case.constant(expr)
        except Undecidable as why:
            raise Undecidable(f"it needs the value of a size, and {why}") from None
        self.untraceable = True
        return value

    def note_arithmetic(self, op: str) -> None:
        self.untraceable |= op not in PORTABLE

    def size(self, tensor: fx.Node, dim: int) -> Any:
        self.measures_pads |= tensor.meta.get("via") is not None
        self._learn_rank(tensor)
        ranks = self.shapes.ranks(tensor)
        if not -ranks[-1] <= dim < ranks[-1]:
            raise IndexError("tuple index out of range")
        self.shapes.narrow_ranks(tensor, dim + 1 if dim >= 0 else -dim)
        try:
            with self._pause():
                return self._number(self._sizes.of(tensor, dim))
        except _OwnedByPad:
            if dim < 0:
                raise Unprovable("it reads the size of a pad that it cannot follow") from None
            return self.size(tensor, dim - self.pin_rank(tensor))

    def _learn_rank(self, tensor: fx.Node) -> None:
        """Where the case has one rank, axes are named from the back, as in its other ranks."""
        if self.shapes.family(tensor) in self.steps:
            values = span(self._case.region, self.rank_var(tensor))
            if values.length == 1 and values.start in self.shapes.ranks(tensor):
                self.shapes.narrow_ranks(tensor, values.start, values.start)

    def rank(self, tensor: fx.Node) -> Any:
        with self._pause():
            value = self.shapes.fixed_value(tensor)
        if isinstance(value, torch.Tensor):
            return value.dim()
        return self.shapes.rank(tensor) or self._number(self.rank_var(tensor))

    def rank_var(self, tensor: fx.Node) -> Var:
        return rank_of(self._step_of(self.shapes.family(tensor)))

    def pin_rank(self, tensor: fx.Node) -> int:
        rank = operator.index(self.rank(tensor))
        self.assume_rank(tensor, rank)
        return rank

    def assume_rank(self, tensor: fx.Node, rank: int) -> None:
        if rank not in self.shapes.ranks(tensor):
            raise ValueError("wrong number of values to unpack")
        self.shapes.narrow_ranks(tensor, rank, rank)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused:
            return func(*args, **(kwargs or {}))
        self._check_context()
        name = getattr(func, "__name__", "")
        is_property = name == "__get__"
        name = func.__self__.__name__ if is_property else name
        if name in ("shape", "size", "dim", "ndim", "ndimension", "__len__"):
            if id(args[0]) not in self._nodes:
                return func(*args, **(kwargs or {}))
            return self._measure(name, self._nodes[id(args[0])][1], *args[1:], **(kwargs or {}))
        if func is torch._assert and args and isinstance(args[0], Symbol | bool):
            return self._assert(*args, **(kwargs or {}))
        if name in _READS_DATA:
            raise Unprovable("it reads a tensor's values into Python")
        if name == "__set__":
            raise Unprovable("it sets an attribute of a tensor")
        if is_property:
            return self._property(args[0], name)
        if name == "unbind" and (frame := self._caller()).f_code.co_name == "__iter__":
            count = frame.f_back and unpack_count(frame.f_back)
            if count is None:
                raise Unprovable("it loops over a tensor")
            return [
                self.call("call_function", operator.getitem, (args[0], i)) for i in range(count)
            ]
        return self.call(*as_node(func, args, kwargs), kwargs)

    def _assert(self, condition: Any, message: str) -> None:
        """An assertion on sizes like any other, except that it does not stop tracing."""
        before = self.untraceable
        if not condition:
            raise AssertionError(message)
        self.untraceable = before

    def _measure(self, name: str, tensor: fx.Node, dim: Any = None) -> Any:
        if name == "__len__":
            return operator.index(self.size(tensor, 0))
        if name not in ("shape", "size"):
            return self.rank(tensor)
        return Shape(self, tensor) if dim is None else self.size(tensor, operator.index(dim))

    def _property(self, tensor: torch.Tensor, name: str) -> Any:
        node = self._add("call_function", getattr, (tensor, name))
        if name in _TENSOR_PROPERTIES:
            return self._token(node)
        # Python has no hook for `is`, so the answer could not be kept open.
        if any(step.opname == "IS_OP" for step in instructions(self._caller().f_code)):
            raise Unprovable(f"it may branch on a tensor's {name}")
        return Opaque(node, name)

    def _add(self, op: str, target: Any, args: Any = (), kwargs: Any = None) -> fx.Node:
        node = self.graph.create_node(op, target, self._plain(args), self._plain(kwargs or {}))
        if op == "call_function" and read_pad(self._module, node):
            node.meta["via"] = self.via
        elif op != "get_attr":
            self.steps[node] = len(self.steps)
        self.shapes.update()
        return node

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            if id(value) in self._nodes:
                return self._nodes[id(value)][1]
            if id(value) not in self._attributes:
                raise Unprovable("it uses a tensor that is not an attribute of the module")
            return self._add("get_attr", self._attributes[id(value)])
        if kind in (tuple, list, torch.Size):
            return (list if kind is list else tuple)(map(self._plain, value))
        if kind is dict:
            return {key: self._plain(item) for key, item in value.items()}
        if kind is slice:
            return slice(*map(self._plain, (value.start, value.stop, value.step)))
        if kind is Shape:
            shape = self._add("call_function", getattr, (value.tensor, "shape"))
            return self._add(
                "call_function", operator.getitem, (shape, slice(value.start, value.stop))
            )
        if kind in (Symbol, Opaque):
            return value.expr if kind is Symbol else value.node
        if kind in _CONSTANTS or isinstance(value, fx.Node | torch.memory_format | torch.layout):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        raise Unprovable(f"it passes on or returns a {kind.__name__}")

    def _token(self, node: fx.Node) -> torch.Tensor:
        with self._pause():
            token = torch.empty(0, device="meta")
        self._nodes[id(token)] = token, node
        return token

    def _number(self, expr: Any) -> Any:
        if not is_symbolic(expr):
            return expr
        return Symbol(self, expr) if self._witness is None else evaluate(expr, self._witness)

    def _step_of(self, node: fx.Node) -> int:
        if node not in self.steps:
            raise _OwnedByPad
        return self.steps[node]

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _frames(self) -> Iterator[types.FrameType]:
        """The frames of the probed code, innermost first."""
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._entry:
            if not str(frame.f_globals.get("__name__")).startswith(_PLUMBING):
                yield frame
            frame = frame.f_back

    def _caller(self) -> types.FrameType:
        return next(self._frames(), sys._getframe())

    def _check_context(self) -> None:
        """A handler could swallow a refusal, so one is kept until the run ends."""
        if self._entry is None:
            return
        # torch's own `**` and `1 - x` catch a TypeError, and nothing else.
        frames = (f for f in self._frames() if f.f_globals.get("__name__") != "torch._tensor")
        if any(_has_handler(frame.f_code) for frame in frames):
            self.failure = Unprovable("it uses `try` or `with`")
        elif not torch.is_grad_enabled():
            self.failure = Unprovable("it turns gradients off, or calls an autograd.Function")
        if self.failure is not None:
            raise self.failure


@functools.lru_cache(maxsize=4096)
def _has_handler(code: types.CodeType) -> bool:
    return any(step.opname == "PUSH_EXC_INFO" for step in instructions(code))


def evaluate(value: Any, witness: Callable[[Var], int], memo: dict[int, Any] | None = None) -> Any:
    """What plain Python makes of an expression."""
    if not isinstance(value, Expr):
        return witness(value) if isinstance(value, Var) else value
    memo = {} if memo is None else memo
    if id(value) not in memo:
        if value.op not in FUNCTIONS:
            raise Unprovable("it changes a tensor's shape in place")
        memo[id(value)] = FUNCTIONS[value.op](*(evaluate(a, witness, memo) for a in value.args))
    return memo[id(value)]
