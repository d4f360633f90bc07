"""All that an exported program assumes of its inputs' sizes, as conditions on their axes.

    guard Eq(Mod(s53, 2), 0)    ->    Eq(Mod(x.size(2), 2), 0)

torch has no public view of a program's guards, so this file reads its shape environment, and no
other file does. Importing it imports sympy, which is slow.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._dynamo.exc import UserError, UserErrorType
from torch.export import ExportedProgram
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Mod
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ...errors import SamePadError, describe
from ...graph.nodes.dialects import aten, graphs_in, recorded
from ...trees import leaves_of
from ...verification.inputs import InputDim, Inputs, sizes_in, user_inputs
from .declared import Declared

Condition: TypeAlias = sympy.Basic
Sizes = dict[sympy.Symbol, int]

_TORCH = Path(torch.__file__).parent


class Axis(NamedTuple):
    place: InputDim
    exported: sympy.Expr  # in the program's symbols; a number if it is fixed
    example: int


Axes = Mapping[sympy.Symbol, Axis]


def example_sizes(axes: Axes) -> Sizes:
    return {size: axis.example for size, axis in axes.items()}


def inputs_named(conditions: Iterable[Condition], axes: Axes) -> list[int]:
    """The indices of the inputs whose sizes stand in these conditions."""
    return sorted({axes[size].place.input for each in conditions for size in each.free_symbols})


def holds(conditions: Iterable[Condition], sizes: Sizes) -> bool:
    """Whether all of the conditions are true at these sizes."""
    numbers = {size: sympy.Integer(n) for size, n in sizes.items()}
    try:
        return all(condition.xreplace(numbers) for condition in conditions)
    except (ArithmeticError, AssertionError, TypeError):  # some size on the way is zero or less
        return False


class SizeGuards:
    """A program's guards, ranges and symbolic shapes, as conditions on the axes of its inputs.

    `conditions` maps each to whether the model's own code or the user's `Dim` made it. The others
    arose inside one of torch's ops, which mostly only chose a memory layout. `is_as_declared` says
    that the program was captured under limits that leave no guard.
    """

    def __init__(self, program: ExportedProgram, is_as_declared: bool = False) -> None:
        self.program, self._shape_env = program, _shape_env(program)
        self._solved: dict[sympy.Symbol, sympy.Expr] = {}
        inputs = {node.name: recorded(node) for node in user_inputs(program)}
        self.axes = _axes(inputs, leaves_of(program.example_inputs))
        self.declared = self._declarations()
        self.conditions: dict[Condition, bool] = {}
        self.on_numbers: list[Condition] = []  # the model's own, of inputs that are no tensors

        # A deferred guard that only narrows a range or a shape leaves no other mark either.
        is_as_declared |= bool(
            self._shape_env and self._shape_env.prefer_deferred_runtime_asserts_over_guards
        )
        guards = list(self._guards())
        # An equation is built into the shapes, and its guard is then left with nothing to say.
        self.has_own_equation = any(own and guard is sympy.true for guard, own in guards)
        for condition in self._solve_shapes():
            self._add(condition, is_as_declared or self.has_own_equation)
        for condition, is_default in self._ranges():
            self._add(condition, is_as_declared and not is_default)
        for condition, own in guards:
            self._add(condition, own)

    @property
    def own(self) -> list[Condition]:
        """The conditions that the model's own code or the user's Dims made."""
        return [condition for condition, is_own in self.conditions.items() if is_own]

    @functools.cached_property
    def asserted(self) -> list[Condition]:
        """The conditions that the model asserts. None is known if torch asserts its guards too."""
        if self._shape_env is None or self._shape_env.prefer_deferred_runtime_asserts_over_guards:
            return []
        found = (self.on_axes(each.node.expr) for each in self._assertions())
        return [condition for condition in found if self.conditions.get(condition)]

    def _assertions(self) -> list[torch.SymBool]:
        values = [
            recorded(operand)
            for gm in graphs_in(self.program.graph_module)
            for node in gm.graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
            for operand in node.all_input_nodes
        ]
        return [value for value in values if isinstance(value, torch.SymBool)]

    def on_axes(self, term: sympy.Basic) -> sympy.Basic:
        """A size or a condition of the program, with axes in place of its symbols."""
        return term.xreplace(self._solved)

    def branches(self, only_own: bool) -> list[Condition]:
        """The conditions that the capture settled by the example, as opposed to asserted ones."""
        guards = self._shape_env.guards if self._shape_env else ()
        found = (self.on_axes(g.expr) for g in guards if not (only_own and _is_from_an_op(g)))
        return [condition for condition in dict.fromkeys(found) if condition in self.conditions]

    def _declarations(self) -> dict[InputDim, Declared]:
        """The open axes, with the ranges and the multiples that the program states."""
        declared = {}
        for axis in self.axes.values():
            if limits := self.program.range_constraints.get(axis.exported):
                most = int(limits.upper) if isinstance(limits.upper, sympy.Integer) else None
                offset, varying = axis.exported.as_coeff_Add()
                step = int(varying.as_coeff_Mul()[0])
                declared[axis.place] = Declared(int(limits.lower), most, step, int(offset) % step)
        return declared

    def _add(self, condition: Condition, is_own: bool) -> None:
        condition = self.on_axes(condition)
        # What depends on data is no matter of sizes.
        if condition.free_symbols and condition.free_symbols <= self.axes.keys():
            self.conditions[condition] = self.conditions.get(condition, False) or is_own
        elif is_own and condition.free_symbols & _open_numbers(self.program):
            self.on_numbers.append(condition)

    def _solve_shapes(self) -> Iterator[Condition]:
        """Express the program's symbols by axes. An axis that is 2*s + 1 takes only odd sizes."""
        for size, axis in sorted(
            self.axes.items(), key=lambda pair: not pair[1].exported.is_Symbol
        ):
            unknown = axis.exported.free_symbols - self._solved.keys()
            if len(unknown) == 1 and (step := sympy.diff(axis.exported, *unknown)).is_Integer:
                (symbol,) = unknown
                offset = axis.exported.subs(symbol, 0).xreplace(self._solved)
                self._solved[symbol] = FloorDiv(size - offset, step)
                yield sympy.Eq(Mod(size, step), offset % step)
            elif axis.exported.free_symbols:
                yield sympy.Eq(size, axis.exported)

    def _ranges(self) -> Iterator[tuple[Condition, bool]]:
        """Each bound, with whether it is only export's habit of taking a size to be two or more."""
        for size, limits in self.program.range_constraints.items():
            if isinstance(limits.lower, sympy.Integer):
                yield size >= limits.lower, size not in self._solved or limits.lower <= 2
            if isinstance(limits.upper, sympy.Integer):
                yield size <= limits.upper, False

    def _guards(self) -> Iterator[tuple[Condition, bool]]:
        if self._shape_env is None:
            return
        for guard in self._shape_env.guards:
            yield guard.expr.xreplace(self._shape_env.replacements), not _is_from_an_op(guard)
        for deferred in self._shape_env.deferred_runtime_asserts.values():
            for check in deferred:
                yield check.expr.xreplace(self._shape_env.replacements), True
        asserted: list[object] = [*self._assertions()]
        # A loaded program's symbols have no sources. It may have guards from an earlier lowering.
        if not (self._shape_env.guards and self._shape_env.var_to_sources):
            asserted += _stored_guards(self.program)
        for holds in asserted:
            if isinstance(holds, torch.SymBool) and holds.node.expr.free_symbols:
                yield holds.node.expr, True


