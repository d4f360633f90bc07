"""Which of the sizes that the user left open an exported program no longer covers.

Export follows one side of `if x.size(2) % 2`, and keeps a guard for it. A runtime that drops the
guard is silently wrong on the other side. But most guards are harmless: they say what the model
needs anyway, or they only picked a memory layout. So each one is tried at sizes that break it.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..errors import SamePadError
from ..graph.dialects import op_name
from ..modules.copies import sandbox
from ..modules.rehearsal import run_example
from ..outputs import difference, leaves_in
from ..report import BOUNDED
from ..trees import leaves_of, map_leaves

if TYPE_CHECKING:
    from sympy import Basic

    from .open_sizes import Inputs, OpenSizes, Sizes

# A layer behind strides that multiply to 32 changes parity when the input grows by 32.
_STEPS = (1, 2, 3, 4, 8, 9, 16, 32, 64, 128)
_MOST_TRIES = 4  # for one constraint, since each runs the model
# A trial input may be this many times the example, or have this many cells.
_MOST_GROWTH, _SMALL_INPUT = 8, 2**21


def narrowed_sizes(
    module: nn.Module | None,
    program: ExportedProgram,
    args: tuple[object, ...],
    kwargs: dict[str, object] | None,
    dynamic_shapes: object,
) -> list[str]:
    """What `program` needs and `module` does not, such as "h % 2 == 0, which rules out h=9".

    `program` is what the runtime will get, after any pass that relied on its guards. An axis in
    `dynamic_shapes` may be a name. With no `module` to ask, only remainders are reported.
    """
    from .open_sizes import OpenSizes

    inputs = (args, kwargs or {})
    open_sizes = OpenSizes(module, program, inputs, dynamic_shapes)
    conditions = open_sizes.conditions()
    if module is None:
        conditions = [condition for condition in conditions if _is_on_remainder(condition)]

    witnesses: dict[Basic, Sizes] = {}
    tries: Counter[Basic] = Counter()
    for sizes, broken in _trials(open_sizes, conditions, inputs):
        # What goes wrong at these sizes might be due to a constraint that is known already.
        if witnesses.keys() & broken or min(tries[each] for each in broken) >= _MOST_TRIES:
            continue
        tries.update(broken)
        certain = [each for each in broken if _is_on_remainder(each) or _fixes_a_size(each)]
        if _is_lost(module, program, _resized(inputs, open_sizes, sizes), bool(certain)):
            witnesses |= dict.fromkeys(certain or broken, sizes)
    # Conditions that the same sizes break mostly say the same. The shortest speaks for them.
    alike = defaultdict(list)
    for each in filter(witnesses.__contains__, conditions):
        key = frozenset((symbol, witnesses[each][symbol]) for symbol in each.free_symbols)
        alike[key].append(_describe(each, witnesses[each]))
    named = [min(wordings, key=len) for wordings in alike.values()]
    return named if module is not None else named + _least_sizes(program)


def _least_sizes(program: ExportedProgram) -> list[str]:
    """The bounds of proofs, for which the program has assertions of our own."""
    bounds = []
    for node in program.graph.nodes:
        if (
            op_name(node) == "_assert_scalar"
            and getattr(node.args[0], "target", None) is operator.ge
        ):
            owner, is_ours, rest = str(node.args[1]).partition(f" {BOUNDED} ")
            if is_ours:
                bounds.append(f"{rest.partition(';')[0]} in {owner.split()[-1]}")
    return list(dict.fromkeys(bounds))


def _trials(
    open_sizes: OpenSizes, conditions: list[Basic], inputs: Inputs
) -> list[tuple[Sizes, list[Basic]]]:
    """Sizes that break a condition, with those that they break: the fewest and nearest first."""
    example = open_sizes.example
    affordable = max(_SMALL_INPUT, _MOST_GROWTH * _cells(inputs, open_sizes, example))
    trials = []
    for change in _changes(example, conditions):
        sizes = example | change
        if not open_sizes.were_asked_for(sizes) or _cells(inputs, open_sizes, sizes) > affordable:
            continue
        touched = [each for each in conditions if each.free_symbols & change.keys()]
        if broken := [each for each in touched if not _holds(each, sizes)]:
            trials.append((sizes, broken))
    return sorted(trials, key=lambda trial: len(trial[1]))


def _changes(example: Sizes, conditions: list[Basic]) -> Iterator[Sizes]:
    """Each size moves alone, and with the sizes that equal it, which the model may tie to it."""
    import sympy

    alike = defaultdict(list)
    for symbol, size in example.items():
        alike[size].append(symbol)
    groups = [[symbol] for symbol in example] + [tied for tied in alike.values() if len(tied) > 1]
    for group in groups:
        size = int(example[group[0]])
        values = {size + sign * step for step in _STEPS for sign in (1, -1)}
        values |= {size // 4, size // 2, size * 2, size * 4}
        for condition in conditions:  # a threshold may be far away
            if condition.free_symbols.intersection(group):
                numbers = [abs(int(number)) for number in condition.atoms(sympy.Integer)]
                values |= {number + shift for number in numbers for shift in (-1, 0, 1)}
        for value in sorted(values - {size}, key=lambda value: (abs(value - size), -value)):
            yield dict.fromkeys(group, sympy.Integer(value))


def _holds(condition: Basic, sizes: Sizes) -> bool:
    try:
        return bool(condition.xreplace(sizes))
    except (ArithmeticError, AssertionError, TypeError):  # some size on the way is zero or less
        return False


def _is_on_remainder(condition: Basic) -> bool:
    is_equation = getattr(condition, "rel_op", "") in ("==", "!=")
    return is_equation and any(type(side).__name__.endswith("Mod") for side in condition.args)


def _fixes_a_size(condition: Basic) -> bool:
    is_equation = getattr(condition, "rel_op", "") == "=="
    return is_equation and condition.args[0].is_Symbol and condition.args[1].is_Integer


def _is_lost(
    module: nn.Module | None, program: ExportedProgram, inputs: Inputs, is_certain: bool
) -> bool:
    """Whether the model takes these inputs and the program cannot be trusted with them.

    A fixed size or a remainder is not put to the test of equal outputs: a runtime builds on both,
    and a branch that changes only a border may hardly show in one output.
    """
    if module is None:
        return _outputs(_Unguarded(program), inputs) is not None
    try:
        expected = _run(sandbox(module), inputs)
    except SamePadError as error:  # a traced graph rejects sizes that its model took
        return BOUNDED in str(error)
    if is_certain:
        return True
    actual = _outputs(_Unguarded(program), inputs)
    return actual is None or bool(difference(list(leaves_in(expected)), list(leaves_in(actual))))


def _outputs(run: Callable[..., object], inputs: Inputs) -> list[Tensor] | None:
    """None if it rejects the inputs."""
    try:
        return _run(run, inputs)
    except SamePadError:
        return None


def _run(run: Callable[..., object], inputs: Inputs) -> list[Tensor]:
    results = []

    def noting(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        results.append(run(*args, **kwargs))
        return results[-1]

    run_example(noting, inputs)
    return [leaf for leaf in leaves_of(results[0]) if isinstance(leaf, Tensor)]


class _Unguarded(fx.Interpreter):
    """A program as such a runtime runs it: with no check of its inputs, and no assertions."""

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


def _shapes(inputs: Inputs, open_sizes: OpenSizes, sizes: Sizes) -> list[list[int]]:
    shapes = [list(leaf.shape) if isinstance(leaf, Tensor) else [] for leaf in leaves_of(inputs)]
    for axis in open_sizes.axes:
        shapes[axis.leaf][axis.dim] = int(axis.asked.xreplace(sizes))
    return shapes


def _cells(inputs: Inputs, open_sizes: OpenSizes, sizes: Sizes) -> int:
    return sum(math.prod(shape) for shape in _shapes(inputs, open_sizes, sizes))


def _resized(inputs: Inputs, open_sizes: OpenSizes, sizes: Sizes) -> Inputs:
    """Inputs of these sizes. Their values are the example's, so that indices stay in range."""
    shapes = iter(_shapes(inputs, open_sizes, sizes))
    generator = torch.Generator().manual_seed(0)

    def resize(leaf: object) -> object:
        shape = next(shapes)
        if not isinstance(leaf, Tensor) or shape == list(leaf.shape):
            return leaf
        values = leaf.detach().flatten()
        if len(values) == 0 or (leaf.is_floating_point() and bool((values == values[0]).all())):
            return torch.rand(shape, generator=generator).to(leaf)  # zeros would hide any change
        return values[torch.randint(len(values), shape, generator=generator).to(leaf.device)]

    resized: Inputs = map_leaves(resize, inputs)
    return resized


def _describe(condition: Basic, sizes: Sizes) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    values = [f"{symbol}={sizes[symbol]}" for symbol in sizes if symbol in condition.free_symbols]
    return f"{PythonPrinter().doprint(condition)}, which rules out {', '.join(values)}"
