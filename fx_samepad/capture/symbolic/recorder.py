"""One run of a `forward` on proxies, recorded as a graph. No tensor op is executed."""

from __future__ import annotations

import contextlib
import enum
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx, nn
from torch.fx.node import Target
from torch.overrides import TorchFunctionMode

from ...core.expr import is_symbolic, value_of
from ...core.refusal import Location, Refusal
from ...graph.nodes.dialects import PAD_OPS, WINDOW_OPS, WITH_SYMBOLS, op_name, read_call, read_pad
from ...graph.sizes.shapes import Shapes
from .. import frames, refusals
from ..allowed import is_op
from .integers import IntegerTensors
from .pad_usage import LOCATION
from .shape_env import ShapeEnv, SizeHints
from .sizes import SizeArgument, SymbolicShape, SymbolicSize, symbolic
from .state import RunState, Stop
from .tensors import (
    Certainty,
    KnownValues,
    MetadataProxy,
    TensorInfo,
    TensorProxy,
    UnknownValue,
    UnseenResult,
    known_values,
)

_MEASURES = frozenset("shape size dim ndim ndimension __len__".split())
# What a run goes on with when its code reads a tensor's values. None stands for a yes or a no.
_READS_DATA: dict[str, object] = {
    **dict.fromkeys("__bool__ __contains__ is_nonzero equal allclose".split()),
    **{"__int__": 1, "__index__": 1, "item": 1, "__float__": 1.0, "__complex__": 1j},
    **dict.fromkeys("__array__ tolist numpy".split(), (1,)),
}
_AS_NUMBER: dict[str, Callable[[Any], object]] = {
    "item": lambda number: number,
    "__bool__": bool,
    "__int__": int,
    "__index__": operator.index,
    "__float__": float,
}
_TAKE_SIZES = frozenset("narrow view reshape expand".split())
_OP_UNITS = 5
_TENSOR_PROPERTIES = ("T", "mT", "H", "mH", "data", "real", "imag")
_CONSTANTS = (type(None), bool, int, float, str, type(...), torch.dtype, torch.device)
_CONSTANTS += (torch.memory_format, torch.layout)  # type: ignore[assignment]


class Trial(NamedTuple):
    """How a run that checks another one differs from it. Steps are named by their numbers."""

    steps: Sequence[fx.Node] = ()  # those of the other run
    hints: SizeHints | None = None  # real sizes
    results: Mapping[int, object] = {}  # what these steps give, in place of their proxies
    failing_op: int | None = None  # which op raises, counted from the first


# In `Trial.results`: the step hands back its first operand.
ITS_OPERAND = object()


class OpFailed(NotImplementedError, ValueError, IndexError, TypeError, AssertionError):
    """An error that any handler around an op would catch."""


def switch(context: str | None) -> None:
    """Stand in a graph for the start of `with context:`, or with None for the end of that block."""