@contextlib.contextmanager
def evaluating_guards_with(answer: Callable[[Condition], bool | None]) -> Iterator[None]:
    """Have `answer` decide each condition on sizes in a capture, and add no guard for its reply.

    Where that is None, torch goes by the example as usual.
    """
    evaluate, wrap = ShapeEnv.evaluate_expr, sym_node.wrap_node
    # A guard names the innermost line outside these files, which `_is_from_an_op` reads.
    plumbing = symbolic_shapes.uninteresting_files() | {__file__}

    def evaluated(shape_env: ShapeEnv, question: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        reply = answer(question) if question.is_Relational or question.is_Boolean else None
        return evaluate(shape_env, question, *args, **kwargs) if reply is None else sympy.S(reply)

    def wrapped(node: Any) -> Any:
        """Decide a comparison that `n > 1 and flag` would hand on to ops that take only a bool."""
        reply = answer(node.expr) if isinstance(node, sym_node.SymNode) and node.is_bool() else None
        return wrap(node) if reply is None else reply

    with (
        mock.patch.object(ShapeEnv, "evaluate_expr", evaluated),
        mock.patch.object(sym_node, "wrap_node", wrapped),
        mock.patch.object(symbolic_shapes, "uninteresting_files", lambda: plumbing),
    ):
        yield


def _shape_env(program: ExportedProgram) -> Any:
    sizes = sizes_in(map(recorded, user_inputs(program))).values()
    return next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)


