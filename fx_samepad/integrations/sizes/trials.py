"""Trying a program at sizes that break one of its conditions.

torch's own ops leave many guards that are harmless: they say what the op needs anyway, or they only
picked a memory layout. A check of those would reject sizes at which the program is right. A guard
that the model's own code made is always checked.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ...copying.copies import sandbox
from ...graph.nodes.dialects import op_name
from ...trees import leaves_of
from ...verification.inputs import Inputs, accepts, outputs_on, resized
from ...verification.outputs import difference, leaves_in
from .declared import Origin
from .guards import Axes, Condition, Sizes, example_sizes, holds

# A layer behind strides that multiply to 32 changes parity when the input grows by 32.
_STEPS = (1, 2, 3, 4, 8, 9, 16, 32, 64, 128)
MOST_TRIES = 4  # for one constraint, since each runs the model
# A trial input may be this many times the example, or have this many cells.
_MOST_GROWTH, _SMALL_INPUT = 8, 2**21


def needed_among(
    candidates: Collection[Condition],
    checked: Collection[Condition],
    program: ExportedProgram,
    axes: Axes,
    origin: Origin,
) -> list[Condition]:
    """The candidates without which the program is wrong at some size that `checked` admits."""
    found: list[Condition] = []
    tries: Counter[Condition] = Counter()
    for sizes, broken in sizes_that_break(candidates, axes):
        if min(tries[each] for each in broken) >= MOST_TRIES or not holds(
            [*checked, *found], sizes
        ):
            continue
        tries.update(broken)
        certain = [each for each in broken if _is_on_remainder(each)]
        inputs = with_sizes(origin.sizes.inputs, axes, sizes)
        if differs(origin.module, program, inputs, bool(certain)):
            found += certain or broken
    return found


def takes(module: Callable[..., object], inputs: Inputs, axes: Axes, sizes: Sizes) -> bool:
    return accepts(module, with_sizes(inputs, axes, sizes))


def sizes_that_break(
    conditions: Collection[Condition], axes: Axes
) -> list[tuple[Sizes, list[Condition]]]:
    """Sizes that break a condition, with those that they break: the fewest and nearest first."""
    example = example_sizes(axes)
    affordable = max(_SMALL_INPUT, _MOST_GROWTH * _cells(axes, example))
    named = {size: example[size] for size in axes if any(c.has(size) for c in conditions)}
    found = []
    for change in _changes(named, conditions):
        sizes = example | change
        if min(change.values()) < 1 or _cells(axes, sizes) > affordable:
            continue
        touched = [each for each in conditions if each.free_symbols & change.keys()]
        if broken := [each for each in touched if not holds([each], sizes)]:
            found.append((sizes, broken))
    return sorted(found, key=lambda trial: len(trial[1]))


def _changes(example: Sizes, conditions: Collection[Condition]) -> Iterator[Sizes]:
    """Other sizes to try: for each alone, and with its equals, which the model may tie to it."""
    alike = defaultdict(list)
    for symbol, size in example.items():
        alike[size].append(symbol)
    groups = [[symbol] for symbol in example] + [tied for tied in alike.values() if len(tied) > 1]
    for group in groups:
        size = example[group[0]]
        values = {size + sign * step for step in _STEPS for sign in (1, -1)}
        values |= {1, size // 4, size // 2, size * 2, size * 4}
        for condition in conditions:  # a threshold may be far away
            if condition.free_symbols.intersection(group):
                numbers = [abs(int(number)) for number in condition.atoms(sympy.Integer)]
                values |= {number + shift for number in numbers for shift in (-1, 0, 1)}
        for value in sorted(values - {size}, key=lambda value: (abs(value - size), -value)):
            yield dict.fromkeys(group, value)


def _is_on_remainder(condition: Condition) -> bool:
    """Whether it tests a remainder, on which a converter builds shapes whatever a trial shows."""
    if not isinstance(condition, sympy.Eq | sympy.Ne):
        return False
    return any(type(side).__name__.endswith("Mod") for side in condition.args)


def differs(module: nn.Module, program: ExportedProgram, inputs: Inputs, is_certain: bool) -> bool:
    """Whether only one of them takes these inputs, or the program cannot be trusted with them."""
    expected = outputs_on(sandbox(module), inputs)
    if expected is not None and is_certain:
        return True
    actual = outputs_on(_UnguardedInterpreter(program), inputs)
    if expected is None or actual is None:
        return expected is not actual
    return bool(difference(list(leaves_in(expected)), list(leaves_in(actual))))


class _UnguardedInterpreter(fx.Interpreter):
    """Runs a program as a runtime does: with no check of its inputs, and no assertions."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module)
        self._program = program

    def __call__(self, *args: object, **kwargs: object) -> list[object]:
        signature = self._program.graph_signature
        stored = {**self._program.state_dict, **self._program.constants}
        given, operands = iter(leaves_of((args, kwargs))), []
        for spec in signature.input_specs:
            value = next(given) if spec.kind is InputKind.USER_INPUT else stored[spec.target or ""]
            may_change = isinstance(value, Tensor) and spec.kind is not InputKind.PARAMETER
            operands.append(value.clone() if may_change else value)
        results = zip(signature.output_specs, self.run(*operands), strict=True)
        return [value for spec, value in results if spec.kind is OutputKind.USER_OUTPUT]

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "call_function" and op_name(n).startswith(("_assert", "sym_constrain")):
            return None
        return super().run_node(n)


def _cells(axes: Axes, sizes: Sizes) -> int:
    cells: dict[int, int] = defaultdict(lambda: 1)  # by input
    for size, axis in axes.items():
        cells[axis.place.input] *= sizes[size]
    return sum(cells.values())


def with_sizes(inputs: Inputs, axes: Axes, sizes: Sizes) -> Inputs:
    by_place = {axis.place: sizes[size] for size, axis in axes.items()}
    return resized(inputs, by_place, torch.Generator().manual_seed(0))
