"""Sizes that the code keeps in tensors, as in `torch.ceil(n / self.hop).to(torch.int64)`.

The proxy of such a tensor carries its numbers. Each op on it is run by torch, which settles the
result's dtype and shape, and its values too if no size is involved. Otherwise the values are
written down as arithmetic for the prover.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, fx

from ...core.expr import Expr, is_symbolic
from ...core.sizes import Undecidable, Unprovable
from .. import refusals
from .config import MADE_IN_CODE
from .floats import COMPARISONS, ROUNDINGS, ROUNDS, Floats, Item
from .sizes import SymbolicShape, SymbolicSize
from .tensors import (
    Certainty,
    KnownValues,
    MetadataProxy,
    OpRecorder,
    TensorInfo,
    TensorProxy,
    known_values,
)

_INTEGERS = (torch.int32, torch.int64)
_MOST_ITEMS = 8

# By torch's name for a function or method, or by that of an operator: the prover's name.
_ARITHMETIC = {
    **{name: name for name in "add sub mul truediv floordiv mod neg abs".split()},
    **{"div": "truediv", "divide": "truediv", "true_divide": "truediv"},
    **{"floor_divide": "floordiv", "remainder": "mod", "subtract": "sub", "multiply": "mul"},
    **{"maximum": "max", "minimum": "min", "max": "max", "min": "min"},
    **{"clamp_min": "max", "clamp_max": "min"},
}
_CASTS = frozenset("to type long int float double cpu clone detach contiguous".split())
_MAKERS = frozenset({"tensor", "as_tensor"})
_REARRANGING = frozenset("getitem flip flatten squeeze unsqueeze view reshape stack cat".split())
_IN_PLACE = {f"i{name}": name for name in "add sub mul floordiv mod".split()}
_ON_CONSTANTS = frozenset("sum prod pow all any".split())
_KNOWN = frozenset({"clamp", *_ARITHMETIC, *ROUNDINGS, *_IN_PLACE})
_KNOWN |= COMPARISONS | _CASTS | _MAKERS | _REARRANGING | _ON_CONSTANTS
_ALIASING = (_CASTS | _MAKERS | _REARRANGING) - frozenset("clone tensor flip stack cat".split())


class _NotSizes(Exception):
    """The op is no arithmetic that this file knows, so its operands are data."""


def may_hold_sizes(tensor: Tensor) -> bool:
    is_plain = type(tensor).__module__.startswith("torch")
    is_small = tensor.dim() <= 1 and 0 < tensor.numel() <= _MOST_ITEMS
    return is_plain and is_small and tensor.dtype in _INTEGERS


class IntegerTensors:
    """Serves one run. It calls torch itself, so the recorder must not be listening."""

    def __init__(self, recorder: OpRecorder) -> None:
        self.floats = Floats(recorder.state.spend)
        self.on_floats: Callable[[], None] = lambda: None
        self._recorder = recorder

    def stored(self, tensor: Tensor, info: TensorInfo, on_use: Callable[[], None]) -> TensorProxy:
        with self._recorder.state.paused():
            known = _constant(tensor.detach().to("cpu", copy=True), frozenset([str(info.node)]))
        known.is_shared, known.on_use = True, on_use
        return self._recorder.proxy(info._replace(known=known))

    def compute(self, op: str, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of an op on nothing but numbers and such tensors; else NotImplemented."""
        name = target if op == "call_method" else getattr(target, "__name__", "")
        if op not in ("call_method", "call_function") or name not in _KNOWN:
            return NotImplemented
        # Where a number is kept makes no difference to it.
        if name == "to":
            args = [value for value in args if not _is_device(value)]
        if name in _MAKERS and args and type(args[0]) is SymbolicShape:
            args = [tuple(args[0]), *args[1:]]
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        origins = self._origins(name, _leaves((args, kwargs)))
        if not origins:
            return NotImplemented
        if name in _IN_PLACE:
            return self._in_place(_IN_PLACE[name], *args)
        function = getattr(Tensor, name) if op == "call_method" else target
        try:
            known = self._result(name, function, args, kwargs, origins)
        except _NotSizes:
            return NotImplemented
        except Unprovable as why:
            self._recorder.state.usage.as_data |= origins
            return self._recorder.unknown(refusals.arithmetic_in_a_tensor(why))
        for operand in filter(None, map(known_values, _leaves((args, kwargs)))):
            operand.on_use()
            if name in _ALIASING and operand.example.dtype == known.example.dtype:
                operand.is_shared = known.is_shared = True
        if known.example.is_floating_point():
            self.on_floats()
        return self._recorder.proxy(TensorInfo(self._recorder, None, Certainty.TENSOR, known=known))

    def numbers(self, known: KnownValues) -> list[Any]:
        """The items as Python has them, with a `SymbolicSize` for each that depends on a size."""
        known.on_use()
        self._recorder.shape_env.untraceable = True
        kind = float if known.example.is_floating_point() else int
        kind = bool if known.example.dtype is torch.bool else kind
        numbers = []
        for item in known.items:
            try:
                self.floats.require_exact(
                    [item._replace(roundings=item.roundings + 1)], known.example
                )
            except Unprovable as why:
                self._recorder.state.refuse(refusals.arithmetic_in_a_tensor(why))
            is_open = is_symbolic(item.value)
            numbers.append(
                SymbolicSize(self._recorder, item.value, kind) if is_open else item.value
            )
        return numbers

    def as_numbers(self, value: Any) -> Any:
        """An argument for which torch wants integers, with those in place of such tensors."""
        if issubclass(type(value), tuple | list):
            return (list if type(value) is list else tuple)(map(self.as_numbers, value))
        if type(value) is slice:
            return slice(*map(self.as_numbers, (value.start, value.stop, value.step)))
        known = known_values(value)
        if known and len(known.items) == 1 and known.example.dtype in _INTEGERS:
            return self.numbers(known)[0]
        return value

    def _origins(self, name: str, operands: list[object]) -> frozenset[str]:
        """Empty unless all tensors among the operands carry their numbers."""
        origins: set[str] = set()
        for value in operands:
            if known := known_values(value):
                origins |= known.origins
            elif not isinstance(value, SymbolicSize | int | float | str | torch.dtype | None):
                return frozenset()
        has_sizes = any(isinstance(value, SymbolicSize | int) for value in operands)
        if name in _MAKERS and has_sizes and len(operands) <= _MOST_ITEMS:
            origins.add(MADE_IN_CODE)
        return (
            frozenset(origins)
            if origins.isdisjoint(self._recorder.state.config.as_data)
            else frozenset()
        )

    def _in_place(self, name: str, target: TensorProxy, other: object) -> Any:
        known = known_values(target)
        function = getattr(operator, name)
        if known is None:  # a number, which Python rebinds
            return self.compute("call_function", function, (target, other), {})
        result = known_values(self.compute("call_function", function, (target, other), {}))
        if result is None or known.is_shared:
            return NotImplemented
        if (result.example.dtype, result.example.shape) != (
            known.example.dtype,
            known.example.shape,
        ):
            return NotImplemented
        known.example, known.items, known.origins = result.example, result.items, result.origins
        return target

    def _result(
        self,
        name: str,
        function: Callable[..., object],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        origins: frozenset[str],
    ) -> KnownValues:
        with torch.device("cpu"):
            example = function(*_mapped(args, _example_of), **_mapped(dict(kwargs), _example_of))
        if not isinstance(example, Tensor) or example.numel() > _MOST_ITEMS:
            raise _NotSizes
        if not any(map(_depends_on_sizes, _leaves((args, kwargs)))):
            return _constant(example, origins)
        if name in _REARRANGING:
            items = _rearranged(function, args, kwargs)
        elif name in _MAKERS or name in _CASTS:
            items = [self._cast(item, _dtype_of(args[0]), example) for item in _items_of(args[0])]
        else:
            items = self._elementwise(name, args, dict(kwargs), example)
        if example.dtype is torch.int32:
            for item in items:
                self.floats.limit(item.value, torch.iinfo(torch.int32).max)
        # Any numbers serve as an example, but for a zero that is divided by.
        return KnownValues(torch.ones_like(example), items, origins)

    def _elementwise(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], example: Tensor
    ) -> list[Item]:
        rounding = kwargs.pop("rounding_mode", None)
        if name == "clamp":
            low, high = (*args[1:], None, None)[:2]
            ends = {"max": kwargs.pop("min", low), "min": kwargs.pop("max", high)}
            steps = [(op, [end]) for op, end in ends.items() if end is not None]
        else:
            steps = [(_ARITHMETIC.get(name) or ROUNDINGS.get(name, name), list(args[1:]))]
        is_reduction = name in ("max", "min") and not (len(args) == 2 and known_values(args[1]))
        if kwargs or is_reduction or name in _ON_CONSTANTS or example.dim() > 1:
            raise _NotSizes
        # A comparison's result does not show in which dtype it was made.
        worked_in = torch.add(*map(_example_of, args)) if name in COMPARISONS else example
        if not worked_in.is_floating_point() and worked_in.dtype not in _INTEGERS:
            raise _NotSizes

        results = []
        for index in range(example.numel()):
            item = _item_at(args[0], index)
            for op, others in steps:
                operands = [item, *(_item_at(other, index) for other in others)]
                if worked_in.is_floating_point():
                    if rounding or op in ("floordiv", "mod"):
                        raise Undecidable(ROUNDS)
                    item = self.floats.apply(op, operands, worked_in, all(map(known_values, args)))
                else:
                    item = _in_integers(op, operands, rounding)
            results.append(item)
        return results

    def _cast(self, item: Item, before: torch.dtype | None, example: Tensor) -> Item:
        if before == example.dtype:
            return item
        was_float = before.is_floating_point if before else item.denominator != 1
        if example.is_floating_point():
            if was_float and item.denominator.bit_count() > 1:
                raise Undecidable(ROUNDS)
            if before and was_float:
                self.floats.require_exact([item], torch.ones((), dtype=before))
            self.floats.require_exact([item], example)
            return item
        if example.dtype not in _INTEGERS:
            raise _NotSizes
        if before and was_float:
            self.floats.require_exact([item], torch.ones((), dtype=before))
        return Item(Expr("int", (item.value,)) if was_float else item.value)