def _open_numbers(program: ExportedProgram) -> set[sympy.Symbol]:
    numbers = [n for n in map(recorded, user_inputs(program)) if isinstance(n, torch.SymInt)]
    return {symbol for number in numbers for symbol in number.node.expr.free_symbols}


def axes_of(inputs: Inputs) -> Axes:
    """The axes of inputs that no program was captured from. Each counts as open."""
    leaves = leaves_of(inputs)
    axes = _axes({f"inputs[{index}]": x for index, x in enumerate(leaves)}, leaves)
    return {size: axis._replace(exported=size) for size, axis in axes.items()}


def _axes(inputs: Mapping[str, object], examples: Sequence[Any]) -> Axes:
    """A symbol for each dim of these real or fake inputs, which come flattened and by name."""
    axes = {}
    for leaf, (name, x) in enumerate(inputs.items()):
        for dim, size in enumerate(x.shape if isinstance(x, Tensor) else ()):
            exported, example = size, size
            if isinstance(size, torch.SymInt):
                exported, example = size.node.expr, size.node.hint or examples[leaf].shape[dim]
            symbol = sympy.Symbol(f"{name}.size({dim})", integer=True, positive=True)
            axes[symbol] = Axis(InputDim(leaf, dim), sympy.sympify(exported), int(example))
    return axes


def _is_from_an_op(guard: Any) -> bool:
    """Whether the line that asked is torch's. Dynamo asks on behalf of the model's code."""
    path = Path(getattr(guard.sloc.framework_loc, "filename", ""))
    return path.is_relative_to(_TORCH) and not path.is_relative_to(_TORCH / "_dynamo")


class _ToSymbolicLogic(ast.NodeTransformer):
    """Rewrites `and`, `or` and `not`, which would ask for a truth value and so add a guard."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        op = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return functools.reduce(lambda a, b: ast.BinOp(a, op, b), map(self.visit, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return ast.Call(ast.Name("sym_not", ast.Load()), [self.visit(node.operand)], [])


def _stored_guards(program: ExportedProgram) -> Iterator[object]:
    """Evaluate on fake inputs the guards of a loaded program, which has them only as code."""
    values = [recorded(node) for node in user_inputs(program)]
    signature = program.module_call_graph[0].signature
    assert signature is not None
    args, kwargs = signature.in_spec.unflatten(values)
    named = dict(zip(signature.forward_arg_names or (), args, strict=False)) | kwargs
    inputs = {"flat_args": values, "args": args, "kwargs": kwargs} | named
    scope = {"L": inputs, "math": math, "torch": torch}
    functions = {"max": torch.sym_max, "min": torch.sym_min, "sym_not": torch.sym_not}
    for code in program._guards_code:
        tree = ast.fix_missing_locations(_ToSymbolicLogic().visit(ast.parse(code, mode="eval")))
        try:
            yield eval(compile(tree, "<guard>", "eval"), scope | functions)
        except Exception as error:
            raise SamePadError(
                f"the program's guard {code} cannot be read ({describe(error)}), so no runtime "
                "would check it. Export the module, and not its stored program."
            ) from error


def truth_over(condition: Condition, ranges: Mapping[sympy.Symbol, tuple[int, int]]) -> bool | None:
    """The condition's value at all sizes in these ranges. None if it varies, or is not known."""
    try:
        bounds = bound_sympy(condition, {size: ValueRanges(*ends) for size, ends in ranges.items()})
    except (ArithmeticError, AssertionError, AttributeError, KeyError, RuntimeError, TypeError):
        return None
    return bool(bounds.lower) if bounds.lower == bounds.upper else None


def limit_range(
    program: ExportedProgram, symbol: sympy.Symbol, least: int, most: int | None
) -> None:
    """Narrow the range that a converter reads from the program."""
    if old := program.range_constraints.get(symbol):
        program.range_constraints[symbol] = old & ValueRanges(least, most or old.upper)


def adopt_ranges(program: ExportedProgram) -> None:
    """Tell the shape environment of `range_constraints`. ExecuTorch plans its memory from it."""
    shape_env = _shape_env(program)
    for symbol, limits in program.range_constraints.items():
        if shape_env and symbol.is_Symbol:
            shape_env.constrain_symbol_range(symbol, limits.lower, limits.upper)


def as_python(*conditions: Condition) -> str:
    return " and ".join(map(PythonPrinter().doprint, conditions))


def violates_constraints(error: BaseException) -> bool:
    """Whether export failed on a guard that the declared Dims do not imply."""
    return isinstance(error, UserError) and error.error_type is UserErrorType.CONSTRAINT_VIOLATION