class Recorder(TorchFunctionMode):
    """It hears of torch's functions as a mode, and of operators and modules through `call`."""

    def __init__(self, module: nn.Module, state: RunState, trial: Trial) -> None:
        super().__init__()
        self.state = state
        self.graph = fx.Graph()
        self.shapes = Shapes(module, self.graph)
        self.steps: dict[fx.Node, int] = {}  # all nodes but pads and plain attributes
        self.shape_env = ShapeEnv(state, self.shapes, self.steps, trial.hints)
        self.integers = IntegerTensors(self)
        self.unseen_results: list[fx.Node] = []  # they may be anything, such as None
        self.flags: list[fx.Node] = []  # they may be True or False
        self.handled_ops: dict[object, int] = {}  # the first op under each `try` or `with`
        self.failed_at: Location | None = None  # where the op of a trial raised
        self.open_switches = 0
        self.on_attribute_use: Callable[[TensorInfo], None] = lambda info: None
        self.on_window: Callable[[], None] = lambda: None
        self._module, self._trial = module, trial
        self._ops = 0

    # The graph.

    def argument(
        self,
        name: str,
        rank: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        empty_axes: Sequence[int] = (),
        certainty: Certainty = Certainty.TENSOR,
    ) -> TensorProxy:
        """Add a tensor that the call passes, with whatever is known of it."""
        node = self._add("placeholder", name)
        if rank is not None:
            self.shapes.narrow_ranks(node, rank, rank)
            self.shape_env.empty_axes |= {(node, axis - rank) for axis in empty_axes}
        return self._result(node, self._proxy_of(node, certainty, dtype=dtype, device=device))

    def number(self, name: str, kind: type) -> SymbolicSize | float:
        """Add a number that the call passes, with any value."""
        value, hints = value_of(self.steps[self._add("placeholder", name)]), self.shape_env.hints
        return kind(hints(value)) if hints else SymbolicSize(self, value, kind)

    @contextlib.contextmanager
    def switched(self, context: str) -> Iterator[None]:
        """Record a `with` block that switches gradients or autocast."""
        self._add("call_function", switch, (context,))
        self.open_switches += 1
        try:
            yield
        finally:
            self.open_switches -= 1
            self._add("call_function", switch, (None,))

    def call(
        self,
        op: str,
        target: Target,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        certainty: Certainty | None = None,
    ) -> TensorProxy:
        self.shape_env.check_context()
        self.state.spend(_OP_UNITS)
        with self.state.paused():
            computed = self.integers.compute(op, target, args, kwargs or {})
            if computed is not NotImplemented:
                return computed
            args, kwargs = self._with_integers(op, target, args, kwargs or {})
        self._note_handlers()
        if args and _needs_tensor(op, target, certainty) and _is_singleton(args[0]):
            raise TypeError(f"{target} takes a tensor")
        node = self._add(op, target, args, kwargs)
        with self.state.paused():
            window = read_call(self._module, node)
        if window:
            self.shape_env.note_window(node)
            if self.shape_env.hints is None and not self.shape_env.rank_is_possible(node):
                raise Stop
            self.on_window()
        if certainty is None:
            gives_tensor = window and not window.arguments.get("return_indices")
            certainty = Certainty.TENSOR if gives_tensor or node not in self.steps else None
        return self._result(node, self._proxy_of(node, certainty or _least_certain(args)), args)

    def _proxy_of(self, node: fx.Node, certainty: Certainty, **known: Any) -> TensorProxy:
        is_flag = node.op == "placeholder" or op_name(node).startswith("is_")
        if certainty is Certainty.ANYTHING:
            self.unseen_results.append(node)
        elif certainty is Certainty.SOMETHING and is_flag:
            self.flags.append(node)
        kind = UnseenResult if certainty is Certainty.ANYTHING else TensorProxy
        return self.proxy(TensorInfo(self, node, certainty, **known), kind)

    def _result(self, node: fx.Node, proxy: object, args: Sequence[object] = ()) -> Any:
        result = self._trial.results.get(self.steps.get(node, -1), proxy)
        return args[0] if result is ITS_OPERAND else result

    def _note_handlers(self) -> None:
        """Note whether the code might catch an error of the op that it calls now."""
        self._ops += 1
        if self._ops == self._trial.failing_op:
            self.failed_at = frames.current_location()
            raise OpFailed
        if handlers := frames.handlers():
            self.handled_ops.setdefault(handlers, self._ops)

    def _with_integers(
        self, op: str, target: Target, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Sequence[object], Mapping[str, object]]:
        """Numbers in place of integer tensors, in the ops whose further arguments are sizes."""
        name = target if op == "call_method" else getattr(target, "__name__", "")
        if target is operator.getitem and not any(map(known_values, _indices(args[1]))):
            name = "narrow"  # only the ends of its slices are tensors
        if target not in PAD_OPS and target not in WINDOW_OPS and name not in _TAKE_SIZES:
            return args, kwargs
        as_numbers = self.integers.as_numbers
        args = [*args[:1], *map(as_numbers, args[1:])]
        return args, {key: as_numbers(value) for key, value in kwargs.items()}

    def computed_attribute(self, path: str) -> TensorProxy:
        """A parametrized tensor, each read of which runs code and so is a step."""
        node = self._add("get_attr", path)
        self.steps[node] = len(self.steps)
        return self.proxy(TensorInfo(self, node, Certainty.TENSOR))

    def unknown(self, refusal: Refusal, *operands: object) -> TensorProxy:
        """Refuse, and give a value that anything can be done with."""
        self.state.refuse(refusal)
        tensors = tuple(value for value in operands if isinstance(value, TensorProxy))
        node = self._add("call_method", "guess", tensors)
        return self.proxy(TensorInfo(self, node, Certainty.ANYTHING), UnknownValue)

    def finish(self, result: object) -> None:
        self._add("output", "output", (result,))

    def proxy(self, info: TensorInfo, kind: type[Any] = TensorProxy) -> Any:
        with self.state.paused():
            # torch's argument parser takes only the right kind of tensor for an integer.
            like = info.known.example if info.known else torch.empty(0)
            tensor = torch.empty_like(like, device="meta").as_subclass(kind)
        vars(tensor)["samepad"] = info
        return tensor

    def _add(
        self,
        op: str,
        target: Target,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> fx.Node:
        with self.state.paused():
            plain_args, plain_kwargs = self._plain(tuple(args)), self._plain(dict(kwargs or {}))
            node = self.graph.create_node(op, target, plain_args, plain_kwargs)
            is_pad = op == "call_function" and read_pad(self._module, node)
            if not is_pad and op != "get_attr":
                self._recall_symbols(node)
                self.steps[node] = len(self.steps)
            self.shapes.update()
            node.meta[LOCATION] = frames.current_location()
            self.state.usage.see(node, self.shapes)
        return node

    def _recall_symbols(self, node: fx.Node) -> None:
        """A replay's sizes are plain numbers, which a reshape would seem to fix for every input."""
        for original in self._trial.steps[len(self.steps) :][:1]:
            operands: list[object] = []
            fx.node.map_aggregate((original.args, original.kwargs), operands.append)
            if any(map(is_symbolic, operands)):
                node.meta[WITH_SYMBOLS] = original.args

    def _why_read(self, value: object) -> Refusal:
        """An argument with no annotation is taken for a tensor, though it may be a number."""
        pending = [value.samepad.node] if isinstance(value, TensorProxy) else []
        seen: set[fx.Node] = set()
        while pending:
            node = pending.pop()
            if isinstance(node, fx.Node) and node not in seen:
                seen.add(node)
                pending += node.all_input_nodes
        arguments = self.graph.find_nodes(op="placeholder")
        read = [argument for argument in arguments if argument in seen]
        if len(read) == 1 and read[0] is not arguments[0]:
            return refusals.branches_on_argument(read[0].target)
        return refusals.READS_VALUES

    def _plain(self, value: Any) -> Any:
        """An operand as the graph holds it: with nodes for tensors, and `Expr`s for sizes."""
        kind = type(value)
        if isinstance(value, TensorProxy):
            return self._node_of(value.samepad)
        if kind in (tuple, list, torch.Size, SizeArgument):
            items = [self._plain(item) for item in value]
            return items if kind is list else tuple(items)
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {key: self._plain(item) for key, item in value.items()}
        if issubclass(kind, tuple) and hasattr(kind, "_make"):  # a named tuple
            return self._add("call_function", kind, tuple(value))
        if kind is slice:
            return slice(*map(self._plain, (value.start, value.stop, value.step)))
        if kind is SymbolicShape:
            whole = self._add("call_function", getattr, (value.tensor, "shape"))
            part = slice(value.start, value.stop)
            return self._add("call_function", operator.getitem, (whole, part))
        if kind is SymbolicSize:
            self.shape_env.note_use(value.expr)
            return value.expr
        if kind is MetadataProxy:
            return value.node
        if kind in _CONSTANTS or kind is fx.Node:
            return value
        if issubclass(kind, numbers.Real):
            return int(value) if issubclass(kind, numbers.Integral) else float(value)
        self.state.refuse(refusals.unsupported_operand(kind))
        return None

    def _node_of(self, info: TensorInfo) -> fx.Node:
        if isinstance(info.node, fx.Node):
            return info.node
        if info.known:
            self._use_as_data(info.known)
        if info.node is None:
            is_tensor = info.certainty is Certainty.TENSOR
            why = refusals.FOREIGN_TENSOR if is_tensor else refusals.OBJECT_ARGUMENT
            return self._node_of(self.unknown(why).samepad)
        self.on_attribute_use(info)
        return self._add("get_attr", info.node)

    # What torch reports.

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.state.is_paused:
            return func(*args, **kwargs)
        self.state.settle_doubt(is_torchs_call=True)
        name = getattr(func, "__name__", "")
        is_property = name == "__get__"
        name = func.__self__.__name__ if is_property else name
        known = known_values(args[0]) if args else None
        if known and (name in _MEASURES or name in _READS_DATA or is_property):
            return self._read_known(known, name, func, args, kwargs)
        if name in _MEASURES:
            return self._measure(name, *args, **kwargs)
        if func is torch._assert and args and isinstance(args[0], SymbolicSize | bool):
            self.shape_env.require(*args, **kwargs)
            return None
        if name in _READS_DATA:
            answer = self.state.guess(self._why_read(args[0]))
            return _READS_DATA[name] or answer
        if is_property:
            return self._property(args[0], name)
        if is_op(func):
            return self.call("call_function", func, args, kwargs)
        if args and hasattr(torch.Tensor, name):
            return self.call("call_method", name, args, kwargs)
        return self.unknown(refusals.unknown_op(name), *args)

    def _read_known(
        self, known: KnownValues, name: str, func: Any, args: Any, kwargs: Any
    ) -> object:
        self.shape_env.check_context()
        if name in _AS_NUMBER and len(known.items) == 1:
            return _AS_NUMBER[name](*self.integers.numbers(known))
        if name == "tolist":
            numbers = self.integers.numbers(known)
            return numbers if known.example.dim() else numbers[0]
        if name in _MEASURES or name == "dtype":
            known.on_use()
            with self.state.paused():
                return func(known.example, *args[1:], **kwargs)
        path = args[0].samepad.node
        if name == "device" and isinstance(path, str):
            stored = self._add("get_attr", path)
            return MetadataProxy(self, self._add("call_function", getattr, (stored, name)), name)
        self._use_as_data(known)

    def _use_as_data(self, known: KnownValues) -> NoReturn:
        """The next attempt at the proof takes those tensors as any others."""
        self.state.usage.as_data |= known.origins
        self.state.give_up(refusals.HOLDS_DATA)

    def _measure(
        self, name: str, tensor: TensorProxy, dim: SymbolicSize | int | None = None
    ) -> object:
        self.shape_env.check_context()
        node = self._node_of(tensor.samepad)
        if name == "__len__":
            return operator.index(self.length(tensor))
        if name not in ("shape", "size"):
            return symbolic(self, self.shape_env.rank(node))
        if dim is None:
            return SymbolicShape(self, node)
        return symbolic(self, self.shape_env.size(node, operator.index(dim)))

    def length(self, tensor: TensorProxy) -> SymbolicSize | int:
        if tensor.samepad.known:
            return len(tensor)
        if tensor.samepad.certainty is not Certainty.TENSOR:
            self.state.refuse(refusals.UNKNOWN_LENGTH)
        node = self._node_of(tensor.samepad)
        return symbolic(self, self.shape_env.size(node, 0))

    def _property(self, tensor: TensorProxy, name: str) -> TensorProxy | MetadataProxy:
        if name in _TENSOR_PROPERTIES:
            return self.call("call_function", getattr, (tensor, name))
        if name not in ("dtype", "device"):
            return self.unknown(refusals.reads_metadata(name), tensor)
        if (known := getattr(tensor.samepad, name)) is not None:
            return known
        node = self._add("call_function", getattr, (tensor, name))
        return self._result(node, MetadataProxy(self, node, name))


def _needs_tensor(op: str, target: Target, certainty: Certainty | None) -> bool:
    """Whether it is one of torch's functions, or a layer that is sure to return a tensor."""
    return certainty is Certainty.TENSOR if op == "call_module" else is_op(target)


def _is_singleton(value: object) -> bool:
    return type(value) in (type(None), bool, object) or issubclass(type(value), enum.Enum)


def _indices(index: object) -> Sequence[object]:
    return index if type(index) is tuple else [index]


def _least_certain(operands: Sequence[object]) -> Certainty:
    """An item or a method's result of an unknown object is as unknown."""
    first = operands[0] if operands else None
    if isinstance(first, TensorProxy) and first.samepad.certainty is Certainty.ANYTHING:
        return Certainty.ANYTHING
    return Certainty.SOMETHING