def _in_integers(op: str, operands: list[Item], rounding: str | None) -> Item:
    values = tuple(item.value for item in operands)
    if op in ROUNDINGS.values():
        return operands[0]
    if op != "truediv":
        return Item(Expr(op, values))
    return Item(
        Expr("floordiv", values) if rounding == "floor" else Expr("int", (Expr(op, values),))
    )


def _rearranged(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Item]:
    """The op is run on the items' positions, and so shows where each one goes."""
    tensors, rest = _leaves(args[0]), _leaves((args[1:], kwargs))
    dtypes = {_dtype_of(tensor) for tensor in tensors}
    if len(dtypes) > 1 or not all(type(value) in (int, type(None)) for value in rest):
        raise _NotSizes
    items: list[Item] = []

    def positions(tensor: TensorProxy) -> Tensor:
        first = len(items)
        items.extend(_items_of(tensor))
        return torch.arange(first, len(items), device="cpu").view(_example_of(tensor).shape)

    moved = function(_mapped(args[0], positions), *args[1:], **kwargs)
    return [items[position] for position in moved.flatten().tolist()]


def _constant(tensor: Tensor, origins: frozenset[str]) -> KnownValues:
    values = tensor.flatten().tolist()
    if tensor.is_complex() or not all(map(math.isfinite, values)):
        raise _NotSizes
    return KnownValues(tensor, [_item(value) for value in values], origins)


def _item(number: Any) -> Item:
    if not isinstance(number, SymbolicSize):
        return Item(number, Fraction(number).denominator)
    if number.kind is float:
        raise Undecidable("it puts a fraction of a size into a tensor")
    return Item(number.expr)


def _items_of(value: Any) -> list[Item]:
    items = []
    for leaf in _leaves(value):
        known = known_values(leaf)
        items += known.items if known else [_item(leaf)]
    return items


def _item_at(operand: object, index: int) -> Item:
    items = _items_of(operand)
    return items[index if len(items) > 1 else 0]


def _dtype_of(value: object) -> torch.dtype | None:
    known = known_values(value)
    return known.example.dtype if known else None


def _example_of(value: Any) -> Any:
    if known := known_values(value):
        return known.example
    return value.kind(1) if isinstance(value, SymbolicSize) else value


def _depends_on_sizes(value: object) -> bool:
    known = known_values(value)
    return not known.is_constant if known else isinstance(value, SymbolicSize)


def _is_device(value: object) -> bool:
    return isinstance(value, torch.device | str) or (
        type(value) is MetadataProxy and value.is_device
    )


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(value, function)


def _leaves(value: object) -> list[Any]:
    leaves: list[Any] = []
    _mapped(value, leaves.append)
    return leaves
